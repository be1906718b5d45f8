//! The connections that a process keeps: one for each writer and set of credentials.
//!
//! They belong to the process and not to a `Fetcher`, as many programs make one for each task.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::connection::Connection;
use crate::Result;
use crate::net::{Address, ClientSecrets};
use crate::sys::fork::{ForkGuard, without_fork};
use crate::sys::sync::unpoisoned;

/// With more than this many, the one that has been unused for longest makes way for a new one.
const MAX_CONNECTIONS: usize = 256;
/// By then the writer has closed its end.
const MAX_IDLE: Duration = crate::mailbox::protocol::IDLE_TIMEOUT;

/// Locked only while no thread can fork, so a child never finds it locked.
static POOL: Mutex<Option<Pool>> = Mutex::new(None);

struct Pool {
    by_address: HashMap<String, Vec<Entry>>,
    fork: ForkGuard,
}

struct Entry {
    secrets: ClientSecrets,
    connection: Arc<Connection>,
    used_at: Instant,
}

/// The process's connection to the writer at `address`. It is dialled when it is first used.
pub(super) fn connection(address: &str, secrets: &ClientSecrets) -> Result<Arc<Connection>> {
    without_fork(|| {
        let mut slot = unpoisoned(POOL.lock());
        let pool = match &mut *slot {
            Some(pool) if !pool.fork.inherited() => pool,
            // A child only closes its copies of the descriptors, which tells the writers nothing.
            slot => slot.insert(Pool {
                by_address: HashMap::new(),
                fork: ForkGuard::new()?,
            }),
        };
        pool.connection(address, secrets)
    })
}

impl Pool {
    fn connection(&mut self, address: &str, secrets: &ClientSecrets) -> Result<Arc<Connection>> {
        let mut entries = self.by_address.get_mut(address).into_iter().flatten();
        if let Some(entry) = entries.find(|entry| entry.secrets == *secrets) {
            entry.used_at = Instant::now();
            return Ok(Arc::clone(&entry.connection));
        }

        let connection = Connection::new(Address::parse(address)?, secrets.to_credentials());
        self.make_room();
        let entries = self.by_address.entry(address.into()).or_default();
        entries.push(Entry {
            secrets: secrets.clone(),
            connection: Arc::clone(&connection),
            used_at: Instant::now(),
        });
        Ok(connection)
    }

    /// A connection that is forgotten here stays open for those who still read from it.
    fn make_room(&mut self) {
        let times = self.by_address.values().flatten();
        let times: Vec<_> = times.map(|entry| entry.used_at).collect();
        let evicted = if times.len() >= MAX_CONNECTIONS {
            times.into_iter().min()
        } else {
            None
        };

        self.by_address.retain(|_, entries| {
            entries.retain(|entry| {
                entry.used_at.elapsed() < MAX_IDLE && Some(entry.used_at) != evicted
            });
            !entries.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Credentials;

    fn empty() -> Pool {
        Pool {
            by_address: HashMap::new(),
            fork: ForkGuard::new().unwrap(),
        }
    }

    #[test]
    fn a_connection_is_shared_only_for_one_address_and_equal_credentials() {
        let mut pool = empty();
        let mut get = |address, token: &str| {
            let credentials = Credentials::new()
                .token(token.repeat(3).as_bytes())
                .unwrap();
            pool.connection(address, &ClientSecrets::of(&credentials).unwrap())
                .unwrap()
        };

        let first = get("/a", "secret");
        assert!(!Arc::ptr_eq(&first, &get("/a", "a guess")));
        assert!(!Arc::ptr_eq(&first, &get("/b", "secret")));
        assert!(Arc::ptr_eq(&first, &get("/a", "secret")));
    }

    #[test]
    fn the_pool_stays_within_its_bound() {
        let mut pool = empty();
        for host in 0..MAX_CONNECTIONS + 10 {
            pool.connection(
                &format!("/{host}"),
                &ClientSecrets::of(&Credentials::new()).unwrap(),
            )
            .unwrap();
        }
        assert!(pool.by_address.len() <= MAX_CONNECTIONS);
        assert!(!pool.by_address.contains_key("/0"));
    }
}
