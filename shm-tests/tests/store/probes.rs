//! Watching a process's allocations, system calls and signals, and counting across forks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::mem::offset_of;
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

/// One instruction of a seccomp filter.
fn instruction(code: u32, k: u32, skip_unless_equal: u8) -> libc::sock_filter {
    libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_unless_equal,
        k,
    }
}

/// Loads the 32 bits at this offset of `seccomp_data`.
fn load(offset: usize) -> libc::sock_filter {
    instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0)
}

fn unless_equal(value: u32, skip: u8) -> libc::sock_filter {
    instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, skip)
}

fn verdict(action: u32) -> libc::sock_filter {
    instruction(libc::BPF_RET, action, 0)
}

fn install(filter: &mut [libc::sock_filter]) {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    nix::sys::prctl::set_no_new_privs().unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program and its filter outlive the call, which copies them.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
    assert_eq!(status, 0);
}

/// From now on, any system call but `exit_group` kills this process with SIGSYS.
pub fn forbid_system_calls() {
    nix::sys::prctl::set_dumpable(false).unwrap();
    install(&mut [
        load(offset_of!(libc::seccomp_data, nr)),
        unless_equal(libc::SYS_exit_group as u32, 1),
        verdict(libc::SECCOMP_RET_ALLOW),
        verdict(libc::SECCOMP_RET_KILL_PROCESS),
    ]);
}

/// From now on, `MADV_WIPEONFORK` gives `EINVAL`, as it does in a sandbox that lacks it.
pub fn refuse_wipe_on_fork() {
    let low_half = if cfg!(target_endian = "big") { 4 } else { 0 };
    install(&mut [
        load(offset_of!(libc::seccomp_data, nr)),
        unless_equal(libc::SYS_madvise as u32, 3),
        load(offset_of!(libc::seccomp_data, args) + 2 * 8 + low_half),
        unless_equal(libc::MADV_WIPEONFORK as u32, 1),
        verdict(libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32),
        verdict(libc::SECCOMP_RET_ALLOW),
    ]);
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
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let kind = libc::MAP_SHARED | libc::MAP_ANON;
    // SAFETY: the mapping is new, aligned, zeroed, large enough, and never unmapped.
    unsafe {
        let counters = libc::mmap(std::ptr::null_mut(), N * 8, access, kind, -1, 0);
        assert_ne!(counters, libc::MAP_FAILED);
        &*counters.cast()
    }
}
