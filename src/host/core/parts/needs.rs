//! How much room those who came earlier are still going to need.

use std::collections::{BTreeMap, BTreeSet};

use super::ids::Turn;

/// Lengths by turn. They are rounded up to a few hundred classes, so that a question costs the same
/// however many there are.
#[derive(Debug, Default)]
pub(crate) struct Needs {
    by_class: BTreeMap<u64, BTreeSet<Turn>>,
}

impl Needs {
    pub(crate) fn insert(&mut self, turn: Turn, len: u64) {
        self.by_class.entry(class_of(len)).or_default().insert(turn);
    }

    pub(crate) fn remove(&mut self, turn: Turn, len: u64) {
        let class = class_of(len);
        if let Some(turns) = self.by_class.get_mut(&class) {
            turns.remove(&turn);
            if turns.is_empty() {
                self.by_class.remove(&class);
            }
        }
    }

    /// At least the largest length before `turn`, passing over that of `except`.
    pub(crate) fn largest_before(&self, turn: Turn, except: Option<Turn>) -> Option<u64> {
        let has_earlier = |turns: &BTreeSet<Turn>| turns.range(..turn).any(|t| Some(*t) != except);
        let (class, _) = self
            .by_class
            .iter()
            .rfind(|(_, turns)| has_earlier(turns))?;
        Some(*class)
    }
}

/// Keeps the highest four bits, so it adds an eighth at most.
fn class_of(len: u64) -> u64 {
    let step = 1 << len.max(1).ilog2().saturating_sub(3);
    len.checked_next_multiple_of(step).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_earlier_turns_count() {
        let mut needs = Needs::default();
        for (turn, len) in [(1, 100), (2, 1000), (3, 1 << 30)] {
            needs.insert(turn, len);
        }
        assert_eq!(needs.largest_before(1, None), None);
        assert_eq!(needs.largest_before(3, None), Some(1024));
        assert_eq!(needs.largest_before(3, Some(2)), Some(104));

        needs.remove(2, 1000);
        assert_eq!(needs.largest_before(3, None), Some(104));
    }
}
