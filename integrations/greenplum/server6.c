/*
 * server6.c
 *		What is particular to Greenplum 6. server.h says what each part is for.
 */
#include "server.h"

#include "cdb/cdbpartition.h"
#include "rewrite/rewriteManip.h"
#include "tcop/utility.h"
#include "utils/syscache.h"

/* Walking a shorter one costs less than moving the scans. */
#define LONG_RANGE_TABLE 64

typedef struct ScanMover
{
	plan_tree_base_prefix base;
	const PlannedStmt *statement;
	RangeTblEntry **entries;	/* by index, as they were before any move */
	const RangeTblEntry *unused_entry;

	/* No entry before this one is unused. */
	ListCell   *cell;
	Index		index;
} ScanMover;

static ProcessUtility_hook_type next_process_utility;
static void (*utility_callback) (const Node *statement);

void
server_request_lock(void)
{
	RequestAddinLWLocks(1);
}

LWLock *
server_assign_lock(void)
{
	return LWLockAssign();
}

void
server_set_worker_main(BackgroundWorker *worker, void (*main) (Datum), const char *name)
{
	worker->bgw_main = main;
}

static void
process_utility(Node *statement, const char *text, ProcessUtilityContext context,
				ParamListInfo params, DestReceiver *receiver, char *tag)
{
	utility_callback(statement);
	next_process_utility(statement, text, context, params, receiver, tag);
}

/* The callback comes before each utility statement. */
void
server_on_utility(void (*callback) (const Node *statement))
{
	utility_callback = callback;
	next_process_utility = ProcessUtility_hook ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = process_utility;
}

/* The table's Slices, by index. The list is not the caller's to free. */
List *
server_slices(const SliceTable *table)
{
	return table->slices;
}

int
server_last_motion_id(const PlannedStmt *statement)
{
	return statement->nMotionNodes;
}

bool
server_has_motions(const PlannedStmt *statement)
{
	return statement->nMotionNodes > 0;
}

/* Adds to server_node_needs() the nodes, and the needs, that only this version has. */
void
server_add_own_needs(Plan *node, NodeNeeds *needs)
{
	switch (nodeTag(node))
	{
		case T_ExternalScan:
			needs->entries = list_make1_int(((Scan *) node)->scanrelid);
			needs->is_external = true;
			break;

		case T_DML:
			needs->entries = list_make1_int(((DML *) node)->scanrelid);
			needs->writes_rows = true;
			break;

		case T_PartitionSelector:
			/* A static selector carries its answer. */
			if (!((PartitionSelector *) node)->staticSelection)
				needs->partition_root = ((PartitionSelector *) node)->relid;
			break;

		case T_Repeat:
		case T_RowTrigger:
			break;

		default:
			return;
	}

	needs->is_known = true;
}

/* The range table entries that every QE opens, besides its targets and marked rows. */
List *
server_opened_entries(const PlannedStmt *statement)
{
	return NIL;
}

/* If it does, each QE shares a resource group's memory among the whole plan. */
bool
server_divides_memory_on_segments(const PlannedStmt *statement)
{
	return statement->total_memory_master != 0;
}

/* Rules are not in the plan's tree, and they are seldom small. */
bool
server_has_partition_rules(const PlannedStmt *statement)
{
	return statement->queryPartsMetadata != NIL;
}

/* Clears the fields that grow with the number of partitions. */
void
server_clear_partition_fields(PlannedStmt *stub)
{
	stub->result_partitions = NULL;
	stub->result_aosegnos = NIL;
	stub->queryPartsMetadata = NIL;
}

/* The part of those fields that a slice needs, given its NodeNeeds. */
List *
server_partition_fields(const PlannedStmt *statement, const List *roots, bool writes_rows)
{
	List	   *rules = NIL;
	ListCell   *cell;

	foreach(cell, statement->queryPartsMetadata)
	{
		PartitionNode *partitions = lfirst(cell);

		if (list_member_oid(roots, partitions->part->parrelid))
			rules = lappend(rules, partitions);
	}

	if (!writes_rows)
		return list_make3(rules, NULL, NIL);
	return list_make3(rules, statement->result_partitions, statement->result_aosegnos);
}

/* Whether it is a scan that can be pointed at another index with the same entry. */
static bool
can_move(const Node *node)
{
	return IsA(node, SeqScan) || IsA(node, IndexScan) || IsA(node, IndexOnlyScan) ||
		IsA(node, BitmapHeapScan) || IsA(node, BitmapIndexScan);
}

/* A scan's Vars need not name it, but an assertion checks that its output does. */
static void
move_scan(Scan *scan, Index range_table_index)
{
	ChangeVarNodes((Node *) scan->plan.targetlist, scan->scanrelid, range_table_index, 0);
	scan->scanrelid = range_table_index;
}

/* Stops the walk once no unused entry is left. */
static bool
move_scans_walker(Node *node, ScanMover *mover)
{
	if (node == NULL)
		return false;

	if (can_move(node))
	{
		Index		index = ((Scan *) node)->scanrelid;

		while (mover->cell != NULL && lfirst(mover->cell) != mover->unused_entry)
		{
			mover->cell = lnext(mover->cell);
			mover->index++;
		}
		if (mover->cell == NULL)
			return true;

		/* The executor knows a scan of its target by the index. */
		if (mover->index < index && !list_member_int(mover->statement->resultRelations, index))
		{
			lfirst(mover->cell) = mover->entries[index];
			move_scan((Scan *) node, mover->index);
		}
	}

	return plan_tree_walker(node, move_scans_walker, mover);
}

/*
 * The range table is a linked list, and each scan walks it to its entry more
 * than once. Behind thousands of unused entries, that is a quarter of a QE's
 * start-up. So scans are pointed at the first unused places, and their entries
 * put there. Each also stays where it was, for whatever else refers to it.
 */
static void
move_scans_forward(PlannedStmt *statement, const RangeTblEntry *unused_entry)
{
	ScanMover	mover = {
		.statement = statement,
		.unused_entry = unused_entry,
		.cell = list_head(statement->rtable),
		.index = 1,
	};
	ListCell   *cell;
	int			index = 0;

	/* Row marks find their scans by the index too. */
	if (list_length(statement->rtable) < LONG_RANGE_TABLE || statement->rowMarks != NIL)
		return;

	mover.entries = palloc((list_length(statement->rtable) + 1) * sizeof(RangeTblEntry *));
	foreach(cell, statement->rtable)
		mover.entries[++index] = lfirst(cell);

	exec_init_plan_tree_base(&mover.base, statement);
	move_scans_walker((Node *) statement->planTree, &mover);
	pfree(mover.entries);
}

/* The last step of filling a stub, on a QE. */
void
server_finish_slice(PlannedStmt *stub, List *partition_fields, const RangeTblEntry *unused_entry)
{
	stub->queryPartsMetadata = linitial(partition_fields);
	stub->result_partitions = lsecond(partition_fields);
	stub->result_aosegnos = lthird(partition_fields);
	move_scans_forward(stub, unused_entry);
}

static void
clear_grouping_locations(List *clauses)
{
	ListCell   *cell;

	foreach(cell, clauses)
	{
		Node	   *clause = lfirst(cell);

		if (clause != NULL && IsA(clause, List))
			clear_grouping_locations((List *) clause);
		else if (clause != NULL && IsA(clause, GroupingClause))
		{
			((GroupingClause *) clause)->location = -1;
			clear_grouping_locations(((GroupingClause *) clause)->groupsets);
		}
	}
}

/* Clears a query's node of what only this version has, and returns false if it is not known. */
bool
server_prepare_for_key(Node *node)
{
	switch (nodeTag(node))
	{
		case T_Query:
			clear_grouping_locations(((Query *) node)->groupClause);
			return true;

		case T_ArrayRef:
		case T_BooleanTest:
		case T_GroupId:
		case T_Grouping:
		case T_GroupingFunc:
		case T_NullTest:
			return true;

		default:
			return false;
	}
}

/* What constant folding sees of a parameter. */
const ParamExternData *
server_fetch_param(ParamListInfo params, int id, ParamExternData *room)
{
	return &params->params[id - 1];
}

/* Whether each change to a catalog that only this version has also invalidates its table. */
bool
server_relcache_covers(int syscache_id)
{
	return false;
}

/* The tables that it is a partition of. Here the root will do, as a change to any rule drops all plans. */
List *
server_partition_ancestors(Oid relation)
{
	Oid			root = rel_partition_get_master(relation);

	return OidIsValid(root) ? list_make1_oid(root) : NIL;
}

/*
 * The relations that ORCA has locked for this node. Here it leaves that to the
 * executor, apart from some indexes in a session that reads them for the first time.
 */
List *
server_planning_locks(Plan *node, const PlannedStmt *statement)
{
	return NIL;
}
