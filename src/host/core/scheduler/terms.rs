//! What a query asks of the scheduler, and how its rounds are written into the store.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::task_set::TaskSet;
use crate::host::core::plans::{Cache, Demand, Obstacle};
use crate::plan::{Digest, SharedSections, Tag, encode_round, shared_len};
use crate::store::{EntryRef, HostStore, Request, Room};
use crate::wire::message::Blob;
use crate::{ErrorKind, Keep, Key};

/// What is the same for all the tasks of a query.
#[derive(Debug)]
pub(crate) struct Terms {
    pub(crate) key: Key,
    /// What its tasks need in the store. The first is its plan.
    pub(crate) contents: Arc<[Digest]>,
    /// Tells its tasks which of those are their broadcasts.
    pub(crate) broadcast_table: Bytes,
    pub(crate) params: Blob,
    pub(crate) context: Blob,
    /// Each stage in ascending order, followed by its number of tasks.
    pub(crate) widths: Vec<u32>,
    /// Its encoded `Locations`, or nothing if it has no mailboxes.
    pub(crate) locations: Bytes,
    /// Its coordinator's origin, which orders gangs of equal rank.
    pub(crate) origin: u64,
    /// Whether it waits for busy workers, and for room, rather than failing.
    pub(crate) queues: bool,
    pub(crate) waits_for_room: bool,
    pub(crate) absent_timeout: Option<Duration>,
    /// Whether each success is wanted at once.
    pub(crate) is_eager: bool,
    /// Whether it may have run here before, under the same key.
    pub(crate) may_resume: bool,
}

impl Terms {
    pub(super) fn may_wait(&self) -> bool {
        self.queues || self.waits_for_room
    }

    /// What a round takes without any task.
    pub(super) fn shared_len(&self) -> u64 {
        shared_len(self.shared_sections()) as u64
    }

    fn shared_sections(&self) -> SharedSections<'_> {
        SharedSections {
            params: self.params.get(),
            context: self.context.get(),
            widths: &self.widths,
            mailboxes: &self.locations,
            broadcasts: &self.broadcast_table,
        }
    }

    /// Publishes the round of a set whose contents are in the store. `rounds` counts the query's
    /// rounds of tasks, each of which has a key of its own.
    pub(super) fn write_round<S: HostStore>(
        &self,
        store: &S,
        cache: &mut Cache<S::Room>,
        set: &TaskSet,
        demand: Demand<'_>,
        rounds: &mut u32,
    ) -> Result<EntryRef, Obstacle> {
        // A cancel's reason goes under the query's own key, whichever key the round has.
        if let Some(verdict) = store.verdict(self.key) {
            return Err(verdict.into());
        }

        // The rounds from before a cut or a restart may still be in the store, or remembered there.
        let is_used = |key| {
            store
                .check_unused(key)
                .is_err_and(|it| it.kind() == ErrorKind::AlreadyExists)
        };
        while self.may_resume && is_used(self.key.for_group(*rounds)) {
            *rounds += 1;
        }
        let (key, keep) = match &set.readers {
            Some(keep) => (self.key, keep.clone()),
            None => (
                self.key.for_group(*rounds),
                Keep::tasks(set.queued() as u32),
            ),
        };

        // The length is known without encoding, which a set that must wait would do in vain.
        let len = set.round_len() as usize;
        let mut request = Request::new(key, len, Tag::ROUND, &keep);
        request.plan = cache.entry(set.contents[0]);
        let mut room = cache.reserve(store, request, demand)?;
        *rounds += u32::from(set.readers.is_none());

        let tasks = Vec::from_iter(set.queued_views());
        let round = encode_round(self.shared_sections(), &tasks)?;

        // The overflow gets its memory only now, and another process may have taken that.
        let target = room.unfilled(len).map_err(|error| match error.kind() {
            ErrorKind::Full => Obstacle::Full(error),
            _ => Obstacle::Fatal(error),
        })?;
        let (bytes, padding) = target.split_at_mut(round.len());
        bytes.copy_from_slice(&round);
        padding.fill(0);
        room.advance(len);
        Ok(store.commit(room)?)
    }
}
