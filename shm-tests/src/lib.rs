//! A harness that tests plancast with real processes.
//!
//! A [`Scene`] is a private directory with a store in it. It spawns [`Process`]es, each of which
//! runs a closure of the test binary that captures nothing. Test and [`Child`] step each other by
//! events, so no scenario sleeps. When the scene and its processes have been dropped, every store in
//! the directory must be consistent and empty.
//!
//! ```no_run
//! use shm_tests::{KEY, PATIENCE, Scene, publish, verify};
//!
//! let scene = Scene::new();
//! let reader = scene.spawn(|me| {
//!     let view = me.store().reader()?.wait(KEY, PATIENCE)?;
//!     me.send(&verify(&view)); // Any serde value is an event.
//!     me.pause();
//!     Ok(())
//! });
//! publish(&scene.store().writer().unwrap(), KEY, 100, 1);
//! assert_eq!(reader.recv::<usize>(), 100);
//! reader.paused();
//! reader.kill();
//! ```

mod channel;
mod child;
mod content;
#[allow(unsafe_code)]
mod entry;
mod isolation;
mod process;
mod scene;

use std::time::{Duration, Instant};

pub use child::Child;
pub use content::{KEY, content, key, publish, verify};
pub use entry::{command, fork};
pub use isolation::{Namespace, privileged, skipped, unshare_time};
pub use process::Process;
pub use scene::{Scene, assert_clean, backed_bytes, small_store};

use plancast::ErrorKind;

/// The deadline for what must happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// How soon plancast promises that a death is noticed.
pub const ONE_SECOND: Duration = Duration::from_secs(1);

/// What a child's body, or a test, returns.
pub type Outcome = Result<(), Panics>;

/// Makes `?` panic where it stands. An error that was returned would be hidden by the complaint of
/// the [`Scene`] that it leaves unfinished.
#[derive(Debug)]
pub enum Panics {}

impl<E: Into<Box<dyn std::error::Error>>> From<E> for Panics {
    #[track_caller]
    fn from(error: E) -> Self {
        panic!("{:?}", error.into())
    }
}

/// What a process runs.
pub type Body = fn(&Child) -> Outcome;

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
        "expected {kind:?} with {words:?}, but got {error:?}"
    );
}
