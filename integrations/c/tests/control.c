/* Tasks, hosts and their refusals step by step: the test is both the coordinator and the worker. */
#include <errno.h>

#include "cluster.h"

static const uint32_t own_worker = OWN_WORKER;
static node one;
static plancast_inbox inbox;

static void start(plancast_service_options options) {
    one = start_writer(STORE_PATH, options);
    start_coordinator(PLANCAST_COORDINATOR_NO_RELAY | PLANCAST_COORDINATOR_LOOKUP_THREADS);
    add_host(&one);
    OK(plancast_inbox_open(store, OWN_WORKER, 0, &inbox));
}

static plancast_round scans(uint32_t count, const plancast_round_options *options) {
    plancast_round round = new_round(options);
    OK(plancast_round_place_on_any(round, SCAN, one.host, &own_worker, 1, count));
    return round;
}

static plancast_query scan_and_two_sums(uint64_t quota) {
    plancast_round round = scans(
        1, SIZED(plancast_round_options, .flags = PLANCAST_ROUND_STAGED, .mailbox_quota = quota));
    OK(plancast_round_place_on_any(round, SUM, one.host, &own_worker, 1, 2));
    return dispatch(round);
}

static bool next_is(plancast_batches batches, const char *string) {
    plancast_batch batch = {.struct_size = sizeof batch};
    bool found;
    OK(plancast_batches_next(batches, &batch, &found));
    return string ? found && is(batch.bytes, string) : !found;
}

static plancast_host_info info_of(plancast_host host) {
    plancast_host_info info = {.struct_size = sizeof info};
    OK(plancast_coordinator_host_info(coordinator, host, &info));
    return info;
}

static plancast_status ping(plancast_host host) {
    size_t count;
    return plancast_coordinator_workers(coordinator, host, LONG_MS, NULL, 0, &count);
}

static void write_file(const char *path, const char *content) {
    FILE *file = fopen(path, "w");
    if (!file)
        abort();
    fputs(content, file);
    fclose(file);
}

static void an_output_starts_again_after_its_quota_and_a_broadcast_reaches_all(void) {
    plancast_batch batch = {.struct_size = sizeof batch};
    plancast_output output;
    plancast_output second;
    plancast_fetcher fetcher;
    uint32_t consumer;
    size_t count;
    bool found;
    start((plancast_service_options){0});
    OK(plancast_fetcher_open(NULL, &fetcher));

    plancast_query query = scan_and_two_sums(10);
    plancast_task task = next_task(inbox);
    OK(plancast_task_consumers(task, &consumer, 1, &count));
    REQUIRE(count == 1 && consumer == SUM);
    OK(plancast_output_open(task, SUM, &output));
    FAILS(plancast_output_open(task, SUM, &second), PLANCAST_INVALID_INPUT, "already");
    FAILS(plancast_output_write(output, 2, text("x")), PLANCAST_INVALID_INPUT, "no partition 2");
    FAILS(plancast_output_write(output, 0, (plancast_bytes){NULL, 1}), PLANCAST_INVALID_INPUT, "NULL");
    FAILS(plancast_output_write(output, 0, text("eleven byte")), PLANCAST_FULL, "quota");
    plancast_release(output);

    OK(plancast_output_open(task, SUM, &output));
    OK(plancast_task_release_view(task));
    OK(plancast_output_broadcast(output, text("to all")));
    OK(plancast_output_write(output, 1, text("to 1")));
    OK(plancast_output_commit(output));
    FAILS(plancast_output_commit(output), PLANCAST_INVALID_INPUT, "released");
    OK(plancast_task_succeed(task, text("")));

    for (uint32_t index = 0; index < 2; index++) {
        plancast_partition partition = {.struct_size = sizeof partition};
        plancast_input input;
        plancast_batches batches;
        uint32_t width;
        task = next_task(inbox);
        REQUIRE(plancast_task_width(task, &width) == PLANCAST_OK && width == 2);
        REQUIRE(plancast_input_open(task, SUM, &input) == PLANCAST_INVALID_INPUT);
        OK(plancast_input_open(task, SCAN, &input));
        OK(plancast_input_partition(input, 0, &partition));
        REQUIRE(partition.is_local && partition.number == index);
        FAILS(plancast_input_partition(input, 1, &partition), PLANCAST_NOT_FOUND, "1 partitions");

        /* A call that has nowhere to put its batch takes none. */
        OK(plancast_input_read(input, fetcher, &batches));
        FAILS(plancast_batches_next(batches, NULL, &found), PLANCAST_INVALID_INPUT, "NULL");
        FAILS(plancast_batches_next(batches, &batch, NULL), PLANCAST_INVALID_INPUT, "NULL");
        REQUIRE(next_is(batches, "to all") && next_is(batches, index == 1 ? "to 1" : NULL));

        OK(plancast_task_succeed(task, text("")));
        FAILS(plancast_batches_next(batches, &batch, &found), PLANCAST_INVALID_INPUT, "has ended");
    }
    OK(end_of(query));
}

static void an_output_that_was_never_opened_or_was_abandoned_is_not_taken_for_an_empty_one(void) {
    plancast_output output;
    start((plancast_service_options){0});

    plancast_query query = scan_and_two_sums(0);
    OK(plancast_task_succeed(next_task(inbox), text("")));
    FAILS(end_of(query), PLANCAST_FAILED, "without committing");

    query = scan_and_two_sums(0);
    plancast_task task = next_task(inbox);
    OK(plancast_output_open(task, SUM, &output));
    OK(plancast_output_write(output, 0, text("rows")));
    plancast_release(output);
    OK(plancast_task_skip_outputs(task));
    OK(plancast_task_succeed(task, text("")));
    FAILS(end_of(query), PLANCAST_FAILED, "without committing");
}

static void a_producer_that_goes_on_after_a_refusal_cannot_succeed(void) {
    plancast_output output;
    start((plancast_service_options){0});

    for (int slip = 0; slip < 4; slip++) {
        plancast_query query = scan_and_two_sums(0);
        plancast_task task = next_task(inbox);
        if (slip == 0) {
            OK(plancast_task_release_view(task));
            REQUIRE(plancast_output_open(task, SUM, &output) == PLANCAST_INVALID_INPUT);
        } else if (slip == 3) {
            OK(plancast_output_open(task, SUM, &output));
            OK(plancast_output_commit(output));
            FAILS(plancast_output_write(output, 0, text("late")), PLANCAST_INVALID_INPUT, "committed");
        } else {
            OK(plancast_output_open(task, SUM, &output));
            plancast_bytes batch = slip == 1 ? text("rows") : (plancast_bytes){NULL, 4};
            REQUIRE(plancast_output_write(output, slip == 1 ? 2 : 0, batch) == PLANCAST_INVALID_INPUT);
            OK(plancast_output_commit(output));
        }
        FAILS(plancast_task_succeed(task, text("")), PLANCAST_INVALID_INPUT, "lost rows");
        FAILS(end_of(query), PLANCAST_INVALID_INPUT, "lost rows");
    }
}

/* Its consumer is in the coordinator, so it fetches from the writer far more than a socket holds. */
static plancast_query large_scan(plancast_view *view, plancast_task *local, plancast_batches *batches) {
    static char rows[1 << 18] = "rows";
    plancast_output output;
    plancast_input input;
    plancast_fetcher fetcher;
    plancast_round round = scans(1, SIZED(plancast_round_options, .flags = PLANCAST_ROUND_STAGED));
    OK(plancast_round_place_local(round, SUM));
    plancast_query query = dispatch(round);

    plancast_task task = next_task(inbox);
    OK(plancast_task_keep_view(task, view));
    OK(plancast_output_open(task, SUM, &output));
    for (int i = 0; i < 32; i++)
        OK(plancast_output_write(output, 0, (plancast_bytes){rows, sizeof rows}));
    OK(plancast_output_commit(output));
    OK(plancast_task_succeed(task, text("")));

    OK(plancast_query_next_local(query, LONG_MS, local));
    OK(plancast_fetcher_open(SIZED(plancast_fetcher_options, .tcp = &with_token), &fetcher));
    OK(plancast_input_open(*local, SCAN, &input));
    OK(plancast_input_read(input, fetcher, batches));
    return query;
}

static void a_batch_and_a_view_outlive_their_tasks_and_stopping_early_harms_nobody(void) {
    plancast_batch batch = {.struct_size = sizeof batch};
    plancast_view view;
    plancast_task local;
    plancast_batches batches;
    plancast_kept_batch kept;
    plancast_bytes bytes;
    bool found;
    start((plancast_service_options){0});

    plancast_query query = large_scan(&view, &local, &batches);
    OK(plancast_batches_next(batches, &batch, &found));
    OK(plancast_batches_keep(batches, &kept, &bytes));
    FAILS(plancast_batches_keep(batches, &kept, &bytes), PLANCAST_INVALID_INPUT, "no batch");
    OK(plancast_batches_next(batches, &batch, &found));
    OK(plancast_task_succeed(local, text("")));
    plancast_release(batches);
    OK(end_of(query));

    REQUIRE(bytes.size == 1 << 18 && !strcmp(bytes.data, "rows"));
    REQUIRE((uintptr_t)bytes.data % PLANCAST_ALIGNMENT == 0 && part_is(view, SCAN, "scan"));
    /* The writer was sending when the consumer hung up. */
    OK(ping(one.host));
}

static void a_wait_for_a_batch_can_be_resumed_but_not_passed_over(void) {
    plancast_batch batch = {.struct_size = sizeof batch};
    plancast_view view;
    plancast_task local;
    plancast_batches batches;
    start((plancast_service_options){0});

    for (int resumes = 1; resumes >= 0; resumes--) {
        bool found = true;
        plancast_query query = large_scan(&view, &local, &batches);
        kill(one.writer, SIGSTOP);
        waitpid(one.writer, NULL, WUNTRACED);
        REQUIRE(plancast_batches_wait(batches, 20, &batch, &found) == PLANCAST_TIMED_OUT && !found);
        kill(one.writer, SIGCONT);

        if (resumes)
            REQUIRE(plancast_batches_wait(batches, LONG_MS, &batch, &found) == PLANCAST_OK && found);
        plancast_status expected = resumes ? PLANCAST_OK : PLANCAST_TIMED_OUT;
        REQUIRE(plancast_task_succeed(local, text("")) == expected && end_of(query) == expected);
    }
}

static void progress_events_and_outcomes_outlast_a_failure(void) {
    plancast_event event = {.struct_size = sizeof event};
    plancast_outcome outcome = {.struct_size = sizeof outcome};
    plancast_failure failure = {.struct_size = sizeof failure};
    plancast_progress row;
    plancast_input input;
    size_t count;
    bool found;
    start((plancast_service_options){0});

    plancast_query query = dispatch(scans(3, NULL));
    plancast_task task = next_task(inbox);
    do
        OK(plancast_query_next_event(query, LONG_MS, &event, &found));
    while (event.state != PLANCAST_TASK_RUNNING);
    REQUIRE(event.index == 0 && event.host == one.host && event.worker == OWN_WORKER);
    REQUIRE(plancast_query_next_event(query, 1, &event, &found) == PLANCAST_OK && !found);
    OK(plancast_query_progress(query, &row, 1, &count));
    REQUIRE(count == 1 && row.host == one.host && row.running == 1 && row.queued == 2);

    OK(plancast_task_succeed(task, text("first")));
    task = next_task(inbox);
    REQUIRE(plancast_input_open(task, SUM, &input) != PLANCAST_OK);
    OK(plancast_task_fail_with_last_error(task, PLANCAST_FAILURE_RETRYABLE));
    FAILS(end_of(query), PLANCAST_INVALID_INPUT, "no mailboxes");
    REQUIRE(plancast_last_failure(&failure) && failure.flags == PLANCAST_FAILURE_RETRYABLE);

    FAILS(plancast_query_outcome(query, 0, &outcome), PLANCAST_INVALID_INPUT, "no mailboxes");
    OK(plancast_query_partial_outcome(query, 0, &outcome));
    REQUIRE(outcome.index == 0 && is(outcome.data, "first"));
    FAILS(plancast_query_partial_outcome(query, 1, &outcome), PLANCAST_NOT_FOUND, "1 outcomes");
    REQUIRE(plancast_query_progress(query, &row, 1, &count) == PLANCAST_OK && row.done == 1);
    OK(plancast_query_next_event(query, 0, &event, &found));
    REQUIRE(found && event.index == 0 && event.state == PLANCAST_TASK_DONE);
    while (plancast_query_next_event(query, 0, &event, &found) == PLANCAST_OK)
        REQUIRE(found);
    FAILS(plancast_query_next_event(query, 0, &event, &found), PLANCAST_FINISHED, "no more");
}

static void a_task_gives_up_on_an_absent_worker(void) {
    plancast_error error = {.struct_size = sizeof error};
    start((plancast_service_options){0});

    plancast_release(inbox);
    plancast_round round = scans(1, SIZED(plancast_round_options, .absent_worker_timeout_ms = 1));
    FAILS(end_of(dispatch(round)), PLANCAST_TIMED_OUT, "no inbox open");
    REQUIRE(plancast_last_error(&error) && error.stage == SCAN && error.index == 0);
    REQUIRE(!strstr(plancast_message(), "deadline"));
}

static void a_host_tells_its_name_and_workers_until_it_is_forgotten(void) {
    plancast_worker_info worker;
    size_t count;
    start((plancast_service_options){.name = "db1", .advertise = "127.0.0.1:7000"});
    REQUIRE(info_of(one.host).state == PLANCAST_HOST_DISCONNECTED && !info_of(one.host).name);

    OK(plancast_coordinator_expect_name(coordinator, one.host, "db2"));
    FAILS(ping(one.host), PLANCAST_UNREACHABLE, "db1");
    plancast_host_info info = info_of(one.host);
    REQUIRE(info.error == PLANCAST_UNREACHABLE && strstr(info.error_message, "db2"));

    OK(plancast_coordinator_forget(coordinator, one.host));
    FAILS(ping(one.host), PLANCAST_INVALID_INPUT, "forgotten");
    add_host(&one);
    OK(plancast_coordinator_workers(coordinator, one.host, LONG_MS, &worker, 1, &count));
    REQUIRE(count == 1 && worker.id == OWN_WORKER && worker.is_free);
    info = info_of(one.host);
    REQUIRE(info.state == PLANCAST_HOST_CONNECTED && info.error == PLANCAST_OK);
    REQUIRE(!strcmp(info.address, one.address) && !strcmp(info.name, "db1"));
    REQUIRE(!strcmp(info.advertised, "127.0.0.1:7000"));

    plancast_query query = dispatch(scans(1, NULL));
    next_task(inbox);
    OK(plancast_coordinator_workers(coordinator, one.host, LONG_MS, &worker, 1, &count));
    REQUIRE(!worker.is_free);
    OK(plancast_coordinator_forget(coordinator, one.host));
    FAILS(end_of(query), PLANCAST_UNREACHABLE, "forgotten");
}

static void a_query_past_the_backlog_limit_is_refused(void) {
    start((plancast_service_options){.backlog_limit = 1000});

    dispatch(scans(1, NULL));
    next_task(inbox);
    FAILS(end_of(dispatch(scans(1, NULL))), PLANCAST_BUSY, "limit is 1000");
}

static void the_descriptor_is_readable_when_a_host_has_answered(void) {
    struct pollfd sockets = {.events = POLLIN};
    start((plancast_service_options){0});

    plancast_query query = dispatch(scans(1, NULL));
    OK(plancast_task_succeed(next_task(inbox), text("")));
    OK(plancast_coordinator_descriptor(coordinator, &sockets.fd));
    REQUIRE(poll(&sockets, 1, LONG_MS) == 1);
    OK(end_of(query));
}

/* For a writer in this process, which must take turns with the coordinator. */
static plancast_status run_through(plancast_server server, plancast_job job) {
    plancast_round round = new_round(NULL);
    plancast_status status;
    bool done;
    OK(plancast_round_readers(round, one.host, SIZED(plancast_keep, .claims = 1)));
    if (job)
        OK(plancast_round_job(round, job));

    plancast_query query = dispatch(round);
    while ((status = plancast_query_wait(query, 0, &done)) == PLANCAST_OK && !done)
        OK(plancast_server_step(server, 1));
    return status;
}

static plancast_server serve_here(const plancast_tcp_options *tcp) {
    plancast_server server;
    const char *address;
    OK(plancast_server_open(store, "127.0.0.1:0", SIZED(plancast_service_options, .tcp = tcp), &server));
    OK(plancast_server_address(server, &address));
    snprintf(one.address, sizeof one.address, "%s", address);
    return server;
}

static void a_draining_writer_takes_only_the_rounds_of_a_job_that_it_knows(void) {
    plancast_server server = serve_here(&with_token);
    plancast_job job;
    start_coordinator(PLANCAST_COORDINATOR_ALWAYS_RELAY);
    add_host(&one);
    OK(plancast_job_new(coordinator, &job));

    OK(run_through(server, job));
    OK(plancast_drain(server));
    REQUIRE(run_through(server, 0) == PLANCAST_BUSY);
    OK(run_through(server, job));
}

static void reloaded_credentials_apply_to_the_next_connection(void) {
    plancast_error error = {.struct_size = sizeof error};
    plancast_fetcher fetcher;
    write_file("ours", "the new token of ours");
    write_file("also", "");
    plancast_server server =
        serve_here(SIZED(plancast_tcp_options, .token = text("the old token of ours"),
                         .accept_token_file = "also"));
    const plancast_tcp_options *ours = SIZED(plancast_tcp_options, .token_file = "ours");
    start_coordinator(0);
    OK(plancast_coordinator_open(SIZED(plancast_coordinator_options, .tcp = ours,
                                       .flags = PLANCAST_COORDINATOR_THREADLESS),
                                 &coordinator));
    add_host(&one);

    write_file("also", "the newer token of ours");
    OK(plancast_reload_credentials(server));
    REQUIRE(run_through(server, 0) == PLANCAST_DENIED);
    write_file("ours", "the newer token of ours");
    OK(plancast_reload_credentials(coordinator));
    OK(run_through(server, 0));

    OK(plancast_fetcher_open(SIZED(plancast_fetcher_options, .tcp = ours), &fetcher));
    remove("ours");
    FAILS(plancast_reload_credentials(fetcher), PLANCAST_NOT_FOUND, "ours");
    REQUIRE(plancast_last_error(&error) && error.os_error == ENOENT);
    REQUIRE(!error.host && error.stage == PLANCAST_NONE && error.worker == PLANCAST_NONE);
}

#define REFUSED(call, words) FAILS(call, PLANCAST_INVALID_INPUT, words)

static void mistaken_arguments_are_refused(void) {
    const uint32_t both = PLANCAST_COORDINATOR_NO_RELAY | PLANCAST_COORDINATOR_ALWAYS_RELAY;
    uint32_t missing[3] = {9, 9, 9};
    plancast_handle made;
    plancast_job job;
    plancast_kept kept;
    size_t count;
    int fd;
    start((plancast_service_options){0});
    plancast_round round = new_round(NULL);
    OK(plancast_job_new(coordinator, &job));

    REFUSED(plancast_kept_new(job, 0, 1, &kept), "0 producers");
    OK(plancast_kept_new(job, 5, 1, &kept));
    OK(plancast_kept_missing(kept, missing, 2, &count));
    REQUIRE(count == 5 && missing[1] == 1 && missing[2] == 9);
    REFUSED(plancast_kept_missing(kept, NULL, 2, &count), "NULL");
    REFUSED(plancast_kept_missing(kept, missing, -1, &count), "negative");
    REFUSED(plancast_kept_missing(kept, missing, 2, NULL), "NULL");
    REFUSED(plancast_kept_missing(job, missing, 2, &count), "not a set of kept outputs");
    plancast_release(kept);
    REFUSED(plancast_round_keep(round, SCAN, SUM, kept), "released");

    REFUSED(plancast_round_select(round, SCAN, SUM, 0, NULL), "NULL");
    REFUSED(plancast_round_select(round, SCAN, SUM, 0,
                                  SIZED(plancast_selection, .first_partition = 1, .partition_count = -1)),
            "negative");
    REFUSED(plancast_round_select(round, SCAN, SUM, 0, SIZED(plancast_selection, .first_producer = 1)),
            "producer_count");
    REFUSED(plancast_round_only_tasks(round, SCAN, NULL, 1), "NULL");
    FAILS(plancast_round_place_on_any(round, SCAN, one.host, &own_worker, 1, -1), PLANCAST_TOO_LARGE,
          "negative");

    REFUSED(plancast_coordinator_expect_name(coordinator, one.host, NULL), "NULL");
    REFUSED(plancast_coordinator_host_info(coordinator, one.host, NULL), "NULL");
    REFUSED(plancast_reload_credentials(round), "or fetcher");
    REFUSED(plancast_coordinator_open(SIZED(plancast_coordinator_options, .flags = both), &made),
            "not both");
    OK(plancast_coordinator_open(NULL, &made));
    REFUSED(plancast_coordinator_descriptor(made, &fd), "has a thread");
    REFUSED(plancast_coordinator_forget(made, one.host), "another coordinator");
}

int main(void) {
    RUN_CLUSTER(an_output_starts_again_after_its_quota_and_a_broadcast_reaches_all);
    RUN_CLUSTER(an_output_that_was_never_opened_or_was_abandoned_is_not_taken_for_an_empty_one);
    RUN_CLUSTER(a_producer_that_goes_on_after_a_refusal_cannot_succeed);
    RUN_CLUSTER(a_batch_and_a_view_outlive_their_tasks_and_stopping_early_harms_nobody);
    RUN_CLUSTER(a_wait_for_a_batch_can_be_resumed_but_not_passed_over);
    RUN_CLUSTER(progress_events_and_outcomes_outlast_a_failure);
    RUN_CLUSTER(a_task_gives_up_on_an_absent_worker);
    RUN_CLUSTER(a_host_tells_its_name_and_workers_until_it_is_forgotten);
    RUN_CLUSTER(a_query_past_the_backlog_limit_is_refused);
    RUN_CLUSTER(the_descriptor_is_readable_when_a_host_has_answered);
    RUN_CLUSTER(a_draining_writer_takes_only_the_rounds_of_a_job_that_it_knows);
    RUN_CLUSTER(reloaded_credentials_apply_to_the_next_connection);
    /* It starts a thread, so no test that forks may follow. */
    RUN_CLUSTER(mistaken_arguments_are_refused);
}
