/*
 * stats.c
 *		The counters behind the view plancast_dispatches, in shared memory.
 */
#include "gp_plancast.h"

#include "access/htup_details.h"
#include "funcapi.h"
#include "storage/ipc.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "storage/spin.h"
#include "utils/builtins.h"

typedef struct SharedCounters
{
	slock_t		lock;
	Counters	by_outcome[OUTCOME_COUNT];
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

static SharedCounters *shared;
static shmem_startup_hook_type next_shmem_startup;

PG_FUNCTION_INFO_V1(gp_plancast_dispatches);
PG_FUNCTION_INFO_V1(gp_plancast_reset_dispatches);

static void
attach_counters(void)
{
	bool		existed;

	if (next_shmem_startup != NULL)
		next_shmem_startup();

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	shared = ShmemInitStruct("gp_plancast", sizeof(SharedCounters), &existed);
	if (!existed)
	{
		memset(shared, 0, sizeof(SharedCounters));
		SpinLockInit(&shared->lock);
	}
	LWLockRelease(AddinShmemInitLock);
}

void
stats_install(void)
{
	RequestAddinShmemSpace(sizeof(SharedCounters));
	next_shmem_startup = shmem_startup_hook;
	shmem_startup_hook = attach_counters;
}

void
stats_add(Outcome outcome, const Counters *counters)
{
	/* In this server, only volatile keeps accesses inside a spinlock. */
	volatile Counters *total = &shared->by_outcome[outcome];

	SpinLockAcquire(&shared->lock);
	total->dispatches += counters->dispatches;
	total->executors += counters->executors;
	total->libpq_bytes += counters->libpq_bytes;
	total->store_bytes += counters->store_bytes;
	total->skipped_bytes += counters->skipped_bytes;
	SpinLockRelease(&shared->lock);
}

static void
require_preload(void)
{
	if (shared == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("gp_plancast was not loaded when the server started"),
				 errhint("Add it to shared_preload_libraries, and restart the cluster.")));
}

static Counters
read_counters(Outcome outcome)
{
	const volatile Counters *total = &shared->by_outcome[outcome];
	Counters	counters;

	SpinLockAcquire(&shared->lock);
	counters = *total;
	SpinLockRelease(&shared->lock);
	return counters;
}

static Datum
make_row(TupleDesc description, const OutcomeName *name, const Counters *counters)
{
	Datum		values[] = {
		CStringGetTextDatum(name->route),
		CStringGetTextDatum(name->reason),
		BoolGetDatum(name->is_fallback),
		Int64GetDatum(counters->dispatches),
		Int64GetDatum(counters->executors),
		Int64GetDatum(counters->libpq_bytes),
		Int64GetDatum(counters->store_bytes),
		Int64GetDatum(counters->skipped_bytes),
	};
	bool		nulls[lengthof(values)] = {false};

	return HeapTupleGetDatum(heap_form_tuple(description, values, nulls));
}

/* Returns a row for each outcome that some dispatch has had. */
Datum
gp_plancast_dispatches(PG_FUNCTION_ARGS)
{
	FuncCallContext *call;
	int		   *next_outcome;

	require_preload();
	if (SRF_IS_FIRSTCALL())
	{
		MemoryContext caller_context;
		TupleDesc	description;

		call = SRF_FIRSTCALL_INIT();
		caller_context = MemoryContextSwitchTo(call->multi_call_memory_ctx);
		if (get_call_result_type(fcinfo, NULL, &description) != TYPEFUNC_COMPOSITE)
			elog(ERROR, "return type must be a row type");
		call->tuple_desc = BlessTupleDesc(description);
		call->user_fctx = palloc0(sizeof(int));
		MemoryContextSwitchTo(caller_context);
	}

	call = SRF_PERCALL_SETUP();
	next_outcome = call->user_fctx;
	while (*next_outcome < OUTCOME_COUNT)
	{
		Outcome		outcome = (*next_outcome)++;
		Counters	counters = read_counters(outcome);

		if (counters.dispatches > 0)
			SRF_RETURN_NEXT(call, make_row(call->tuple_desc, &outcome_names[outcome], &counters));
	}
	SRF_RETURN_DONE(call);
}

Datum
gp_plancast_reset_dispatches(PG_FUNCTION_ARGS)
{
	require_preload();
	for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++)
	{
		volatile Counters *total = &shared->by_outcome[outcome];

		SpinLockAcquire(&shared->lock);
		*total = (Counters) {0};
		SpinLockRelease(&shared->lock);
	}
	PG_RETURN_VOID();
}
