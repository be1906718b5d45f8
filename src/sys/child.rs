//! Child processes that do not outlive their parent: `PR_SET_PDEATHSIG` in `prctl(2)`.

use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{io, ptr};

pub(crate) use rustix::process::Signal;
use rustix::process::{self, Pid, WaitId, WaitIdOptions};

/// Has the kernel send `signal` to each process of `command` when the *thread* that spawned it ends,
/// as it does when this process is killed or calls `exec`. So spawn from a thread that lasts.
///
/// The child starts with no signal blocked, and with `signal` not ignored.
pub(crate) fn signal_when_orphaned(command: &mut Command, signal: Signal) {
    let parent = process::getpid();
    let prepare = move || {
        let mut none = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initializes `none`, and the default action runs no code of ours.
        unsafe {
            libc::signal(signal.as_raw(), libc::SIG_DFL);
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
        }
        process::set_parent_process_death_signal(Some(signal))?;

        // The parent may have died before that. One in an outer PID namespace has no id here.
        match process::getppid() {
            Some(found) if found != parent => Err(io::ErrorKind::BrokenPipe.into()),
            _ => Ok(()),
        }
    };
    // SAFETY: `prepare` makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

/// Waits until the child has ended, but does not reap it, so that its id cannot yet be another's.
pub(crate) fn await_exit(child: &Child) {
    let id = || WaitId::Pid(Pid::from_child(child));
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    // The only error is that it has ended and is reaped already, as where SIGCHLD is ignored.
    let _ = rustix::io::retry_on_intr(|| process::waitid(id(), options));
}

/// Sends SIGKILL to a child that has not been reaped.
pub(crate) fn kill(child: u32) {
    if let Some(pid) = Pid::from_raw(child.cast_signed()) {
        let _ = process::kill_process(pid, Signal::KILL);
    }
}

/// Sends SIGKILL to the process group of a `leader` that has not been reaped.
pub(crate) fn kill_group(leader: &Child) {
    let _ = process::kill_process_group(Pid::from_child(leader), Signal::KILL);
}
