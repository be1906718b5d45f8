/*
 * execute.c
 *		Wait for a plan, decode it straight from the store, and run it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "executor/tstoreReceiver.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/wait_event.h"

#include "pg_plancast.h"

PG_FUNCTION_INFO_V1(pg_plancast_execute);

/* How often a running plan looks whether its key has been cancelled. */
#define ROWS_PER_CHECK 100

/* Sleeps on the doorbell and the latch together, so either ends it at once. */
static plancast_view
wait_for_view(plancast_key key)
{
	plancast_reader reader = session_reader();
	plancast_view view;
	plancast_status status = plancast_reader_wait(reader, key, 0, &view);

	/* A backend that never has to wait never makes a doorbell. */
	while (status == PLANCAST_TIMED_OUT)
	{
		int			doorbell;

		/* A miss arms the doorbell, so look once more after clearing it. */
		check_status(plancast_doorbell(reader, &doorbell));
		check_status(plancast_doorbell_clear(reader));
		status = plancast_reader_wait(reader, key, 0, &view);
		if (status != PLANCAST_TIMED_OUT)
			break;

		(void) WaitLatchOrSocket(MyLatch,
								 WL_LATCH_SET | WL_SOCKET_READABLE | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
								 doorbell, PLANCAST_PATIENCE_MS, PG_WAIT_EXTENSION);
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}

	check_status(status);
	return view;
}

/* The executor expects the locks that planning would have taken. */
static void
lock_relations(const PlannedStmt *stmt)
{
	ListCell   *cell;

	foreach(cell, stmt->rtable)
	{
		const RangeTblEntry *rte = lfirst_node(RangeTblEntry, cell);

		/*
		 * Waiting behind a request that waits for the publisher, which waits
		 * for us, is a deadlock that the server cannot see.
		 */
		if (rte_needs_lock(rte) &&
			!ConditionalLockRelationOid(rte->relid, rte->rellockmode))
			ereport(ERROR,
					(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
					 errmsg("could not lock relation %u of the plan", rte->relid),
					 errdetail("Another transaction holds or awaits an exclusive lock on it.")));
	}
}

static void
check_columns(TupleDesc planned, TupleDesc declared)
{
	if (planned->natts != declared->natts)
		ereport(ERROR,
				(errcode(ERRCODE_DATATYPE_MISMATCH),
				 errmsg("the plan returns %d columns, but the column definition list has %d",
						planned->natts, declared->natts)));

	for (int i = 0; i < planned->natts; i++)
	{
		const FormData_pg_attribute *is = TupleDescAttr(planned, i);
		const FormData_pg_attribute *wanted = TupleDescAttr(declared, i);

		if (is->atttypid != wanted->atttypid ||
			(wanted->atttypmod >= 0 && is->atttypmod != wanted->atttypmod))
			ereport(ERROR,
					(errcode(ERRCODE_DATATYPE_MISMATCH),
					 errmsg("column %d of the plan has type %s, not %s", i + 1,
							format_type_with_typemod(is->atttypid, is->atttypmod),
							format_type_with_typemod(wanted->atttypid, wanted->atttypmod))));
	}
}

static void
run_plan(PlannedStmt *stmt, const char *sql, plancast_view view, const ReturnSetInfo *result)
{
	DestReceiver *dest = CreateDestReceiver(DestTuplestore);
	bool		was_read_only = XactReadOnly;
	QueryDesc  *desc;

	/* Only the planner checks that an index is usable under a snapshot. */
	if (IsolationUsesXactSnapshot())
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot run a published plan under a snapshot that may be older than it"),
				 errhint("Use READ COMMITTED.")));

	/*
	 * A SELECT can still call a function that writes.  If there is an error,
	 * the abort of the transaction or subtransaction restores this.
	 */
	XactReadOnly = true;
	SetTuplestoreDestReceiverParams(dest, result->setResult, CurrentMemoryContext, false, NULL, NULL);

	/* The statement's own snapshot dates from before the wait. */
	PushActiveSnapshot(GetTransactionSnapshot());
	desc = CreateQueryDesc(stmt, sql, GetActiveSnapshot(), InvalidSnapshot, dest, NULL, NULL, 0);
	ExecutorStart(desc, 0);
	check_columns(desc->tupDesc, result->setDesc);

	do
	{
		check_status(plancast_check(view));
#if PG_VERSION_NUM >= 180000
		ExecutorRun(desc, ForwardScanDirection, ROWS_PER_CHECK);
#else
		ExecutorRun(desc, ForwardScanDirection, ROWS_PER_CHECK, false);
#endif
	} while (desc->estate->es_processed == ROWS_PER_CHECK);

	ExecutorFinish(desc);
	ExecutorEnd(desc);
	FreeQueryDesc(desc);
	PopActiveSnapshot();
	dest->rDestroy(dest);
	XactReadOnly = was_read_only;
}

static void
run_view(plancast_view view, instr_time clock, const ReturnSetInfo *result)
{
	plancast_bytes bytes;
	PlanEntry	entry;
	PlannedStmt *stmt;
	double		viewed_ms;
	double		decoded_ms;

	check_status(plancast_read(view, PLANCAST_PART_COMMON, &bytes));
	entry = entry_open(bytes);
	viewed_ms = lap_ms(&clock);

	stmt = stringToNode(entry.plan);
	decoded_ms = lap_ms(&clock);

	lock_relations(stmt);
	entry_check_publisher(&entry);
	elog(DEBUG1, "plancast: viewed in %.4f ms, decoded in %.4f ms, locked in %.4f ms",
		 viewed_ms, decoded_ms, lap_ms(&clock));

	/* The text is used in error reports, which can outlive the view. */
	run_plan(stmt, pstrdup(entry.sql), view, result);
}

Datum
pg_plancast_execute(PG_FUNCTION_ARGS)
{
	plancast_key key = begin_call(fcinfo);
	plancast_view view;
	instr_time	clock;

	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	INSTR_TIME_SET_CURRENT(clock);
	view = wait_for_view(key);

	/* An error that a subtransaction catches does not release the session. */
	PG_TRY();
	{
		run_view(view, clock, (ReturnSetInfo *) fcinfo->resultinfo);
	}
	PG_FINALLY();
	{
		plancast_release(view);
	}
	PG_END_TRY();
	return (Datum) 0;
}
