//! The futures of readers, inboxes and tasks.
//!
//! None is an `async fn`, which would fix its deadline at the first poll rather than at the call.
//! Each takes its view or task in the poll that returns it, so dropping one loses nothing.

use std::time::Duration;

use super::handle::Watcher;
use crate::{Deadline, Inbox, Key, Reader, Result, Task, View};

impl Reader {
    /// Like [`wait`](Self::wait), for any runtime. A future that is dropped has spent no claim.
    /// [`Watcher`] has an example.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait) and [`doorbell`](Self::doorbell).
    pub fn wait_async(
        &self,
        key: Key,
        deadline: impl Into<Deadline>,
        watcher: &Watcher,
    ) -> impl Future<Output = Result<View>> + Send {
        let deadline = deadline.into();
        async move {
            let view = watcher.retry(self.doorbell()?, deadline, || self.try_view(key));
            match view.await? {
                Some(view) => Ok(view),
                // This does not sleep, and words the error.
                None => self.wait(key, Duration::ZERO),
            }
        }
    }
}

impl Inbox {
    /// Like [`next`](Self::next), for any runtime. A future that is dropped has taken no task.
    ///
    /// ```
    /// # use plancast::{Deadline, Inbox, Watcher};
    /// async fn work(mut inbox: Inbox, watcher: Watcher) -> plancast::Result<()> {
    ///     loop {
    ///         let task = inbox.next_async(Deadline::NEVER, &watcher).await?;
    ///         task.succeed(b"1500 rows")?;
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    /// As for [`next`](Self::next) and [`doorbell`](Self::doorbell).
    pub fn next_async(
        &mut self,
        deadline: impl Into<Deadline>,
        watcher: &Watcher,
    ) -> impl Future<Output = Result<Task>> + Send {
        let deadline = deadline.into();
        async move {
            let task = watcher.retry(self.doorbell()?, deadline, || self.try_next());
            match task.await? {
                Some(task) => Ok(task),
                // This does not sleep, and words the error.
                None => self.next(Duration::ZERO),
            }
        }
    }
}

impl Task {
    /// Like [`sleep`](Self::sleep), for any runtime. With [`Deadline::NEVER`] it ends only when the
    /// task should stop, so a `select` of this and the task's own work hears of a cancel at once.
    ///
    /// # Errors
    /// As for [`check`](Self::check) and [`Inbox::doorbell`].
    pub fn sleep_async(
        &self,
        deadline: impl Into<Deadline>,
        watcher: &Watcher,
    ) -> impl Future<Output = Result<()>> + Send {
        let deadline = deadline.into();
        async move {
            let check = || self.check().map(|()| None::<()>);
            watcher.retry(self.doorbell()?, deadline, check).await?;
            Ok(())
        }
    }
}
