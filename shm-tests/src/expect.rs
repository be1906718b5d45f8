//! How a scenario waits, and how it fails.

use std::time::{Duration, Instant};

use plancast::ErrorKind;

/// The deadline for what must happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// How soon plancast promises that a death is noticed.
pub const ONE_SECOND: Duration = Duration::from_secs(1);

/// What a child's body, or a test, returns.
pub type Outcome = Result<(), Panics>;

/// Makes `?` panic where it stands. An error that was returned would be hidden by the complaint of
/// the [`Scene`](crate::Scene) that it leaves unfinished.
#[derive(Debug)]
pub enum Panics {}

impl<E: Into<Box<dyn std::error::Error>>> From<E> for Panics {
    #[track_caller]
    fn from(error: E) -> Self {
        let error = error.into();
        panic!("{error} ({error:?})")
    }
}

/// Waits for a condition that raises no event, such as a change in `stat`.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Asserts that `result` is an error of this kind, whose message contains `words`.
#[track_caller]
pub fn assert_fails<T>(result: plancast::Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else {
        panic!("expected {kind:?}, but the call succeeded")
    };
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} with {words:?}, but got {:?}: {error}",
        error.kind()
    );
}
