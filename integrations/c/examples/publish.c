/* One process publishes a plan, and four forked workers each read their own stage in place. */
#include <plancast.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORKERS = 4, TIMEOUT_MS = 60000 };

static const plancast_key key = {.session = 7, .query = 1};

static void try(plancast_status status) {
    if (status != PLANCAST_OK) {
        fprintf(stderr, "%s\n", plancast_message());
        exit(1);
    }
}

static plancast_bytes text(const char *string) { return (plancast_bytes){string, strlen(string)}; }

static void work(const char *name, int number) {
    plancast_store store;
    plancast_reader reader;
    plancast_view view;
    plancast_bytes stage;

    /* Handles do not survive a fork, so a worker makes its own. */
    try(plancast_store_open(name, NULL, &store));
    try(plancast_reader_open(store, PLANCAST_ANONYMOUS, &reader));
    try(plancast_reader_wait(reader, key, TIMEOUT_MS, &view));
    try(plancast_read(view, number % 2, &stage));
    printf("worker %d runs: %.*s\n", number, (int)stage.size, (const char *)stage.data);
    plancast_release_all();
}

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "example";
    plancast_store_options create = {.struct_size = sizeof create, .flags = PLANCAST_STORE_CREATE};
    plancast_keep keep = {.struct_size = sizeof keep, .claims = WORKERS};
    plancast_usage usage = {.struct_size = sizeof usage};
    const plancast_bytes stages[] = {text("scan orders"), text("hash join")};
    plancast_store store;
    plancast_writer writer;
    plancast_plan plan;
    int status, failed = 0;

    try(plancast_store_open(name, &create, &store));
    for (int number = 0; number < WORKERS; number++) {
        if (fork() == 0) {
            work(name, number);
            return 0;
        }
    }

    try(plancast_plan_build(text("range table"), stages, 2, NULL, 0, &plan));
    try(plancast_writer_open(store, &writer));
    try(plancast_writer_publish_plan(writer, key, plan, &keep, TIMEOUT_MS));

    while (wait(&status) > 0)
        failed |= status != 0;
    try(plancast_store_usage(store, &usage));
    printf("%zu entries are left\n", usage.entries);

    plancast_release_all();
    try(plancast_store_remove(name));
    return failed || usage.entries != 0;
}
