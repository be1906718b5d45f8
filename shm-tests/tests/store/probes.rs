//! Watching a process's allocations, system calls and signals, and counting across forks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

// Relaxed, both: only a process with one thread reads them.
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static SIGNALS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static COUNTING: Counting = Counting;
struct Counting;

// SAFETY: it hands every call to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

pub fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(Relaxed);
    work();
    ALLOCATIONS.load(Relaxed) - before
}

/// From now on, any system call but `exit_group` kills this process with SIGSYS.
pub fn forbid_system_calls() {
    let step = |code: u32, k, jt| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0), // The call's number.
        step(
            libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K,
            libc::SYS_exit_group as u32,
            1,
        ),
        step(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    nix::sys::prctl::set_dumpable(false).unwrap();
    nix::sys::prctl::set_no_new_privs().unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program and its filter outlive the call, which copies them.
    assert_eq!(
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) },
        0
    );
}

/// Makes SIGUSR1 interrupt system calls, and be counted.
pub fn count_signals() {
    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    let action = SigAction::new(
        SigHandler::Handler(count),
        SaFlags::empty(),
        SigSet::empty(),
    );
    // SAFETY: the handler touches only an atomic.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
}

pub fn signals() -> usize {
    SIGNALS.load(Relaxed)
}

/// Zeroed counters that forked children share.
pub fn shared_counters<const N: usize>() -> &'static [AtomicU64; N] {
    let (access, kind) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_SHARED | libc::MAP_ANON,
    );
    // SAFETY: the mapping is new, aligned, zeroed, large enough, and never unmapped.
    unsafe {
        let counters = libc::mmap(std::ptr::null_mut(), N * 8, access, kind, -1, 0);
        assert_ne!(counters, libc::MAP_FAILED);
        &*counters.cast()
    }
}
