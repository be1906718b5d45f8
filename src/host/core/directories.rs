//! How long each query's mailboxes stay: while the query is open, or any of its edges is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::connections::Peer;
use crate::Result;
use crate::mailbox::Spool;
use crate::wire::message::{Discard, Mailboxes};

/// Where the mailboxes are, by their queries' tickets. Removing them is done bit by bit.
pub(crate) trait Disk {
    fn create(&mut self, ticket: u64) -> Result<PathBuf>;
    fn discard(&mut self, files: &Discard);
    fn remove(&mut self, ticket: u64);
    fn remove_some(&mut self);
    fn is_removing(&self) -> bool;
}

impl Disk for Spool {
    fn create(&mut self, ticket: u64) -> Result<PathBuf> {
        self.create(ticket)
    }

    fn discard(&mut self, files: &Discard) {
        let (pairs, _) = files.outputs.as_chunks();
        let outputs = Vec::from_iter(pairs.iter().map(|&[producer, attempt]| (producer, attempt)));
        self.discard(files.ticket, files.from, files.to, &outputs);
    }

    fn remove(&mut self, ticket: u64) {
        self.remove(ticket);
    }

    fn remove_some(&mut self) {
        self.step();
    }

    fn is_removing(&self) -> bool {
        self.has_work()
    }
}

#[derive(Debug)]
struct Directory {
    is_query_open: bool,
    /// Producer and consumer of the edges that outlive the query.
    kept: BTreeSet<[u32; 2]>,
}

#[derive(Debug)]
pub(crate) struct Directories<D> {
    pub(crate) disk: D,
    /// By coordinator and ticket, so that a coordinator can discard only its own.
    by_ticket: BTreeMap<(Peer, u64), Directory>,
}

impl<D: Disk> Directories<D> {
    pub(super) fn new(disk: D) -> Self {
        Self {
            disk,
            by_ticket: BTreeMap::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_ticket.is_empty()
    }

    pub(super) fn create(
        &mut self,
        peer: Peer,
        ticket: u64,
        mailboxes: &Mailboxes,
    ) -> Result<PathBuf> {
        let path = self.disk.create(ticket)?;

        let (kept, _) = mailboxes.kept.as_chunks();
        let directory = Directory {
            is_query_open: true,
            kept: kept.iter().copied().collect(),
        };
        self.by_ticket.insert((peer, ticket), directory);
        Ok(path)
    }

    pub(super) fn on_query_ended(&mut self, peer: Peer, ticket: u64) {
        if let Some(directory) = self.by_ticket.get_mut(&(peer, ticket)) {
            directory.is_query_open = false;
            self.remove_if_unwanted(peer, ticket);
        }
    }

    pub(super) fn discard(&mut self, peer: Peer, files: &Discard) {
        // The coordinator may not have heard yet that the query was refused, or has ended.
        let Some(directory) = self.by_ticket.get_mut(&(peer, files.ticket)) else {
            return;
        };
        if files.outputs.is_empty() {
            directory.kept.remove(&[files.from, files.to]);
        }

        if !self.remove_if_unwanted(peer, files.ticket) {
            self.disk.discard(files);
        }
    }

    /// Removes all that a coordinator has kept.
    pub(super) fn remove_all(&mut self, peer: Peer) {
        while let Some((&key, _)) = self.by_ticket.range((peer, 0)..=(peer, u64::MAX)).next() {
            self.by_ticket.remove(&key);
            self.disk.remove(key.1);
        }
    }

    fn remove_if_unwanted(&mut self, peer: Peer, ticket: u64) -> bool {
        let directory = &self.by_ticket[&(peer, ticket)];
        if directory.is_query_open || !directory.kept.is_empty() {
            return false;
        }

        self.by_ticket.remove(&(peer, ticket));
        self.disk.remove(ticket);
        true
    }
}
