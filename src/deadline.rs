use std::time::{Duration, Instant};

/// The moment at which a call gives up.
///
/// Calls that wait accept a [`Duration`] from now, an [`Instant`] or a `Deadline`. The moment is
/// fixed on entry, so signals and spurious wake-ups do not move it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// No time limit. The wait still ends on a cancel, a death or the removal of the store.
    pub const NEVER: Self = Self(None);

    /// The time left, which is zero once the deadline has passed, or `None` for [`Self::NEVER`].
    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|at| at.saturating_duration_since(Instant::now()))
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn instant(self) -> Option<Instant> {
        self.0
    }

    /// How long to sleep next, at most `longest`; `None` once the deadline has passed.
    pub(crate) fn slice(self, longest: Duration) -> Option<Duration> {
        let slice = self.remaining().map_or(longest, |left| left.min(longest));
        (!slice.is_zero()).then_some(slice)
    }
}

impl From<Duration> for Deadline {
    fn from(from_now: Duration) -> Self {
        Self(Instant::now().checked_add(from_now))
    }
}

impl From<Instant> for Deadline {
    fn from(at: Instant) -> Self {
        Self(Some(at))
    }
}
