//! A host's directories and process group, and their end however the owner's comes.
//!
//! An owner that lives clears them away itself. For one that is killed, a shell stands by: it leads
//! the workers' process group, and the kernel signals it when the owner is gone. It is a shell
//! because a fork would keep a copy of the owner's memory, and no program of ours need be installed.
//!
//! If the shell is killed along with the owner, the directories stay until this user next starts a
//! host beside them. The owner holds a `flock` on each, by which the next one tells the dead.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use rustix::process::geteuid;

use super::{PROMPT, spawn_thread};
use crate::error::error;
use crate::sys::child::{self, Signal};
use crate::sys::fork::ForkGuard;
use crate::{Error, Result};

const PREFIX: &str = "plancast-host-";

/// The file in the first directory whose time says when the host last bound its socket.
const BOUND_MARK: &str = "bound";

/// Its arguments are a socket's path if the host has one elsewhere, the [`BOUND_MARK`], and the
/// directories. A socket that is newer than the mark is a successor's.
///
/// The end of its input would be no sure sign of the owner's
/// death, as a forked child of the owner keeps that open: hence USR2. The signals that it ignores
/// are those that a terminal or a service manager sends to everyone. A worker that is not quite dead
/// can add a file while a directory is being emptied, so `rm` has several tries.
const SCRIPT: &str = r#"
command -pv rm >/dev/null || exit
socket=$1 mark=$2
shift 2
end() {
    trap '' USR2
    [ -S "$socket" ] && [ -e "$mark" ] && ! [ "$socket" -nt "$mark" ] && command -p rm -f -- "$socket"
    for try in 1 2 3 4 5 6 7 8; do command -p rm -rf -- "$@" && break; done
    kill -s KILL 0
}
trap '' HUP INT QUIT TERM PIPE TSTP TTIN TTOU
trap 'end "$@"' USR2
echo
read -r nothing
end "$@"
"#;

/// Dropping it kills the process group, and removes the directories.
pub(super) struct Janitor {
    shell: Child,
    /// The other end of the shell's input and output.
    socket: UnixStream,
    /// Keeps the thread that spawned the shell, whose end the kernel takes for the owner's.
    _thread: mpsc::Sender<()>,
    dirs: [PathBuf; 2],
    locks: Vec<File>,
    fork: ForkGuard,
}

impl Janitor {
    /// Makes a private directory in each of `parents`. The host is to listen at `socket_file`, if that is
    /// not in one of them.
    pub(super) fn start(parents: [&Path; 2], socket_file: Option<&Path>) -> Result<Self> {
        let fork = ForkGuard::new()?;
        let dirs = [new_path_in(parents[0])?, new_path_in(parents[1])?];
        let failed = |e| {
            Error::os(
                "run /bin/sh, which cleans up if a host's owner is killed",
                e,
            )
        };

        let (socket, theirs) = UnixStream::pair().map_err(failed)?;
        let mut command = shell_command(&dirs, socket_file, theirs).map_err(failed)?;
        let (spawned, shell) = mpsc::channel();
        let (thread, dropped) = mpsc::channel();
        spawn_thread("plancast-janitor", move || {
            let _ = spawned.send(command.spawn());
            drop(command);
            let _ = dropped.recv();
        })?;
        let shell = shell
            .recv_timeout(PROMPT)
            .map_err(io::Error::other)
            .flatten();

        let mut janitor = Self {
            shell: shell.map_err(failed)?,
            socket,
            _thread: thread,
            dirs,
            locks: Vec::new(),
            fork,
        };

        // The shell writes a line once its traps are set.
        let socket = &mut janitor.socket;
        socket.set_read_timeout(Some(PROMPT)).map_err(failed)?;
        socket.read_exact(&mut [0]).map_err(|e| match e.kind() {
            io::ErrorKind::UnexpectedEof => error!(
                Unsupported,
                "/bin/sh finds no `rm`, with which it cleans up if a host's owner is killed; \
                 install coreutils or BusyBox"
            ),
            _ => failed(e),
        })?;

        for (parent, dir) in parents.into_iter().zip(&janitor.dirs) {
            sweep(parent);
            let failed = |e| Error::os(format_args!("create {}", dir.display()), e);
            janitor.locks.push(create_locked(dir).map_err(failed)?);
        }
        Ok(janitor)
    }

    /// Has the shell also remove the socket that the host has just bound.
    pub(super) fn adopt_socket(&self) -> Result<()> {
        let mark = self.dirs[0].join(BOUND_MARK);
        fs::write(&mark, "\n").map_err(|e| Error::os(format_args!("write {}", mark.display()), e))
    }

    pub(super) fn dirs(&self) -> &[PathBuf; 2] {
        &self.dirs
    }

    pub(super) fn process_group(&self) -> i32 {
        self.shell.id().cast_signed()
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        if self.fork.inherited() {
            return;
        }

        // The first pass does the work while the shell still stands by. The second takes what the
        // workers' own children added before they died with it.
        let _ = self.dirs.each_ref().map(fs::remove_dir_all);
        child::kill_group(&self.shell);
        let _ = self.shell.wait();
        for dir in &self.dirs {
            match fs::remove_dir_all(dir) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    tracing::warn!(%error, dir = %dir.display(), "cannot remove a host's files");
                }
                _ => {}
            }
        }
    }
}

fn new_path_in(parent: &Path) -> Result<PathBuf> {
    // The shell and the workers have working directories of their own.
    let absolute = std::path::absolute(parent)
        .map_err(|e| Error::os(format_args!("resolve {:?}", parent.display()), e))?;
    // The paths of sockets and mailboxes travel as text.
    if absolute.to_str().is_none() {
        let parent = absolute.display();
        return Err(error!(
            InvalidInput,
            "{parent} is not UTF-8; choose another directory"
        ));
    }
    Ok(absolute.join(format!("{PREFIX}{:016x}", crate::sys::random()?)))
}

fn shell_command(
    dirs: &[PathBuf; 2],
    socket_file: Option<&Path>,
    socket: UnixStream,
) -> io::Result<Command> {
    let socket_file = socket_file.map(std::path::absolute).transpose()?;
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", SCRIPT, "janitor"])
        .args([socket_file.unwrap_or_default(), dirs[0].join(BOUND_MARK)])
        .args(dirs)
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(socket.try_clone()?))
        .stdout(OwnedFd::from(socket))
        .stderr(Stdio::null())
        .process_group(0);
    child::signal_when_orphaned(&mut command, Signal::USR2);
    Ok(command)
}

fn create_locked(dir: &Path) -> io::Result<File> {
    DirBuilder::new().mode(0o700).create(dir)?;
    let lock = File::open(dir)?;
    lock.try_lock()?;
    Ok(lock)
}

/// Removes the directories of this user's dead hosts. A failure leaves them for the next sweep.
fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let digits = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        if digits.is_some_and(|it| it.len() == 16 && u64::from_str_radix(it, 16).is_ok()) {
            let _ = remove_if_abandoned(&entry.path());
        }
    }
}

fn remove_if_abandoned(dir: &Path) -> io::Result<()> {
    let found = dir.symlink_metadata()?;
    let is_ours = found.is_dir() && found.uid() == geteuid().as_raw();

    // An owner locks its directory before it puts anything there, so an empty one may be a new one.
    if is_ours && dir.read_dir()?.next().is_some() {
        let lock = File::open(dir)?;
        lock.try_lock()?;
        fs::remove_dir_all(dir)?;
    }
    Ok(())
}
