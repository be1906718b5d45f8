//! The library's errors as exceptions, and its waits as ones that Ctrl-C can end.

use std::time::{Duration, Instant};

use plancast::ErrorKind;
use pyo3::prelude::*;

/// How long a wait lasts between two looks at Python's signals: too short for a person to notice.
const SLICE: Duration = Duration::from_millis(50);

pub type Result<T> = std::result::Result<T, Error>;

/// Lets `?` turn either kind into an exception.
pub enum Error {
    Library(plancast::Error),
    Python(PyErr),
}

impl From<plancast::Error> for Error {
    fn from(error: plancast::Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Python(error) => error,
            Error::Library(error) => Python::attach(|py| {
                exception(py, &error).map_or_else(|failure| failure, PyErr::from_value)
            }),
        }
    }
}

/// The `plancast.Error` for one of the library's.
pub fn exception<'py>(py: Python<'py>, error: &plancast::Error) -> PyResult<Bound<'py, PyAny>> {
    let kind = format!("{:?}", error.kind());
    let arguments = (error.to_string(), kind, error.host(), error.worker());
    py.import("plancast._errors")?
        .call_method1("from_library", arguments)
}

pub fn misuse(message: &str) -> plancast::Error {
    plancast::Error::new(ErrorKind::InvalidInput, message)
}

/// Repeats a wait that can be resumed after `TimedOut`, without the GIL, until `timeout` has passed
/// or a signal's handler raises.
pub fn interruptibly<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut wait: impl FnMut(Duration) -> plancast::Result<T> + Send,
) -> Result<T> {
    let began = Instant::now();
    loop {
        let left = timeout.map_or(Duration::MAX, |it| it.saturating_sub(began.elapsed()));
        match py.detach(|| wait(left.min(SLICE))) {
            Err(error) if error.kind() == ErrorKind::TimedOut && left > SLICE => {
                py.check_signals()?;
            }
            result => return Ok(result?),
        }
    }
}

/// `None` in place of `TimedOut`.
pub fn unless_timed_out<T>(result: plancast::Result<T>) -> plancast::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        result => result.map(Some),
    }
}
