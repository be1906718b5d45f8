/*
 * gp_plancast.h
 *		What the module's files share.
 *
 * Sharing plans, on the coordinator: share.c looks for a plan in the host's
 * store, under the key that plankey.c makes of the query. If it must plan,
 * planning.c watches what that depends on, and entry.c stores it. changes.c
 * knows whether anything that it depends on has changed since.
 *
 * Cutting plans: on the coordinator, dispatch.c picks a route, cut.c cuts the
 * plan into slices, publish.c puts the large ones in the hosts' stores, and
 * send.c tells each executor (QE) of its own. On a segment, receive.c gets that
 * slice, stub.c makes a statement of it, and writer.c serves the host's store.
 * Whether or not a plan is cut, gangs.c starts its new QEs together.
 *
 * A file calls only those that are declared above it here, and server.h's.
 */
#ifndef GP_PLANCAST_H
#define GP_PLANCAST_H

#include "server.h"

#include "lib/ilist.h"

#include <plancast.h>

/*
 * A QE reports these two settings as it connects. Raise the protocol with any
 * change to them, to the messages below, or to what cut.c puts in a slice.
 *
 * The second is the address of the host's writer and, if there is a token, a
 * space and the token. Two addresses are special: that of the QE itself, and
 * none, on a host whose kernel cannot have a store.
 */
#define PROTOCOL_SETTING "plancast.protocol"
#define WRITER_SETTING "plancast.writer"
#define WRITER_ANYWHERE "*"
#define WRITER_IMPOSSIBLE "-"
#define MAX_ADDRESS_SIZE 256
#define MAX_TOKEN_SIZE 1024
#define WRITER_TEXT_SIZE (MAX_ADDRESS_SIZE + MAX_TOKEN_SIZE + 1)
#ifndef PROTOCOL_VERSION
#define PROTOCOL_VERSION "2"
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

typedef enum Sharing
{
	SHARING_OFF,
	SHARING_ON,
	SHARING_COMPARE
} Sharing;

/* Where a statement's plan came from, and why. Each is a row of plancast_plannings. */
typedef enum Origin
{
	SHARED_FOUND,
	SHARED_AWAITED,
	SHARED_BUT_DIFFERENT,
	PUBLISHED_NEW,
	PUBLISHED_AFTER_CHANGE,
	PRIVATE_STATEMENT,
	PRIVATE_TABLE,
	PRIVATE_TRANSACTION,
	PRIVATE_SETTING,
	PRIVATE_NOT_ORCA,
	PRIVATE_FUNCTION,
	PRIVATE_MESSAGE,
	PRIVATE_PLAN,
	PRIVATE_CHANGING,
	PRIVATE_WAIT_ENDED,
	PRIVATE_NO_ROOM,
	PRIVATE_NO_STORE
} Origin;

#define ORIGIN_COUNT (PRIVATE_NO_STORE + 1)

/* A reading of the clock that changes to the catalogs advance. */
typedef uint64 Moment;

/* The random bytes that tell one life of that clock from another. */
#define EPOCH_SIZE 16

/* What one planning gave, and what that rests on. */
typedef struct Planning
{
	Origin		origin;			/* PUBLISHED_NEW, or why the plan cannot be shared */
	PlannedStmt *plan;
	Moment		began;
	List	   *relations;		/* those that it depends on */
	List	   *locks;			/* those that it locked, beyond the parser's */
} Planning;

/* The route that a dispatch took, and why. Each is a row of plancast_dispatches. */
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
	LIBPQ_NO_STORE,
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

	/* For slices.c. */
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

/* settings.c */
extern int	route_setting;
extern int	report_level;		/* 0 for none */
extern int	sharing_setting;
extern int	plan_wait_ms;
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
extern char *allowed_release;
extern bool start_writer;
extern void settings_define(void);

/* shmem.c */
extern void shmem_reserve(const char *name, Size size, void (*attach) (void *memory));

/* stats.c */
extern void stats_install(void);
extern void stats_add_dispatch(Outcome outcome, const Counters *counters);
extern void stats_report_dispatch(Outcome outcome);
extern void stats_add_planning(Origin origin);
extern Tuplestorestate *stats_begin_rows(FunctionCallInfo fcinfo, TupleDesc *description);
extern void stats_require_module(void);

/* hostfile.c */
extern char *store_path(void);
extern char *writer_endpoint(const char *address);
extern bool host_load_token_file(void);
extern void host_describe_writer(char text[WRITER_TEXT_SIZE]);
extern const char *host_token(void);
extern bool host_file_join(bool logs_failure);
extern bool host_file_is_removed(void);
extern bool host_file_try_to_lead(void);
extern void host_file_set_address(const char *address);
extern int	host_file_count_connections(void);
extern bool host_file_has_coordinator(void);
extern void host_file_leave(void);

/* writer.c */
extern void writer_register(void);

/* changes.c */
extern void changes_install(void);
extern const char *changes_epoch(void);
extern Moment changes_catch_up(void);
extern bool changes_since(Moment moment, const List *relations);
extern void changes_begin_unknown_commit(void);
extern void changes_declare_everything(void);

/* plankey.c */
extern bool is_row_type(Oid type);
extern Origin make_plan_key(const Query *query, int cursor_options, ParamListInfo params,
							plancast_digest *key, List **relations);

/* planning.c */
extern void planning_install(void);
extern bool planning_is_under_way(void);
extern Planning plan_and_watch(Query *query, int cursor_options, ParamListInfo params,
							   const List *named);

/* plantext.c */
extern char *comparable_text(const PlannedStmt *plan);

/* entry.c */
extern plancast_cache entry_cache(bool reopens);
extern bool entry_publish(plancast_vacancy vacancy, const Planning *planning);
extern bool entry_read(plancast_view view, Planning *planning);
extern PlannedStmt *entry_read_plan(plancast_view view);
extern bool entry_plans_are_equal(PlannedStmt *left, PlannedStmt *right);

/* share.c */
extern void share_install(void);

/* cut.c */
typedef struct PlanSurvey PlanSurvey;

extern bool plan_is_smaller_than(PlannedStmt *statement, int64 size);
extern PlanSurvey *survey_plan(PlannedStmt *statement, const List *slices);
extern char *cut_slice(const PlanSurvey *survey, int slice_index, int *size);

/* stub.c */
extern PlannedStmt *make_stub(const PlannedStmt *statement);
extern bool is_stub(const PlannedStmt *statement);
extern void fill_stub(PlannedStmt *stub, const char *bytes, int size);

/* slices.c */
extern EncodedSlice *slices_intern(char *bytes, int size, bool is_prepared);
extern void slices_compress(EncodedSlice *slice);
extern void slices_end_dispatch(void);
extern void slices_end_query(void);
extern bool slices_abort_query(void);
extern void slices_discard(void);

/* publish.c */
extern void publish_slices(Dispatch *dispatch);
extern void publish_release(void);
extern int64 publish_flush(void);

/* send.c */
extern void send_slice(Dispatch *dispatch, CdbDispatcherState *state, int slice_index);
extern void send_finish(Dispatch *dispatch, CdbDispatcherState *state);

/* gangs.c */
extern void gangs_start_ahead(const List *segments, SegmentType type, const List *later_slices);

/* dispatch.c */
extern void dispatch_install(void);
extern void dispatch_during_start(QueryDesc *query, int eflags, ExecutorStart_hook_type start,
								  bool is_watched);

/* receive.c */
extern void receive_define_reported_settings(void);
extern void receive_slice(QueryDesc *query);

#endif
