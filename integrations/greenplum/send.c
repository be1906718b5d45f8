/*
 * send.c
 *		Telling each QE of its slice, over its libpq connection.
 *
 * A QE that is sent a key says whether it found the slice in its host's store,
 * and the dispatch does not end until it has. One that did not is sent the
 * slice itself. So nothing that happens to a store or a writer fails a query.
 */
#include "gp_plancast.h"

#include <arpa/inet.h>
#include <poll.h>

#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/memutils.h"

/*
 * A command and a slice go in one write, which takes a copy of the command for
 * each slice. A command larger than this, from its parameters, goes by itself.
 */
#define MAX_COPIED_COMMAND (64 * 1024)

/* How often the wait for receipts looks after the other QEs. */
#define RECEIPT_POLL_MS 100

/* A QE that has its command, and perhaps not its slice. */
typedef struct PendingExecutor
{
	Delivery   *delivery;
	CdbDispatchResult *result;
	bool		is_in_store;
	bool		has_message;
} PendingExecutor;

/* How much of a slice's message is a copy of the command: all of it, or none. */
static int
prefix_size(const Dispatch *dispatch)
{
	return dispatch->command_size <= MAX_COPIED_COMMAND ? dispatch->command_size : 0;
}

static void
append_bytes(Message *message, const void *bytes, int size)
{
	memcpy(message->bytes + message->size, bytes, size);
	message->size += size;
}

/*
 * After an error the server still flushes what it has queued, so the message
 * goes in the server's context, like the command.
 */
static Message
build_message(const Dispatch *dispatch, const Delivery *delivery, char kind, const char *body,
			  int body_size)
{
	StringInfoData head;
	Message		message = {0};
	uint32		length;
	int			peers_size;
	char	   *peers = server_serialize_peers(dispatch->slice_table, delivery->slice, &peers_size);

	initStringInfo(&head);
	pq_sendint(&head, peers_size, sizeof(int32));
	pq_sendbytes(&head, peers, peers_size);
	pq_sendbyte(&head, kind);
	length = sizeof(length) + head.len + body_size;

	message.bytes = MemoryContextAlloc(DispatcherContext, prefix_size(dispatch) + 1 + length);
	append_bytes(&message, dispatch->command, prefix_size(dispatch));
	append_bytes(&message, &(char) {SLICE_MESSAGE}, 1);
	append_bytes(&message, &(uint32) {htonl(length)}, sizeof(length));
	append_bytes(&message, head.data, head.len);
	append_bytes(&message, body, body_size);

	pfree(peers);
	pfree(head.data);
	return message;
}

/* Returns the message with the slice or with its key, which the gang's QEs share. */
static Message
get_message(const Dispatch *dispatch, Delivery *delivery, bool is_in_store)
{
	if (is_in_store && delivery->with_key.bytes == NULL)
	{
		StringInfoData key;

		initStringInfo(&key);
		pq_sendint64(&key, dispatch->key.origin);
		pq_sendint64(&key, dispatch->key.session);
		pq_sendint64(&key, dispatch->key.query);
		delivery->with_key = build_message(dispatch, delivery, SLICE_IN_STORE, key.data, key.len);
		pfree(key.data);
	}
	else if (!is_in_store && delivery->with_slice.bytes == NULL)
	{
		EncodedSlice *slice = delivery->encoded;

		slices_compress(slice);
		delivery->with_slice = build_message(dispatch, delivery, SLICE_INLINE,
											 slice->compressed, slice->compressed_size);
	}

	return is_in_store ? delivery->with_key : delivery->with_slice;
}

/* Sends to one QE of the gang. The others may be on hosts where the store has failed. */
static CdbDispatchResult *
send_to_executor(Dispatch *dispatch, CdbDispatcherState *state, const Slice *slice, int position,
				 Message message)
{
	CdbDispatchResults *results = state->primaryResults;
	Gang		gang_of_one = *slice->primaryGang;

	gang_of_one.size = 1;
	gang_of_one.db_descriptors += position;
	server_set_message(state, message.bytes, message.size);
	stock_steps.send_to_gang(state, &gang_of_one, slice->sliceIndex);

	dispatch->counters.libpq_bytes += message.size;
	return &results->resultArray[results->resultCount - 1];
}

static Delivery *
find_delivery(const Dispatch *dispatch, int slice_index)
{
	ListCell   *cell;

	foreach(cell, dispatch->deliveries)
	{
		Delivery   *delivery = lfirst(cell);

		if (delivery->slice->sliceIndex == slice_index)
			return delivery;
	}

	elog(ERROR, "gp_plancast did not cut slice %d, which is being dispatched", slice_index);
	return NULL;
}

void
send_slice(Dispatch *dispatch, CdbDispatcherState *state, int slice_index)
{
	Delivery   *delivery = find_delivery(dispatch, slice_index);

	for (int i = 0; i < delivery->slice->primaryGang->size; i++)
	{
		Message		message = {dispatch->command, dispatch->command_size};
		PendingExecutor executor = {
			.delivery = delivery,
			.is_in_store = delivery->is_in_store != NULL && delivery->is_in_store[i],
			.has_message = prefix_size(dispatch) > 0,
		};

		if (executor.has_message)
			message = get_message(dispatch, delivery, executor.is_in_store);
		executor.result = send_to_executor(dispatch, state, delivery->slice, i, message);

		if (executor.is_in_store || !executor.has_message)
			dispatch->pending = lappend(dispatch->pending,
										memcpy(palloc(sizeof(executor)), &executor, sizeof(executor)));
	}
}

/* Queues the slice's message for a QE that has its command already. */
static void
queue_message(Dispatch *dispatch, PendingExecutor *pending)
{
	Message		message = get_message(dispatch, pending->delivery, pending->is_in_store);
	int			size = message.size - prefix_size(dispatch);

	server_queue_bytes(pending->result->segdbDesc->conn, message.bytes + prefix_size(dispatch), size);
	dispatch->counters.libpq_bytes += size;
	pending->has_message = true;
}

/* Does what can be done for one QE now. Returns false if its receipt has yet to come. */
static bool
settle(Dispatch *dispatch, PendingExecutor *pending)
{
	const char *receipt;

	if (!pending->result->stillRunning)
		return true;

	if (!pending->has_message)
	{
		queue_message(dispatch, pending);
		return !pending->is_in_store;
	}

	/* Until the new receipt comes, the connection has that of an earlier dispatch. */
	receipt = server_reported_setting(pending->result->segdbDesc->conn, RECEIPT_PARAMETER);
	if (receipt == NULL || strtoull(receipt + 1, NULL, 10) != dispatch->key.query)
		return false;

	if (receipt[0] == RECEIPT_MISSED)
	{
		pending->is_in_store = false;
		queue_message(dispatch, pending);
		dispatch->outcome = LIBPQ_SLICE_MISSED;
	}
	return true;
}

/*
 * Returns once every QE has its slice, or the query is doomed. In that case the
 * server cancels the QEs that still wait.
 *
 * This waits only for QEs that the query needs in any case. The server reads
 * their connections, so errors, cancels and failed segments are met as usual.
 */
void
send_finish(Dispatch *dispatch, CdbDispatcherState *state)
{
	struct pollfd *sockets;

	if (dispatch->pending == NIL)
		return;

	sockets = palloc(list_length(dispatch->pending) * sizeof(struct pollfd));
	do
	{
		List	   *waiting = NIL;
		ListCell   *cell;

		foreach(cell, dispatch->pending)
		{
			PendingExecutor *pending = lfirst(cell);

			if (settle(dispatch, pending))
				continue;
			sockets[list_length(waiting)] = (struct pollfd)
			{
				.fd = server_socket(pending->result->segdbDesc->conn),.events = POLLIN
			};
			waiting = lappend(waiting, pending);
		}
		list_free(dispatch->pending);
		dispatch->pending = waiting;

		stock_steps.flush(state);
		server_take_early_replies(state);
		if (waiting == NIL)
			break;

		/* Whatever ends the wait, a signal included, the checks below come next. */
		(void) poll(sockets, list_length(waiting), RECEIPT_POLL_MS);
	} while (!cdbdisp_checkForCancel(state) && !CancelRequested());

	pfree(sockets);
}
