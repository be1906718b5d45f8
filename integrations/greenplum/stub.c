/*
 * stub.c
 *		The statement that the server dispatches, and how a QE fills it.
 *
 * The stub has the statement's small fields, and is the same for every QE. Each
 * fills in its own slice, and pads the lists so that the plan's indexes hold.
 */
#include "gp_plancast.h"

#include "nodes/makefuncs.h"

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

/*
 * The stub's tree is a bare Plan, which no planner makes and the executor
 * refuses to start. So it is known for what it is, and can never run.
 */
PlannedStmt *
make_stub(const PlannedStmt *statement)
{
	PlannedStmt *stub = palloc(sizeof(PlannedStmt));
	ListCell   *cell;

	*stub = *statement;
	stub->planTree = makeNode(Plan);
	stub->rtable = NIL;
	stub->resultRelations = NIL;
	stub->rowMarks = NIL;
	server_clear_bulky_fields(stub);

	/* Only the number of subplans is kept. */
	stub->subplans = NIL;
	foreach(cell, statement->subplans)
		stub->subplans = lappend(stub->subplans, NULL);

	/* The portal of a writing WITH describes its rows before the executor starts. */
	if (statement->hasModifyingCTE)
		stub->planTree->targetlist = statement->planTree->targetlist;

	return stub;
}

bool
is_stub(const PlannedStmt *statement)
{
	return IsA(statement->planTree, Plan);
}

/* Gives each member its position again, in a list of at least `length`. */
static List *
pad_sparse_list(const List *sparse, void *padding, int length)
{
	List	   *list = NIL;
	ListCell   *position;
	ListCell   *member;

	forboth(position, (List *) linitial(sparse), member, (List *) lsecond(sparse))
	{
		while (list_length(list) < lfirst_int(position) - 1)
			list = lappend(list, padding);
		list = lappend(list, lfirst(member));
	}

	while (list_length(list) < length)
		list = lappend(list, padding);
	return list;
}

/* Stops the walk once no unused entry is left. */
static bool
move_scans_walker(Node *node, ScanMover *mover)
{
	if (node == NULL)
		return false;

	if (is_plan_node(node) && server_node_needs((Plan *) node).can_move)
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
			server_move_scan((Scan *) node, mover->index);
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

/* Makes the stub into a statement that runs one slice. The bytes are not kept. */
void
fill_stub(PlannedStmt *stub, const char *bytes, int size)
{
	List	   *parts = (List *) readNodeFromBinaryString(bytes, size);
	RangeTblEntry *unused_entry = makeNode(RangeTblEntry);

	unused_entry->rtekind = RTE_VOID;
	unused_entry->eref = makeAlias("unused", NIL);

	stub->planTree = list_nth(parts, PART_TREE);
	stub->rtable = pad_sparse_list(list_nth(parts, PART_RANGE_TABLE), unused_entry, 0);
	if (stub->subplans != NIL)
		stub->subplans = pad_sparse_list(list_nth(parts, PART_SUBPLANS), makeNode(Result),
										 list_length(stub->subplans) + 1);
	stub->resultRelations = list_nth(parts, PART_RESULT_RELATIONS);
	stub->rowMarks = list_nth(parts, PART_ROW_MARKS);
	server_restore_partition_fields(stub, list_nth(parts, PART_PARTITIONS));

	move_scans_forward(stub, unused_entry);
}
