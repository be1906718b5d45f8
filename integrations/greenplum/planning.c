/*
 * planning.c
 *		Planning a query, and watching whether the plan can serve other sessions.
 *
 * A session that finds a plan skips all that planning would have done. So that
 * must be nothing that could show, or turn out otherwise: no message to the
 * client, and no function but immutable ones that cannot run SQL of the user's.
 */
#include "gp_plancast.h"

#include "access/genam.h"
#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/indexing.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_index.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/planner.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

/* What one planning has been seen to do. */
typedef struct Watch
{
	MemoryContext context;
	List	   *functions;
	bool		has_sent_message;
} Watch;

typedef struct PlanScan
{
	plan_tree_base_prefix base;
	const PlannedStmt *statement;
	List	   *locks;
} PlanScan;

/* That of the planning under way, or NULL. */
static Watch *watch;

static object_access_hook_type next_object_access;
static needs_fmgr_hook_type next_needs_fmgr;

static void
note_function(Oid function)
{
	MemoryContext caller_context = MemoryContextSwitchTo(watch->context);

	watch->functions = list_append_unique_oid(watch->functions, function);
	MemoryContextSwitchTo(caller_context);
}

/* The executor reports each function that it is about to run, to fold a constant or to prune. */
static void
on_object_access(ObjectAccessType access, Oid catalog, Oid object, int column, void *argument)
{
	if (watch != NULL && access == OAT_FUNCTION_EXECUTE)
		note_function(object);
	if (next_object_access != NULL)
		next_object_access(access, catalog, object, column, argument);
}

/* The server asks this of a function before it inlines it, or prepares to call it. */
static bool
on_needs_fmgr(Oid function)
{
	if (watch != NULL && function >= FirstNormalObjectId)
		note_function(function);
	return next_needs_fmgr != NULL && next_needs_fmgr(function);
}

/* The server asks for a context of each message, and only here tells of those for the client. */
static void
on_message(void *argument)
{
	MemoryContext caller_context = MemoryContextSwitchTo(TopMemoryContext);

	/* An error ends the planning anyway, and may be for want of memory. */
	if (elog_getelevel() < ERROR)
	{
		ErrorData  *message = CopyErrorData();

		((Watch *) argument)->has_sent_message |= message->output_to_client;
		FreeErrorData(message);
	}
	MemoryContextSwitchTo(caller_context);
}

/* The server marks some functions immutable that read the catalogs, or change the session. */
static bool
is_administrative(const char *name)
{
	static const char *const prefixes[] = {
		"__gp_", "gp_", "pg_", "disable_xform", "enable_xform", "satisfies_hash_partition",
	};

	for (size_t i = 0; i < lengthof(prefixes); i++)
	{
		if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
			return true;
	}
	return false;
}

/* A user's function in SQL or a procedural language may read tables, whatever it is declared. */
static bool
always_does_the_same(Oid function)
{
	HeapTuple	row = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	Form_pg_proc form;
	bool		is_same;

	if (!HeapTupleIsValid(row))
		return false;

	form = (Form_pg_proc) GETSTRUCT(row);
	is_same = form->provolatile == PROVOLATILE_IMMUTABLE && !is_administrative(NameStr(form->proname)) &&
		(function < FirstNormalObjectId || form->prolang == ClanguageId ||
		 form->prolang == INTERNALlanguageId);
	ReleaseSysCache(row);
	return is_same;
}

/* Gathers the locks, and stops the walk at what must be planned each time. */
static bool
plan_walker(Node *node, PlanScan *scan)
{
	if (node == NULL)
		return false;

	/* ORCA picks a segment at random for some subtrees, and tests for it with this. */
	if (IsA(node, FuncExpr) && ((FuncExpr *) node)->funcid == F_MPP_EXECUTION_SEGMENT)
		return true;

	/* A function's default argument is not in the query, and can be a session's own kind of record. */
	if (IsA(node, Const) && is_row_type(((Const *) node)->consttype))
		return true;

	if (is_plan_node(node))
	{
		NodeNeeds	needs = server_node_needs((Plan *) node);

		if (!needs.is_known || needs.is_external || needs.writes_rows)
			return true;
		scan->locks = list_concat(scan->locks, server_planning_locks((Plan *) node, scan->statement));
	}

	return walk_plan(node, plan_walker, scan);
}

static bool
has_indexes(Oid relation)
{
	HeapTuple	row = SearchSysCache1(RELOID, ObjectIdGetDatum(relation));
	bool		has_any;

	if (!HeapTupleIsValid(row))
		return false;
	has_any = ((Form_pg_class) GETSTRUCT(row))->relhasindex;
	ReleaseSysCache(row);
	return has_any;
}

/* Adds a table's indexes. Returns false if one may be too new for some session's snapshot. */
static bool
add_indexes(List **relations, Oid table)
{
	Relation	catalog = heap_open(IndexRelationId, AccessShareLock);
	bool		suit_all = true;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple	row;

	ScanKeyInit(&key, Anum_pg_index_indrelid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(table));
	scan = systable_beginscan(catalog, IndexIndrelidIndexId, true, NULL, 1, &key);
	while (HeapTupleIsValid(row = systable_getnext(scan)))
	{
		*relations = lappend_oid(*relations, ((Form_pg_index) GETSTRUCT(row))->indexrelid);
		suit_all = suit_all && !((Form_pg_index) GETSTRUCT(row))->indcheckxmin;
	}
	systable_endscan(scan);
	heap_close(catalog, AccessShareLock);
	return suit_all;
}

/*
 * ORCA's own list of dependencies lacks partitions. For each table that the query
 * names, this takes those above it, and all below it with their indexes. See
 * add_indexes() for the result.
 */
static bool
find_dependencies(const List *named, List **relations)
{
	bool		suit_all = true;
	ListCell   *table;
	ListCell   *member;

	*relations = NIL;
	foreach(table, named)
	{
		*relations = list_concat(*relations, server_partition_ancestors(lfirst_oid(table)));

		/* The table itself is among these. */
		foreach(member, find_all_inheritors(lfirst_oid(table), NoLock, NULL))
		{
			*relations = lappend_oid(*relations, lfirst_oid(member));
			if (has_indexes(lfirst_oid(member)) && !add_indexes(relations, lfirst_oid(member)))
				suit_all = false;
		}
	}
	return suit_all;
}

/* Returns PUBLISHED_NEW, or why the plan cannot be shared. */
static Origin
judge(Planning *planning, const Watch *seen, const List *named)
{
	PlannedStmt *plan = planning->plan;
	PlanScan	scan = {.statement = plan};
	bool		indexes_suit_all = find_dependencies(named, &planning->relations);
	ListCell   *cell;

	if (plan->planGen != PLANGEN_OPTIMIZER)
		return PRIVATE_NOT_ORCA;
	if (plan->oneoffPlan)
		return PRIVATE_FUNCTION;
	foreach(cell, seen->functions)
	{
		if (!always_does_the_same(lfirst_oid(cell)))
			return PRIVATE_FUNCTION;
	}
	if (seen->has_sent_message)
		return PRIVATE_MESSAGE;
	if (plan->transientPlan || !indexes_suit_all)
		return PRIVATE_TABLE;

	/* Folding notes a type when it drops a domain's check, and changes.c ignores types. */
	foreach(cell, plan->invalItems)
	{
		if (((PlanInvalItem *) lfirst(cell))->cacheId != PROCOID)
			return PRIVATE_PLAN;
	}

	exec_init_plan_tree_base(&scan.base, plan);
	if (plan_walker((Node *) plan->planTree, &scan))
		return PRIVATE_PLAN;
	planning->locks = scan.locks;
	return PUBLISHED_NEW;
}

/* Plans a query that names these relations. */
Planning
plan_and_watch(Query *query, int cursor_options, ParamListInfo params, const List *named)
{
	Planning	planning = {.began = changes_catch_up()};
	Watch		seen = {.context = CurrentMemoryContext};
	ErrorContextCallback listener = {.callback = on_message,.arg = &seen};

	PG_TRY();
	{
		watch = &seen;
		listener.previous = error_context_stack;
		error_context_stack = &listener;
		planning.plan = standard_planner(query, cursor_options, params);
		error_context_stack = listener.previous;
	}
	PG_CATCH();
	{
		watch = NULL;
		PG_RE_THROW();
	}
	PG_END_TRY();
	watch = NULL;

	planning.origin = judge(&planning, &seen, named);
	return planning;
}

/* Folding a function can plan the queries in it. */
bool
planning_is_under_way(void)
{
	return watch != NULL;
}

void
planning_install(void)
{
	next_object_access = object_access_hook;
	object_access_hook = on_object_access;
	next_needs_fmgr = needs_fmgr_hook;
	needs_fmgr_hook = on_needs_fmgr;
}
