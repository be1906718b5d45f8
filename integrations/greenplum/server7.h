/*
 * server7.h
 *		Greenplum 7's forms of the names that the module uses. See server.h.
 */
#include "catalog/pg_inherits.h"

/* The releases that the module's tests have been run on. */
#ifndef TESTED_RELEASES
#define TESTED_RELEASES {"7.0.0"}
#endif

/* InitPlans' values come in the dispatch's descriptor, with their numbers. */
#define SERVER_FINDS_INITPLANS_IN_TREE false

#define walk_plan(node, walker, context) plan_tree_walker(node, walker, context, true)
#define create_context(parent, name) AllocSetContextCreate(parent, name, ALLOCSET_DEFAULT_SIZES)

typedef ExecSlice Slice;
