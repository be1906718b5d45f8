/*
 * gp_plancast.h
 *		What the module's files share.
 *
 * On the coordinator, idle.c shortens a plan's start, dispatch.c picks a route,
 * cut.c cuts the plan into slices, publish.c puts the large ones in the hosts'
 * stores, and send.c tells each executor (QE) of its own. On a segment,
 * receive.c gets that slice, stub.c makes a statement of it, and writer.c
 * serves the host's store.
 */
#ifndef GP_PLANCAST_H
#define GP_PLANCAST_H

#include "server.h"

#include "lib/ilist.h"

#include <plancast.h>

/*
 * A QE reports these two settings as it connects. Raise the protocol with any
 * change to the messages below, or to what cut.c puts in a slice.
 */
#define PROTOCOL_SETTING "plancast.protocol"
#define TOKEN_SETTING "plancast.writer_token"
#ifndef PROTOCOL_VERSION
#define PROTOCOL_VERSION "1"
#endif

/*
 * The server's command, with a stub for its plan, is followed by a message of
 * this type. It is CopyData, which a backend ignores between commands, so a QE
 * that fails before reading it stays in step. Its body has the addresses of
 * the slice's peers, after their size, and then one of:
 *
 *	SLICE_INLINE	the slice, as a zstd frame
 *	SLICE_IN_STORE	a key's origin, session and query; the round is the slice's index
 *
 * The QE answers the second by reporting RECEIPT_PARAMETER: one of the two
 * receipts, then the key's query in decimal. After a miss it gets the first.
 */
#define SLICE_MESSAGE 'd'
#define SLICE_INLINE 'i'
#define SLICE_IN_STORE 's'
#define RECEIPT_PARAMETER "plancast.receipt"
#define RECEIPT_FOUND '+'
#define RECEIPT_MISSED '-'

/* A slice is serialized as a List of these. A sparse list is positions, then members. */
enum
{
	PART_TREE,
	PART_RANGE_TABLE,			/* sparse */
	PART_SUBPLANS,				/* sparse */
	PART_RESULT_RELATIONS,
	PART_ROW_MARKS,
	PART_PARTITIONS
};

typedef enum Route
{
	ROUTE_AUTO,
	ROUTE_STOCK,
	ROUTE_LIBPQ,
	ROUTE_STORE
} Route;

/* The route that a dispatch took, and why. Each is a row of the view. */
typedef enum Outcome
{
	STOCK_FORCED,
	STOCK_SMALL_PLAN,
	STOCK_UNKNOWN_PLAN,
	STOCK_PRUNING_OFF,
	STOCK_MEMORY_ON_SEGMENTS,
	STOCK_PLAN_TOO_LARGE,
	STOCK_MODULE_MISSING,
	STOCK_MODULE_DIFFERS,
	LIBPQ_FORCED,
	LIBPQ_SMALL_SLICES,
	LIBPQ_WRITER_UNREACHABLE,
	LIBPQ_WRITER_SILENT,
	LIBPQ_WRITER_SKIPPED,
	LIBPQ_WRITER_DENIED,
	LIBPQ_WRITER_FAILED,
	LIBPQ_STORE_FULL,
	LIBPQ_SLICE_MISSED,
	STORE_FORCED,
	STORE_LARGE_SLICES
} Outcome;

#define OUTCOME_COUNT (STORE_LARGE_SLICES + 1)

typedef struct Counters
{
	int64		dispatches;
	int64		executors;
	int64		libpq_bytes;
	int64		store_bytes;
	int64		skipped_bytes;
} Counters;

/* A serialized slice, and the forms in which it travels. Those are made on demand. */
typedef struct EncodedSlice
{
	char	   *bytes;
	int			size;
	char	   *compressed;
	int			compressed_size;
	plancast_plan plan;			/* hosts keep their copy until this is released */

	/* For cache.c. */
	dlist_node	link;
	bool		is_kept;
	bool		is_in_use;
} EncodedSlice;

typedef struct Message
{
	char	   *bytes;
	int			size;
} Message;

/* One slice in one dispatch. */
typedef struct Delivery
{
	Slice	   *slice;
	EncodedSlice *encoded;
	bool	   *is_in_store;	/* for each QE of its gang */

	/* Each is built when a QE first needs it. */
	Message		with_slice;
	Message		with_key;
} Delivery;

/* One dispatch of a plan or of an InitPlan. */
typedef struct Dispatch
{
	Outcome		outcome;
	Counters	counters;

	/* The server's command. */
	char	   *command;
	int			command_size;

	/* The rest is unused unless the plan was cut. */
	bool		is_cut;
	List	   *deliveries;		/* NIL if it goes the stock way after all */
	SliceTable *slice_table;
	plancast_key key;
	List	   *pending;		/* for send.c */
} Dispatch;

/* module.c */
extern int	route_setting;
extern int	min_plan_size_kb;
extern int	min_store_size_kb;
extern int	cache_size_kb;
extern int	store_timeout_ms;
extern int	retry_interval_ms;
extern int	store_size_kb;
extern int	writer_port;
extern char *store_name;
extern char *listen_address;
extern char *token_file;
extern char *host_token;		/* empty if this host has none */
extern bool others_watch_nodes(void);

/* idle.c */
extern void idle_install(void);
extern void idle_begin(QueryDesc *query, bool is_wanted);
extern void idle_check_plan_is_whole(void);
extern void idle_end(const QueryDesc *query);

/* dispatch.c */
extern DispatcherSteps stock_steps;
extern void dispatch_install(void);
extern void dispatch_during_start(QueryDesc *query, int eflags, ExecutorStart_hook_type start);

/* cut.c */
typedef struct PlanSurvey PlanSurvey;

extern bool plan_is_smaller_than(PlannedStmt *statement, int64 size);
extern PlanSurvey *survey_plan(PlannedStmt *statement, const List *slices);
extern char *cut_slice(const PlanSurvey *survey, int slice_index, int *size);

/* stub.c */
extern PlannedStmt *make_stub(const PlannedStmt *statement);
extern bool is_stub(const PlannedStmt *statement);
extern void fill_stub(PlannedStmt *stub, const char *bytes, int size);

/* cache.c */
extern EncodedSlice *cache_intern(char *bytes, int size, bool keep);
extern void cache_compress(EncodedSlice *slice);
extern void cache_end_dispatch(void);
extern void cache_end_query(void);
extern bool cache_abort_query(void);

/* publish.c */
extern void publish_slices(Dispatch *dispatch);
extern void publish_release(void);
extern int64 publish_flush(void);

/* send.c */
extern void send_slice(Dispatch *dispatch, CdbDispatcherState *state, int slice_index);
extern void send_finish(Dispatch *dispatch, CdbDispatcherState *state);

/* receive.c */
extern void receive_slice(QueryDesc *query);

/* hostfile.c */
extern char *store_path(void);
extern char *host_file_read_token(void);
extern void host_file_join(void);
extern bool host_file_is_removed(void);
extern bool host_file_try_to_lead(void);
extern int	host_file_count_connections(void);

/* writer.c */
extern void writer_register(void);

/* stats.c */
extern void stats_install(void);
extern void stats_add(Outcome outcome, const Counters *counters);

#endif
