/*
 * changes.c
 *		Knowing whether the catalogs have changed since a plan was made.
 *
 * A transaction's invalidation messages say what it has changed. As it commits,
 * each marks a slot in shared memory: that of one relation, or that of its whole
 * database for the catalogs that seldom change, or the one for everything. A
 * slot that two things share only costs a plan now and then.
 *
 * A change counts from before it is visible until its messages have been sent:
 *
 * 1. Before the commit, the slot's `committing` goes up.
 * 2. After the messages, the clock advances, `changed_at` takes its time, and
 *	  `committing` goes down.
 *
 * A planner reads the clock and then takes in its messages. So it has seen every
 * change with a `changed_at` no later than that reading, and its plan is current
 * as long as none of its slots is committing or has changed later.
 */
#include "gp_plancast.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "storage/sinval.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/syscache.h"

/* OIDs are handed out in turn, so a passing table meets a given slot once in this many. */
#define RELATION_SLOTS 65536
#define DATABASE_SLOTS 256
#define EVERYTHING_SLOT (RELATION_SLOTS + DATABASE_SLOTS)

/* How many columns in a row without changed statistics end the search for more. */
#define MAX_COLUMN_GAP 32

typedef struct Slot
{
	Moment		changed_at;
	int			committing;
} Slot;

typedef struct Changes
{
	/* A store can outlive this memory, and with it the meaning of a Moment. */
	char		epoch[EPOCH_SIZE];

	/* The lock guards the rest. */
	LWLock	   *lock;
	Moment		clock;
	Slot		slots[EVERYTHING_SLOT + 1];
} Changes;

static Changes *changes;

/* The slots that this transaction has marked as committing, in its memory. */
static List *committing_slots;

/* Whether this transaction may have written a catalog by hand, which can send no message. */
static bool has_edited_catalog;

/* The clock when this session last made sure of ORCA's metadata. */
static Moment caught_up_at;

static ExecutorCheckPerms_hook_type next_check_permissions;

static int
database_slot(Oid database)
{
	return OidIsValid(database) ? RELATION_SLOTS + database % DATABASE_SLOTS : EVERYTHING_SLOT;
}

static int
relation_slot(Oid relation)
{
	return relation % RELATION_SLOTS;
}

/* Whether plans need not mind a catalog. These change all day, with temporary tables. */
static bool
can_ignore(int syscache_id)
{
	switch (syscache_id)
	{
			/* A change that matters to a plan also invalidates the table. */
		case ATTNAME:
		case ATTNUM:
		case CONSTROID:
		case GPPOLICYID:
		case INDEXRELID:
		case RELNAMENSP:
		case RELOID:
			return true;

			/* These are read in parsing and rewriting, whose result is the key. */
		case NAMESPACENAME:
		case NAMESPACEOID:
		case RULERELNAME:
		case TYPENAMENSP:
			return true;

			/* No plan is shared that has a foreign table, a row type or a domain's checks. */
		case FOREIGNTABLEREL:
		case TYPEOID:
			return true;

		default:
			return server_relcache_covers(syscache_id);
	}
}

static int
compare_hashes(const void *left, const void *right)
{
	return (*(const uint32 *) left > *(const uint32 *) right) -
		(*(const uint32 *) left < *(const uint32 *) right);
}

/* Sorts the values, and returns how many differ. Those are then the first. */
static int
sort_unique(uint32 *values, int count)
{
	int			kept = 0;

	qsort(values, count, sizeof(uint32), compare_hashes);
	for (int i = 0; i < count; i++)
	{
		if (kept == 0 || values[kept - 1] != values[i])
			values[kept++] = values[i];
	}
	return kept;
}

/*
 * A message about pg_statistic has only a hash of its relation and column. This
 * says whether all of those belong to relations that are invalidated anyway.
 */
static bool
relations_explain_statistics(const Oid *relations, int relation_count, uint32 *hashes, int count)
{
	bool	   *is_explained;
	int			unexplained;

	unexplained = count = sort_unique(hashes, count);
	is_explained = palloc0(count + 1);

	for (int i = 0; i < relation_count && unexplained > 0; i++)
	{
		for (int column = 1, last_found = 0; column <= last_found + MAX_COLUMN_GAP; column++)
		{
			for (int is_inherited = 0; is_inherited <= 1; is_inherited++)
			{
				uint32		hash = GetSysCacheHashValue3(STATRELATTINH, ObjectIdGetDatum(relations[i]),
														 Int16GetDatum(column), BoolGetDatum(is_inherited));
				const uint32 *found = bsearch(&hash, hashes, count, sizeof(uint32), compare_hashes);

				if (found == NULL || is_explained[found - hashes])
					continue;
				is_explained[found - hashes] = true;
				unexplained--;
				last_found = column;
			}
		}
	}

	return unexplained == 0;
}

/* The slots of what this transaction has changed. */
static List *
find_changed_slots(void)
{
	SharedInvalidationMessage *messages;
	bool		unused;

	/* If the server logs the messages, this has them logged twice, which does no harm. */
	int			count = xactGetCommittedInvalidationMessages(&messages, &unused);
	Oid		   *relations;
	uint32	   *statistics;
	int			relation_count = 0;
	int			statistic_count = 0;
	List	   *slots = has_edited_catalog ? list_make1_int(EVERYTHING_SLOT) : NIL;

	if (count == 0)
		return slots;

	relations = palloc(count * sizeof(Oid));
	statistics = palloc(count * sizeof(uint32));
	for (int i = 0; i < count; i++)
	{
		const SharedInvalidationMessage *message = &messages[i];

		if (message->id == STATRELATTINH)
			statistics[statistic_count++] = message->cc.hashValue;
		else if (message->id >= 0 && !can_ignore(message->id))
			slots = list_append_unique_int(slots, database_slot(message->cc.dbId));
		else if (message->id == SHAREDINVALCATALOG_ID)
			slots = list_append_unique_int(slots, database_slot(message->cat.dbId));
		else if (message->id == SHAREDINVALRELCACHE_ID && !OidIsValid(message->rc.relId))
			slots = list_append_unique_int(slots, database_slot(message->rc.dbId));
		else if (message->id == SHAREDINVALRELCACHE_ID)
			relations[relation_count++] = message->rc.relId;
	}

	relation_count = sort_unique(relations, relation_count);
	if (!relations_explain_statistics(relations, relation_count, statistics, statistic_count))
		slots = list_append_unique_int(slots, database_slot(MyDatabaseId));
	for (int i = 0; i < relation_count; i++)
		slots = lappend_int(slots, relation_slot(relations[i]));
	return slots;
}

/* The list must be in the transaction's memory. */
static void
mark_as_committing(List *slots)
{
	ListCell   *cell;

	if (slots == NIL)
		return;

	LWLockAcquire(changes->lock, LW_EXCLUSIVE);
	foreach(cell, slots)
		changes->slots[lfirst_int(cell)].committing++;
	committing_slots = list_concat(committing_slots, slots);
	LWLockRelease(changes->lock);
}

/* All that a transaction can change after this is its own temporary tables. */
static void
on_transaction_event(XactEvent event, void *argument)
{
	MemoryContext caller_context;

	if (event != XACT_EVENT_PRE_COMMIT)
		return;

	caller_context = MemoryContextSwitchTo(TopTransactionContext);
	mark_as_committing(find_changed_slots());
	MemoryContextSwitchTo(caller_context);
}

/* This is the only callback that comes after the messages. It also comes after an abort. */
static void
on_resource_release(ResourceReleasePhase phase, bool is_commit, bool is_top_level, void *argument)
{
	ListCell   *cell;

	if (phase != RESOURCE_RELEASE_LOCKS || !is_top_level)
		return;

	has_edited_catalog = false;
	if (committing_slots == NIL)
		return;

	LWLockAcquire(changes->lock, LW_EXCLUSIVE);
	changes->clock++;
	foreach(cell, committing_slots)
	{
		changes->slots[lfirst_int(cell)].changed_at = changes->clock;
		changes->slots[lfirst_int(cell)].committing--;
	}
	committing_slots = NIL;
	LWLockRelease(changes->lock);
}

/* Every statement that writes rows comes by here, COPY included. */
static bool
check_permissions(List *range_table, bool raises)
{
	ListCell   *cell;

	foreach(cell, range_table)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if ((entry->requiredPerms & (ACL_INSERT | ACL_UPDATE | ACL_DELETE)) != 0 &&
			entry->rtekind == RTE_RELATION && entry->relid < FirstNormalObjectId)
			has_edited_catalog = true;
	}

	return next_check_permissions == NULL || next_check_permissions(range_table, raises);
}

static void
attach(void *memory)
{
	changes = memory;
	changes->lock = server_assign_lock();
	if (!pg_strong_random(changes->epoch, sizeof(changes->epoch)))
		elog(FATAL, "gp_plancast could not get random bytes");
}

void
changes_install(void)
{
	server_request_lock();
	shmem_reserve("gp_plancast changes", sizeof(Changes), attach);

	RegisterXactCallback(on_transaction_event, NULL);
	RegisterResourceReleaseCallback(on_resource_release, NULL);
	next_check_permissions = ExecutorCheckPerms_hook;
	ExecutorCheckPerms_hook = check_permissions;
}

const char *
changes_epoch(void)
{
	return changes->epoch;
}

static bool
slot_has_changed(int slot, Moment moment)
{
	return changes->slots[slot].committing > 0 || changes->slots[slot].changed_at > moment;
}

/* Whether anything may have changed that a plan of these relations, in this database, rests on. */
bool
changes_since(Moment moment, const List *relations)
{
	bool		has_changed;
	ListCell   *cell;

	LWLockAcquire(changes->lock, LW_SHARED);
	has_changed = slot_has_changed(EVERYTHING_SLOT, moment) ||
		slot_has_changed(database_slot(MyDatabaseId), moment);
	foreach(cell, relations)
		has_changed = has_changed || slot_has_changed(relation_slot(lfirst_oid(cell)), moment);
	LWLockRelease(changes->lock);

	return has_changed;
}

/* Brings this session's caches up to date, and returns a moment that they are no older than. */
Moment
changes_catch_up(void)
{
	Moment		now;

	LWLockAcquire(changes->lock, LW_SHARED);
	now = changes->clock;
	LWLockRelease(changes->lock);

	AcceptInvalidationMessages();
	if (changes_since(caught_up_at, NIL))
		server_reset_orca_metadata();
	caught_up_at = now;
	return now;
}

/* From now until this transaction ends, everything counts as changing. */
void
changes_begin_unknown_commit(void)
{
	MemoryContext caller_context = MemoryContextSwitchTo(TopTransactionContext);

	mark_as_committing(list_make1_int(EVERYTHING_SLOT));
	MemoryContextSwitchTo(caller_context);
}

/* Makes every plan stale, those that are being made included. */
void
changes_declare_everything(void)
{
	LWLockAcquire(changes->lock, LW_EXCLUSIVE);
	changes->slots[EVERYTHING_SLOT].changed_at = ++changes->clock;
	LWLockRelease(changes->lock);
}
