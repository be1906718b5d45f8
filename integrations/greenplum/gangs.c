/*
 * gangs.c
 *		Starting the QEs of several gangs together, on the coordinator.
 *
 * The server makes a plan's gangs one after another, and waits for each one's
 * processes to start. When it is about to, this starts those of the next gangs
 * too, and leaves them among the session's idle QEs, where the server looks
 * first. They are readers that the same dispatch would have started anyway.
 */
#include "gp_plancast.h"

/* The server polls all of a gang's connections whenever one of them moves on. */
#define MAX_GANGS_AT_ONCE 8

/* The server counts the milliseconds in an int. */
#define MAX_CONNECT_SECONDS (INT_MAX / 1000)

/* Whether the next QE of this type on a segment would be a new reader. */
static bool
needs_new_reader(int content, SegmentType type)
{
	const CdbComponentDatabaseInfo *segment;
	ListCell   *cell;

	/* The server keeps no more than one idle QE on the coordinator. */
	if (content < 0 || type == SEGMENTTYPE_EXPLICT_WRITER)
		return false;

	segment = cdbcomponent_getComponentInfo(content);
	foreach(cell, segment->freelist)
	{
		if (type == SEGMENTTYPE_ANY || !((SegmentDatabaseDescriptor *) lfirst(cell))->isWriter)
			return false;
	}

	/* A segment's first QE is its writer, which readers expect to find there. */
	return segment->numIdleQEs + segment->numActiveQEs > 0;
}

static List *
add_new_readers(List *readers, const List *segments, SegmentType type)
{
	ListCell   *cell;

	foreach(cell, segments)
	{
		if (needs_new_reader(lfirst_int(cell), type))
			readers = lappend_int(readers, lfirst_int(cell));
	}
	return readers;
}

/*
 * The server gives each gang its own time to connect, so these get the sum.
 * It would also end at once the idle QEs that are past its threshold. Now they
 * end once they have run, or with the session's other idle QEs.
 */
static void
start_as_idle(List *readers, int gangs)
{
	int			timeout = gp_segment_connect_timeout;
	int			threshold = gp_cached_gang_threshold;

	PG_TRY();
	{
		gp_segment_connect_timeout = Min((int64) timeout * gangs, MAX_CONNECT_SECONDS);
		gp_cached_gang_threshold = INT_MAX;
		RecycleGang(stock_steps.create_gang(readers, SEGMENTTYPE_EXPLICT_READER), false);
	}
	PG_CATCH();
	{
		gp_segment_connect_timeout = timeout;
		gp_cached_gang_threshold = threshold;
		PG_RE_THROW();
	}
	PG_END_TRY();

	gp_segment_connect_timeout = timeout;
	gp_cached_gang_threshold = threshold;
}

/* Call it before the server makes a gang on `segments`, with the other Slices that will need one. */
void
gangs_start_ahead(const List *segments, SegmentType type, const List *later_slices)
{
	List	   *readers;
	int			gangs = 1;
	ListCell   *cell;

	/* The server would report QEs that have only just started as reused. */
	if (gp_print_create_gang_time)
		return;

	readers = add_new_readers(NIL, segments, type);
	if (readers == NIL)
		return;

	foreach(cell, later_slices)
	{
		readers = add_new_readers(readers, ((Slice *) lfirst(cell))->segments, type);
		if (++gangs == MAX_GANGS_AT_ONCE)
			break;
	}

	start_as_idle(readers, gangs);
	list_free(readers);
}
