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
#include "nodes/plannodes.h"
#include "portability/instr_time.h"

/* session.c: this backend's handles, each made when it is first needed */
extern plancast_reader session_reader(void);
extern plancast_writer session_writer(void);
extern plancast_coordinator session_coordinator(void);
extern void session_remember(plancast_key key, plancast_query query);

/* session.c: what all the SQL functions use */
extern plancast_key begin_call(FunctionCallInfo fcinfo);
extern void check_status(plancast_status status);
extern double lap_ms(instr_time *since);

/* parcel.c: the published bytes */
typedef struct Parcel
{
	const char *build;			/* the server that made the plan */
	const char *database;		/* the cluster and database that it is for */
	const char *transaction;	/* the virtual transaction that holds its locks */
	const char *sql;
	const char *plan;			/* nodeToString() of a PlannedStmt */
} Parcel;

extern plancast_bytes parcel_pack(const char *sql, const PlannedStmt *stmt);
extern Parcel parcel_open(plancast_bytes bytes);
extern void parcel_check_publisher(const Parcel *parcel);

#endif							/* PG_PLANCAST_H */
