/*
 * module.c
 *		Loading the module: joining its parts to the server.
 */
#include "gp_plancast.h"

#include "access/xact.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/memutils.h"

PG_MODULE_MAGIC;

void		_PG_init(void);

static ExecutorStart_hook_type next_executor_start;
static ExecutorEnd_hook_type next_executor_end;

static void executor_end(QueryDesc *query);

/* Whether something may report each node that the coordinator started, as auto_explain does. */
static bool
others_watch_nodes(void)
{
	return ExecutorEnd_hook != executor_end || next_executor_end != standard_ExecutorEnd;
}

static void
executor_start(QueryDesc *query, int eflags)
{
	if (Gp_role == GP_ROLE_DISPATCH)
	{
		dispatch_during_start(query, eflags, next_executor_start, others_watch_nodes());
		return;
	}

	if (Gp_role == GP_ROLE_EXECUTE && is_stub(query->plannedstmt))
		receive_slice(query);
	next_executor_start(query, eflags);
}

static void
executor_end(QueryDesc *query)
{
	next_executor_end(query);
	slices_end_query();
}

/* A query that has failed leaves nothing in the stores, even if it was prepared. */
static void
forget_failed_query(void)
{
	if (slices_abort_query())
		publish_flush();
}

static void
on_transaction_event(XactEvent event, void *argument)
{
	if (event == XACT_EVENT_ABORT)
		forget_failed_query();
}

static void
on_subtransaction_event(SubXactEvent event, SubTransactionId id, SubTransactionId parent,
						void *argument)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		forget_failed_query();
}

static void
on_utility(const Node *statement)
{
	if (IsA(statement, DiscardStmt))
	{
		slices_discard();
		publish_flush();
	}

	/* A coordinator allows this only in utility mode. It has no callback, and may change anything. */
	if (IsA(statement, TransactionStmt) && Gp_role == GP_ROLE_UTILITY && IS_QUERY_DISPATCHER() &&
		((const TransactionStmt *) statement)->kind == TRANS_STMT_COMMIT_PREPARED)
		changes_begin_unknown_commit();
}

void
_PG_init(void)
{
	MemoryContext caller_context;

	/* CREATE EXTENSION loads the library on segments that have not preloaded it. */
	if (!process_shared_preload_libraries_in_progress)
		return;

	settings_define();
	if (!server_is_usable(allowed_release))
		return;
	receive_define_reported_settings();
	EmitWarningsOnPlaceholders("plancast");

	/* The postmaster's children inherit the token, but not its current context. */
	caller_context = MemoryContextSwitchTo(TopMemoryContext);
	if (host_load_token_file() && start_writer)
		writer_register();
	MemoryContextSwitchTo(caller_context);

	stats_install();
	dispatch_install();
	idle_install();
	server_on_utility(on_utility);

	/* A standby is among these, since it may be promoted. */
	if (IS_QUERY_DISPATCHER())
	{
		changes_install();
		planning_install();
		share_install();
	}

	next_executor_start = ExecutorStart_hook ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = executor_start;
	next_executor_end = ExecutorEnd_hook ? ExecutorEnd_hook : standard_ExecutorEnd;
	ExecutorEnd_hook = executor_end;
	RegisterXactCallback(on_transaction_event, NULL);
	RegisterSubXactCallback(on_subtransaction_event, NULL);
}
