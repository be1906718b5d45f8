//! The files that producers leave on their hosts.
//!
//! Ownership says how long they stay. An exchange and each reader's snapshot share an output, and
//! all the outputs of an edge on one host share their [`EdgeFiles`] with the query that writes
//! there. Whoever drops the last share has the host told.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::coordinator::core::peers::{ConnectionId, Peers};
use crate::coordinator::host::Host;
use crate::mailbox::records::{BROADCAST, Commit, Piece};
use crate::wire::message::{Body, Discard};

/// Keeps a `Discard` under a megabyte, at ten bytes or less for each file.
const FILES_PER_DISCARD: usize = 100_000;

/// One edge's part of one round's directory on one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EdgePath {
    /// A writer removes a coordinator's files when this connection ends.
    pub(crate) connection: ConnectionId,
    pub(crate) ticket: u64,
    pub(crate) from: u32,
    pub(crate) to: u32,
}

/// A file's producer and attempt.
type FileName = [u32; 2];

/// Keeps an edge's files on a host, whether or not their producers succeeded.
#[derive(Debug)]
pub(crate) struct EdgeFiles {
    pub(crate) path: EdgePath,
    dropped: Sender<(EdgePath, Option<FileName>)>,
}

impl EdgeFiles {
    pub(crate) fn discard(&self, producer: u32, attempt: u32) {
        // The receiver goes only with the coordinator, whose files go with its connections.
        let _ = self.dropped.send((self.path, Some([producer, attempt])));
    }
}

impl Drop for EdgeFiles {
    fn drop(&mut self) {
        let _ = self.dropped.send((self.path, None));
    }
}

/// What one attempt of one producer committed to one edge.
#[derive(Debug)]
pub(crate) struct Committed {
    pub(crate) files: Arc<EdgeFiles>,
    pub(crate) producer: u32,
    pub(crate) attempt: u32,
    pub(crate) digest: u64,
    /// In ascending order of partition.
    pub(crate) pieces: Vec<Piece>,
    pub(crate) broadcast: Option<Piece>,
    /// Relaxed: it is used only under the coordinator's lock.
    is_unreadable: AtomicBool,
}

impl Committed {
    /// `None` unless the commit's pieces are in order, and among these `partitions`.
    pub(crate) fn new(
        files: &Arc<EdgeFiles>,
        producer: u32,
        attempt: u32,
        commit: &Commit,
        partitions: u32,
    ) -> Option<Self> {
        let mut pieces = Piece::unpack(&commit.pieces)?;
        let broadcast = pieces.pop_if(|piece| piece.partition == BROADCAST);

        let is_sound = pieces.is_sorted_by(|a, b| a.partition < b.partition)
            && pieces.last().is_none_or(|last| last.partition < partitions);
        is_sound.then(|| Self {
            files: Arc::clone(files),
            producer,
            attempt,
            digest: commit.digest,
            pieces,
            broadcast,
            is_unreadable: AtomicBool::new(false),
        })
    }

    pub(crate) fn host(&self) -> Host {
        self.files.path.connection.host
    }

    pub(crate) fn is_lost(&self, peers: &Peers) -> bool {
        self.is_unreadable.load(Relaxed) || !peers.is_current(self.files.path.connection)
    }

    pub(crate) fn mark_unreadable(&self) {
        self.is_unreadable.store(true, Relaxed);
    }
}

impl Drop for Committed {
    fn drop(&mut self) {
        self.files.discard(self.producer, self.attempt);
    }
}

/// Hears of the files that nothing keeps any more.
#[derive(Debug)]
pub(crate) struct Discards {
    sender: Sender<(EdgePath, Option<FileName>)>,
    dropped: Receiver<(EdgePath, Option<FileName>)>,
}

impl Discards {
    pub(crate) fn new() -> Self {
        let (sender, dropped) = channel();
        Self { sender, dropped }
    }

    pub(crate) fn keep(&self, path: EdgePath) -> Arc<EdgeFiles> {
        let dropped = self.sender.clone();
        Arc::new(EdgeFiles { path, dropped })
    }

    /// Tells hosts of all that has been dropped since the last call.
    pub(crate) fn send(&self, peers: &mut Peers) {
        let mut edges = BTreeSet::new();
        let mut files: BTreeMap<EdgePath, Vec<FileName>> = BTreeMap::new();
        for (path, name) in self.dropped.try_iter() {
            match name {
                Some(name) => files.entry(path).or_default().push(name),
                None => _ = edges.insert(path),
            }
        }

        // An edge that goes whole takes its files with it.
        let single = files.iter().filter(|(path, _)| !edges.contains(path));
        let single = single.flat_map(|(path, names)| {
            let chunks = names.chunks(FILES_PER_DISCARD);
            chunks.map(move |names| (path, names.concat()))
        });
        let whole = edges.iter().map(|path| (path, Vec::new()));

        for (path, outputs) in single.chain(whole) {
            if peers.is_current(path.connection) {
                let discard = Discard {
                    ticket: path.ticket,
                    from: path.from,
                    to: path.to,
                    outputs,
                };
                peers.send(path.connection.host, Body::Discard(discard));
            }
        }
    }
}
