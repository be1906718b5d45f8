use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::panic::Location;
use std::process::Command;
use std::sync::Arc;

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::Channel;
use crate::child::{Body, PAUSED, PROCEED};
use crate::directory::Directory;
use crate::entry;
use crate::expect::{PATIENCE, eventually};
use crate::isolation::Namespace;

/// The test's end of a spawned process. No method waits for longer than [`PATIENCE`].
///
/// Dropping it kills the process and whatever that has forked, and fails the test if it had failed
/// unnoticed. The process also dies with the thread that spawned it.
#[derive(Debug)]
#[must_use = "dropping a process kills it"]
pub struct Process {
    /// Leads the process group. It is reaped only on drop, so its id stays ours until then.
    leader: std::process::Child,
    /// What runs the body: the leader, or its child in a new PID or time namespace.
    pid: Pid,
    channel: Channel,
    spawned_at: &'static Location<'static>,
    _directory: Arc<Directory>,
}

impl Process {
    #[track_caller]
    pub(crate) fn spawn(directory: &Arc<Directory>, namespaces: &[Namespace], body: Body) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let leader = Command::new("/proc/self/exe")
            .env(entry::SCENE_VARIABLE, directory.path())
            .stdin(OwnedFd::from(theirs))
            .process_group(0)
            .spawn()
            .unwrap();
        let mut process = Self {
            pid: Pid::from_raw(leader.id() as i32),
            leader,
            channel: Channel::new(ours, Some(PATIENCE)),
            spawned_at: Location::caller(),
            _directory: Arc::clone(directory),
        };
        process.send(&entry::offset_of(body));
        process.send(namespaces);
        process.pid = Pid::from_raw(process.recv());
        process
    }

    /// Its id, in the test's PID namespace.
    pub fn pid(&self) -> u32 {
        self.pid.as_raw() as u32
    }

    /// Sends an event, for [`Child::recv`](crate::Child::recv).
    pub fn send(&self, event: &(impl Serialize + ?Sized)) {
        self.channel.send(Ok(event));
    }

    /// [`send`](Self::send) for chaining: how a body gets its arguments.
    pub fn with(self, argument: &(impl Serialize + ?Sized)) -> Self {
        self.send(argument);
        self
    }

    /// Waits for an event from [`Child::send`](crate::Child::send).
    #[track_caller]
    pub fn recv<T: DeserializeOwned>(&self) -> T {
        match self.channel.recv() {
            Ok(event) => event,
            Err(why) => panic!("{self} {why}"),
        }
    }

    /// Waits until it has called [`Child::pause`](crate::Child::pause).
    #[track_caller]
    pub fn paused(&self) {
        assert_eq!(self.recv::<String>(), PAUSED);
    }

    /// Lets it return from [`Child::pause`](crate::Child::pause).
    pub fn proceed(&self) {
        self.send(PROCEED);
    }

    /// Lets it [`proceed`](Self::proceed) to its end, and [`join`](Self::join)s it.
    #[track_caller]
    pub fn finish(&self) {
        self.proceed();
        self.join();
    }

    /// Waits for it to end, and asserts that it succeeded.
    #[track_caller]
    pub fn join(&self) {
        assert_eq!(self.ended(), 0, "the exit status of {self}");
    }

    /// Kills it with SIGKILL, and returns once it is dead. What it has forked lives on.
    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.killed();
    }

    /// Waits for it to end, and asserts that SIGKILL ended it.
    #[track_caller]
    pub fn killed(&self) {
        assert_eq!(
            self.ended(),
            128 + Signal::SIGKILL as i32,
            "the exit status of {self}"
        );
    }

    /// Stops it with SIGSTOP, and returns once it stands still.
    #[track_caller]
    pub fn stop(&self) {
        self.signal(Signal::SIGSTOP);
        eventually("the process stops", || self.state() == Some('T'));
    }

    /// Undoes [`stop`](Self::stop).
    #[track_caller]
    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Sends it a signal.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        assert!(self.status().is_none(), "{self} has ended already");
        kill(self.pid, signal).unwrap();
    }

    /// The state of its first thread, as in `ps`: `S` if asleep, `T` if stopped.
    pub fn state(&self) -> Option<char> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid)).ok()?;
        stat.rsplit_once(") ")?.1.chars().next()
    }

    /// How it has ended, if it has, as a shell would say: 128 and more stands for a signal.
    pub fn status(&self) -> Option<i32> {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        match waitid(Id::Pid(self.group()), flags).unwrap() {
            WaitStatus::Exited(_, status) => Some(status),
            WaitStatus::Signaled(_, signal, _) => Some(128 + signal as i32),
            _ => None,
        }
    }

    /// Waits for its [`status`](Self::status), and fails the test if its body failed.
    #[track_caller]
    pub fn ended(&self) -> i32 {
        eventually(&format!("{self} ends"), || self.status().is_some());
        let status = self.status().unwrap();
        if status == 1 {
            panic!(
                "{self} {}",
                self.channel.last_words().unwrap_or_else(|| "failed".into())
            );
        }
        status
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.leader.id() as i32)
    }
}

impl std::fmt::Display for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the process spawned at {}", self.spawned_at)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = killpg(self.group(), Signal::SIGKILL);
        let _ = self.leader.wait();
        // The socket closes when the last of the group is dead, and has let go of the store.
        match self.channel.last_words() {
            Some(why) if std::thread::panicking() => eprintln!("{self} {why}"),
            Some(why) => panic!("{self} {why}"),
            None => {}
        }
    }
}
