/*
 * entry.c
 *		A shared plan as it lies in the store, and the functions that show and
 *		empty those.
 *
 * An entry is an EntryHeader, the serialized lists of what it rests on, and the
 * serialized plan. One for a statement that cannot be shared has no plan. It
 * tells other sessions to plan at once, rather than one after another.
 */
#include "gp_plancast.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/syscache.h"

/* As much as pg_stat_activity shows by default. */
#define MAX_STATEMENT_SIZE 1024

/* The writers' lock is held for microseconds, unless its holder has been stopped. */
#define STORE_LOCK_TIMEOUT_MS 100

typedef struct EntryHeader
{
	char		epoch[EPOCH_SIZE];
	Origin		origin;
	Moment		began;
	Oid			database;
	int			lists_size;

	/*
	 * The client's text, and whose it is. A SECURITY DEFINER function's plan has
	 * another role. The text may have statements from before a change of role,
	 * so it is also the login's.
	 */
	Oid			role;
	Oid			login_role;
	char		statement[MAX_STATEMENT_SIZE];
} EntryHeader;

/* The members of an entry's lists. */
enum
{
	LIST_RELATIONS,
	LIST_LOCKS,
	LIST_FUNCTION_HASHES,
	LIST_SHARED_SCAN_ENTRIES
};

typedef struct SharedScans
{
	plan_tree_base_prefix base;
	List	   *found;
} SharedScans;

PG_FUNCTION_INFO_V1(gp_plancast_shared_plans);
PG_FUNCTION_INFO_V1(gp_plancast_forget_plans);

/* Returns this session's handle on the host's cache, or 0 if there is none. A writer may replace it. */
plancast_cache
entry_cache(bool reopens)
{
	static plancast_cache cache;
	plancast_store store;

	if (cache != 0 && !reopens)
		return cache;

	plancast_release(cache);
	cache = 0;
	if (plancast_store_open(store_name, NULL, &store) == PLANCAST_OK)
	{
		(void) plancast_cache_open(store, 0, &cache);
		plancast_release(store);
	}
	return cache;
}

/* A prepared statement is invalidated by these, and the server's serializer leaves them out. */
static List *
function_hashes(const PlannedStmt *plan)
{
	List	   *hashes = NIL;
	ListCell   *cell;

	foreach(cell, plan->invalItems)
		hashes = lappend_oid(hashes, ((PlanInvalItem *) lfirst(cell))->hashValue);
	return hashes;
}

static bool
shared_scans_walker(Node *node, SharedScans *scans)
{
	if (node == NULL)
		return false;
	if (IsA(node, ShareInputScan))
		scans->found = lappend(scans->found, node);
	return walk_plan(node, shared_scans_walker, scans);
}

static List *
shared_scans(PlannedStmt *plan)
{
	SharedScans scans = {.found = NIL};

	exec_init_plan_tree_base(&scans.base, plan);
	shared_scans_walker((Node *) plan->planTree, &scans);
	return scans.found;
}

/* EXPLAIN names a Shared Scan's columns by its range table entry, which the serializer leaves out too. */
static List *
shared_scan_entries(PlannedStmt *plan)
{
	List	   *entries = NIL;
	ListCell   *cell;

	foreach(cell, shared_scans(plan))
		entries = lappend_int(entries, ((Scan *) lfirst(cell))->scanrelid);
	return entries;
}

static void
append_node(StringInfo entry, void *node)
{
	int			size;
	char	   *bytes = nodeToBinaryStringFast(node, &size);

	appendBinaryStringInfo(entry, bytes, size);
	pfree(bytes);
}

/* The plan goes with it only if it can be shared. Returns false if the store has no room. */
bool
entry_publish(plancast_vacancy vacancy, const Planning *planning)
{
	const char *statement = debug_query_string ? debug_query_string : "";
	bool		has_plan = planning->origin == PUBLISHED_NEW;
	EntryHeader header = {
		.origin = planning->origin,
		.began = planning->began,
		.database = MyDatabaseId,
		.role = GetOuterUserId(),
		.login_role = GetAuthenticatedUserId(),
	};
	StringInfoData entry;
	plancast_status status;

	memcpy(header.epoch, changes_epoch(), EPOCH_SIZE);
	memcpy(header.statement, statement,
		   pg_mbcliplen(statement, strnlen(statement, 2 * MAX_STATEMENT_SIZE), MAX_STATEMENT_SIZE - 1));

	initStringInfo(&entry);
	appendStringInfoSpaces(&entry, sizeof(header));
	append_node(&entry, list_make4(planning->relations, planning->locks,
								   has_plan ? function_hashes(planning->plan) : NIL,
								   has_plan ? shared_scan_entries(planning->plan) : NIL));
	header.lists_size = entry.len - sizeof(header);
	memcpy(entry.data, &header, sizeof(header));
	if (has_plan)
		append_node(&entry, planning->plan);

	status = plancast_vacancy_fill(vacancy, (plancast_bytes) {entry.data, entry.len}, STORE_LOCK_TIMEOUT_MS);
	pfree(entry.data);
	return status == PLANCAST_OK;
}

/* Returns the bytes after the header, which are NULL unless this life of the server wrote them. */
static plancast_bytes
read_header(plancast_view view, EntryHeader *header)
{
	plancast_bytes bytes;

	if (plancast_read(view, PLANCAST_PART_COMMON, &bytes) != PLANCAST_OK || bytes.size < sizeof(*header) ||
		memcmp(bytes.data, changes_epoch(), EPOCH_SIZE) != 0)
		return (plancast_bytes) {NULL, 0};

	memcpy(header, bytes.data, sizeof(*header));
	return (plancast_bytes) {(const char *) bytes.data + sizeof(*header), bytes.size - sizeof(*header)};
}

/* Gives all that was published but the plan. Returns false if it is stale. */
bool
entry_read(plancast_view view, Planning *planning)
{
	EntryHeader header;
	plancast_bytes body = read_header(view, &header);
	List	   *lists;

	if (body.data == NULL)
		return false;

	lists = (List *) readNodeFromBinaryString(body.data, header.lists_size);
	*planning = (Planning) {
		.origin = header.origin,
		.began = header.began,
		.relations = list_nth(lists, LIST_RELATIONS),
		.locks = list_nth(lists, LIST_LOCKS),
	};
	return !changes_since(planning->began, planning->relations);
}

/* For an entry that has been read, and has a plan. */
PlannedStmt *
entry_read_plan(plancast_view view)
{
	EntryHeader header;
	plancast_bytes body = read_header(view, &header);
	List	   *lists = (List *) readNodeFromBinaryString(body.data, header.lists_size);
	PlannedStmt *plan = (PlannedStmt *) readNodeFromBinaryString((const char *) body.data + header.lists_size,
																 body.size - header.lists_size);
	List	   *entries = list_nth(lists, LIST_SHARED_SCAN_ENTRIES);
	ListCell   *cell;

	if (entries != NIL)
	{
		ListCell   *scan;

		forboth(scan, shared_scans(plan), cell, entries)
			((Scan *) lfirst(scan))->scanrelid = lfirst_int(cell);
	}

	foreach(cell, (List *) list_nth(lists, LIST_FUNCTION_HASHES))
	{
		PlanInvalItem *item = makeNode(PlanInvalItem);

		item->cacheId = PROCOID;
		item->hashValue = lfirst_oid(cell);
		plan->invalItems = lappend(plan->invalItems, item);
	}
	return plan;
}

/* Whether two plans are the same, and a prepared statement would drop both at the same changes. */
bool
entry_plans_are_equal(PlannedStmt *left, PlannedStmt *right)
{
	int			left_size;
	int			right_size;
	const char *left_bytes = nodeToBinaryStringFast(left, &left_size);
	const char *right_bytes = nodeToBinaryStringFast(right, &right_size);

	if (left_size != right_size || !equal(function_hashes(left), function_hashes(right)))
		return false;
	return memcmp(left_bytes, right_bytes, left_size) == 0 ||
		strcmp(comparable_text(left), comparable_text(right)) == 0;
}

/* Adds a row if the entry is a current plan of this database, and the caller may see it. */
static void
show_entry(plancast_view view, Tuplestorestate *rows, TupleDesc description)
{
	EntryHeader header;
	plancast_bytes body = read_header(view, &header);
	Planning	planning;

	if (body.data != NULL && header.database == MyDatabaseId && header.origin == PUBLISHED_NEW &&
		has_privs_of_role(GetUserId(), header.role) &&
		has_privs_of_role(GetAuthenticatedUserId(), header.login_role) && entry_read(view, &planning))
	{
		Datum		values[] = {
			ObjectIdGetDatum(header.role),
			CStringGetTextDatum(header.statement),
			Int64GetDatum(sizeof(header) + body.size),
		};
		bool		nulls[lengthof(values)] = {false};

		tuplestore_putvalues(rows, description, values, nulls);
	}
}

/* The functions may be called on a segment, which shares nothing. */
static plancast_cache
cache_for_function(void)
{
	stats_require_module();
	return IS_QUERY_DISPATCHER() ? entry_cache(true) : 0;
}

Datum
gp_plancast_shared_plans(PG_FUNCTION_ARGS)
{
	TupleDesc	description;
	Tuplestorestate *rows = stats_begin_rows(fcinfo, &description);
	plancast_cache cache = cache_for_function();
	plancast_cached *listed;
	size_t		capacity = 0;
	size_t		count = 0;

	if (cache == 0 || plancast_cache_list(cache, NULL, 0, &capacity) != PLANCAST_OK)
		PG_RETURN_VOID();
	listed = palloc((capacity + 1) * sizeof(plancast_cached));
	(void) plancast_cache_list(cache, listed, capacity, &count);

	for (size_t i = 0; i < Min(count, capacity); i++)
	{
		plancast_view view;

		if (plancast_cache_peek(cache, listed[i].digest, &view) != PLANCAST_OK)
			continue;

		PG_TRY();
		{
			show_entry(view, rows, description);
		}
		PG_CATCH();
		{
			plancast_release(view);
			PG_RE_THROW();
		}
		PG_END_TRY();
		plancast_release(view);
	}
	PG_RETURN_VOID();
}

Datum
gp_plancast_forget_plans(PG_FUNCTION_ARGS)
{
	plancast_cache cache = cache_for_function();

	if (IS_QUERY_DISPATCHER())
		changes_declare_everything();

	/* No plan is used from here on, even if its memory cannot be freed now. */
	if (cache != 0)
		(void) plancast_cache_clear(cache);
	PG_RETURN_VOID();
}
