/*
 * server.c
 *		What is particular to Greenplum 6.24.3.
 */
#include "server.h"

#include "libpq-int.h"

#include "cdb/cdbdisp_async.h"
#include "nodes/nodeFuncs.h"
#include "nodes/parsenodes.h"
#include "rewrite/rewriteManip.h"
#include "utils/guc.h"
#include "utils/memutils.h"

/* The server exports this, but declares it in no header. */
extern Gang *(*pCreateGangFunc) (List *segments, SegmentType type);

/* The layout of CdbDispatchCmdAsync, which is private to cdbdisp_async.c. */
typedef struct AsyncDispatchParams
{
	/* cppcheck-suppress unusedStructMember */
	void	   *results;
	/* cppcheck-suppress unusedStructMember */
	int			result_count;
	DispatchWaitMode wait_mode;
	/* cppcheck-suppress unusedStructMember */
	const char *ack_message;
	char	   *message;
	int			message_size;
} AsyncDispatchParams;

/* The server may have been upgraded since the module was compiled. */
bool
server_is_supported(void)
{
	const char *version = GetConfigOption("gp_server_version", false, false);

	return strncmp(version, SERVER_RELEASE, strlen(SERVER_RELEASE)) == 0;
}

/* Puts `steps` in the dispatcher, and returns those that were there. */
DispatcherSteps
server_replace_steps(DispatcherSteps steps)
{
	DispatcherSteps replaced = {
		.create_gang = pCreateGangFunc,
		.make_params = DispatcherAsyncFuncs.makeDispatchParams,
		.send_to_gang = DispatcherAsyncFuncs.dispatchToGang,
		.flush = DispatcherAsyncFuncs.waitDispatchFinish,
		.wait_for_results = DispatcherAsyncFuncs.checkResults,
	};

	pCreateGangFunc = steps.create_gang;
	DispatcherAsyncFuncs.makeDispatchParams = steps.make_params;
	DispatcherAsyncFuncs.dispatchToGang = steps.send_to_gang;
	DispatcherAsyncFuncs.waitDispatchFinish = steps.flush;
	DispatcherAsyncFuncs.checkResults = steps.wait_for_results;

	return replaced;
}

/*
 * If a gang on `segments` is the last that a dispatch of this query lacks,
 * returns the Slices that will be dispatched. Otherwise returns NIL.
 *
 * Commands ask for gangs too while a query starts: the snapshot command of a
 * cursor, for one. Only a plan's dispatch passes a slice's very own list.
 */
List *
server_slices_at_last_gang(QueryDesc *query, const List *segments)
{
	List	   *slices = NIL;
	ListCell   *cell;
	bool		is_for_plan = false;
	int			root;

	if (query->estate == NULL || query->estate->es_sliceTable == NULL)
		return NIL;

	root = RootSliceIndex(query->estate);
	foreach(cell, query->estate->es_sliceTable->slices)
	{
		Slice	   *slice = lfirst(cell);

		if (slice->rootIndex != root || slice->gangType == GANGTYPE_UNALLOCATED)
			continue;

		slices = lappend(slices, slice);
		if (slice->primaryGang != NULL)
			continue;

		/* It is the last gang only if no other slice is without one. */
		is_for_plan = !is_for_plan && slice->segments == segments;
		if (!is_for_plan)
			break;
	}

	if (!is_for_plan)
	{
		list_free(slices);
		return NIL;
	}
	return slices;
}

/*
 * The slice table lists every process of the query, and goes to each of them.
 * A QE talks only to the slices next to its own, so the lists are taken out
 * while the server serializes the table. This returns them, by slice.
 */
List *
server_hide_peers(SliceTable *table)
{
	List	   *hidden = NIL;
	ListCell   *cell;

	foreach(cell, table->slices)
		hidden = lappend(hidden, ((Slice *) lfirst(cell))->primaryProcesses);
	foreach(cell, table->slices)
		((Slice *) lfirst(cell))->primaryProcesses = NIL;

	return hidden;
}

/* Puts back those of the lists that are given. */
void
server_show_peers(SliceTable *table, const List *hidden)
{
	ListCell   *slice;
	ListCell   *processes;

	forboth(slice, table->slices, processes, hidden)
	{
		if (lfirst(processes) != NULL)
			((Slice *) lfirst(slice))->primaryProcesses = lfirst(processes);
	}
}

/* Serializes what server_show_peers() needs on the QEs of one slice. */
char *
server_serialize_peers(const SliceTable *table, const Slice *slice, int *size)
{
	List	   *peers = NIL;
	ListCell   *cell;
	char	   *bytes;

	foreach(cell, table->slices)
	{
		const Slice *other = lfirst(cell);
		bool		is_peer = other == slice || other->sliceIndex == slice->parentIndex ||
			list_member_int(slice->children, other->sliceIndex);

		peers = lappend(peers, is_peer ? other->primaryProcesses : NIL);
	}

	bytes = nodeToBinaryStringFast(peers, size);
	list_free(peers);
	return bytes;
}

/* Changes what send_to_gang sends. The bytes must last until they are flushed. */
void
server_set_message(CdbDispatcherState *state, char *message, int size)
{
	AsyncDispatchParams *params = state->dispatchParams;

	params->message = message;
	params->message_size = size;
}

/*
 * Queues bytes for a QE that is busy with a command and has been sent all of
 * it. As with the command, libpq borrows them until the next flush.
 */
void
server_queue_bytes(PGconn *connection, char *bytes, int size)
{
	if (connection->outCount != 0 || connection->outBuffer_shared)
		elog(ERROR, "gp_plancast found unsent bytes on the connection to an executor");

	connection->outBufferSaved = connection->outBuffer;
	connection->outBuffer = bytes;
	connection->outBuffer_shared = true;
	connection->outMsgStart = 0;
	connection->outMsgEnd = size;
	connection->outCount = size;
}

/* Sends what an interrupted flush has left. It blocks, as the server would in doing so. */
void
server_finish_writes(CdbDispatcherState *state)
{
	CdbDispatchResults *results = state->primaryResults;

	for (int i = 0; i < results->resultCount; i++)
	{
		CdbDispatchResult *result = &results->resultArray[i];

		/* A failure leaves the connection broken or its socket readable, and is met there. */
		if (result->stillRunning)
			(void) PQflush(result->segdbDesc->conn);
	}
}

/* Records the replies that libpq holds for a QE, without waiting for more. */
static void
take_replies(CdbDispatchResult *result)
{
	PGconn	   *connection = result->segdbDesc->conn;

	while (!PQisBusy(connection))
	{
		PGresult   *reply = PQgetResult(connection);
		int			position = cdbdisp_numPGresult(result);

		if (reply == NULL)
		{
			result->stillRunning = false;
			return;
		}

		cdbdisp_appendResult(result, reply);
		if (PQresultStatus(reply) == PGRES_FATAL_ERROR)
		{
			const char *sqlstate = PQresultErrorField(reply, PG_DIAG_SQLSTATE);

			/* An error of libpq's own has no SQLSTATE. */
			cdbdisp_seterrcode(sqlstate ? sqlstate_to_errcode(sqlstate) : 0, position, result);
		}
	}
}

/*
 * A QE can fail between its command and its slice, and so reply while it is
 * still being written to. libpq reads whenever a write would block, but the
 * server looks at a connection only if its socket is readable. It would wait
 * for ever for such a reply, so this must follow every flush of slices.
 */
void
server_take_early_replies(CdbDispatcherState *state)
{
	CdbDispatchResults *results = state->primaryResults;

	for (int i = 0; i < results->resultCount; i++)
	{
		CdbDispatchResult *result = &results->resultArray[i];
		const PGconn *connection = result->segdbDesc->conn;

		if (result->stillRunning && connection->inStart < connection->inEnd)
			take_replies(result);

		/* The server takes it that a running QE has a socket. */
		if (result->stillRunning && PQstatus(connection) == CONNECTION_BAD)
		{
			result->stillRunning = false;
			cdbdisp_appendMessageNonThread(result, LOG, "could not send a slice to %s: %s",
										   result->segdbDesc->whoami, PQerrorMessage(connection));
		}
	}
}

/* Whether it belongs to a prepared statement, in SQL, the protocol or a function. */
bool
server_plan_is_cached(PlannedStmt *statement)
{
	return strcmp(GetMemoryChunkContext(statement)->name, "CachedPlan") == 0;
}

/* A node is known if its executor code has been read for what it looks up. */
NodeNeeds
server_node_needs(Plan *node)
{
	NodeNeeds	needs = {.is_known = true};

	switch (nodeTag(node))
	{
		case T_BitmapHeapScan:
		case T_BitmapIndexScan:
		case T_IndexOnlyScan:
		case T_IndexScan:
		case T_SeqScan:
			needs.range_table_index = ((Scan *) node)->scanrelid;
			needs.can_move = true;
			break;

		case T_DynamicBitmapHeapScan:
		case T_DynamicBitmapIndexScan:
		case T_DynamicIndexScan:
		case T_DynamicSeqScan:
		case T_ExternalScan:
		case T_FunctionScan:
		case T_ShareInputScan:
		case T_SubqueryScan:
		case T_TableFunctionScan:
		case T_TidScan:
		case T_ValuesScan:
		case T_WorkTableScan:
			needs.range_table_index = ((Scan *) node)->scanrelid;
			break;

		case T_DML:
			needs.range_table_index = ((DML *) node)->scanrelid;
			needs.writes_rows = true;
			break;

		case T_LockRows:
		case T_ModifyTable:
			needs.writes_rows = true;
			break;

		case T_PartitionSelector:
			/* A static selector carries its answer. */
			if (!((PartitionSelector *) node)->staticSelection)
				needs.partition_root = ((PartitionSelector *) node)->relid;
			break;

		case T_Agg:
		case T_Append:
		case T_AssertOp:
		case T_BitmapAnd:
		case T_BitmapOr:
		case T_Hash:
		case T_HashJoin:
		case T_Limit:
		case T_Material:
		case T_MergeAppend:
		case T_MergeJoin:
		case T_Motion:
		case T_NestLoop:
		case T_RecursiveUnion:
		case T_Repeat:
		case T_Result:
		case T_RowTrigger:
		case T_Sequence:
		case T_SetOp:
		case T_Sort:
		case T_SplitUpdate:
		case T_Unique:
		case T_WindowAgg:
			break;

		default:
			/* A ForeignScan is among these: its wrapper may look at anything. */
			needs.is_known = false;
			break;
	}

	return needs;
}

/* A scan's Vars need not name it, but an assertion checks that its output does. */
void
server_move_scan(Scan *scan, Index range_table_index)
{
	ChangeVarNodes((Node *) scan->plan.targetlist, scan->scanrelid, range_table_index, 0);
	scan->scanrelid = range_table_index;
}

/* Stops the walk at a node whose start may raise an error, or start a SubPlan. */
static bool
start_may_show(Node *node, void *context)
{
	if (node == NULL)
		return false;

	switch (nodeTag(node))
	{
		case T_ArrayExpr:
		case T_BooleanTest:
		case T_BoolExpr:
		case T_CaseExpr:
		case T_CaseTestExpr:
		case T_CoalesceExpr:
		case T_Const:
		case T_DistinctExpr:
		case T_FuncExpr:
		case T_List:
		case T_NullIfExpr:
		case T_NullTest:
		case T_OpExpr:
		case T_Param:
		case T_RelabelType:
		case T_ScalarArrayOpExpr:
		case T_TargetEntry:
		case T_Var:
			return expression_tree_walker(node, start_may_show, context);

		default:
			return true;
	}
}

/* Whether nobody could tell that these expressions have been started, if they are never run. */
bool
server_starts_quietly(List *expressions)
{
	return !start_may_show((Node *) expressions, NULL);
}

/* If it does not, each QE starts every node of the plan and takes its locks. */
bool
server_prunes_plans(void)
{
	return execute_pruned_plan;
}

/* If it does, each QE shares a resource group's memory among the whole plan. */
bool
server_divides_memory_on_segments(const PlannedStmt *statement)
{
	return statement->total_memory_master != 0;
}

/* The server would measure only the stub against gp_max_plan_size. */
bool
server_refuses_plan_size(PlannedStmt *statement)
{
	int			size;

	if (gp_max_plan_size <= 0)
		return false;

	pfree(nodeToBinaryStringFast(statement, &size));
	return size / 1024 > gp_max_plan_size;
}

/* Clears the fields that grow with the number of partitions. */
void
server_clear_bulky_fields(PlannedStmt *stub)
{
	stub->result_partitions = NULL;
	stub->result_aosegnos = NIL;
	stub->queryPartsMetadata = NIL;

	/* Only the coordinator's plan cache reads this one. */
	stub->relationOids = NIL;
}

/* The part of those fields that a slice needs, given its NodeNeeds. */
List *
server_partition_fields(const PlannedStmt *statement, const List *roots, bool writes_rows)
{
	List	   *rules = NIL;
	ListCell   *cell;

	foreach(cell, statement->queryPartsMetadata)
	{
		PartitionNode *partitions = lfirst(cell);

		if (list_member_oid(roots, partitions->part->parrelid))
			rules = lappend(rules, partitions);
	}

	if (!writes_rows)
		return list_make3(rules, NULL, NIL);
	return list_make3(rules, statement->result_partitions, statement->result_aosegnos);
}

void
server_restore_partition_fields(PlannedStmt *stub, List *fields)
{
	stub->queryPartsMetadata = linitial(fields);
	stub->result_partitions = lsecond(fields);
	stub->result_aosegnos = lthird(fields);
}

/*
 * A QE below the root slice only reads, so the server asks it for no right to
 * write. It saw to that while the range table was still empty.
 */
void
server_relax_permissions(QueryDesc *query)
{
	const SliceTable *table = query->ddesc->sliceTable;
	const Slice *slice = list_nth(table->slices, table->localSlice);
	ListCell   *cell;

	if (slice->sliceIndex == slice->rootIndex)
		return;

	foreach(cell, query->plannedstmt->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION)
			entry->requiredPerms &= ~(ACL_INSERT | ACL_UPDATE | ACL_DELETE | ACL_SELECT_FOR_UPDATE);
	}
}
