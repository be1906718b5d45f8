//! Decides which chunk of which plan leaves next, for a coordinator and for a writer that relays.
//!
//! Bytes that sit in a hundred socket buffers delay every small message behind them, and no socket
//! knows of the others. So receivers send receipts for chunks, and a sender keeps the bytes without
//! a receipt, over all its connections, within what the link carries in about 20 ms.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

/// A receiver lets this much gather before it sends a receipt, so a small plan costs none.
const RECEIPT_BYTES: u64 = 16 << 10;

/// Two chunks, so that one is on the wire while the other's receipt comes back.
const MIN_WINDOW_BYTES: u64 = 128 << 10;
/// What a gigabit link carries in about 20 ms.
pub(crate) const MAX_WINDOW_BYTES: u64 = 2 << 20;
/// The window is twice what got through in this time, so it doubles until the link is full.
const SAMPLE_PERIOD: Duration = Duration::from_millis(10);
/// A receiver that sends no receipt for this long stops counting against the others.
const SILENCE: Duration = Duration::from_millis(100);

/// The receiver's side, for one connection.
#[derive(Debug, Default)]
pub(crate) struct Receipts {
    received: u64,
    reported: u64,
}

impl Receipts {
    /// Counts a chunk's body, whether or not it was still wanted.
    pub(crate) fn count(&mut self, bytes: usize) {
        self.received += bytes as u64;
    }

    /// The total to report, if a receipt is due.
    pub(crate) fn take_due(&mut self) -> Option<u64> {
        if self.received - self.reported < RECEIPT_BYTES {
            return None;
        }
        self.reported = self.received;
        Some(self.received)
    }
}

/// A chunk whose turn has come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DueChunk {
    /// What the receiver calls the plan.
    pub(crate) plan: u64,
    pub(crate) number: u32,
    /// Whether no more of the plan is queued.
    pub(crate) is_last: bool,
}

#[derive(Debug)]
struct QueuedPlan {
    id: u64,
    len: u64,
    /// Never empty.
    chunks: Range<u32>,
}

/// The chunks that wait for one connection. Its plans take turns.
#[derive(Debug, Default)]
pub(crate) struct ChunkQueue(VecDeque<QueuedPlan>);

impl ChunkQueue {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Queues chunks of a plan of `len` bytes. They follow on from any of it that are queued.
    pub(crate) fn push(&mut self, id: u64, len: u64, chunks: Range<u32>) {
        match self.0.iter_mut().find(|plan| plan.id == id) {
            _ if chunks.is_empty() => {}
            Some(plan) => plan.chunks.end = chunks.end,
            None => self.0.push_back(QueuedPlan { id, len, chunks }),
        }
    }

    pub(crate) fn pop(&mut self) -> Option<DueChunk> {
        let mut plan = self.0.pop_front()?;
        let due = DueChunk {
            plan: plan.id,
            number: plan.chunks.next()?,
            is_last: plan.chunks.is_empty(),
        };
        if !due.is_last {
            self.0.push_back(plan);
        }
        Some(due)
    }

    pub(crate) fn cancel(&mut self, id: u64) {
        self.0.retain(|plan| plan.id != id);
    }
}

/// What one connection has been sent, and is to be sent.
#[derive(Debug, Default)]
struct Account {
    queue: ChunkQueue,
    sent: u64,
    received: u64,
    /// Its key in `PacedSender::line`.
    place: Option<(u64, u64)>,
    /// It has been silent, and gets nothing more until it sends a receipt.
    is_suspended: bool,
}

impl Account {
    /// The bytes for which a receipt is sure to come.
    fn in_flight(&self) -> u64 {
        let unreported = self.sent - self.received;
        if unreported < RECEIPT_BYTES || self.is_suspended {
            return 0;
        }
        unreported
    }
}

/// The sender's side, for all the connections that share its link. `C` names one.
#[derive(Debug)]
pub(crate) struct PacedSender<C> {
    accounts: BTreeMap<C, Account>,
    /// Connections with a chunk to send: those of smaller plans first, and then in turn.
    line: BTreeMap<(u64, u64), C>,
    last_turn: u64,
    /// Connections with bytes in flight, and since when each has owed a receipt.
    owing: BTreeMap<C, Instant>,
    in_flight: u64,
    window: u64,
    sample_began: Option<Instant>,
    sample_bytes: u64,
}

impl<C: Copy + Ord> PacedSender<C> {
    pub(crate) fn new() -> Self {
        Self {
            accounts: BTreeMap::new(),
            line: BTreeMap::new(),
            last_turn: 0,
            owing: BTreeMap::new(),
            in_flight: 0,
            window: MIN_WINDOW_BYTES,
            sample_began: None,
            sample_bytes: 0,
        }
    }

    /// Whether a plan is so small that it should go at once, whatever is in flight.
    pub(crate) fn is_exempt(plan_len: u64) -> bool {
        plan_len < RECEIPT_BYTES
    }

    /// As [`ChunkQueue::push`].
    pub(crate) fn push(&mut self, connection: C, id: u64, len: u64, chunks: Range<u32>) {
        let account = self.accounts.entry(connection).or_default();
        account.queue.push(id, len, chunks);
        self.get_in_line(connection);
    }

    /// Drops the chunks of a plan that have not left.
    pub(crate) fn cancel(&mut self, connection: C, id: u64) {
        if let Some(account) = self.accounts.get_mut(&connection) {
            account.queue.cancel(id);
        }
    }

    /// A chunk that the link has room for. The caller sends it, and calls [`Self::on_sent`].
    pub(crate) fn pop(&mut self) -> Option<(C, DueChunk)> {
        while self.in_flight < self.window {
            let (_, connection) = self.line.pop_first()?;
            let account = self.accounts.entry(connection).or_default();
            account.place = None;

            // A suspended connection gets in line again with its next receipt.
            if !account.is_suspended
                && let Some(chunk) = account.queue.pop()
            {
                self.get_in_line(connection);
                return Some((connection, chunk));
            }
        }
        None
    }

    /// Gives a connection the place that its smallest plan earns, unless it has one as good.
    fn get_in_line(&mut self, connection: C) {
        let account = self.accounts.entry(connection).or_default();
        let Some(len) = account.queue.0.iter().map(|plan| plan.len).min() else {
            return;
        };
        if let Some(place) = account.place {
            if place.0 <= len {
                return;
            }
            self.line.remove(&place);
        }

        self.last_turn += 1;
        account.place = Some((len, self.last_turn));
        self.line.insert((len, self.last_turn), connection);
    }

    /// Counts a chunk's body, also one that did not wait here.
    pub(crate) fn on_sent(&mut self, connection: C, bytes: usize, now: Instant) {
        self.change(connection, now, |account| account.sent += bytes as u64);
    }

    /// Takes a receipt for `total` bytes since the connection began.
    pub(crate) fn on_receipt(&mut self, connection: C, total: u64, now: Instant) {
        let mut gained = 0;
        self.owing.remove(&connection);
        self.change(connection, now, |account| {
            let total = total.clamp(account.received, account.sent);
            gained = total - account.received;
            account.received = total;
            account.is_suspended = false;
        });
        self.get_in_line(connection);

        self.sample_bytes += gained;
        let began = *self.sample_began.get_or_insert(now);
        let elapsed = now.saturating_duration_since(began);
        if elapsed >= SAMPLE_PERIOD {
            // After a pause, the bytes belong to the time since the last few periods, not to all
            // of it. That also keeps a long round trip from looking like a slow link.
            let periods = elapsed.div_duration_f64(SAMPLE_PERIOD).min(1.5);
            let carried = (self.sample_bytes as f64 / periods) as u64;
            self.window = (2 * carried).clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
            self.sample_began = Some(now);
            self.sample_bytes = 0;
        } else {
            self.window = self.window.max(self.sample_bytes).min(MAX_WINDOW_BYTES);
        }
    }

    /// Whether chunks are waiting for receipts, so that [`Self::suspend_silent`] has work to do.
    pub(crate) fn is_holding_back(&self) -> bool {
        !self.line.is_empty()
    }

    /// Gives the share of stopped receivers to the others.
    pub(crate) fn suspend_silent(&mut self, now: Instant) {
        // The window bounds how many connections can owe a receipt.
        let silent: Vec<C> = self
            .owing
            .iter()
            .filter(|(_, since)| now.saturating_duration_since(**since) >= SILENCE)
            .map(|(connection, _)| *connection)
            .collect();
        for connection in silent {
            self.change(connection, now, |account| account.is_suspended = true);
        }
    }

    /// Forgets a connection that has ended.
    pub(crate) fn remove(&mut self, connection: C) {
        let Some(account) = self.accounts.remove(&connection) else {
            return;
        };
        self.in_flight -= account.in_flight();
        self.owing.remove(&connection);
        if let Some(place) = account.place {
            self.line.remove(&place);
        }
    }

    fn change(&mut self, connection: C, now: Instant, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(connection).or_default();
        self.in_flight -= account.in_flight();
        change(account);
        self.in_flight += account.in_flight();

        if account.in_flight() == 0 {
            self.owing.remove(&connection);
        } else {
            self.owing.entry(connection).or_insert(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: usize = 64 << 10;

    /// Sends all that is due, and returns who got it.
    fn drain(sender: &mut PacedSender<char>, now: Instant) -> String {
        let mut receivers = String::new();
        while let Some((connection, _)) = sender.pop() {
            receivers.push(connection);
            sender.on_sent(connection, CHUNK, now);
        }
        receivers
    }

    #[test]
    fn plans_take_turns_and_one_that_is_still_arriving_goes_on_where_it_was() {
        let mut queue = ChunkQueue::default();
        queue.push(7, 1 << 20, 3..4);
        queue.push(8, 1 << 20, 0..2);
        queue.push(7, 1 << 20, 4..6);

        let sent = std::iter::from_fn(|| queue.pop()).map(|it| (it.plan, it.number));
        assert!(sent.eq([(7, 3), (8, 0), (7, 4), (8, 1), (7, 5)]));
    }

    #[test]
    fn connections_share_one_window_in_turn_and_a_smaller_plan_goes_first() {
        let mut sender = PacedSender::new();
        let now = Instant::now();
        for connection in ['a', 'b', 'c'] {
            sender.push(connection, 1, 1 << 30, 0..100);
        }
        assert_eq!(drain(&mut sender, now), "ab");

        sender.push('d', 2, 1 << 16, 0..1);
        sender.on_receipt('a', CHUNK as u64, now);
        assert_eq!(drain(&mut sender, now), "d");
        sender.on_receipt('b', CHUNK as u64, now);
        assert_eq!(drain(&mut sender, now), "c");
    }

    #[test]
    fn a_silent_receiver_loses_its_share_until_it_answers() {
        let mut sender = PacedSender::new();
        let start = Instant::now();
        sender.push('a', 1, 1 << 30, 0..100);
        assert_eq!(drain(&mut sender, start), "aa");

        sender.push('b', 1, 1 << 30, 0..100);
        let later = start + SILENCE;
        sender.suspend_silent(later);
        assert_eq!(drain(&mut sender, later), "bb");

        sender.remove('b');
        sender.on_receipt('a', 2 * CHUNK as u64, later);
        assert_eq!(drain(&mut sender, later), "aa");
    }
}
