# What scripts/test-c and scripts/test-postgres share. It is sourced in the repository's root.
# shellcheck shell=bash

# shellcheck disable=SC2034 # For the scripts.
warnings=(-Wall -Wextra -Werror)

die() {
    printf '%s: %s\n' "${0##*/}" "$1" >&2
    exit 1
}

# Installs the Debian packages that are missing. Each argument is COMMAND_OR_FILE=PACKAGE.
need() {
    local pair missing=() sudo=()
    for pair; do
        [[ -e ${pair%=*} ]] || command -v "${pair%=*}" >/dev/null || missing+=("${pair#*=}")
    done
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || die "install the equivalents of Debian's ${missing[*]}"
    ((EUID == 0)) || sudo=(sudo)
    echo "Installing ${missing[*]}"
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Builds the library and the command with a Cargo profile, and installs both under a prefix.
install_plancast() {
    local profile=$1 prefix=$2
    local built=${CARGO_TARGET_DIR:-target}/${profile/dev/debug}
    cargo build --quiet --locked --profile "$profile" --package plancast-c --package plancast-cli
    integrations/c/install --from "$built" --prefix "$prefix" >/dev/null
    install -D "$built/plancast" "$prefix/bin/plancast"
    export PKG_CONFIG_PATH=$prefix/lib/pkgconfig PATH=$prefix/bin:$PATH
}

lint() {
    cppcheck --quiet --error-exitcode=1 --enable=warning,style,performance,portability \
        --inline-suppr --library=posix -I integrations/c/include "$@"
}
