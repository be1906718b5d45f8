# A throwaway cluster in $work with a plancast writer beside it, and sessions that stay open.
# shellcheck shell=bash disable=SC2154 # scripts/test-postgres sets $work, $bindir and $destdir.

run=$work/run
store=$run/shm/store
socket=$run/writer.sock
export PGHOST=$run PGPORT=5432 PGUSER=tester PGDATABASE=postgres PGOPTIONS='' LC_ALL=C
unset PGHOSTADDR PGSERVICE
declare -A inputs=() outputs=() clients=()

# PostgreSQL refuses to run as root.
unprivileged=(env --chdir "$work")
((EUID != 0)) || unprivileged+=(setpriv --reuid nobody --regid nogroup --clear-groups)

as_server() { "${unprivileged[@]}" "$@"; }
psql=("$bindir/psql" --no-psqlrc --quiet --no-align --tuples-only)
sql() { timeout 120 "${psql[@]}" --set ON_ERROR_STOP=1 --command "$1" "${@:2}"; }

# Runs a command until it succeeds, for a minute at most.
await() {
    local limit=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < limit)) || die "gave up waiting for: $*"
        sleep 0.02
    done
}

start_cluster() {
    install -d -m 700 "$run" "$run/shm"
    ((EUID != 0)) || chown -R nobody:nogroup "$run"
    as_server "$bindir/initdb" --no-sync --auth trust --encoding UTF8 --username "$PGUSER" "$run/data" >/dev/null
    cat >>"$run/data/postgresql.conf" <<END
listen_addresses = ''
unix_socket_directories = '$run'
max_locks_per_transaction = 2048
fsync = off
autovacuum = off
jit = off
plancast.store = '$store'
END
    if [[ -n $destdir ]]; then
        echo "extension_destdir = '$destdir'" >>"$run/data/postgresql.conf"
    fi

    # The usual limit on descriptors, which a query over many partitions reaches.
    as_server prlimit --nofile=1024 "$bindir/pg_ctl" start --silent --pgdata "$run/data" --log "$run/server.log"

    as_server plancast create "$store" >/dev/null
    "${unprivileged[@]}" plancast writer "$store" --listen "$socket" --mailbox-dir "$run/mail" \
        --drain-timeout 1s >/dev/null 2>"$work/writer.log" &
    writer_pid=$!
    await test -S "$socket"
    sql "" --file integrations/postgres/tests/schema.sql
}

stop_cluster() {
    if [[ -n ${writer_pid-} ]]; then
        kill -CONT "$writer_pid" && kill "$writer_pid" && wait "$writer_pid"
    fi
    if [[ -f $run/data/postmaster.pid ]]; then
        as_server "$bindir/pg_ctl" stop --silent --mode immediate --pgdata "$run/data"
    fi
}

# Starts a backend that stays until `close NAME`.
open() {
    local input output
    mkfifo "$work/$1.in" "$work/$1.out"
    PGAPPNAME=$1 "${psql[@]}" <"$work/$1.in" >"$work/$1.out" 2>&1 &
    clients[$1]=$!
    exec {input}<>"$work/$1.in" {output}<"$work/$1.out"
    inputs[$1]=$input outputs[$1]=$output
}

close() {
    local input=${inputs[$1]} output=${outputs[$1]}
    printf '\\quit\n' >&"$input"
    wait "${clients[$1]}" || true
    exec {input}>&- {output}<&-
    rm "$work/$1.in" "$work/$1.out"
}

send() { printf '%s;\n\\echo END-OF-REPLY\n' "$2" >&"${inputs[$1]}"; }

# Prints the rows or errors of what was last sent.
reply() {
    local line status
    while true; do
        IFS= read -r -t 120 -u "${outputs[$1]}" line && status=0 || status=$?
        ((status <= 128)) || die "$1 did not reply"
        [[ $status == 0 && $line != END-OF-REPLY ]] || return 0
        printf '%s\n' "$line"
    done
}

ask() { send "$@" && reply "$1"; }

# Runs statements that must succeed.
tell() {
    local output
    output=$(ask "$@")
    [[ $output != *ERROR:* && $output != *FATAL:* ]] || die "$2: $output"
}
