# The tests. Each has a key of its own in $key, and the sessions `planner` and `reader`.
# shellcheck shell=bash disable=SC2154 # cluster.bash sets $store, $socket, $run and $writer_pid.

expect() { [[ $2 == *"$1"* ]] || die "expected \"$1\", but got: $2"; }
expect_exactly() { [[ $2 == "$1" ]] || die "expected \"$1\", but got: $2"; }

queries=0
next_key() { key="7, $((++queries))"; }
publish() { echo "SELECT plancast_publish($key, \$q\$$1\$q\$)"; }
dispatch() { echo "SELECT plancast_dispatch($key, \$q\$$1\$q\$, '$socket')"; }
execute() { echo "SELECT * FROM plancast_execute($key) AS (${1-n int})"; }

store_has() { as_server plancast stat "$store" --json | jq --exit-status "$1" >/dev/null; }
is_empty() { store_has '.entries == [] and .used_bytes == 0'; }
has_only_the_writer() { store_has "[.handles[].pid] == [$writer_pid]"; }

# The sessions are still connected, so this is no sweep of the dead.
expect_empty() {
    await is_empty
    as_server plancast check "$store" >/dev/null
}

are_waiting() { [[ $(sql "SELECT count(*) FROM pg_stat_activity WHERE wait_event = '$2'") == "$1" ]]; }
signal() { sql "SELECT $1(pid) FROM pg_stat_activity WHERE application_name = '$2'" >/dev/null; }

# Half of the backends wait for the plan, and half find it there.
sixteen_backends() {
    local how=$1 query columns n
    query=$(sql "SELECT sql FROM queries WHERE name = '$2'")
    columns=$(sql "SELECT columns FROM queries WHERE name = '$2'")
    sql "$query" >"$work/expected"
    [[ -s $work/expected ]] || die "the plain query has no rows"

    for n in {1..16}; do open "r$n"; done
    for n in {1..8}; do send "r$n" "$(execute "$columns")"; done
    await are_waiting 8 Extension

    tell planner "BEGIN; $("$how" "$query")"
    for n in {9..16}; do send "r$n" "$(execute "$columns")"; done
    for n in {1..16}; do reply "r$n" | cmp - "$work/expected"; done

    store_has '.entries != []'
    tell planner COMMIT
    expect_empty
    for n in {1..16}; do close "r$n"; done
}

test_sixteen_backends_return_the_rows_of_a_join() { sixteen_backends publish join; }
test_sixteen_backends_return_the_rows_of_2000_partitions() { sixteen_backends publish partitions; }
test_sixteen_backends_get_a_join_through_a_writer() { sixteen_backends dispatch join; }
test_sixteen_backends_get_2000_partitions_through_a_writer() { sixteen_backends dispatch partitions; }

# The planner's files take all that the server allows itself, and then it rings many doorbells.
test_64_waiters_and_1100_partitions_fit_the_limit_on_descriptors() {
    local query='SELECT count(*)::int FROM events WHERE day < 1100' n
    for n in {1..64}; do
        open "r$n"
        send "r$n" "$(execute)"
    done
    await are_waiting 64 Extension

    tell planner "BEGIN; $(publish "$query")"
    for n in {1..64}; do expect_exactly 3300 "$(reply "r$n")"; done

    # Each of these needs more descriptors: a socket, a doorbell, and the files once more.
    next_key
    expect_exactly 3300 "$(ask planner "$(dispatch "$query"); $(execute)" | tail -n 1)"
    tell planner COMMIT
    for n in {1..64}; do close "r$n"; done

    ! grep 'out of file descriptors' "$run/server.log" || die "the server ran out of descriptors"
}

test_errors_give_back_the_descriptors_that_were_reserved() {
    local attempt n
    attempt="SAVEPOINT s; $(execute); ROLLBACK TO s"
    tell reader "BEGIN; SET LOCAL plancast.store = '$run/missing/store'"
    for n in {1..20}; do expect "$run/missing" "$(ask reader "$attempt")"; done
    tell reader ROLLBACK

    for n in {1..20}; do
        next_key
        tell planner "BEGIN; $(publish 'SELECT 1'); ROLLBACK"
    done
}

test_a_coordinating_backend_has_one_thread() {
    local threads
    tell planner "BEGIN; $(dispatch 'SELECT 1')"
    threads=("/proc/$(ask planner 'SELECT pg_backend_pid()')"/task/[0-9]*)
    [[ -d ${threads[0]} && ${#threads[@]} == 1 ]] || die "its threads are ${threads[*]}"
    tell planner COMMIT
}

test_statement_timeout_interrupts_a_wait() {
    tell reader "SET statement_timeout = '100ms'"
    expect 'due to statement timeout' "$(ask reader "$(execute)")"
    tell reader 'RESET statement_timeout'
    tell planner "BEGIN; $(publish 'SELECT 42')"
    expect_exactly 42 "$(ask reader "$(execute)")"
    tell planner COMMIT
}

test_pg_cancel_backend_interrupts_a_wait() {
    send reader "$(execute)"
    await are_waiting 1 Extension
    signal pg_cancel_backend reader
    expect 'due to user request' "$(reply reader)"
    await has_only_the_writer
}

test_pg_terminate_backend_interrupts_a_wait() {
    send reader "$(execute)"
    await are_waiting 1 Extension
    signal pg_terminate_backend reader
    expect 'due to administrator command' "$(reply reader)"
    await has_only_the_writer
}

test_statement_timeout_interrupts_a_dispatch_to_a_stopped_writer() {
    kill -STOP "$writer_pid"
    tell planner "SET statement_timeout = '300ms'"
    expect 'due to statement timeout' "$(ask planner "$(dispatch 'SELECT 1')")"
    kill -CONT "$writer_pid"
}

test_an_error_in_mid_execution_releases_the_view() {
    tell planner "BEGIN; $(publish 'SELECT 1 / (4000 - id) FROM orders')"
    expect 'division by zero' "$(ask reader "$(execute)")"
    tell reader 'BEGIN; SAVEPOINT attempt'
    expect 'division by zero' "$(ask reader "$(execute)")"
    tell planner COMMIT
}

test_an_aborted_transaction_cancels_its_plans() {
    local how
    for how in publish dispatch; do
        next_key
        tell planner "BEGIN; $("$how" 'SELECT 1'); ROLLBACK"
        expect_empty
        expect 'publishing transaction was aborted' "$(ask reader "$(execute)")"
    done
}

# Has `reader` run a plan from $1, which is held in its first row until `planner` has done $2.
end_under_a_reader() {
    next_key
    tell planner "BEGIN; SELECT pg_advisory_lock(1)"
    tell planner "$("$1" 'SELECT id FROM orders WHERE pg_advisory_xact_lock_shared(1) IS NOT NULL')"
    send reader "SELECT count(*) FROM plancast_execute($key) AS (n int)"
    await are_waiting 1 advisory
    tell planner "$2"
    await store_has 'all(.entries[]; .leased | not)'
    tell planner 'SELECT pg_advisory_unlock(1)'
}

test_a_rollback_stops_a_running_backend_and_a_commit_does_not() {
    local how
    for how in publish dispatch; do
        end_under_a_reader "$how" ROLLBACK
        expect 'publishing transaction was aborted' "$(reply reader)"
        end_under_a_reader "$how" COMMIT
        expect_exactly 5000 "$(reply reader)"
    done
}

test_kill_9_and_the_restart_leave_the_store_clean() {
    local victim
    tell planner "BEGIN; $(dispatch 'SELECT 1')"
    next_key
    tell planner "$(publish 'SELECT 1 FROM pg_sleep(600)')"
    victim=$(ask reader 'SELECT pg_backend_pid()')
    send reader "$(execute)"
    await are_waiting 1 PgSleep
    next_key
    open waiter
    send waiter "$(execute)"
    await are_waiting 1 Extension
    store_has '.entries | length == 3'

    kill -KILL "$victim"
    await grep -q 'reinitializing' "$run/server.log"
    await "$bindir/pg_isready" --quiet
    close waiter
    expect_empty
    await has_only_the_writer
    expect_exactly 1 "$(find "$run/shm" -type p | wc -l)" # The writer's own doorbell.
    expect_exactly 42 "$(sql "$(dispatch 'SELECT 42'); $(execute)" | tail -n 1)"
}

test_only_superusers_may_call_even_after_a_grant() {
    local call
    for call in "$(publish 'SELECT 1')" "$(dispatch 'SELECT 1')" "$(execute)"; do
        expect 'permission denied' "$(ask reader "BEGIN; SET LOCAL ROLE ordinary; $call; ROLLBACK")"
        expect 'must be superuser' "$(ask reader "BEGIN;
            GRANT ALL ON ALL FUNCTIONS IN SCHEMA public TO ordinary;
            SET LOCAL ROLE ordinary; $call; ROLLBACK")"
    done
}

test_a_plan_from_another_database_is_refused() {
    tell planner "BEGIN; $(publish 'SELECT 1')"
    expect 'another database' "$(sql "$(execute)" --dbname other 2>&1)"
    tell planner COMMIT
}

# Publishes $work/entry, as the sed script $1 changes it, under a new key.
republish() {
    next_key
    sed "$1" "$work/entry" | as_server plancast publish "$store" "7.$queries.0" - --readers 1 >/dev/null
}

test_a_plan_from_another_build_or_an_ended_transaction_is_refused() {
    tell planner "BEGIN; $(publish 'SELECT 42')"
    as_server plancast read "$store" "7.$queries.0" >"$work/entry"
    republish ''
    expect_exactly 42 "$(ask reader "$(execute)")"
    republish 's/PostgreSQL 1/PostgreSQL 0/'
    expect 'another server build' "$(ask reader "$(execute)")"
    republish 's/of cluster /of cluster 1/'
    expect 'another database' "$(ask reader "$(execute)")"
    republish 's/.$//'
    expect 'not published by this version' "$(ask reader "$(execute)")"
    tell planner COMMIT
    republish ''
    expect 'published the plan has ended' "$(ask reader "$(execute)")"
}

test_what_other_backends_cannot_run_is_not_published() {
    local refusal
    tell planner 'CREATE TEMP TABLE mine (n int); CREATE TEMP VIEW my_view AS SELECT 1'
    for refusal in 'one SELECT:DELETE FROM orders' 'one SELECT:SELECT 1; SELECT 2' 'one SELECT:' \
        'writes:SELECT 1 INTO copy' 'writes:WITH gone AS (DELETE FROM orders) SELECT 1' \
        'locks rows:SELECT * FROM (SELECT id FROM orders FOR UPDATE) locked' \
        'temporary table:TABLE mine' 'temporary table:TABLE my_view' \
        'type record:SELECT ROW(1, 2)' 'QUERY:  SELEC 1:SELEC 1'; do
        expect "${refusal%:*}" "$(ask planner "$(publish "${refusal##*:}")")"
    done
    expect subtransaction "$(ask planner "BEGIN; SAVEPOINT s; $(publish 'SELECT 1'); ROLLBACK")"
    expect 'has written' "$(ask planner "BEGIN; CREATE TABLE new (); $(publish 'SELECT 1'); ROLLBACK")"
}

test_a_plan_is_not_run_behind_an_exclusive_lock_or_under_an_old_snapshot() {
    tell planner "BEGIN; $(publish 'SELECT 1 FROM orders LIMIT 1')"
    expect 'READ COMMITTED' "$(ask reader "BEGIN ISOLATION LEVEL REPEATABLE READ; $(execute); ROLLBACK")"
    open ddl
    send ddl 'BEGIN; LOCK orders; COMMIT'
    await a_lock_is_awaited
    expect 'could not lock' "$(ask reader "$(execute)")"
    tell planner COMMIT
    expect_exactly '' "$(reply ddl)"
    close ddl
}

a_lock_is_awaited() { [[ $(sql 'SELECT count(*) FROM pg_locks WHERE NOT granted') == 1 ]]; }

test_a_plan_runs_read_only_and_with_its_own_column_types() {
    tell planner "BEGIN; $(publish "SELECT nextval('counter')")"
    expect 'read-only transaction' "$(ask reader "$(execute 'n bigint')")"
    expect 'has type bigint, not text' "$(ask reader "$(execute 'n text')")"
    expect 'returns 1 columns' "$(ask reader "$(execute 'n bigint, m int')")"

    # Neither an error nor a success leaves the caller read-only.
    expect 'read-only transaction' "$(ask reader "BEGIN; SAVEPOINT s; $(execute 'n bigint')")"
    tell reader "ROLLBACK TO s; SELECT nextval('counter'); COMMIT"
    next_key
    tell planner "$(publish 'SELECT 1')"
    tell reader "BEGIN; $(execute); SELECT nextval('counter'); COMMIT"
    tell planner COMMIT
}

test_a_used_key_and_a_missing_writer_are_errors() {
    tell planner "BEGIN; $(publish 'SELECT 42')"
    expect "7.$queries.0" "$(ask reader "$(publish 'SELECT 2')")"
    expect "7.$queries.0" "$(ask reader "$(dispatch 'SELECT 2')")"
    expect_exactly 42 "$(ask reader "$(execute)")"
    tell planner COMMIT
    next_key
    expect "host $run/nobody" "$(ask planner "$(socket=$run/nobody dispatch 'SELECT 1')")"
}

run_tests() {
    local test
    for test in $(compgen -A function test_); do
        printf '%s ... ' "${test#test_}"
        next_key
        open planner
        open reader
        "$test"
        expect_empty
        close planner
        close reader
        await has_only_the_writer
        echo ok
    done
}
