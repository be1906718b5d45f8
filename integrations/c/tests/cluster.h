/* Hosts whose writers and workers are child processes, on loopback, and a coordinator in this one. */
#ifndef CLUSTER_H
#define CLUSTER_H

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "harness.h"

#define COUNT(array) (sizeof(array) / sizeof(array)[0])
#define RUN_CLUSTER(test) (current_test = test, run(test_and_stop_children, #test))

enum { SCAN, SUM };
/* The worker that a test plays itself. */
enum { OWN_WORKER = 9 };

typedef struct {
    const char *store_path;
    char address[64];
    pid_t writer;
    plancast_host host;
} node;

static const plancast_tcp_options with_token = {.struct_size = sizeof with_token,
                                                .token_file = "token"};
static plancast_coordinator coordinator;
static plancast_plan plan;
static pid_t children[16];
static size_t child_count;
static void (*current_test)(void);

/* The child does not outlive a test that aborts. */
static inline pid_t start_child(void) {
    pid_t child = fork();
    REQUIRE(child >= 0 && child_count < COUNT(children));
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    children[child_count++] = child;
    return child;
}

/* A child that has failed a check has died of something other than SIGKILL. */
static inline void test_and_stop_children(void) {
    current_test();
    while (child_count > 0) {
        int status;
        pid_t child = children[--child_count];
        kill(child, SIGKILL);
        pid_t reaped = waitpid(child, &status, 0);
        REQUIRE(reaped == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    }
}

static inline plancast_store open_store(const char *path) {
    plancast_store opened;
    OK(plancast_store_open(
        path, SIZED(plancast_store_options, .flags = PLANCAST_STORE_CREATE, .size = 4 << 20),
        &opened));
    return opened;
}

/* Returns once the writer listens. */
static inline node start_writer(const char *store_path, plancast_service_options options) {
    node started = {.store_path = store_path};
    int ends[2];
    REQUIRE(pipe(ends) == 0);

    started.writer = start_child();
    if (started.writer == 0) {
        plancast_server server;
        const char *address;
        options.struct_size = sizeof options;
        options.mailbox_dir = "mail";
        options.tcp = &with_token;
        OK(plancast_server_open(open_store(store_path), "127.0.0.1:0", &options, &server));
        OK(plancast_server_address(server, &address));
        REQUIRE(write(ends[1], address, strlen(address)) > 0);
        for (;;)
            OK(plancast_server_step(server, PLANCAST_FOREVER));
    }

    close(ends[1]);
    REQUIRE(read(ends[0], started.address, sizeof started.address - 1) > 0);
    close(ends[0]);
    return started;
}

/* It has no thread, so that the next test can fork. */
static inline void start_coordinator(uint32_t flags) {
    const plancast_bytes stages[] = {text("scan"), text("sum")};
    const plancast_edge edge = {SCAN, SUM, PLANCAST_EDGE_MATERIALIZED};
    OK(plancast_plan_build(text("common"), stages, 2, &edge, 1, &plan));
    OK(plancast_coordinator_open(SIZED(plancast_coordinator_options, .tcp = &with_token,
                                       .flags = PLANCAST_COORDINATOR_THREADLESS | flags),
                                 &coordinator));
}

static inline void add_host(node *added) {
    OK(plancast_coordinator_host(coordinator, added->address, &added->host));
}

static inline plancast_round new_round(const plancast_round_options *options) {
    static uint64_t last_query;
    plancast_round round;
    OK(plancast_round_new(key(++last_query), options, &round));
    return round;
}

/* Releases the round. */
static inline plancast_query dispatch(plancast_round round) {
    plancast_query query;
    OK(plancast_dispatch(coordinator, plan, round, LONG_MS, &query));
    plancast_release(round);
    return query;
}

static inline plancast_status end_of(plancast_query query) {
    bool done;
    return plancast_query_wait(query, PLANCAST_FOREVER, &done);
}

/* One turn of an engine's event loop, for a wait that began at `began`. */
static inline void turn(time_t began) {
    struct pollfd sockets = {.events = POLLIN};
    int32_t timeout_ms;
    REQUIRE(time(NULL) - began < LONG_MS / 1000);
    OK(plancast_coordinator_descriptor(coordinator, &sockets.fd));
    OK(plancast_coordinator_timeout(coordinator, &timeout_ms));
    poll(&sockets, 1, timeout_ms);
    OK(plancast_coordinator_step(coordinator, 0));
}

static inline plancast_task next_task(plancast_inbox inbox) {
    plancast_task task = 0;
    for (time_t began = time(NULL); plancast_inbox_next(inbox, 5, &task) == PLANCAST_TIMED_OUT;)
        turn(began);
    REQUIRE(task != 0);
    return task;
}

#endif
