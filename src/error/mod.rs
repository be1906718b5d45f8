mod failure;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

pub use failure::Failure;
pub(crate) use failure::Unreadable;

/// The result of a plancast call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// What went wrong, for a program to act on.
        ///
        /// The numbers are part of the wire protocol and the C interface, and never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $name = $number,)*
        }

        #[cfg(feature = "dispatch")]
        impl ErrorKind {
            /// A number that names no kind reads as `Failed`.
            pub(crate) fn from_number(number: u32) -> Self {
                match number {
                    $($number => Self::$name,)*
                    _ => Self::Failed,
                }
            }
        }
    };
}

kinds! {
    /// The deadline passed.
    TimedOut = 1,
    /// The key or query was cancelled. The message has the reason.
    Cancelled = 2,
    /// The key or query failed. The message has the first cause.
    Failed = 3,
    /// The query ended gracefully before this reader took its view.
    Finished = 4,
    /// The writer died, or gave up, before it had published.
    WriterDied = 5,
    /// No claim is left for this reader.
    Consumed = 6,
    /// The entry's time to live ran out.
    Expired = 7,
    /// The store's file was removed.
    Removed = 8,
    /// There is no such store, stage, worker or file.
    NotFound = 9,
    /// The store, key or worker id is taken.
    AlreadyExists = 10,
    /// Memory, entries, slots, disk space or a quota ran out.
    Full = 11,
    /// The input is past a stated limit of size or depth.
    TooLarge = 12,
    /// The bytes hold another type than the one asked for.
    WrongType = 13,
    /// A store, plan, archive or mailbox failed its checks.
    Damaged = 14,
    /// The format or protocol version is not one that this build reads.
    WrongVersion = 15,
    /// Ownership, permissions or credentials were refused.
    Denied = 16,
    /// The handle was inherited through `fork`.
    Forked = 17,
    /// An argument or the order of calls is wrong.
    InvalidInput = 18,
    /// A host could not be reached, or its connection was lost.
    Unreachable = 19,
    /// A worker or host cannot take more work now.
    Busy = 20,
    /// A peer sent something that the protocol does not allow.
    Protocol = 21,
    /// The kernel or file system lacks something that plancast needs.
    Unsupported = 22,
    /// Any other failure of the operating system.
    Io = 23,
    /// A task's worker died, or closed its inbox, before it had ended the task.
    WorkerDied = 24,
    /// Outputs that results were built on have been replaced by others, so those results are void.
    Superseded = 25,
}

/// A failure, with a message that gives the cause and, where there is one, the remedy.
///
/// A message can quote text from another process. Escape it before it reaches a terminal.
///
/// ```
/// # use std::time::Duration;
/// # use plancast::{ErrorKind, Key};
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let reader = store.reader()?;
/// # let writer = store.writer()?;
/// # let key = Key::new(7, 1, 0);
/// let error = reader.wait(key, Duration::ZERO).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::TimedOut);
///
/// writer.fail(key, "the planner ran out of memory", timeout)?;
/// let error = reader.wait(key, timeout).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Failed);
/// assert!(error.to_string().contains("the planner ran out of memory"));
///
/// // The engine's text could quote a row, so `Debug` leaves it out.
/// assert!(!format!("{error:?}").contains("planner"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// [`Task`](crate::Task) has an example of one that carries a worker's [`Failure`].
#[derive(Clone)]
pub struct Error(Box<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    message: String,
    host: Option<String>,
    task: Option<TaskName>,
    failure: Option<Failure>,
    is_draining: bool,
    /// Nothing changes it, so a panic cannot leave it half changed.
    source: Option<Arc<AssertUnwindSafe<io::Error>>>,
}

/// The task that an error is about.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskName {
    pub(crate) stage: u32,
    pub(crate) index: u32,
    pub(crate) worker: Option<u32>,
}

impl Error {
    /// Makes an error of the caller's own, such as a batch source's.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner {
            kind,
            message: message.into(),
            host: None,
            task: None,
            failure: None,
            is_draining: false,
            source: None,
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The address or name of the host that reported a query's trouble, or was lost.
    pub fn host(&self) -> Option<&str> {
        self.0.host.as_deref()
    }

    pub(crate) fn task_name(&self) -> Option<TaskName> {
        self.0.task
    }

    /// The index, within its [stage](Self::stage), of the task that the error is about.
    pub fn task(&self) -> Option<u32> {
        self.0.task.map(|task| task.index)
    }

    /// The id of that task's worker, if it had one.
    pub fn worker(&self) -> Option<u32> {
        self.0.task?.worker
    }

    /// The task's failure, if that is the cause.
    pub fn failure(&self) -> Option<&Failure> {
        self.0.failure.as_ref()
    }

    /// Whether the [host](Self::host) refused the query because its writer is draining before it
    /// exits. The kind is then `Busy`.
    pub fn is_draining(&self) -> bool {
        self.0.is_draining
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn of_drain(mut self) -> Self {
        self.0.is_draining = true;
        self
    }

    /// Puts what the error has led to before its message.
    #[cfg(feature = "dispatch")]
    pub(crate) fn within(mut self, effect: &str) -> Self {
        self.0.message = format!("{effect}: {}", self.0.message);
        self
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn on_host(mut self, host: &str) -> Self {
        self.0.message = format!("host {host}: {}", self.0.message);
        self.0.host = Some(host.into());
        self
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn of_task(task: impl fmt::Display, failure: Failure) -> Self {
        let mut error = Self::new(failure.kind, format!("{task}: {}", failure.message));
        error.0.failure = Some(failure);
        error
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn about(mut self, task: TaskName) -> Self {
        self.0.task = Some(task);
        self
    }

    /// What a log may say of an error that could quote the engine, whose text may hold a user's rows:
    /// everything but the message.
    pub(crate) fn redacted(&self) -> String {
        let mut text = format!("{:?}", self.0.kind);
        if let Some(host) = self.host() {
            text += &format!(" on host {host}");
        }
        if let Some(task) = self.0.task {
            text += &format!(" in task {} of stage {}", task.index, task.stage);
        }
        if let Some(failure) = self.failure() {
            text += &format!(" with code {}", failure.code);
        }
        text + &format!(" (a message of {} bytes)", self.0.message.len())
    }

    /// Keeps the system's own error for [`source`](std::error::Error::source).
    pub(crate) fn caused_by(mut self, cause: impl Into<io::Error>) -> Self {
        self.0.source = Some(Arc::new(AssertUnwindSafe(cause.into())));
        self
    }

    /// Wraps an error of the operating system. `doing` completes "cannot …".
    pub(crate) fn os(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let kind = match cause.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::AlreadyExists | io::ErrorKind::AddrInUse => ErrorKind::AlreadyExists,
            io::ErrorKind::PermissionDenied => ErrorKind::Denied,
            io::ErrorKind::StorageFull
            | io::ErrorKind::QuotaExceeded
            | io::ErrorKind::OutOfMemory => ErrorKind::Full,
            io::ErrorKind::FileTooLarge => ErrorKind::TooLarge,
            io::ErrorKind::Unsupported => ErrorKind::Unsupported,
            _ => ErrorKind::Io,
        };

        // In a container, which user a process runs as is rarely plain.
        let message = if cause.raw_os_error() == Some(libc::EACCES) {
            let user = rustix::process::geteuid().as_raw();
            format!("cannot {doing}: {cause}; give user {user} access to it, or choose another")
        } else {
            format!("cannot {doing}: {cause}")
        };
        Self::new(kind, message).caused_by(cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// A failure's message or a cancel's reason may hold a user's rows, so only `Display` shows those.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_the_engines = |kind| matches!(kind, ErrorKind::Failed | ErrorKind::Cancelled);
        if is_the_engines(self.0.kind) || self.failure().is_some_and(|it| is_the_engines(it.kind)) {
            return write!(f, "{}; print it with Display", self.redacted());
        }
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

/// The source is the [`io::Error`] of a system call that failed in this process.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.source.as_deref()?.0)
    }
}

/// The longest start of `text` that has at most `bytes` bytes.
pub(crate) fn prefix(text: &str, bytes: usize) -> &str {
    let mut ends = 0..=bytes.min(text.len());
    let end = ends.rfind(|end| text.is_char_boundary(*end));
    &text[..end.unwrap_or(0)]
}

/// `error!(Kind, "format", …)` makes an [`Error`].
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)*))
    };
}
pub(crate) use error;
