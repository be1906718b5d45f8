//! Packs tasks into the messages that carry them to their hosts.

use std::collections::BTreeMap;

use prost::Message as _;

use super::reading::SharedList;
use crate::Result;
use crate::coordinator::host::Host;
use crate::error::error;
use crate::wire::frame::MAX_CONTROL_BYTES;
use crate::wire::message::{self, Gang, Pool, Tasks};

/// A message takes no more tasks than this, and no more bytes unless they are one task's. So none
/// takes a writer long to read.
const TASKS_PER_MESSAGE: usize = 1024;
const BYTES_PER_MESSAGE: usize = 1 << 20;
/// Room for the fields around the part of a message that is measured.
const MESSAGE_MARGIN: usize = 1024;

/// Who may take a task on its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Takers {
    Worker(u32),
    /// One of the round's sets of workers.
    Set(usize),
    /// The same, as the host's share of a pool.
    PoolSet(usize),
}

/// A task whose host has been chosen.
#[derive(Clone, Copy, Debug)]
pub(super) struct Routed {
    pub(super) task: usize,
    pub(super) host: Host,
    pub(super) takers: Takers,
}

/// A `Tasks` that is still taking tasks.
#[derive(Debug)]
pub(super) struct Parcel {
    pub(super) host: Host,
    pub(super) message: Tasks,
    /// The lists that its tasks share. One can be here several times.
    pub(super) lists: Vec<SharedList>,
    /// The position of each set among the message's pools.
    pools: BTreeMap<Takers, u32>,
    bytes: usize,
}

impl Parcel {
    pub(super) fn new(host: Host, first: u32, gang: Option<Gang>) -> Self {
        Self {
            host,
            message: Tasks {
                first,
                gang,
                ..Tasks::default()
            },
            lists: Vec::new(),
            pools: BTreeMap::new(),
            bytes: 0,
        }
    }

    pub(super) fn has_room_for(&self, host: Host, gang: Option<Gang>, bytes: usize) -> bool {
        let number = |gang: Option<Gang>| gang.map(|gang| gang.number);
        (host, number(gang)) == (self.host, number(self.message.gang))
            && self.message.tasks.len() < TASKS_PER_MESSAGE
            && self.bytes + bytes <= BYTES_PER_MESSAGE
    }

    /// `sets` are the round's sets of workers.
    pub(super) fn add(&mut self, mut task: message::Task, takers: Takers, sets: &[Vec<u32>]) {
        match takers {
            Takers::Worker(worker) => task.worker = worker,
            Takers::Set(set) | Takers::PoolSet(set) => {
                let position = *self.pools.entry(takers).or_insert_with(|| {
                    self.bytes += size_of_val(&sets[set][..]);
                    self.message.pools.push(Pool {
                        workers: sets[set].clone(),
                        is_movable: matches!(takers, Takers::PoolSet(_)),
                    });
                    self.message.pools.len() as u32 - 1
                });
                task.pool = Some(position);
            }
        }
        self.bytes += task.encoded_len();
        self.message.tasks.push(task);
    }

    pub(super) fn check_len(&self) -> Result<()> {
        check_message_len("one task with the list of its inputs", self.bytes)
    }
}

pub(super) fn check_message_len(what: &str, len: usize) -> Result<()> {
    if len + MESSAGE_MARGIN > MAX_CONTROL_BYTES {
        return Err(error!(
            TooLarge,
            "{what} takes {len} bytes, and a message holds {MAX_CONTROL_BYTES}; use fewer stages, \
             producers or partitions"
        ));
    }
    Ok(())
}
