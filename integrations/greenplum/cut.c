/*
 * cut.c
 *		Cutting a statement into slices, on the coordinator.
 *
 * A QE starts only the nodes from its sending Motion down to the Motions that
 * it receives from, and the SubPlans that those call. Its slice is just these,
 * with the range table entries that they use. Nothing is renumbered: a slice
 * says where in the statement's lists its entries and subplans belong.
 */
#include "gp_plancast.h"

#include "utils/datum.h"

/* Roughly what these take when serialized. */
#define PLAN_NODE_BYTES 100
#define EXPRESSION_NODE_BYTES 30
#define RANGE_TABLE_ENTRY_BYTES 150

typedef struct SizeEstimate
{
	plan_tree_base_prefix base;
	int64		remaining;
} SizeEstimate;

/* What is learned once for all slices. */
struct PlanSurvey
{
	plan_tree_base_prefix base;
	PlannedStmt *statement;
	Motion	  **senders;		/* by slice index */
	List	   *initplan_params;
	Bitmapset  *shared_entries; /* the range table entries that every QE needs */
};

/* What one slice uses. */
typedef struct SliceContents
{
	plan_tree_base_prefix base;
	Motion	   *sender;			/* NULL in the root slice */
	Bitmapset  *entries;
	Bitmapset  *subplans;
	List	   *partition_roots;
	bool		writes_rows;

	/* The Motions that it receives from, last first, and their detached inputs. */
	List	   *receivers;
	List	   *inputs;
} SliceContents;

/* Stops the walk once the estimate has used up what remains. */
static bool
estimate_walker(Node *node, SizeEstimate *estimate)
{
	if (node == NULL)
		return false;

	estimate->remaining -= is_plan_node(node) ? PLAN_NODE_BYTES : EXPRESSION_NODE_BYTES;
	if (IsA(node, Const))
	{
		const Const *constant = (Const *) node;

		if (!constant->constisnull)
			estimate->remaining -= datumGetSize(constant->constvalue, constant->constbyval,
												constant->constlen);
	}

	return estimate->remaining <= 0 || walk_plan(node, estimate_walker, estimate);
}

/* It is an estimate, because serializing a small plan twice would show. */
bool
plan_is_smaller_than(PlannedStmt *statement, int64 size)
{
	SizeEstimate estimate;

	if (server_has_partition_rules(statement))
		return false;

	exec_init_plan_tree_base(&estimate.base, statement);
	estimate.remaining = size - (int64) list_length(statement->rtable) * RANGE_TABLE_ENTRY_BYTES;
	return !estimate_walker((Node *) statement->planTree, &estimate);
}

/* Stops the walk at a node that is not understood. */
static bool
survey_walker(Node *node, PlanSurvey *survey)
{
	if (node == NULL)
		return false;

	if (is_plan_node(node) && !server_node_needs((Plan *) node).is_known)
		return true;

	if (IsA(node, Motion))
	{
		Motion	   *motion = (Motion *) node;

		if (motion->motionID < 1 || motion->motionID > server_last_motion_id(survey->statement))
			return true;

		/* A QE would take the first that it met, in this same order. */
		if (survey->senders[motion->motionID] == NULL)
			survey->senders[motion->motionID] = motion;
	}
	else if (SERVER_FINDS_INITPLANS_IN_TREE && IsA(node, SubPlan) && ((SubPlan *) node)->is_initplan)
		survey->initplan_params = list_concat(survey->initplan_params,
											  list_copy(((SubPlan *) node)->setParam));

	return walk_plan(node, survey_walker, survey);
}

/* The entries that a QE locks or checks, whichever slice it runs. */
static Bitmapset *
find_shared_entries(const PlannedStmt *statement)
{
	Bitmapset  *entries = NULL;
	ListCell   *cell;
	int			index = 0;

	foreach(cell, statement->resultRelations)
		entries = bms_add_member(entries, lfirst_int(cell));
	foreach(cell, server_opened_entries(statement))
		entries = bms_add_member(entries, lfirst_int(cell));
	foreach(cell, statement->rowMarks)
		entries = bms_add_member(entries, ((PlanRowMark *) lfirst(cell))->rti);

	/* An insert into a partition takes the first entry for the table that was named. */
	if (statement->resultRelations != NIL)
		entries = bms_add_member(entries, 1);

	/* In a SELECT, only the coordinator checks the right to read. */
	foreach(cell, statement->rtable)
	{
		AclMode		checked = ((RangeTblEntry *) lfirst(cell))->requiredPerms;

		index++;
		if (statement->commandType == CMD_SELECT)
			checked &= ~ACL_SELECT;
		if (checked != 0)
			entries = bms_add_member(entries, index);
	}

	return entries;
}

/* Returns NULL unless all these Slices can be cut out of the statement. */
PlanSurvey *
survey_plan(PlannedStmt *statement, const List *slices)
{
	PlanSurvey *survey = palloc0(sizeof(PlanSurvey));
	ListCell   *cell;

	exec_init_plan_tree_base(&survey->base, statement);
	survey->statement = statement;
	survey->senders = palloc0((server_last_motion_id(statement) + 1) * sizeof(Motion *));
	if (survey_walker((Node *) statement->planTree, survey))
		return NULL;

	foreach(cell, slices)
	{
		int			index = ((Slice *) lfirst(cell))->sliceIndex;

		if (index > server_last_motion_id(statement) ||
			(index != 0 && survey->senders[index] == NULL))
			return NULL;
	}

	survey->shared_entries = find_shared_entries(statement);
	return survey;
}

/* Notes what the slice uses, and detaches the other slices below it. */
static bool
slice_walker(Node *node, SliceContents *contents)
{
	if (node == NULL)
		return false;

	if (is_plan_node(node))
	{
		NodeNeeds	needs = server_node_needs((Plan *) node);
		ListCell   *cell;

		foreach(cell, needs.entries)
			contents->entries = bms_add_member(contents->entries, lfirst_int(cell));
		if (OidIsValid(needs.partition_root))
			contents->partition_roots = lappend_oid(contents->partition_roots, needs.partition_root);
		if (needs.writes_rows)
			contents->writes_rows = true;
	}

	if (IsA(node, Motion) && (Motion *) node != contents->sender)
	{
		contents->inputs = lcons(outerPlan(node), contents->inputs);
		contents->receivers = lcons(node, contents->receivers);
		outerPlan(node) = NULL;
	}
	else if (IsA(node, SubPlan))
		contents->subplans = bms_add_member(contents->subplans, ((SubPlan *) node)->plan_id);
	else if (IsA(node, Var))
	{
		const Var  *var = (Var *) node;

		/* A whole row takes its column names from the range table. */
		if (var->varattno == InvalidAttrNumber && !IS_SPECIAL_VARNO(var->varno))
			contents->entries = bms_add_member(contents->entries, var->varno);
	}

	return walk_plan(node, slice_walker, contents);
}

static void
reattach_inputs(const SliceContents *contents)
{
	ListCell   *receiver;
	ListCell   *input = list_head(contents->inputs);

	/* If memory ran out between the two lists, the first input has no receiver. */
	if (list_length(contents->inputs) > list_length(contents->receivers))
		input = lnext(input);

	foreach(receiver, contents->receivers)
	{
		outerPlan(lfirst(receiver)) = lfirst(input);
		input = lnext(input);
	}
}

/*
 * A QE of Greenplum 6 learns which parameters the coordinator has computed by
 * walking the tree for InitPlans, which may hang in any slice. So this node
 * names them all. It goes where that walk passes and no node is started: above
 * the sending Motion, or below a receiving one.
 */
static Plan *
make_initplan_carrier(const PlanSurvey *survey, Plan *child)
{
	Result	   *carrier = makeNode(Result);
	SubPlan    *initplan = makeNode(SubPlan);

	initplan->is_initplan = true;
	initplan->setParam = survey->initplan_params;
	/* fill_stub() pads the subplans with one more than the statement has. */
	initplan->plan_id = list_length(survey->statement->subplans) + 1;

	carrier->plan.initPlan = list_make1(initplan);
	carrier->plan.lefttree = child;
	return &carrier->plan;
}

/* The chosen members of a list, counting from 1: their positions, then themselves. */
static List *
make_sparse_list(const List *list, const Bitmapset *chosen)
{
	List	   *positions = NIL;
	List	   *members = NIL;
	ListCell   *cell;
	int			position = 0;

	foreach(cell, list)
	{
		if (!bms_is_member(++position, chosen))
			continue;
		positions = lappend_int(positions, position);
		members = lappend(members, lfirst(cell));
	}

	return list_make2(positions, members);
}

/* Returns the slice's parts. It leaves the other slices detached. */
static List *
gather_parts(const PlanSurvey *survey, SliceContents *contents)
{
	const PlannedStmt *statement = survey->statement;
	Plan	   *tree = contents->sender ? &contents->sender->plan : statement->planTree;
	Plan	   *first_receiver;
	List	   *parts;

	slice_walker((Node *) tree, contents);
	first_receiver = contents->receivers ? llast(contents->receivers) : NULL;

	/* A plan without Motions starts every subplan, and so does the recheck of a changed row. */
	if (!server_has_motions(statement) || contents->writes_rows)
	{
		ListCell   *cell;
		int			plan_id = 0;

		foreach(cell, statement->subplans)
		{
			contents->subplans = bms_add_member(contents->subplans, ++plan_id);
			slice_walker(lfirst(cell), contents);
		}
	}

	/* A root slice that receives nothing has all the InitPlans in it already. */
	if (survey->initplan_params != NIL && contents->sender != NULL)
		tree = make_initplan_carrier(survey, tree);
	else if (survey->initplan_params != NIL && first_receiver != NULL)
		outerPlan(first_receiver) = make_initplan_carrier(survey, NULL);

	parts = list_make1(tree);
	parts = lappend(parts, make_sparse_list(statement->rtable, contents->entries));
	parts = lappend(parts, make_sparse_list(statement->subplans, contents->subplans));
	parts = lappend(parts, statement->resultRelations);
	parts = lappend(parts, statement->rowMarks);
	return lappend(parts, server_partition_fields(statement, contents->partition_roots,
												  contents->writes_rows));
}

/* Serializes one slice. The statement is cut in place, which saves a copy, and mended. */
char *
cut_slice(const PlanSurvey *survey, int slice_index, int *size)
{
	SliceContents *contents = palloc0(sizeof(SliceContents));
	char	   *bytes;

	contents->base = survey->base;
	contents->sender = survey->senders[slice_index];
	contents->entries = bms_copy(survey->shared_entries);

	PG_TRY();
	{
		bytes = nodeToBinaryStringFast(gather_parts(survey, contents), size);
	}
	PG_CATCH();
	{
		reattach_inputs(contents);
		PG_RE_THROW();
	}
	PG_END_TRY();

	reattach_inputs(contents);
	return bytes;
}
