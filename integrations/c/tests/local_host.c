/* A host that is started in one call. Its workers are this program again. */
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "harness.h"

static const char *const self[] = {"/proc/self/exe", NULL};

/* Answers each task with a variable of its environment, until its host closes. */
static int work(plancast_inbox inbox) {
    const char *answer = getenv("ANSWER");
    plancast_task task;
    plancast_status status;
    while ((status = plancast_inbox_next(inbox, PLANCAST_FOREVER, &task)) == PLANCAST_OK) {
        OK(plancast_task_succeed(task, text(answer ? answer : "")));
        plancast_release(task);
    }
    REQUIRE(status == PLANCAST_REMOVED);
    plancast_release_all();
    return 0;
}

static plancast_status ask(plancast_local_host local, const plancast_tcp_options *tcp) {
    const plancast_bytes stage = text("scan");
    const uint32_t workers[] = {0, 1};
    const char *address;
    plancast_coordinator coordinator;
    plancast_host host;
    plancast_plan plan;
    plancast_round round;
    plancast_query query;
    bool done;
    static uint64_t last_query;

    OK(plancast_local_host_address(local, &address));
    OK(plancast_coordinator_open(SIZED(plancast_coordinator_options, .tcp = tcp), &coordinator));
    OK(plancast_coordinator_host(coordinator, address, &host));
    OK(plancast_plan_build(text(""), &stage, 1, NULL, 0, &plan));
    OK(plancast_round_new(key(++last_query), NULL, &round));
    OK(plancast_round_place(round, 0, host, workers, 2));
    OK(plancast_dispatch(coordinator, plan, round, LONG_MS, &query));

    plancast_status status = plancast_query_wait(query, PLANCAST_FOREVER, &done);
    if (status == PLANCAST_OK) {
        plancast_outcome outcome = {.struct_size = sizeof outcome};
        OK(plancast_query_outcome(query, 1, &outcome));
        REQUIRE(is(outcome.data, "a=b"));
    }
    return status;
}

static void a_host_survives_kills_and_leaves_nothing(void) {
    const plancast_tcp_options tcp = {.struct_size = sizeof tcp, .token = text("the token of this one test")};
    const char *environment[] = {"ANSWER=a=b", NULL};
    plancast_local_host host;
    OK(plancast_local_host_start(
        self, 2,
        SIZED(plancast_local_host_options, .address = "127.0.0.1:0", .store_dir = ".",
              .store = SIZED(plancast_store_options, .size = 1 << 20), .environment = environment,
              .service = SIZED(plancast_service_options, .tcp = &tcp, .mailbox_dir = ".")),
        LONG_MS, &host));
    OK(ask(host, &tcp));

    uint32_t before, after;
    OK(plancast_local_host_worker_pid(host, 1, &before));
    OK(plancast_local_host_kill_worker(host, 1));
    OK(plancast_local_host_wait_ready(host, LONG_MS));
    OK(plancast_local_host_worker_pid(host, 1, &after));
    REQUIRE(after != 0 && after != before);

    OK(plancast_local_host_stop_writer(host));
    REQUIRE(ask(host, &tcp) == PLANCAST_UNREACHABLE);
    OK(plancast_local_host_restart_writer(host));
    OK(ask(host, &tcp));
    OK(plancast_check(host));
    OK(plancast_reload_credentials(host));

    plancast_store its_store;
    plancast_inbox inbox;
    OK(plancast_local_host_store(host, &its_store));
    OK(plancast_local_host_close(host, LONG_MS));
    REQUIRE(plancast_inbox_open(its_store, 9, 0, &inbox) == PLANCAST_REMOVED);
    REQUIRE(kill((pid_t)after, 0) == -1 && errno == ESRCH);
}

static void a_host_that_cannot_start_says_why(void) {
    const char *const failing[] = {"false", NULL};
    const char *environment[] = {"ANSWER", NULL};
    plancast_local_host host;
    FAILS(plancast_local_host_start(NULL, 1, NULL, LONG_MS, &host), PLANCAST_INVALID_INPUT, "argv");
    FAILS(plancast_local_host_start(failing, 1, NULL, LONG_MS, &host), PLANCAST_WORKER_DIED, "status: 1");
    FAILS(plancast_local_host_start(self, 1, SIZED(plancast_local_host_options, .environment = environment),
                                    LONG_MS, &host),
          PLANCAST_INVALID_INPUT, "NAME=VALUE");
}

int main(void) {
    plancast_worker worker = {.struct_size = sizeof worker};
    OK(plancast_worker_attach(0, &worker));
    if (worker.found)
        return work(worker.inbox);

    RUN(a_host_survives_kills_and_leaves_nothing);
    RUN(a_host_that_cannot_start_says_why);
}
