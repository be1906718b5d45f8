/*
 * publish.c
 *		Plan a query, and put the plan in the store or send it to a writer.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "storage/lockdefs.h"
#include "tcop/tcopprot.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "pg_plancast.h"

PG_FUNCTION_INFO_V1(pg_plancast_publish);
PG_FUNCTION_INFO_V1(pg_plancast_dispatch);

/* How long a wait that has no doorbell goes without a look at interrupts. */
#define SLICE_MS 20

static const plancast_keep lease = {.struct_size = sizeof(lease), .flags = PLANCAST_KEEP_LEASE};

pg_noreturn static void
refuse(const char *what)
{
	ereport(ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot publish %s", what)));
}

/* Has a syntax error point into the published query, not the calling one. */
static void
locate_error(void *sql)
{
	int			position = geterrposition();

	if (position > 0)
	{
		errposition(0);
		internalerrposition(position);
		internalerrquery(sql);
	}
}

static PlannedStmt *
plan_select(char *sql)
{
	ErrorContextCallback context = {error_context_stack, locate_error, sql};
	List	   *statements;
	List	   *queries;
	Query	   *query;
	PlannedStmt *stmt;

	error_context_stack = &context;

	statements = pg_parse_query(sql);
	if (list_length(statements) != 1 || !IsA(linitial_node(RawStmt, statements)->stmt, SelectStmt))
		refuse("anything but one SELECT");

	queries = pg_analyze_and_rewrite_fixedparams(linitial(statements), sql, NULL, 0, NULL);
	query = linitial_node(Query, queries);
	if (query->commandType != CMD_SELECT || query->hasModifyingCTE)
		refuse("a query that writes");

	stmt = pg_plan_query(query, sql, 0, NULL);
	error_context_stack = context.previous;
	return stmt;
}

static void
check_relations(const PlannedStmt *stmt)
{
	ListCell   *cell;

	foreach(cell, stmt->rtable)
	{
		const RangeTblEntry *rte = lfirst_node(RangeTblEntry, cell);

		if (!rte_needs_lock(rte))
			continue;
		if (rte->rellockmode != AccessShareLock)
			refuse("a query that locks rows");
		if (get_rel_persistence(rte->relid) == RELPERSISTENCE_TEMP)
			refuse("a query on a temporary table");
	}
}

static plancast_bytes
plan_entry(const text *source)
{
	char	   *sql = text_to_cstring(source);
	const PlannedStmt *stmt;
	instr_time	clock;

	/* Rolling back to a savepoint would give up the locks under the plan. */
	if (IsSubTransaction())
		refuse("from a subtransaction");
	/* Other backends would see neither its rows nor its catalog changes. */
	if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		refuse("from a transaction that has written");

	INSTR_TIME_SET_CURRENT(clock);
	stmt = plan_select(sql);
	elog(DEBUG1, "plancast: planned in %.4f ms", lap_ms(&clock));

	check_relations(stmt);
	return entry_pack(sql, stmt);
}

Datum
pg_plancast_publish(PG_FUNCTION_ARGS)
{
	plancast_key key = begin_call(fcinfo);
	plancast_bytes entry = plan_entry(PG_GETARG_TEXT_PP(2));
	plancast_status status;

	do
	{
		CHECK_FOR_INTERRUPTS();
		status = plancast_writer_publish(session_writer(), key, entry, &lease, SLICE_MS);
	} while (status == PLANCAST_TIMED_OUT);
	check_status(status);

	session_remember(key, 0);
	PG_RETURN_INT64(entry.size);
}

Datum
pg_plancast_dispatch(PG_FUNCTION_ARGS)
{
	plancast_key key = begin_call(fcinfo);
	plancast_bytes entry = plan_entry(PG_GETARG_TEXT_PP(2));
	const char *address = text_to_cstring(PG_GETARG_TEXT_PP(3));
	plancast_coordinator coordinator = session_coordinator();
	plancast_host host;
	plancast_plan plan;
	plancast_round round;
	plancast_query query;
	bool		published = false;

	if (!strchr(address, '/'))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("writer must be the path of a Unix socket, with a slash")));

	/* An error aborts the whole transaction, which releases these. */
	host = session_host(address);
	check_status(plancast_plan_build(entry, NULL, 0, NULL, 0, &plan));
	check_status(plancast_round_new(key, NULL, &round));
	check_status(plancast_round_readers(round, host, &lease));
	check_status(plancast_dispatch(coordinator, plan, round, PLANCAST_FOREVER, &query));

	/* Without a thread, it is these calls that send the plan. */
	while (!published)
	{
		CHECK_FOR_INTERRUPTS();
		check_status(plancast_query_wait_published(query, SLICE_MS, &published));
	}

	session_remember(key, query);
	plancast_release(round);
	plancast_release(plan);
	plancast_release(host);
	PG_RETURN_INT64(entry.size);
}
