/*
 * idle6.c
 *		Sparing the coordinator the scans that it would start and never run.
 *
 * The coordinator starts every node of a plan before it dispatches any, though
 * what lies below a Motion runs only on QEs. Thousands of partitions, or a
 * filter with a large array, make that the longest serial step of a query. So
 * while the server starts its nodes, those filters are hidden from it, and so
 * are most members of an Append. They are back before anything is dispatched.
 *
 * What the start of a scan does that anyone can see is done here instead, once
 * the other nodes have started. Its table is counted as scanned, and open until
 * the query ends, which stops the session from altering it under a cursor.
 *
 * Skipping scans changes the order of locks, which only a wait could show. So
 * members are hidden only if every lock of the whole start has been had without
 * waiting. Otherwise the server takes them all itself, in its own order.
 */
#include "server.h"

#include "access/heapam.h"
#include "catalog/pg_class.h"
#include "nodes/nodeFuncs.h"
#include "pgstat.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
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
	RangeTblEntry **entries;	/* by index */
	List	   *locked_tables;
	bool		holds_every_lock;
	bool		is_below_motion;
} ScanHider;

/* The tables of the scans that were not started. */
typedef struct StandIns
{
	RangeTblEntry **entries;	/* by index */
	List	   *open_tables;	/* last first */
} StandIns;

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

/* Finding each entry in the list itself is what makes the server's own start slow. */
static RangeTblEntry **
index_range_table(const PlannedStmt *statement)
{
	RangeTblEntry **entries = palloc((list_length(statement->rtable) + 1) * sizeof(RangeTblEntry *));
	ListCell   *cell;
	int			index = 0;

	foreach(cell, statement->rtable)
		entries[++index] = lfirst(cell);
	return entries;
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
static bool
starts_quietly(List *expressions)
{
	return !start_may_show((Node *) expressions, NULL);
}

/* Locks the table of each scan. Stops the walk where the server's start might still have to wait. */
static bool
lock_walker(Node *node, ScanHider *hider)
{
	NodeNeeds	needs;
	const RangeTblEntry *entry;

	if (node == NULL)
		return false;
	if (!is_plan_node(node))
		return walk_plan(node, lock_walker, hider);

	needs = server_node_needs((Plan *) node);
	if (!needs.is_known || needs.writes_rows || IsA(node, PartitionSelector))
		return true;

	entry = needs.entries && linitial_int(needs.entries) ? hider->entries[linitial_int(needs.entries)] : NULL;
	if (entry != NULL && entry->rtekind == RTE_RELATION)
	{
		/* Other scans also lock indexes, or an append-optimized table's auxiliary tables. */
		if (!IsA(node, SeqScan) || !ConditionalLockRelationOid(entry->relid, AccessShareLock))
			return true;
		hider->locked_tables = lappend_oid(hider->locked_tables, entry->relid);
		if (get_rel_relstorage(entry->relid) != RELSTORAGE_HEAP)
			return true;
	}

	return walk_plan(node, lock_walker, hider);
}

/* Takes all the locks that starting the statement will, or none. It never waits. */
static bool
try_to_lock_tables(ScanHider *hider, const PlannedStmt *statement)
{
	ListCell   *cell;

	if (!lock_walker((Node *) statement->planTree, hider) &&
		!lock_walker((Node *) statement->subplans, hider))
		return true;

	foreach(cell, hider->locked_tables)
		UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
	return false;
}

/* Whether stand_in_for_start() can do all that starting this node would. */
static bool
can_stay_unstarted(const ScanHider *hider, Plan *node)
{
	/* A materialized view may have no rows to scan. */
	return IsA(node, SeqScan) && node->initPlan == NIL &&
		starts_quietly(node->qual) && starts_quietly(node->targetlist) &&
		hider->entries[((Scan *) node)->scanrelid]->relkind == RELKIND_RELATION;
}

static void
hide_members(const ScanHider *hider, Append *append)
{
	List	   *started = NIL;
	ListCell   *cell;

	/* The first always stays, as no planner makes an Append without members. */
	foreach(cell, append->appendplans)
	{
		if (started == NIL || !can_stay_unstarted(hider, lfirst(cell)))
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
	else if (hider->is_below_motion && IsA(node, Append) && hider->holds_every_lock)
		hide_members(hider, (Append *) node);
	else if (hider->is_below_motion && IsA(node, SeqScan) && starts_quietly(((Plan *) node)->qual))
		replace_list(&((Plan *) node)->qual, NIL);

	walk_plan(node, hide_walker, hider);
	hider->is_below_motion = was_below_motion;
	return false;
}

static void
hide_scans(PlannedStmt *statement)
{
	ScanHider	hider = {.entries = index_range_table(statement)};

	exec_init_plan_tree_base(&hider.base, statement);
	hider.holds_every_lock = statement->commandType == CMD_SELECT && statement->intoClause == NULL &&
		statement->refreshClause == NULL && try_to_lock_tables(&hider, statement);
	hide_walker((Node *) statement->planTree, &hider);
	pfree(hider.entries);
}

static void
stand_in_for_start(StandIns *stand_ins, const Scan *scan)
{
	Relation	table = heap_open(stand_ins->entries[scan->scanrelid]->relid, NoLock);

	stand_ins->open_tables = lcons(table, stand_ins->open_tables);
	pgstat_count_heap_scan(table);
}

/* The server finds each table at once if the last to be opened is closed first. */
static void
close_tables(Datum stand_ins)
{
	ListCell   *cell;

	foreach(cell, ((StandIns *) DatumGetPointer(stand_ins))->open_tables)
		heap_close(lfirst(cell), NoLock);
}

/* Stands in for the members that an Append has not started. */
static CdbVisitOpt
complete_append(PlanState *node, void *stand_ins)
{
	const AppendState *state = (AppendState *) node;
	const Append *whole = (Append *) node->plan;
	Append	   *as_started;
	ListCell   *cell;

	if (!IsA(node, AppendState) || state->as_nplans == list_length(whole->appendplans))
		return CdbVisit_Walk;

	/* Whatever walks a node's state takes it to have one member for each of the node's. */
	as_started = memcpy(palloc(sizeof(Append)), whole, sizeof(Append));
	as_started->appendplans = NIL;
	node->plan = &as_started->plan;

	foreach(cell, whole->appendplans)
	{
		int			next = list_length(as_started->appendplans);

		if (next < state->as_nplans && state->appendplans[next]->plan == lfirst(cell))
			as_started->appendplans = lappend(as_started->appendplans, lfirst(cell));
		else
			stand_in_for_start(stand_ins, lfirst(cell));
	}
	return CdbVisit_Walk;
}

/* The server reports that the nodes have started before it evaluates or dispatches anything. */
static void
on_query_event(QueryMetricsStatus event, void *subject)
{
	QueryDesc  *query = subject;
	StandIns   *stand_ins;

	if (event != METRICS_PLAN_NODE_INITIALIZE || query != spared_query)
		return;
	idle_end(query);

	/* The server calls this as it ends the query. After an error it closes the tables itself. */
	stand_ins = palloc0(sizeof(StandIns));
	RegisterExprContextCallback(CreateExprContext(query->estate), close_tables,
								PointerGetDatum(stand_ins));

	stand_ins->entries = index_range_table(query->plannedstmt);
	planstate_walk_node(query->planstate, complete_append, stand_ins);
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
		hide_scans(spared_query->plannedstmt);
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

	/* EXPLAIN ANALYZE and gpperfmon need a state for each node, and a marked row's table has another lock. */
	if (is_wanted && !gp_enable_gpperfmon && query->instrument_options == 0 &&
		query->plannedstmt->rowMarks == NIL)
	{
		spared_query = query;
		may_hide = true;
	}
}

/* Call it before a plan is dispatched. A library that loads as a node starts could take the hook. */
void
idle_check_plan_is_whole(void)
{
	if (hidden_lists != NULL)
		ereport(ERROR,
				(errmsg("gp_plancast was not told that the plan's nodes have started"),
				 errdetail("A library that has just been loaded replaced query_info_collect_hook."),
				 errhint("Run the statement again.")));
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
