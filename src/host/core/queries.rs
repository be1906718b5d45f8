//! The open queries as their coordinators know them: what each has been promised, what it takes of
//! the backlog, and the news of its tasks that has not been sent.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Bound, Index, IndexMut};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::connections::Peer;
use super::plans::{ContentKind, Declared, parse_digest};
use super::scheduler::{HostPool, HostTask, NewTasks, Takers};
use crate::error::error;
use crate::plan::{Digest, Tag};
use crate::wire::message::{
    Common, Ended, MAX_BROADCASTS, Open, PlanSource, Started, TaskEnding, Tasks, moment_after,
};
use crate::{Error, Key, Result, Session};

/// What a query takes beside its `Open`: its records in every part, a task set, and a plan's record.
const QUERY_BYTES: usize = 3 << 10;
/// What each of a query's broadcasts takes, with its record in the cache.
const BROADCAST_BYTES: usize = 1 << 10;
/// What a queued task takes beside its parameters and inputs, with its share of the indexes.
const TASK_BYTES: usize = 384;
/// The part of that which is for its fields in the message, all of which fit in this.
const TASK_WIRE_BYTES: usize = 48;
/// One query's tasks may take this much however low the limit is, so that a writer can always work.
const MIN_TASK_LIMIT_BYTES: usize = 1 << 20;

/// Successes wait for the rest of their message's tasks, until the next tick or this many bytes.
const REPORT_BYTES: usize = 1 << 20;

/// A coordinator's connection, and its number for the query.
pub(crate) type QueryId = (Peer, u64);

/// A query's plan, or one of its broadcasts.
#[derive(Debug)]
pub(super) struct QueryContent {
    pub(super) declared: Declared,
    /// Its chunks come right after the `Open`.
    pub(super) follows: bool,
    /// Another writer to get it from. It has one chance.
    pub(super) source: Option<Box<PlanSource>>,
}

/// Takes a new query's contents out of its message. The first is its plan.
fn take_contents(open: &mut Open, common: &Common) -> Result<Vec<QueryContent>> {
    let mut contents = vec![QueryContent {
        declared: Declared {
            id: common.plan,
            digest: parse_digest(&common.digest)?,
            len: common.plan_len,
            kind: ContentKind::Plan,
        },
        follows: open.plan_follows,
        source: open.plan_source.take(),
    }];
    if open.broadcasts.is_empty() {
        return Ok(contents);
    }

    for offer in std::mem::take(&mut open.broadcasts) {
        contents.push(QueryContent {
            declared: Declared {
                id: offer.id,
                digest: parse_digest(&offer.digest)?,
                len: offer.len,
                kind: ContentKind::Broadcast(Tag(offer.tag)),
            },
            follows: offer.follows,
            source: offer.source,
        });
    }

    let ids = BTreeSet::from_iter(contents.iter().map(|it| it.declared.id));
    let digests = BTreeSet::from_iter(contents.iter().map(|it| it.declared.digest));
    if contents.len() > 1 + MAX_BROADCASTS || ids.len().min(digests.len()) != contents.len() {
        return Err(malformed("too many broadcasts, or one of them twice"));
    }
    Ok(contents)
}

#[derive(Debug)]
pub(super) struct OpenQuery {
    pub(super) key: Key,
    /// The first is its plan.
    pub(super) contents: Vec<QueryContent>,
    pub(super) deadline: Option<Instant>,
    /// Names its directory, if it has mailboxes.
    pub(super) ticket: Option<u64>,
    pub(super) queues: bool,
    pub(super) waits_for_room: bool,
    pub(super) may_resume: bool,
    pub(super) span: tracing::Span,

    /// The inputs that its tasks share, by id.
    lists: BTreeMap<u32, Bytes>,
    /// How many of the tasks that have come have neither ended nor been withdrawn.
    outstanding: usize,
    /// No more tasks will come.
    is_final: bool,
    started: Vec<u32>,
    endings: Vec<TaskEnding>,
    ending_bytes: usize,

    /// What it counts for in the backlog: by itself, for its lists, and for the tasks that it has
    /// declared and not yet sent. The scheduler counts those that it has.
    own_bytes: usize,
    list_bytes: usize,
    promised_bytes: usize,
    /// What it was promised when it was let in.
    declared_bytes: usize,
}

impl OpenQuery {
    /// `message_bytes` is the length of the message, which stays in memory with what it brought.
    pub(super) fn new(
        mut open: Open,
        common: &Common,
        message_bytes: usize,
        now: Instant,
    ) -> Result<Self> {
        let key = common.key.get();
        let broadcast_bytes = open.broadcasts.len() * BROADCAST_BYTES;
        let promised = open
            .tasks
            .saturating_mul(TASK_BYTES as u64)
            .saturating_add(open.task_bytes);
        Ok(Self {
            key,
            contents: take_contents(&mut open, common)?,
            deadline: moment_after(open.remaining_us, now),
            ticket: common.mailboxes.as_ref().map(|_| open.ticket),
            queues: common.queue,
            waits_for_room: common.wait_for_space,
            may_resume: common.may_resume,
            span: tracing::info_span!("query", %key, plan_bytes = common.plan_len),
            lists: BTreeMap::new(),
            outstanding: 0,
            is_final: false,
            started: Vec::new(),
            endings: Vec::new(),
            ending_bytes: 0,
            own_bytes: QUERY_BYTES
                + broadcast_bytes
                + message_bytes
                + size_of_val(&common.widths[..]),
            list_bytes: 0,
            promised_bytes: promised as usize,
            declared_bytes: promised as usize,
        })
    }

    pub(super) fn digests(&self) -> impl Iterator<Item = Digest> {
        self.contents.iter().map(|content| content.declared.digest)
    }

    /// Whether all the tasks that it will ever have here have ended.
    pub(super) fn is_done(&self) -> bool {
        self.is_final && self.outstanding == 0
    }

    fn bytes(&self) -> usize {
        self.own_bytes + self.list_bytes + self.promised_bytes
    }

    fn parse_tasks(&self, message: Tasks) -> Result<Vec<HostTask>> {
        let count = u32::try_from(message.tasks.len()).unwrap_or(u32::MAX);
        if count == 0 || message.first.checked_add(count).is_none() {
            return Err(malformed("no tasks, or ids that are out of range"));
        }

        let mut pools = Vec::new();
        for pool in message.pools {
            let is_sorted = pool.workers.is_sorted_by(|a, b| a < b);
            if pool.workers.is_empty() || !is_sorted || !self.queues {
                return Err(malformed("a malformed pool of workers"));
            }
            pools.push(Arc::new(HostPool {
                workers: pool.workers,
                is_movable: pool.is_movable,
                whole: None,
            }));
        }

        let mut tasks = Vec::with_capacity(message.tasks.len());
        for (id, task) in (message.first..).zip(message.tasks) {
            let takers = match task.pool.map(|pool| pools.get(pool as usize)) {
                None => Takers::One(task.worker),
                Some(Some(pool)) => Takers::Pool(avoiding(pool, task.avoid)),
                Some(None) => return Err(malformed("a task of an unknown pool")),
            };
            let lists: Option<_> = task
                .lists
                .iter()
                .map(|id| self.lists.get(id).cloned())
                .collect();
            tasks.push(HostTask {
                id,
                stage: task.stage,
                index: task.index,
                attempt: task.attempt,
                params: task.bytes,
                inputs: task.inputs,
                lists: lists.ok_or_else(|| malformed("a task of an unknown list"))?,
                takers,
            });
        }
        Ok(tasks)
    }
}

/// The pool without the workers that have failed a task, unless that would leave none.
fn avoiding(pool: &Arc<HostPool>, mut failed: Vec<u32>) -> Arc<HostPool> {
    if failed.is_empty() {
        return Arc::clone(pool);
    }

    failed.sort_unstable();
    let mut workers = pool.workers.clone();
    workers.retain(|worker| failed.binary_search(worker).is_err());
    if workers.is_empty() || workers.len() == pool.workers.len() {
        return Arc::clone(pool);
    }
    Arc::new(HostPool {
        workers,
        is_movable: pool.is_movable,
        whole: Some(Arc::clone(pool)),
    })
}

fn malformed(what: &str) -> Error {
    error!(Protocol, "the coordinator sent {what}")
}

/// Indexing panics for a query that is not open.
#[derive(Debug)]
pub(super) struct Queries {
    by_id: BTreeMap<QueryId, Box<OpenQuery>>,
    by_key: HashMap<Key, QueryId>,
    /// Queries with news that waits for the next tick.
    with_news: BTreeSet<QueryId>,
    bytes: usize,
    limit_bytes: usize,
}

impl Queries {
    pub(super) fn new(limit_bytes: usize) -> Self {
        Self {
            by_id: BTreeMap::new(),
            by_key: HashMap::new(),
            with_news: BTreeSet::new(),
            bytes: 0,
            limit_bytes,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn contains(&self, id: QueryId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub(super) fn with_key(&self, key: Key) -> Option<QueryId> {
        self.by_key.get(&key).copied()
    }

    pub(super) fn of_peer(&self, peer: Peer) -> Vec<QueryId> {
        let queries = self.by_id.range((peer, 0)..=(peer, u64::MAX));
        queries.map(|(id, _)| *id).collect()
    }

    pub(super) fn of_session(&self, session: Session) -> Vec<QueryId> {
        let queries = self
            .by_id
            .iter()
            .filter(|(_, query)| query.key.session() == Some(session));
        queries.map(|(id, _)| *id).collect()
    }

    /// The query after `previous`, or without one the first.
    pub(super) fn after(&self, previous: Option<QueryId>) -> Option<QueryId> {
        let start = previous.map_or(Bound::Unbounded, Bound::Excluded);
        let (id, _) = self.by_id.range((start, Bound::Unbounded)).next()?;
        Some(*id)
    }

    /// The most that the tasks of one query may take.
    fn task_limit_bytes(&self) -> usize {
        self.limit_bytes.saturating_mul(2).max(MIN_TASK_LIMIT_BYTES)
    }

    /// The most tasks that one query can have here at once.
    pub(super) fn max_tasks(&self) -> u64 {
        (self.task_limit_bytes() / TASK_BYTES) as u64
    }

    /// Fails unless the backlog, which takes `backlog_bytes` in all, has room for a new query and
    /// all the tasks that it declares. Having let it in, the writer refuses it none of those.
    pub(super) fn check_room_for(&self, query: &OpenQuery, backlog_bytes: usize) -> Result<()> {
        self.check_own_size(query.promised_bytes)?;

        // A query that comes alone is let in past the limit, or it could never run.
        if !self.is_empty() && backlog_bytes + query.bytes() > self.limit_bytes {
            return Err(error!(
                Busy,
                "the writer's open queries take {backlog_bytes} bytes, this one needs {}, and the \
                 limit is {}; try again later, send fewer at once, or raise the writer's backlog limit",
                query.bytes(),
                self.limit_bytes
            ));
        }
        Ok(())
    }

    /// Fails if a query, whose tasks take `queued_bytes` of the `backlog_bytes`, has no room for
    /// another message. That takes inputs, which it could not declare.
    pub(super) fn check_room_in(
        &self,
        id: QueryId,
        queued_bytes: usize,
        backlog_bytes: usize,
    ) -> Result<()> {
        let bytes = queued_bytes + self[id].list_bytes;
        self.check_own_size(bytes)?;

        // Any two queries fit under the ceiling. Above it no new one is let in, so the shares of those
        // that are open add up to it once more at most.
        let ceiling = self.task_limit_bytes().saturating_mul(2);
        let undeclared = bytes.saturating_sub(self[id].declared_bytes);
        if backlog_bytes > ceiling && undeclared > ceiling / self.len() {
            return Err(error!(
                Busy,
                "the writer's open queries take {backlog_bytes} bytes, far past its limit of {}, and \
                 this one's inputs take {undeclared}; run fewer wide shuffles at once, or raise the \
                 writer's backlog limit",
                self.limit_bytes
            ));
        }
        Ok(())
    }

    fn check_own_size(&self, bytes: usize) -> Result<()> {
        if bytes > self.task_limit_bytes() {
            return Err(error!(
                TooLarge,
                "this query alone queues {bytes} bytes of tasks, more than twice the writer's backlog \
                 limit of {}; run fewer of its tasks in each round, or raise that limit",
                self.limit_bytes
            ));
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, id: QueryId, query: OpenQuery) {
        self.bytes += query.bytes();
        self.by_key.insert(query.key, id);
        self.by_id.insert(id, Box::new(query));
    }

    pub(super) fn remove(&mut self, id: QueryId) -> Box<OpenQuery> {
        let query = self.by_id.remove(&id).expect("the query is open");
        self.bytes -= query.bytes();
        self.by_key.remove(&query.key);
        self.with_news.remove(&id);
        query
    }

    pub(super) fn add_list(&mut self, id: QueryId, list: u32, bytes: Bytes, message_bytes: usize) {
        let cost = TASK_BYTES + message_bytes;
        self.bytes += cost;
        self[id].list_bytes += cost;
        self[id].lists.insert(list, bytes);
    }

    /// Checks a message's tasks, and takes their cost out of what their query was promised.
    pub(super) fn add_tasks(
        &mut self,
        id: QueryId,
        message: Tasks,
        message_bytes: usize,
    ) -> Result<NewTasks> {
        let (gang, is_final) = (message.gang, message.is_final);
        let query = self.by_id.get_mut(&id).expect("the query is open");
        let tasks = query.parse_tasks(message)?;
        query.outstanding += tasks.len();
        query.is_final |= is_final;

        let payload_bytes = message_bytes.saturating_sub(tasks.len() * TASK_WIRE_BYTES);
        let backlog_bytes = tasks.len() * TASK_BYTES + payload_bytes;
        let redeemed = match is_final {
            true => query.promised_bytes,
            false => query.promised_bytes.min(backlog_bytes),
        };
        query.promised_bytes -= redeemed;
        self.bytes -= redeemed;

        Ok(NewTasks {
            tasks,
            gang,
            backlog_bytes,
        })
    }

    pub(super) fn on_started(&mut self, id: QueryId, task: u32, worker: u32) {
        self[id].started.extend([task, worker]);
        self.with_news.insert(id);
    }

    /// Returns whether so much has gathered that it should be sent now.
    pub(super) fn on_ended(&mut self, id: QueryId, ending: TaskEnding, is_awaited: bool) -> bool {
        let query = self.by_id.get_mut(&id).expect("the query is open");
        query.outstanding -= 1;
        query.ending_bytes += ending.record.len();
        query.endings.push(ending);

        let is_due = is_awaited || query.ending_bytes >= REPORT_BYTES;
        if !is_due && query.endings.len() == 1 {
            self.with_news.insert(id);
        }
        is_due
    }

    pub(super) fn on_withdrawn(&mut self, id: QueryId, tasks: usize) {
        self[id].outstanding -= tasks;
    }

    pub(super) fn first_with_news(&self) -> Option<QueryId> {
        self.with_news.first().copied()
    }

    /// Either message may be empty.
    pub(super) fn take_news(&mut self, id: QueryId) -> (Started, Ended) {
        self.with_news.remove(&id);
        let query = &mut self[id];
        query.ending_bytes = 0;

        let started = Started {
            query: id.1,
            tasks: std::mem::take(&mut query.started),
        };
        let ended = Ended {
            query: id.1,
            endings: std::mem::take(&mut query.endings),
            is_released: false,
        };
        (started, ended)
    }
}

impl Index<QueryId> for Queries {
    type Output = OpenQuery;

    fn index(&self, id: QueryId) -> &OpenQuery {
        &self.by_id[&id]
    }
}

impl IndexMut<QueryId> for Queries {
    fn index_mut(&mut self, id: QueryId) -> &mut OpenQuery {
        self.by_id.get_mut(&id).expect("the query is open")
    }
}
