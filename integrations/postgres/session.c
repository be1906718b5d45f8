/*
 * session.c
 *		A backend's plancast handles, and their end with its transactions.
 *
 * An error can jump out between any two plancast calls.  Rather than track
 * what each function had made by then, an abort releases every handle, and
 * the next call attaches again.
 *
 * The handles keep descriptors open.  fd.c would otherwise fill the process's
 * limit with its own files, so it is told of them before they are opened.
 */
#include "postgres.h"

#include "access/xact.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "pg_plancast.h"

PG_MODULE_MAGIC;

/* An abort does not wait longer than this for a writer that is stopped. */
#define CANCEL_TIMEOUT_MS 100

/*
 * The most descriptors that each handle keeps; see ../c/README.md.  A store's are
 * mostly the doorbells of other backends, which it has rung.
 */
#define STORE_FDS 34
#define READER_FDS 2
#define WRITER_FDS 1
#define COORDINATOR_FDS 3
#define HOST_FDS 1

/* A plan that the current transaction has published. */
typedef struct Publication
{
	plancast_key key;
	plancast_query query;		/* 0 unless it went through a writer service */
	struct Publication *next;
} Publication;

static char *store_name;

static struct
{
	char	   *store_name;
	plancast_store store;
	plancast_reader reader;
	plancast_writer writer;
	plancast_coordinator coordinator;
	List	   *addresses;		/* of its hosts, in TopMemoryContext */
	int			reserved_fds;
	Publication *publications;	/* in TopTransactionContext */
}			session;

void		_PG_init(void);

static void
release_fds(int count)
{
	for (int i = 0; i < count; i++)
		ReleaseExternalFD();
	session.reserved_fds -= count;
}

static void
release_session(void)
{
	plancast_release_all();
	release_fds(session.reserved_fds);

	list_free_deep(session.addresses);
	if (session.store_name)
		pfree(session.store_name);
	memset(&session, 0, sizeof(session));
}

static void
release_at_exit(int code pg_attribute_unused(), Datum arg pg_attribute_unused())
{
	release_session();
}

/*
 * It is too late to raise an error here.  Statuses can be ignored, since a
 * lease also ends when its writer or query is released.
 */
static void
end_transaction(XactEvent event, void *arg pg_attribute_unused())
{
	if (event == XACT_EVENT_ABORT || event == XACT_EVENT_PARALLEL_ABORT)
	{
		const char *reason = "the publishing transaction was aborted";

		for (const Publication *p = session.publications; p; p = p->next)
		{
			if (p->query)
				plancast_coordinator_cancel(session.coordinator, p->key, reason);
			else
				plancast_writer_cancel(session.writer, p->key, reason, CANCEL_TIMEOUT_MS);
		}
		release_session();
	}
	else if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_PREPARE)
	{
		for (const Publication *p = session.publications; p; p = p->next)
		{
			bool		done;

			/* The release alone would cancel the backends that still run it. */
			if (p->query)
				plancast_query_wait(p->query, 0, &done);
			else
				plancast_writer_end_lease(session.writer, p->key);
			plancast_release(p->query);
		}
		session.publications = NULL;
	}
}

void
_PG_init(void)
{
	DefineCustomStringVariable("plancast.store",
							   "The plancast store to use: a name, or a path if it has a slash.",
							   NULL, &store_name, "postgres", PGC_SUSET, 0, NULL, NULL, NULL);
	MarkGUCPrefixReserved("plancast");
	RegisterXactCallback(end_transaction, NULL);
}

/* Refuses other users, even after a GRANT, and returns the call's key. */
plancast_key
begin_call(FunctionCallInfo fcinfo)
{
	static bool exit_registered;
	int64		session_id = PG_GETARG_INT64(0);
	int64		query_id = PG_GETARG_INT64(1);

	if (!superuser())
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("must be superuser to use plancast")));
	if (session_id < 0 || query_id < 0)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("session and query must not be negative")));

	if (session.store_name && strcmp(session.store_name, store_name) != 0)
	{
		if (session.publications)
			ereport(ERROR,
					(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
					 errmsg("plancast.store cannot change after a transaction has published")));
		release_session();
	}

	/* Not in _PG_init: a backend forgets the exit callbacks of the postmaster. */
	if (!exit_registered)
		on_proc_exit(release_at_exit, 0);
	exit_registered = true;

	return (plancast_key) {.session = session_id, .query = query_id};
}

/* Has fd.c leave room for this many more, until the session is released. */
static void
reserve_fds(int count)
{
	for (int i = 0; i < count; i++)
	{
		if (!AcquireExternalFD())
		{
			release_fds(i);
			ereport(ERROR,
					(errcode(ERRCODE_INSUFFICIENT_RESOURCES),
					 errmsg("too few file descriptors are left for plancast"),
					 errhint("Raise the server's max_files_per_process and \"ulimit -n\" limits.")));
		}
		session.reserved_fds++;
	}
}

/*
 * Takes the status of opening a handle for which descriptors were reserved.
 * A subtransaction may catch the error, and they must not pile up then.
 */
static void
check_opened(plancast_status status, int reserved)
{
	if (status != PLANCAST_OK)
		release_fds(reserved);
	check_status(status);
}

static plancast_store
session_store(void)
{
	plancast_store_options options = {.struct_size = sizeof(options),
									  .flags = PLANCAST_STORE_CREATE};

	if (!session.store)
	{
		reserve_fds(STORE_FDS);
		check_opened(plancast_store_open(store_name, &options, &session.store), STORE_FDS);
	}
	if (!session.store_name)
		session.store_name = MemoryContextStrdup(TopMemoryContext, store_name);
	return session.store;
}

plancast_reader
session_reader(void)
{
	if (!session.reader)
	{
		plancast_store store = session_store();

		reserve_fds(READER_FDS);
		check_opened(plancast_reader_open(store, PLANCAST_ANONYMOUS, &session.reader), READER_FDS);
	}
	return session.reader;
}

plancast_writer
session_writer(void)
{
	if (!session.writer)
	{
		plancast_store store = session_store();

		reserve_fds(WRITER_FDS);
		check_opened(plancast_writer_open(store, &session.writer), WRITER_FDS);
	}
	return session.writer;
}

plancast_coordinator
session_coordinator(void)
{
	plancast_coordinator_options options = {.struct_size = sizeof(options),
											.flags = PLANCAST_COORDINATOR_THREADLESS};

	if (!session.coordinator)
	{
		reserve_fds(COORDINATOR_FDS);
		check_opened(plancast_coordinator_open(&options, &session.coordinator), COORDINATOR_FDS);
	}
	return session.coordinator;
}

static bool
is_known_address(const char *address)
{
	ListCell   *cell;

	foreach(cell, session.addresses)
	{
		if (strcmp(lfirst(cell), address) == 0)
			return true;
	}
	return false;
}

/* The coordinator keeps one connection to each address, whatever is released. */
plancast_host
session_host(const char *address)
{
	plancast_coordinator coordinator = session_coordinator();
	plancast_host host;

	if (!is_known_address(address))
	{
		MemoryContext caller;

		reserve_fds(HOST_FDS);
		caller = MemoryContextSwitchTo(TopMemoryContext);
		session.addresses = lappend(session.addresses, pstrdup(address));
		MemoryContextSwitchTo(caller);
	}

	check_status(plancast_coordinator_host(coordinator, address, &host));
	return host;
}

/* Has the plan under this key end with the current transaction. */
void
session_remember(plancast_key key, plancast_query query)
{
	Publication *publication = MemoryContextAlloc(TopTransactionContext, sizeof(Publication));

	*publication = (Publication) {key, query, session.publications};
	session.publications = publication;
}

static int
sqlstate_of(plancast_status status)
{
	switch (status)
	{
		case PLANCAST_CANCELLED:
			return ERRCODE_QUERY_CANCELED;
		case PLANCAST_ALREADY_EXISTS:
			return ERRCODE_DUPLICATE_OBJECT;
		case PLANCAST_FULL:
			return ERRCODE_INSUFFICIENT_RESOURCES;
		case PLANCAST_TOO_LARGE:
			return ERRCODE_PROGRAM_LIMIT_EXCEEDED;
		case PLANCAST_INVALID_INPUT:
			return ERRCODE_INVALID_PARAMETER_VALUE;
		case PLANCAST_UNREACHABLE:
			return ERRCODE_CONNECTION_FAILURE;
		default:
			return ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
	}
}

/* Raises the error of a plancast call, if it has one. */
void
check_status(plancast_status status)
{
	if (status != PLANCAST_OK)
	{
		const char *message = plancast_message();

		ereport(ERROR,
				(errcode(sqlstate_of(status)),
				 errmsg("plancast: %s", pg_any_to_server(message, strlen(message), PG_UTF8))));
	}
}

/* Returns the time since *since, and sets that to now. */
double
lap_ms(instr_time *since)
{
	instr_time	start = *since;

	INSTR_TIME_SET_CURRENT(*since);
	return INSTR_TIME_GET_MILLISEC(*since) - INSTR_TIME_GET_MILLISEC(start);
}
