//! Asks a host for a task's pieces there before they are opened.
//!
//! Opening one piece asks for its first chunk and, in the same write, for those of the pieces that
//! follow on that host, within a budget. So small pieces take no round trip of their own.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::connection::Connection;
use super::piece::{RemotePiece, Requests, Window};
use super::pool;
use super::stop::Stop;
use crate::Result;
use crate::mailbox::catalog::Mailbox;
use crate::mailbox::protocol::ReadRequest;
use crate::mailbox::records::Piece;
use crate::net::ClientSecrets;
use crate::sys::sync::unpoisoned;

/// How much may be asked for, from all hosts, of pieces that nobody has opened.
const SHARED_BUDGET_BYTES: u64 = 4 << 20;
/// The bounds of one host's part of that.
const MIN_BUDGET_BYTES: u64 = 16 << 10;
const MAX_BUDGET_BYTES: u64 = 1 << 20;
/// What a request takes beside the bytes that it asks for.
const REQUEST_COST_BYTES: u64 = 256;

/// Names a piece of one input: its mailbox's place in the catalog, and its own in the mailbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::mailbox) struct PieceKey {
    pub(in crate::mailbox) mailbox: usize,
    slot: usize,
}

/// The pieces of the catalog's mailbox at `position`, in the order of reading.
pub(in crate::mailbox) fn keyed_pieces(
    position: usize,
    mailbox: &Mailbox,
) -> impl Iterator<Item = (PieceKey, Piece)> + use<> {
    mailbox.pieces().enumerate().map(move |(slot, piece)| {
        let key = PieceKey {
            mailbox: position,
            slot,
        };
        (key, piece)
    })
}

/// The state of one task's input from one stage.
#[derive(Default)]
pub(in crate::mailbox) struct Prefetch {
    /// By position in the round's addresses. It is filled when the first piece is opened.
    hosts: Mutex<HashMap<u32, HostQueue>>,
    window: Window,
}

#[derive(Default)]
struct HostQueue {
    unasked: BTreeMap<PieceKey, Piece>,
    /// Pieces that nobody has opened, but whose first chunks have been asked for.
    asked: HashMap<PieceKey, Requests>,
    asked_cost: u64,
    /// What they were asked on, and with.
    connection: Option<(Arc<Connection>, ClientSecrets)>,
}

/// Where and how a piece is to be read.
pub(in crate::mailbox) struct Route<'a> {
    /// All of the input's.
    pub(in crate::mailbox) mailboxes: &'a [Mailbox],
    pub(in crate::mailbox) address: &'a str,
    pub(in crate::mailbox) secrets: ClientSecrets,
}

impl Prefetch {
    /// Starts to read a piece. It does not wait.
    pub(in crate::mailbox) fn open(
        &self,
        route: &Route<'_>,
        key: PieceKey,
        piece: &Piece,
        stop: &Stop,
    ) -> Result<RemotePiece> {
        let mut hosts = unpoisoned(self.hosts.lock());
        if hosts.is_empty() {
            *hosts = group_by_host(route.mailboxes);
        }
        let budget = SHARED_BUDGET_BYTES / hosts.len().max(1) as u64;
        let budget = budget.clamp(MIN_BUDGET_BYTES, MAX_BUDGET_BYTES);

        let host = hosts.entry(route.mailboxes[key.mailbox].host).or_default();
        let connection = host.connect(route)?;
        let window = self.window.clone();
        let ask = |key: PieceKey, piece: &Piece, bytes: u64| {
            let first = first_request(&route.mailboxes[key.mailbox], piece);
            let mut requests = Requests::new(first, piece.stored_len());
            requests.ask(&connection, bytes);
            requests
        };

        let prefetched = host.take(key);
        let mut must_send = prefetched.is_none();
        let requests = prefetched.unwrap_or_else(|| ask(key, piece, window.chunk_bytes()));

        // Waiting until half of the budget is free makes requests leave many at a time.
        if host.asked_cost <= budget / 2 {
            while host.asked_cost < budget
                && let Some((key, piece)) = host.pop_unasked_after(key)
            {
                let requests = ask(key, &piece, window.chunk_bytes().min(budget));
                host.asked_cost += cost(&requests);
                host.asked.insert(key, requests);
                must_send = true;
            }
        }
        drop(hosts);

        if must_send {
            connection.send();
        }
        Ok(RemotePiece::new(connection, requests, window, stop.clone()))
    }
}

impl HostQueue {
    fn connect(&mut self, route: &Route<'_>) -> Result<Arc<Connection>> {
        if let Some((connection, secrets)) = &self.connection
            && *secrets == route.secrets
        {
            return Ok(Arc::clone(connection));
        }

        // What other credentials were given, or refused, says nothing about these.
        self.asked.clear();
        self.asked_cost = 0;
        let connection = pool::connection(route.address, &route.secrets)?;
        self.connection = Some((Arc::clone(&connection), route.secrets.clone()));
        Ok(connection)
    }

    /// Removes a piece that is being opened. Returns its requests, if it has any.
    fn take(&mut self, key: PieceKey) -> Option<Requests> {
        self.unasked.remove(&key);
        let requests = self.asked.remove(&key)?;
        self.asked_cost -= cost(&requests);
        Some(requests)
    }

    /// After the last piece comes the first, for programs that begin in the middle.
    fn pop_unasked_after(&mut self, key: PieceKey) -> Option<(PieceKey, Piece)> {
        match self.unasked.range(key..).next() {
            Some((&next, _)) => self.unasked.remove_entry(&next),
            None => self.unasked.pop_first(),
        }
    }
}

fn cost(requests: &Requests) -> u64 {
    requests.asked_bytes() + REQUEST_COST_BYTES
}

fn group_by_host(mailboxes: &[Mailbox]) -> HashMap<u32, HostQueue> {
    let mut hosts = HashMap::<_, HostQueue>::new();
    for (position, mailbox) in mailboxes.iter().enumerate() {
        let host = hosts.entry(mailbox.host).or_default();
        host.unasked.extend(keyed_pieces(position, mailbox));
    }
    hosts
}

fn first_request(mailbox: &Mailbox, piece: &Piece) -> ReadRequest {
    ReadRequest {
        ticket: mailbox.ticket,
        output: mailbox.id.output(),
        len: 0,
        locator: piece.locator,
        position: 0,
    }
}
