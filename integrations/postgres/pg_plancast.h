/*
 * pg_plancast.h
 *		Plan a query in one backend, and run it in others.
 *
 * A plan is good only while the locks taken in planning it are held.  So it
 * is leased, and lasts exactly as long as the transaction that published it.
 */
#ifndef PG_PLANCAST_H
#define PG_PLANCAST_H

#include <plancast.h>

#include "fmgr.h"
#include "nodes/parsenodes.h"
#include "nodes/plannodes.h"
#include "portability/instr_time.h"

/* PostgreSQL 18 has this in place of pg_attribute_noreturn(). */
#ifndef pg_noreturn
#define pg_noreturn pg_attribute_noreturn()
#endif

/*
 * Whether a range table entry's relation must be locked while the plan runs.
 * From PostgreSQL 16 on, a view is a subquery that keeps its OID.
 */
static inline bool
rte_needs_lock(const RangeTblEntry *rte)
{
	return rte->rtekind == RTE_RELATION ||
		(rte->rtekind == RTE_SUBQUERY && OidIsValid(rte->relid));
}

/* session.c: this backend's handles, each made when it is first needed */
extern plancast_reader session_reader(void);
extern plancast_writer session_writer(void);
extern plancast_coordinator session_coordinator(void);
extern plancast_host session_host(const char *address);
extern void session_remember(plancast_key key, plancast_query query);

/* session.c: what all the SQL functions use */
extern plancast_key begin_call(FunctionCallInfo fcinfo);
extern void check_status(plancast_status status);
extern double lap_ms(instr_time *since);

/* entry.c: the published bytes */
typedef struct PlanEntry
{
	const char *build;			/* the server that made the plan */
	const char *database;		/* the cluster and database that it is for */
	const char *transaction;	/* the virtual transaction that holds its locks */
	const char *sql;
	const char *plan;			/* nodeToString() of a PlannedStmt */
} PlanEntry;

extern plancast_bytes entry_pack(const char *sql, const PlannedStmt *stmt);
extern PlanEntry entry_open(plancast_bytes bytes);
extern void entry_check_publisher(const PlanEntry *entry);

#endif							/* PG_PLANCAST_H */
