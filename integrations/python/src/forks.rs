//! Keeps arrays in a store valid in a forked child.
//!
//! A child has no hold on their memory, and may outlive its parent's. Arrays cannot be moved or
//! taken back, so a process that is about to fork swaps a copy in under them, once. It then shares
//! that with all its children.
//!
//! The hooks are not in Python, where a signal's handler could end them halfway.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use plancast::SharedBytes;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::alias::Alias;
use crate::lock;

/// It is locked only under the GIL, which a fork holds, so no child finds it locked.
static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

/// An address and a length, which name the same bytes for as long as an alias of them lives.
type Source = (usize, usize);

#[derive(Default)]
struct State {
    /// The aliases that still show the store's memory, by where their bytes are in its mapping.
    shared: HashMap<Source, Weak<Alias>>,
    /// Other threads can run between a hook and its fork.
    forks_under_way: usize,
}

/// An alias that is made private before any fork.
pub struct ForkSafe {
    alias: Arc<Alias>,
    source: Source,
}

impl ForkSafe {
    pub fn new(bytes: SharedBytes, _: Python<'_>) -> io::Result<Self> {
        let slice = bytes.try_as_slice().map_err(io::Error::other)?;
        let source = (slice.as_ptr().addr(), slice.len());

        // A process can have only so many mappings, and may ask for one value again and again.
        let mut state = lock(&STATE);
        if let Some(alias) = state.shared.get(&source).and_then(Weak::upgrade) {
            return Ok(Self { alias, source });
        }

        let alias = Arc::new(Alias::new(bytes)?);
        if state.forks_under_way > 0 {
            alias.make_private()?;
        } else {
            state.shared.insert(source, Arc::downgrade(&alias));
        }
        Ok(Self { alias, source })
    }

    pub fn address(&self) -> usize {
        self.alias.address()
    }
}

impl Drop for ForkSafe {
    fn drop(&mut self) {
        let shared = &mut lock(&STATE).shared;
        let is_listed = |it: &Weak<Alias>| it.as_ptr() == Arc::as_ptr(&self.alias);
        if Arc::strong_count(&self.alias) == 1 && shared.get(&self.source).is_some_and(is_listed) {
            shared.remove(&self.source);
        }
    }
}

pub fn register_hooks(py: Python<'_>) -> PyResult<()> {
    let hooks = PyDict::new(py);
    hooks.set_item("before", wrap_pyfunction!(before_fork, py)?)?;
    hooks.set_item("after_in_parent", wrap_pyfunction!(in_parent, py)?)?;
    hooks.set_item("after_in_child", wrap_pyfunction!(in_child, py)?)?;
    let os = py.import("os")?;
    os.call_method("register_at_fork", (), Some(&hooks))?;
    Ok(())
}

#[pyfunction]
fn before_fork() -> io::Result<()> {
    let mut state = lock(&STATE);
    state.forks_under_way += 1;

    let mut failure = None;
    state.shared.retain(|_, alias| {
        let copied = alias.upgrade().map_or(Ok(()), |it| it.make_private());
        copied.map_err(|error| failure = Some(error)).is_err()
    });
    failure.map_or(Ok(()), Err)
}

#[pyfunction]
fn in_parent() {
    // The package may have been imported in the middle of this fork.
    let mut state = lock(&STATE);
    state.forks_under_way = state.forks_under_way.saturating_sub(1);
}

/// Python prints a failure to copy, such as a lack of memory, and forks all the same. A crash is
/// then better than another value's bytes.
#[pyfunction]
fn in_child() -> io::Result<()> {
    let State { shared, .. } = std::mem::take(&mut *lock(&STATE));
    let mut uncopied = shared.values().filter_map(Weak::upgrade);
    uncopied.try_for_each(|alias| alias.revoke())
}
