use std::fs::File;
use std::sync::Arc;

use super::outcome::Ending;
use super::task::{Task, TaskSettings, report_ending};
use crate::error::error;
use crate::store::WAIT_SLICE;
use crate::store::inbox::OpenInbox;
use crate::{Deadline, Doorbell, ErrorKind, Result, Store};

/// Where a worker gets its tasks, one at a time and each at most once. It needs no connection to
/// the coordinator.
///
/// Besides the errors listed, calls can give `Removed`, `Damaged`, and `Forked` in a child process.
///
/// ```
/// # #[cfg(feature = "net")] {
/// # use plancast::{Plan, Round};
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let cluster = doc::Cluster::start()?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let mut plan = Plan::builder();
/// # let scan = plan.stage("scan orders")?;
/// # let plan = plan.build()?;
/// let mut inbox = store.inbox(4)?;
///
/// // In the coordinator:
/// let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [4]);
/// let query = coordinator.dispatch(&plan, round, timeout)?;
///
/// // The worker does this in a loop:
/// let task = inbox.next(timeout)?;
/// assert_eq!(task.payload()?.bytes(), b"scan orders");
/// task.succeed(b"1500 rows")?;
///
/// assert_eq!(query.wait()?.tasks[0].data, b"1500 rows");
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Inbox {
    attachment: Arc<OpenInbox>,
    settings: TaskSettings,
    /// An empty file to lengthen when the first task is taken, which tells a `LocalHost` of it.
    pub(crate) first_task_mark: Option<File>,
}

impl Store {
    /// Opens the inbox of the worker with this id, which the engine chooses. It closes when it and
    /// its task are dropped, and takes a slot and the id until its tasks' [kept
    /// views](Task::keep_view) are too.
    ///
    /// # Errors
    /// `AlreadyExists` if a live worker has the id; otherwise as for [`Store::writer`].
    pub fn inbox(&self, worker: u32) -> Result<Inbox> {
        let attachment = OpenInbox::new(&self.0, worker)?;
        Ok(Inbox {
            settings: TaskSettings::new(attachment.max_outcome()),
            attachment,
            first_task_mark: None,
        })
    }
}

impl Inbox {
    /// Sets the most data that a task may return. The default is as much as the store's
    /// [largest plan](crate::StoreOptions::max_plan).
    ///
    /// # Errors
    /// `InvalidInput` above that.
    pub fn set_max_outcome(&mut self, bytes: usize) -> Result<()> {
        let limit = self.attachment.max_outcome();
        if bytes > limit {
            return Err(error!(
                InvalidInput,
                "an outcome can be allowed {limit} bytes at most, not {bytes}; create the store with \
                 a higher plan limit"
            ));
        }
        self.settings.max_outcome = bytes;
        Ok(())
    }

    /// Takes the next task if one is waiting.
    ///
    /// # Errors
    /// `InvalidInput` if the last task has not been ended or dropped.
    pub fn try_next(&mut self) -> Result<Option<Task>> {
        if let Some(task) = self.take()? {
            return Ok(Some(task));
        }

        // A task that arrives before the doorbell is armed rings nothing, so look again after.
        self.attachment.sweep_if_due();
        if self.attachment.arm(None) {
            self.take()
        } else {
            Ok(None)
        }
    }

    /// Sleeps until there is a task.
    ///
    /// # Errors
    /// `TimedOut`, after which the wait can be resumed; otherwise as for [`try_next`](Self::try_next).
    pub fn next(&mut self, deadline: impl Into<Deadline>) -> Result<Task> {
        let deadline = deadline.into();
        loop {
            if let Some(task) = self.take()? {
                return Ok(task);
            }

            let attachment = &self.attachment;
            attachment.sweep_if_due();
            let slice = deadline
                .slice(WAIT_SLICE)
                .ok_or_else(|| error!(TimedOut, "timed out waiting for a task"))?;
            attachment.sleep_on_inbox(slice, || {
                attachment.is_called_for() || attachment.check_present().is_err()
            });
        }
    }

    /// A descriptor that rings when a task arrives after [`try_next`](Self::try_next) found none,
    /// and when a running task is told to stop.
    ///
    /// # Errors
    /// `Denied` or `Io` if its pipe cannot be made beside the store.
    pub fn doorbell(&self) -> Result<Doorbell> {
        Doorbell::new(&self.attachment)
    }

    #[inline(always)]
    fn take(&mut self) -> Result<Option<Task>> {
        let attachment = &self.attachment;
        attachment.check_process()?;
        attachment.check_present()?;
        if attachment.has_running_task() {
            return Err(error!(
                InvalidInput,
                "this worker has a task already; end or drop it first"
            ));
        }

        let Some(started) = attachment.start_task() else {
            return Ok(None);
        };
        if let Some(mark) = self.first_task_mark.take() {
            // Without the mark, a death in this task only delays the worker's replacement.
            let _ = mark.set_len(1);
        }
        let task = started
            .and_then(|(view, position)| Task::new(attachment, view, position, &mut self.settings));

        match task {
            Ok(task) => {
                // A stop that came before the doorbell was armed has rung nothing.
                if attachment.arm(None) && task.should_stop() {
                    attachment.ring_self();
                }
                Ok(Some(task))
            }
            // That is the query's trouble, not the worker's, which goes on waiting.
            Err(error) => {
                let ending = match error.kind() {
                    ErrorKind::Cancelled => Ending::Skipped,
                    _ => Ending::Failed(error.into()),
                };
                report_ending(attachment, &ending, &[]).map(|()| None)
            }
        }
    }
}

impl std::fmt::Debug for Inbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Inbox").field(&self.attachment).finish()
    }
}
