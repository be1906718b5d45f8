/*
 * plancast: gets a query plan to every worker process of an MPP cluster.
 *
 * - A call returns PLANCAST_OK or a status, and plancast_message() then has the cause. A call that
 *   fails leaves its results unwritten.
 * - Handles are integers that are never reused. One that is 0, released or of the wrong kind gives
 *   PLANCAST_INVALID_INPUT, and one inherited through fork() gives PLANCAST_FORKED.
 * - Handles may be released in any order, and used from any thread.
 * - A struct that starts with struct_size can grow. Zero it, and set struct_size to its sizeof. A
 *   field that is 0 or NULL has its default, and so do all when the pointer to options is NULL.
 * - Pointers that are passed in must be valid or NULL, and are not kept after the call.
 * - Times are in milliseconds. A timeout of 0 or less does not wait. Signals do not end a wait.
 *
 * Generated from the Rust source by `scripts/test-c --write-header`.
 */

#ifndef PLANCAST_H
#define PLANCAST_H

#include <stddef.h>
#include <stdint.h>

/* A program that defines `true` has a bool already, as Greenplum 6 has. Any one byte will do. */
#if !defined(__cplusplus) && !defined(true)
#include <stdbool.h>
#endif
typedef char plancast_bool_must_be_one_byte[sizeof(bool) == 1 ? 1 : -1];

/**
 * A timeout without a limit.
 */
#define PLANCAST_FOREVER 9223372036854775807

/**
 * The failure only echoes another, so the coordinator allows a moment for the real cause to come.
 */
#define PLANCAST_FAILURE_CONSEQUENCE 1

/**
 * Success.
 */
#define PLANCAST_OK 0

/**
 * The deadline passed.
 */
#define PLANCAST_TIMED_OUT 1

/**
 * The key or query was cancelled. The message has the reason.
 */
#define PLANCAST_CANCELLED 2

/**
 * The key or query failed. The message has the first cause.
 */
#define PLANCAST_FAILED 3

/**
 * The query ended gracefully before this reader took its view.
 */
#define PLANCAST_FINISHED 4

/**
 * The writer died, or gave up, before it had published.
 */
#define PLANCAST_WRITER_DIED 5

/**
 * No claim is left for this reader.
 */
#define PLANCAST_CONSUMED 6

/**
 * The entry's time to live ran out.
 */
#define PLANCAST_EXPIRED 7

/**
 * The store's file was removed.
 */
#define PLANCAST_REMOVED 8

/**
 * There is no such store, stage, worker or file.
 */
#define PLANCAST_NOT_FOUND 9

/**
 * The store, key or worker id is taken.
 */
#define PLANCAST_ALREADY_EXISTS 10

/**
 * Memory, entries, slots, disk space or a quota ran out.
 */
#define PLANCAST_FULL 11

/**
 * The input is past a stated limit of size or depth.
 */
#define PLANCAST_TOO_LARGE 12

/**
 * The bytes hold another type than the one asked for.
 */
#define PLANCAST_WRONG_TYPE 13

/**
 * A store, plan, archive or mailbox failed its checks.
 */
#define PLANCAST_DAMAGED 14

/**
 * The format or protocol version is not one that this build reads.
 */
#define PLANCAST_WRONG_VERSION 15

/**
 * Ownership, permissions or credentials were refused.
 */
#define PLANCAST_DENIED 16

/**
 * The handle was inherited through fork().
 */
#define PLANCAST_FORKED 17

/**
 * An argument or the order of calls is wrong.
 */
#define PLANCAST_INVALID_INPUT 18

/**
 * A host could not be reached, or its connection was lost.
 */
#define PLANCAST_UNREACHABLE 19

/**
 * A worker or host cannot take more work now.
 */
#define PLANCAST_BUSY 20

/**
 * A peer sent something that the protocol does not allow.
 */
#define PLANCAST_PROTOCOL 21

/**
 * The kernel or file system lacks something that plancast needs.
 */
#define PLANCAST_UNSUPPORTED 22

/**
 * Any other failure of the operating system.
 */
#define PLANCAST_IO 23

/**
 * A task's worker died, or closed its inbox, before it had ended the task.
 */
#define PLANCAST_WORKER_DIED 24

/**
 * How long to poll a doorbell for, so that deaths are still noticed within a second.
 */
#define PLANCAST_PATIENCE_MS 400

/**
 * Create the store if there is none. Any number of processes may race to.
 */
#define PLANCAST_STORE_CREATE 1

/**
 * With PLANCAST_STORE_CREATE, give PLANCAST_ALREADY_EXISTS if there is one.
 */
#define PLANCAST_STORE_EXCLUSIVE 2

/**
 * Map every page now rather than on first touch.
 */
#define PLANCAST_STORE_PREFAULT 4

/**
 * Share the store with `group`, and accept another user's store that is shared with it.
 */
#define PLANCAST_STORE_GROUP 8

/**
 * Keep the store within `size`, whatever `max_overflow` says.
 */
#define PLANCAST_STORE_NO_OVERFLOW 16

/**
 * Keep the entry for any number of views, until its lease ends or its writer dies.
 */
#define PLANCAST_KEEP_LEASE 1

/**
 * Wait for room until the timeout, rather than give PLANCAST_FULL at once.
 */
#define PLANCAST_KEEP_WAIT_FOR_SPACE 2

/**
 * Rows flow while both stages run, so they start together.
 */
#define PLANCAST_EDGE_STREAMING 0

/**
 * The consumer takes in everything before it goes on, but they still start together.
 */
#define PLANCAST_EDGE_PIPELINE_BREAKER 1

/**
 * In a staged round, the consumer starts once the producer has succeeded.
 */
#define PLANCAST_EDGE_MATERIALIZED 2

/**
 * A reader without a name.
 */
#define PLANCAST_ANONYMOUS -1

/**
 * The part that is the published bytes, or a plan's common section.
 */
#define PLANCAST_PART_COMMON -1

/**
 * The part that is a round's parameters.
 */
#define PLANCAST_PART_PARAMS -2

/**
 * The part that is a round's context.
 */
#define PLANCAST_PART_CONTEXT -3

/**
 * The part that is for one task alone.
 */
#define PLANCAST_PART_TASK_PARAMS -4

/**
 * Let a server listen beyond loopback without TLS, on a network that is trusted.
 */
#define PLANCAST_TCP_ALLOW_PLAINTEXT 1

/**
 * Start no thread. Sockets and deadlines are then served only during calls.
 */
#define PLANCAST_COORDINATOR_THREADLESS 1

/**
 * Never compress a plan. That is quicker on a link faster than about 1 GB/s.
 */
#define PLANCAST_COORDINATOR_NO_COMPRESSION 2

/**
 * Start a stage only when those that feed it through materialized edges have succeeded.
 * Every host needs a `mailbox_dir`. C tasks move their rows themselves, and leave empty mailboxes.
 */
#define PLANCAST_ROUND_STAGED 1

/**
 * Let a task wait for a worker that is busy or absent, rather than fail the query.
 */
#define PLANCAST_ROUND_QUEUE 2

/**
 * Let the query wait for room in a full store, rather than fail.
 */
#define PLANCAST_ROUND_WAIT_FOR_SPACE 4

/**
 * A run of bytes. `data` may be NULL if `size` is 0.
 */
typedef struct plancast_bytes {
  const void *data;
  size_t size;
} plancast_bytes;

/**
 * A task's failure, in the engine's own terms.
 */
typedef struct plancast_failure {
  size_t struct_size;
  /**
   * Such as a SQLSTATE.
   */
  int32_t code;
  /**
   * PLANCAST_FAILURE_ flags. They are not passed on.
   */
  uint32_t flags;
  /**
   * Cut at 4 KiB. Bytes that are not UTF-8 arrive as U+FFFD.
   */
  const char* message;
  /**
   * Such as a serialized error report.
   */
  struct plancast_bytes data;
} plancast_failure;

/**
 * A handle of any kind. 0 is never one.
 */
typedef uint64_t plancast_handle;

/**
 * PLANCAST_OK or a cause. Later versions may add causes.
 */
typedef int32_t plancast_status;

/**
 * How to open a store. The sizes apply only when one is created.
 */
typedef struct plancast_store_options {
  size_t struct_size;
  /**
   * PLANCAST_STORE_ flags.
   */
  uint32_t flags;
  uint32_t group;
  /**
   * The bytes to reserve, tables included. The default is 32 MiB.
   */
  uint64_t size;
  /**
   * The largest entry. The default is 1 GiB.
   */
  uint64_t max_plan;
  /**
   * The bytes that entries may take beyond `size`. The default is twice `max_plan`.
   */
  uint64_t max_overflow;
  /**
   * Room for live keys and tombstones. The default is 4,864, or less in a small store.
   */
  uint32_t entries;
  /**
   * Room for readers, writers and inboxes. The default is 1,152, or less in a small store.
   */
  uint32_t slots;
} plancast_store_options;

/**
 * One host's shared-memory segment.
 */
typedef plancast_handle plancast_store;

/**
 * What a store holds.
 */
typedef struct plancast_usage {
  size_t struct_size;
  uint64_t capacity_bytes;
  uint64_t used_bytes;
  /**
   * The entries that occupy memory.
   */
  size_t entries;
  /**
   * The readers, writers and inboxes that are attached.
   */
  size_t attached;
} plancast_usage;

/**
 * Publishes and cancels entries. Releasing it ends its leases.
 */
typedef plancast_handle plancast_writer;

/**
 * What names an entry. A key is used once.
 */
typedef struct plancast_key {
  /**
   * One life of a coordinator, from plancast_coordinator_origin(), or 0.
   */
  uint64_t origin;
  uint64_t session;
  uint64_t query;
  uint32_t round;
} plancast_key;

/**
 * How long an entry stays. Set one of `claims`, `names` and PLANCAST_KEEP_LEASE.
 */
typedef struct plancast_keep {
  size_t struct_size;
  /**
   * PLANCAST_KEEP_ flags.
   */
  uint32_t flags;
  /**
   * Until this many views have been taken and released.
   */
  uint32_t claims;
  /**
   * Until each of these named readers has taken and released one view.
   */
  const uint32_t *names;
  size_t name_count;
  /**
   * When to give up on readers. The default is 10 minutes, and never for a lease.
   */
  uint64_t ttl_ms;
} plancast_keep;

/**
 * An immutable graph of stages. Hosts keep their copy until it is released, so that running it
 * again sends only the round.
 */
typedef plancast_handle plancast_plan;

/**
 * Says that one stage feeds another.
 */
typedef struct plancast_edge {
  uint32_t from;
  uint32_t to;
  /**
   * A PLANCAST_EDGE_ value.
   */
  uint32_t kind;
} plancast_edge;

/**
 * Takes views of entries.
 */
typedef plancast_handle plancast_reader;

/**
 * A read-only borrow of an entry. Releasing the last one frees the entry.
 */
typedef plancast_handle plancast_view;

/**
 * Where a worker gets its tasks, one at a time.
 */
typedef plancast_handle plancast_inbox;

/**
 * One stage of one round, given to one worker. Releasing it unfinished fails the query.
 */
typedef plancast_handle plancast_task;

/**
 * What a task is to run.
 */
typedef struct plancast_assignment {
  size_t struct_size;
  struct plancast_key key;
  uint32_t stage;
  /**
   * The worker's position among all that run the stage, in the order of placement. It is 0 in
   * the coordinator.
   */
  uint32_t index;
} plancast_assignment;

/**
 * TCP needs a token or a client certificate. A Unix socket needs none of this.
 */
typedef struct plancast_tcp_options {
  size_t struct_size;
  /**
   * PLANCAST_TCP_ flags.
   */
  uint32_t flags;
  /**
   * How long the other machine may be silent. The default is 10,000, and the least 2,000.
   */
  uint32_t peer_timeout_ms;
  /**
   * The shared token.
   */
  struct plancast_bytes token;
  /**
   * A text file with the shared token, in place of `token`.
   */
  const char* token_file;
  /**
   * A PEM file of the authorities to trust.
   */
  const char* tls_ca_file;
  /**
   * PEM files of this end's certificate and its key.
   */
  const char* tls_cert_file;
  const char* tls_key_file;
} plancast_tcp_options;

/**
 * How to make a coordinator.
 */
typedef struct plancast_coordinator_options {
  size_t struct_size;
  /**
   * PLANCAST_COORDINATOR_ flags.
   */
  uint32_t flags;
  const struct plancast_tcp_options *tcp;
} plancast_coordinator_options;

/**
 * Sends plans to hosts and follows their queries. Its connections close when it, its queries and
 * its links have all been released.
 */
typedef plancast_handle plancast_coordinator;

/**
 * One host's writer, as one coordinator knows it.
 */
typedef plancast_handle plancast_host;

/**
 * One dispatched round. Releasing it before its end cancels it.
 */
typedef plancast_handle plancast_query;

/**
 * One task's success.
 */
typedef struct plancast_outcome {
  size_t struct_size;
  uint32_t stage;
  /**
   * Its position among the stage's tasks.
   */
  uint32_t index;
  /**
   * Its worker's id, or 0 in the coordinator.
   */
  uint32_t worker;
  /**
   * False if the query was finished before the task began.
   */
  bool ran;
  /**
   * What it returned, valid until the query is released.
   */
  struct plancast_bytes data;
} plancast_outcome;

/**
 * What applies to a whole round.
 */
typedef struct plancast_round_options {
  size_t struct_size;
  /**
   * PLANCAST_ROUND_ flags.
   */
  uint32_t flags;
  /**
   * The parameters, which every reader gets.
   */
  struct plancast_bytes params;
  /**
   * The context, such as a snapshot, which every reader gets.
   */
  struct plancast_bytes context;
} plancast_round_options;

/**
 * One execution of some of a plan's stages: where they run, and with what.
 */
typedef plancast_handle plancast_round;

/**
 * How to make a service or a server.
 */
typedef struct plancast_service_options {
  size_t struct_size;
  /**
   * Where this host's mailboxes go. Staged rounds with materialized edges need one.
   */
  const char* mailbox_dir;
  /**
   * For a server on TCP.
   */
  const struct plancast_tcp_options *tcp;
} plancast_service_options;

/**
 * A host's writer service over the engine's own transport. It starts no thread. It ends, and
 * cancels its queries, when it and its peers have been released.
 */
typedef plancast_handle plancast_service;

/**
 * A host's writer service on a socket. It starts no thread. Releasing it cancels its queries.
 */
typedef plancast_handle plancast_server;

/**
 * A coordinator's traffic with all its hosts, since it was opened.
 */
typedef struct plancast_traffic {
  size_t struct_size;
  /**
   * How many times a whole plan has been sent to a host.
   */
  uint64_t plan_transfers;
  /**
   * Protocol bytes, after compression.
   */
  uint64_t bytes_sent;
  uint64_t bytes_received;
} plancast_traffic;

/**
 * One coordinator's conversation with a service. Releasing it cancels that coordinator's queries.
 */
typedef plancast_handle plancast_peer;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The cause of this thread's last failed call, in UTF-8 and never NULL. It is valid until the next
 * call fails. It can quote text from another process.
 */
const char* plancast_message(void);

/**
 * If this thread's last failed call was a query's, and a task's failure was the cause, gives what
 * that task reported and returns true. Its pointers are valid until the next call fails.
 */
bool plancast_last_failure(struct plancast_failure *failure);

/**
 * Releases a handle. It cannot fail, and ignores 0 and handles that are released or inherited.
 * What was made from the handle stays valid, and a call on another thread runs to its end first.
 */
void plancast_release(plancast_handle handle);

/**
 * Releases every handle of this process, newest first: for use after a longjmp() and at exit.
 */
void plancast_release_all(void);

/**
 * The present moment, for plancast_release_since().
 */
uint64_t plancast_mark(void);

/**
 * Releases the handles that any thread has made since the mark, newest first.
 */
void plancast_release_since(uint64_t mark);

/**
 * Says, without waiting, whether the work on a view, task or query should go on. If not, it gives
 * the cause. PLANCAST_FINISHED asks a task to stop and succeed. A running task should call it at
 * least every PLANCAST_PATIENCE_MS.
 */
plancast_status plancast_check(plancast_handle handle);

/**
 * A descriptor to poll for reading. It belongs to the handle: do not read or close it.
 *
 * - A reader's rings when a key that a wait with timeout 0 has missed may be ready.
 * - An inbox's rings when a task arrives after such a miss, and when its task is told to stop.
 * - A service's rings when it is time for plancast_service_step().
 * - A coordinator's rings when a link may have something to transmit.
 *
 * Clear it, try what you wait for, then poll for at most PLANCAST_PATIENCE_MS.
 */
plancast_status plancast_doorbell(plancast_handle handle, int *fd);

/**
 * Makes the handle's doorbell unreadable until it rings again.
 */
plancast_status plancast_doorbell_clear(plancast_handle handle);

/**
 * Opens /dev/shm/plancast.NAME, or the path `name` if that has a slash.
 */
plancast_status plancast_store_open(const char* name,
                                    const struct plancast_store_options *options,
                                    plancast_store *store);

/**
 * Removes a store. Views stay valid; waiters and writers get PLANCAST_REMOVED.
 */
plancast_status plancast_store_remove(const char* name);

/**
 * Clears away what the dead and the expired have left, and counts the rest.
 */
plancast_status plancast_store_usage(plancast_store store, struct plancast_usage *usage);

/**
 * Attaches a writer. A writer's timeouts bound the wait for space and for the writers' lock, which
 * is held for microseconds unless its holder is stopped.
 */
plancast_status plancast_writer_open(plancast_store store, plancast_writer *writer);

/**
 * Copies `bytes` into the store under `key`, and wakes the readers that wait for it.
 */
plancast_status plancast_writer_publish(plancast_writer writer,
                                        struct plancast_key key,
                                        struct plancast_bytes bytes,
                                        const struct plancast_keep *keep,
                                        int64_t timeout_ms);

/**
 * Like plancast_writer_publish(), for a plan with stages.
 */
plancast_status plancast_writer_publish_plan(plancast_writer writer,
                                             struct plancast_key key,
                                             plancast_plan plan,
                                             const struct plancast_keep *keep,
                                             int64_t timeout_ms);

/**
 * Cancels `key`, before or after its publish. Readers get PLANCAST_CANCELLED with `reason`.
 */
plancast_status plancast_writer_cancel(plancast_writer writer,
                                       struct plancast_key key,
                                       const char* reason,
                                       int64_t timeout_ms);

/**
 * Gives up on a reader that will not come: a name, or PLANCAST_ANONYMOUS. PLANCAST_NOT_FOUND if it
 * has no claim.
 */
plancast_status plancast_writer_revoke(plancast_writer writer,
                                       struct plancast_key key,
                                       int64_t name);

/**
 * Ends this writer's lease on `key`. PLANCAST_NOT_FOUND if it has none.
 */
plancast_status plancast_writer_end_lease(plancast_writer writer, struct plancast_key key);

/**
 * Promises to publish this session's keys, so that readers get PLANCAST_WRITER_DIED if this
 * process dies first. A writer owns one session at a time.
 */
plancast_status plancast_writer_own_session(plancast_writer writer,
                                            uint64_t origin,
                                            uint64_t session);

/**
 * Cancels every entry of the session that this writer published.
 */
plancast_status plancast_writer_end_session(plancast_writer writer,
                                            uint64_t origin,
                                            uint64_t session,
                                            const char* reason,
                                            int64_t timeout_ms);

/**
 * Copies a section that all stages share, and the stages, into a plan. A stage's number is its
 * position in `stages`. Only staged rounds need edges.
 */
plancast_status plancast_plan_build(struct plancast_bytes common,
                                    const struct plancast_bytes *stages,
                                    size_t stage_count,
                                    const struct plancast_edge *edges,
                                    size_t edge_count,
                                    plancast_plan *plan);

/**
 * Attaches a reader. `name` is PLANCAST_ANONYMOUS, or below the store's number of slots.
 */
plancast_status plancast_reader_open(plancast_store store, int64_t name, plancast_reader *reader);

/**
 * Waits until `key` is published, and takes a view, which spends a claim. After
 * PLANCAST_TIMED_OUT, call again to resume. With timeout 0, a miss arms the reader's doorbell.
 */
plancast_status plancast_reader_wait(plancast_reader reader,
                                     struct plancast_key key,
                                     int64_t timeout_ms,
                                     plancast_view *view);

/**
 * Gives one part of a view or task, in place. `part` is a stage's number or a PLANCAST_PART_ value.
 *
 * The bytes are read-only and never change. They are valid until the handle is released or the task
 * ends, and not in a forked child.
 */
plancast_status plancast_read(plancast_handle handle, int64_t part, struct plancast_bytes *bytes);

/**
 * How many stages the plan of a view or task has.
 */
plancast_status plancast_count_stages(plancast_handle handle, size_t *count);

/**
 * How many workers, on all hosts, run `stage` in the round of a view or task.
 */
plancast_status plancast_count_workers(plancast_handle handle, uint32_t stage, uint32_t *count);

/**
 * Opens the inbox of the worker with this id, which the engine chooses. `max_outcome` is the most
 * data that a task may return, up to 16 MiB; 0 means 1 MiB.
 */
plancast_status plancast_inbox_open(plancast_store store,
                                    uint32_t worker,
                                    size_t max_outcome,
                                    plancast_inbox *inbox);

/**
 * Waits for the next task. After PLANCAST_TIMED_OUT, call again to resume. With timeout 0, a miss
 * arms the inbox's doorbell. PLANCAST_BUSY while another thread is in this call.
 */
plancast_status plancast_inbox_next(plancast_inbox inbox, int64_t timeout_ms, plancast_task *task);

/**
 * Says which stage of which round the task is. plancast_read() has the bytes.
 */
plancast_status plancast_task_assignment(plancast_task task,
                                         struct plancast_assignment *assignment);

/**
 * Lets go of the plan, so that a long task does not keep it in memory. What plancast_read() gave is
 * no longer valid.
 */
plancast_status plancast_task_release_view(plancast_task task);

/**
 * Reports success, with `data` for the coordinator, and releases the task. After any status but
 * PLANCAST_INVALID_INPUT, such as PLANCAST_TOO_LARGE, it has been reported as failed and released.
 */
plancast_status plancast_task_succeed(plancast_task task, struct plancast_bytes data);

/**
 * Reports a failure, which fails the query, and releases the task.
 */
plancast_status plancast_task_fail(plancast_task task, const struct plancast_failure *failure);

/**
 * Makes a coordinator. Unless it is threadless, it has one thread, which takes no signals.
 */
plancast_status plancast_coordinator_open(const struct plancast_coordinator_options *options,
                                          plancast_coordinator *coordinator);

/**
 * A random number for this coordinator's keys, so that after a restart it inherits none.
 */
plancast_status plancast_coordinator_origin(plancast_coordinator coordinator, uint64_t *origin);

/**
 * The writer at host:port, or at a socket path if `address` has a slash. A name is resolved now.
 * It is connected when there is something to send, and again after a loss.
 */
plancast_status plancast_coordinator_host(plancast_coordinator coordinator,
                                          const char* address,
                                          plancast_host *host);

/**
 * A host whose bytes the engine carries, with plancast_transmit() and plancast_receive(). Errors
 * call it `name`.
 */
plancast_status plancast_coordinator_link(plancast_coordinator coordinator,
                                          const char* name,
                                          plancast_host *link);

/**
 * For a threadless coordinator: waits until something happens, for 100 ms at most, and deals with
 * it. Calls that wait for a query do the same.
 */
plancast_status plancast_coordinator_step(plancast_coordinator coordinator, int64_t timeout_ms);

/**
 * Cancels a round: one that runs, one that was left to its readers, or one not dispatched yet.
 */
plancast_status plancast_coordinator_cancel(plancast_coordinator coordinator,
                                            struct plancast_key key,
                                            const char* reason);

/**
 * Cancels all of a session's queries, and whatever they have left on any host.
 */
plancast_status plancast_coordinator_end_session(plancast_coordinator coordinator,
                                                 uint64_t origin,
                                                 uint64_t session,
                                                 const char* reason);

/**
 * Cancels the open queries, ends every lease, and waits until each host has done so. The handle
 * must still be released, which without this call has the same effect but does not wait.
 */
plancast_status plancast_coordinator_close(plancast_coordinator coordinator, int64_t timeout_ms);

/**
 * Waits until every task has succeeded and every host has published, or gives the query's first
 * failure. If only `timeout_ms` passes, it gives PLANCAST_OK with `done` false: call again to
 * resume. PLANCAST_TIMED_OUT is the query's own limit. Run the local stages first.
 */
plancast_status plancast_query_wait(plancast_query query, int64_t timeout_ms, bool *done);

/**
 * Like plancast_query_wait(), but only until every host has published for its keyed readers. The
 * query stays open, so its leases last.
 */
plancast_status plancast_query_wait_published(plancast_query query, int64_t timeout_ms, bool *done);

/**
 * Waits for the turn of the next stage that runs in the coordinator. If only `timeout_ms` passes,
 * it gives PLANCAST_OK with `task` 0. PLANCAST_FINISHED when there are no more.
 */
plancast_status plancast_query_next_local(plancast_query query,
                                          int64_t timeout_ms,
                                          plancast_task *task);

/**
 * One outcome of a query that is done. They are ordered by stage and then index, from position 0.
 * PLANCAST_NOT_FOUND past the last.
 */
plancast_status plancast_query_outcome(plancast_query query,
                                       size_t position,
                                       struct plancast_outcome *outcome);

/**
 * Ends the query gracefully, as for a LIMIT. Running tasks are asked to stop, and the rest never
 * start. plancast_query_wait() still collects the outcomes.
 */
plancast_status plancast_query_finish(plancast_query query);

/**
 * Replaces the query's time limit, counting from now, as on each fetch from a cursor.
 */
plancast_status plancast_query_set_deadline(plancast_query query, int64_t limit_ms);

/**
 * Makes a round that runs nothing yet. plancast_dispatch() reports mistakes in its placement.
 */
plancast_status plancast_round_new(struct plancast_key key,
                                   const struct plancast_round_options *options,
                                   plancast_round *round);

/**
 * Gives `stage` to the inboxes of these workers. Call it once for each host that runs the stage.
 */
plancast_status plancast_round_place(plancast_round round,
                                     uint32_t stage,
                                     plancast_host host,
                                     const uint32_t *workers,
                                     size_t worker_count);

/**
 * Runs `stage` in the coordinator's process. plancast_query_next_local() hands it over.
 */
plancast_status plancast_round_place_local(plancast_round round, uint32_t stage);

/**
 * Publishes the round on `host` under its key, for readers that the engine notifies itself. They
 * report no outcome. A lease lasts until the query is waited to its end, or released.
 */
plancast_status plancast_round_readers(plancast_round round,
                                       plancast_host host,
                                       const struct plancast_keep *keep);

/**
 * Sets what only the task with this index of `stage` gets, such as its list of files.
 */
plancast_status plancast_round_task_params(plancast_round round,
                                           uint32_t stage,
                                           uint32_t index,
                                           struct plancast_bytes bytes);

/**
 * Starts a round of `plan`, without waiting for any host. `limit_ms` covers the whole query. The
 * round and the plan may be released at once.
 */
plancast_status plancast_dispatch(plancast_coordinator coordinator,
                                  plancast_plan plan,
                                  plancast_round round,
                                  int64_t limit_ms,
                                  plancast_query *query);

/**
 * Attaches a service to `store`. Authentication is left to the engine's transport.
 */
plancast_status plancast_service_open(plancast_store store,
                                      const struct plancast_service_options *options,
                                      plancast_service *service);

/**
 * Does all that can be done now, and clears the doorbell. Call it after receiving, when the
 * doorbell rings and after `next_ms`, then transmit. PLANCAST_FINISHED once it has drained.
 */
plancast_status plancast_service_step(plancast_service service, int32_t *next_ms);

/**
 * Attaches a service to `store`, and listens at host:port, or at a socket path if `address` has a
 * slash.
 */
plancast_status plancast_server_open(plancast_store store,
                                     const char* address,
                                     const struct plancast_service_options *options,
                                     plancast_server *server);

/**
 * Where the server listens, with the real port if 0 was asked for. It is valid until the release.
 */
plancast_status plancast_server_address(plancast_server server, const char* *address);

/**
 * Waits until something happens or the timeout passes, and deals with it. PLANCAST_FINISHED once
 * it has drained. PLANCAST_BUSY while another thread is in this call.
 */
plancast_status plancast_server_step(plancast_server server, int64_t timeout_ms);

/**
 * Makes a service or server refuse new queries with PLANCAST_BUSY, and let the open ones end.
 */
plancast_status plancast_drain(plancast_handle handle);

/**
 * Counts a coordinator's traffic.
 */
plancast_status plancast_coordinator_traffic(plancast_coordinator coordinator,
                                             struct plancast_traffic *traffic);

/**
 * Starts a conversation with a coordinator's link.
 */
plancast_status plancast_service_connect(plancast_service service, plancast_peer *peer);

/**
 * Copies the next bytes that a link or peer has to send into `buffer`. Call it until `size` is 0.
 * Carry them to the other end in order and without loss, split however you like.
 */
plancast_status plancast_transmit(plancast_handle handle,
                                  void *buffer,
                                  size_t capacity,
                                  size_t *size);

/**
 * Gives a link or peer the next bytes from the other end. After PLANCAST_PROTOCOL or
 * PLANCAST_WRONG_VERSION a link has been reset; a peer has a refusal to transmit before its release.
 */
plancast_status plancast_receive(plancast_handle handle,
                                 struct plancast_bytes bytes);

/**
 * Says that a link's connection has ended. Its queries fail with PLANCAST_UNREACHABLE and `reason`,
 * and what it transmits next is for a new peer.
 */
plancast_status plancast_link_reset(plancast_host link, const char* reason);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PLANCAST_H */
