//! The child processes of `run`, and their end.
//!
//! Every child's standard input is one pipe, the lifeline, which only this process can write. When
//! it closes, for whatever reason, the children exit and each writer removes its host's directory.
//! They have process groups of their own, so that a kill aimed at ours leaves them to do that.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::child::{self, Started};
use crate::threads;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// After this, a child that has not exited (a stopped one, say) is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Crew {
    members: Arc<Mutex<Members>>,
    token: String,
    stdin: PipeReader,
    /// Shared by all children, whose lines are short enough to be written whole.
    stdout: PipeWriter,
    reports: mpsc::Receiver<String>,
}

struct Members {
    lifeline: Option<PipeWriter>,
    children: Vec<Child>,
    dirs: Vec<PathBuf>,
}

impl Crew {
    pub fn new(token: String) -> Result<Self> {
        let ((stdin, lifeline), (lines, stdout)) = (io::pipe()?, io::pipe()?);
        let members = Members {
            lifeline: Some(lifeline),
            children: Vec::new(),
            dirs: Vec::new(),
        };
        let members = Arc::new(Mutex::new(members));

        let (mut signals, doomed) = (Signals::new([SIGINT, SIGTERM])?, Arc::clone(&members));
        threads::spawn(move || {
            if let Some(signal) = signals.forever().next() {
                // The lock is kept to the end, so that the main thread starts no more children
                // and does not report their going as an error.
                let mut members = lock(&doomed);
                members.dismiss();
                _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        })?;
        let (sender, reports) = mpsc::channel();
        threads::spawn(move || {
            _ = BufReader::new(lines)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|l| sender.send(l));
        })?;
        Ok(Self {
            members,
            token,
            stdin,
            stdout,
            reports,
        })
    }

    /// Starts a hidden subcommand for the host that lives in `dir`.
    pub fn spawn(&self, subcommand: &str, dir: &Path, numbers: &[u64]) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg(subcommand)
            .arg(dir)
            .args(numbers.iter().map(u64::to_string));
        // Unlike arguments, a process's environment is hidden from other users.
        command
            .env(child::TOKEN_VARIABLE, &self.token)
            .process_group(0);
        command
            .stdin(self.stdin.try_clone()?)
            .stdout(self.stdout.try_clone()?);
        let mut members = lock(&self.members);
        let child = command
            .spawn()
            .context("cannot start a process; see `ulimit -u`")?;
        members.children.push(child);
        if !members.dirs.iter().any(|known| known == dir) {
            members.dirs.push(dir.into());
        }
        Ok(())
    }

    /// Waits for one more child to be ready, and returns what it said.
    pub fn ready(&self) -> Result<String> {
        let (began, mut gone) = (Instant::now(), None);
        loop {
            if let Ok(line) = self.reports.recv_timeout(Duration::from_millis(100)) {
                return serde_json::from_str::<Started>(&line)?.map_err(anyhow::Error::msg);
            }
            // Found in the previous turn, so its last words have had time to arrive.
            if let Some(status) = gone {
                bail!("a process ended while the cluster was starting ({status})");
            }
            gone = lock(&self.members)
                .children
                .iter_mut()
                .find_map(|c| c.try_wait().ok()?);
            ensure!(
                began.elapsed() < START_TIMEOUT,
                "a process took over a minute to start"
            );
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        lock(&self.members).dismiss();
    }
}

impl Members {
    fn dismiss(&mut self) {
        self.lifeline = None;
        let began = Instant::now();
        for mut child in self.children.drain(..) {
            while matches!(child.try_wait(), Ok(None)) && began.elapsed() < EXIT_TIMEOUT {
                thread::sleep(Duration::from_millis(1));
            }
            _ = child.kill();
            _ = child.wait();
        }
        // A writer that was killed has not done this.
        self.dirs.drain(..).for_each(|dir| child::remove_host(&dir));
    }
}

fn lock(members: &Mutex<Members>) -> MutexGuard<'_, Members> {
    members.lock().unwrap_or_else(PoisonError::into_inner)
}
