/*
 * server.c
 *		What Greenplum 6 and 7 have in common, and do not promise.
 */
#include "server.h"

#include "libpq-int.h"

#include "cdb/cdbdisp_async.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

/* The server declares the first in no header. They are weak so that one without them still starts. */
extern Gang *(*pCreateGangFunc) (List *segments, SegmentType type);
#pragma weak pCreateGangFunc
#pragma weak DispatcherAsyncFuncs

#define HAS_TYPE(expression, type) __builtin_types_compatible_p(__typeof__(expression), type)
#define ASSERT_LAYOUT(condition) \
	_Static_assert(condition, "gp_plancast must be ported to this server, where this fails: " #condition)

/* A step that the module does not know could send a stub, or miss a reply. */
ASSERT_LAYOUT(sizeof(DispatcherInternalFuncs) == 7 * sizeof(void *));
ASSERT_LAYOUT(HAS_TYPE(DispatcherAsyncFuncs.makeDispatchParams, void *(*) (int, int, char *, int)));
ASSERT_LAYOUT(HAS_TYPE(DispatcherAsyncFuncs.dispatchToGang, void (*) (CdbDispatcherState *, Gang *, int)));
ASSERT_LAYOUT(HAS_TYPE(DispatcherAsyncFuncs.waitDispatchFinish, void (*) (CdbDispatcherState *)));
ASSERT_LAYOUT(HAS_TYPE(DispatcherAsyncFuncs.checkResults, void (*) (CdbDispatcherState *, DispatchWaitMode)));
ASSERT_LAYOUT(HAS_TYPE(((PGconn *) NULL)->outBufferSaved, char *));
ASSERT_LAYOUT(HAS_TYPE(((PGconn *) NULL)->outCount, int));
ASSERT_LAYOUT(HAS_TYPE(((Gang *) NULL)->db_descriptors, SegmentDatabaseDescriptor **));
ASSERT_LAYOUT(HAS_TYPE(((CdbDispatchResults *) NULL)->resultArray, CdbDispatchResult *));

/* The layout of CdbDispatchCmdAsync, which is private to cdbdisp_async.c. */
typedef struct AsyncDispatchParams
{
	/* cppcheck-suppress unusedStructMember */
	void	   *results;
	/* cppcheck-suppress unusedStructMember */
	int			result_count;
	/* cppcheck-suppress unusedStructMember */
	DispatchWaitMode wait_mode;
	/* cppcheck-suppress unusedStructMember */
	const char *ack_message;
	char	   *message;
	int			message_size;
} AsyncDispatchParams;

DispatcherSteps stock_steps;

/* Has the server build its private struct, and looks for the message where the module would put one. */
static bool
dispatcher_is_as_known(void)
{
	static char message[] = "probe";
	AsyncDispatchParams *params;

	if (&pCreateGangFunc == NULL || &DispatcherAsyncFuncs == NULL)
		return false;

	params = DispatcherAsyncFuncs.makeDispatchParams(1, 1, message, sizeof(message));
	return params->message == message && params->message_size == sizeof(message);
}

/* "6.25.3" of "6.25.3 build dev". A fork's own suffix stays. */
static char *
release_of(const char *version)
{
	return pnstrdup(version, strcspn(version, " "));
}

/* Whether the module may touch this server. If not, it warns. */
bool
server_is_usable(const char *allowed_release)
{
	static const char *const tested[] = TESTED_RELEASES;
	const char *release = release_of(GetConfigOption("gp_server_version", false, false));
	bool		is_allowed = strcmp(release, allowed_release) == 0;

	for (size_t i = 0; i < lengthof(tested); i++)
		is_allowed = is_allowed || strcmp(release, tested[i]) == 0;

	/* Structs that the module reads change even between minor releases. */
	if (strcmp(release, release_of(GP_VERSION)) != 0)
		ereport(WARNING,
				(errmsg("gp_plancast stays off, because it was built for Greenplum %s and this is %s",
						release_of(GP_VERSION), release),
				 errhint("Build it again for this server.")));
	else if (!dispatcher_is_as_known())
		ereport(WARNING,
				(errmsg("gp_plancast stays off, because this server's dispatcher is not one that it knows"),
				 errhint("Remove it from shared_preload_libraries, or port it to this server.")));
	else if (!is_allowed)
		ereport(WARNING,
				(errmsg("gp_plancast stays off, because it has not been tested on Greenplum %s", release),
				 errhint("Run scripts/test-greenplum against this installation. If it passes, set plancast.allow_release to '%s' and restart.",
						 release)));
	else
		return true;
	return false;
}

/* Puts `steps` in the dispatcher, and keeps those that were there in stock_steps. */
void
server_replace_steps(DispatcherSteps steps)
{
	stock_steps = (DispatcherSteps) {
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
}

/*
 * If a gang on `segments` is for a dispatch of this query, returns the Slices
 * that will be dispatched, and in `later` those that will still lack a gang.
 * Otherwise both are NIL.
 *
 * Commands ask for gangs too while a query starts: the snapshot command of a
 * cursor, for one. Only a plan's dispatch passes a slice's very own list.
 */
List *
server_slices_at_gang(QueryDesc *query, const List *segments, List **later)
{
	List	   *slices = NIL;
	ListCell   *cell;
	bool		is_for_plan = false;
	int			root;

	*later = NIL;
	if (query->estate == NULL || query->estate->es_sliceTable == NULL)
		return NIL;

	root = RootSliceIndex(query->estate);
	foreach(cell, server_slices(query->estate->es_sliceTable))
	{
		Slice	   *slice = lfirst(cell);

		if (slice->rootIndex != root || slice->gangType == GANGTYPE_UNALLOCATED)
			continue;

		slices = lappend(slices, slice);
		if (slice->primaryGang != NULL)
			continue;

		if (!is_for_plan && slice->segments == segments)
			is_for_plan = true;
		else
			*later = lappend(*later, slice);
	}

	if (is_for_plan)
		return slices;

	list_free(slices);
	list_free(*later);
	*later = NIL;
	return NIL;
}

/*
 * A node is known if its executor code has been read for what it looks up. A
 * ForeignScan is not, since its wrapper may look at anything.
 */
NodeNeeds
server_node_needs(Plan *node)
{
	NodeNeeds	needs = {.is_known = true};

	switch (nodeTag(node))
	{
		case T_BitmapHeapScan:
		case T_BitmapIndexScan:
		case T_DynamicBitmapHeapScan:
		case T_DynamicBitmapIndexScan:
		case T_DynamicIndexScan:
		case T_DynamicSeqScan:
		case T_FunctionScan:
		case T_IndexOnlyScan:
		case T_IndexScan:
		case T_SeqScan:
		case T_ShareInputScan:
		case T_SubqueryScan:
		case T_TableFunctionScan:
		case T_TidScan:
		case T_ValuesScan:
		case T_WorkTableScan:
			needs.entries = list_make1_int(((Scan *) node)->scanrelid);
			break;

		case T_LockRows:
		case T_ModifyTable:
			needs.writes_rows = true;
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
		case T_PartitionSelector:
		case T_RecursiveUnion:
		case T_Result:
		case T_Sequence:
		case T_SetOp:
		case T_Sort:
		case T_SplitUpdate:
		case T_Unique:
		case T_WindowAgg:
			break;

		default:
			needs.is_known = false;
			break;
	}

	server_add_own_needs(node, &needs);
	return needs;
}

/*
 * The slice table lists every process of the query, and goes to each of them.
 * A QE talks only to the slices next to its own, so the lists are taken out
 * while the server serializes the table. This returns them, by slice.
 */
List *
server_hide_peers(SliceTable *table)
{
	List	   *slices = server_slices(table);
	List	   *hidden = NIL;
	ListCell   *cell;

	foreach(cell, slices)
		hidden = lappend(hidden, ((Slice *) lfirst(cell))->primaryProcesses);
	foreach(cell, slices)
		((Slice *) lfirst(cell))->primaryProcesses = NIL;

	return hidden;
}

/* Puts back those of the lists that are given. */
void
server_show_peers(SliceTable *table, const List *hidden)
{
	ListCell   *slice;
	ListCell   *processes;

	forboth(slice, server_slices(table), processes, hidden)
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

	foreach(cell, server_slices(table))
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

/*
 * Greenplum 7 hides libpq's public functions from modules, and libpq.so is
 * another build of them. So from here on they are done with its inner ones.
 * This is PQparameterStatus().
 */
const char *
server_reported_setting(const PGconn *connection, const char *name)
{
	for (const pgParameterStatus *setting = connection->pstatus; setting; setting = setting->next)
	{
		if (strcmp(setting->name, name) == 0)
			return setting->value;
	}
	return NULL;
}

int
server_socket(const PGconn *connection)
{
	return connection->sock;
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
			(void) pqFlush(result->segdbDesc->conn);
	}
}

/* An error of libpq's own has no SQLSTATE. */
static int
error_code_of(const PGresult *reply)
{
	for (const PGMessageField *field = reply->errFields; field; field = field->next)
	{
		if (field->code == PG_DIAG_SQLSTATE)
			return sqlstate_to_errcode(field->contents);
	}
	return 0;
}

/* Records the replies that libpq holds for a QE, as PQgetResult() would give them without waiting. */
static void
take_replies(CdbDispatchResult *result)
{
	PGconn	   *connection = result->segdbDesc->conn;

	for (pqParseInput3(connection); connection->asyncStatus == PGASYNC_READY; pqParseInput3(connection))
	{
		PGresult   *reply = pqPrepareAsyncResult(connection);
		int			position = cdbdisp_numPGresult(result);

		connection->asyncStatus = PGASYNC_BUSY;
		if (reply == NULL)
			ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));

		cdbdisp_appendResult(result, reply);
		if (reply->resultStatus == PGRES_FATAL_ERROR)
			cdbdisp_seterrcode(error_code_of(reply), position, result);
	}

	if (connection->asyncStatus == PGASYNC_IDLE)
		result->stillRunning = false;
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
		if (result->stillRunning && connection->status == CONNECTION_BAD)
		{
			result->stillRunning = false;
			cdbdisp_appendMessageNonThread(result, LOG, "could not send a slice to %s: %s",
										   result->segdbDesc->whoami, connection->errorMessage.data);
		}
	}
}

/* Whether it belongs to a prepared statement, in SQL, the protocol or a function. */
bool
server_plan_is_cached(PlannedStmt *statement)
{
	return strcmp(GetMemoryChunkContext(statement)->name, "CachedPlan") == 0;
}

/* The size that the server logs, and measures against gp_max_plan_size. */
int64
server_plan_size_kb(PlannedStmt *statement)
{
	int			size;

	pfree(nodeToBinaryStringFast(statement, &size));
	return size / 1024;
}

/*
 * A QE below the root slice only reads, so the server asks it for no right to
 * write. It saw to that while the range table was still empty.
 */
void
server_relax_permissions(QueryDesc *query)
{
	const SliceTable *table = query->ddesc->sliceTable;
	const Slice *slice = list_nth(server_slices(table), table->localSlice);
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

/*
 * ORCA keeps what it has read of the catalogs until one of a dozen changes,
 * and that list lacks some, such as pg_opclass. This makes it start afresh.
 * It is alone in listening to pg_aggregate.
 */
void
server_reset_orca_metadata(void)
{
	CallSyscacheCallbacks(AGGFNOID, 0);
}
