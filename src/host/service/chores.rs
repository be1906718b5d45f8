//! Cancels that are still to be recorded in the store.

use super::{LOCK_PATIENCE, Service};
use crate::store::Cause;
use crate::{ErrorKind, Key, Session};

/// Work that needs the writers' lock, and so may have to wait for a stopped writer.
pub(super) enum Chore {
    Verdict(Key, Cause, String),
    EndSession(Session, String),
}

impl Service {
    pub(super) fn chore(&mut self, chore: Chore) {
        self.chores.push_back(chore);
        if self.chores.len() == 1 {
            self.do_chores();
        }
    }

    pub(super) fn do_chores(&mut self) {
        while let Some(chore) = self.chores.front() {
            let done = match chore {
                Chore::Verdict(key, cause, reason) => {
                    self.writer
                        .record_cancel(*key, *cause, reason, LOCK_PATIENCE.into())
                }
                Chore::EndSession(session, reason) => {
                    self.writer
                        .end_session(*session, reason, LOCK_PATIENCE.into())
                }
            };
            match done {
                Err(error) if error.kind() == ErrorKind::TimedOut => return self.must_retry = true,
                // With no entry free for a tombstone, late readers time out instead.
                Err(error) => tracing::warn!(%error, "cannot record a cancel"),
                Ok(()) => {}
            }
            self.chores.pop_front();
        }
    }
}
