/* Each test gets a new store, in the directory that the program is run in. */
#ifndef HARNESS_H
#define HARNESS_H

#include <plancast.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STORE_PATH "./store"
#define LONG_MS 60000

#define REQUIRE(condition) require(condition, #condition, __FILE__, __LINE__)
#define OK(call) REQUIRE((call) == PLANCAST_OK)
#define FAILS(call, status, words) REQUIRE((call) == (status) && strstr(plancast_message(), words))
#define SIZED(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})
#define RUN(test) run(test, #test)

static plancast_store store;

static inline void require(bool holds, const char *what, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: %s\nlast message: %s\n", file, line, what, plancast_message());
        abort();
    }
}

static inline plancast_key key(uint64_t query) {
    return (plancast_key){.session = 7, .query = query};
}

static inline plancast_bytes text(const char *string) {
    return (plancast_bytes){string, strlen(string)};
}

static inline bool is(plancast_bytes bytes, const char *string) {
    return bytes.size == strlen(string) && memcmp(bytes.data, string, bytes.size) == 0;
}

static inline bool part_is(plancast_handle handle, int64_t part, const char *string) {
    plancast_bytes bytes;
    return plancast_read(handle, part, &bytes) == PLANCAST_OK && is(bytes, string);
}

static inline plancast_usage usage(void) {
    plancast_usage found = {.struct_size = sizeof found};
    OK(plancast_store_usage(store, &found));
    return found;
}

static inline bool rings(plancast_handle handle, int timeout_ms) {
    struct pollfd bell = {.events = POLLIN};
    OK(plancast_doorbell(handle, &bell.fd));
    return poll(&bell, 1, timeout_ms) == 1;
}

static inline void run(void (*test)(void), const char *name) {
    fprintf(stderr, "%s ... ", name);
    OK(plancast_store_open(
        STORE_PATH,
        SIZED(plancast_store_options, .flags = PLANCAST_STORE_CREATE, .size = 4 << 20), &store));
    test();
    plancast_release_all();
    OK(plancast_store_remove(STORE_PATH));
    fprintf(stderr, "ok\n");
}

#endif
