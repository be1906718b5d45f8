/*
 * stats.c
 *		The counters behind the views plancast_dispatches and plancast_plannings,
 *		in shared memory, and the reports of plancast.report.
 */
#include "gp_plancast.h"

#include "funcapi.h"
#include "miscadmin.h"
#include "storage/spin.h"
#include "utils/builtins.h"

typedef struct SharedCounters
{
	slock_t		lock;
	Counters	by_outcome[OUTCOME_COUNT];
	int64		by_origin[ORIGIN_COUNT];
} SharedCounters;

typedef struct OutcomeName
{
	const char *route;
	const char *reason;
	bool		is_fallback;
} OutcomeName;

static const OutcomeName outcome_names[OUTCOME_COUNT] = {
	[STOCK_FORCED] = {"stock", "forced", false},
	[STOCK_SMALL_PLAN] = {"stock", "small plan", false},
	[STOCK_UNKNOWN_PLAN] = {"stock", "plan not understood", true},
	[STOCK_PRUNING_OFF] = {"stock", "execute_pruned_plan is off", true},
	[STOCK_MEMORY_ON_SEGMENTS] = {"stock", "segments divide the memory", true},
	[STOCK_PLAN_TOO_LARGE] = {"stock", "over gp_max_plan_size", true},
	[STOCK_MODULE_MISSING] = {"stock", "segment lacks the module", true},
	[STOCK_MODULE_DIFFERS] = {"stock", "segment has another version", true},
	[LIBPQ_FORCED] = {"libpq", "forced", false},
	[LIBPQ_SMALL_SLICES] = {"libpq", "small slices", false},
	[LIBPQ_NO_STORE] = {"libpq", "kernel too old for a store", true},
	[LIBPQ_WRITER_UNREACHABLE] = {"libpq", "writer unreachable", true},
	[LIBPQ_WRITER_SILENT] = {"libpq", "writer timed out", true},
	[LIBPQ_WRITER_SKIPPED] = {"libpq", "writer timed out earlier", true},
	[LIBPQ_WRITER_DENIED] = {"libpq", "token missing or refused", true},
	[LIBPQ_WRITER_FAILED] = {"libpq", "writer failed", true},
	[LIBPQ_STORE_FULL] = {"libpq", "store full", true},
	[LIBPQ_SLICE_MISSED] = {"libpq", "slice not found in store", true},
	[STORE_FORCED] = {"store", "forced", false},
	[STORE_LARGE_SLICES] = {"store", "large slices", false},
};

static const struct
{
	const char *plan;
	const char *reason;
}			origin_names[ORIGIN_COUNT] = {
	[SHARED_FOUND] = {"shared", "found"},
	[SHARED_AWAITED] = {"shared", "waited for"},
	[SHARED_BUT_DIFFERENT] = {"private", "shared plan differs"},
	[PUBLISHED_NEW] = {"published", "new"},
	[PUBLISHED_AFTER_CHANGE] = {"published", "catalog changed"},
	[PRIVATE_STATEMENT] = {"private", "kind of statement"},
	[PRIVATE_TABLE] = {"private", "kind of table"},
	[PRIVATE_TRANSACTION] = {"private", "transaction has written"},
	[PRIVATE_SETTING] = {"private", "setting or other module"},
	[PRIVATE_NOT_ORCA] = {"private", "ORCA fell back"},
	[PRIVATE_FUNCTION] = {"private", "function ran or was inlined"},
	[PRIVATE_MESSAGE] = {"private", "planning sent a message"},
	[PRIVATE_PLAN] = {"private", "kind of plan"},
	[PRIVATE_CHANGING] = {"private", "catalog changing"},
	[PRIVATE_WAIT_ENDED] = {"private", "gave up waiting"},
	[PRIVATE_NO_ROOM] = {"private", "store full"},
	[PRIVATE_NO_STORE] = {"private", "no store"},
};

static SharedCounters *shared;

/* Long enough for either view. */
static bool no_nulls[8];

PG_FUNCTION_INFO_V1(gp_plancast_dispatches);
PG_FUNCTION_INFO_V1(gp_plancast_plannings);
PG_FUNCTION_INFO_V1(gp_plancast_reset_dispatches);

static void
attach(void *memory)
{
	shared = memory;
	SpinLockInit(&shared->lock);
}

void
stats_install(void)
{
	shmem_reserve("gp_plancast counters", sizeof(SharedCounters), attach);
}

void
stats_add_dispatch(Outcome outcome, const Counters *counters)
{
	/* In Greenplum 6, only volatile keeps accesses inside a spinlock. */
	volatile Counters *total = &shared->by_outcome[outcome];

	SpinLockAcquire(&shared->lock);
	total->dispatches += counters->dispatches;
	total->executors += counters->executors;
	total->libpq_bytes += counters->libpq_bytes;
	total->store_bytes += counters->store_bytes;
	total->skipped_bytes += counters->skipped_bytes;
	SpinLockRelease(&shared->lock);
}

void
stats_report_dispatch(Outcome outcome)
{
	if (report_level != 0)
		ereport(report_level,
				(errmsg("plancast route: %s (%s)",
						outcome_names[outcome].route, outcome_names[outcome].reason)));
}

void
stats_add_planning(Origin origin)
{
	volatile int64 *total = &shared->by_origin[origin];

	SpinLockAcquire(&shared->lock);
	*total += 1;
	SpinLockRelease(&shared->lock);

	if (report_level != 0)
		ereport(report_level,
				(errmsg("plancast plan: %s (%s)", origin_names[origin].plan, origin_names[origin].reason)));
}

void
stats_require_module(void)
{
	if (shared == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("gp_plancast is off"),
				 errhint("Add it to shared_preload_libraries, and restart the cluster. If it is there, the start-up log says why it stayed off.")));
}

/* Begins the result of a function that returns a set of rows. */
Tuplestorestate *
stats_begin_rows(FunctionCallInfo fcinfo, TupleDesc *description)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	MemoryContext caller_context;

	stats_require_module();
	if (result == NULL || !IsA(result, ReturnSetInfo) || (result->allowedModes & SFRM_Materialize) == 0)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("set-valued function called in context that cannot accept a set")));

	caller_context = MemoryContextSwitchTo(result->econtext->ecxt_per_query_memory);
	if (get_call_result_type(fcinfo, NULL, description) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	result->returnMode = SFRM_Materialize;
	result->setDesc = *description;
	result->setResult = tuplestore_begin_heap(true, false, work_mem);
	MemoryContextSwitchTo(caller_context);

	return result->setResult;
}

static SharedCounters
read_counters(void)
{
	const volatile SharedCounters *totals = shared;
	SharedCounters copy;

	SpinLockAcquire(&shared->lock);
	copy = *totals;
	SpinLockRelease(&shared->lock);
	return copy;
}

/* Returns a row for each outcome that some dispatch has had. */
Datum
gp_plancast_dispatches(PG_FUNCTION_ARGS)
{
	TupleDesc	description;
	Tuplestorestate *rows = stats_begin_rows(fcinfo, &description);
	SharedCounters totals = read_counters();

	for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++)
	{
		const Counters *counters = &totals.by_outcome[outcome];
		Datum		values[] = {
			CStringGetTextDatum(outcome_names[outcome].route),
			CStringGetTextDatum(outcome_names[outcome].reason),
			BoolGetDatum(outcome_names[outcome].is_fallback),
			Int64GetDatum(counters->dispatches),
			Int64GetDatum(counters->executors),
			Int64GetDatum(counters->libpq_bytes),
			Int64GetDatum(counters->store_bytes),
			Int64GetDatum(counters->skipped_bytes),
		};

		if (counters->dispatches > 0)
			tuplestore_putvalues(rows, description, values, no_nulls);
	}
	PG_RETURN_VOID();
}

/* Returns a row for each origin that some plan has had. */
Datum
gp_plancast_plannings(PG_FUNCTION_ARGS)
{
	TupleDesc	description;
	Tuplestorestate *rows = stats_begin_rows(fcinfo, &description);
	SharedCounters totals = read_counters();

	for (int origin = 0; origin < ORIGIN_COUNT; origin++)
	{
		Datum		values[] = {
			CStringGetTextDatum(origin_names[origin].plan),
			CStringGetTextDatum(origin_names[origin].reason),
			Int64GetDatum(totals.by_origin[origin]),
		};

		if (totals.by_origin[origin] > 0)
			tuplestore_putvalues(rows, description, values, no_nulls);
	}
	PG_RETURN_VOID();
}

/* Resets both views. */
Datum
gp_plancast_reset_dispatches(PG_FUNCTION_ARGS)
{
	volatile SharedCounters *totals = shared;

	stats_require_module();
	SpinLockAcquire(&shared->lock);
	for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++)
		totals->by_outcome[outcome] = (Counters) {0};
	for (int origin = 0; origin < ORIGIN_COUNT; origin++)
		totals->by_origin[origin] = 0;
	SpinLockRelease(&shared->lock);
	PG_RETURN_VOID();
}
