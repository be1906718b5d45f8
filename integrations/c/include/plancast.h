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
 * - A call with `capacity` and `count` gives a list. It writes at most `capacity` items, and sets
 *   `count` to how many there are in all. With NULL and 0, it only counts.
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
 * The failure is worth another try, such as a read that timed out. That makes a difference only in
 * a round that allows several `attempts`.
 */
#define PLANCAST_FAILURE_RETRYABLE 2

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
 * Outputs that results were built on have been replaced by others, so those results are void.
 */
#define PLANCAST_SUPERSEDED 25

/**
 * In place of a number that does not apply, or is not known.
 */
#define PLANCAST_NONE -1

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
 * What the address of an entry's bytes, and of each part of a plan, is a multiple of.
 */
#define PLANCAST_ALIGNMENT 64

/**
 * A reader without a name.
 */
#define PLANCAST_ANONYMOUS -1

/**
 * The part that is the published bytes, a broadcast's, or a plan's common section.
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
 * Send every host its plan directly, so that writers open no connections to each other. Otherwise
 * they pass on a plan of 16 KiB or more that goes to at least 8 hosts on TCP, 512 KiB or more in all.
 */
#define PLANCAST_COORDINATOR_NO_RELAY 4

/**
 * Have writers pass on every plan that goes to more than two hosts on TCP. They connect to each
 * other with their own credentials, and where that fails the plan comes from the coordinator.
 */
#define PLANCAST_COORDINATOR_ALWAYS_RELAY 8

/**
 * Let a threadless coordinator look up hosts' names on short-lived threads, which take no signals.
 * Otherwise the call that connects to a host by name waits for the resolver, whatever its timeout.
 */
#define PLANCAST_COORDINATOR_LOOKUP_THREADS 16

/**
 * Start a stage only when those that feed it through materialized edges have succeeded. A round
 * that places both ends of such an edge does that anyway. Every host then needs a `mailbox_dir`.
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
 * There is no connection to the host. One is opened when there is something to send.
 */
#define PLANCAST_HOST_DISCONNECTED 0

/**
 * The host's writer has not answered yet.
 */
#define PLANCAST_HOST_CONNECTING 1

/**
 * The host's writer has answered.
 */
#define PLANCAST_HOST_CONNECTED 2

/**
 * The stages that feed the task have not finished, or no host of its pool has room for it yet.
 */
#define PLANCAST_TASK_WAITING 0

/**
 * The task has been sent to its host. That can happen again, for another attempt or another host.
 */
#define PLANCAST_TASK_QUEUED 1

/**
 * A worker has taken the task. Hosts tell of that every 100 ms, so a short task may skip this state.
 */
#define PLANCAST_TASK_RUNNING 2

/**
 * The task has ended.
 */
#define PLANCAST_TASK_DONE 3

/**
 * PLANCAST_OK or a cause. Later versions may add causes.
 */
typedef int32_t plancast_status;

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
   * PLANCAST_FAILURE_ flags. The coordinator sees only PLANCAST_FAILURE_RETRYABLE.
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
 * What a failed call was about, as values.
 */
typedef struct plancast_error {
  size_t struct_size;
  /**
   * What the call returned.
   */
  plancast_status status;
  /**
   * The errno of a system call that failed in this process, or 0.
   */
  int32_t os_error;
  /**
   * The address or link name of the host that reported the trouble or was lost, or NULL.
   */
  const char* host;
  /**
   * The stage of the task that failed, that the query was still waiting for, or whose output
   * could not be read. Or PLANCAST_NONE.
   */
  int64_t stage;
  /**
   * That task's position among those of its stage, or PLANCAST_NONE.
   */
  int64_t index;
  /**
   * The id of that task's worker, or PLANCAST_NONE.
   */
  int64_t worker;
  /**
   * 1 if the host refused the query because its writer is draining. Else 0.
   */
  uint64_t is_draining;
} plancast_error;

/**
 * A handle of any kind. 0 is never one.
 */
typedef uint64_t plancast_handle;

/**
 * How to open a store. One that exists already, and differs from a size, limit or group that is set
 * here, gives PLANCAST_ALREADY_EXISTS.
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
 * What names an entry of the cache: a hash of all that the entry depends on.
 */
typedef struct plancast_digest {
  uint8_t bytes[32];
} plancast_digest;

/**
 * A handle of a store's cache. An entry there outlives its maker, and stays until it is evicted or
 * its room is wanted: the least recently used goes first. Views stay valid whatever is evicted.
 */
typedef plancast_handle plancast_cache;

/**
 * The turn to make an entry of the cache. If it is released unfilled, or its process dies, a
 * waiter gets the turn.
 */
typedef plancast_handle plancast_vacancy;

/**
 * One entry of the cache.
 */
typedef struct plancast_cached {
  struct plancast_digest digest;
  uint64_t size;
} plancast_cached;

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
   * The task's position among those of its stage, from 0, in the order of placement.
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
   * The shared token, of at least 16 bytes.
   */
  struct plancast_bytes token;
  /**
   * A text file with the shared token, in place of `token`. Other users must not have access.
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
  /**
   * A text file with a second token that a server lets in, so that a cluster can change its token
   * one process at a time. It may be empty until then.
   */
  const char* accept_token_file;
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
 * Sends plans to hosts and follows their queries. Its connections close when it, its queries,
 * links, jobs and kept outputs have all been released.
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
   * What it returned, valid until the query is released, or else the holder that came with it.
   */
  struct plancast_bytes data;
  /**
   * How many times it had been tried before.
   */
  uint32_t attempt;
  /**
   * The handle with which the round first placed a stage on its host, or 0 in the coordinator.
   */
  plancast_host host;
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
  /**
   * The most bytes that each task may write to mailboxes. By default only the disk limits them.
   */
  uint64_t mailbox_quota;
  /**
   * How many times in all a task may run: again if its worker dies, if it reports a failure with
   * PLANCAST_FAILURE_RETRYABLE, if its host in a pool is lost, or if an output that it wrote or
   * read is. The default is 1, and more implies PLANCAST_ROUND_QUEUE. A task never runs again if
   * it streams or runs in the coordinator.
   */
  uint32_t attempts;
  /**
   * Fails a queued task with PLANCAST_TIMED_OUT once no worker that may take it has had an inbox
   * open for this long. By default, and for a busy worker, it waits until the query's limit.
   */
  uint32_t absent_worker_timeout_ms;
} plancast_round_options;

/**
 * One execution of some of a plan's stages: where they run, and with what.
 */
typedef plancast_handle plancast_round;

/**
 * One host's workers in a pool.
 */
typedef struct plancast_pool_host {
  plancast_host host;
  const uint32_t *workers;
  size_t worker_count;
} plancast_pool_host;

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
  /**
   * What the writer says that it is called. Keep it the same across restarts: a coordinator that
   * finds another name at an address than it did before, or than it expects, runs nothing there.
   */
  const char* name;
  /**
   * The address at which workers and other writers reach this one, if that is not the one that
   * coordinators dial.
   */
  const char* advertise;
  /**
   * The most bytes that open queries may take in this process: their parameters, 384 for
   * each task and 3 KiB for each query. The default is 64 MiB. A new query that would
   * pass it gets PLANCAST_BUSY, unless it is the only one.
   * Lists of inputs are not known in advance: if they take the backlog past four times the
   * limit, an open query with more than an equal share of them gets PLANCAST_BUSY too.
   */
  size_t backlog_limit;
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

/**
 * A value that each host gets once, when it runs a stage for which a plan or a round names it. Hosts
 * keep it until this handle and those plans, rounds and their queries have been released, and then
 * until its last view has. One of 2 MiB or more goes straight into the store of a host that is the
 * coordinator's own machine; making it waits up to 100 ms for that host to connect.
 */
typedef plancast_handle plancast_broadcast;

/**
 * Room for a broadcast that is being written in place.
 */
typedef plancast_handle plancast_broadcast_room;

/**
 * What a coordinator knows of a host just now.
 */
typedef struct plancast_host_info {
  size_t struct_size;
  /**
   * A PLANCAST_HOST_ value.
   */
  uint32_t state;
  /**
   * Why the last connection ended. PLANCAST_OK if none has, or there has been a new one since.
   */
  plancast_status error;
  /**
   * The message of `error`, or NULL.
   */
  const char* error_message;
  /**
   * The address that the coordinator dials, or the name of its link.
   */
  const char* address;
  /**
   * The name that its writer has given or is expected to give, or NULL.
   */
  const char* name;
  /**
   * The address that its writer has advertised, or NULL.
   */
  const char* advertised;
  /**
   * 1 if its writer takes no new queries, and will exit when the open ones have ended. Else 0.
   */
  uint64_t is_draining;
} plancast_host_info;

/**
 * A worker that has its inbox open.
 */
typedef struct plancast_worker_info {
  /**
   * The id under which it opened it.
   */
  uint32_t id;
  /**
   * Whether it has no task, running or queued, of any coordinator.
   */
  bool is_free;
  /**
   * Whether its host is draining, so that no new query can have it.
   */
  bool is_draining;
} plancast_worker_info;

/**
 * Rounds that belong together, such as an InitPlan and its statement. A draining writer that has
 * had one of them takes the later ones too, and does not exit, until the job, its kept outputs and
 * its rounds have all been released.
 */
typedef plancast_handle plancast_job;

/**
 * A stage's outputs, which outlive the queries that write and read them. A producer's output is in
 * here from the moment that its success arrives, whatever becomes of its query, until its host is
 * lost or it is run again. The files go once this and the rounds that name it have been released,
 * and no query is using them.
 */
typedef plancast_handle plancast_kept;

/**
 * What one task reads of a stage's outputs: a run of partitions, from a run of producers.
 */
typedef struct plancast_selection {
  size_t struct_size;
  uint32_t first_partition;
  /**
   * With 0, the task reads nothing.
   */
  uint32_t partition_count;
  uint32_t first_producer;
  /**
   * 0 means every producer, and `first_producer` must then be 0.
   */
  uint32_t producer_count;
} plancast_selection;

/**
 * How many tasks of one stage on one host are in each PLANCAST_TASK_ state.
 */
typedef struct plancast_progress {
  /**
   * The handle with which the round first placed a stage on the host. It is 0 for the
   * coordinator, and for tasks of a pool that wait for a host.
   */
  plancast_host host;
  uint32_t stage;
  uint32_t waiting;
  uint32_t queued;
  uint32_t running;
  uint32_t done;
} plancast_progress;

/**
 * A task has reached a new state.
 */
typedef struct plancast_event {
  size_t struct_size;
  /**
   * A PLANCAST_TASK_ value.
   */
  uint32_t state;
  uint32_t stage;
  /**
   * Its position among the stage's tasks.
   */
  uint32_t index;
  /**
   * How many times it had been tried before.
   */
  uint32_t attempt;
  /**
   * The handle with which the round first placed a stage on its host, or 0 in the coordinator.
   */
  plancast_host host;
  /**
   * Its worker's id, or PLANCAST_NONE while that is not known.
   */
  int64_t worker;
} plancast_event;

/**
 * How much a partition holds. A broadcast counts in each. The batches from a worker of the first
 * release are not counted, and each adds 12 to the bytes.
 */
typedef struct plancast_partition_size {
  /**
   * The sum of its batches' lengths.
   */
  uint64_t bytes;
  uint64_t batches;
} plancast_partition_size;

/**
 * How to make a fetcher.
 */
typedef struct plancast_fetcher_options {
  size_t struct_size;
  /**
   * Credentials that the writers accept, as a coordinator has, if any writer is on TCP. Their
   * `peer_timeout_ms` does not apply: that of each query's coordinator governs its fetches.
   */
  const struct plancast_tcp_options *tcp;
  /**
   * The most threads that read one batch ahead. They start when needed, and take no signals. By
   * default the only thread is a short-lived one that looks up a host's name.
   */
  size_t threads;
} plancast_fetcher_options;

/**
 * Reads mailboxes: from their files if they are on the task's host, and otherwise from their hosts'
 * writers. One serves any number of tasks. A process keeps one connection to each writer for all its
 * fetchers that have equal credentials.
 */
typedef plancast_handle plancast_fetcher;

/**
 * All that the tasks of one stage have committed for one task. It can be read, any number of times,
 * until that task ends.
 */
typedef plancast_handle plancast_input;

/**
 * One reading of an input, or of one of its partitions. It may be released before its end.
 */
typedef plancast_handle plancast_batches;

/**
 * What one producer wrote under one partition's number, with what it broadcast.
 */
typedef struct plancast_partition {
  size_t struct_size;
  /**
   * The producer's index in its stage.
   */
  uint32_t producer;
  /**
   * The number under which it was written: the task's index, unless the round selects others.
   */
  uint32_t number;
  /**
   * Whether it was written on the task's host. A task in the coordinator is on none.
   */
  bool is_local;
  /**
   * The sum of its batches' lengths.
   */
  uint64_t size;
  /**
   * How many batches it has.
   */
  uint64_t batch_count;
} plancast_partition;

/**
 * One batch, and where it comes from.
 */
typedef struct plancast_batch {
  size_t struct_size;
  /**
   * Its producer's index.
   */
  uint32_t producer;
  /**
   * Its partition's number.
   */
  uint32_t partition;
  /**
   * What the producer wrote, at a multiple of PLANCAST_ALIGNMENT. It is valid until the next call on
   * the handle or its release; plancast_batches_keep() gives bytes that last.
   */
  struct plancast_bytes bytes;
} plancast_batch;

/**
 * A batch that is the engine's to keep.
 */
typedef plancast_handle plancast_kept_batch;

/**
 * A task's mailboxes for one consumer stage: a partition for each of that stage's tasks, or as many
 * as its kept outputs have. It keeps one file open, and buffers up to 8 MiB. Nobody sees it before
 * the commit. Releasing it instead removes what it holds, and the task can then open it again.
 */
typedef plancast_handle plancast_output;

/**
 * How to start a host.
 */
typedef struct plancast_local_host_options {
  size_t struct_size;
  /**
   * host:port or a socket's path. The default is a Unix socket that only this user can reach.
   */
  const char* address;
  /**
   * Where to make a private directory for the store. The default is /dev/shm.
   */
  const char* store_dir;
  /**
   * The store's size and limits.
   */
  const struct plancast_store_options *store;
  /**
   * The writer's options. A private directory is made in `mailbox_dir`, or else in $TMPDIR or /tmp.
   */
  const struct plancast_service_options *service;
  /**
   * NAME=VALUE strings to add to the workers' environment, up to a NULL.
   */
  const char *const *environment;
} plancast_local_host_options;

/**
 * A store, a writer on a thread of this process, and worker processes that are replaced if they
 * die. Releasing it kills them and removes its files. So does the end of this process, even by
 * SIGKILL, for which a /bin/sh stands by. plancast_check() tells if the writer has failed, or if a
 * worker keeps ending before its first task.
 */
typedef plancast_handle plancast_local_host;

/**
 * What a worker process of a plancast_local_host works with.
 */
typedef struct plancast_worker {
  size_t struct_size;
  /**
   * Whether a host started this process. If not, the rest is 0.
   */
  bool found;
  uint32_t id;
  plancast_store store;
  plancast_inbox inbox;
} plancast_worker;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The name of a status, such as "PLANCAST_TIMED_OUT". It is never NULL, and always valid.
 */
const char* plancast_status_name(plancast_status status);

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
 * Describes this thread's last failed call, and returns true if there has been one. The pointer in
 * `error` is valid until the next call fails.
 */
bool plancast_last_error(struct plancast_error *error);

/**
 * Releases a handle. It cannot fail, and ignores 0 and handles that are released or inherited.
 * What was made from the handle stays valid, and a call on another thread runs to its end first.
 */
void plancast_release(plancast_handle handle);

/**
 * Releases every handle that this thread has made, newest first: for use after a longjmp() and at exit.
 */
void plancast_release_all(void);

/**
 * The present moment, for plancast_release_since().
 */
uint64_t plancast_mark(void);

/**
 * Releases the handles that this thread has made since the mark, newest first.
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
 * Gives one part of a view, task or broadcast, in place. `part` is a stage's number or a PLANCAST_PART_ value.
 * A task in the coordinator has its own stage, the parameters, the context and its task parameters.
 *
 * The bytes are read-only, never change, and start at a multiple of PLANCAST_ALIGNMENT, except in a
 * task in the coordinator. They are valid until the handle is released or the task
 * ends, and not in a forked child.
 */
plancast_status plancast_read(plancast_handle handle,
                              int64_t part,
                              struct plancast_bytes *bytes);

/**
 * How many stages the plan of a view or task has.
 */
plancast_status plancast_count_stages(plancast_handle handle, size_t *count);

/**
 * How many tasks, on all hosts, run `stage` in the round of a view or of a worker's task.
 */
plancast_status plancast_count_workers(plancast_handle handle, uint32_t stage, uint32_t *count);

/**
 * The BLAKE3 hash of `bytes`.
 */
plancast_status plancast_digest_of(struct plancast_bytes bytes, struct plancast_digest *digest);

/**
 * Attaches to the store's cache, which takes a slot. Adding an entry through this handle trims the
 * cache to `max_bytes`, or with 0 to half of the store's capacity, and to half of its entries.
 */
plancast_status plancast_cache_open(plancast_store store,
                                    uint64_t max_bytes,
                                    plancast_cache *cache);

/**
 * Gives either a `view` of the entry or, if there is none, the `vacancy` in which to make it. The
 * other is 0. While another has the vacancy, it waits; after PLANCAST_TIMED_OUT, call again to resume.
 */
plancast_status plancast_cache_lookup(plancast_cache cache,
                                      struct plancast_digest digest,
                                      int64_t timeout_ms,
                                      plancast_view *view,
                                      plancast_vacancy *vacancy);

/**
 * Copies `bytes` into the cache, and wakes those who wait for them. The timeout is as a writer's.
 * After PLANCAST_TOO_LARGE, PLANCAST_FULL or PLANCAST_TIMED_OUT, a waiter gets the turn. Release
 * the vacancy afterwards.
 */
plancast_status plancast_vacancy_fill(plancast_vacancy vacancy,
                                      struct plancast_bytes bytes,
                                      int64_t timeout_ms);

/**
 * Gives a view of the entry, or PLANCAST_NOT_FOUND. It neither waits nor counts as a use.
 */
plancast_status plancast_cache_peek(plancast_cache cache,
                                    struct plancast_digest digest,
                                    plancast_view *view);

/**
 * Lists the entries, from the least recently used to the most.
 */
plancast_status plancast_cache_list(plancast_cache cache,
                                    struct plancast_cached *entries,
                                    size_t capacity,
                                    size_t *count);

/**
 * Evicts the entry that a view from this handle shows, as when it proves stale. A newer entry with
 * the same digest stays.
 */
plancast_status plancast_cache_evict(plancast_cache cache, plancast_view view);

/**
 * Evicts every entry. Those that are still being made will be added.
 */
plancast_status plancast_cache_clear(plancast_cache cache);

/**
 * Opens the inbox of the worker with this id, which the engine chooses. `max_outcome` is the most
 * data that a task may return, up to the store's plan limit, which is also what 0 means.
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
 * How many times the task has been tried before: 0, unless its round allows several `attempts`.
 */
plancast_status plancast_task_attempt(plancast_task task, uint32_t *attempt);

/**
 * How many tasks run the task's stage, on all hosts and in the coordinator. Ask before
 * plancast_task_release_view().
 */
plancast_status plancast_task_width(plancast_task task, uint32_t *width);

/**
 * Gives a view of the task's plan and round that is the engine's to keep, also beyond the task.
 * plancast_read() gives its parts in place, at multiples of PLANCAST_ALIGNMENT. They stay in the
 * store, and the inbox's worker id stays taken, until the view is released.
 */
plancast_status plancast_task_keep_view(plancast_task task, plancast_view *view);

/**
 * Lets go of the plan, so that a long task does not keep it in memory. What plancast_read() gave is
 * no longer valid, and no more outputs can be opened or skipped.
 */
plancast_status plancast_task_release_view(plancast_task task);

/**
 * Reports success, with `data` for the coordinator, and releases the task. If `data` is valid and the
 * call fails, as with PLANCAST_TOO_LARGE, the task has been reported as failed and released.
 *
 * A task that went on after a failed read or write of a mailbox fails with that status. One that has
 * neither committed nor skipped each of its outputs fails the query.
 */
plancast_status plancast_task_succeed(plancast_task task,
                                      struct plancast_bytes data);

/**
 * Reports a failure, and releases the task. That fails the query, unless the task is tried again.
 */
plancast_status plancast_task_fail(plancast_task task, const struct plancast_failure *failure);

/**
 * Like plancast_task_fail(), with this thread's last failed call as the failure. The query gets
 * that call's status, such as PLANCAST_UNREACHABLE for an input whose host was lost. That one and
 * PLANCAST_CANCELLED count as consequences. `flags` are PLANCAST_FAILURE_ flags.
 */
plancast_status plancast_task_fail_with_last_error(plancast_task task, uint32_t flags);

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
 * For a threadless coordinator in the engine's own event loop: a descriptor that is readable when
 * its sockets have something to do. It belongs to the handle: do not read or close it.
 *
 * Poll it for at most plancast_coordinator_timeout(), then call plancast_coordinator_step() with
 * timeout 0, then look at the queries.
 */
plancast_status plancast_coordinator_descriptor(plancast_coordinator coordinator, int *fd);

/**
 * The longest that the engine may poll plancast_coordinator_descriptor() before the next step. Ask
 * just before each poll.
 */
plancast_status plancast_coordinator_timeout(plancast_coordinator coordinator, int32_t *timeout_ms);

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
 * PLANCAST_NOT_FOUND past the last. For a query that failed, it gives that failure.
 */
plancast_status plancast_query_outcome(plancast_query query,
                                       size_t position,
                                       struct plancast_outcome *outcome);

/**
 * Like plancast_query_outcome(), but once plancast_query_wait() has given the query's failure, it
 * gives the successes that had arrived by then.
 */
plancast_status plancast_query_partial_outcome(plancast_query query,
                                               size_t position,
                                               struct plancast_outcome *outcome);

/**
 * Takes the next success as soon as its task has ended. Its data stays valid until `holder` is
 * released, and the query keeps nothing of it. If only `timeout_ms` passes, it gives PLANCAST_OK
 * with `holder` 0. PLANCAST_FINISHED once the query has succeeded and there are no more. Until then
 * it can still fail, which voids what has been taken. In a round with `attempts`, the outcomes of
 * tasks that write mailboxes come last.
 */
plancast_status plancast_query_next_outcome(plancast_query query,
                                            int64_t timeout_ms,
                                            struct plancast_outcome *outcome,
                                            plancast_handle *holder);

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
 * Adds `task_count` tasks of `stage` on `host`, each for whichever of `workers` is free first. One
 * call can add up to 16,777,216. It implies PLANCAST_ROUND_QUEUE.
 *
 * Tasks of stages that stream to each other must all run at once. So they need as many workers, and
 * the sets of workers that they use on one host must be equal or have no worker in common.
 */
plancast_status plancast_round_place_on_any(plancast_round round,
                                            uint32_t stage,
                                            plancast_host host,
                                            const uint32_t *workers,
                                            size_t worker_count,
                                            uint32_t task_count);

/**
 * Adds `task_count` tasks of `stage`, each for any free worker of any of `hosts`, so that a slow
 * host takes fewer. They pass over a host that is down or draining. It implies
 * PLANCAST_ROUND_QUEUE, and with `attempts` the round survives the loss of a host.
 */
plancast_status plancast_round_place_on_pool(plancast_round round,
                                             uint32_t stage,
                                             const struct plancast_pool_host *hosts,
                                             size_t host_count,
                                             uint32_t task_count);

/**
 * Lets the selections of stage `to` leave some of what stage `from` wrote unread. Without it, such
 * a round is refused.
 */
plancast_status plancast_round_allow_unread(plancast_round round, uint32_t from, uint32_t to);

/**
 * Runs only the tasks of `stage` with these indexes, such as those from plancast_kept_missing().
 * There may be none, and a second call adds more. Place the whole stage all the same: that numbers
 * its tasks, and the others' hosts hear nothing.
 */
plancast_status plancast_round_only_tasks(plancast_round round,
                                          uint32_t stage,
                                          const uint32_t *indexes,
                                          size_t index_count);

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
 * Makes a service or server refuse new queries with PLANCAST_BUSY, and let the open ones end. It
 * still takes the later rounds of a job that has had one here.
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

/**
 * Copies `bytes` into a broadcast.
 */
plancast_status plancast_broadcast_new(plancast_coordinator coordinator,
                                       struct plancast_bytes bytes,
                                       plancast_broadcast *broadcast);

/**
 * Takes room for a broadcast of `len` bytes, to be written at `bytes`. They start as zeroes, at a
 * multiple of PLANCAST_ALIGNMENT, and may be written until the room is committed or released, but not
 * in a forked child.
 */
plancast_status plancast_broadcast_reserve(plancast_coordinator coordinator,
                                           size_t len,
                                           uint8_t **bytes,
                                           plancast_broadcast_room *room);

/**
 * Makes a broadcast of what has been written, and releases the room.
 */
plancast_status plancast_broadcast_commit(plancast_broadcast_room room,
                                          plancast_broadcast *broadcast);

/**
 * What tasks ask for a broadcast by. It is random, so put it in the stage or the parameters.
 */
plancast_status plancast_broadcast_id(plancast_broadcast broadcast, uint64_t *id);

/**
 * Lets the tasks of `stage` read a broadcast, in every later round of the plan.
 */
plancast_status plancast_plan_broadcast(plancast_plan plan,
                                        uint32_t stage,
                                        plancast_broadcast broadcast);

/**
 * Lets the tasks of `stage` read a broadcast in this round. One host can get up to 1,024 for a round.
 */
plancast_status plancast_round_broadcast(plancast_round round,
                                         uint32_t stage,
                                         plancast_broadcast broadcast);

/**
 * Gives a view of one of the broadcasts of the task's stage, which is the engine's to keep, also beyond
 * the task. plancast_read() has its bytes as PLANCAST_PART_COMMON, at a multiple of PLANCAST_ALIGNMENT.
 * A task in the coordinator gets a plancast_broadcast, which is read in the same way.
 * PLANCAST_NOT_FOUND if neither the plan nor the round has named it for that stage.
 */
plancast_status plancast_task_broadcast(plancast_task task,
                                        uint64_t id,
                                        plancast_view *view);

/**
 * Says whether a view's entry is still kept for further readers. If not, only its views keep it in
 * memory, so a worker that has cached this one should release it.
 */
plancast_status plancast_view_is_kept(plancast_view view, bool *is_kept);

/**
 * A host's address, and the state of the connection to it. The pointers in `info` are valid until
 * this thread calls this again. PLANCAST_INVALID_INPUT for a host that has been forgotten, or is
 * another coordinator's.
 */
plancast_status plancast_coordinator_host_info(plancast_coordinator coordinator,
                                               plancast_host host,
                                               struct plancast_host_info *info);

/**
 * Has nothing run on `host` unless its writer gives this `name`: its queries fail with
 * PLANCAST_UNREACHABLE, as does this call if it is connected to another already. Without it, the
 * first name that the host's writer gives is expected from then on.
 */
plancast_status plancast_coordinator_expect_name(plancast_coordinator coordinator,
                                                 plancast_host host,
                                                 const char* name);

/**
 * Asks a host which workers have an inbox open, and waits for the answer. One that has been killed
 * can stay on the list for a second. After PLANCAST_TIMED_OUT, the next call asks anew.
 */
plancast_status plancast_coordinator_workers(plancast_coordinator coordinator,
                                             plancast_host host,
                                             int64_t timeout_ms,
                                             struct plancast_worker_info *workers,
                                             size_t capacity,
                                             size_t *count);

/**
 * Closes the connection to a host and never dials it again. Queries that depend on it fail with
 * PLANCAST_UNREACHABLE, and rounds can no longer name it. Its handle must still be released, and
 * plancast_coordinator_host() can add its address anew.
 */
plancast_status plancast_coordinator_forget(plancast_coordinator coordinator, plancast_host host);

/**
 * Starts a job.
 */
plancast_status plancast_job_new(plancast_coordinator coordinator, plancast_job *job);

/**
 * Makes a place for the outputs of a stage of `producer_count` tasks, each of which writes
 * `partition_count` partitions. Both are from 1 to 1,048,576. plancast_round_keep() fills it.
 */
plancast_status plancast_kept_new(plancast_job job,
                                  uint32_t producer_count,
                                  uint32_t partition_count,
                                  plancast_kept *kept);

/**
 * The indexes of the producers that have not succeeded yet, or whose host has been lost since, in
 * ascending order. plancast_round_only_tasks() runs just those.
 */
plancast_status plancast_kept_missing(plancast_kept kept,
                                      uint32_t *producers,
                                      size_t capacity,
                                      size_t *count);

/**
 * Makes it a round of `job`.
 */
plancast_status plancast_round_job(plancast_round round, plancast_job job);

/**
 * Has the mailboxes from stage `from` to stage `to` be `kept`. It implies PLANCAST_ROUND_STAGED, and
 * the round belongs to their job.
 *
 * If `from` is placed, its tasks write them, and the plan needs that materialized edge. If `to` is
 * placed, its tasks read them as their input from `from`, which in a new plan can be any number that
 * is not placed. Unless there is a task for each partition, say what each reads with
 * plancast_round_select(). If some are missing that no task of the round writes, plancast_dispatch()
 * or the query gives PLANCAST_NOT_FOUND.
 */
plancast_status plancast_round_keep(plancast_round round,
                                    uint32_t from,
                                    uint32_t to,
                                    plancast_kept kept);

/**
 * Sets what the task with this index of stage `to` reads from stage `from`: several small
 * partitions, a part of a skewed one, or all of them as a broadcast. Without it, a task reads the
 * partition that has its own index, from every producer.
 */
plancast_status plancast_round_select(plancast_round round,
                                      uint32_t from,
                                      uint32_t to,
                                      uint32_t index,
                                      const struct plancast_selection *selection);

/**
 * How many tasks are in each state just now, by stage and then host. It does not wait, and works
 * also once the query has ended, however it did.
 */
plancast_status plancast_query_progress(plancast_query query,
                                        struct plancast_progress *progress,
                                        size_t capacity,
                                        size_t *count);

/**
 * Waits for a task to change its state. Events come in order, from the dispatch on, and none is lost
 * by asking late. If only `timeout_ms` passes, it gives PLANCAST_OK with `found` false.
 * PLANCAST_FINISHED once the query has ended, however it did, and there are no more:
 * plancast_query_wait() then has its result.
 */
plancast_status plancast_query_next_event(plancast_query query,
                                          int64_t timeout_ms,
                                          struct plancast_event *event,
                                          bool *found);

/**
 * The size of each partition, summed over the producers that are not missing.
 */
plancast_status plancast_kept_sizes(plancast_kept kept,
                                    struct plancast_partition_size *sizes,
                                    size_t capacity,
                                    size_t *count);

/**
 * What each producer has written for one partition, for splitting one that is skewed. A producer
 * that is missing has written nothing.
 */
plancast_status plancast_kept_sizes_by_producer(plancast_kept kept,
                                                uint32_t partition,
                                                struct plancast_partition_size *sizes,
                                                size_t capacity,
                                                size_t *count);

/**
 * For a query that is done: the size of each partition that passed from stage `from` to stage `to`.
 * PLANCAST_NOT_FOUND unless that is a materialized edge of a staged round, whose consumer started.
 * Kept outputs tell their own sizes.
 */
plancast_status plancast_query_sizes(plancast_query query,
                                     uint32_t from,
                                     uint32_t to,
                                     struct plancast_partition_size *sizes,
                                     size_t capacity,
                                     size_t *count);

/**
 * Makes a fetcher. It connects to nothing yet.
 */
plancast_status plancast_fetcher_open(const struct plancast_fetcher_options *options,
                                      plancast_fetcher *fetcher);

/**
 * Opens a task's input from stage `from`, in a worker or in the coordinator. That takes no I/O.
 * PLANCAST_INVALID_INPUT unless a materialized edge of a staged round, or kept outputs, lead from
 * there to the task's stage.
 */
plancast_status plancast_input_open(plancast_task task, uint32_t from, plancast_input *input);

/**
 * Starts to read all of an input, in order of producer and then of partition. Task 0 begins with the
 * first producer, and any other with one that its index decides. Up to 8 MiB are asked for ahead.
 */
plancast_status plancast_input_read(plancast_input input,
                                    plancast_fetcher fetcher,
                                    plancast_batches *batches);

/**
 * How many of an input's partitions hold at least one batch. The empty ones are left out.
 */
plancast_status plancast_input_count_partitions(plancast_input input, size_t *count);

/**
 * Describes one of the partitions that hold a batch, without any I/O. They are ordered by producer
 * and then number, from position 0. PLANCAST_NOT_FOUND past the last.
 */
plancast_status plancast_input_partition(plancast_input input,
                                         size_t position,
                                         struct plancast_partition *partition);

/**
 * Starts to read the partition at `position`, in the order that it was written. Any number can be
 * read at once, as for a merge. It waits for no other host, and can fail as plancast_batches_next()
 * does.
 */
plancast_status plancast_input_read_partition(plancast_input input,
                                              size_t position,
                                              plancast_fetcher fetcher,
                                              plancast_batches *batches);

/**
 * Gives the next batch, after verifying its checksum. At the end it gives PLANCAST_OK with `found`
 * false. It waits for other hosts' writers until plancast_check() on the task would fail, and then
 * gives that status. So PLANCAST_FINISHED means that the query needs no more rows.
 *
 * PLANCAST_UNREACHABLE or PLANCAST_DENIED for a host, and PLANCAST_NOT_FOUND or PLANCAST_DAMAGED for
 * a file; after those, every call fails. PLANCAST_INVALID_INPUT once the task has ended, or if a host
 * is on TCP and the fetcher has no credentials. PLANCAST_BUSY while another thread is in this call.
 *
 * `found` is false after any failure. A task may stop reading at any point, but cannot succeed after a
 * failure other than PLANCAST_FINISHED.
 */
plancast_status plancast_batches_next(plancast_batches batches,
                                      struct plancast_batch *batch,
                                      bool *found);

/**
 * Like plancast_batches_next(), but waits for another host only so long. PLANCAST_TIMED_OUT loses
 * nothing: call again. The task cannot succeed until a later call has got further.
 */
plancast_status plancast_batches_wait(plancast_batches batches,
                                      int64_t timeout_ms,
                                      struct plancast_batch *batch,
                                      bool *found);

/**
 * Takes over the batch that the last call on `batches` gave. From now on use `bytes`, which start at
 * a multiple of PLANCAST_ALIGNMENT and stay valid until `kept` is released, also beyond the reading
 * and the task. PLANCAST_INVALID_INPUT if that call gave none, or it has been taken.
 */
plancast_status plancast_batches_keep(plancast_batches batches,
                                      plancast_kept_batch *kept,
                                      struct plancast_bytes *bytes);

/**
 * The stages for which the task has an output, in ascending order. There are none unless the round
 * is staged, and none in the coordinator. Ask before plancast_task_release_view().
 */
plancast_status plancast_task_consumers(plancast_task task,
                                        uint32_t *stages,
                                        size_t capacity,
                                        size_t *count);

/**
 * Starts the task's output for stage `to`, which it must then commit before it succeeds.
 * PLANCAST_INVALID_INPUT unless a materialized edge of a staged round leads there, if that output is
 * open or committed, and after plancast_task_release_view().
 */
plancast_status plancast_output_open(plancast_task task,
                                     uint32_t to,
                                     plancast_output *output);

/**
 * Says that the engine moves the task's rows by means of its own: each output that it has not tried
 * to open is committed empty. It fails as plancast_output_open() does.
 */
plancast_status plancast_task_skip_outputs(plancast_task task);

/**
 * How many partitions the output has. Unless its round selects others, the consumer's task with
 * index n reads partition n.
 */
plancast_status plancast_output_count_partitions(plancast_output output, uint32_t *count);

/**
 * Appends a batch of at most 64 MiB to one partition. It also fails as plancast_check() on the task
 * would, with PLANCAST_TOO_LARGE, and with PLANCAST_FULL for a full disk or a spent `mailbox_quota`.
 * After any failure but PLANCAST_FINISHED, the task can succeed only if it releases the output and
 * writes it anew.
 */
plancast_status plancast_output_write(plancast_output output,
                                      uint32_t partition,
                                      struct plancast_bytes batch);

/**
 * Like plancast_output_write(), for a batch that is in every partition. It is stored, and counts
 * against the quota, once. A consumer gets all that a producer has broadcast before all that it has
 * written.
 */
plancast_status plancast_output_broadcast(plancast_output output, struct plancast_bytes batch);

/**
 * Ends every partition, and releases the output whether that succeeds or not. Consumers learn of it
 * through plancast_task_succeed(). It fails as plancast_output_write() does, but never with
 * PLANCAST_FINISHED.
 */
plancast_status plancast_output_commit(plancast_output output);

/**
 * Starts a host with so many workers, whose ids count from 0, and waits until each has called
 * plancast_worker_attach(). `argv` is their program and its arguments, up to a NULL, as for
 * execvp(). They have no standard input, and a process group of their own. After an error, nothing
 * of the host is left.
 */
plancast_status plancast_local_host_start(const char *const *argv,
                                          uint32_t workers,
                                          const struct plancast_local_host_options *options,
                                          int64_t timeout_ms,
                                          plancast_local_host *host);

/**
 * Joins the host that started this process, if one did. The host then counts the worker as ready.
 * `max_outcome` is as for plancast_inbox_open().
 */
plancast_status plancast_worker_attach(size_t max_outcome, struct plancast_worker *worker);

/**
 * Where the host's writer listens. It is valid until the release.
 */
plancast_status plancast_local_host_address(plancast_local_host host, const char* *address);

/**
 * A new handle on the host's store.
 */
plancast_status plancast_local_host_store(plancast_local_host host, plancast_store *store);

/**
 * The id of a worker's process, or 0 if it is between two.
 */
plancast_status plancast_local_host_worker_pid(plancast_local_host host,
                                               uint32_t worker,
                                               uint32_t *pid);

/**
 * Kills a worker's process with SIGKILL, and returns when it is dead. Another takes its place.
 */
plancast_status plancast_local_host_kill_worker(plancast_local_host host, uint32_t worker);

/**
 * Waits until every worker has attached, as after a kill.
 */
plancast_status plancast_local_host_wait_ready(plancast_local_host host, int64_t timeout_ms);

/**
 * Ends the writer at once, so that coordinators lose the host. The store and the workers stay.
 */
plancast_status plancast_local_host_stop_writer(plancast_local_host host);

/**
 * Starts a new writer at the same address, after stopping any that still runs.
 */
plancast_status plancast_local_host_restart_writer(plancast_local_host host);

/**
 * Refuses new queries and lets the open ones end. Then the workers' inboxes give PLANCAST_REMOVED,
 * and it waits for their processes to exit. After PLANCAST_TIMED_OUT, call again to resume. The
 * handle must still be released.
 */
plancast_status plancast_local_host_close(plancast_local_host host, int64_t timeout_ms);

/**
 * Has a coordinator, server, local host or fetcher read the files of its plancast_tcp_options
 * again, on this thread. A connection that they no longer admit ends after its queries. If it fails,
 * nothing has changed. It is not for a signal handler.
 */
plancast_status plancast_reload_credentials(plancast_handle handle);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PLANCAST_H */
