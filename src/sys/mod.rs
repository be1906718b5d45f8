//! The system calls. Nothing above this module sees a raw flag or pointer.

pub(crate) mod bell;
#[allow(unsafe_code)]
pub(crate) mod build_id;
#[allow(unsafe_code)]
pub(crate) mod cache;
#[cfg(feature = "net")]
#[allow(unsafe_code)]
pub(crate) mod child;
pub(crate) mod clock;
pub(crate) mod epoll;
pub(crate) mod file;
#[allow(unsafe_code)]
pub(crate) mod fork;
#[cfg(not(loom))]
pub(crate) mod futex;
#[allow(unsafe_code)]
pub(crate) mod liveness;
#[allow(unsafe_code)]
pub(crate) mod map;
#[allow(unsafe_code)]
pub(crate) mod records;
#[allow(unsafe_code)]
pub(crate) mod signals;
#[cfg(feature = "net")]
#[allow(unsafe_code)]
pub(crate) mod socket;
#[allow(unsafe_code)]
pub(crate) mod stack;
pub(crate) mod sync;
mod time_namespace;

#[cfg(crash_points)]
#[allow(unsafe_code)]
pub mod crash;

#[cfg(loom)]
mod model;
#[cfg(loom)]
pub(crate) use model::futex;

/// Names the instant after a write to shared state. With `--cfg crash_points`, a test can have the
/// process killed or stopped here; otherwise it compiles to nothing.
macro_rules! crash_point {
    ($name:literal) => {
        #[cfg(crash_points)]
        $crate::sys::crash::reach($name);
    };
}
pub(crate) use crash_point;

/// A number that other processes cannot predict and will not repeat.
pub(crate) fn random() -> crate::Result<u64> {
    getrandom::u64().map_err(|e| crate::error::error!(Io, "cannot get random bytes: {e}"))
}
