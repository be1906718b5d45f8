/* Shuffles between two hosts of two workers each, and recovery from their deaths. */
#include "cluster.h"

/* A producer writes its own ROWS numbers, in a batch each, to the partition of their remainder. */
enum { PRODUCERS = 6, PARTITIONS = 4, ROWS = 100, ALL_ROWS = PRODUCERS * ROWS };

typedef struct {
    uint64_t rows;
    uint64_t sum;
} total;

static const uint32_t workers[] = {0, 1};
static node a;
static node b;

/* Its task parameters say what goes wrong in the first attempt, after all its rows are written. */
static void scan(plancast_task task, uint32_t index) {
    plancast_output output = 0;
    uint32_t partitions = 1;
    uint32_t attempt;
    OK(plancast_task_attempt(task, &attempt));

    /* Any step can fail, when another task's failure ends the query. */
    plancast_status status = plancast_output_open(task, SUM, &output);
    if (status == PLANCAST_OK)
        status = plancast_output_count_partitions(output, &partitions);

    for (uint64_t row = index * ROWS; row < (index + 1) * ROWS && status == PLANCAST_OK; row++)
        status = plancast_output_write(output, row % partitions, (plancast_bytes){&row, sizeof row});
    if (attempt == 0 && part_is(task, PLANCAST_PART_TASK_PARAMS, "die"))
        raise(SIGKILL);
    if (status == PLANCAST_OK)
        status = plancast_output_commit(output);
    plancast_release(output);

    if (status != PLANCAST_OK)
        OK(plancast_task_fail_with_last_error(task, 0));
    else if (attempt == 0 && part_is(task, PLANCAST_PART_TASK_PARAMS, "flake"))
        OK(plancast_task_fail(task, SIZED(plancast_failure, .flags = PLANCAST_FAILURE_RETRYABLE)));
    else
        OK(plancast_task_succeed(task, text("")));
}

static void sum(plancast_task task, plancast_fetcher fetcher) {
    plancast_batch batch = {.struct_size = sizeof batch};
    plancast_input input;
    plancast_batches batches;
    plancast_status status;
    total found = {0};
    bool is_more;
    OK(plancast_input_open(task, SCAN, &input));
    OK(plancast_input_read(input, fetcher, &batches));

    while ((status = plancast_batches_next(batches, &batch, &is_more)) == PLANCAST_OK && is_more) {
        uint64_t row;
        REQUIRE(batch.bytes.size == sizeof row);
        memcpy(&row, batch.bytes.data, sizeof row);
        REQUIRE(batch.producer == row / ROWS && batch.partition == row % PARTITIONS);
        found.rows++;
        found.sum += row;
    }
    plancast_release(batches);
    plancast_release(input);

    if (status == PLANCAST_OK)
        OK(plancast_task_succeed(task, (plancast_bytes){&found, sizeof found}));
    else
        OK(plancast_task_fail_with_last_error(task, 0));
}

/* Worker 0 reads on its own thread, and worker 1 reads ahead on others. */
static void work(const char *store_path, uint32_t id) {
    plancast_assignment assignment = {.struct_size = sizeof assignment};
    plancast_inbox inbox;
    plancast_fetcher fetcher;
    plancast_task task;
    OK(plancast_inbox_open(open_store(store_path), id, 0, &inbox));
    OK(plancast_fetcher_open(SIZED(plancast_fetcher_options, .tcp = &with_token, .threads = 2 * id),
                             &fetcher));

    for (;;) {
        OK(plancast_inbox_next(inbox, PLANCAST_FOREVER, &task));
        OK(plancast_task_assignment(task, &assignment));
        if (assignment.stage == SCAN)
            scan(task, assignment.index);
        else
            sum(task, fetcher);
    }
}

static node start_host(const char *store_path) {
    node started = start_writer(store_path, (plancast_service_options){0});
    for (size_t i = 0; i < COUNT(workers); i++)
        if (start_child() == 0)
            work(store_path, workers[i]);
    return started;
}

static void start_cluster(void) {
    /* A test before this one may have left it. */
    plancast_store_remove("./other-store");
    a = start_host(STORE_PATH);
    b = start_host("./other-store");
    start_coordinator(0);
    add_host(&a);
    add_host(&b);
}

static void place(plancast_round round, uint32_t stage, const node *on, uint32_t tasks) {
    OK(plancast_round_place_on_any(round, stage, on->host, workers, COUNT(workers), tasks));
}

static plancast_round whole_shuffle(uint32_t attempts) {
    plancast_round round = new_round(
        SIZED(plancast_round_options, .flags = PLANCAST_ROUND_STAGED, .attempts = attempts));
    place(round, SCAN, &a, PRODUCERS / 2);
    place(round, SCAN, &b, PRODUCERS / 2);
    place(round, SUM, &a, PARTITIONS / 2);
    place(round, SUM, &b, PARTITIONS / 2);
    return round;
}

static plancast_outcome outcome_at(plancast_query query, size_t position) {
    plancast_outcome outcome = {.struct_size = sizeof outcome};
    OK(plancast_query_outcome(query, position, &outcome));
    return outcome;
}

static total total_at(plancast_query query, size_t position) {
    plancast_outcome outcome = outcome_at(query, position);
    total found;
    REQUIRE(outcome.stage == SUM && outcome.data.size == sizeof found);
    memcpy(&found, outcome.data.data, sizeof found);
    return found;
}

static bool has_every_row_once(plancast_query query, size_t first, size_t count) {
    total all = {0};
    for (size_t position = first; position < first + count; position++) {
        all.rows += total_at(query, position).rows;
        all.sum += total_at(query, position).sum;
    }
    return all.rows == ALL_ROWS && all.sum == ALL_ROWS * (ALL_ROWS - 1) / 2;
}

static void every_row_crosses_a_shuffle_and_the_coordinator_learns_the_sizes(void) {
    plancast_partition_size sizes[PARTITIONS];
    size_t count;
    start_cluster();

    plancast_query query = dispatch(whole_shuffle(0));
    OK(end_of(query));
    REQUIRE(has_every_row_once(query, PRODUCERS, PARTITIONS));
    REQUIRE(outcome_at(query, 0).host == a.host && outcome_at(query, PRODUCERS - 1).host == b.host);

    OK(plancast_query_sizes(query, SCAN, SUM, sizes, COUNT(sizes), &count));
    REQUIRE(count == PARTITIONS && sizes[3].batches == ALL_ROWS / PARTITIONS);
    REQUIRE(sizes[3].bytes == 8 * sizes[3].batches);
    FAILS(plancast_query_sizes(query, SUM, SCAN, NULL, 0, &count), PLANCAST_NOT_FOUND, "no sizes");
}

static void a_killed_worker_and_a_retryable_failure_cost_one_attempt_each(void) {
    plancast_event event = {.struct_size = sizeof event};
    int times_queued[PRODUCERS] = {0};
    bool found;
    start_cluster();

    plancast_round round = whole_shuffle(2);
    OK(plancast_round_task_params(round, SCAN, 1, text("die")));
    OK(plancast_round_task_params(round, SCAN, 4, text("flake")));
    plancast_query query = dispatch(round);
    OK(end_of(query));
    REQUIRE(has_every_row_once(query, PRODUCERS, PARTITIONS));

    /* The events are still there after the wait. */
    while (plancast_query_next_event(query, 0, &event, &found) == PLANCAST_OK && found)
        if (event.stage == SCAN && event.state == PLANCAST_TASK_QUEUED)
            times_queued[event.index]++;
    for (int index = 0; index < PRODUCERS; index++) {
        uint32_t attempt = outcome_at(query, index).attempt;
        REQUIRE(attempt == (index == 1 || index == 4) && times_queued[index] == 1 + (int)attempt);
    }
}

static void without_attempts_a_killed_worker_fails_the_query_by_name(void) {
    plancast_error error = {.struct_size = sizeof error};
    start_cluster();

    plancast_round round = whole_shuffle(0);
    OK(plancast_round_task_params(round, SCAN, 4, text("die")));
    REQUIRE(end_of(dispatch(round)) == PLANCAST_WORKER_DIED);

    REQUIRE(plancast_last_error(&error) && error.status == PLANCAST_WORKER_DIED);
    REQUIRE(!strcmp(error.host, b.address) && error.stage == SCAN && error.index == 4);
    REQUIRE(error.worker == 0 || error.worker == 1);
}

static plancast_kept scan_and_keep(void) {
    plancast_job job;
    plancast_kept kept;
    OK(plancast_job_new(coordinator, &job));
    OK(plancast_kept_new(job, PRODUCERS, PARTITIONS, &kept));
    plancast_release(job);

    plancast_round round = new_round(NULL);
    place(round, SCAN, &a, PRODUCERS / 2);
    place(round, SCAN, &b, PRODUCERS / 2);
    OK(plancast_round_keep(round, SCAN, SUM, kept));
    OK(end_of(dispatch(round)));
    return kept;
}

static void a_later_round_merges_and_splits_kept_partitions(void) {
    const plancast_selection selections[] = {
        {sizeof(plancast_selection), .partition_count = 3},
        {sizeof(plancast_selection), 3, 1, .first_producer = 0, .producer_count = 2},
        {sizeof(plancast_selection), 3, 1, .first_producer = 2, .producer_count = 4},
        {sizeof(plancast_selection), .partition_count = 0},
    };
    plancast_partition_size sizes[PRODUCERS];
    size_t count;
    start_cluster();

    plancast_kept kept = scan_and_keep();
    OK(plancast_kept_sizes(kept, sizes, COUNT(sizes), &count));
    REQUIRE(count == PARTITIONS && sizes[0].batches == ALL_ROWS / PARTITIONS);
    OK(plancast_kept_sizes_by_producer(kept, 3, sizes, COUNT(sizes), &count));
    REQUIRE(count == PRODUCERS && sizes[5].bytes == 8 * ROWS / PARTITIONS);
    FAILS(plancast_kept_sizes_by_producer(kept, 4, NULL, 0, &count), PLANCAST_INVALID_INPUT, "have 4");

    plancast_round round = new_round(NULL);
    place(round, SUM, &b, COUNT(selections));
    OK(plancast_round_keep(round, SCAN, SUM, kept));
    for (uint32_t index = 0; index < COUNT(selections); index++)
        OK(plancast_round_select(round, SCAN, SUM, index, &selections[index]));
    /* The round holds on to the outputs. */
    plancast_release(kept);

    plancast_query query = dispatch(round);
    OK(end_of(query));
    REQUIRE(has_every_row_once(query, 0, COUNT(selections)));
    REQUIRE(total_at(query, 1).rows == 2 * ROWS / PARTITIONS && total_at(query, 3).rows == 0);
}

static void only_what_a_lost_host_had_is_run_again(void) {
    uint32_t missing[PRODUCERS];
    size_t count = 0;
    plancast_query query;
    start_cluster();

    plancast_kept kept = scan_and_keep();
    kill(b.writer, SIGKILL);
    for (time_t began = time(NULL); count == 0; turn(began))
        OK(plancast_kept_missing(kept, missing, COUNT(missing), &count));
    REQUIRE(count == 3 && missing[0] == 3 && missing[2] == 5);
    OK(plancast_coordinator_forget(coordinator, b.host));

    plancast_round round = new_round(NULL);
    place(round, SUM, &a, PARTITIONS);
    OK(plancast_round_keep(round, SCAN, SUM, kept));
    FAILS(plancast_dispatch(coordinator, plan, round, LONG_MS, &query), PLANCAST_NOT_FOUND, "missing");

    place(round, SCAN, &a, PRODUCERS);
    OK(plancast_round_only_tasks(round, SCAN, missing, count));
    query = dispatch(round);
    OK(end_of(query));
    REQUIRE(outcome_at(query, 0).index == 3 && has_every_row_once(query, count, PARTITIONS));
}

static void a_local_task_reads_its_stage_and_merges_remote_partitions(void) {
    plancast_partition partition = {.struct_size = sizeof partition};
    plancast_batch batch = {.struct_size = sizeof batch};
    plancast_batches readings[2];
    plancast_fetcher fetcher;
    plancast_input input;
    plancast_output output;
    plancast_task task;
    uint32_t width;
    size_t count;
    bool found;
    start_cluster();

    plancast_round round = new_round(SIZED(plancast_round_options, .flags = PLANCAST_ROUND_STAGED,
                                           .params = text("params"), .context = text("snapshot")));
    place(round, SCAN, &a, 1);
    place(round, SCAN, &b, 1);
    OK(plancast_round_place_local(round, SUM));
    OK(plancast_round_task_params(round, SUM, 0, text("own")));
    plancast_query query = dispatch(round);

    OK(plancast_query_next_local(query, LONG_MS, &task));
    REQUIRE(part_is(task, SUM, "sum") && part_is(task, PLANCAST_PART_TASK_PARAMS, "own"));
    REQUIRE(part_is(task, PLANCAST_PART_PARAMS, "params"));
    REQUIRE(part_is(task, PLANCAST_PART_CONTEXT, "snapshot") && !part_is(task, SCAN, "scan"));
    REQUIRE(plancast_task_width(task, &width) == PLANCAST_OK && width == 1);
    FAILS(plancast_output_open(task, SCAN, &output), PLANCAST_INVALID_INPUT, "no outputs");

    OK(plancast_fetcher_open(SIZED(plancast_fetcher_options, .tcp = &with_token), &fetcher));
    OK(plancast_input_open(task, SCAN, &input));
    REQUIRE(plancast_input_count_partitions(input, &count) == PLANCAST_OK && count == 2);
    for (size_t i = 0; i < COUNT(readings); i++) {
        OK(plancast_input_partition(input, i, &partition));
        REQUIRE(partition.producer == i && !partition.is_local && partition.batch_count == ROWS);
        OK(plancast_input_read_partition(input, i, fetcher, &readings[i]));
    }
    for (uint64_t turns = 0; turns < 2 * ROWS; turns++) {
        uint64_t row = turns % 2 * ROWS + turns / 2;
        OK(plancast_batches_next(readings[turns % 2], &batch, &found));
        REQUIRE(found && batch.producer == turns % 2 && !memcmp(batch.bytes.data, &row, sizeof row));
    }
    REQUIRE(plancast_batches_next(readings[0], &batch, &found) == PLANCAST_OK && !found);

    OK(plancast_task_succeed(task, text("")));
    OK(end_of(query));
}

static void a_round_on_a_pool_outlives_a_host_and_gives_its_outcomes_as_they_come(void) {
    start_cluster();
    const plancast_pool_host pool[] = {{a.host, workers, COUNT(workers)},
                                       {b.host, workers, COUNT(workers)}};
    plancast_round round = new_round(SIZED(plancast_round_options, .attempts = 4));
    OK(plancast_round_place_on_pool(round, SCAN, pool, COUNT(pool), PRODUCERS));
    OK(plancast_round_place_on_pool(round, SUM, pool, COUNT(pool), PARTITIONS));
    plancast_query query = dispatch(round);

    /* The host is killed once it has an output to lose. */
    plancast_event event = {.struct_size = sizeof event};
    bool found;
    do
        OK(plancast_query_next_event(query, LONG_MS, &event, &found));
    while (event.state != PLANCAST_TASK_DONE || event.host != b.host);
    kill(b.writer, SIGKILL);

    plancast_outcome outcome = {.struct_size = sizeof outcome};
    plancast_handle holder;
    plancast_status status;
    total all = {0};
    while ((status = plancast_query_next_outcome(query, LONG_MS, &outcome, &holder)) == PLANCAST_OK) {
        total part = {0};
        REQUIRE(holder != 0);
        if (outcome.stage == SUM)
            memcpy(&part, outcome.data.data, sizeof part);
        all.rows += part.rows;
        all.sum += part.sum;
        plancast_release(holder);
    }
    REQUIRE(status == PLANCAST_FINISHED && end_of(query) == PLANCAST_OK);
    REQUIRE(all.rows == ALL_ROWS && all.sum == ALL_ROWS * (ALL_ROWS - 1) / 2);
}

int main(void) {
    RUN_CLUSTER(every_row_crosses_a_shuffle_and_the_coordinator_learns_the_sizes);
    RUN_CLUSTER(a_killed_worker_and_a_retryable_failure_cost_one_attempt_each);
    RUN_CLUSTER(without_attempts_a_killed_worker_fails_the_query_by_name);
    RUN_CLUSTER(a_later_round_merges_and_splits_kept_partitions);
    RUN_CLUSTER(only_what_a_lost_host_had_is_run_again);
    RUN_CLUSTER(a_round_on_a_pool_outlives_a_host_and_gives_its_outcomes_as_they_come);
    RUN_CLUSTER(a_local_task_reads_its_stage_and_merges_remote_partitions);
}
