/*
 * entry.c
 *		The bytes that are published: a PlanEntry's strings, each with its NUL.
 *
 * A plan is full of OIDs, and the format of nodes belongs to one build.  Read
 * anywhere else it could crash the backend, so both are checked first.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "catalog/catversion.h"
#include "catalog/pg_type.h"
#include "lib/stringinfo.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "storage/proc.h"
#include "utils/builtins.h"
#include "utils/fmgrprotos.h"
#include "utils/timestamp.h"

#include "pg_plancast.h"

#define ENTRY_MAGIC "pg_plancast 1"

/* The field of a VirtualTransactionId that names its backend. */
#if PG_VERSION_NUM >= 170000
#define VXID_BACKEND procNumber
#else
#define VXID_BACKEND backendId
#endif

/* version() is the running server's, whatever this module was compiled with. */
static char *
this_build(void)
{
	return psprintf("%s, catalog %d",
					TextDatumGetCString(DirectFunctionCall1(pgsql_version, 0)),
					CATALOG_VERSION_NO);
}

/* A standby or a clone has the same identifier, but its own start time. */
static char *
this_database(void)
{
	return psprintf("database %u of cluster " UINT64_FORMAT ", started at " UINT64_FORMAT,
					MyDatabaseId, GetSystemIdentifier(), (uint64) PgStartTime);
}

static char *
this_transaction(void)
{
	VirtualTransactionId vxid;

	GET_VXID_FROM_PGPROC(vxid, *MyProc);
	return psprintf("%d/%u", vxid.VXID_BACKEND, vxid.localTransactionId);
}

static void
append_field(StringInfo out, const char *field)
{
	appendBinaryStringInfo(out, field, strlen(field) + 1);
}

/*
 * A constant of an anonymous row type refers to a descriptor by a number that
 * only this backend knows.  nodeToString escapes braces and spaces in names
 * and writes datums as numbers, so these patterns match nothing else.
 */
static bool
has_record_constant(const char *plan)
{
	return strstr(plan, "{CONST :consttype " CppAsString2(RECORDOID) " ") ||
		strstr(plan, "{CONST :consttype " CppAsString2(RECORDARRAYOID) " ");
}

plancast_bytes
entry_pack(const char *sql, const PlannedStmt *stmt)
{
	const char *plan = nodeToString(stmt);
	StringInfoData out;

	if (has_record_constant(plan))
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot publish a plan with a constant of type record"),
				 errhint("Cast the row to a named composite type.")));

	initStringInfo(&out);
	append_field(&out, ENTRY_MAGIC);
	append_field(&out, this_build());
	append_field(&out, this_database());
	append_field(&out, this_transaction());
	append_field(&out, sql);
	append_field(&out, plan);
	return (plancast_bytes) {out.data, out.len};
}

pg_noreturn static void
reject_entry(void)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("the entry was not published by this version of pg_plancast")));
}

static const char *
take_field(plancast_bytes *rest)
{
	const char *field = rest->data;
	size_t		length = strnlen(field, rest->size);

	if (length == rest->size)
		reject_entry();
	*rest = (plancast_bytes) {field + length + 1, rest->size - length - 1};
	return field;
}

static void
require_same(const char *what, const char *theirs, const char *ours)
{
	if (strcmp(theirs, ours) != 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the plan was made for another %s", what),
				 errdetail("It is for %s, and this is %s.", theirs, ours)));
}

/* The strings point into the store, and last as long as the view does. */
PlanEntry
entry_open(plancast_bytes bytes)
{
	PlanEntry	entry;

	if (strcmp(take_field(&bytes), ENTRY_MAGIC) != 0)
		reject_entry();

	entry.build = take_field(&bytes);
	entry.database = take_field(&bytes);
	entry.transaction = take_field(&bytes);
	entry.sql = take_field(&bytes);
	entry.plan = take_field(&bytes);

	require_same("server build", entry.build, this_build());
	require_same("database", entry.database, this_database());
	return entry;
}

/*
 * Call this with the plan's relations locked.  If the publisher still has its
 * own locks now, no DDL can have come in between.
 */
void
entry_check_publisher(const PlanEntry *entry)
{
	VirtualTransactionId vxid;

	if (sscanf(entry->transaction, "%d/%u", &vxid.VXID_BACKEND, &vxid.localTransactionId) != 2)
		reject_entry();

	if (VirtualXactLock(vxid, false))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the transaction that published the plan has ended"),
				 errhint("Keep it open until every backend has started to run the plan.")));
}
