//! The child processes of `run`, and their end.
//!
//! Every child's standard input is one pipe, which only this process can write. When it closes, for
//! whatever reason, the children exit and each writer removes its host's directory. They have
//! process groups of their own, so that a kill aimed at ours leaves them to do that.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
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

/// Dropping it ends them all.
pub struct Children {
    running: Arc<Mutex<Running>>,
    token: String,
    stdin: PipeReader,
    /// Shared by all children, whose lines are short enough to be written whole.
    stdout: PipeWriter,
    lines: mpsc::Receiver<String>,
}

/// What has to be cleaned up, by the main thread or by the one that takes signals.
struct Running {
    /// The other end of the children's standard input.
    input: Option<PipeWriter>,
    children: Vec<Child>,
    dirs: BTreeSet<PathBuf>,
}

impl Children {
    pub fn new(token: String) -> Result<Self> {
        let (stdin, input) = io::pipe()?;
        let (output, stdout) = io::pipe()?;

        let running = Arc::new(Mutex::new(Running {
            input: Some(input),
            children: Vec::new(),
            dirs: BTreeSet::new(),
        }));
        end_on_signal(Arc::clone(&running))?;

        Ok(Self {
            running,
            token,
            stdin,
            stdout,
            lines: forward_lines(output)?,
        })
    }

    /// Starts a hidden subcommand for the host that lives in `dir`.
    pub fn spawn(&self, subcommand: &str, dir: &Path, numbers: &[u64]) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg(subcommand)
            .arg(dir)
            .args(numbers.iter().map(u64::to_string))
            // Unlike arguments, a process's environment is hidden from other users.
            .env(child::TOKEN_VARIABLE, &self.token)
            .process_group(0)
            .stdin(self.stdin.try_clone()?)
            .stdout(self.stdout.try_clone()?);

        let mut running = lock(&self.running);
        let child = command
            .spawn()
            .context("cannot start a process; see `ulimit -u`")?;
        running.children.push(child);
        running.dirs.insert(dir.into());
        Ok(())
    }

    /// Waits for one more child to be ready, and returns what it said.
    pub fn wait_ready(&self) -> Result<String> {
        let began = Instant::now();
        let mut exited = None;
        loop {
            if let Ok(line) = self.lines.recv_timeout(Duration::from_millis(100)) {
                return serde_json::from_str::<Started>(&line)?.map_err(anyhow::Error::msg);
            }

            // It was found in the previous turn, so a line with its reason has had time to arrive.
            if let Some(status) = exited {
                bail!("a process ended while the cluster was starting ({status})");
            }
            exited = lock(&self.running).first_exit();

            ensure!(
                began.elapsed() < START_TIMEOUT,
                "a process took over a minute to start"
            );
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        lock(&self.running).end_all();
    }
}

impl Running {
    fn first_exit(&mut self) -> Option<ExitStatus> {
        for child in &mut self.children {
            if let Ok(Some(status)) = child.try_wait() {
                return Some(status);
            }
        }
        None
    }

    fn end_all(&mut self) {
        self.input = None;

        let began = Instant::now();
        for mut child in self.children.drain(..) {
            while matches!(child.try_wait(), Ok(None)) && began.elapsed() < EXIT_TIMEOUT {
                thread::sleep(Duration::from_millis(1));
            }
            _ = child.kill();
            _ = child.wait();
        }

        // A writer that was killed has not done this.
        while let Some(dir) = self.dirs.pop_first() {
            child::remove_host(&dir);
        }
    }
}

fn end_on_signal(running: Arc<Mutex<Running>>) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    threads::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            // The lock is kept to the end, so that the main thread starts no more children and
            // does not report their going as an error.
            let mut running = lock(&running);
            running.end_all();
            _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    })
}

/// A channel can be read with a timeout, and a pipe cannot.
fn forward_lines(pipe: PipeReader) -> Result<mpsc::Receiver<String>> {
    let (sender, receiver) = mpsc::channel();
    threads::spawn(move || {
        for line in BufReader::new(pipe).lines().map_while(Result::ok) {
            if sender.send(line).is_err() {
                break;
            }
        }
    })?;
    Ok(receiver)
}

fn lock(running: &Mutex<Running>) -> MutexGuard<'_, Running> {
    running.lock().unwrap_or_else(PoisonError::into_inner)
}
