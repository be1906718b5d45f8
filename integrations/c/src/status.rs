//! Status codes, each thread's last error, and the barrier that stops panics.

use std::any::Any;
use std::cell::RefCell;
use std::error::Error as _;
use std::ffi::{CStr, CString};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use plancast::{Error, ErrorKind, Result};

use crate::args::{Growable, Text};
use crate::failure::plancast_failure;
use crate::wording;

/// PLANCAST_OK or a cause. Later versions may add causes.
pub type plancast_status = i32;

/// Success.
pub const PLANCAST_OK: i32 = 0;
/// The deadline passed.
pub const PLANCAST_TIMED_OUT: i32 = 1;
/// The key or query was cancelled. The message has the reason.
pub const PLANCAST_CANCELLED: i32 = 2;
/// The key or query failed. The message has the first cause.
pub const PLANCAST_FAILED: i32 = 3;
/// The query ended gracefully before this reader took its view.
pub const PLANCAST_FINISHED: i32 = 4;
/// The writer died, or gave up, before it had published.
pub const PLANCAST_WRITER_DIED: i32 = 5;
/// No claim is left for this reader.
pub const PLANCAST_CONSUMED: i32 = 6;
/// The entry's time to live ran out.
pub const PLANCAST_EXPIRED: i32 = 7;
/// The store's file was removed.
pub const PLANCAST_REMOVED: i32 = 8;
/// There is no such store, stage, worker or file.
pub const PLANCAST_NOT_FOUND: i32 = 9;
/// The store, key or worker id is taken.
pub const PLANCAST_ALREADY_EXISTS: i32 = 10;
/// Memory, entries, slots, disk space or a quota ran out.
pub const PLANCAST_FULL: i32 = 11;
/// The input is past a stated limit of size or depth.
pub const PLANCAST_TOO_LARGE: i32 = 12;
/// The bytes hold another type than the one asked for.
pub const PLANCAST_WRONG_TYPE: i32 = 13;
/// A store, plan, archive or mailbox failed its checks.
pub const PLANCAST_DAMAGED: i32 = 14;
/// The format or protocol version is not one that this build reads.
pub const PLANCAST_WRONG_VERSION: i32 = 15;
/// Ownership, permissions or credentials were refused.
pub const PLANCAST_DENIED: i32 = 16;
/// The handle was inherited through fork().
pub const PLANCAST_FORKED: i32 = 17;
/// An argument or the order of calls is wrong.
pub const PLANCAST_INVALID_INPUT: i32 = 18;
/// A host could not be reached, or its connection was lost.
pub const PLANCAST_UNREACHABLE: i32 = 19;
/// A worker or host cannot take more work now.
pub const PLANCAST_BUSY: i32 = 20;
/// A peer sent something that the protocol does not allow.
pub const PLANCAST_PROTOCOL: i32 = 21;
/// The kernel or file system lacks something that plancast needs.
pub const PLANCAST_UNSUPPORTED: i32 = 22;
/// Any other failure of the operating system.
pub const PLANCAST_IO: i32 = 23;
/// A task's worker died, or closed its inbox, before it had ended the task.
pub const PLANCAST_WORKER_DIED: i32 = 24;
/// Outputs that results were built on have been replaced by others, so those results are void.
pub const PLANCAST_SUPERSEDED: i32 = 25;

/// Checks the literals, which the header needs, against Rust's kinds, and gives them their names.
macro_rules! statuses {
    ($($status:ident = $kind:ident,)*) => {
        $(const _: () = assert!($status == ErrorKind::$kind as i32);)*

        fn name_of(status: plancast_status) -> &'static CStr {
            let name = match status {
                PLANCAST_OK => "PLANCAST_OK\0",
                $($status => concat!(stringify!($status), "\0"),)*
                _ => "an unknown status\0",
            };
            CStr::from_bytes_with_nul(name.as_bytes()).unwrap_or_default()
        }
    };
}

statuses! {
    PLANCAST_TIMED_OUT = TimedOut,
    PLANCAST_CANCELLED = Cancelled,
    PLANCAST_FAILED = Failed,
    PLANCAST_FINISHED = Finished,
    PLANCAST_WRITER_DIED = WriterDied,
    PLANCAST_CONSUMED = Consumed,
    PLANCAST_EXPIRED = Expired,
    PLANCAST_REMOVED = Removed,
    PLANCAST_NOT_FOUND = NotFound,
    PLANCAST_ALREADY_EXISTS = AlreadyExists,
    PLANCAST_FULL = Full,
    PLANCAST_TOO_LARGE = TooLarge,
    PLANCAST_WRONG_TYPE = WrongType,
    PLANCAST_DAMAGED = Damaged,
    PLANCAST_WRONG_VERSION = WrongVersion,
    PLANCAST_DENIED = Denied,
    PLANCAST_FORKED = Forked,
    PLANCAST_INVALID_INPUT = InvalidInput,
    PLANCAST_UNREACHABLE = Unreachable,
    PLANCAST_BUSY = Busy,
    PLANCAST_PROTOCOL = Protocol,
    PLANCAST_UNSUPPORTED = Unsupported,
    PLANCAST_IO = Io,
    PLANCAST_WORKER_DIED = WorkerDied,
    PLANCAST_SUPERSEDED = Superseded,
}

/// The name of a status, such as "PLANCAST_TIMED_OUT". It is never NULL, and always valid.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_status_name(status: plancast_status) -> Text {
    Text::lend(name_of(status))
}

/// In place of a number that does not apply, or is not known.
pub const PLANCAST_NONE: i64 = -1;

pub(crate) fn number_or_none(number: Option<u32>) -> i64 {
    number.map_or(PLANCAST_NONE, i64::from)
}

/// What a failed call was about, as values.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_error {
    struct_size: usize,
    /// What the call returned.
    status: plancast_status,
    /// The errno of a system call that failed in this process, or 0.
    os_error: i32,
    /// The address or link name of the host that reported the trouble or was lost, or NULL.
    host: Text,
    /// The stage of the task that failed, that the query was still waiting for, or whose output
    /// could not be read. Or PLANCAST_NONE.
    stage: i64,
    /// That task's position among those of its stage, or PLANCAST_NONE.
    index: i64,
    /// The id of that task's worker, or PLANCAST_NONE.
    worker: i64,
    /// 1 if the host refused the query because its writer is draining. Else 0.
    is_draining: u64,
}

// SAFETY: it starts with its size and ends with a whole word, and its pointer may be null.
unsafe impl Growable for plancast_error {}

struct LastError {
    error: Error,
    message: CString,
    failure_message: CString,
    host: Option<CString>,
}

thread_local! {
    // Always `try_with`: an `atexit` handler can call after this has been destroyed.
    static LAST: RefCell<Option<LastError>> = const { RefCell::new(None) };
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// Runs the body of a C function.
pub(crate) fn call(body: impl FnOnce() -> Result<()>) -> plancast_status {
    let error = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return PLANCAST_OK,
        Ok(Err(error)) => error,
        Err(panic) => panic_error(&*panic),
    };

    let status = error.kind() as i32;
    let last = LastError {
        message: c_string(&wording::for_c(&error.to_string())),
        failure_message: c_string(error.failure().map_or("", |failure| failure.message())),
        host: error.host().map(c_string),
        error,
    };
    let _ = LAST.try_with(|cell| cell.replace(Some(last)));
    status
}

fn panic_error(panic: &(dyn Any + Send)) -> Error {
    let what = if let Some(formatted) = panic.downcast_ref::<String>() {
        formatted
    } else if let Some(literal) = panic.downcast_ref::<&str>() {
        *literal
    } else {
        "a panic"
    };
    Error::new(ErrorKind::Failed, format!("a bug in plancast: {what}"))
}

/// `None` if no call has failed on this thread.
fn read_last_error<R>(read: impl FnOnce(&LastError) -> Option<R>) -> Option<R> {
    LAST.try_with(|last| read(last.borrow().as_ref()?)).ok()?
}

pub(crate) fn last_error() -> Option<Error> {
    read_last_error(|last| Some(last.error.clone()))
}

fn os_error(error: &Error) -> Option<i32> {
    error.source()?.downcast_ref::<io::Error>()?.raw_os_error()
}

/// The cause of this thread's last failed call, in UTF-8 and never NULL. It is valid until the next
/// call fails. It can quote text from another process.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_message() -> Text {
    read_last_error(|last| Some(Text::lend(&last.message))).unwrap_or(Text::lend(c""))
}

/// If this thread's last failed call was a query's, and a task's failure was the cause, gives what
/// that task reported and returns true. Its pointers are valid until the next call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_last_failure(failure: *mut plancast_failure) -> bool {
    let found = read_last_error(|last| {
        let failure = last.error.failure()?;
        Some(plancast_failure::lend(failure, &last.failure_message))
    });

    match found {
        // SAFETY: the header's contract.
        Some(found) => unsafe { found.write(failure) }.is_ok(),
        None => false,
    }
}

/// Describes this thread's last failed call, and returns true if there has been one. The pointer in
/// `error` is valid until the next call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_last_error(error: *mut plancast_error) -> bool {
    let found = read_last_error(|last| {
        Some(plancast_error {
            struct_size: 0,
            status: last.error.kind() as i32,
            os_error: os_error(&last.error).unwrap_or(0),
            host: Text::lend_optional(last.host.as_deref()),
            stage: number_or_none(last.error.stage().map(|stage| stage.0)),
            index: number_or_none(last.error.task()),
            worker: number_or_none(last.error.worker()),
            is_draining: last.error.is_draining().into(),
        })
    });

    match found {
        // SAFETY: the header's contract.
        Some(found) => unsafe { found.write(error) }.is_ok(),
        None => false,
    }
}
