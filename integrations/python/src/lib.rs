//! `plancast._native`: moves bytes for the Python package, which gives them their meaning.
//!
//! It is private, and `_native.pyi` has its types. No thread of the library ever takes the GIL, so
//! short calls keep it. Every wait lets go of it.

mod alias;
mod buffer;
mod coordinator;
mod credentials;
mod error;
mod forks;
mod host;
mod queries;
mod store;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        buffer::{AliasBuffer, Buffer},
        coordinator::{Coordinator, Shared},
        host::Host,
        store::Store,
        worker::{Batches, Inbox, Task},
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::forks::register_hooks(module.py())
    }
}

/// A panic reaches Python as an exception, and leaves nothing behind these locks half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
