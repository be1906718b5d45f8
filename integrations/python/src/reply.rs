//! A task's reply on its way back: in its outcome, or if it is long, through the store.

use std::time::Duration;

use plancast::{ErrorKind, Keep, Key, Outcomes, Reader, Task, Writer};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::buffer::Buffer;
use crate::error::{exception, misuse};

/// The most that the library allows.
pub const MAX_OUTCOME_BYTES: usize = 16 << 20;
/// A longer reply goes through the store if it can, as it would hold up the writer's thread.
const MAX_INLINE_BYTES: usize = 1 << 20;
/// Begins an outcome that is only the key of its reply. No pickle begins so.
const IN_STORE: u8 = 0;
/// The sessions of those keys count from here, by attempt. Lower ones are for other keys.
const FIRST_SESSION: u64 = 3;
/// The store's lock is held for microseconds, unless its holder has been stopped.
const LOCK_TIME: Duration = Duration::from_secs(60);

/// Ends a task with its reply. There is a `writer` if the coordinator reads this store.
pub fn succeed(task: Task, reply: &[u8], writer: Option<&Writer>) -> plancast::Result<()> {
    match writer {
        Some(writer) if reply.len() > MAX_INLINE_BYTES => {
            let key = key_for(&task);
            match writer.publish(key, reply, Keep::claims(1), LOCK_TIME) {
                Ok(()) => task.succeed(&[&[IN_STORE], key.to_string().as_bytes()].concat()),
                Err(error) => task.fail(error),
            }
        }
        None if reply.len() > MAX_OUTCOME_BYTES => {
            let message = format!(
                "the result has {} bytes, and one from another host can have {MAX_OUTCOME_BYTES}; \
                 return it from several tasks",
                reply.len()
            );
            task.fail(plancast::Error::new(ErrorKind::TooLarge, message))
        }
        _ => task.succeed(reply),
    }
}

/// Only a query's last stage replies at length, so the stage need not be in the key.
fn key_for(task: &Task) -> Key {
    let session = FIRST_SESSION + u64::from(task.attempt());
    Key::new(session, task.key().query().unwrap_or(0), task.index())
}

/// The replies of a query's last stage, or an exception. A task that failed with a reply gives
/// just that one.
pub fn all<'py>(
    py: Python<'py>,
    result: plancast::Result<Outcomes>,
    reader: Option<&Reader>,
) -> PyResult<Bound<'py, PyAny>> {
    let outcomes: Vec<&[u8]> = match &result {
        Ok(Outcomes { tasks, .. }) => {
            let last = tasks.last().map(|task| task.stage);
            let tasks = tasks.iter().filter(|task| Some(task.stage) == last);
            tasks.map(|task| &task.data[..]).collect()
        }
        Err(error) => match error.failure().map(|failure| failure.data()) {
            None | Some([]) => return exception(py, error),
            Some(reply) => vec![reply],
        },
    };

    let replies = PyList::empty(py);
    for outcome in outcomes {
        match (outcome, reader) {
            ([IN_STORE, key @ ..], Some(reader)) => match take(reader, key) {
                Ok(reply) => replies.append(reply)?,
                Err(error) => return exception(py, &error),
            },
            _ => replies.append(PyBytes::new(py, outcome))?,
        }
    }
    Ok(replies.into_any())
}

fn take(reader: &Reader, key: &[u8]) -> plancast::Result<Buffer> {
    let view = reader.try_view(String::from_utf8_lossy(key).parse()?)?;
    let view = view.ok_or_else(|| misuse("a worker has named a result that it did not store"))?;
    Ok(Buffer::of_entry(view.into_bytes()?))
}
