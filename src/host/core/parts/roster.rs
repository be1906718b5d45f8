//! Which slot each worker is in.

use std::collections::HashMap;

use crate::host::machine::Machine;
use crate::store::InboxState;

/// A cache of the store's inboxes. Nothing rings when a worker comes or goes, so every answer is
/// checked, and a miss reads all the slots, once in a pass at most.
#[derive(Debug, Default)]
pub(crate) struct Roster {
    slots: HashMap<u32, usize>,
    is_fresh: bool,
}

impl Roster {
    /// Lets the next miss read the slots again.
    pub(crate) fn begin_pass(&mut self) {
        self.is_fresh = false;
    }

    /// Reads the slots, and returns each worker with its own.
    pub(crate) fn refresh(&mut self, machine: &impl Machine) -> Vec<(u32, usize)> {
        let workers = machine.workers();
        self.slots.clear();
        self.slots.extend(workers.iter().copied());
        self.is_fresh = true;
        workers
    }

    /// The slot and the state of a worker's inbox, or `None` if it has none open.
    pub(crate) fn find(
        &mut self,
        machine: &impl Machine,
        worker: u32,
    ) -> Option<(usize, InboxState)> {
        let found = self.check(machine, worker);
        if found.is_some() || self.is_fresh {
            return found;
        }

        self.refresh(machine);
        self.check(machine, worker)
    }

    fn check(&self, machine: &impl Machine, worker: u32) -> Option<(usize, InboxState)> {
        let slot = *self.slots.get(&worker)?;
        Some((slot, machine.inbox(slot, worker)?))
    }
}
