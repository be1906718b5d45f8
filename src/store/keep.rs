use std::time::Duration;

use super::format::EntryWord;
use crate::Result;
use crate::error::error;

/// How long an entry stays, and what to do if the store is full.
///
/// ```
/// use std::time::Duration;
/// use plancast::Keep;
///
/// let for_sixteen = Keep::claims(16).ttl(Duration::from_secs(30));
/// let for_these_three = Keep::named([4, 5, 9]).wait_for_space();
/// let until_i_say_so = Keep::lease();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Keep {
    pub(crate) claims: u32,
    pub(crate) names: Vec<u32>,
    pub(super) flags: u64,
    pub(crate) ttl: Option<Duration>,
    pub(crate) wait_for_space: bool,
}

impl Keep {
    /// Longer than any wait for a reader to start, and short enough that a lost one costs little.
    const DEFAULT_TTL: Duration = Duration::from_secs(600);

    /// Until `readers` views have been taken and released. The entry outlives its writer.
    #[inline]
    pub fn claims(readers: u32) -> Self {
        Self {
            claims: readers,
            names: Vec::new(),
            flags: 0,
            ttl: Some(Self::DEFAULT_TTL),
            wait_for_space: false,
        }
    }

    /// Until each of these [named readers](crate::Store::named_reader) has taken and released one
    /// view. Names are below the store's number of slots. The entry outlives its writer.
    pub fn named(readers: impl IntoIterator<Item = u32>) -> Self {
        Self {
            names: readers.into_iter().collect(),
            flags: EntryWord::NAMED,
            ..Self::claims(0)
        }
    }

    /// For any number of views, until [`Writer::end_lease`](crate::Writer::end_lease), or until the
    /// writer is dropped or dies. It has no time to live unless one is given.
    ///
    /// ```
    /// # use plancast::{ErrorKind, Keep, Key};
    /// # let dir = tempfile::tempdir_in("/dev/shm")?;
    /// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
    /// # let timeout = std::time::Duration::from_secs(30);
    /// # let (writer, reader, key) = (store.writer()?, store.reader()?, Key::new(7, 1, 0));
    /// writer.publish(key, "25 nations", Keep::lease(), timeout)?;
    /// for _ in 0..3 {
    ///     assert_eq!(reader.wait(key, timeout)?.bytes()?, b"25 nations");
    /// }
    ///
    /// writer.end_lease(key)?;
    /// assert_eq!(reader.try_view(key).unwrap_err().kind(), ErrorKind::Consumed);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn lease() -> Self {
        Self {
            flags: EntryWord::LEASED | EntryWord::BOUND,
            ttl: None,
            ..Self::claims(0)
        }
    }

    /// Voids whatever claims or lease are left this long after the reservation. Views stay valid.
    /// Claims get ten minutes unless this is called.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self {
            ttl: Some(ttl),
            ..self
        }
    }

    /// Waits for room until the deadline, rather than failing at once on a full store. In a
    /// dispatched round, it applies to all of that round.
    pub fn wait_for_space(self) -> Self {
        Self {
            wait_for_space: true,
            ..self
        }
    }

    /// For a round's tasks, which mean nothing without the writer that collects their outcomes.
    #[cfg(feature = "dispatch")]
    pub(crate) fn tasks(count: u32) -> Self {
        Self {
            flags: EntryWord::NAMED | EntryWord::BOUND,
            ttl: None,
            ..Self::named(0..count)
        }
    }

    /// For a plan that rounds will link to.
    #[cfg(feature = "dispatch")]
    pub(crate) fn plan() -> Self {
        Self {
            flags: EntryWord::LEASED | EntryWord::BOUND | EntryWord::PLAN,
            ..Self::lease()
        }
    }

    /// For the cache, whose entries outlive their writer and stay until their room is wanted.
    pub(super) fn cached() -> Self {
        Self {
            flags: EntryWord::LEASED,
            ..Self::lease()
        }
    }

    pub(crate) fn is_lease(&self) -> bool {
        self.flags & EntryWord::LEASED != 0
    }

    /// When an entry that is reserved at `now_ms` expires; zero for never.
    #[inline]
    pub(super) fn expires_at_ms(&self, now_ms: u64) -> u64 {
        match self.ttl {
            Some(ttl) => now_ms.saturating_add(ttl.as_millis().try_into().unwrap_or(u64::MAX)),
            None => 0,
        }
    }

    #[inline]
    pub(crate) fn validate(&self, slots: usize) -> Result<()> {
        if self.claims == 0 && self.names.is_empty() && !self.is_lease() {
            return Err(error!(
                InvalidInput,
                "nobody could read this entry; give it a reader or a lease"
            ));
        }
        for name in &self.names {
            check_name(*name, slots)?;
        }
        Ok(())
    }
}

pub(super) fn check_name(name: u32, slots: usize) -> Result<()> {
    if (name as usize) < slots {
        return Ok(());
    }
    Err(error!(
        InvalidInput,
        "reader {name} is out of range: this store names readers 0 to {}; create it with more slots",
        slots - 1
    ))
}
