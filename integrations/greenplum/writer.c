/*
 * writer.c
 *		The background worker that is, or stands by to be, its host's writer.
 *
 * Every primary and the coordinator start one. The first on a host to take the
 * lock serves the store, and another takes over if it goes. The worker is not
 * attached to the server's shared memory, so even a SIGKILL restarts only it.
 *
 * A writer always makes a new store. That costs no query anything: sessions
 * send their slices again, and a QE that misses one gets it over libpq.
 */
#include "gp_plancast.h"

#include <signal.h>
#include <unistd.h>

#include "miscadmin.h"
#include "postmaster/postmaster.h"
#include "storage/ipc.h"
#include "storage/pmsignal.h"
#include "utils/memutils.h"
#include "utils/ps_status.h"
#include "utils/timestamp.h"

/* How often the worker looks up from its work, or its waiting. */
#define CHECK_INTERVAL_MS 200

#define RESTART_SECONDS 1

/* For the writer itself, and for an operator's commands. */
#define SPARE_SLOTS 16

/* The most that a store can have. */
#define MAX_SLOTS 65536

static volatile sig_atomic_t is_stopping;

static plancast_server server;
static int	slot_count;
static char served_address[MAX_ADDRESS_SIZE];

void		gp_plancast_writer_main(Datum argument);

static void
on_stop_signal(SIGNAL_ARGS)
{
	is_stopping = true;
}

/* Each QE or session may hold a slot, and each is a connection to one of the host's instances. */
static int
slots_needed(void)
{
	return Min(host_file_count_connections() + SPARE_SLOTS, MAX_SLOTS);
}

static bool
is_loopback(const char *address)
{
	return strcmp(address, "localhost") == 0 || strcmp(address, "::1") == 0 ||
		strncmp(address, "127.", 4) == 0;
}

/*
 * Only the coordinator connects to a writer. On its own host loopback will do,
 * and elsewhere the writer goes no further than the server does.
 */
static const char *
address_needed(void)
{
	char	   *addresses = pstrdup(ListenAddresses);
	char	   *rest;

	if (listen_address[0] != '\0')
		return listen_address;
	if (host_file_has_coordinator())
		return "127.0.0.1";

	for (const char *next = strtok_r(addresses, ", \"", &rest); next; next = strtok_r(NULL, ", \"", &rest))
	{
		if (!is_loopback(next))
			return strcmp(next, "*") == 0 ? "0.0.0.0" : next;
	}
	return "127.0.0.1";
}

static void
stop_serving(void)
{
	plancast_release(server);
	server = 0;

	/* There may be none. */
	(void) plancast_store_remove(store_name);
}

static plancast_status
start_serving(const char *address)
{
	const char *token = host_token();
	bool		is_wildcard = strcmp(address, "0.0.0.0") == 0 || strcmp(address, "::") == 0;
	plancast_store_options store_options = {
		.struct_size = sizeof(store_options),
		.flags = PLANCAST_STORE_CREATE | PLANCAST_STORE_EXCLUSIVE | PLANCAST_STORE_NO_OVERFLOW,
		.size = store_size_kb * (uint64) 1024,
		.slots = slots_needed(),
	};

	/* The server's own dispatch crosses the same network unencrypted. */
	plancast_tcp_options tcp = {
		.struct_size = sizeof(tcp),
		.flags = PLANCAST_TCP_ALLOW_PLAINTEXT,
		.token = {token, strlen(token)},
	};
	plancast_service_options service_options = {.struct_size = sizeof(service_options),.tcp = &tcp};
	plancast_store store;
	plancast_status status;

	stop_serving();
	status = plancast_store_open(store_name, &store_options, &store);
	if (status != PLANCAST_OK)
		return status;
	host_file_set_address(is_wildcard ? WRITER_ANYWHERE : address);
	status = plancast_server_open(store, writer_endpoint(address), &service_options, &server);
	plancast_release(store);
	if (status != PLANCAST_OK)
		return status;

	slot_count = store_options.slots;
	strlcpy(served_address, address, sizeof(served_address));
	set_ps_display("serving", false);
	ereport(LOG,
			(errmsg("gp_plancast is serving store \"%s\" with %d slots at %s",
					store_name, slot_count, writer_endpoint(address))));
	return PLANCAST_OK;
}

/* Serves until the next check is due, starting afresh if the store is gone or the host has changed. */
static plancast_status
serve_for_a_while(void)
{
	TimestampTz began = GetCurrentTimestamp();
	const char *address = address_needed();
	plancast_status status = PLANCAST_OK;

	if (server == 0 || slots_needed() > slot_count || strcmp(address, served_address) != 0 ||
		access(store_path(), F_OK) < 0)
		status = start_serving(address);

	while (status == PLANCAST_OK && !is_stopping &&
		   !TimestampDifferenceExceeds(began, GetCurrentTimestamp(), CHECK_INTERVAL_MS))
		status = plancast_server_step(server, CHECK_INTERVAL_MS);

	return status;
}

/* Serves for a while, or rests after a failure. Returns false if trying again is no use. */
static bool
take_turn(void)
{
	static bool is_failure_logged;
	plancast_status status = serve_for_a_while();

	if (status == PLANCAST_OK)
	{
		is_failure_logged = false;
		return true;
	}

	if (status == PLANCAST_UNSUPPORTED)
	{
		ereport(LOG,
				(errmsg("gp_plancast can have no store on this host: %s", plancast_message()),
				 errdetail("Plans are still cut, and their slices go over libpq. A coordinator here shares no plans.")));
		stop_serving();
		host_file_set_address(WRITER_IMPOSSIBLE);
		set_ps_display("without a store", false);
		return false;
	}

	if (!is_failure_logged)
		ereport(LOG,
				(errmsg("gp_plancast cannot serve store \"%s\": %s", store_name, plancast_message()),
				 errhint("Slices go over libpq while it keeps trying. Check plancast.listen_address, plancast.port and plancast.store_size.")));
	is_failure_logged = true;
	stop_serving();
	set_ps_display("failing", false);
	pg_usleep(RESTART_SECONDS * 1000000L);
	return true;
}

void
gp_plancast_writer_main(Datum argument)
{
	MemoryContext turn_context = create_context(TopMemoryContext, "gp_plancast writer");
	bool		is_leader = false;
	bool		can_serve = true;

	/* An immediate shutdown must clear the host's files away too. */
	pqsignal(SIGTERM, on_stop_signal);
	pqsignal(SIGQUIT, on_stop_signal);
	BackgroundWorkerUnblockSignals();
	MemoryContextSwitchTo(turn_context);

	for (bool is_first_try = true; !host_file_join(is_first_try); is_first_try = false)
	{
		set_ps_display("failing", false);
		pg_usleep(RESTART_SECONDS * 1000000L);
		MemoryContextReset(turn_context);
		if (is_stopping || !PostmasterIsAlive())
			proc_exit(1);
	}
	set_ps_display("standing by", false);

	while (!is_stopping && PostmasterIsAlive() && !host_file_is_removed())
	{
		MemoryContextReset(turn_context);
		if (!is_leader)
			is_leader = host_file_try_to_lead();

		if (is_leader && can_serve)
			can_serve = take_turn();
		else
			pg_usleep(CHECK_INTERVAL_MS * 1000L);
	}

	if (is_leader)
		stop_serving();
	host_file_leave();

	/* The postmaster never restarts a worker that exits with 0. */
	proc_exit(1);
}

void
writer_register(void)
{
	BackgroundWorker worker = {
		.bgw_name = "plancast writer",
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = RESTART_SECONDS,
	};

	server_set_worker_main(&worker, gp_plancast_writer_main, "gp_plancast_writer_main");
	RegisterBackgroundWorker(&worker);
}
