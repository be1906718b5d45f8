/*
 * server7.c
 *		What is particular to Greenplum 7. server6.c has each function's comment.
 */
#include "server.h"

#include <dlfcn.h>

#include "catalog/partition.h"
#include "parser/parsetree.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

static ProcessUtility_hook_type next_process_utility;
static void (*utility_callback) (const Node *statement);

void
server_request_lock(void)
{
	RequestNamedLWLockTranche("gp_plancast", 1);
}

LWLock *
server_assign_lock(void)
{
	return &GetNamedLWLockTranche("gp_plancast")->lock;
}

void
server_set_worker_main(BackgroundWorker *worker, void (*main) (Datum), const char *name)
{
	Dl_info		library;

	/* Under another file name, loading "gp_plancast" would bring in a second copy that is not set up. */
	if (dladdr(main, &library) == 0)
		elog(FATAL, "gp_plancast could not find its own library");
	strlcpy(worker->bgw_library_name, last_dir_separator(library.dli_fname) + 1, BGW_MAXLEN);
	strlcpy(worker->bgw_function_name, name, BGW_MAXLEN);
}

static void
process_utility(PlannedStmt *statement, const char *text, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *receiver, char *tag)
{
	utility_callback(statement->utilityStmt);
	next_process_utility(statement, text, context, params, environment, receiver, tag);
}

void
server_on_utility(void (*callback) (const Node *statement))
{
	utility_callback = callback;
	next_process_utility = ProcessUtility_hook ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = process_utility;
}

List *
server_slices(const SliceTable *table)
{
	List	   *slices = NIL;

	for (int i = 0; i < table->numSlices; i++)
		slices = lappend(slices, &table->slices[i]);
	return slices;
}

/* A Motion's id is the index of the slice that sends. */
int
server_last_motion_id(const PlannedStmt *statement)
{
	return Max(statement->numSlices - 1, 0);
}

bool
server_has_motions(const PlannedStmt *statement)
{
	for (int i = 0; i < statement->numSlices; i++)
	{
		if (statement->slices[i].parentIndex >= 0)
			return true;
	}
	return false;
}

/* Pruning opens each partitioned table by its own entry. */
static List *
add_pruned_parents(List *entries, const PartitionPruneInfo *pruning)
{
	ListCell   *hierarchy;
	ListCell   *parent;

	if (pruning == NULL)
		return entries;

	foreach(hierarchy, pruning->prune_infos)
	{
		foreach(parent, (List *) lfirst(hierarchy))
			entries = lappend_int(entries, ((PartitionedRelPruneInfo *) lfirst(parent))->rtindex);
	}
	return entries;
}

static const PartitionPruneInfo *
pruning_of(Plan *node)
{
	switch (nodeTag(node))
	{
		case T_Append:
			return ((Append *) node)->part_prune_info;
		case T_MergeAppend:
			return ((MergeAppend *) node)->part_prune_info;
		case T_PartitionSelector:
			return ((PartitionSelector *) node)->part_prune_info;
		case T_DynamicSeqScan:
			return ((DynamicSeqScan *) node)->part_prune_info;
		case T_DynamicIndexScan:
			return ((DynamicIndexScan *) node)->part_prune_info;
		case T_DynamicIndexOnlyScan:
			return ((DynamicIndexOnlyScan *) node)->part_prune_info;
		case T_DynamicBitmapHeapScan:
			return ((DynamicBitmapHeapScan *) node)->part_prune_info;
		default:
			return NULL;
	}
}

/* Here an external table has a ForeignScan, and so is not known. */
void
server_add_own_needs(Plan *node, NodeNeeds *needs)
{
	switch (nodeTag(node))
	{
		case T_DynamicIndexOnlyScan:
		case T_SampleScan:
		case T_TableFuncScan:
			needs->entries = list_make1_int(((Scan *) node)->scanrelid);
			needs->is_known = true;
			break;

		case T_ModifyTable:
			needs->entries = list_make2_int(((ModifyTable *) node)->nominalRelation,
											((ModifyTable *) node)->exclRelRTI);
			break;

		case T_ProjectSet:
		case T_TupleSplit:
			needs->is_known = true;
			break;

		default:
			break;
	}

	needs->entries = add_pruned_parents(needs->entries, pruning_of(node));
}

List *
server_opened_entries(const PlannedStmt *statement)
{
	return statement->rootResultRelations;
}

bool
server_divides_memory_on_segments(const PlannedStmt *statement)
{
	return false;
}

/* Each segment has the partitions in its own catalog, so a statement has no fields for them. */
bool
server_has_partition_rules(const PlannedStmt *statement)
{
	return false;
}

void
server_clear_partition_fields(PlannedStmt *stub)
{
}

List *
server_partition_fields(const PlannedStmt *statement, const List *roots, bool writes_rows)
{
	return NIL;
}

/* The executor makes an array of the range table, so no scan needs moving. */
void
server_finish_slice(PlannedStmt *stub, List *partition_fields, const RangeTblEntry *unused_entry)
{
}

static void
clear_grouping_locations(List *sets)
{
	ListCell   *cell;

	foreach(cell, sets)
	{
		GroupingSet *set = lfirst(cell);

		set->location = -1;
		if (set->kind != GROUPING_SET_SIMPLE)
			clear_grouping_locations(set->content);
	}
}

bool
server_prepare_for_key(Node *node)
{
	switch (nodeTag(node))
	{
		case T_Query:
			clear_grouping_locations(((Query *) node)->groupingSets);
			((Query *) node)->stmt_location = -1;
			((Query *) node)->stmt_len = 0;
			return !((Query *) node)->hasRowSecurity;

		case T_BooleanTest:
			((BooleanTest *) node)->location = -1;
			return true;

		case T_NullTest:
			((NullTest *) node)->location = -1;
			return true;

		case T_GroupingFunc:
			((GroupingFunc *) node)->location = -1;
			return true;

		case T_GroupId:
			((GroupId *) node)->location = -1;
			return true;

		case T_SubscriptingRef:
			return true;

		default:
			return false;
	}
}

const ParamExternData *
server_fetch_param(ParamListInfo params, int id, ParamExternData *room)
{
	return params->paramFetch ? params->paramFetch(params, id, true, room) : &params->params[id - 1];
}

/* No plan reads a sequence's options. */
bool
server_relcache_covers(int syscache_id)
{
	return syscache_id == APPENDONLYOID || syscache_id == SEQRELID;
}

List *
server_partition_ancestors(Oid relation)
{
	return get_rel_relispartition(relation) ? get_partition_ancestors(relation) : NIL;
}

/* These are the calls of GPDBLockRelationOid() in CTranslatorDXLToPlStmt.cpp. */
List *
server_planning_locks(Plan *node, const PlannedStmt *statement)
{
	switch (nodeTag(node))
	{
		case T_SeqScan:
		case T_BitmapHeapScan:
		case T_DynamicBitmapHeapScan:
			return list_make1_oid(rt_fetch(((Scan *) node)->scanrelid, statement->rtable)->relid);
		case T_IndexScan:
			return list_make2_oid(rt_fetch(((Scan *) node)->scanrelid, statement->rtable)->relid,
								  ((IndexScan *) node)->indexid);
		case T_BitmapIndexScan:
		case T_DynamicBitmapIndexScan:
			return list_make1_oid(((BitmapIndexScan *) node)->indexid);
		case T_DynamicSeqScan:
			return list_copy(((DynamicSeqScan *) node)->partOids);
		case T_DynamicIndexScan:
			return list_copy(((DynamicIndexScan *) node)->partOids);
		case T_DynamicIndexOnlyScan:
			return list_copy(((DynamicIndexOnlyScan *) node)->partOids);
		default:
			return NIL;
	}
}

/* A filter's array costs nothing to start here, and pruning counts an Append's members. */
void
idle_install(void)
{
}

void
idle_begin(QueryDesc *query, bool is_wanted)
{
}

void
idle_check_plan_is_whole(void)
{
}

void
idle_end(const QueryDesc *query)
{
}
