/*
 * receive.c
 *		On a QE: telling the coordinator of this host, and getting a slice from the
 *		connection or from the host's store.
 */
#include "gp_plancast.h"

#include <poll.h>
#include <zstd.h>

#include "libpq/libpq.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/memutils.h"

/* It bounds the delay of a cancel that comes just before the wait. */
#define MESSAGE_POLL_MS 100

/* A pooled QE keeps this, and so a slot, from its first use of the store. */
static plancast_reader reader;

/* The value of WRITER_SETTING that the coordinator has. */
static char reported_writer[WRITER_TEXT_SIZE];

/* The coordinator's libpq keeps a parameter's status by itself. */
static void
report_parameter(const char *name, const char *value)
{
	StringInfoData message;

	pq_beginmessage(&message, 'S');
	pq_sendstring(&message, name);
	pq_sendstring(&message, value);
	pq_endmessage(&message);
}

/*
 * Every client is told the reported settings, so only a QE may show the token.
 * Whoever is connected to a QE can have it run any plan as any role already.
 */
static const char *
show_writer(void)
{
	if (Gp_role == GP_ROLE_EXECUTE && reported_writer[0] == '\0')
		host_describe_writer(reported_writer);
	return reported_writer;
}

void
receive_define_reported_settings(void)
{
	static char *protocol_setting;
	static char *writer_setting;
	int			flags = GUC_REPORT | GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE;

	DefineCustomStringVariable(PROTOCOL_SETTING,
							   "Shows the version of the module's messages.",
							   NULL, &protocol_setting, PROTOCOL_VERSION,
							   PGC_INTERNAL, flags, NULL, NULL, NULL);
	DefineCustomStringVariable(WRITER_SETTING,
							   "Tells the coordinator the address and the token of this host's writer.",
							   NULL, &writer_setting, "",
							   PGC_INTERNAL, flags | GUC_SUPERUSER_ONLY, NULL, NULL, show_writer);
}

/* A pooled QE outlives writers, so it looks again whenever a slice has not come by the store. */
static void
report_new_writer(void)
{
	char		writer[WRITER_TEXT_SIZE];

	host_describe_writer(writer);
	if (strcmp(writer, reported_writer) == 0)
		return;
	strlcpy(reported_writer, writer, sizeof(reported_writer));
	report_parameter(WRITER_SETTING, writer);
}

static void
report_lost_coordinator(void)
{
	ereport(FATAL,
			(errcode(ERRCODE_CONNECTION_FAILURE),
			 errmsg("lost the connection to the coordinator while waiting for a slice")));
}

/* A cancel ends the wait. */
static void
read_message(StringInfo message)
{
	struct pollfd connection = {.fd = MyProcPort->sock,.events = POLLIN};
	unsigned char type;

	for (;;)
	{
		int			count;

		CHECK_FOR_INTERRUPTS();

		/* A cancel in the middle of a message would cost the connection. */
		HOLD_CANCEL_INTERRUPTS();
		pq_startmsgread();
		count = pq_getbyte_if_available(&type);
		if (count == EOF)
			report_lost_coordinator();
		if (count > 0)
			break;
		pq_endmsgread();
		RESUME_CANCEL_INTERRUPTS();

		(void) poll(&connection, 1, MESSAGE_POLL_MS);
	}

	/*
	 * Anything else is the coordinator's goodbye. The read may block, but the
	 * server lets SIGTERM end any read from a client.
	 */
	if (type != SLICE_MESSAGE || pq_getmessage(message, 0) == EOF)
		report_lost_coordinator();
	RESUME_CANCEL_INTERRUPTS();
}

/* Reads a slice message as far as its kind, which it returns. */
static char
begin_message(StringInfo message, SliceTable *table)
{
	int			size;

	read_message(message);
	size = pq_getmsgint(message, sizeof(int32));
	server_show_peers(table, (List *) readNodeFromBinaryString(pq_getmsgbytes(message, size), size));
	return pq_getmsgbyte(message);
}

static void
fill_from_message(PlannedStmt *stub, StringInfo message)
{
	static ZSTD_DCtx *decompressor;
	const char *frame = message->data + message->cursor;
	size_t		frame_size = message->len - message->cursor;
	size_t		size = ZSTD_getFrameContentSize(frame, frame_size);
	char	   *bytes;

	if (decompressor == NULL)
		decompressor = ZSTD_createDCtx();
	if (decompressor == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));

	/* zstd reports a bad frame as a size that is far too large. */
	bytes = AllocSizeIsValid(size) ? palloc(size) : NULL;
	if (bytes == NULL || ZSTD_decompressDCtx(decompressor, bytes, size, frame, frame_size) != size)
		ereport(ERROR,
				(errcode(ERRCODE_PROTOCOL_VIOLATION),
				 errmsg("could not decompress the slice that the coordinator sent")));

	fill_stub(stub, bytes, size);
	pfree(bytes);
	report_new_writer();
}

static plancast_status
open_reader(void)
{
	plancast_store store;
	plancast_status status;

	plancast_release(reader);
	reader = 0;

	status = plancast_store_open(store_name, NULL, &store);
	if (status != PLANCAST_OK)
		return status;
	status = plancast_reader_open(store, PLANCAST_ANONYMOUS, &reader);
	plancast_release(store);
	return status;
}

/* Returns a view, or 0. The key was published before it was sent, so this never waits. */
static plancast_view
find_in_store(plancast_key key, plancast_bytes *bytes)
{
	plancast_view view = 0;
	plancast_status status = PLANCAST_OK;

	/* A new writer makes a new store, so a miss in the one that is open proves nothing. */
	if (reader == 0 || plancast_reader_wait(reader, key, 0, &view) != PLANCAST_OK)
	{
		status = open_reader();
		if (status == PLANCAST_OK)
			status = plancast_reader_wait(reader, key, 0, &view);
	}
	if (status == PLANCAST_OK)
		status = plancast_read(view, PLANCAST_PART_COMMON, bytes);
	if (status == PLANCAST_OK)
		return view;

	/* The key of a query that has failed elsewhere is cancelled, which is no fault of the store. */
	if (status != PLANCAST_CANCELLED)
		ereport(COMMERROR,
				(errmsg("gp_plancast is asking for a slice that is not in store \"%s\": %s",
						store_name, plancast_message())));
	plancast_release(view);
	return 0;
}

static void
send_receipt(char receipt, plancast_key key)
{
	report_parameter(RECEIPT_PARAMETER, psprintf("%c" UINT64_FORMAT, receipt, key.query));
	pq_flush();
}

/* Returns false if the slice is not there, having asked the coordinator for it. */
static bool
fill_from_store(PlannedStmt *stub, StringInfo message, int slice_index)
{
	plancast_key key = {.round = slice_index};
	plancast_bytes bytes;
	plancast_view view;

	key.origin = pq_getmsgint64(message);
	key.session = pq_getmsgint64(message);
	key.query = pq_getmsgint64(message);

	view = find_in_store(key, &bytes);
	if (view == 0)
	{
		send_receipt(RECEIPT_MISSED, key);
		return false;
	}

	/* The view outlasts the lease, so the coordinator need not wait for the decoding. */
	PG_TRY();
	{
		send_receipt(RECEIPT_FOUND, key);
		fill_stub(stub, bytes.data, bytes.size);
	}
	PG_CATCH();
	{
		plancast_release(view);
		PG_RE_THROW();
	}
	PG_END_TRY();

	plancast_release(view);
	return true;
}

/* Turns the query's stub into this QE's slice, in place, since the portal points to it too. */
void
receive_slice(QueryDesc *query)
{
	PlannedStmt *stub = query->plannedstmt;
	SliceTable *table = query->ddesc->sliceTable;
	MemoryContext caller_context = MemoryContextSwitchTo(GetMemoryChunkContext(stub));
	StringInfoData message;

	initStringInfo(&message);
	if (begin_message(&message, table) == SLICE_INLINE)
		fill_from_message(stub, &message);
	else if (!fill_from_store(stub, &message, table->localSlice))
	{
		begin_message(&message, table);
		fill_from_message(stub, &message);
	}
	pfree(message.data);

	server_relax_permissions(query);
	MemoryContextSwitchTo(caller_context);
}
