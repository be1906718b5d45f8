//! Connections that keep bytes in order, delay them, and can be cut.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::Peer;

/// Too short a pause to be taken for silence.
const DRIP: Duration = Duration::from_millis(50);

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum End {
    Coordinator { number: usize, host: usize },
    Writer { host: usize, peer: Peer },
}

impl End {
    pub(super) fn is_writer_of(self, wanted: usize) -> bool {
        matches!(self, Self::Writer { host, .. } if host == wanted)
    }
}

#[derive(Debug)]
pub(super) enum Arrival {
    Bytes(Vec<u8>),
    /// This end learns that the connection is gone.
    Closed,
}

#[derive(Debug)]
struct Socket {
    /// `None` once the connection has been cut, or if it never got through.
    other: Option<End>,
    /// When the last thing that was sent to this end arrives.
    busy_until: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Network {
    sockets: BTreeMap<End, Socket>,
    in_flight: BTreeMap<(Instant, u64), (End, Arrival)>,
    last_serial: u64,
    /// The most that a delivery to or from each host is delayed.
    pub(super) latencies: Vec<Duration>,
    /// Hosts that send other writers only this many bytes in each [`DRIP`].
    pub(super) trickles: BTreeMap<usize, usize>,
}

impl Network {
    pub(super) fn is_open(&self, end: End) -> bool {
        self.sockets.contains_key(&end)
    }

    /// Without an `other`, it is a connection whose packets are dropped.
    pub(super) fn open(&mut self, end: End, other: Option<End>, now: Instant) {
        self.sockets.insert(
            end,
            Socket {
                other,
                busy_until: now,
            },
        );
        if let Some(other) = other {
            let socket = Socket {
                other: Some(end),
                busy_until: now,
            };
            self.sockets.insert(other, socket);
        }
    }

    /// Sends `bytes` in two pieces, cut anywhere.
    pub(super) fn send(&mut self, from: End, mut bytes: Vec<u8>, rng: &mut Rng, now: Instant) {
        let Some(to) = self.sockets[&from].other else {
            return;
        };
        if let (End::Writer { host, .. }, End::Writer { .. }) = (from, to)
            && let Some(&drop_len) = self.trickles.get(&host)
        {
            for piece in bytes.chunks(drop_len) {
                let next = self.sockets[&to].busy_until.max(now) + DRIP;
                self.post(to, Arrival::Bytes(piece.into()), rng, next);
            }
            return;
        }

        if rng.u8(..4) == 0 {
            let rest = bytes.split_off(rng.usize(..=bytes.len()));
            self.post(to, Arrival::Bytes(bytes), rng, now);
            bytes = rest;
        }
        self.post(to, Arrival::Bytes(bytes), rng, now);
    }

    /// Has a connection that got nowhere fail after a moment.
    pub(super) fn refuse(&mut self, end: End, rng: &mut Rng, now: Instant) {
        self.open(end, None, now);
        self.post(end, Arrival::Closed, rng, now);
    }

    /// Closes one end. The other gets what was sent, and then learns of it.
    pub(super) fn close(&mut self, end: End, rng: &mut Rng, now: Instant) {
        let Some(socket) = self.sockets.remove(&end) else {
            return;
        };
        self.in_flight.retain(|_, (to, _)| *to != end);

        if let Some(other) = socket.other {
            self.sockets.get_mut(&other).unwrap().other = None;
            self.post(other, Arrival::Closed, rng, now);
        }
    }

    /// Cuts a connection. What is on its way is lost, and each end finds out in its own time.
    pub(super) fn cut(&mut self, end: End, rng: &mut Rng, now: Instant) {
        let Some(other) = self.sockets.get(&end).and_then(|socket| socket.other) else {
            return;
        };
        self.in_flight
            .retain(|_, (to, _)| ![end, other].contains(to));

        for side in [end, other] {
            self.sockets.get_mut(&side).unwrap().other = None;
            let noticed = now + Duration::from_millis(rng.u64(..50));
            self.post(side, Arrival::Closed, rng, noticed);
        }
    }

    /// Whether some end has yet to learn that its connection is gone.
    pub(super) fn has_cut_connections(&self) -> bool {
        self.sockets.values().any(|socket| socket.other.is_none())
    }

    pub(super) fn ends(&self) -> Vec<End> {
        self.sockets.keys().copied().collect()
    }

    pub(super) fn next_at(&self) -> Option<Instant> {
        self.in_flight.keys().next().map(|(at, _)| *at)
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<(End, Arrival)> {
        let first = self.in_flight.first_entry()?;
        (first.key().0 <= now).then(|| first.remove())
    }

    fn post(&mut self, to: End, arrival: Arrival, rng: &mut Rng, now: Instant) {
        let (End::Coordinator { host, .. } | End::Writer { host, .. }) = to;
        let delay = self.latencies[host].mul_f32(rng.f32());

        let socket = self.sockets.get_mut(&to).unwrap();
        socket.busy_until = socket.busy_until.max(now + delay);
        self.last_serial += 1;
        self.in_flight
            .insert((socket.busy_until, self.last_serial), (to, arrival));
    }
}
