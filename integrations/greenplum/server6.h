/*
 * server6.h
 *		Greenplum 6's forms of the names that the module uses. See server.h.
 */
#include "catalog/pg_inherits_fn.h"

/* The releases that the module's tests have been run on. */
#ifndef TESTED_RELEASES
#define TESTED_RELEASES {"6.24.3", "6.25.3"}
#endif

/* A QE learns which InitPlans' values it was sent by walking the plan. */
#define SERVER_FINDS_INITPLANS_IN_TREE true

#define walk_plan(node, walker, context) plan_tree_walker(node, walker, context)
#define create_context(parent, name) \
	AllocSetContextCreate(parent, name, ALLOCSET_DEFAULT_MINSIZE, ALLOCSET_DEFAULT_INITSIZE, \
						  ALLOCSET_DEFAULT_MAXSIZE)
