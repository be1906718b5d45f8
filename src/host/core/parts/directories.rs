//! How long each query's mailboxes stay: while the query is open, or any of its edges is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::ids::Peer;
use crate::Result;
use crate::host::machine::Machine;
use crate::wire::message::{Discard, Mailboxes};

#[derive(Debug)]
struct Directory {
    is_query_open: bool,
    /// Producer and consumer of the edges that outlive the query.
    kept: BTreeSet<[u32; 2]>,
}

/// By coordinator and ticket, so that a coordinator can discard only its own.
#[derive(Debug, Default)]
pub(crate) struct Directories(BTreeMap<(Peer, u64), Directory>);

impl Directories {
    pub(crate) fn create(
        &mut self,
        machine: &mut impl Machine,
        peer: Peer,
        ticket: u64,
        mailboxes: &Mailboxes,
    ) -> Result<PathBuf> {
        let path = machine.create_dir(ticket)?;

        let (kept, _) = mailboxes.kept.as_chunks();
        let directory = Directory {
            is_query_open: true,
            kept: kept.iter().copied().collect(),
        };
        self.0.insert((peer, ticket), directory);
        Ok(path)
    }

    pub(crate) fn on_query_ended(&mut self, machine: &mut impl Machine, peer: Peer, ticket: u64) {
        if let Some(directory) = self.0.get_mut(&(peer, ticket)) {
            directory.is_query_open = false;
            self.remove_if_unwanted(machine, peer, ticket);
        }
    }

    pub(crate) fn discard(&mut self, machine: &mut impl Machine, peer: Peer, edge: Discard) {
        // The coordinator may not have heard yet that the query was refused, or has ended.
        let Some(directory) = self.0.get_mut(&(peer, edge.ticket)) else {
            return;
        };
        directory.kept.remove(&[edge.from, edge.to]);

        if !self.remove_if_unwanted(machine, peer, edge.ticket) {
            machine.discard_edge(edge.ticket, edge.from, edge.to);
        }
    }

    /// Removes all that a coordinator has kept.
    pub(crate) fn remove_all(&mut self, machine: &mut impl Machine, peer: Peer) {
        while let Some((&key, _)) = self.0.range((peer, 0)..=(peer, u64::MAX)).next() {
            self.0.remove(&key);
            machine.remove_dir(key.1);
        }
    }

    fn remove_if_unwanted(&mut self, machine: &mut impl Machine, peer: Peer, ticket: u64) -> bool {
        let directory = &self.0[&(peer, ticket)];
        if directory.is_query_open || !directory.kept.is_empty() {
            return false;
        }

        self.0.remove(&(peer, ticket));
        machine.remove_dir(ticket);
        true
    }
}
