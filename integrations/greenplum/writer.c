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
#include "postmaster/bgworker.h"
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

static void
on_sigterm(SIGNAL_ARGS)
{
	is_stopping = true;
}

/* Each QE may hold a slot, and each is a connection to one of the host's segments. */
static int
slots_needed(void)
{
	return Min(host_file_count_connections() + SPARE_SLOTS, MAX_SLOTS);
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
start_serving(void)
{
	char	   *address = psprintf(strchr(listen_address, ':') ? "[%s]:%d" : "%s:%d",
								   listen_address, writer_port);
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
		.token = {host_token, strlen(host_token)},
	};
	plancast_service_options service_options = {.struct_size = sizeof(service_options),.tcp = &tcp};
	plancast_store store;
	plancast_status status;

	stop_serving();
	status = plancast_store_open(store_name, &store_options, &store);
	if (status != PLANCAST_OK)
		return status;
	status = plancast_server_open(store, address, &service_options, &server);
	plancast_release(store);
	if (status != PLANCAST_OK)
		return status;

	slot_count = store_options.slots;
	set_ps_display("serving", false);
	ereport(LOG,
			(errmsg("gp_plancast is serving store \"%s\" with %d slots at %s",
					store_name, slot_count, address)));
	return PLANCAST_OK;
}

/* Serves until the next check is due, starting afresh if the store is gone or too small. */
static plancast_status
serve_for_a_while(void)
{
	TimestampTz began = GetCurrentTimestamp();
	plancast_status status = PLANCAST_OK;

	if (server == 0 || slots_needed() > slot_count || access(store_path(), F_OK) < 0)
		status = start_serving();

	while (status == PLANCAST_OK && !is_stopping &&
		   !TimestampDifferenceExceeds(began, GetCurrentTimestamp(), CHECK_INTERVAL_MS))
		status = plancast_server_step(server, CHECK_INTERVAL_MS);

	return status;
}

static void
writer_main(Datum argument)
{
	MemoryContext turn_context = AllocSetContextCreate(TopMemoryContext, "gp_plancast writer",
													   ALLOCSET_DEFAULT_MINSIZE,
													   ALLOCSET_DEFAULT_INITSIZE,
													   ALLOCSET_DEFAULT_MAXSIZE);
	bool		is_leader = false;
	bool		is_failure_logged = false;

	pqsignal(SIGTERM, on_sigterm);
	BackgroundWorkerUnblockSignals();
	MemoryContextSwitchTo(turn_context);
	host_file_join();
	set_ps_display("standing by", false);

	while (!is_stopping && PostmasterIsAlive() && !host_file_is_removed())
	{
		MemoryContextReset(turn_context);
		if (!is_leader)
			is_leader = host_file_try_to_lead();

		if (!is_leader)
			pg_usleep(CHECK_INTERVAL_MS * 1000L);
		else if (serve_for_a_while() == PLANCAST_OK)
			is_failure_logged = false;
		else
		{
			if (!is_failure_logged)
				ereport(LOG,
						(errmsg("gp_plancast cannot serve store \"%s\": %s",
								store_name, plancast_message()),
						 errhint("Slices go over libpq while it keeps trying. Check plancast.listen_address, plancast.port and plancast.store_size.")));
			is_failure_logged = true;
			stop_serving();
			set_ps_display("failing", false);
			pg_usleep(RESTART_SECONDS * 1000000L);
		}
	}

	if (is_leader)
		stop_serving();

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
		.bgw_main = writer_main,
	};

	RegisterBackgroundWorker(&worker);
}
