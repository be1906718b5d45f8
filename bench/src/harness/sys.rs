//! The benchmark's unsafe code: futexes, shared mappings and allocator settings.

use std::fs::File;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memmap2::{MmapOptions, MmapRaw};
use nix::time::ClockId;
use shared_memory::Shmem;

/// Time on a clock that every process shares.
pub fn now() -> Duration {
    ClockId::CLOCK_MONOTONIC
        .now()
        .expect("Linux has a monotonic clock")
        .into()
}

/// Stops glibc from returning freed memory to the kernel. A worker that decodes plans would otherwise
/// fault the same pages in for every one, which no tuned engine does.
pub fn keep_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets parameters of the allocator.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 256 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
    }
}

/// A number that only rises, and that processes can sleep on. It has a cache line to itself.
#[repr(C, align(128))]
pub struct Level(AtomicU32);

impl Level {
    pub fn get(&self) -> u32 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, level: u32) {
        self.0.store(level, SeqCst);
    }

    pub fn set_and_wake(&self, level: u32) {
        self.set(level);
        self.futex(libc::FUTEX_WAKE, i32::MAX as u32);
    }

    pub fn wait_for(&self, level: u32) {
        loop {
            let seen = self.get();
            if seen >= level {
                return;
            }
            self.futex(libc::FUTEX_WAIT, seen);
        }
    }

    #[inline(always)]
    fn futex(&self, operation: i32, value: u32) {
        let timeout = std::ptr::null::<libc::timespec>();
        // SAFETY: the word is valid for the call, and only read.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation, value, timeout) };
    }
}

/// The page behind a [`Board`](super::board::Board). Every access is `SeqCst`, so each load pairs
/// with the store that it reads.
#[repr(C)]
pub struct Page {
    /// The last round that the readers may wait for.
    pub gate: Level,
    /// The last round that was published, for contenders with no signal of their own.
    pub published: Level,
    /// Tells the grid's readers what to read.
    pub reading: Level,
    /// The number of times that everyone has acknowledged.
    pub completed: Level,
    pub pending: AtomicU32,
    pub sum: AtomicU64,
    pub last_acknowledged_ns: AtomicU64,
}

pub struct SharedPage(MmapRaw);

impl SharedPage {
    pub fn open(path: &Path) -> Result<Self> {
        let len = size_of::<Page>();
        let file = reserve(path, len)?;
        Ok(Self(MmapOptions::new().len(len).populate().map_raw(&file)?))
    }
}

impl Deref for SharedPage {
    type Target = Page;

    fn deref(&self) -> &Page {
        // SAFETY: the mapping is page-aligned and large enough, and `Page` is made of atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

fn reserve(path: &Path, len: usize) -> Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
        .with_context(|| format!("open {}", path.display()))?;

    nix::fcntl::posix_fallocate(&file, 0, len as i64)
        .with_context(|| format!("reserve {len} bytes for {}", path.display()))?;
    Ok(file)
}

/// A file, mapped shared with every page faulted in, and in huge pages if a store would be.
pub struct Arena {
    _reservation: MmapRaw,
    start: *mut u8,
    len: usize,
}

impl Arena {
    pub fn open(path: &Path, len: usize) -> Result<Self> {
        const HUGE_PAGE: usize = 2 << 20;
        const MADV_COLLAPSE: i32 = 25;

        let whole = len.next_multiple_of(HUGE_PAGE);
        let file = reserve(path, whole)?;

        // A larger range of addresses is taken first, so that the start can be aligned.
        let reservation = MmapOptions::new().len(whole + HUGE_PAGE).map_raw(&file)?;
        let start = reservation
            .as_mut_ptr()
            .map_addr(|at| at.next_multiple_of(HUGE_PAGE));

        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
        // SAFETY: it replaces a part of the reservation, which nothing refers to. The advice keeps
        // the contents, and may fail.
        unsafe {
            let mapped = libc::mmap(start.cast(), whole, access, flags, file.as_raw_fd(), 0);
            ensure!(mapped != libc::MAP_FAILED, "map {}", path.display());
            libc::madvise(mapped, whole, MADV_COLLAPSE);
        }

        Ok(Self {
            _reservation: reservation,
            start,
            len,
        })
    }
}

/// Memory that one process fills, and that others read between its signal and their acknowledgement.
pub trait Shared {
    fn region(&self) -> (*mut u8, usize);

    fn bytes(&self) -> &[u8] {
        let (start, len) = self.region();
        // SAFETY: it is mapped while `self` lives, and not written until every reader is done.
        unsafe { std::slice::from_raw_parts(start, len) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.region();
        // SAFETY: it is mapped writable while `self` lives, and nobody reads before the signal.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }

    fn fill(&mut self, bytes: &[u8]) {
        self.bytes_mut().copy_from_slice(bytes);
    }
}

impl Shared for Arena {
    fn region(&self) -> (*mut u8, usize) {
        (self.start, self.len)
    }
}

impl Shared for Shmem {
    fn region(&self) -> (*mut u8, usize) {
        (self.as_ptr(), self.len())
    }
}
