//! A store on its own, with one process's writer and reader.

use std::path::PathBuf;
use std::time::Duration;

use plancast::{ErrorKind, Keep, Key, Reader, StoreOptions, Writer};
use pyo3::prelude::*;

use crate::buffer::{Buffer, Pieces};
use crate::error::{Result, interruptibly};

/// More than a machine has, so that only the file system limits a value.
pub const MAX_VALUE_BYTES: u64 = 1 << 42;

/// A store's size, entries and slots, where the user has chosen them.
#[derive(FromPyObject)]
struct Limits(Option<u64>, Option<u32>, Option<u32>);

impl Limits {
    fn options(&self) -> StoreOptions {
        let Self(size, entries, slots) = *self;
        let mut options = plancast::Store::options();
        if let Some(size) = size {
            options = options.size(size);
        }
        if let Some(entries) = entries {
            options = options.entries(entries);
        }
        if let Some(slots) = slots {
            options = options.slots(slots);
        }
        options
    }
}

/// The four numbers of a key that is used once. A digest's key may be published again, and its
/// readers would then get either value.
#[derive(FromPyObject)]
struct KeyNumbers(u64, u64, u64, u32);

impl From<KeyNumbers> for Key {
    fn from(KeyNumbers(origin, session, query, round): KeyNumbers) -> Self {
        Self::new(session, query, round).with_origin(origin)
    }
}

#[pyclass(frozen, module = "plancast._native")]
pub struct Store {
    writer: Writer,
    reader: Reader,
}

#[pymethods]
impl Store {
    #[new]
    fn new(name: PathBuf, create: bool, limits: Limits, py: Python<'_>) -> Result<Self> {
        py.detach(|| {
            // A store that another program has made keeps its own limit for a value.
            let store = match limits.options().open(&name) {
                Err(error) if create && error.kind() == ErrorKind::NotFound => {
                    let options = limits.options().max_plan(MAX_VALUE_BYTES);
                    options.open_or_create(name)?
                }
                opened => opened?,
            };
            Ok(Self {
                writer: store.writer()?,
                reader: store.reader()?,
            })
        })
    }

    fn publish(
        &self,
        key: KeyNumbers,
        value: Pieces,
        readers: Option<u32>,
        py: Python<'_>,
    ) -> Result<()> {
        let key = key.into();
        let mut room = interruptibly(py, None, |slice| {
            let keep = readers.map_or_else(Keep::lease, Keep::claims);
            self.writer.reserve(key, value.len(), keep, slice)
        })?;
        Ok(py.detach(|| value.write_to(&mut room).and_then(|()| room.commit()))?)
    }

    fn wait(&self, key: KeyNumbers, seconds: Option<f64>, py: Python<'_>) -> Result<Buffer> {
        let key = key.into();
        // What is too long for a `Duration` is for ever.
        let timeout = seconds.and_then(|it| Duration::try_from_secs_f64(it.max(0.0)).ok());
        let view = interruptibly(py, timeout, |slice| self.reader.wait(key, slice))?;
        Ok(Buffer::of_entry(view.into_bytes()?))
    }

    fn cancel(&self, key: KeyNumbers, reason: &str, py: Python<'_>) -> Result<()> {
        let key = key.into();
        interruptibly(py, None, |slice| self.writer.cancel(key, reason, slice))
    }

    #[staticmethod]
    fn remove(name: PathBuf) -> Result<()> {
        Ok(plancast::Store::remove(name)?)
    }
}
