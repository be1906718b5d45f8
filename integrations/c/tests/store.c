/* Handles, arguments, and the store's side of the interface. */
#include <glob.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

static plancast_writer writer;
static plancast_reader reader;

static void attach(void) {
    OK(plancast_writer_open(store, &writer));
    OK(plancast_reader_open(store, PLANCAST_ANONYMOUS, &reader));
}

static plancast_status publish(uint64_t query, const plancast_keep *keep) {
    return plancast_writer_publish(writer, key(query), text("plan"), keep, LONG_MS);
}

static plancast_view publish_and_view(uint64_t query) {
    plancast_view view;
    OK(publish(query, SIZED(plancast_keep, .claims = 1)));
    OK(plancast_reader_wait(reader, key(query), 0, &view));
    return view;
}

static size_t count_files(const char *pattern) {
    glob_t found;
    REQUIRE(glob(pattern, 0, NULL, &found) == 0);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void null_stale_and_mistaken_handles_are_errors(void) {
    attach();
    plancast_view view = publish_and_view(1);
    plancast_release(view);
    plancast_view next = publish_and_view(2);
    plancast_release(view);
    plancast_release(0);

    FAILS(plancast_check(view), PLANCAST_INVALID_INPUT, "released");
    FAILS(plancast_check(0), PLANCAST_INVALID_INPUT, "not a handle");
    FAILS(plancast_check(UINT64_MAX), PLANCAST_INVALID_INPUT, "not a handle");
    FAILS(plancast_writer_open(reader, &writer), PLANCAST_INVALID_INPUT, "not a store");
    REQUIRE(part_is(next, PLANCAST_PART_COMMON, "plan"));
}

static void bad_arguments_are_refused_before_they_have_any_effect(void) {
    plancast_view view;
    plancast_bytes bytes;
    const plancast_keep *once = SIZED(plancast_keep, .claims = 1);
    attach();

    FAILS(plancast_store_open(NULL, NULL, &store), PLANCAST_INVALID_INPUT, "`name` is NULL");
    FAILS(publish(1, NULL), PLANCAST_INVALID_INPUT, "exactly one");
    FAILS(publish(1, SIZED(plancast_keep, .flags = 64)), PLANCAST_INVALID_INPUT, "0x40");
    FAILS(plancast_writer_publish(writer, key(1), (plancast_bytes){NULL, 3}, once, 0),
          PLANCAST_INVALID_INPUT, "is NULL");
    FAILS(plancast_writer_publish(writer, key(1), (plancast_bytes){"", SIZE_MAX}, once, 0),
          PLANCAST_INVALID_INPUT, "negative");

    OK(publish(1, once));
    FAILS(plancast_reader_wait(reader, key(1), 0, NULL), PLANCAST_INVALID_INPUT, "NULL");
    OK(plancast_reader_wait(reader, key(1), 0, &view));
    FAILS(plancast_read(view, 0, &bytes), PLANCAST_WRONG_TYPE, "not a plan");
    FAILS(plancast_read(view, -9, &bytes), PLANCAST_INVALID_INPUT, "-9");
}

static void structs_of_older_and_newer_programs_are_understood(void) {
    struct {
        plancast_keep known;
        uint64_t later;
    } newer = {.known = {.struct_size = sizeof newer, .claims = 1}, .later = 0};
    plancast_keep older = {.struct_size = offsetof(plancast_keep, names), .claims = 1};
    plancast_usage brief = {.struct_size = offsetof(plancast_usage, entries), .entries = 99};
    older.name_count = 99;
    attach();

    OK(publish(1, &older));
    OK(publish(2, &newer.known));

    newer.later = 1; /* cppcheck-suppress unreadVariable */
    FAILS(publish(3, &newer.known), PLANCAST_WRONG_VERSION, "upgrade");
    FAILS(publish(3, &(plancast_keep){.claims = 1}), PLANCAST_INVALID_INPUT, "sizeof(plancast_keep)");

    OK(plancast_store_usage(store, &brief));
    REQUIRE(brief.used_bytes > 0 && brief.entries == 99);
}

static void one_call_releases_everything_after_a_longjmp(void) {
    static jmp_buf recovery;
    size_t descriptors = count_files("/proc/self/fd/*");
    if (setjmp(recovery) == 0) {
        attach();
        publish_and_view(1);
        REQUIRE(!rings(reader, 0) && usage().entries == 1);
        longjmp(recovery, 1);
    }

    plancast_release_all();
    OK(plancast_store_open(STORE_PATH, NULL, &store));
    REQUIRE(usage().entries == 0 && usage().attached == 0);
    REQUIRE(count_files("/proc/self/fd/*") == descriptors);
}

static void a_mark_spares_older_handles_and_a_view_outlives_its_reader(void) {
    attach();
    plancast_view older = publish_and_view(1);
    uint64_t mark = plancast_mark();
    publish_and_view(2);

    plancast_release_since(mark);
    plancast_release(reader);
    REQUIRE(usage().entries == 1 && part_is(older, PLANCAST_PART_COMMON, "plan"));
}

static void *publish_one_and_release_all(void *unused) {
    publish_and_view(2);
    plancast_release_all();
    return unused;
}

static void a_thread_releases_only_its_own_handles(void) {
    pthread_t thread;
    attach();
    plancast_view view = publish_and_view(1);
    REQUIRE(pthread_create(&thread, NULL, publish_one_and_release_all, NULL) == 0);
    REQUIRE(pthread_join(thread, NULL) == 0);
    REQUIRE(usage().entries == 1);

    /* This would take the room of the first view, had that been released. */
    OK(plancast_writer_publish(writer, key(3), text("other"), SIZED(plancast_keep, .claims = 1), 0));
    REQUIRE(part_is(view, PLANCAST_PART_COMMON, "plan"));
}

static void every_status_has_a_name(void) {
    REQUIRE(strcmp(plancast_status_name(PLANCAST_OK), "PLANCAST_OK") == 0);
    REQUIRE(strcmp(plancast_status_name(PLANCAST_WORKER_DIED), "PLANCAST_WORKER_DIED") == 0);
    for (plancast_status status = PLANCAST_OK; status <= PLANCAST_WORKER_DIED; status++)
        REQUIRE(strncmp(plancast_status_name(status), "PLANCAST_", 9) == 0);
    REQUIRE(strcmp(plancast_status_name(-1), "an unknown status") == 0);
}

static void an_option_that_would_have_no_effect_is_refused(void) {
    plancast_store other;
    uint32_t flags = PLANCAST_STORE_CREATE | PLANCAST_STORE_NO_OVERFLOW;
    FAILS(plancast_store_open(STORE_PATH, SIZED(plancast_store_options, .flags = flags), &other),
          PLANCAST_ALREADY_EXISTS, "overflow limit");
    FAILS(plancast_store_open(STORE_PATH, SIZED(plancast_store_options, .group = 7), &other),
          PLANCAST_INVALID_INPUT, "PLANCAST_STORE_GROUP");
}

static void a_wait_resumes_and_rings_its_doorbell_without_a_thread(void) {
    plancast_view view;
    attach();

    REQUIRE(!rings(reader, 0));
    FAILS(plancast_reader_wait(reader, key(1), 1, &view), PLANCAST_TIMED_OUT, "7.1.0");
    FAILS(plancast_reader_wait(reader, key(1), -5, &view), PLANCAST_TIMED_OUT, "7.1.0");

    OK(publish(1, SIZED(plancast_keep, .claims = 1)));
    REQUIRE(rings(reader, LONG_MS));

    OK(plancast_doorbell_clear(reader));
    REQUIRE(!rings(reader, 0));
    OK(plancast_reader_wait(reader, key(1), PLANCAST_FOREVER, &view));
    REQUIRE(count_files("/proc/self/task/*") == 1);
}

static void names_leases_and_cancels_end_entries(void) {
    const uint32_t names[] = {4, 5};
    plancast_reader named;
    plancast_view view;
    attach();

    OK(publish(1, SIZED(plancast_keep, .names = names, .name_count = 2)));
    OK(plancast_reader_open(store, 4, &named));
    OK(plancast_reader_wait(named, key(1), 0, &view));
    plancast_release(view);
    FAILS(plancast_writer_revoke(writer, key(1), 4), PLANCAST_NOT_FOUND, "claim");
    OK(plancast_writer_revoke(writer, key(1), 5));

    OK(publish(2, SIZED(plancast_keep, .flags = PLANCAST_KEEP_LEASE)));
    OK(plancast_writer_end_lease(writer, key(2)));

    OK(publish(3, SIZED(plancast_keep, .claims = 2)));
    OK(plancast_writer_end_session(writer, 0, 7, NULL, LONG_MS));
    REQUIRE(usage().entries == 0);

    OK(plancast_writer_cancel(writer, key(4), "caf\xe9 %s", LONG_MS));
    FAILS(plancast_reader_wait(reader, key(4), 0, &view), PLANCAST_CANCELLED, "caf\xef\xbf\xbd %s");
}

static void a_killed_owner_ends_the_wait(void) {
    plancast_view view;
    attach();

    pid_t child = fork();
    if (child == 0) {
        OK(plancast_store_open(STORE_PATH, NULL, &store));
        OK(plancast_writer_open(store, &writer));
        OK(plancast_writer_own_session(writer, 0, 7));
        raise(SIGKILL);
    }

    FAILS(plancast_reader_wait(reader, key(1), LONG_MS, &view), PLANCAST_WRITER_DIED, "7.1.0");
    REQUIRE(waitpid(child, NULL, 0) == child);
}

static void the_cache_gives_one_vacancy_and_then_the_entry(void) {
    plancast_cache cache;
    plancast_digest digest;
    plancast_view view;
    plancast_vacancy vacancy, none;
    plancast_cached listed;
    plancast_bytes bytes;
    size_t count;
    OK(plancast_cache_open(store, 0, &cache));
    OK(plancast_digest_of(text("abc"), &digest));
    REQUIRE(memcmp(digest.bytes, "\x64\x37\xb3\xac", 4) == 0);

    OK(plancast_cache_lookup(cache, digest, 0, &view, &vacancy));
    REQUIRE(view == 0 && vacancy != 0);
    FAILS(plancast_cache_lookup(cache, digest, 1, &view, &none), PLANCAST_TIMED_OUT, "making it");
    FAILS(plancast_cache_peek(cache, digest, &view), PLANCAST_NOT_FOUND, "6437b3ac");
    OK(plancast_vacancy_fill(vacancy, text("plan"), LONG_MS));
    FAILS(plancast_vacancy_fill(vacancy, text("again"), LONG_MS), PLANCAST_INVALID_INPUT, "used");

    OK(plancast_cache_list(cache, &listed, 1, &count));
    REQUIRE(count == 1 && listed.size == 4 && memcmp(&listed.digest, &digest, sizeof digest) == 0);
    OK(plancast_cache_lookup(cache, digest, 0, &view, &none));
    OK(plancast_cache_evict(cache, view));
    OK(plancast_read(view, PLANCAST_PART_COMMON, &bytes));
    REQUIRE(none == 0 && is(bytes, "plan") && (uintptr_t)bytes.data % PLANCAST_ALIGNMENT == 0);
    plancast_release(view);

    OK(plancast_cache_lookup(cache, digest, 0, &view, &vacancy));
    OK(plancast_vacancy_fill(vacancy, text("newer"), LONG_MS));
    OK(plancast_cache_clear(cache));
    REQUIRE(usage().entries == 0);
}

static atomic_bool stop;

/* It allocates nothing, since AddressSanitizer's allocator is not safe across such a fork. */
static void *keep_the_table_busy(void *view) {
    while (!stop)
        OK(plancast_check(*(const plancast_view *)view));
    return NULL;
}

static void a_child_gets_errors_and_no_deadlock_from_inherited_handles(void) {
    pthread_t thread;
    attach();

    plancast_view view = publish_and_view(1);
    REQUIRE(pthread_create(&thread, NULL, keep_the_table_busy, &view) == 0);

    for (int n = 0; n < 50; n++) {
        int status;
        if (fork() == 0) {
            alarm(LONG_MS / 1000);
            FAILS(plancast_check(view), PLANCAST_FORKED, "fork");
            plancast_release(view);
            OK(plancast_store_open(STORE_PATH, NULL, &store));
            FAILS(plancast_check(view), PLANCAST_FORKED, "fork");
            plancast_release_all();
            _exit(0);
        }
        REQUIRE(wait(&status) > 0 && status == 0);
    }

    stop = true;
    pthread_join(thread, NULL);
    REQUIRE(usage().entries == 1 && part_is(view, PLANCAST_PART_COMMON, "plan"));
}

int main(void) {
    RUN(null_stale_and_mistaken_handles_are_errors);
    RUN(bad_arguments_are_refused_before_they_have_any_effect);
    RUN(structs_of_older_and_newer_programs_are_understood);
    RUN(one_call_releases_everything_after_a_longjmp);
    RUN(a_mark_spares_older_handles_and_a_view_outlives_its_reader);
    RUN(a_thread_releases_only_its_own_handles);
    RUN(every_status_has_a_name);
    RUN(an_option_that_would_have_no_effect_is_refused);
    RUN(a_wait_resumes_and_rings_its_doorbell_without_a_thread);
    RUN(names_leases_and_cancels_end_entries);
    RUN(a_killed_owner_ends_the_wait);
    RUN(the_cache_gives_one_vacancy_and_then_the_entry);
    RUN(a_child_gets_errors_and_no_deadlock_from_inherited_handles);
}
