//! A cluster whose processes come from different releases.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};

use plancast::Store;
use shm_tests::{PATIENCE, Scene, eventually};

/// The plancast that a process was compiled against.
#[derive(Clone, Copy, Debug)]
pub enum Release {
    Old,
    New,
}

/// A running copy of the program in `peer/`. Dropping it kills it.
pub struct Peer {
    name: String,
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Peer {
    pub fn start(release: Release, arguments: &[&str]) -> Self {
        let variable = match release {
            Release::Old => "PLANCAST_OLD_PEER",
            Release::New => "PLANCAST_NEW_PEER",
        };
        let Some(program) = std::env::var_os(variable) else {
            panic!("{variable} is not set; run scripts/test-releases");
        };

        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let child = Command::new(program)
            .args(arguments)
            .stdin(OwnedFd::from(theirs.try_clone().unwrap()))
            .stdout(OwnedFd::from(theirs))
            .spawn()
            .unwrap();

        Self {
            name: format!("{release:?} {}", arguments.join(" ")),
            child,
            socket: BufReader::new(ours),
        }
    }

    pub fn cue(&mut self, line: &str) {
        writeln!(self.socket.get_mut(), "{line}").unwrap();
    }

    #[track_caller]
    pub fn next_line(&mut self) -> String {
        let mut line = String::new();
        match self.socket.read_line(&mut line) {
            Ok(0) => panic!("{} has ended", self.name),
            Ok(_) => line.trim_end().to_owned(),
            Err(error) => panic!("{} says nothing: {error}", self.name),
        }
    }

    #[track_caller]
    pub fn says(&mut self, expected: &str) {
        assert_eq!(self.next_line(), expected, "from {}", self.name);
    }

    /// Expects an error of this kind. Each release has its own wording around the reason.
    #[track_caller]
    pub fn reports(&mut self, kind: &str, reason: &str) {
        let line = self.next_line();
        assert!(
            line.starts_with(&format!("{kind}:")) && line.contains(reason),
            "expected {kind} with {reason:?} from {}, but got {line:?}",
            self.name
        );
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The release of each process.
#[derive(Clone, Copy)]
pub struct Mixture {
    pub coordinator: Release,
    /// By host.
    pub writers: [Release; 2],
    /// By worker id, on both hosts. Keyed readers are of these releases too.
    pub workers: [Release; 2],
}

pub struct Host {
    pub store: String,
    pub address: String,
    pub writer: Peer,
}

/// Two hosts with two workers each, and a coordinator.
pub struct Cluster {
    pub mixture: Mixture,
    pub coordinator: Peer,
    /// The first host's, and then the second's.
    pub workers: Vec<Peer>,
    pub hosts: [Host; 2],
    /// Dropped last, when it checks the stores once more.
    _scene: Scene,
}

impl Cluster {
    pub fn start(mixture: Mixture) -> Self {
        let scene = Scene::empty();

        let hosts = [0, 1].map(|number| {
            let store = format!("{}/host{number}", scene.dir().display());
            let mut writer = Peer::start(mixture.writers[number], &["writer", &store]);
            Host {
                address: writer.next_line(),
                store,
                writer,
            }
        });

        let mut workers = Vec::new();
        for host in &hosts {
            for (id, release) in mixture.workers.into_iter().enumerate() {
                let mut worker = Peer::start(release, &["worker", &host.store, &id.to_string()]);
                worker.says("ready");
                workers.push(worker);
            }
        }

        let arguments = ["coordinator", &hosts[0].address, &hosts[1].address];
        Self {
            mixture,
            coordinator: Peer::start(mixture.coordinator, &arguments),
            workers,
            hosts,
            _scene: scene,
        }
    }

    /// Waits until no host has an entry or a mailbox, and has both releases check each store.
    #[track_caller]
    pub fn empties(&self) {
        for host in &self.hosts {
            let store = Store::open(&host.store).unwrap();
            eventually("the store is empty", || {
                let stat = store.stat().unwrap();
                stat.entries.is_empty() && stat.used_bytes == 0
            });

            let mailbox_dir = format!("{}.mail", host.store);
            eventually("the mailboxes are gone", || {
                !has_files(Path::new(&mailbox_dir))
            });

            for release in [Release::Old, Release::New] {
                Peer::start(release, &["check", &host.store]).says("0 entries, 0 bytes");
            }
        }
    }
}

/// Whether there is a file anywhere below `dir`, from which a writer may be removing things.
fn has_files(dir: &Path) -> bool {
    let Ok(entries) = dir.read_dir() else {
        return false;
    };
    entries
        .flatten()
        .any(|entry| entry.path().is_file() || has_files(&entry.path()))
}
