//! The thread that a user starts in order to await doorbells.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::registry::Registry;
use crate::sys::signals::spawn_masked;
use crate::{Deadline, Doorbell, Error, Result};

/// A thread that watches [doorbells](Doorbell) and wakes futures, so that readers, inboxes and
/// tasks can be awaited on any runtime.
///
/// One is enough for a process. Clones share the thread, which takes no signal and ends after the
/// last of them is dropped. It does not survive `fork`: in a child, waits give `Forked`.
///
/// While a handle is awaited, leave its doorbell to that one watcher. A ring that someone else
/// clears delays the wait by up to [`Doorbell::POLL_TIMEOUT`].
///
/// ```
/// use plancast::{Keep, Key, Watcher};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let reader = store.reader()?;
/// # let writer = store.writer()?;
/// # let key = Key::new(7, 1, 0);
/// let watcher = Watcher::start()?;
/// std::thread::spawn(move || writer.publish(key, "scan orders", Keep::claims(1), timeout));
///
/// let view = reader.wait_async(key, timeout, &watcher).await?;
/// assert_eq!(view.bytes()?, b"scan orders");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Watcher(Arc<Owner>);

/// What the clones hold and the thread does not.
struct Owner(Arc<Registry>);

impl Watcher {
    /// Starts the thread. Do so once, and give a clone to each task that waits.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let dir = tempfile::tempdir_in("/dev/shm")?;
    /// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
    /// # let (key, timeout) = (plancast::Key::new(7, 1, 0), std::time::Duration::from_secs(30));
    /// let watcher = plancast::Watcher::start()?;
    ///
    /// let (reader, watcher) = (store.reader()?, watcher.clone());
    /// let waiting = tokio::spawn(async move { reader.wait_async(key, timeout, &watcher).await });
    ///
    /// store.writer()?.publish(key, "scan orders", plancast::Keep::claims(1), timeout)?;
    /// assert_eq!(waiting.await??.bytes()?, b"scan orders");
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// `Io` or `Full` if the process can have no more threads or descriptors.
    pub fn start() -> Result<Self> {
        let registry = Arc::new(Registry::new()?);
        let for_thread = Arc::clone(&registry);
        spawn_masked("plancast-watch", move || for_thread.run())
            .map_err(|e| Error::os("start the watcher's thread", e))?;
        Ok(Self(Arc::new(Owner(registry))))
    }

    /// Calls `attempt` until it gives something, or gives `None` at the deadline. Each miss must
    /// arm `doorbell`.
    pub(super) async fn retry<T>(
        &self,
        doorbell: Doorbell,
        deadline: Deadline,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let Owner(registry) = &*self.0;
        registry.check_process()?;

        // What is ready already costs no system call.
        if let Some(value) = attempt()? {
            return Ok(Some(value));
        }

        let wait = registry.begin_wait(&doorbell)?;
        poll_fn(|context| {
            // A death rings no bell, so every sleep has a limit.
            let slice = deadline.slice(Doorbell::POLL_TIMEOUT);
            if let Some(slice) = slice {
                wait.set_waker(context.waker(), Instant::now() + slice)?;
            }

            match attempt()? {
                None if slice.is_some() => Poll::Pending,
                result => Poll::Ready(Ok(result)),
            }
        })
        .await
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}
