//! A worker's process, and what passes between it and its host's owner.
//!
//! The owner gives it an id and the host's directory, in the environment. It answers through a mark,
//! a file there: that exists once it has attached, and has a length once it has taken a task.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::error::error;
use crate::{Error, Inbox, Result, Store};

/// The store's name in its host's directory.
pub(super) const STORE: &str = "store";

/// Holds `ID:DIRECTORY`.
const VARIABLE: &str = "PLANCAST_WORKER";

/// A process that idles for this long is taken to have started well, whatever ends it later.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// What a worker process of a [`LocalHost`](crate::LocalHost) works with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Worker {
    /// Its id on its host, which is also that of the processes before and after it.
    pub id: u32,
    /// Its host's store.
    pub store: Store,
    /// Where its tasks come.
    pub inbox: Inbox,
}

impl Worker {
    /// Joins the host that started this process, or returns `None` if none did. The host then counts
    /// the worker as ready, so do any slow setting up first.
    ///
    /// # Errors
    /// Those of [`Store::open`] and [`Store::inbox`]; `InvalidInput` if something else has set the
    /// variable `PLANCAST_WORKER`, by which a host tells its workers who they are.
    pub fn attach() -> Result<Option<Self>> {
        let Some(seat) = Seat::of_this_process()? else {
            return Ok(None);
        };
        let store = Store::open(seat.dir.join(STORE))?;
        let mut inbox = store.inbox(seat.id)?;

        let mark = seat.mark();
        let failed = |e| Error::os(format_args!("create {}", mark.display()), e);
        inbox.first_task_mark = Some(File::create(&mark).map_err(failed)?);
        Ok(Some(Self {
            id: seat.id,
            store,
            inbox,
        }))
    }
}

/// Keeps a program that is its own worker, but never attaches, from starting hosts without end.
pub(super) fn refuse_if_unattached() -> Result<()> {
    match Seat::of_this_process()? {
        Some(seat) if seat.dir.exists() && seat.progress() == Progress::Starting => Err(error!(
            InvalidInput,
            "this process was started as a host's worker, and is starting a host itself; have it \
             attach as a worker first"
        )),
        _ => Ok(()),
    }
}

/// A worker's place on a host, which one process after another fills.
pub(super) struct Seat {
    pub(super) id: u32,
    pub(super) dir: PathBuf,
}

/// How far the process in a seat has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Starting,
    Attached,
    /// It has taken a task, or has been attached for [`SETTLING_TIME`].
    Settled,
}

impl Seat {
    fn of_this_process() -> Result<Option<Self>> {
        let Some(value) = std::env::var_os(VARIABLE) else {
            return Ok(None);
        };
        let parts = value.to_str().and_then(|text| text.split_once(':'));
        match parts.map(|(id, dir)| (id.parse(), Path::new(dir))) {
            Some((Ok(id), dir)) => Ok(Some(Self {
                id,
                dir: dir.into(),
            })),
            _ => Err(error!(
                InvalidInput,
                "{VARIABLE} is {value:?}, which no host has set; unset it"
            )),
        }
    }

    /// Has the next process of `command` take this seat.
    pub(super) fn offer_to(&self, command: &mut Command) {
        command.env(VARIABLE, format!("{}:{}", self.id, self.dir.display()));
    }

    pub(super) fn progress(&self) -> Progress {
        let Ok(mark) = self.mark().metadata() else {
            return Progress::Starting;
        };
        let age = mark.modified().ok().and_then(|at| at.elapsed().ok());
        if mark.len() > 0 || age.is_some_and(|age| age >= SETTLING_TIME) {
            Progress::Settled
        } else {
            Progress::Attached
        }
    }

    /// Forgets a process that has ended, and returns how far it came.
    pub(super) fn vacate(&self) -> Progress {
        let progress = self.progress();
        let _ = fs::remove_file(self.mark());
        progress
    }

    fn mark(&self) -> PathBuf {
        self.dir.join(format!("worker-{}", self.id))
    }
}
