//! Keeping a process running for each of a host's workers.
//!
//! Each worker has a keeper: a thread that spawns its process, waits for it to end, and spawns the
//! next. The kernel kills a process whose spawning thread ends, which so happens only with the owner.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use super::worker::{Progress, Seat};
use super::{PROMPT, spawn_thread};
use crate::error::error;
use crate::sys::child::{self, Signal};
use crate::sys::fork::ForkGuard;
use crate::sys::sync::unpoisoned;
use crate::{Deadline, Error, Result};

/// The pause after a false start, which doubles with each further one in a row.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// So many false starts in a row are no accident. They take under half a second of pauses.
const FALSE_STARTS_TO_REPORT: u32 = 5;

/// Dropping it kills them all.
pub(super) struct Workers {
    shared: Arc<Shared>,
    fork: ForkGuard,
}

struct Shared {
    /// By worker id, as are the state's records.
    seats: Vec<Seat>,
    /// Apart from the state, because a spawn can be slow: it waits for a pipe to close, which a fork
    /// by another thread at that moment keeps open.
    command: Mutex<Command>,
    program: OsString,
    state: Mutex<State>,
    /// Notified when a process has ended, and when `is_closing` is set.
    changed: Condvar,
}

/// Processes are killed and reaped under its lock, so no signal reaches a reused id.
struct State {
    records: Vec<Record>,
    is_closing: bool,
}

/// What is known of one worker's processes.
#[derive(Clone, Default)]
struct Record {
    /// Whether a process runs or is being spawned.
    is_active: bool,
    pid: Option<u32>,
    /// Whether the owner has killed the present process, which is then not to blame for its end.
    is_killed: bool,
    has_ever_attached: bool,
    /// How many processes in a row have ended before they had settled.
    false_starts: u32,
    /// The last of those, if it is worth reporting.
    trouble: Option<Error>,
}

impl Workers {
    pub(super) fn start(mut command: Command, count: u32, dir: &Path, group: i32) -> Result<Self> {
        // Reading a terminal from outside its foreground group would stop them all.
        command.stdin(Stdio::null()).process_group(group);
        child::signal_when_orphaned(&mut command, Signal::KILL);

        let seats = (0..count).map(|id| Seat {
            id,
            dir: dir.into(),
        });
        let workers = Self {
            shared: Arc::new(Shared {
                seats: seats.collect(),
                program: command.get_program().into(),
                command: Mutex::new(command),
                state: Mutex::new(State {
                    records: vec![Record::default(); count as usize],
                    is_closing: false,
                }),
                changed: Condvar::new(),
            }),
            fork: ForkGuard::new()?,
        };

        for index in 0..count as usize {
            let shared = Arc::clone(&workers.shared);
            spawn_thread("plancast-keeper", move || shared.keep(index))?;
        }
        Ok(workers)
    }

    pub(super) fn first_unready(&self) -> Option<u32> {
        let state = self.shared.lock();
        let mut workers = state.records.iter().zip(&self.shared.seats);
        let unready =
            workers.find(|(it, seat)| it.pid.is_none() || seat.progress() == Progress::Starting);
        unready.map(|(_, seat)| seat.id)
    }

    pub(super) fn check(&self) -> Result<()> {
        let state = self.shared.lock();
        for (record, seat) in state.records.iter().zip(&self.shared.seats) {
            if let Some(trouble) = &record.trouble
                && seat.progress() != Progress::Settled
            {
                return Err(trouble.clone());
            }
        }
        Ok(())
    }

    pub(super) fn pid(&self, id: u32) -> Result<Option<u32>> {
        Ok(self.shared.lock().record(id)?.pid)
    }

    pub(super) fn kill(&self, id: u32) -> Result<()> {
        let mut state = self.shared.lock();
        state.record(id)?.kill();

        let is_dead = |state: &State| !state.records[id as usize].is_killed;
        if !self.shared.wait(state, PROMPT.into(), is_dead).1 {
            return Err(error!(
                TimedOut,
                "worker {id} was killed, but has not ended; a debugger or a hung disk may hold it"
            ));
        }
        Ok(())
    }

    pub(super) fn stop_replacing(&self) {
        self.shared.lock().is_closing = true;
        self.shared.changed.notify_all();
    }

    pub(super) fn await_exits(&self, deadline: Deadline) -> Result<()> {
        let running = |state: &State| state.records.iter().position(|it| it.is_active);
        let state = self.shared.lock();
        let (state, _) = self
            .shared
            .wait(state, deadline, |it| running(it).is_none());
        match running(&state) {
            None => Ok(()),
            Some(id) => Err(error!(
                TimedOut,
                "timed out waiting for worker {id} to exit"
            )),
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.fork.inherited() {
            return;
        }

        self.stop_replacing();
        for record in &mut self.shared.lock().records {
            record.kill();
        }
        if let Err(error) = self.await_exits(PROMPT.into()) {
            tracing::warn!(%error, "a host's worker has outlived it");
        }
    }
}

impl Shared {
    /// The life of a keeper.
    fn keep(&self, index: usize) {
        let seat = &self.seats[index];
        let mut state = self.lock();

        while !state.is_closing {
            state.records[index].is_active = true;
            drop(state);
            let process = self.spawn(seat).inspect(|process| {
                self.lock().records[index].begin(process.id());
                child::await_exit(process);
            });

            state = self.lock();
            let ending = process.map_or_else(|error| error, |process| self.reap(process, seat));
            let pause = state.records[index].note_end(seat.vacate(), ending);
            self.changed.notify_all();
            state = self.wait(state, pause.into(), |state| state.is_closing).0;
        }
    }

    fn spawn(&self, seat: &Seat) -> Result<Child> {
        let mut command = unpoisoned(self.command.lock());
        seat.offer_to(&mut command);
        let program = self.program.display();
        let failed = |e| Error::os(format_args!("run {program} as worker {}", seat.id), e);
        command.spawn().map_err(failed)
    }

    /// Returns what to report, should this end turn out to be a false start.
    fn reap(&self, mut process: Child, seat: &Seat) -> Error {
        let status = process.wait();
        let status = status.map_or("status unknown".into(), |status| status.to_string());
        tracing::info!(worker = seat.id, status, "a worker's process has ended");
        error!(
            WorkerDied,
            "worker {} ended as it started ({status}); see what {} prints, and that it attaches to \
             its host and then waits for tasks",
            seat.id,
            self.program.display()
        )
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    /// Also returns whether `is_met` came true before the deadline.
    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        deadline: Deadline,
        is_met: impl Fn(&State) -> bool,
    ) -> (MutexGuard<'a, State>, bool) {
        let longest = deadline.remaining().unwrap_or(Duration::MAX);
        let waited = self
            .changed
            .wait_timeout_while(state, longest, |state| !is_met(state));
        let (state, timeout) = unpoisoned(waited);
        (state, !timeout.timed_out())
    }
}

impl State {
    fn record(&mut self, id: u32) -> Result<&mut Record> {
        let count = self.records.len();
        let missing = || {
            error!(
                NotFound,
                "there is no worker {id} among this host's {count}"
            )
        };
        self.records.get_mut(id as usize).ok_or_else(missing)
    }
}

impl Record {
    fn begin(&mut self, pid: u32) {
        self.pid = Some(pid);
        // The owner may have killed it while it was being spawned.
        if self.is_killed {
            child::kill(pid);
        }
    }

    fn kill(&mut self) {
        self.is_killed = self.is_active;
        if let Some(pid) = self.pid {
            child::kill(pid);
        }
    }

    /// Takes note that a process has ended or could not be spawned. Returns the pause before the next.
    fn note_end(&mut self, progress: Progress, ending: Error) -> Duration {
        self.is_active = false;
        self.pid = None;
        self.has_ever_attached |= progress != Progress::Starting;
        let was_killed = std::mem::take(&mut self.is_killed);

        if progress == Progress::Settled {
            self.false_starts = 0;
            self.trouble = None;
        }
        if progress == Progress::Settled || was_killed {
            return Duration::ZERO;
        }

        // A program that has never got as far as attaching is most likely the wrong one.
        self.false_starts = self.false_starts.saturating_add(1);
        if !self.has_ever_attached || self.false_starts >= FALSE_STARTS_TO_REPORT {
            self.trouble = Some(ending);
        }
        let factor = 2_u32.saturating_pow(self.false_starts - 1);
        FIRST_PAUSE.saturating_mul(factor).min(LONGEST_PAUSE)
    }
}
