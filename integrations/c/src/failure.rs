//! A task's failure, which a worker reports and a coordinator reads.

use std::ffi::CStr;

use plancast::{Failure, Result};

use crate::args::{Growable, Text, check_flags, plancast_bytes};

/// The failure only echoes another, so the coordinator allows a moment for the real cause to come.
pub const PLANCAST_FAILURE_CONSEQUENCE: u32 = 1;
/// The failure is worth another try, such as a read that timed out. That makes a difference only in
/// a round that allows several `attempts`.
pub const PLANCAST_FAILURE_RETRYABLE: u32 = 2;

/// A task's failure, in the engine's own terms.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_failure {
    struct_size: usize,
    /// Such as a SQLSTATE.
    code: i32,
    /// PLANCAST_FAILURE_ flags. The coordinator sees only PLANCAST_FAILURE_RETRYABLE.
    flags: u32,
    /// Cut at 4 KiB. Bytes that are not UTF-8 arrive as U+FFFD.
    message: Text,
    /// Such as a serialized error report.
    data: plancast_bytes,
}

// SAFETY: it starts with its size and ends with a whole word, and its pointers may be null.
unsafe impl Growable for plancast_failure {}

impl plancast_failure {
    /// For C to read, for as long as both arguments last.
    pub(crate) fn lend(failure: &Failure, message: &CStr) -> Self {
        Self {
            struct_size: 0,
            code: failure.code(),
            flags: if failure.is_retryable() {
                PLANCAST_FAILURE_RETRYABLE
            } else {
                0
            },
            message: Text::lend(message),
            data: plancast_bytes::lend(failure.data()),
        }
    }

    pub(crate) fn to_failure(self) -> Result<Failure> {
        let failure = Failure::new(self.code, self.message.lossy());
        with_flags(failure.with_data(self.data.get("data")?), self.flags)
    }
}

pub(crate) fn with_flags(mut failure: Failure, flags: u32) -> Result<Failure> {
    check_flags(
        flags,
        PLANCAST_FAILURE_CONSEQUENCE | PLANCAST_FAILURE_RETRYABLE,
    )?;

    if flags & PLANCAST_FAILURE_CONSEQUENCE != 0 {
        failure = failure.consequence();
    }
    if flags & PLANCAST_FAILURE_RETRYABLE != 0 {
        failure = failure.retryable();
    }
    Ok(failure)
}
