//! Keeps large plans from filling the queue of a link that many connections share.
//!
//! Bytes that sit in a hundred socket buffers delay every small message behind them, and no socket
//! knows of the others. So receivers send receipts for chunks, and a sender keeps the bytes without
//! a receipt, over all its connections, within what the link carries in about 20 ms.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// A receiver lets this much gather before it sends a receipt, so a small plan costs none.
const RECEIPT_BYTES: u64 = 16 << 10;

const MIN_WINDOW_BYTES: u64 = 128 << 10;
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

#[derive(Debug, Default)]
struct Account {
    sent: u64,
    received: u64,
    /// Its key in `Pacer::line`.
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

/// The sender's side. `C` names a connection.
#[derive(Debug)]
pub(crate) struct Pacer<C> {
    accounts: BTreeMap<C, Account>,
    /// Connections with a chunk to send: those of smaller plans first, and then in turn.
    line: BTreeMap<(u64, u64), C>,
    last_turn: u64,
    /// Connections with bytes in flight, and since when each has owed a receipt.
    owing: BTreeMap<C, Instant>,
    /// Suspended connections that have a chunk to send.
    sidelined: BTreeSet<C>,
    in_flight: u64,
    window: u64,
    sample_began: Option<Instant>,
    sample_bytes: u64,
}

impl<C: Copy + Ord> Pacer<C> {
    pub(crate) fn new() -> Self {
        Self {
            accounts: BTreeMap::new(),
            line: BTreeMap::new(),
            last_turn: 0,
            owing: BTreeMap::new(),
            sidelined: BTreeSet::new(),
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

    /// Puts a connection in line to send a chunk of a plan of `plan_len` bytes.
    pub(crate) fn request(&mut self, connection: C, plan_len: u64) {
        let account = self.accounts.entry(connection).or_default();
        if let Some(place) = account.place {
            if place.0 <= plan_len {
                return;
            }
            self.line.remove(&place);
        }

        self.last_turn += 1;
        account.place = Some((plan_len, self.last_turn));
        self.line.insert((plan_len, self.last_turn), connection);
    }

    /// The connection that may send one chunk now. It then reports that, and asks again.
    pub(crate) fn grant(&mut self) -> Option<C> {
        while self.in_flight < self.window {
            let (_, connection) = self.line.pop_first()?;
            let account = self.accounts.entry(connection).or_default();
            account.place = None;
            if !account.is_suspended {
                return Some(connection);
            }
            self.sidelined.insert(connection);
        }
        None
    }

    /// Counts a chunk's body, also one that was sent without a grant.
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
        if self.sidelined.remove(&connection) {
            self.request(connection, u64::MAX);
        }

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
        self.sidelined.remove(&connection);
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

    /// Sends for each grant, and returns who got them.
    fn drain(pacer: &mut Pacer<char>, now: Instant) -> String {
        let mut granted = String::new();
        while let Some(connection) = pacer.grant() {
            granted.push(connection);
            pacer.on_sent(connection, CHUNK, now);
            pacer.request(connection, 1 << 30);
        }
        granted
    }

    #[test]
    fn connections_share_one_window_in_turn_and_a_smaller_plan_goes_first() {
        let mut pacer = Pacer::new();
        let now = Instant::now();
        for connection in ['a', 'b', 'c'] {
            pacer.request(connection, 1 << 30);
        }
        assert_eq!(drain(&mut pacer, now), "ab");

        pacer.request('d', 1 << 20);
        pacer.on_receipt('a', CHUNK as u64, now);
        assert_eq!(drain(&mut pacer, now), "d");
        pacer.on_receipt('b', CHUNK as u64, now);
        assert_eq!(drain(&mut pacer, now), "c");
    }

    #[test]
    fn a_silent_receiver_loses_its_share_until_it_answers() {
        let mut pacer = Pacer::new();
        let start = Instant::now();
        pacer.request('a', 1 << 30);
        assert_eq!(drain(&mut pacer, start), "aa");

        pacer.request('b', 1 << 30);
        let later = start + SILENCE;
        pacer.suspend_silent(later);
        assert_eq!(drain(&mut pacer, later), "bb");

        pacer.remove('b');
        pacer.on_receipt('a', 2 * CHUNK as u64, later);
        assert_eq!(drain(&mut pacer, later), "aa");
    }
}
