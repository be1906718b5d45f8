/*
 * idle.c
 *		Sparing the coordinator the scans that it would start and never run.
 *
 * The coordinator starts every node of a plan before it dispatches any, though
 * what lies below a Motion runs only on QEs. Thousands of partitions, or a
 * filter with a large array, make that the longest serial step of a query. So
 * while the server starts its nodes, those filters are hidden from it, and so
 * are most members of an Append. They are back before anything is dispatched.
 *
 * What the start of a scan does that anyone can see is done here instead. Its
 * table is locked, counted as scanned, and open until the query ends, which
 * stops the session from altering it under a cursor.
 */
#include "gp_plancast.h"

#include "access/heapam.h"
#include "optimizer/clauses.h"
#include "pgstat.h"
#include "utils/memutils.h"
#include "utils/metrics_utils.h"
#include "utils/rel.h"

/* A field of a plan node, and the list that belongs in it. */
typedef struct HiddenList
{
	List	  **field;
	List	   *list;
	struct HiddenList *next;
} HiddenList;

typedef struct ScanHider
{
	plan_tree_base_prefix base;
	const PlannedStmt *statement;
	RangeTblEntry **entries;	/* by index */
	List	  **open_tables;	/* last first */
	bool		is_below_motion;
} ScanHider;

/* The query that is being spared, until its nodes have started. */
static QueryDesc *spared_query;
static bool may_hide;

/* Last first. They are in the query's context, which outlasts an error in its start. */
static HiddenList *hidden_lists;

static ExecutorCheckPerms_hook_type next_check_permissions;

static void
replace_list(List **field, List *replacement)
{
	HiddenList *hidden = palloc(sizeof(HiddenList));

	*hidden = (HiddenList) {.field = field,.list = *field,.next = hidden_lists};
	hidden_lists = hidden;
	*field = replacement;
}

/*
 * Makes the plan whole. That is safe even while the server starts an Append,
 * since it has taken the shorter list by then.
 */
static void
show_lists(void)
{
	may_hide = false;
	for (; hidden_lists != NULL; hidden_lists = hidden_lists->next)
		*hidden_lists->field = hidden_lists->list;
}

/* The server must see every SubPlan, to find its slices and its parameters. */
static bool
calls_subplan(const ScanHider *hider, List *expressions)
{
	return hider->statement->subplans != NIL && contain_subplans((Node *) expressions);
}

/* Does what the start of this node would do to its table, if that is all that shows. */
static bool
stand_in_for_start(ScanHider *hider, Plan *node)
{
	const RangeTblEntry *entry;
	Relation	table;

	if (!IsA(node, SeqScan) || node->initPlan != NIL ||
		calls_subplan(hider, node->qual) || calls_subplan(hider, node->targetlist))
		return false;

	/* A target has a lock of its own, and a materialized view may have no rows to scan. */
	entry = hider->entries[((Scan *) node)->scanrelid];
	if (entry->relkind != RELKIND_RELATION ||
		list_member_int(hider->statement->resultRelations, ((Scan *) node)->scanrelid))
		return false;

	/* The scan of an append-optimized table also locks its auxiliary tables. */
	table = heap_open(entry->relid, AccessShareLock);
	if (!RelationIsHeap(table))
	{
		heap_close(table, NoLock);
		return false;
	}

	*hider->open_tables = lcons(table, *hider->open_tables);
	pgstat_count_heap_scan(table);
	return true;
}

static void
hide_members(ScanHider *hider, Append *append)
{
	List	   *started = NIL;
	ListCell   *cell;

	/* The first always stays, as no planner makes an Append without members. */
	foreach(cell, append->appendplans)
	{
		if (started == NIL || !stand_in_for_start(hider, lfirst(cell)))
			started = lappend(started, lfirst(cell));
	}

	replace_list(&append->appendplans, started);
}

/* It keeps out of expressions, and so out of InitPlans, whose top the coordinator does run. */
static bool
hide_walker(Node *node, ScanHider *hider)
{
	bool		was_below_motion = hider->is_below_motion;

	if (node == NULL || !(is_plan_node(node) || IsA(node, List)))
		return false;

	if (IsA(node, Motion))
		hider->is_below_motion = true;
	else if (hider->is_below_motion && IsA(node, Append))
		hide_members(hider, (Append *) node);
	else if (hider->is_below_motion && IsA(node, SeqScan) &&
			 !calls_subplan(hider, ((Plan *) node)->qual))
		replace_list(&((Plan *) node)->qual, NIL);

	plan_tree_walker(node, hide_walker, hider);
	hider->is_below_motion = was_below_motion;
	return false;
}

/* The server finds each table at once if the last to be opened is closed first. */
static void
close_tables(Datum open_tables)
{
	ListCell   *cell;

	foreach(cell, *(List **) DatumGetPointer(open_tables))
		heap_close(lfirst(cell), NoLock);
}

static void
hide_scans(QueryDesc *query)
{
	ScanHider	hider = {.statement = query->plannedstmt};
	ListCell   *cell;
	int			index = 0;

	hider.entries = palloc((list_length(hider.statement->rtable) + 1) * sizeof(RangeTblEntry *));
	foreach(cell, hider.statement->rtable)
		hider.entries[++index] = lfirst(cell);

	/* The server calls this as it ends the query. After an error it closes the tables itself. */
	hider.open_tables = palloc0(sizeof(List *));
	RegisterExprContextCallback(CreateExprContext(query->estate), close_tables,
								PointerGetDatum(hider.open_tables));

	exec_init_plan_tree_base(&hider.base, query->plannedstmt);
	hide_walker((Node *) query->plannedstmt->planTree, &hider);
	pfree(hider.entries);
}

/* Whatever walks a node's state takes it to have one member for each of the node's. */
static CdbVisitOpt
match_node_to_state(PlanState *node, void *context)
{
	const AppendState *state = (AppendState *) node;
	Append	   *as_started;

	if (!IsA(node, AppendState) ||
		state->as_nplans == list_length(((Append *) node->plan)->appendplans))
		return CdbVisit_Walk;

	as_started = memcpy(palloc(sizeof(Append)), node->plan, sizeof(Append));
	as_started->appendplans = NIL;
	for (int i = 0; i < state->as_nplans; i++)
		as_started->appendplans = lappend(as_started->appendplans, state->appendplans[i]->plan);

	node->plan = &as_started->plan;
	return CdbVisit_Walk;
}

/* The server reports that the nodes have started before it evaluates or dispatches anything. */
static void
on_query_event(QueryMetricsStatus event, void *subject)
{
	QueryDesc  *query = subject;

	if (event != METRICS_PLAN_NODE_INITIALIZE || query != spared_query)
		return;

	idle_end(query);
	planstate_walk_node(query->planstate, match_node_to_state, NULL);
}

/* The server calls this after it has shared the memory among the nodes, and before it starts any. */
static bool
check_permissions(List *range_table, bool raises)
{
	if (next_check_permissions != NULL && !next_check_permissions(range_table, raises))
		return false;

	if (may_hide && range_table == spared_query->plannedstmt->rtable &&
		spared_query->estate != NULL && query_info_collect_hook == NULL)
	{
		may_hide = false;
		query_info_collect_hook = on_query_event;
		hide_scans(spared_query);
	}
	return true;
}

/* Call it before any query's executor starts, and say whether to spare that query. */
void
idle_begin(QueryDesc *query, bool is_wanted)
{
	/* A query that starts within another's start might have the same cached plan. */
	if (spared_query != NULL)
	{
		show_lists();
		return;
	}

	/* EXPLAIN ANALYZE needs a state for each node, and a marked row's table has another lock. */
	if (is_wanted && query->instrument_options == 0 && query->plannedstmt->rowMarks == NIL)
	{
		spared_query = query;
		may_hide = true;
	}
}

/* Call it when that start has ended, well or not. It cannot fail. */
void
idle_end(const QueryDesc *query)
{
	if (query != spared_query)
		return;

	show_lists();
	spared_query = NULL;
	if (query_info_collect_hook == on_query_event)
		query_info_collect_hook = NULL;
}

void
idle_install(void)
{
	next_check_permissions = ExecutorCheckPerms_hook;
	ExecutorCheckPerms_hook = check_permissions;
}
