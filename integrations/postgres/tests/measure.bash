# Compares getting a plan with planning it again, and times interrupts. See integrations/postgres/README.md.
# shellcheck shell=bash disable=SC2154 # cluster.bash and scenarios.bash set the variables.

median() { sort -g | awk '{ value[NR] = $1 } END { print value[int((NR + 1) / 2)] }'; }

# Prints a line for each round of one backend: planned, viewed, decoded and locked, in ms.
measure_backend() {
    local query=$1 get=$2 round
    open measured
    tell measured 'SET client_min_messages = debug1'
    for round in {0..5}; do
        next_key
        ask measured "$(publish "$query"); $get \\g /dev/null
            SELECT" >"$work/round"
        # The first round fills the backend's catalog caches, which both ways need.
        ((round == 0)) || grep -oP '(planned|viewed|decoded|locked) in \K[0-9.]+' "$work/round" | paste -s
    done
    close measured
}

measure_query() {
    local query get size column figures=()
    query=$(sql "SELECT sql FROM queries WHERE name = '$1'")
    next_key
    get=$(execute "$(sql "SELECT columns FROM queries WHERE name = '$1'")")
    tell planner BEGIN
    size=$(ask planner "$(publish "$query")")
    for _ in {1..16}; do measure_backend "$query" "$get"; done >"$work/times"
    tell planner COMMIT
    awk 'NF != 4 { exit 1 }' "$work/times" || die "a round failed: $(cat "$work/round")"
    # shellcheck disable=SC2016 # These are awk's.
    for column in '$2' '$3' '$4' '$1' '$1 / ($2 + $3 + $4)'; do
        figures+=("$(awk "{ print $column }" "$work/times" | median)")
    done
    printf '%-12s %10d %9.3f %9.3f %9.3f %14.3f %10.2f\n' "$1" "$size" "${figures[@]}"
}

# Prints how long after its 50 ms a statement timeout ends the statement $1, as the client sees it.
measure_timeout() {
    for _ in {1..9}; do
        sql "SET statement_timeout = 50" --command '\timing on' --command "$1" 2>/dev/null || true
    done | awk '/^Time:/ { print $2 - 50 }' | median
}

run_measurements() {
    open planner
    echo "Medians of 5 rounds in each of 16 backends, in ms. The ratio is planning again over getting."
    printf '%-12s %10s %9s %9s %9s %14s %10s\n' query bytes view decode lock 'plan again' ratio
    measure_query join
    measure_query partitions
    close planner
    next_key
    printf 'statement_timeout ends a wait %.2f ms late, and pg_sleep %.2f ms late.\n' \
        "$(measure_timeout "$(execute)")" "$(measure_timeout 'SELECT pg_sleep(9)')"
}
