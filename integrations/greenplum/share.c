/*
 * share.c
 *		Planning a statement once, for every session.
 *
 * The coordinator host's store is a cache of ORCA's plans. A session that misses
 * gets the key's vacancy, plans, and fills it. Those that come meanwhile wait
 * for that. If it fails, one of them gets the vacancy, and the rest plan for
 * themselves. So does a session for which anything here goes wrong.
 */
#include "gp_plancast.h"

#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/planner.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/timestamp.h"

/* How often a waiter looks for a cancel, and at the session that it waits for. */
#define WAIT_STEP_MS 20

/* How many stale entries or replaced stores one lookup puts up with. */
#define MAX_RETRIES 3

/* One statement on its way to a plan. */
typedef struct Request
{
	Query	   *query;
	int			cursor_options;
	ParamListInfo params;

	plancast_digest key;
	List	   *relations;		/* those that the query names */
	Origin		origin;

	/* Whichever of these the lookup gave. */
	plancast_view view;
	plancast_vacancy vacancy;
} Request;

/*
 * The session that last took a vacancy, by the first byte of its key. It is a
 * hint, read without a lock: a wrong one ends a wait early or at its limit.
 */
static PGPROC *volatile *planners;

static planner_hook_type next_planner;

static PlannedStmt *
plan_alone(Request *request, Origin origin)
{
	request->origin = origin;
	return (next_planner ? next_planner : standard_planner) (request->query, request->cursor_options,
															 request->params);
}

static void
release_handles(Request *request)
{
	if (request->vacancy != 0 && planners[request->key.bytes[0]] == MyProc)
		planners[request->key.bytes[0]] = NULL;

	plancast_release(request->view);
	plancast_release(request->vacancy);
	request->view = 0;
	request->vacancy = 0;
}

/* Whether to go on waiting for the vacancy's holder. `awaited` is the first that was seen, or NULL. */
static bool
is_worth_waiting(const Request *request, const volatile PGPROC **awaited)
{
	const volatile PGPROC *planner = planners[request->key.bytes[0]];

	if (planner == NULL)
		return true;
	if (*awaited == NULL)
		*awaited = planner;

	/* If the first published nothing, the next may not either, and all would plan in single file. */
	if (planner != *awaited)
		return false;

	/* The lock may be this session's, and the server's deadlock detector cannot see a wait for a plan. */
	return planner->waitLock == NULL;
}

/*
 * Gets a view of a current entry, which it reads into `found`, or the vacancy,
 * or neither. Returns the origin that the plan will have if all goes well.
 */
static Origin
look_up(Request *request, Planning *found)
{
	TimestampTz began = GetCurrentTimestamp();
	plancast_cache cache = entry_cache(false);
	const volatile PGPROC *awaited = NULL;
	bool		has_waited = false;
	bool		was_stale = false;

	for (int retries = 0; cache != 0 && retries <= MAX_RETRIES;)
	{
		plancast_status status = plancast_cache_lookup(cache, request->key, Min(WAIT_STEP_MS, plan_wait_ms),
													   &request->view, &request->vacancy);

		if (status == PLANCAST_TIMED_OUT)
		{
			CHECK_FOR_INTERRUPTS();
			if (!is_worth_waiting(request, &awaited) ||
				TimestampDifferenceExceeds(began, GetCurrentTimestamp(), plan_wait_ms))
				return PRIVATE_WAIT_ENDED;
			has_waited = true;
			continue;
		}

		if (status == PLANCAST_OK && request->vacancy != 0)
			return was_stale ? PUBLISHED_AFTER_CHANGE : PUBLISHED_NEW;
		if (status == PLANCAST_OK && entry_read(request->view, found))
			return has_waited ? SHARED_AWAITED : SHARED_FOUND;
		if (status == PLANCAST_FULL)
			return PRIVATE_NO_ROOM;

		/* The entry is stale, or the host's writer has made a new store. */
		retries++;
		was_stale = status == PLANCAST_OK;
		if (was_stale)
			(void) plancast_cache_evict(cache, request->view);
		else
			cache = entry_cache(true);
		release_handles(request);
	}

	return was_stale ? PRIVATE_CHANGING : PRIVATE_NO_STORE;
}

static PlannedStmt *
plan_and_publish(Request *request)
{
	Planning	planning;

	planners[request->key.bytes[0]] = MyProc;
	planning = plan_and_watch(request->query, request->cursor_options, request->params, request->relations);

	if (changes_since(planning.began, planning.relations))
		planning.origin = PRIVATE_CHANGING;
	else if (!entry_publish(request->vacancy, &planning) && planning.origin == PUBLISHED_NEW)
		planning.origin = PRIVATE_NO_ROOM;

	if (planning.origin != PUBLISHED_NEW)
		request->origin = planning.origin;
	return planning.plan;
}

/*
 * Whether planning could read each of these without waiting. It keeps no lock on
 * most partitions, but it does wait for a change that is under way, and sees it.
 */
static bool
none_is_being_changed(const List *relations)
{
	ListCell   *cell;

	foreach(cell, relations)
	{
		if (!ConditionalLockRelationOid(lfirst_oid(cell), AccessShareLock))
			return false;
		UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
	}
	return true;
}

/*
 * Takes the locks that planning took, and checks the plan again once it has
 * them. If either fails it keeps none. It never waits, so their order cannot
 * matter: a session that must wait does so in planning, as it would on stock.
 */
static bool
lock_and_check(const Planning *found)
{
	int			taken = 0;
	ListCell   *cell;

	if (!none_is_being_changed(found->relations))
		return false;

	foreach(cell, found->locks)
	{
		if (!ConditionalLockRelationOid(lfirst_oid(cell), AccessShareLock))
			break;
		taken++;
	}

	/* The plan may know of changes that this session has yet to hear of. */
	AcceptInvalidationMessages();
	if (taken == list_length(found->locks) && !changes_since(found->began, found->relations))
		return true;

	foreach(cell, found->locks)
	{
		if (taken-- > 0)
			UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
	}
	return false;
}

/*
 * Stops the walk at a query that the role may not run. ORCA checks the rights to
 * each query's relations, and the executor only those that are left in the plan.
 */
static bool
lacks_rights(Node *node, void *context)
{
	if (node == NULL)
		return false;
	if (!IsA(node, Query))
		return expression_tree_walker(node, lacks_rights, context);

	return !ExecCheckRTPerms(((Query *) node)->rtable, false) ||
		query_tree_walker((Query *) node, lacks_rights, context, 0);
}

/* Plans again, and returns the shared plan if that is the same. A change meanwhile excuses it. */
static PlannedStmt *
compare(Request *request, const Planning *found, PlannedStmt *shared)
{
	Planning	fresh = plan_and_watch(request->query, request->cursor_options, request->params,
									   request->relations);

	if (fresh.origin == PUBLISHED_NEW && entry_plans_are_equal(shared, fresh.plan))
		return shared;

	request->origin = changes_since(found->began, found->relations) ? PRIVATE_CHANGING : SHARED_BUT_DIFFERENT;
	if (request->origin == SHARED_BUT_DIFFERENT)
		ereport(WARNING,
				(errmsg("gp_plancast found a shared plan that differs from a new one"),
				 errdetail_log("The shared plan is %s. The new one is %s.",
							   nodeToString(shared), nodeToString(fresh.plan))));
	return fresh.plan;
}

static PlannedStmt *
find_or_plan(Request *request)
{
	Planning	found;
	PlannedStmt *plan;

	request->origin = look_up(request, &found);
	if (request->vacancy != 0)
		return plan_and_publish(request);
	if (request->view == 0)
		return plan_alone(request, request->origin);

	plan = found.origin == PUBLISHED_NEW ? entry_read_plan(request->view) : NULL;
	release_handles(request);

	if (plan == NULL)
		return plan_alone(request, found.origin);
	if (lacks_rights((Node *) request->query, NULL) || !lock_and_check(&found))
		return plan_alone(request, PRIVATE_CHANGING);
	return sharing_setting == SHARING_COMPARE ? compare(request, &found, plan) : plan;
}

static PlannedStmt *
share_planner(Query *query, int cursor_options, ParamListInfo params)
{
	Request		request = {.query = query,.cursor_options = cursor_options,.params = params};
	PlannedStmt *plan;
	Origin		origin = PRIVATE_SETTING;

	if (!optimizer || Gp_role != GP_ROLE_DISPATCH || route_setting == ROUTE_STOCK ||
		sharing_setting == SHARING_OFF || planning_is_under_way())
		return plan_alone(&request, origin);

	/* Another module's planner may go by what is not in the key, such as hints in the text. */
	if (next_planner == NULL && planner_hook == share_planner)
		origin = make_plan_key(query, cursor_options, params, &request.key, &request.relations);

	PG_TRY();
	{
		plan = origin == PUBLISHED_NEW ? find_or_plan(&request) : plan_alone(&request, origin);
	}
	PG_CATCH();
	{
		release_handles(&request);
		PG_RE_THROW();
	}
	PG_END_TRY();

	release_handles(&request);
	stats_add_planning(request.origin);
	return plan;
}

static void
attach(void *memory)
{
	planners = memory;
}

void
share_install(void)
{
	shmem_reserve("gp_plancast planners", (UCHAR_MAX + 1) * sizeof(PGPROC *), attach);
	next_planner = planner_hook;
	planner_hook = share_planner;
}
