//! Doorbells: a futex cannot be polled, so a handle can ask for a descriptor instead.
//!
//! The handle arms its slot, looks at its condition once more, and polls. A waker changes the
//! condition, disarms the slot and writes to the pipe. As in `signal`, a `SeqCst` fence on each
//! side makes one of them see the other.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::attachment::Attachment;
use super::segment::Segment;
use crate::sys::bell::Bell;
use crate::sys::fork::without_fork;
use crate::sys::sync::{Acquire, Relaxed, Release, SeqCst, fence};
use crate::sys::{crash_point, file};
use crate::{ErrorKind, Result};

// `Slot::bell` is a link to a bucket, or one of these.
const ANY_BUCKET: u32 = u32::MAX;
const NO_BUCKET: u32 = u32::MAX - 1;

const LAST_PIPE: u32 = 255;

/// How many other handles' pipes a process keeps open.
const CACHED_BELLS: usize = 32;

/// A descriptor that becomes readable when it is worth asking its handle again, for `epoll`,
/// PostgreSQL's latches or an async runtime.
///
/// Call [`clear`](Self::clear), try everything that you wait for (`try_view`, `try_next`), and poll
/// if nothing was ready. Each miss arms the doorbell. It can ring for nothing. A death rings no bell
/// until somebody notices it, so try again at least every [`Doorbell::PATIENCE`].
///
/// ```
/// use rustix::event::{PollFd, PollFlags, poll};
/// # use plancast::{Doorbell, Keep, Key};
///
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let patience = std::time::Duration::from_secs(30);
/// # let (reader, writer, key) = (store.reader()?, store.writer()?, Key::new(7, 1, 0));
/// let doorbell = reader.doorbell()?;
/// std::thread::spawn(move || writer.publish(key, "scan orders", Keep::claims(1), patience));
/// let view = loop {
///     doorbell.clear();
///     if let Some(view) = reader.try_view(key)? {
///         break view;
///     }
///     // The engine's own descriptors go here too.
///     poll(&mut [PollFd::new(&doorbell, PollFlags::IN)], Some(&Doorbell::PATIENCE.try_into()?))?;
/// };
/// assert_eq!(view.bytes()?, b"scan orders");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Doorbell(Arc<Attachment>);

impl Doorbell {
    /// The longest poll with which deaths are still noticed within a second.
    pub const PATIENCE: Duration = super::signal::WAIT_SLICE;

    pub(crate) fn new(attachment: &Arc<Attachment>) -> Result<Self> {
        attachment.check_process()?;
        let segment = &attachment.segment;
        // The gate also keeps two threads from making a pipe each.
        without_fork(|| {
            if attachment.bell.get().is_none() {
                let bell = segment.make_bell(attachment.slot)?;
                crash_point!("bell.created");
                attachment.bell.get_or_init(|| bell);
            }
            Ok(Self(Arc::clone(attachment)))
        })
    }

    /// Makes the descriptor unreadable until it rings again.
    pub fn clear(&self) {
        if !self.0.is_inherited() {
            self.bell().clear();
        }
    }

    fn bell(&self) -> &Bell {
        self.0
            .bell
            .get()
            .expect("a doorbell is made only after its pipe")
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell().as_fd()
    }
}

impl AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Attachment {
    /// Arms the doorbell for a bucket, or just for inboxes. False if the handle has none.
    #[inline]
    pub(crate) fn arm(&self, bucket: Option<usize>) -> bool {
        if self.bell.get().is_none() {
            return false;
        }
        let wanted = bucket.map_or(NO_BUCKET, |bucket| bucket as u32 + 1);
        // Release: pairs with the swap in `ring`, which then finds the pipe.
        let _ = self.segment.slots[self.slot]
            .bell
            .fetch_update(Release, Relaxed, |armed| {
                Some(if armed == 0 || armed == wanted {
                    wanted
                } else {
                    ANY_BUCKET
                })
            });
        fence(SeqCst); // Pairs with the fences in `ring` and `ring_bucket`.
        crash_point!("bell.armed");
        if let Some(bucket) = bucket {
            self.segment.buckets[bucket].signal.announce_doorbell();
        }
        true
    }

    pub(crate) fn ring_self(&self) {
        self.segment.ring(self.slot);
    }
}

/// A slot, its incarnation, and the number in its pipe's name.
type Pipe = (usize, u64, u32);

/// Open pipes, so that ringing is one `write`.
#[derive(Default)]
pub(super) struct Ringer(Mutex<[Option<(Pipe, Bell)>; CACHED_BELLS]>);

impl Segment {
    fn bell_path(&self, slot: usize, pipe: u32) -> PathBuf {
        self.path
            .with_file_name(format!(".plancast-{:016x}-{slot}-{pipe}", self.geometry.id))
    }

    /// Relaxed: it is set before the slot is armed, and `ring` acquires that.
    fn pipe_of(&self, slot: usize) -> u32 {
        self.slots[slot].pipe.load(Relaxed).min(LAST_PIPE)
    }

    /// In a sticky directory such as `/dev/shm`, only its owner can remove a dead process's pipe.
    /// So a slot has several names to choose from.
    fn make_bell(&self, slot: usize) -> Result<Bell> {
        let group = file::shared_group(&file::metadata(&self.file)?);
        let mut pipe = 0;
        loop {
            self.slots[slot].pipe.store(pipe, Relaxed); // See `pipe_of`.
            crash_point!("bell.named");
            match Bell::create(&self.bell_path(slot, pipe), group) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && pipe < LAST_PIPE => {
                    pipe += 1
                }
                made => return made,
            }
        }
    }

    pub(super) fn ring_bucket(&self, bucket: usize) {
        fence(SeqCst); // Pairs with the fence in `arm`.
        for slot in self.used_slots() {
            let armed = self.slots[slot].bell.load(Relaxed); // Ordered by the fence.
            if armed == ANY_BUCKET || armed as usize == bucket + 1 {
                self.ring(slot);
            }
        }
    }

    /// Rings a slot's doorbell if it is armed.
    pub(super) fn ring(&self, slot: usize) {
        fence(SeqCst); // Pairs with the fence in `arm`, and orders the accesses below.
        let Some(record) = self.slots.get(slot) else {
            return;
        };
        if record.bell.load(Relaxed) == 0 {
            return;
        }
        let armed_by = self.slot_word(slot).incarnation();
        if record.bell.swap(0, Acquire) == 0 {
            return;
        }
        crash_point!("bell.disarmed");
        let pipe = (slot, self.slot_word(slot).incarnation(), self.pipe_of(slot));
        // Never wait for the cache: in a forked child, its lock may belong to a thread that is gone.
        let mut cache = self.ringer.0.try_lock().ok();
        let mut uncached = None;
        // If the slot has changed hands meanwhile, its new owner may be about to replace the pipe.
        let place = match &mut cache {
            Some(cache) if pipe.1 == armed_by => &mut cache[slot % CACHED_BELLS],
            _ => &mut uncached,
        };
        if place.as_ref().is_none_or(|(cached, _)| *cached != pipe) {
            *place = Bell::open(&self.bell_path(slot, pipe.2))
                .ok()
                .map(|bell| (pipe, bell));
        }
        if let Some((_, bell)) = place {
            bell.ring();
            crash_point!("bell.rung");
        }
    }

    pub(super) fn remove_bell(&self, slot: usize) {
        self.slots[slot].bell.store(0, Relaxed); // Its owner is gone, or the store is.
        crash_point!("bell.silenced");
        // The lower numbers are other users' leftovers, which this one may have the right to remove.
        for pipe in 0..=self.pipe_of(slot) {
            let _ = std::fs::remove_file(self.bell_path(slot, pipe));
        }
        crash_point!("bell.removed");
    }
}
