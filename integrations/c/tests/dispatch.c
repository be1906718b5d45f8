/* The coordinator, the writer service and workers, in one thread. */
#include <time.h>

#include "harness.h"

enum { SCAN, JOIN, WORKER = 4 };

static plancast_coordinator coordinator;
static plancast_host host;
static plancast_service service;
static plancast_peer peer;
static plancast_server server;
static plancast_inbox inbox;
static plancast_plan plan;
static time_t give_up;

static void prepare(uint32_t flags, const plancast_tcp_options *tcp) {
    const plancast_bytes stages[] = {text("scan"), text("join")};
    const plancast_edge edge = {SCAN, JOIN, PLANCAST_EDGE_MATERIALIZED};
    OK(plancast_plan_build(text("common"), stages, 2, &edge, 1, &plan));
    OK(plancast_inbox_open(store, WORKER, 16, &inbox));
    OK(plancast_coordinator_open(SIZED(plancast_coordinator_options, .flags = flags, .tcp = tcp),
                                 &coordinator));
    give_up = time(NULL) + LONG_MS / 1000;
    server = 0;
}

static void link_up(void) {
    prepare(PLANCAST_COORDINATOR_THREADLESS, NULL);
    OK(plancast_service_open(store, SIZED(plancast_service_options, .mailbox_dir = "mail"), &service));
    OK(plancast_service_connect(service, &peer));
    OK(plancast_coordinator_link(coordinator, "seg0", &host));
}

/* The engine's own transport, with a buffer so small that it splits every message. */
static void carry(plancast_handle from, plancast_handle to) {
    char buffer[7];
    size_t size;
    do {
        OK(plancast_transmit(from, buffer, sizeof buffer, &size));
        OK(plancast_receive(to, (plancast_bytes){buffer, size}));
    } while (size > 0);
}

/* Gives the writer, and a threadless coordinator, one turn. */
static void step_both(void) {
    REQUIRE(time(NULL) < give_up);
    if (server) {
        OK(plancast_server_step(server, 1));
    } else {
        int32_t next_ms;
        carry(host, peer);
        OK(plancast_service_step(service, &next_ms));
        carry(peer, host);
        OK(plancast_coordinator_step(coordinator, 0));
    }
}

static plancast_round scan_round(uint64_t query, uint32_t flags) {
    const uint32_t worker = WORKER;
    plancast_round round;
    OK(plancast_round_new(key(query),
                          SIZED(plancast_round_options, .flags = flags, .params = text("params"),
                                .context = text("snapshot")),
                          &round));
    OK(plancast_round_place(round, SCAN, host, &worker, 1));
    return round;
}

static plancast_query dispatch(plancast_round round) {
    plancast_query query;
    OK(plancast_dispatch(coordinator, plan, round, LONG_MS, &query));
    return query;
}

static plancast_task next_task(void) {
    plancast_task task = 0;
    while (plancast_inbox_next(inbox, 0, &task) == PLANCAST_TIMED_OUT)
        step_both();
    REQUIRE(task != 0);
    return task;
}

static plancast_status end_of(plancast_query query) {
    plancast_status status;
    bool done;
    while ((status = plancast_query_wait(query, 0, &done)) == PLANCAST_OK && !done)
        step_both();
    return status;
}

static plancast_status stop_of(plancast_task task) {
    plancast_status status;
    while ((status = plancast_check(task)) == PLANCAST_OK)
        step_both();
    return status;
}

static void a_task_reads_every_part_and_its_outcome_comes_back(void) {
    plancast_assignment assignment = {.struct_size = sizeof assignment};
    plancast_outcome outcome = {.struct_size = sizeof outcome};
    plancast_bytes stage;
    size_t stages;
    uint32_t workers;
    link_up();

    plancast_round round = scan_round(1, 0);
    OK(plancast_round_task_params(round, SCAN, 0, text("files")));
    plancast_query query = dispatch(round);
    plancast_task task = next_task();

    OK(plancast_task_assignment(task, &assignment));
    OK(plancast_count_stages(task, &stages));
    OK(plancast_count_workers(task, SCAN, &workers));
    REQUIRE(assignment.key.query == 1 && assignment.stage == SCAN && stages == 2 && workers == 1);
    REQUIRE(part_is(task, PLANCAST_PART_COMMON, "common"));
    REQUIRE(part_is(task, PLANCAST_PART_PARAMS, "params"));
    REQUIRE(part_is(task, PLANCAST_PART_CONTEXT, "snapshot"));
    REQUIRE(part_is(task, PLANCAST_PART_TASK_PARAMS, "files"));
    FAILS(plancast_query_outcome(query, 0, &outcome), PLANCAST_INVALID_INPUT, "done");

    OK(plancast_read(task, SCAN, &stage));
    OK(plancast_task_succeed(task, stage));
    FAILS(plancast_task_succeed(task, stage), PLANCAST_INVALID_INPUT, "released");
    OK(end_of(query));
    OK(end_of(query));
    OK(plancast_query_outcome(query, 0, &outcome));
    REQUIRE(outcome.ran && outcome.worker == WORKER && is(outcome.data, "scan"));
    FAILS(plancast_query_outcome(query, 1, &outcome), PLANCAST_NOT_FOUND, "1 outcomes");

    plancast_release(plan);
    while (usage().entries > 0)
        step_both();
}

static void traffic_shows_that_a_plan_is_sent_once(void) {
    plancast_traffic traffic = {.struct_size = sizeof traffic};
    link_up();
    for (uint64_t number = 1; number <= 2; number++) {
        uint64_t sent_before = traffic.bytes_sent;
        plancast_query query = dispatch(scan_round(number, 0));
        OK(plancast_task_succeed(next_task(), text("")));
        OK(end_of(query));

        OK(plancast_coordinator_traffic(coordinator, &traffic));
        REQUIRE(traffic.plan_transfers == 1);
        REQUIRE(traffic.bytes_sent > sent_before && traffic.bytes_received > 0);
    }
}

static void doorbells_ring_at_every_hop(void) {
    plancast_task task;
    link_up();

    OK(plancast_doorbell_clear(coordinator));
    REQUIRE(!rings(coordinator, 0) && !rings(inbox, 0));
    FAILS(plancast_inbox_next(inbox, 0, &task), PLANCAST_TIMED_OUT, "no task");

    dispatch(scan_round(1, 0));
    REQUIRE(rings(coordinator, 0));
    while (!rings(inbox, 0))
        step_both();
    task = next_task();
    step_both();
    OK(plancast_task_succeed(task, text("")));
    REQUIRE(rings(service, LONG_MS));
}

static void a_failure_reaches_the_coordinator_in_the_engines_terms(void) {
    plancast_failure failure = {.struct_size = sizeof failure};
    link_up();

    plancast_query query = dispatch(scan_round(1, 0));
    OK(plancast_task_fail(next_task(), SIZED(plancast_failure, .code = 22012, .message = "by zero",
                                             .data = text("line 7"))));
    FAILS(end_of(query), PLANCAST_FAILED, "seg0");
    REQUIRE(plancast_last_failure(&failure));
    REQUIRE(failure.code == 22012 && !strcmp(failure.message, "by zero") && is(failure.data, "line 7"));

    query = dispatch(scan_round(2, 0));
    plancast_release(next_task());
    FAILS(end_of(query), PLANCAST_FAILED, "dropped");

    query = dispatch(scan_round(3, 0));
    FAILS(plancast_task_succeed(next_task(), text("seventeen bytes..")), PLANCAST_TOO_LARGE, "17");
    REQUIRE(!plancast_last_failure(&failure));
    FAILS(end_of(query), PLANCAST_TOO_LARGE, "17");
    REQUIRE(strstr(plancast_message(), "plancast_inbox_open()"));
}

static void finish_cancel_and_release_stop_a_running_task(void) {
    link_up();
    plancast_query query = dispatch(scan_round(1, 0));
    plancast_task task = next_task();
    OK(plancast_task_release_view(task));
    REQUIRE(!part_is(task, SCAN, "scan"));
    OK(plancast_query_finish(query));
    REQUIRE(stop_of(task) == PLANCAST_FINISHED);
    OK(plancast_task_succeed(task, text("")));
    OK(end_of(query));

    query = dispatch(scan_round(2, 0));
    task = next_task();
    OK(plancast_coordinator_cancel(coordinator, key(2), "by the user"));
    FAILS(plancast_check(query), PLANCAST_CANCELLED, "by the user");
    FAILS(stop_of(task), PLANCAST_CANCELLED, "by the user");
    plancast_release(task);

    query = dispatch(scan_round(3, PLANCAST_ROUND_QUEUE));
    task = next_task();
    plancast_release(query);
    REQUIRE(stop_of(task) == PLANCAST_CANCELLED);
}

static void the_end_of_a_slice_differs_from_the_querys_limit(void) {
    bool done = true;
    plancast_round round;
    link_up();

    OK(plancast_round_new(key(1), NULL, &round));
    OK(plancast_round_readers(round, host, SIZED(plancast_keep, .claims = 1)));
    plancast_query query = dispatch(round);
    REQUIRE(plancast_query_wait(query, 1, &done) == PLANCAST_OK && !done);
    REQUIRE(plancast_query_wait_published(query, 1, &done) == PLANCAST_OK && !done);

    OK(plancast_query_set_deadline(query, 1));
    REQUIRE(plancast_query_wait_published(query, LONG_MS, &done) == PLANCAST_TIMED_OUT);
    REQUIRE(plancast_query_wait(query, LONG_MS, &done) == PLANCAST_TIMED_OUT);
}

static void a_staged_local_stage_waits_for_its_producer(void) {
    plancast_outcome outcome = {.struct_size = sizeof outcome};
    plancast_task local;
    link_up();

    plancast_round round = scan_round(1, PLANCAST_ROUND_STAGED);
    OK(plancast_round_place_local(round, JOIN));
    plancast_query query = dispatch(round);
    plancast_task task = next_task();
    REQUIRE(plancast_query_next_local(query, 1, &local) == PLANCAST_OK && local == 0);
    OK(plancast_task_skip_outputs(task));
    OK(plancast_task_succeed(task, text("")));

    while (local == 0) {
        step_both();
        OK(plancast_query_next_local(query, 0, &local));
    }
    OK(plancast_task_succeed(local, text("rows")));
    FAILS(plancast_query_next_local(query, 0, &local), PLANCAST_FINISHED, "no more");
    OK(end_of(query));

    OK(plancast_query_outcome(query, 1, &outcome));
    REQUIRE(outcome.stage == JOIN && is(outcome.data, "rows"));
}

static void a_lost_connection_ends_the_query_at_both_ends(void) {
    int32_t next_ms;
    link_up();

    plancast_query query = dispatch(scan_round(1, 0));
    plancast_task task = next_task();

    OK(plancast_link_reset(host, "cable cut"));
    plancast_release(peer);
    OK(plancast_service_connect(service, &peer));
    FAILS(end_of(query), PLANCAST_UNREACHABLE, "cable cut");
    REQUIRE(stop_of(task) == PLANCAST_CANCELLED);
    plancast_release(task);

    REQUIRE(plancast_receive(peer, text("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")) == PLANCAST_PROTOCOL);
    plancast_release(peer);

    OK(plancast_drain(service));
    FAILS(plancast_service_step(service, &next_ms), PLANCAST_FINISHED, "drained");
}

static void broadcasts_of_a_plan_and_of_a_round_outlive_their_task(void) {
    plancast_broadcast copied, written;
    plancast_broadcast_room room;
    plancast_view views[2];
    plancast_bytes found;
    uint64_t ids[2];
    uint8_t *bytes;
    bool is_kept;
    link_up();

    OK(plancast_broadcast_new(coordinator, text("25 nations"), &copied));
    OK(plancast_broadcast_reserve(coordinator, 9, &bytes, &room));
    memcpy(bytes, "5 regions", 9);
    OK(plancast_broadcast_commit(room, &written));
    FAILS(plancast_broadcast_commit(room, &views[0]), PLANCAST_INVALID_INPUT, "released");
    OK(plancast_broadcast_id(copied, &ids[0]));
    OK(plancast_broadcast_id(written, &ids[1]));

    plancast_round round = scan_round(1, 0);
    FAILS(plancast_plan_broadcast(plan, 2, copied), PLANCAST_NOT_FOUND, "no stage 2");
    OK(plancast_plan_broadcast(plan, SCAN, copied));
    OK(plancast_round_broadcast(round, SCAN, written));
    plancast_query query = dispatch(round);
    plancast_release(round);
    plancast_release(copied);
    plancast_release(written);

    plancast_task task = next_task();
    FAILS(plancast_task_broadcast(task, ~ids[0], &views[0]), PLANCAST_NOT_FOUND, "no broadcast");
    OK(plancast_task_broadcast(task, ids[0], &views[0]));
    OK(plancast_task_broadcast(task, ids[1], &views[1]));
    OK(plancast_task_succeed(task, text("")));
    OK(end_of(query));

    /* Only the plan still names one. */
    do {
        step_both();
        OK(plancast_view_is_kept(views[1], &is_kept));
    } while (is_kept);
    OK(plancast_view_is_kept(views[0], &is_kept));
    REQUIRE(is_kept);

    OK(plancast_read(views[0], PLANCAST_PART_COMMON, &found));
    REQUIRE(found.size == 10 && memcmp(found.data, "25 nations", 10) == 0);
    OK(plancast_read(views[1], PLANCAST_PART_COMMON, &found));
    REQUIRE(found.size == 9 && memcmp(found.data, "5 regions", 9) == 0);
    REQUIRE((uintptr_t)found.data % PLANCAST_ALIGNMENT == 0);
}

static plancast_query dispatch_over_tcp(const plancast_tcp_options *ours,
                                        const plancast_tcp_options *theirs) {
    const char *address;
    prepare(0, ours);
    OK(plancast_server_open(store, "127.0.0.1:0", SIZED(plancast_service_options, .tcp = theirs), &server));
    OK(plancast_server_address(server, &address));
    OK(plancast_coordinator_host(coordinator, address, &host));
    return dispatch(scan_round(1, 0));
}

static void a_wrong_token_is_denied(void) {
    REQUIRE(end_of(dispatch_over_tcp(SIZED(plancast_tcp_options, .token = text("some other token")),
                                     SIZED(plancast_tcp_options, .token_file = "token"))) ==
            PLANCAST_DENIED);
}

static void a_coordinator_with_a_thread_dispatches_over_tls(void) {
    plancast_query query = dispatch_over_tcp(
        SIZED(plancast_tcp_options, .token = text("the token of these tests"),
              .tls_ca_file = "cert.pem"),
        SIZED(plancast_tcp_options, .token_file = "token", .tls_cert_file = "cert.pem",
              .tls_key_file = "key.pem"));
    plancast_task task = next_task();

    OK(plancast_coordinator_end_session(coordinator, 0, 7, "logged out"));
    FAILS(stop_of(task), PLANCAST_CANCELLED, "logged out");
    FAILS(end_of(query), PLANCAST_CANCELLED, "logged out");

    while (plancast_coordinator_close(coordinator, 0) != PLANCAST_OK)
        step_both();
}

int main(void) {
    RUN(a_task_reads_every_part_and_its_outcome_comes_back);
    RUN(traffic_shows_that_a_plan_is_sent_once);
    RUN(doorbells_ring_at_every_hop);
    RUN(a_failure_reaches_the_coordinator_in_the_engines_terms);
    RUN(finish_cancel_and_release_stop_a_running_task);
    RUN(the_end_of_a_slice_differs_from_the_querys_limit);
    RUN(a_staged_local_stage_waits_for_its_producer);
    RUN(a_lost_connection_ends_the_query_at_both_ends);
    RUN(broadcasts_of_a_plan_and_of_a_round_outlive_their_task);
    RUN(a_wrong_token_is_denied);
    RUN(a_coordinator_with_a_thread_dispatches_over_tls);
}
