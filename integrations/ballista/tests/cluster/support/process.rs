//! A child process whose output can be awaited.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::watch;

/// Only a hang takes this long, even unoptimized on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(180);

pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(TIMEOUT, future).await;
    outcome.unwrap_or_else(|_| panic!("waited {TIMEOUT:?} for {what}"))
}

/// Polls for a state that no event announces.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    in_time(what, poll).await;
}

/// Killed when dropped. A failing test shows the end of its output.
pub struct Process {
    name: String,
    child: Child,
    lines: watch::Receiver<Vec<String>>,
}

impl Process {
    pub fn start(name: impl Into<String>, mut command: Command) -> Self {
        let (output, input) = std::io::pipe().unwrap();
        command.stdout(input.try_clone().unwrap()).stderr(input);
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));

        let (sender, lines) = watch::channel(Vec::new());
        std::thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                sender.send_modify(|lines| lines.push(line));
            }
        });
        Self {
            name: name.into(),
            child,
            lines,
        }
    }

    /// How many lines so far hold `text`.
    pub fn count(&self, text: &str) -> usize {
        self.lines
            .borrow()
            .iter()
            .filter(|line| line.contains(text))
            .count()
    }

    /// Waits for the first line that holds `text`, and gives what follows that.
    pub async fn says(&self, text: &str) -> String {
        self.says_after(0, text).await
    }

    /// The same, passing over the first `skipped` such lines.
    pub async fn says_after(&self, skipped: usize, text: &str) -> String {
        let find = |lines: &Vec<String>| {
            lines
                .iter()
                .filter_map(|line| Some(line.split_once(text)?.1.to_owned()))
                .nth(skipped)
        };
        let what = format!("{} to say {text:?}", self.name);
        let mut lines = self.lines.clone();
        let lines = in_time(&what, lines.wait_for(|lines| find(lines).is_some())).await;
        find(&lines.unwrap_or_else(|_| panic!("expected {what}, but it exited"))).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let lines = self.lines.borrow();
            for line in &lines[lines.len().saturating_sub(15)..] {
                eprintln!("{}: {line:.400}", self.name);
            }
        }
    }
}
