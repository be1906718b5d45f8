/*
 * server.h
 *		All that the module knows about one version of the server.
 *
 * The module leans on things that no server promises to keep: two writable
 * symbols of the dispatcher, a private struct, libpq's buffers, and
 * which parts of a plan an executor (QE) looks at. A port changes this file
 * and server.c.
 */
#ifndef GP_PLANCAST_SERVER_H
#define GP_PLANCAST_SERVER_H

#include "postgres.h"

/* GP_VERSION_NUM lacks the minor version in some builds, so read the text. */
#define SERVER_RELEASE "6.24.3 "

#if !defined(GP_VERSION) || PG_VERSION_NUM / 100 != 904
#error "gp_plancast has been run only on Greenplum 6.24.3; README.md says what a port must change"
#endif
_Static_assert(__builtin_strncmp(GP_VERSION, SERVER_RELEASE, sizeof(SERVER_RELEASE) - 1) == 0,
			   "gp_plancast has been run only on Greenplum 6.24.3; README.md says what a port must change");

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
	Index		range_table_index;	/* or 0 */
	bool		can_move;		/* to another index with the same entry */
	Oid			partition_root; /* whose partitioning rules it reads, or none */
	bool		writes_rows;	/* or locks them */
} NodeNeeds;

extern bool server_is_supported(void);

/* The dispatcher */
extern DispatcherSteps server_replace_steps(DispatcherSteps steps);
extern List *server_slices_at_last_gang(QueryDesc *query, const List *segments);
extern List *server_hide_peers(SliceTable *table);
extern void server_show_peers(SliceTable *table, const List *hidden);
extern char *server_serialize_peers(const SliceTable *table, const Slice *slice, int *size);
extern void server_set_message(CdbDispatcherState *state, char *message, int size);
extern void server_queue_bytes(PGconn *connection, char *bytes, int size);
extern void server_finish_writes(CdbDispatcherState *state);
extern void server_take_early_replies(CdbDispatcherState *state);
extern bool server_plan_is_cached(PlannedStmt *statement);

/* Plans */
extern NodeNeeds server_node_needs(Plan *node);
extern void server_move_scan(Scan *scan, Index range_table_index);
extern bool server_starts_quietly(List *expressions);
extern bool server_prunes_plans(void);
extern bool server_divides_memory_on_segments(const PlannedStmt *statement);
extern bool server_refuses_plan_size(PlannedStmt *statement);
extern void server_clear_bulky_fields(PlannedStmt *stub);
extern List *server_partition_fields(const PlannedStmt *statement, const List *roots,
									 bool writes_rows);
extern void server_restore_partition_fields(PlannedStmt *stub, List *fields);
extern void server_relax_permissions(QueryDesc *query);

#endif
