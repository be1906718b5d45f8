//! The tables of open queries and of their batches, and the memory that these take.
//!
//! Indexing panics for what is not there: every other part forgets a query or a batch before it is
//! removed from here, so that would be a bug in the core, and never a peer's doing.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Bound, Index, IndexMut};

use super::batch::{Batch, HostTask};
use super::ids::{Peer, QueryId, Turn};
use super::query::HostQuery;
use crate::{Key, Session};

/// Beside the message that it came in, what each of these takes with its share of the indexes.
/// A query is taken to bring a plan of its own, whose record it pays for.
const QUERY_BYTES: usize = size_of::<HostQuery>() + 2560;
const BATCH_BYTES: usize = size_of::<Batch>() + 256;
const TASK_BYTES: usize = size_of::<HostTask>() + 192;

/// About what a new query will count for, once its first message has been taken in.
pub(crate) fn cost_of_query(tasks: usize, message_bytes: usize) -> usize {
    QUERY_BYTES + BATCH_BYTES + tasks * TASK_BYTES + message_bytes
}

#[derive(Debug, Default)]
pub(crate) struct Queries {
    by_id: BTreeMap<QueryId, (Box<HostQuery>, usize)>,
    by_key: HashMap<Key, QueryId>,
    bytes: usize,
}

impl Queries {
    pub(crate) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn contains(&self, id: QueryId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub(crate) fn has_key(&self, key: Key) -> bool {
        self.by_key.contains_key(&key)
    }

    /// `message_bytes` is the length of the message that it keeps.
    pub(crate) fn insert(&mut self, id: QueryId, query: HostQuery, message_bytes: usize) {
        let bytes = QUERY_BYTES + message_bytes + size_of_val(&query.common.widths[..]);
        self.bytes += bytes;
        self.by_key.insert(query.key, id);
        self.by_id.insert(id, (Box::new(query), bytes));
    }

    pub(crate) fn remove(&mut self, id: QueryId) -> HostQuery {
        let (query, bytes) = self.by_id.remove(&id).expect("the query is open");
        self.bytes -= bytes;
        self.by_key.remove(&query.key);
        *query
    }

    pub(crate) fn of_peer(&self, peer: Peer) -> Vec<QueryId> {
        let queries = self.by_id.range((peer, 0)..=(peer, u64::MAX));
        queries.map(|(id, _)| *id).collect()
    }

    pub(crate) fn of_session(&self, session: Session) -> Vec<QueryId> {
        let queries = self.by_id.iter();
        queries
            .filter(|(_, (query, _))| query.key.session() == Some(session))
            .map(|(id, _)| *id)
            .collect()
    }

    /// The query after `previous`, or without one the first.
    pub(crate) fn after(&self, previous: Option<QueryId>) -> Option<QueryId> {
        let start = previous.map_or(Bound::Unbounded, Bound::Excluded);
        let (id, _) = self.by_id.range((start, Bound::Unbounded)).next()?;
        Some(*id)
    }
}

impl Index<QueryId> for Queries {
    type Output = HostQuery;

    fn index(&self, id: QueryId) -> &HostQuery {
        &self.by_id[&id].0
    }
}

impl IndexMut<QueryId> for Queries {
    fn index_mut(&mut self, id: QueryId) -> &mut HostQuery {
        &mut self.by_id.get_mut(&id).expect("the query is open").0
    }
}

#[derive(Debug, Default)]
pub(crate) struct Batches {
    by_turn: BTreeMap<Turn, (Box<Batch>, usize)>,
    last_turn: Turn,
    bytes: usize,
}

impl Batches {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn contains(&self, turn: Turn) -> bool {
        self.by_turn.contains_key(&turn)
    }

    /// The turn that was given out last.
    pub(crate) fn last_turn(&self) -> Turn {
        self.last_turn
    }

    pub(crate) fn queued_tasks(&self) -> usize {
        self.by_turn.values().map(|(batch, _)| batch.queued()).sum()
    }

    pub(crate) fn insert(&mut self, batch: Batch) -> Turn {
        self.last_turn += 1;
        self.bytes += BATCH_BYTES;
        self.by_turn
            .insert(self.last_turn, (Box::new(batch), BATCH_BYTES));
        self.last_turn
    }

    /// Counts tasks that have joined a batch, and the bytes of the message that they keep.
    pub(crate) fn charge(&mut self, turn: Turn, tasks: usize, message_bytes: usize) {
        let bytes = tasks * TASK_BYTES + message_bytes;
        self.bytes += bytes;
        self.by_turn.get_mut(&turn).expect("the batch is open").1 += bytes;
    }

    pub(crate) fn remove(&mut self, turn: Turn) -> Batch {
        let (batch, bytes) = self.by_turn.remove(&turn).expect("the batch is open");
        self.bytes -= bytes;
        *batch
    }
}

impl Index<Turn> for Batches {
    type Output = Batch;

    fn index(&self, turn: Turn) -> &Batch {
        &self.by_turn[&turn].0
    }
}

impl IndexMut<Turn> for Batches {
    fn index_mut(&mut self, turn: Turn) -> &mut Batch {
        &mut self.by_turn.get_mut(&turn).expect("the batch is open").0
    }
}
