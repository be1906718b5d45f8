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

// Each module uses only those listed before it.
mod expect;

mod content;

mod directory;

mod channel;

mod child;

#[allow(unsafe_code)]
mod forking;

mod isolation;

#[allow(unsafe_code)]
mod entry;

mod process;

mod scene;

mod privilege;

pub use child::{Body, Child};
pub use content::{KEY, content, key, publish, verify};
pub use directory::{assert_clean, backed_bytes, small_store};
pub use entry::command;
pub use expect::{ONE_SECOND, Outcome, PATIENCE, Panics, assert_fails, eventually};
pub use forking::fork;
pub use isolation::{Namespace, unshare_time};
pub use privilege::{privileged, skipped};
pub use process::Process;
pub use scene::Scene;
