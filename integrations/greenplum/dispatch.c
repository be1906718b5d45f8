/*
 * dispatch.c
 *		Steering the server's dispatcher, on the coordinator.
 *
 * A plan and its InitPlans are dispatched inside ExecutorStart, each in the
 * same steps:
 *
 * 1. create_gang, for the last gang: the route is picked. Unless it is stock,
 *	  the plan is cut and a stub takes its place, for the server to serialize.
 * 2. make_params: the plan is put back, and large slices go to the stores.
 * 3. send_to_gang: each QE gets the server's command, and its slice or a key.
 * 4. flush: QEs that missed their slice in the store get it after all.
 *
 * No other dispatch can begin between the first and the last. An error there
 * unwinds through dispatch_during_start(), which ends the dispatch. Before or
 * after that, the server calls wait_for_results, which completes the flush.
 */
#include "gp_plancast.h"

#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/memutils.h"

/* The innermost query whose executor is starting. */
typedef struct StartingQuery
{
	QueryDesc  *query;
	bool		is_prepared;
} StartingQuery;

static StartingQuery starting;

static bool is_dispatching;
static Dispatch current;

/* The server's state for a dispatch whose slices may be partly sent. It outlasts an error. */
static CdbDispatcherState *unflushed_state;

/* What is kept from the server while it builds its command. */
static PlannedStmt *replaced_statement;
static List *hidden_peers;
static int	hidden_log_gang;

/* For what a cut dispatch allocates. It is reset at the end of each. */
static MemoryContext dispatch_context;

static bool
is_too_small_to_cut(PlannedStmt *statement)
{
	return route_setting == ROUTE_AUTO && plan_is_smaller_than(statement, min_plan_size_kb * 1024L);
}

/* Finds out whether to cut. If so it returns a survey, and if not it sets the reason. */
static PlanSurvey *
choose_route(PlannedStmt *statement, const List *slices, Outcome *outcome)
{
	PlanSurvey *survey = NULL;

	if (route_setting == ROUTE_STOCK)
		*outcome = STOCK_FORCED;
	else if (is_too_small_to_cut(statement))
		*outcome = STOCK_SMALL_PLAN;
	else if (!execute_pruned_plan)
		*outcome = STOCK_PRUNING_OFF;
	else if (server_divides_memory_on_segments(statement))
		*outcome = STOCK_MEMORY_ON_SEGMENTS;
	else if (gp_max_plan_size > 0 && server_plan_size_kb(statement) > gp_max_plan_size)
		*outcome = STOCK_PLAN_TOO_LARGE;
	else if ((survey = survey_plan(statement, slices)) == NULL)
		*outcome = STOCK_UNKNOWN_PLAN;
	else
		*outcome = route_setting == ROUTE_LIBPQ ? LIBPQ_FORCED : LIBPQ_SMALL_SLICES;

	return survey;
}

/* Begins the dispatch of these Slices. Returns the stub, or NULL for the stock route. */
static PlannedStmt *
begin_dispatch(const List *slices)
{
	PlannedStmt *statement = starting.query->plannedstmt;
	PlannedStmt *stub = NULL;
	PlanSurvey *survey;
	MemoryContext caller_context;

	if (dispatch_context == NULL)
		dispatch_context = create_context(TopMemoryContext, "gp_plancast dispatch");
	caller_context = MemoryContextSwitchTo(dispatch_context);

	is_dispatching = true;
	current = (Dispatch) {.counters.dispatches = 1};
	survey = choose_route(statement, slices, &current.outcome);

	if (survey != NULL)
	{
		ListCell   *cell;

		current.is_cut = true;
		current.slice_table = starting.query->estate->es_sliceTable;
		foreach(cell, slices)
		{
			Delivery   *delivery = palloc0(sizeof(Delivery));
			char	   *bytes;
			int			size;

			delivery->slice = lfirst(cell);
			bytes = cut_slice(survey, delivery->slice->sliceIndex, &size);
			delivery->encoded = slices_intern(bytes, size, starting.is_prepared);
			current.deliveries = lappend(current.deliveries, delivery);
		}
		stub = make_stub(statement);
		hidden_peers = server_hide_peers(current.slice_table);
	}

	MemoryContextSwitchTo(caller_context);
	return stub;
}

static void
restore_statement(void)
{
	if (replaced_statement != NULL)
	{
		starting.query->plannedstmt = replaced_statement;
		gp_log_gang = hidden_log_gang;
	}
	replaced_statement = NULL;

	if (hidden_peers != NIL)
		server_show_peers(current.slice_table, hidden_peers);
	hidden_peers = NIL;
}

static void
end_dispatch(void)
{
	is_dispatching = false;
	restore_statement();

	if (current.is_cut)
	{
		publish_release();
		slices_end_dispatch();
		current.counters.store_bytes = publish_flush();
	}
	MemoryContextReset(dispatch_context);
	stats_add_dispatch(current.outcome, &current.counters);
}

/* Whether every QE can fill a stub. If not, it sets the reason. */
static bool
executors_have_module(const List *slices, const Gang *last_gang, Outcome *outcome)
{
	ListCell   *cell;

	foreach(cell, slices)
	{
		const Slice *slice = lfirst(cell);
		const Gang *gang = slice->primaryGang ? slice->primaryGang : last_gang;

		for (int i = 0; i < gang->size; i++)
		{
			const char *version = server_reported_setting(gang->db_descriptors[i]->conn, PROTOCOL_SETTING);

			if (version == NULL || strcmp(version, PROTOCOL_VERSION) != 0)
			{
				*outcome = version == NULL ? STOCK_MODULE_MISSING : STOCK_MODULE_DIFFERS;
				return false;
			}
		}
	}

	return true;
}

static Gang *
create_gang(List *segments, SegmentType type)
{
	List	   *slices = NIL;
	List	   *later_slices = NIL;
	PlannedStmt *stub = NULL;
	Gang	   *gang;

	if (starting.query != NULL && !is_dispatching)
		slices = server_slices_at_gang(starting.query, segments, &later_slices);
	if (later_slices != NIL && route_setting != ROUTE_STOCK)
		gangs_start_ahead(segments, type, later_slices);

	/* What can fail comes first: an error would leak a gang that the server has not been given. */
	if (slices != NIL && later_slices == NIL)
	{
		idle_check_plan_is_whole();
		stub = begin_dispatch(slices);
	}
	gang = stock_steps.create_gang(segments, type);

	if (stub != NULL && executors_have_module(slices, gang, &current.outcome))
	{
		replaced_statement = starting.query->plannedstmt;
		starting.query->plannedstmt = stub;

		/* The server would log the stub's size. make_params() logs the plan's. */
		hidden_log_gang = gp_log_gang;
		gp_log_gang = GPVARS_VERBOSITY_OFF;
	}
	else if (stub != NULL)
	{
		restore_statement();
		current.deliveries = NIL;
	}

	list_free(slices);
	list_free(later_slices);
	return gang;
}

/* Each QE is spared the slices of all the others. */
static int64
count_skipped_bytes(const List *deliveries)
{
	int64		all_slices = 0;
	int64		skipped = 0;
	ListCell   *cell;

	foreach(cell, deliveries)
		all_slices += ((Delivery *) lfirst(cell))->encoded->size;

	foreach(cell, deliveries)
	{
		const Delivery *delivery = lfirst(cell);

		skipped += (all_slices - delivery->encoded->size) * delivery->slice->primaryGang->size;
	}

	return skipped;
}

static void *
make_params(int max_slices, int largest_gang, char *message, int size)
{
	if (is_dispatching)
	{
		restore_statement();
		current.command = message;
		current.command_size = size;
		current.counters.skipped_bytes = count_skipped_bytes(current.deliveries);
	}

	if (is_dispatching && current.deliveries != NIL && gp_log_gang >= GPVARS_VERBOSITY_TERSE)
		elog(LOG, "Query plan size to dispatch: " INT64_FORMAT "KB",
			 server_plan_size_kb(starting.query->plannedstmt));

	if (is_dispatching && current.deliveries != NIL && route_setting != ROUTE_LIBPQ)
	{
		MemoryContext caller_context = MemoryContextSwitchTo(dispatch_context);

		publish_slices(&current);
		MemoryContextSwitchTo(caller_context);
	}

	return stock_steps.make_params(max_slices, largest_gang, message, size);
}

static void
send_to_gang(CdbDispatcherState *state, Gang *gang, int slice_index)
{
	if (!is_dispatching)
	{
		stock_steps.send_to_gang(state, gang, slice_index);
		return;
	}

	current.counters.executors += gang->size;
	if (current.deliveries != NIL)
	{
		unflushed_state = state;
		send_slice(&current, state, slice_index);
	}
	else
	{
		current.counters.libpq_bytes += (int64) current.command_size * gang->size;
		stock_steps.send_to_gang(state, gang, slice_index);
	}
}

static void
flush(CdbDispatcherState *state)
{
	stock_steps.flush(state);
	if (!is_dispatching)
		return;

	if (current.deliveries != NIL)
	{
		server_take_early_replies(state);
		send_finish(&current, state);
		unflushed_state = NULL;
	}
	end_dispatch();
	stats_report_dispatch(current.outcome);
}

static void
wait_for_results(CdbDispatcherState *state, DispatchWaitMode mode)
{
	/*
	 * The server would send the rest itself, and miss the replies that came
	 * meanwhile. A process that is exiting waits for no QE.
	 */
	if (state == unflushed_state && state->primaryResults != NULL && !proc_exit_inprogress)
	{
		unflushed_state = NULL;
		server_finish_writes(state);
		server_take_early_replies(state);
	}

	stock_steps.wait_for_results(state, mode);
}

/* Whether the coordinator should leave the QEs' scans unstarted. */
static bool
spares_idle_scans(PlannedStmt *statement, int eflags)
{
	return route_setting != ROUTE_STOCK && (eflags & EXEC_FLAG_EXPLAIN_ONLY) == 0 &&
		server_has_motions(statement) && !is_too_small_to_cut(statement);
}

/* Calls `start`, and steers its dispatches. `is_watched` if something may report each started node. */
void
dispatch_during_start(QueryDesc *query, int eflags, ExecutorStart_hook_type start, bool is_watched)
{
	StartingQuery outer = starting;

	idle_begin(query, !is_watched && spares_idle_scans(query->plannedstmt, eflags));

	/* Ask now: by the time of a dispatch, the server has copied the statement. */
	starting.query = query;
	starting.is_prepared = server_plan_is_cached(query->plannedstmt);

	PG_TRY();
	{
		start(query, eflags);
	}
	PG_CATCH();
	{
		if (is_dispatching)
			end_dispatch();
		idle_end(query);
		starting = outer;
		PG_RE_THROW();
	}
	PG_END_TRY();

	idle_end(query);
	starting = outer;
}

void
dispatch_install(void)
{
	DispatcherSteps steps = {create_gang, make_params, send_to_gang, flush, wait_for_results};

	server_replace_steps(steps);
}
