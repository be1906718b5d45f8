//! The library's own types, as they travel inside messages.

use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::error::{TaskName, prefix};
use crate::plan::Tag;
use crate::{Error, ErrorKind, Key, Payload, Session};

/// A peer's message is cut here, so that an error stays short whatever the peer sends.
const MAX_PROBLEM_BYTES: usize = 4096;

#[derive(Clone, Copy, prost::Message)]
pub(crate) struct WireKey {
    #[prost(fixed64, tag = "1")]
    origin: u64,
    #[prost(uint64, tag = "2")]
    session: u64,
    #[prost(uint64, tag = "3")]
    query: u64,
    #[prost(uint32, tag = "4")]
    round: u32,
}

impl WireKey {
    /// `None` for a digest.
    pub(crate) fn new(key: Key) -> Option<Self> {
        let (origin, session, query, round) = key.parts()?;
        Some(Self {
            origin,
            session,
            query,
            round,
        })
    }

    pub(crate) fn of_session(session: Session) -> Self {
        Self {
            origin: session.origin(),
            session: session.number(),
            ..Self::default()
        }
    }

    pub(crate) fn get(self) -> Key {
        Key::new(self.session, self.query, self.round).with_origin(self.origin)
    }

    pub(crate) fn session(self) -> Session {
        Session::new(self.session).with_origin(self.origin)
    }
}

/// One of a query's gangs.
#[derive(Clone, Copy, prost::Message)]
pub(crate) struct GangName {
    #[prost(uint64, tag = "1")]
    pub(crate) query: u64,
    #[prost(uint32, tag = "2")]
    pub(crate) number: u32,
}

/// A payload.
#[derive(Clone, prost::Message)]
pub(crate) struct Blob {
    #[prost(bytes = "bytes", tag = "1")]
    bytes: Bytes,
    #[prost(fixed64, tag = "2")]
    tag: u64,
}

impl Blob {
    pub(crate) fn new(payload: Payload<'_>) -> Self {
        Self {
            bytes: Bytes::copy_from_slice(payload.bytes),
            tag: payload.tag.0,
        }
    }

    /// Its bytes are not aligned for a typed view.
    pub(crate) fn get(&self) -> Payload<'_> {
        Payload {
            bytes: &self.bytes,
            tag: Tag(self.tag),
        }
    }
}

/// An error.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Problem {
    #[prost(uint32, tag = "1")]
    kind: u32,
    #[prost(string, tag = "2")]
    message: String,
    /// With `index` and `worker`, the task that it is about.
    #[prost(uint32, optional, tag = "3")]
    stage: Option<u32>,
    #[prost(uint32, tag = "4")]
    index: u32,
    #[prost(uint32, optional, tag = "5")]
    worker: Option<u32>,
    /// The cause is that the writer is draining.
    #[prost(bool, tag = "6")]
    is_draining: bool,
}

impl From<&Error> for Problem {
    fn from(error: &Error) -> Self {
        let task = error.task_name();
        Self {
            kind: error.kind() as u32,
            message: error.to_string(),
            stage: task.map(|task| task.stage),
            index: task.map_or(0, |task| task.index),
            worker: error.worker(),
            is_draining: error.is_draining(),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        let message = prefix(&problem.message, MAX_PROBLEM_BYTES);
        let mut error = Self::new(ErrorKind::from_number(problem.kind), message);
        if problem.is_draining {
            error = error.of_drain();
        }

        match problem.stage {
            Some(stage) => error.about(TaskName {
                stage,
                index: problem.index,
                worker: problem.worker,
            }),
            None => error,
        }
    }
}

/// A deadline travels as the time that is left, since hosts share no clock.
pub(crate) fn micros_until(deadline: Option<Instant>, now: Instant) -> Option<u64> {
    let left = deadline?.saturating_duration_since(now);
    Some(left.as_micros().try_into().unwrap_or(u64::MAX))
}

/// The inverse of [`micros_until`]. A moment that the clock cannot reach is no deadline.
pub(crate) fn moment_after(micros: Option<u64>, now: Instant) -> Option<Instant> {
    now.checked_add(Duration::from_micros(micros?))
}
