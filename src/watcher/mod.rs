//! The waits of readers, inboxes and tasks, as futures for any runtime.
//!
//! Each module uses only those listed before it.

mod registry;

mod handle;

mod futures;

pub use handle::Watcher;
