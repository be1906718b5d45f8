/*
 * slices.c
 *		The slices that a session has dispatched, for when they come again.
 *
 * A slice is known by its bytes. Stable functions are folded into a plan anew
 * for each run, so nothing less would tell that it has not changed, and this
 * way no invalidation is needed. A prepared statement's slices are kept once
 * they have come twice, up to plancast.cache_size: drivers prepare even what
 * they run once. With them stay their compressed form, and the hosts' copies,
 * which a writer evicts if it needs the room.
 */
#include "gp_plancast.h"

#include <zstd.h>

#include "access/hash.h"
#include "utils/memutils.h"

/* It bounds the search, which is linear. */
#define MAX_KEPT_SLICES 1024

#define COMPRESSION_LEVEL 1

/* The most recently used is first. */
static dlist_head slices = DLIST_STATIC_INIT(slices);

static MemoryContext slices_context;

/* The hashes of slices that came and were not kept, each in the place that it picks. */
static uint32 sighted[4 * MAX_KEPT_SLICES];

/* Notes a slice, and says if it has come before. A collision only keeps one early or late. */
static bool
comes_again(const char *bytes, int size)
{
	uint32		hash = DatumGetUInt32(hash_any((const unsigned char *) bytes, size));
	uint32	   *place = &sighted[hash % lengthof(sighted)];
	bool		has_come = *place == hash;

	*place = hash;
	return has_come;
}

static void
forget(EncodedSlice *slice)
{
	dlist_delete(&slice->link);
	plancast_release(slice->plan);
	if (slice->compressed != NULL)
		pfree(slice->compressed);
	pfree(slice);
}

/*
 * Returns the slice that has these bytes. It lasts until the end of the
 * dispatch at least, and so must the bytes.
 */
EncodedSlice *
slices_intern(char *bytes, int size, bool is_prepared)
{
	EncodedSlice *slice;
	dlist_iter	iterator;
	bool		keep;

	dlist_foreach(iterator, &slices)
	{
		slice = dlist_container(EncodedSlice, link, iterator.cur);
		if (slice->size == size && memcmp(slice->bytes, bytes, size) == 0)
		{
			slice->is_in_use = true;
			dlist_move_head(&slices, &slice->link);
			return slice;
		}
	}

	if (slices_context == NULL)
		slices_context = create_context(TopMemoryContext, "gp_plancast slices");

	/* A slice that is kept has its own copy of the bytes, right behind it. */
	keep = is_prepared && size <= cache_size_kb * 1024L && comes_again(bytes, size);
	slice = MemoryContextAlloc(slices_context, sizeof(EncodedSlice) + (keep ? size : 0));
	*slice = (EncodedSlice) {.bytes = bytes,.size = size,.is_kept = keep,.is_in_use = true};
	if (keep)
		slice->bytes = memcpy(slice + 1, bytes, size);

	dlist_push_head(&slices, &slice->link);
	return slice;
}

void
slices_compress(EncodedSlice *slice)
{
	static ZSTD_CCtx *compressor;
	size_t		capacity = ZSTD_compressBound(slice->size);
	size_t		size;
	char	   *buffer;

	if (slice->compressed != NULL)
		return;

	if (compressor == NULL)
		compressor = ZSTD_createCCtx();
	if (compressor == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));

	buffer = palloc(capacity);
	size = ZSTD_compressCCtx(compressor, buffer, capacity, slice->bytes, slice->size,
							 COMPRESSION_LEVEL);
	if (ZSTD_isError(size))
		elog(ERROR, "could not compress a slice of %d bytes: %s",
			 slice->size, ZSTD_getErrorName(size));

	slice->compressed = memcpy(MemoryContextAlloc(slices_context, size), buffer, size);
	slice->compressed_size = size;
	pfree(buffer);
}

/* Forgets the slices that were not to be kept, and the oldest of the rest. */
void
slices_end_dispatch(void)
{
	dlist_mutable_iter iterator;
	int64		room = cache_size_kb * 1024L;
	int			count = 0;

	dlist_foreach_modify(iterator, &slices)
	{
		EncodedSlice *slice = dlist_container(EncodedSlice, link, iterator.cur);

		if (!slice->is_kept || slice->size > room || count == MAX_KEPT_SLICES)
		{
			forget(slice);
			continue;
		}

		room -= slice->size;
		count++;
	}
}

/* A query has succeeded. The slices in use are the first in the list. */
void
slices_end_query(void)
{
	dlist_iter	iterator;

	dlist_foreach(iterator, &slices)
	{
		EncodedSlice *slice = dlist_container(EncodedSlice, link, iterator.cur);

		if (!slice->is_in_use)
			break;
		slice->is_in_use = false;
	}
}

/* Forgets what was dispatched since a query last succeeded, and says if there was any. */
bool
slices_abort_query(void)
{
	dlist_mutable_iter iterator;
	bool		forgot_any = false;

	dlist_foreach_modify(iterator, &slices)
	{
		EncodedSlice *slice = dlist_container(EncodedSlice, link, iterator.cur);

		if (!slice->is_in_use)
			break;
		forget(slice);
		forgot_any = true;
	}

	return forgot_any;
}

/* Forgets every slice. No dispatch is under way when a utility statement begins. */
void
slices_discard(void)
{
	while (!dlist_is_empty(&slices))
		forget(dlist_head_element(EncodedSlice, link, &slices));
	memset(sighted, 0, sizeof(sighted));
}
