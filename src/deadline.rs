use std::time::{Duration, Instant};

use crate::sys::clock::monotonic;

/// The moment at which a call gives up.
///
/// Calls that wait accept a [`Duration`] from now, an [`Instant`] or a `Deadline`. The moment is
/// fixed on entry, so signals and spurious wake-ups do not move it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline(Moment);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Moment {
    Never,
    /// A reading of [`monotonic`], which costs a newly woken process less than an `Instant` does.
    Clock(Duration),
    Instant(Instant),
}

impl Deadline {
    /// No time limit. The wait still ends on a cancel, a death or the removal of the store.
    pub const NEVER: Self = Self(Moment::Never);

    /// The time left, which is zero once the deadline has passed, or `None` for [`Self::NEVER`].
    #[inline(always)]
    pub fn remaining(self) -> Option<Duration> {
        match self.0 {
            Moment::Never => None,
            Moment::Clock(at) => Some(at.saturating_sub(monotonic())),
            Moment::Instant(at) => Some(at.saturating_duration_since(Instant::now())),
        }
    }

    /// The same moment or just after it, or now if it has passed.
    #[cfg(feature = "dispatch")]
    pub(crate) fn instant(self) -> Option<Instant> {
        self.remaining()
            .and_then(|left| Instant::now().checked_add(left))
    }

    /// How long to sleep next, at most `longest`; `None` once the deadline has passed.
    #[inline(always)]
    pub(crate) fn slice(self, longest: Duration) -> Option<Duration> {
        let slice = self.remaining().map_or(longest, |left| left.min(longest));
        (!slice.is_zero()).then_some(slice)
    }
}

/// A duration that the clock cannot reach, such as [`Duration::MAX`], is [`Deadline::NEVER`].
impl From<Duration> for Deadline {
    #[inline(always)]
    fn from(from_now: Duration) -> Self {
        let at = monotonic()
            .checked_add(from_now)
            .filter(|at| i64::try_from(at.as_secs()).is_ok());
        Self(at.map_or(Moment::Never, Moment::Clock))
    }
}

impl From<Instant> for Deadline {
    #[inline]
    fn from(at: Instant) -> Self {
        Self(Moment::Instant(at))
    }
}
