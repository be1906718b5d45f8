//! What the tasks of a stage are told of one edge: lists of the pieces that they read.
//!
//! A task's own partition is listed in the task. What many tasks need is sent to each host once:
//! the producers' broadcasts, the table of sources, and each selection.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message as _;

use super::messages::check_message_len;
use crate::Result;
use crate::coordinator::core::exchange::Snapshot;
use crate::coordinator::core::peers::Peers;
use crate::mailbox::records::{Input, Inputs, PieceList};
use crate::wire::message::{Body, List, Message};

/// Some partitions of some producers.
pub(super) type Area = (Range<u32>, Range<u32>);

/// Pieces that several tasks read. Each host gets them once.
#[derive(Clone, Debug)]
pub(super) struct SharedList {
    pub(super) id: u32,
    /// An encoded `PieceList`, and the encoded `List` message that ends with those bytes.
    pub(super) pieces: Bytes,
    pub(super) message: Bytes,
}

/// Numbers the shared lists of one query.
#[derive(Debug, Default)]
pub(super) struct ListIds(u32);

impl ListIds {
    /// Encodes a list once, for all the hosts that will get it.
    fn share(&mut self, list: Option<PieceList>) -> Result<Option<SharedList>> {
        let Some(list) = list else {
            return Ok(None);
        };
        let bytes = Bytes::from(list.encode_to_vec());
        let len = bytes.len();
        check_message_len("the list of one task's inputs", len)?;

        let tail = List {
            bytes,
            ..List::default()
        };
        let message = Bytes::from(Message::from(Body::List(tail)).encode_to_vec());
        self.0 += 1;
        Ok(Some(SharedList {
            id: self.0,
            pieces: message.slice(message.len() - len..),
            message,
        }))
    }
}

/// What one task is told of all its edges.
#[derive(Default)]
pub(super) struct TaskLists {
    pub(super) own: Inputs,
    pub(super) shared: Vec<SharedList>,
}

/// One edge as its consumers see it, from when their group is released.
#[derive(Debug)]
pub(super) struct Reading {
    pub(super) snapshot: Arc<Snapshot>,
    /// The producers' stage, as the consumers' plan numbers it.
    from: u32,
    /// The sources that the tasks' own lists leave out, if they do.
    sources: Option<SharedList>,
    broadcasts: Option<SharedList>,
    selected: HashMap<Area, Option<SharedList>>,
}

impl Reading {
    pub(super) fn new(
        snapshot: Arc<Snapshot>,
        from: u32,
        peers: &Peers,
        ids: &mut ListIds,
    ) -> Result<Self> {
        Ok(Self {
            sources: ids.share(snapshot.source_list(from, peers))?,
            broadcasts: ids.share(snapshot.broadcast_list(from, peers))?,
            selected: HashMap::new(),
            snapshot,
            from,
        })
    }

    /// Tells a task of the partition that has its index, which no other task reads.
    pub(super) fn add_partition(&self, task: &mut TaskLists, area: Area, peers: &Peers) {
        let (partitions, producers) = &area;
        let list = match self.sources {
            Some(_) => self.snapshot.bare_list(self.from, partitions, producers),
            None => self.snapshot.list(self.from, partitions, producers, peers),
        };
        task.own.lists.extend(list);
        task.shared.extend(self.sources.clone());
        self.add_input(task, area);
    }

    /// Tells a task of what it has selected. Many may select the same, as when a shuffle is turned
    /// into a broadcast.
    pub(super) fn add_selection(
        &mut self,
        task: &mut TaskLists,
        area: Area,
        peers: &Peers,
        ids: &mut ListIds,
    ) -> Result<()> {
        if !self.selected.contains_key(&area) {
            let list = self.snapshot.list(self.from, &area.0, &area.1, peers);
            self.selected.insert(area.clone(), ids.share(list)?);
        }
        task.shared.extend(self.selected[&area].clone());
        self.add_input(task, area);
        Ok(())
    }

    fn add_input(&self, task: &mut TaskLists, (partitions, producers): Area) {
        task.shared.extend(self.broadcasts.clone());
        task.own.stages.push(Input {
            stage: self.from,
            producers: producers.into(),
            partitions: partitions.into(),
        });
    }
}
