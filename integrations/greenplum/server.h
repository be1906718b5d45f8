/*
 * server.h
 *		What the module knows about the server.
 *
 * The module leans on things that no server promises to keep: two writable
 * symbols of the dispatcher, a private struct, libpq's buffers, which parts of
 * a plan an executor (QE) looks at, and what ORCA reads and locks. What
 * Greenplum 6 and 7 share of that is in server.c. The rest is in server6.h,
 * server6.c and idle6.c, or in server7.h and server7.c.
 *
 * It also takes it that outfast.c writes each field of a query that ORCA reads,
 * and each field of ORCA's plans that changes a result. A port must read it for
 * that, since plancast.share_plans = compare cannot see what it leaves out.
 */
#ifndef GP_PLANCAST_SERVER_H
#define GP_PLANCAST_SERVER_H

#include "postgres.h"

#if !defined(GP_VERSION) || (PG_VERSION_NUM / 100 != 904 && PG_VERSION_NUM / 10000 != 12)
#error "gp_plancast needs Greenplum 6 or 7; set PG_CONFIG to the pg_config of one"
#endif

#include "libpq-fe.h"

#include "cdb/cdbconn.h"
#include "cdb/cdbdisp.h"
#include "cdb/cdbdispatchresult.h"
#include "cdb/cdbgang.h"
#include "cdb/cdbllize.h"
#include "cdb/cdbutil.h"
#include "cdb/cdbvars.h"
#include "executor/executor.h"
#include "optimizer/walkers.h"
#include "postmaster/bgworker.h"
#include "storage/lwlock.h"

#if PG_VERSION_NUM / 100 == 904
#include "server6.h"
#else
#include "server7.h"
#endif

/* The server declares it in no header. */
extern bool gp_print_create_gang_time;

/* The dispatcher's steps, in the order in which it takes them. */
typedef struct DispatcherSteps
{
	/* Constants have been folded, and the plan has not been serialized. */
	Gang	   *(*create_gang) (List *segments, SegmentType type);
	/* The message that every QE is to get has been built. */
	void	   *(*make_params) (int max_slices, int largest_gang, char *message, int size);
	void		(*send_to_gang) (CdbDispatcherState *state, Gang *gang, int slice_index);
	/* Returns once all that was sent has left. */
	void		(*flush) (CdbDispatcherState *state);
	/* Returns once every QE has ended. After an error, it may come without a whole flush. */
	void		(*wait_for_results) (CdbDispatcherState *state, DispatchWaitMode mode);
} DispatcherSteps;

/* What a plan node asks of the statement around it. */
typedef struct NodeNeeds
{
	bool		is_known;
	List	   *entries;		/* its indexes in the range table */
	Oid			partition_root; /* whose partitioning rules it reads, or none */
	bool		writes_rows;	/* or locks them */
	bool		is_external;	/* its plan says which segment reads which source */
} NodeNeeds;

/* server.c */
extern DispatcherSteps stock_steps;
extern bool server_is_usable(const char *allowed_release);
extern void server_replace_steps(DispatcherSteps steps);
extern List *server_slices_at_gang(QueryDesc *query, const List *segments, List **later);
extern NodeNeeds server_node_needs(Plan *node);
extern List *server_hide_peers(SliceTable *table);
extern void server_show_peers(SliceTable *table, const List *hidden);
extern char *server_serialize_peers(const SliceTable *table, const Slice *slice, int *size);
extern const char *server_reported_setting(const PGconn *connection, const char *name);
extern int	server_socket(const PGconn *connection);
extern void server_set_message(CdbDispatcherState *state, char *message, int size);
extern void server_queue_bytes(PGconn *connection, char *bytes, int size);
extern void server_finish_writes(CdbDispatcherState *state);
extern void server_take_early_replies(CdbDispatcherState *state);
extern bool server_plan_is_cached(PlannedStmt *statement);
extern int64 server_plan_size_kb(PlannedStmt *statement);
extern void server_relax_permissions(QueryDesc *query);
extern void server_reset_orca_metadata(void);

/* server6.c or server7.c: the process */
extern void server_request_lock(void);
extern LWLock *server_assign_lock(void);
extern void server_set_worker_main(BackgroundWorker *worker, void (*main) (Datum), const char *name);
extern void server_on_utility(void (*callback) (const Node *statement));

/* server6.c or server7.c: cutting a plan */
extern List *server_slices(const SliceTable *table);
extern int	server_last_motion_id(const PlannedStmt *statement);
extern bool server_has_motions(const PlannedStmt *statement);
extern void server_add_own_needs(Plan *node, NodeNeeds *needs);
extern List *server_opened_entries(const PlannedStmt *statement);
extern bool server_divides_memory_on_segments(const PlannedStmt *statement);
extern bool server_has_partition_rules(const PlannedStmt *statement);
extern void server_clear_partition_fields(PlannedStmt *stub);
extern List *server_partition_fields(const PlannedStmt *statement, const List *roots,
									 bool writes_rows);
extern void server_finish_slice(PlannedStmt *stub, List *partition_fields,
								const RangeTblEntry *unused_entry);

/* server6.c or server7.c: sharing a plan */
extern bool server_prepare_for_key(Node *node);
extern const ParamExternData *server_fetch_param(ParamListInfo params, int id, ParamExternData *room);
extern bool server_relcache_covers(int syscache_id);
extern List *server_partition_ancestors(Oid relation);
extern List *server_planning_locks(Plan *node, const PlannedStmt *statement);

/* idle6.c. Greenplum 7 has little to gain there, and server7.c's do nothing. */
extern void idle_install(void);
extern void idle_begin(QueryDesc *query, bool is_wanted);
extern void idle_check_plan_is_whole(void);
extern void idle_end(const QueryDesc *query);

#endif
