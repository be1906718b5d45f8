/*
 * settings.c
 *		The settings that an operator or a session may change.
 */
#include "gp_plancast.h"

#include <limits.h>

#include "utils/guc.h"

int			route_setting;
int			report_level;
int			sharing_setting;
int			plan_wait_ms;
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
char	   *allowed_release;
bool		start_writer;

static const struct config_enum_entry routes[] = {
	{"auto", ROUTE_AUTO, false},
	{"stock", ROUTE_STOCK, false},
	{"libpq", ROUTE_LIBPQ, false},
	{"store", ROUTE_STORE, false},
	{NULL, 0, false}
};

static const struct config_enum_entry sharings[] = {
	{"on", SHARING_ON, false},
	{"off", SHARING_OFF, false},
	{"compare", SHARING_COMPARE, false},
	{"true", SHARING_ON, true},
	{"false", SHARING_OFF, true},
	{NULL, 0, false}
};

static const struct config_enum_entry report_levels[] = {
	{"off", 0, false},
	{"log", LOG, false},
	{"notice", NOTICE, false},
	{NULL, 0, false}
};

static void
define_session_settings(void)
{
	DefineCustomEnumVariable("plancast.route",
							 "Sets how plans reach the executors.",
							 NULL, &route_setting, ROUTE_AUTO, routes,
							 PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomEnumVariable("plancast.share_plans",
							 "Shares ORCA's plans between sessions.",
							 "With compare, a statement whose plan was found is planned again, and a difference is a warning.",
							 &sharing_setting, SHARING_ON, sharings,
							 PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("plancast.plan_wait",
							"Sets how long to wait for another session that is planning the same statement.",
							NULL, &plan_wait_ms, 10000, 0, INT_MAX,
							PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);
	DefineCustomEnumVariable("plancast.report",
							 "Reports whether each plan was shared, and which route it took.",
							 NULL, &report_level, 0, report_levels,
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
							   "If it is empty, that is loopback on the coordinator's host, and follows listen_addresses on the others.",
							   &listen_address, "",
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
	DefineCustomStringVariable("plancast.allow_release",
							   "Lets the module run on a release of the server that it has not been tested on.",
							   NULL, &allowed_release, "",
							   PGC_POSTMASTER, 0, NULL, NULL, NULL);
}

void
settings_define(void)
{
	define_session_settings();
	define_host_settings();

	if (store_name[0] == '\0')
		SetConfigOption("plancast.store", psprintf("greenplum-%d", writer_port),
						PGC_POSTMASTER, PGC_S_OVERRIDE);
}
