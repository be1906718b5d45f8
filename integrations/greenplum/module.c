/*
 * module.c
 *		Loading the module: its settings and its hooks.
 */
#include "gp_plancast.h"

#include <limits.h>

#include "access/xact.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/memutils.h"

PG_MODULE_MAGIC;

void		_PG_init(void);

int			route_setting;
int			min_plan_size_kb;
int			min_store_size_kb;
int			cache_size_kb;
int			store_timeout_ms;
int			retry_interval_ms;
int			store_size_kb;
int			writer_port;
char	   *store_name;
char	   *listen_address;
char	   *token_file;
char	   *host_token = "";

static bool start_writer;
static char *protocol_setting;
static char *token_setting;

static ExecutorStart_hook_type next_executor_start;
static ExecutorEnd_hook_type next_executor_end;

static const struct config_enum_entry routes[] = {
	{"auto", ROUTE_AUTO, false},
	{"stock", ROUTE_STOCK, false},
	{"libpq", ROUTE_LIBPQ, false},
	{"store", ROUTE_STORE, false},
	{NULL, 0, false}
};

static void
define_session_settings(void)
{
	DefineCustomEnumVariable("plancast.route",
							 "Sets how plans reach the executors.",
							 NULL, &route_setting, ROUTE_AUTO, routes,
							 PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("plancast.min_plan_size",
							"Sets the smallest plan that the route auto cuts into slices.",
							NULL, &min_plan_size_kb, 8, 0, INT_MAX,
							PGC_USERSET, GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomIntVariable("plancast.min_store_size",
							"Sets the least that the route auto sends through a store.",
							"It is a slice's size times its executors on one host.",
							&min_store_size_kb, 1024, 0, INT_MAX,
							PGC_USERSET, GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomIntVariable("plancast.cache_size",
							"Sets how much of its prepared statements' slices a session keeps.",
							NULL, &cache_size_kb, 16 * 1024, 0, INT_MAX,
							PGC_USERSET, GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomIntVariable("plancast.store_timeout",
							"Sets how long to wait for a writer before using libpq.",
							NULL, &store_timeout_ms, 250, 1, 60000,
							PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
	DefineCustomIntVariable("plancast.retry_interval",
							"Sets how long a session avoids a writer that did not answer.",
							NULL, &retry_interval_ms, 5000, 0, INT_MAX,
							PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
}

static void
define_host_settings(void)
{
	DefineCustomBoolVariable("plancast.start_writer",
							 "Starts the host's writer as a background worker.",
							 "Turn it off to run \"plancast writer\" instead.",
							 &start_writer, true,
							 PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("plancast.port",
							"Sets the TCP port of every host's writer.",
							NULL, &writer_port, 7432, 1, 65535,
							PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomStringVariable("plancast.listen_address",
							   "Sets the address on which the host's writer listens.",
							   NULL, &listen_address, "0.0.0.0",
							   PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomStringVariable("plancast.store",
							   "Sets the name or path of the host's store.",
							   "If it is empty, the name is greenplum-PORT.",
							   &store_name, "",
							   PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("plancast.store_size",
							"Sets the shared memory that the host's store reserves.",
							NULL, &store_size_kb, 128 * 1024, 1024, INT_MAX,
							PGC_POSTMASTER, GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomStringVariable("plancast.token_file",
							   "Sets the file with the token of the host's writer.",
							   "If it is empty, the host makes a token of its own.",
							   &token_file, "",
							   PGC_POSTMASTER, GUC_SUPERUSER_ONLY, NULL, NULL, NULL);
}

/*
 * Every client is told the reported settings, so only a QE may show the token.
 * Whoever is connected to a QE can have it run any plan as any role already.
 */
static const char *
show_token(void)
{
	return Gp_role == GP_ROLE_EXECUTE ? host_token : "";
}

static void
define_reported_settings(void)
{
	int			flags = GUC_REPORT | GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE;

	DefineCustomStringVariable(PROTOCOL_SETTING,
							   "Shows the version of the module's messages.",
							   NULL, &protocol_setting, PROTOCOL_VERSION,
							   PGC_INTERNAL, flags, NULL, NULL, NULL);
	DefineCustomStringVariable(TOKEN_SETTING,
							   "Tells the coordinator the token of this host's writer.",
							   NULL, &token_setting, "",
							   PGC_INTERNAL, flags | GUC_SUPERUSER_ONLY, NULL, NULL, show_token);
}

static void
executor_start(QueryDesc *query, int eflags)
{
	if (Gp_role == GP_ROLE_DISPATCH)
	{
		dispatch_during_start(query, eflags, next_executor_start);
		return;
	}

	if (Gp_role == GP_ROLE_EXECUTE && is_stub(query->plannedstmt))
		receive_slice(query);
	next_executor_start(query, eflags);
}

static void
executor_end(QueryDesc *query)
{
	next_executor_end(query);
	cache_end_query();
}

/* Whether something may report each node that the coordinator started, as auto_explain does. */
bool
others_watch_nodes(void)
{
	return gp_enable_gpperfmon || ExecutorEnd_hook != executor_end ||
		next_executor_end != standard_ExecutorEnd;
}

/* A query that has failed leaves nothing in the stores, even if it was prepared. */
static void
forget_failed_query(void)
{
	if (cache_abort_query())
		publish_flush();
}

static void
on_transaction_event(XactEvent event, void *argument)
{
	if (event == XACT_EVENT_ABORT)
		forget_failed_query();
}

static void
on_subtransaction_event(SubXactEvent event, SubTransactionId id, SubTransactionId parent,
						void *argument)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		forget_failed_query();
}

void
_PG_init(void)
{
	MemoryContext caller_context;

	/* CREATE EXTENSION loads the library on segments that have not preloaded it. */
	if (!process_shared_preload_libraries_in_progress)
		return;

	if (!server_is_supported())
	{
		ereport(WARNING,
				(errmsg("gp_plancast stays off, because it was built for Greenplum %s", GP_VERSION),
				 errhint("Remove it from shared_preload_libraries, or port it to this server.")));
		return;
	}

	define_session_settings();
	define_host_settings();
	define_reported_settings();
	EmitWarningsOnPlaceholders("plancast");

	/* The postmaster's children inherit these, but not its current context. */
	caller_context = MemoryContextSwitchTo(TopMemoryContext);
	if (store_name[0] == '\0')
		SetConfigOption("plancast.store", psprintf("greenplum-%d", writer_port),
						PGC_POSTMASTER, PGC_S_OVERRIDE);
	if (start_writer || token_file[0] != '\0')
		host_token = host_file_read_token();
	else
		ereport(WARNING,
				(errmsg("gp_plancast will not use this host's store, because it has no token for the writer"),
				 errhint("Set plancast.token_file, or turn plancast.start_writer on.")));
	MemoryContextSwitchTo(caller_context);

	if (start_writer && host_token[0] != '\0')
		writer_register();
	stats_install();
	dispatch_install();
	idle_install();

	next_executor_start = ExecutorStart_hook ? ExecutorStart_hook : standard_ExecutorStart;
	ExecutorStart_hook = executor_start;
	next_executor_end = ExecutorEnd_hook ? ExecutorEnd_hook : standard_ExecutorEnd;
	ExecutorEnd_hook = executor_end;
	RegisterXactCallback(on_transaction_event, NULL);
	RegisterSubXactCallback(on_subtransaction_event, NULL);
}
