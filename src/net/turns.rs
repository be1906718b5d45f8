//! How an event loop shares its time: whose turn it is, and how much a turn may do.
//!
//! No operation here depends on the number of connections.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::stream::Stream;
use crate::Result;
use crate::sys::epoll::{EventKey, Poller};

/// How long a loop stays with one kind of work, such as accepting, before it looks at the others.
/// It has about five kinds, and all of them together must take only a few milliseconds.
const BUDGET: Duration = Duration::from_millis(1);
/// How long one connection's reader may take of that. A small query needs about three turns of the
/// loop, so beside a large plan it waits three times this.
pub(super) const READ_TIME: Duration = BUDGET.checked_div(4).unwrap();
/// How much one connection may move each way in its turn: what the kernel copies in about that time.
pub(crate) const TURN_BYTES: usize = 1 << 20;

/// How often each connection is checked. It is a quarter of the shortest peer timeout.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How late a check may be, so that an idle loop wakes at most ten times a second.
const CHECK_SLACK: Duration = Duration::from_millis(100);

/// The time for one kind of work, in one turn of a loop. The first piece of work is always done.
pub(crate) struct Budget(Instant);

impl Budget {
    pub(crate) fn begin() -> Self {
        Self(Instant::now() + BUDGET)
    }

    pub(crate) fn is_spent(&self) -> bool {
        Instant::now() >= self.0
    }
}

/// The state machine at this end of a connection.
pub(crate) trait Endpoint {
    /// Is told of a connection that has just been dialled, before anything is sent on it.
    fn on_open(&mut self, _stream: &Stream) {}

    /// Reads until `stream` would block.
    fn receive(&mut self, stream: &mut Stream) -> Result<()>;

    /// Makes one write. Zero means that there is nothing to send, or that `stream` is full.
    fn transmit(&mut self, stream: &mut Stream) -> Result<usize>;

    fn has_output(&self) -> bool;
}

/// Why a connection gets a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wakeup {
    /// The poller reported it, so there may be something to read.
    Event,
    /// Its endpoint has something new to send.
    Output,
    /// Its endpoint has something to send that must leave now, as the process may be about to exit.
    UrgentOutput,
}

/// Reads and writes one turn's share, and has `poller` report `key` when the stream can go on.
/// Returns whether it needs another turn, for which no event will come. After an error, the caller
/// closes the stream.
pub(crate) fn send_and_receive(
    endpoint: &mut impl Endpoint,
    stream: &mut Stream,
    wakeup: Wakeup,
    poller: &Poller,
    key: EventKey,
) -> Result<bool> {
    stream.begin_turn();
    let received = match wakeup {
        Wakeup::Event => endpoint.receive(stream),
        Wakeup::Output | Wakeup::UrgentOutput => Ok(()),
    };

    // Also after an error, which may have queued the reason for a refusal.
    let sent = send_share(endpoint, stream);
    received?;

    // The peer may have said why before it closed, which explains more than a failed write.
    if sent.is_err() {
        stream.begin_turn();
        endpoint.receive(stream)?;
    }
    let was_cut = sent? >= TURN_BYTES || stream.turn_was_cut();

    stream.watch(poller, key, endpoint.has_output())?;
    Ok(was_cut)
}

/// Writes until there is nothing left, the socket is full or the turn is over. Returns how much.
fn send_share(endpoint: &mut impl Endpoint, stream: &mut Stream) -> Result<usize> {
    stream.push()?;
    let mut sent = 0;
    while sent < TURN_BYTES {
        match endpoint.transmit(stream)? {
            0 => break,
            written => sent += written,
        }
    }
    Ok(sent)
}

/// Connections that have something to do, in the order in which they came to have it.
#[derive(Default)]
pub(crate) struct ReadyQueue {
    order: VecDeque<EventKey>,
    members: FxHashSet<EventKey>,
}

impl ReadyQueue {
    /// One that is waiting already keeps its place.
    pub(crate) fn push(&mut self, key: EventKey) {
        let is_new = self.members.insert(key);
        if is_new {
            self.order.push_back(key);
        }
    }

    pub(crate) fn pop(&mut self) -> Option<EventKey> {
        let key = self.order.pop_front()?;
        self.members.remove(&key);
        Some(key)
    }

    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

/// When connections are next checked. They all wait equally long, so a queue keeps them in order.
///
/// Nothing is ever removed early: the owner passes over the key of a connection that has gone.
#[derive(Default)]
pub(crate) struct CheckSchedule {
    queue: VecDeque<(Instant, EventKey)>,
    members: FxHashSet<EventKey>,
}

impl CheckSchedule {
    /// Has `key` checked once, within the interval.
    pub(crate) fn add(&mut self, key: EventKey, now: Instant) {
        let is_new = self.members.insert(key);
        if is_new {
            self.queue.push_back((now + CHECK_INTERVAL, key));
        }
    }

    /// Removes the next that is due.
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<EventKey> {
        let (_, key) = self.queue.front().copied().filter(|(at, _)| *at <= now)?;
        self.queue.pop_front();
        self.members.remove(&key);
        Some(key)
    }

    /// The longest that the loop may wait before it calls [`pop_due`](Self::pop_due).
    pub(crate) fn timeout(&self, now: Instant) -> Duration {
        match self.queue.front() {
            Some(&(at, _)) => (at + CHECK_SLACK).saturating_duration_since(now),
            None => Duration::MAX,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_waits_for_its_turn_once_however_many_events_it_has() {
        let mut queue = ReadyQueue::default();
        for key in [2, 1, 2, 1] {
            queue.push(EventKey(key));
        }
        assert_eq!(queue.pop(), Some(EventKey(2)));

        queue.push(EventKey(2));
        let rest: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(rest, [EventKey(1), EventKey(2)]);
    }

    #[test]
    fn a_check_that_a_turn_has_left_over_is_due_at_once() {
        let start = Instant::now();
        let mut checks = CheckSchedule::default();
        checks.add(EventKey(1), start);
        checks.add(EventKey(2), start);
        assert_eq!(checks.pop_due(start), None);

        let later = start + checks.timeout(start);
        assert_eq!(checks.pop_due(later), Some(EventKey(1)));
        assert_eq!(checks.timeout(later), Duration::ZERO);
        assert_eq!(checks.pop_due(later), Some(EventKey(2)));
        assert_eq!(checks.timeout(later), Duration::MAX);
    }
}
