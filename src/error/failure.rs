use crate::{Error, ErrorKind};

/// The longest message that a failure carries.
const MESSAGE_BYTES: usize = 4096;

/// A task's failure, in the engine's own terms. The coordinator gets it back from
/// [`Error::failure`].
///
/// ```
/// let failure = plancast::Failure::new(22012, "division by zero").with_data(b"line 7");
/// assert_eq!((failure.code(), failure.data()), (22012, &b"line 7"[..]));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Failure {
    pub(crate) kind: ErrorKind,
    pub(crate) code: i32,
    pub(crate) message: String,
    pub(crate) data: Vec<u8>,
    pub(crate) is_consequence: bool,
    pub(crate) is_retryable: bool,
    pub(crate) unreadable: Option<Unreadable>,
}

/// The first output that a task could not read, for a reason on its producer's side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unreadable {
    /// The producer's stage, as the consumer names it.
    pub(crate) stage: u32,
    pub(crate) producer: u32,
    /// With `attempt`, it says which copy of the output that was.
    pub(crate) ticket: u64,
    pub(crate) attempt: u32,
    /// Its writer could not be reached, or has none of that round's files.
    pub(crate) is_whole_host: bool,
}

impl Failure {
    /// A failure with a code that plancast does not interpret. The message is cut at 4 KiB.
    pub fn new(code: i32, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(crate::error::prefix(&message, MESSAGE_BYTES).len());
        Self {
            kind: ErrorKind::Failed,
            code,
            message,
            data: Vec::new(),
            is_consequence: false,
            is_retryable: false,
            unreadable: None,
        }
    }

    /// Adds opaque bytes, such as a serialized error report.
    pub fn with_data(self, data: &[u8]) -> Self {
        Self {
            data: data.into(),
            ..self
        }
    }

    /// Marks it as a mere consequence of some other failure, such as a peer's stream that broke
    /// off. The coordinator then allows half a second for the real cause to arrive.
    pub fn consequence(self) -> Self {
        Self {
            is_consequence: true,
            ..self
        }
    }

    /// Marks it as worth another try, such as a read that timed out. It makes a difference only in
    /// a round that allows several attempts.
    pub fn retryable(self) -> Self {
        Self {
            is_retryable: true,
            ..self
        }
    }

    /// Whether it was marked as [worth another try](Self::retryable).
    pub fn is_retryable(&self) -> bool {
        self.is_retryable
    }

    /// `Failed`, unless it was made from an [`Error`] of another kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The engine's code. It is 0 if plancast made the failure.
    pub fn code(&self) -> i32 {
        self.code
    }

    /// The engine's message.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The opaque bytes.
    pub fn data(&self) -> &[u8] {
        &self.data
    }
}

/// The message and the data may hold a user's rows, so only their lengths are shown.
impl std::fmt::Debug for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Failure")
            .field("kind", &self.kind)
            .field("code", &self.code)
            .field("message_len", &self.message.len())
            .field("data_len", &self.data.len())
            .field("is_consequence", &self.is_consequence)
            .field("is_retryable", &self.is_retryable)
            .finish_non_exhaustive()
    }
}

/// Keeps the kind. An error that only echoes someone else's trouble becomes a consequence.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = error.kind();
        let is_consequence = matches!(kind, ErrorKind::Cancelled | ErrorKind::Unreachable);
        Self {
            kind,
            is_consequence,
            ..Self::new(0, error.to_string())
        }
    }
}
