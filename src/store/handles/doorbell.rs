use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use crate::Result;
use crate::store::attachment::Attachment;
use crate::store::format::WAIT_SLICE;
use crate::sys::bell::Bell;
use crate::sys::crash_point;
use crate::sys::fork::without_fork;

/// A descriptor that becomes readable when it is worth asking its handle again, for `epoll`,
/// PostgreSQL's latches or an async runtime.
///
/// Call [`clear`](Self::clear), try everything that you wait for (`try_view`, `try_next`), and poll
/// if nothing was ready. Each miss arms the doorbell. It can ring for nothing. A death rings no bell
/// until somebody notices it, so try again at least every [`Doorbell::POLL_TIMEOUT`].
///
/// ```
/// use rustix::event::{PollFd, PollFlags, poll};
/// # use plancast::{Doorbell, Keep, Key};
///
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let reader = store.reader()?;
/// # let writer = store.writer()?;
/// # let key = Key::new(7, 1, 0);
/// let doorbell = reader.doorbell()?;
/// std::thread::spawn(move || writer.publish(key, "scan orders", Keep::claims(1), timeout));
///
/// let view = loop {
///     doorbell.clear();
///     if let Some(view) = reader.try_view(key)? {
///         break view;
///     }
///     // The engine's own descriptors go here too.
///     poll(&mut [PollFd::new(&doorbell, PollFlags::IN)], Some(&Doorbell::POLL_TIMEOUT.try_into()?))?;
/// };
/// assert_eq!(view.bytes()?, b"scan orders");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Doorbell(Arc<Attachment>);

impl Doorbell {
    /// The longest poll with which deaths are still noticed within a second.
    pub const POLL_TIMEOUT: Duration = WAIT_SLICE;

    pub(crate) fn new(attachment: &Arc<Attachment>) -> Result<Self> {
        attachment.check_process()?;

        // The gate also keeps two threads from making a pipe each.
        without_fork(|| {
            if attachment.bell.get().is_none() {
                let bell = attachment.store.bells.create(attachment.slot())?;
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
