//! The keys that the engine has cancelled.
//!
//! Hosts remember a cancel only for a while, and only if they were there to hear it. So it is the
//! coordinator that keeps a later dispatch of the key from running.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::error::{error, prefix};
use crate::{Error, Key};

/// A cancel overtakes its dispatch by moments, so the oldest of this many is long past. They take
/// some 30 MiB, or three times that if each has a reason of its own.
const MAX_KEYS: usize = 200_000;
const REASON_BYTES: usize = 256;

#[derive(Debug, Default)]
pub(super) struct CancelledKeys {
    reasons: HashMap<Key, Arc<str>>,
    /// The oldest first.
    keys: VecDeque<Key>,
}

impl CancelledKeys {
    /// The first reason for a key stays.
    pub(super) fn insert(&mut self, key: Key, reason: &str) {
        if self.reasons.contains_key(&key) {
            return;
        }
        let reason = prefix(reason, REASON_BYTES);
        let last = self.keys.back().map(|last| &self.reasons[last]);
        let same = last.filter(|last| ***last == *reason).cloned();
        self.reasons
            .insert(key, same.unwrap_or_else(|| reason.into()));
        self.keys.push_back(key);

        if self.keys.len() > MAX_KEYS
            && let Some(oldest) = self.keys.pop_front()
        {
            self.reasons.remove(&oldest);
        }
    }

    /// The error of a query with this key.
    pub(super) fn verdict(&self, key: Key) -> Option<Error> {
        let reason = self.reasons.get(&key)?;
        Some(error!(Cancelled, "{key} was cancelled: {reason}"))
    }
}
