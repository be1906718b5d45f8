/*
 * publish.c
 *		Putting slices in the hosts' stores, on the coordinator.
 *
 * Each slice is a plan of its own, so a host gets only the slices that it runs
 * and lacks. It is leased under the dispatch's key until the QEs have it.
 *
 * The hosts are those of the QEs, as gp_segment_configuration names them. A
 * session has a threadless plancast coordinator for each, since each has its
 * own token. Nothing here raises an error for a host that fails: its QEs get
 * their slices over libpq.
 */
#include "gp_plancast.h"

#include "miscadmin.h"
#include "portability/instr_time.h"
#include "utils/memutils.h"

/* The wait grows by 1 ms for this many bytes sent, so that a large plan is not a fault. */
#define SLOWEST_BYTES_PER_MS 25000

/* One host's writer, as this session knows it. */
typedef struct Writer
{
	char	   *hostname;
	plancast_coordinator coordinator;	/* 0 while there is no connection */
	plancast_host host;
	uint64		bytes_counted;
	double		retry_at_ms;
	bool		is_in_dispatch;
	bool		is_failure_logged;
} Writer;

/* One slice on its way to one host. */
typedef struct Publication
{
	Writer	   *writer;
	Delivery   *delivery;
	List	   *positions;		/* of that host's QEs in the gang */
	plancast_query query;		/* 0 if it has not started or has failed */
	bool		is_published;
} Publication;

static List *writers;

/* Those of the dispatch under way. */
static List *publications;

/* What was sent to the writers and has not been reported by publish_flush(). */
static int64 unreported_bytes;

static double
now_ms(void)
{
	instr_time	now;

	INSTR_TIME_SET_CURRENT(now);
	return INSTR_TIME_GET_MILLISEC(now);
}

static Writer *
find_writer(const SegmentDatabaseDescriptor *executor)
{
	const char *hostname = executor->segment_database_info->config->hostname;
	MemoryContext caller_context;
	Writer	   *writer;
	ListCell   *cell;

	foreach(cell, writers)
	{
		writer = lfirst(cell);
		if (strcmp(writer->hostname, hostname) == 0)
			return writer;
	}

	caller_context = MemoryContextSwitchTo(TopMemoryContext);
	writer = palloc0(sizeof(Writer));
	writer->hostname = pstrdup(hostname);
	writers = lappend(writers, writer);
	MemoryContextSwitchTo(caller_context);

	return writer;
}

static void
count_traffic(Writer *writer)
{
	plancast_traffic traffic = {.struct_size = sizeof(traffic)};

	if (plancast_coordinator_traffic(writer->coordinator, &traffic) != PLANCAST_OK)
		return;
	unreported_bytes += traffic.bytes_sent - writer->bytes_counted;
	writer->bytes_counted = traffic.bytes_sent;
}

/* It does not wait. */
static plancast_status
connect_writer(Writer *writer, const char *address, const char *token)
{
	plancast_tcp_options tcp = {
		.struct_size = sizeof(tcp),
		.token = {token, strlen(token)},
	};
	plancast_coordinator_options options = {
		.struct_size = sizeof(options),
		.flags = PLANCAST_COORDINATOR_THREADLESS,
		.tcp = &tcp,
	};
	plancast_status status = plancast_coordinator_open(&options, &writer->coordinator);

	if (status != PLANCAST_OK)
		return status;
	return plancast_coordinator_host(writer->coordinator, address, &writer->host);
}

/* Once the connection has closed, the writer frees all that this session had there. */
static void
disconnect_writer(Writer *writer)
{
	ListCell   *cell;

	foreach(cell, publications)
	{
		Publication *publication = lfirst(cell);

		if (publication->writer != writer)
			continue;
		plancast_release(publication->query);
		publication->query = 0;
		publication->is_published = false;
	}

	count_traffic(writer);
	plancast_release(writer->host);
	plancast_release(writer->coordinator);
	writer->host = 0;
	writer->coordinator = 0;
	writer->bytes_counted = 0;
}

/* Leaves a publication to libpq. The first failure in a row is logged. */
static void
give_up(Dispatch *dispatch, Publication *publication, Outcome outcome, const char *cause)
{
	Writer	   *writer = publication->writer;

	/* COMMERROR goes to the server's log and never to the client. */
	if (!writer->is_failure_logged)
		ereport(COMMERROR,
				(errmsg("gp_plancast is sending slices to host \"%s\" over libpq: %s",
						writer->hostname, cause)));
	writer->is_failure_logged = true;
	dispatch->outcome = outcome;

	plancast_release(publication->query);
	publication->query = 0;

	/* A full store has a sound writer, and may have room for the other slices. */
	if (outcome != LIBPQ_STORE_FULL)
		disconnect_writer(writer);
}

static Outcome
outcome_of_failure(plancast_status status)
{
	switch (status)
	{
		case PLANCAST_UNREACHABLE:
			return LIBPQ_WRITER_UNREACHABLE;
		case PLANCAST_DENIED:
			return LIBPQ_WRITER_DENIED;
		case PLANCAST_FULL:
		case PLANCAST_TOO_LARGE:
			return LIBPQ_STORE_FULL;
		default:
			return LIBPQ_WRITER_FAILED;
	}
}

static plancast_status
dispatch_round(Publication *publication, plancast_key key)
{
	EncodedSlice *slice = publication->delivery->encoded;
	plancast_keep lease = {.struct_size = sizeof(lease),.flags = PLANCAST_KEEP_LEASE};
	plancast_round round = 0;
	plancast_status status = PLANCAST_OK;

	key.round = publication->delivery->slice->sliceIndex;
	if (slice->plan == 0)
		status = plancast_plan_build((plancast_bytes) {slice->bytes, slice->size},
									 NULL, 0, NULL, 0, &slice->plan);
	if (status == PLANCAST_OK)
		status = plancast_round_new(key, NULL, &round);
	if (status == PLANCAST_OK)
		status = plancast_round_readers(round, publication->writer->host, &lease);

	/* The lease has no limit, because the end of the dispatch always releases it. */
	if (status == PLANCAST_OK)
		status = plancast_dispatch(publication->writer->coordinator, slice->plan, round,
								   PLANCAST_FOREVER, &publication->query);

	plancast_release(round);
	return status;
}

static void
start_publication(Dispatch *dispatch, Publication *publication)
{
	const Gang *gang = publication->delivery->slice->primaryGang;
	const SegmentDatabaseDescriptor *executor = gang->db_descriptors[linitial_int(publication->positions)];
	char	   *address = pstrdup(server_reported_setting(executor->conn, WRITER_SETTING));
	char	   *token = address + strcspn(address, " ");
	Writer	   *writer = publication->writer;
	plancast_status status = PLANCAST_OK;

	if (now_ms() < writer->retry_at_ms)
	{
		dispatch->outcome = LIBPQ_WRITER_SKIPPED;
		return;
	}

	/* The host has logged why it can have no store. */
	if (strcmp(address, WRITER_IMPOSSIBLE) == 0)
	{
		dispatch->outcome = LIBPQ_NO_STORE;
		return;
	}
	if (token[0] == '\0')
	{
		give_up(dispatch, publication, LIBPQ_WRITER_DENIED,
				"the host has no token; its segments' logs say why");
		return;
	}

	*token++ = '\0';
	if (strcmp(address, WRITER_ANYWHERE) == 0)
		address = executor->segment_database_info->config->hostip;

	/* A step notices a writer that has restarted while this session was idle. */
	if (writer->coordinator == 0)
		status = connect_writer(writer, writer_endpoint(address), token);
	else if (!writer->is_in_dispatch)
		status = plancast_coordinator_step(writer->coordinator, 0);
	writer->is_in_dispatch = true;

	if (status == PLANCAST_OK)
		status = dispatch_round(publication, dispatch->key);
	if (status != PLANCAST_OK)
		give_up(dispatch, publication, outcome_of_failure(status), plancast_message());
}

/* Adds a publication for each host where the store is worth its round trip. */
static void
plan_publications(Delivery *delivery)
{
	const Gang *gang = delivery->slice->primaryGang;
	int64		least_bytes = route_setting == ROUTE_STORE ? 0 : min_store_size_kb * 1024L;
	List	   *by_host = NIL;
	ListCell   *cell;

	if ((int64) delivery->encoded->size * gang->size < least_bytes)
		return;

	for (int i = 0; i < gang->size; i++)
	{
		Writer	   *writer = find_writer(gang->db_descriptors[i]);
		Publication *publication = NULL;

		foreach(cell, by_host)
		{
			if (((Publication *) lfirst(cell))->writer == writer)
				publication = lfirst(cell);
		}
		if (publication == NULL)
		{
			publication = palloc0(sizeof(Publication));
			publication->writer = writer;
			publication->delivery = delivery;
			by_host = lappend(by_host, publication);
		}
		publication->positions = lappend_int(publication->positions, i);
	}

	delivery->is_in_store = palloc0(gang->size * sizeof(bool));
	foreach(cell, by_host)
	{
		Publication *publication = lfirst(cell);

		if ((int64) delivery->encoded->size * list_length(publication->positions) >= least_bytes)
			publications = lappend(publications, publication);
	}
}

static bool
is_under_way(const Publication *publication)
{
	return publication->query != 0 && !publication->is_published;
}

/* Serves every host's connection, waiting briefly on the first. Says if any is under way. */
static bool
advance_publications(Dispatch *dispatch)
{
	int64		timeout_ms = 1;
	bool		any_under_way = false;
	ListCell   *cell;

	foreach(cell, publications)
	{
		Publication *publication = lfirst(cell);
		plancast_status status;

		if (!is_under_way(publication))
			continue;

		status = plancast_query_wait_published(publication->query, timeout_ms,
											   &publication->is_published);
		timeout_ms = 0;
		if (status != PLANCAST_OK)
			give_up(dispatch, publication, outcome_of_failure(status), plancast_message());

		count_traffic(publication->writer);
		if (is_under_way(publication))
			any_under_way = true;
	}

	return any_under_way;
}

static void
await_publications(Dispatch *dispatch)
{
	double		deadline_ms = now_ms() + store_timeout_ms;
	ListCell   *cell;

	while (advance_publications(dispatch))
	{
		CHECK_FOR_INTERRUPTS();
		if (now_ms() >= deadline_ms + unreported_bytes / SLOWEST_BYTES_PER_MS)
			break;
	}

	foreach(cell, publications)
	{
		Publication *publication = lfirst(cell);

		if (!is_under_way(publication))
			continue;
		publication->writer->retry_at_ms = now_ms() + retry_interval_ms;
		give_up(dispatch, publication, LIBPQ_WRITER_SILENT,
				"its writer did not answer within plancast.store_timeout");
	}
}

/* Keys must differ from those of any session that a running writer has seen. */
static plancast_key
next_key(void)
{
	static plancast_key key;

	key.origin = (uint64) MyStartTime << 32 | (uint32) MyProcPid;
	key.session = gp_session_id;
	key.query++;
	return key;
}

/* Publishes what is worth it, and marks the QEs that can find their slice in a store. */
void
publish_slices(Dispatch *dispatch)
{
	ListCell   *cell;

	foreach(cell, dispatch->deliveries)
		plan_publications(lfirst(cell));
	if (publications == NIL)
		return;

	dispatch->key = next_key();
	dispatch->outcome = route_setting == ROUTE_STORE ? STORE_FORCED : STORE_LARGE_SLICES;
	foreach(cell, publications)
		start_publication(dispatch, lfirst(cell));
	await_publications(dispatch);

	foreach(cell, publications)
	{
		Publication *publication = lfirst(cell);
		ListCell   *position;

		if (!publication->is_published)
			continue;
		foreach(position, publication->positions)
			publication->delivery->is_in_store[lfirst_int(position)] = true;
		if (dispatch->outcome != LIBPQ_STORE_FULL)
			publication->writer->is_failure_logged = false;
	}
}

/* Ends the leases of the dispatch. It cannot fail. */
void
publish_release(void)
{
	ListCell   *cell;

	foreach(cell, publications)
	{
		Publication *publication = lfirst(cell);

		/* An idle session would never send the rest of a plan, nor the cancel behind it. */
		if (is_under_way(publication))
			disconnect_writer(publication->writer);
		plancast_release(publication->query);
	}
	publications = NIL;
}

/*
 * Tells the writers of the leases and slices that have been released, which a
 * threadless coordinator does only when called. Returns the bytes sent since
 * the last flush. It cannot fail.
 */
int64
publish_flush(void)
{
	int64		bytes;
	ListCell   *cell;

	foreach(cell, writers)
	{
		Writer	   *writer = lfirst(cell);

		writer->is_in_dispatch = false;
		if (writer->coordinator == 0)
			continue;
		(void) plancast_coordinator_step(writer->coordinator, 0);
		count_traffic(writer);
	}

	bytes = unreported_bytes;
	unreported_bytes = 0;
	return bytes;
}
