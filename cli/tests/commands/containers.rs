//! The Docker recipe in docs/operating.md, with a mount namespace for each container.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use shm_tests::privileged;

use crate::sandbox::{Process, eventually};

/// The recipe's `--user`.
const USER: u32 = 1000;
const WRITER: &str =
    "writer engine --size 1MiB --listen mailboxes/socket --mailbox-dir mailboxes/engine";

/// What a container has on `/dev/shm`.
#[derive(Clone, Copy)]
enum SharedMemory {
    /// The recipe's volume.
    Volume,
    /// Docker's default: a new tmpfs at every start.
    Private,
}

/// A machine that runs containers. Its directory is their working directory.
struct DockerHost {
    dir: PathBuf,
}

impl DockerHost {
    /// Runs `scenario` on a thread whose mounts are its own, and go with it.
    fn run(scenario: impl FnOnce(&Self) + Send) {
        // Not under /dev/shm, which the containers replace.
        let dir = tempfile::tempdir_in("/tmp").unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();

        in_mount_namespace(|| {
            let dir = dir.path().to_owned();
            fs::create_dir(dir.join("volume")).unwrap();
            mount_tmpfs(&dir.join("volume"), &volume_options());

            // Docker makes a missing directory like this one, as root.
            fs::create_dir(dir.join("mailboxes")).unwrap();

            // The containers' user may have no way to the build directory.
            let program = Path::new(env!("CARGO_BIN_EXE_plancast"));
            fs::write(dir.join("plancast"), "").unwrap();
            bind(program, &dir.join("plancast"));

            scenario(&Self { dir });
        });
    }

    /// The recipe's `install -d -o 1000`.
    fn give_mailboxes_to_user(&self) {
        chown(self.dir.join("mailboxes"), Some(USER), None).unwrap();
    }

    /// Starts `plancast` in a new container. `line` is split at its spaces.
    fn container(&self, memory: SharedMemory, line: &str) -> Process {
        in_mount_namespace(|| {
            let shm = Path::new("/dev/shm");
            match memory {
                SharedMemory::Volume => bind(&self.dir.join("volume"), shm),
                SharedMemory::Private => mount_tmpfs(shm, "size=64m"),
            }

            Process::spawn(
                Command::new(self.dir.join("plancast"))
                    .args(line.split(' '))
                    .current_dir(&self.dir)
                    .env_clear()
                    .uid(USER)
                    .gid(USER)
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .stderr(Stdio::piped()),
            )
        })
    }

    fn start_writer(&self, memory: SharedMemory) -> Process {
        let mut writer = self.container(memory, WRITER);
        writer.line();
        writer
    }

    /// Leaves its store on the volume.
    fn start_and_stop_writer(&self) {
        let writer = self.start_writer(SharedMemory::Volume);
        writer.signal(Signal::SIGTERM);
        writer.ok();
    }

    /// Starts a reader of the key 7.1.0 on the volume, and returns once it waits.
    fn start_reader(&self) -> Process {
        let reader = self.container(SharedMemory::Volume, "read engine 7.1.0");
        eventually("the reader waits", || {
            self.stat().contains(r#""waits_for":"7.1.0""#)
        });
        reader
    }

    fn dispatch(&self) {
        let plan = self.dir.join("plan");
        fs::write(&plan, "a plan").unwrap();
        fs::set_permissions(plan, Permissions::from_mode(0o644)).unwrap();

        let line = "dispatch 7.1.0 plan --to mailboxes/socket --readers 1";
        self.container(SharedMemory::Private, line).ok();
    }

    /// Of the store on the volume.
    fn stat(&self) -> String {
        let stat = self.container(SharedMemory::Volume, "stat engine --json");
        String::from_utf8(stat.ok()).unwrap()
    }
}

/// The mount options that the recipe gives to `docker volume create`.
fn volume_options() -> String {
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operating.md");
    let manual = fs::read_to_string(manual).unwrap();
    let (_, rest) = manual.split_once("--opt o=").unwrap();
    rest.split_whitespace().next().unwrap().to_owned()
}

/// A namespace belongs to a thread, and to the processes that the thread starts.
fn in_mount_namespace<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let isolated = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
        mount(None::<&str>, "/", None::<&str>, private, None::<&str>).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(isolated).join().unwrap())
}

fn mount_tmpfs(on: &Path, options: &str) {
    let tmpfs = Some("tmpfs");
    mount(tmpfs, on, tmpfs, MsFlags::empty(), Some(options)).unwrap();
}

fn bind(from: &Path, on: &Path) {
    mount(Some(from), on, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
}

#[test]
fn a_waiting_reader_is_served_by_a_writer_whose_container_has_restarted() {
    if !privileged() {
        return;
    }
    DockerHost::run(|host| {
        host.give_mailboxes_to_user();
        host.start_and_stop_writer();

        // The reader has the store open from before the restart.
        let reader = host.start_reader();
        let _writer = host.start_writer(SharedMemory::Volume);

        host.dispatch();
        assert_eq!(reader.ok(), b"a plan");
    });
}

/// Why the recipe does not lend the workers the `/dev/shm` of the writer's container.
#[test]
fn a_writer_that_restarts_on_a_new_tmpfs_leaves_its_readers_waiting() {
    if !privileged() {
        return;
    }
    DockerHost::run(|host| {
        host.give_mailboxes_to_user();
        host.start_and_stop_writer();

        let _reader = host.start_reader();
        let _writer = host.start_writer(SharedMemory::Private);

        host.dispatch();
        let stat = host.stat();
        assert!(stat.contains(r#""waits_for":"7.1.0""#), "{stat}");
        assert!(stat.contains(r#""published":0"#), "{stat}");
    });
}

#[test]
fn a_directory_that_docker_made_for_root_stops_the_writer_until_it_is_the_users() {
    if !privileged() {
        return;
    }
    DockerHost::run(|host| {
        let writer = host.container(SharedMemory::Volume, WRITER);
        let remedy = format!("Permission denied (os error 13); give user {USER} access");
        writer.fails(1, &format!("mailboxes/engine: {remedy}"));

        host.give_mailboxes_to_user();
        host.start_writer(SharedMemory::Volume);
    });
}
