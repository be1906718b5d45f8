//! How a child starts: the test binary is run again, and a constructor takes over before `main`.
//!
//! The child so has one thread, as `unshare`, `fork` and seccomp want, and inherits no handle. Its
//! body is named by its distance from a function here, which is the same in every run of a binary.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::channel::Channel;
use crate::child::{Body, Child};
use crate::expect::Outcome;
use crate::forking::exit;
use crate::isolation;

/// Set to the scene's directory, in a child.
pub(crate) const SCENE_VARIABLE: &str = "PLANCAST_TEST_SCENE";
/// Set to the offset of what to run, in a process of [`command`].
const MAIN_VARIABLE: &str = "PLANCAST_TEST_MAIN";

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = take_over;

pub(crate) fn offset_of(body: Body) -> usize {
    (body as usize).wrapping_sub(CONSTRUCTOR as usize)
}

/// A command whose processes run `main`, such as the workers of a `LocalHost`. They have no way to
/// the test but their exit status.
pub fn command(main: fn() -> Outcome) -> Command {
    let offset = (main as usize).wrapping_sub(CONSTRUCTOR as usize);
    let mut command = Command::new("/proc/self/exe");
    command.env(MAIN_VARIABLE, offset.to_string());
    command
}

extern "C" fn take_over() {
    static CHILD: OnceLock<Child> = OnceLock::new();

    if let Ok(offset) = std::env::var(MAIN_VARIABLE) {
        let address = (CONSTRUCTOR as usize).wrapping_add(offset.parse().unwrap());
        // SAFETY: the offset is that of such a function, in another run of this very executable.
        let main: fn() -> Outcome = unsafe { std::mem::transmute(address) };
        exit(std::panic::catch_unwind(main).is_err().into())
    }

    let Some(dir) = std::env::var_os(SCENE_VARIABLE).map(PathBuf::from) else {
        return;
    };
    // SAFETY: there is one thread yet, and ignoring a signal, as `main` would, runs no handler.
    unsafe {
        std::env::remove_var(SCENE_VARIABLE);
        signal(Signal::SIGPIPE, SigHandler::SigIgn).unwrap();
    }
    let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
    let me: &'static Child = CHILD.get_or_init(|| Child {
        channel: Channel::new(socket.into(), None),
        dir,
    });
    std::panic::set_hook(Box::new(move |panic| {
        me.channel.send(Err::<(), _>(panic.to_string()));
        exit(1)
    }));
    set_pdeathsig(Signal::SIGKILL).unwrap();

    let offset: usize = me.recv();
    isolation::enter(me, &me.recv::<Vec<_>>());
    // SAFETY: the offset is `offset_of` a `Body`, in another run of this very executable.
    let body: Body = unsafe { std::mem::transmute((CONSTRUCTOR as usize).wrapping_add(offset)) };
    let Ok(()) = body(me);
    exit(0)
}
