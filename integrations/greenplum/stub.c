/*
 * stub.c
 *		The statement that the server dispatches, and how a QE fills it.
 *
 * The stub has the statement's small fields, and is the same for every QE. Each
 * fills in its own slice, and pads the lists so that the plan's indexes hold.
 */
#include "gp_plancast.h"

#include "nodes/makefuncs.h"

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
	server_clear_partition_fields(stub);

	/* Only the coordinator's plan cache reads this one. */
	stub->relationOids = NIL;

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
										 list_length(stub->subplans) + SERVER_FINDS_INITPLANS_IN_TREE);
	stub->resultRelations = list_nth(parts, PART_RESULT_RELATIONS);
	stub->rowMarks = list_nth(parts, PART_ROW_MARKS);
	server_finish_slice(stub, list_nth(parts, PART_PARTITIONS), unused_entry);
}
