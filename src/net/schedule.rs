//! Whose turn it is in an event loop. No operation here depends on the number of connections.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mio::Token;
use rustc_hash::FxHashSet;

/// How often each connection is checked for silence.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How late a check may be, so that one wake-up serves many.
const CHECK_SLACK: Duration = Duration::from_millis(100);
/// A check is one system call, so this many take a fraction of a millisecond.
const CHECKS_PER_TURN: usize = 128;

/// Connections that have something to do, in the order in which they came to have it.
#[derive(Default)]
pub(crate) struct ReadyQueue {
    order: VecDeque<Token>,
    members: FxHashSet<Token>,
}

impl ReadyQueue {
    /// One that is waiting already keeps its place.
    pub(crate) fn push(&mut self, token: Token) {
        let is_new = self.members.insert(token);
        if is_new {
            self.order.push_back(token);
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Token> {
        let token = self.order.pop_front()?;
        self.members.remove(&token);
        Some(token)
    }

    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

/// When connections are next checked. They all wait equally long, so a queue keeps them in order.
///
/// Nothing is ever removed early: the owner passes over the token of a connection that has gone.
#[derive(Default)]
pub(crate) struct CheckSchedule {
    queue: VecDeque<(Instant, Token)>,
    members: FxHashSet<Token>,
}

impl CheckSchedule {
    /// Has `token` checked once, within the interval.
    pub(crate) fn add(&mut self, token: Token, now: Instant) {
        let is_new = self.members.insert(token);
        if is_new {
            self.queue.push_back((now + CHECK_INTERVAL, token));
        }
    }

    /// Removes one turn's share of those that are due.
    pub(crate) fn take_due(&mut self, now: Instant) -> Vec<Token> {
        let mut due = Vec::new();
        while due.len() < CHECKS_PER_TURN
            && let Some(&(at, token)) = self.queue.front()
            && at <= now
        {
            self.queue.pop_front();
            self.members.remove(&token);
            due.push(token);
        }
        due
    }

    /// The longest that the loop may wait before it calls [`take_due`](Self::take_due).
    pub(crate) fn timeout(&self, now: Instant) -> Duration {
        match self.queue.front() {
            Some(&(at, _)) => (at + CHECK_SLACK).saturating_duration_since(now),
            None => Duration::MAX,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_waits_for_its_turn_once_however_many_events_it_has() {
        let mut queue = ReadyQueue::default();
        for token in [2, 1, 2, 1] {
            queue.push(Token(token));
        }
        assert_eq!(queue.pop(), Some(Token(2)));

        queue.push(Token(2));
        let rest: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(rest, [Token(1), Token(2)]);
    }

    #[test]
    fn checks_that_fall_due_together_are_spread_over_turns() {
        let start = Instant::now();
        let mut checks = CheckSchedule::default();
        for token in 0..=CHECKS_PER_TURN {
            checks.add(Token(token), start);
        }
        assert_eq!(checks.take_due(start), []);

        let later = start + checks.timeout(start);
        assert_eq!(checks.take_due(later).len(), CHECKS_PER_TURN);
        assert_eq!(checks.timeout(later), Duration::ZERO);
        assert_eq!(checks.take_due(later), [Token(CHECKS_PER_TURN)]);
        assert_eq!(checks.timeout(later), Duration::MAX);
    }
}
