//! Bytes that each host gets once, and keeps under a lease.

use plancast::{Coordinator, Deadline, ErrorKind, Host, Keep, Key, Plan, Query, Round, Writer};
use pyo3::prelude::*;

use crate::buffer::Pieces;
use crate::error::{Result, interruptibly};

/// The session of their keys. Requests have another.
const SESSION: u64 = 2;

pub fn key(origin: u64, id: u64) -> Key {
    Key::new(SESSION, id, 0).with_origin(origin)
}

/// Dropping it ends the lease.
#[pyclass(frozen, module = "plancast._native")]
pub struct Shared {
    key: Key,
    lease: Lease,
}

enum Lease {
    InStore(Writer),
    /// A query for each host, so that the loss of one leaves the others' copies.
    OnHosts(#[expect(dead_code, reason = "they hold the leases")] Vec<Query>),
}

#[pymethods]
impl Shared {
    fn id(&self) -> Option<u64> {
        self.key.query()
    }
}

impl Shared {
    pub fn in_store(py: Python<'_>, writer: &Writer, key: Key, pieces: &Pieces) -> Result<Self> {
        let mut room = interruptibly(py, None, |slice| {
            writer.reserve(key, pieces.len(), Keep::lease(), slice)
        })?;
        py.detach(|| pieces.write_to(&mut room).and_then(|()| room.commit()))?;
        let lease = Lease::InStore(writer.clone());
        Ok(Self { key, lease })
    }

    /// A host that is lost goes without, as tasks pass it over.
    pub fn on_hosts(
        py: Python<'_>,
        coordinator: &Coordinator,
        hosts: impl Iterator<Item = Host> + Send,
        key: Key,
        pieces: &Pieces,
    ) -> Result<Self> {
        let queries = py.detach(|| {
            let plan = Plan::new(&pieces.to_vec()?[..])?;
            let rounds = hosts.map(|host| Round::new(key).readers(host, Keep::lease()));
            let queries = rounds.map(|round| coordinator.dispatch(&plan, round, Deadline::NEVER));
            queries.collect::<plancast::Result<Vec<_>>>()
        })?;

        for query in &queries {
            interruptibly(py, None, |slice| match query.wait_published(slice) {
                Err(error) if error.kind() == ErrorKind::Unreachable => Ok(()),
                result => result,
            })?;
        }
        let lease = Lease::OnHosts(queries);
        Ok(Self { key, lease })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Lease::InStore(writer) = &self.lease {
            // It fails only if the store is gone, or in a forked child.
            let _ = writer.end_lease(self.key);
        }
    }
}
