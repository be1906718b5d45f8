//! How much room those who came earlier are still going to need.

use std::collections::BTreeMap;

/// A task set's number in the order of arrival on this host, which is also its place in line.
pub(crate) type SetId = u64;

/// Lengths by task set. They are rounded up to a few hundred classes, so that a question costs the same
/// however many there are.
#[derive(Debug, Default)]
pub(super) struct Needs {
    /// How many lengths of each class each set needs.
    by_class: BTreeMap<u64, BTreeMap<SetId, usize>>,
}

impl Needs {
    pub(super) fn insert(&mut self, set: SetId, len: u64) {
        *self
            .by_class
            .entry(class_of(len))
            .or_default()
            .entry(set)
            .or_default() += 1;
    }

    pub(super) fn remove(&mut self, set: SetId, len: u64) {
        let class = class_of(len);
        let Some(sets) = self.by_class.get_mut(&class) else {
            return;
        };
        match sets.get_mut(&set) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = sets.remove(&set),
        }
        if sets.is_empty() {
            self.by_class.remove(&class);
        }
    }

    /// The needs of the sets before `place`, the largest first. None is understated.
    pub(super) fn before(&self, place: SetId) -> impl Iterator<Item = (SetId, u64)> {
        self.by_class.iter().rev().flat_map(move |(class, sets)| {
            let earlier = sets.range(..place);
            earlier.flat_map(|(set, count)| std::iter::repeat_n((*set, *class), *count))
        })
    }
}

/// Keeps the highest four bits, so it adds an eighth at most.
pub(super) fn class_of(len: u64) -> u64 {
    let step = 1 << len.max(1).ilog2().saturating_sub(3);
    len.checked_next_multiple_of(step).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_earlier_sets_count_and_the_largest_comes_first() {
        let mut needs = Needs::default();
        for (set, len) in [(1, 100), (2, 1000), (2, 1001), (3, 1 << 30)] {
            needs.insert(set, len);
        }
        assert_eq!(needs.before(1).next(), None);
        assert!(needs.before(3).eq([(2, 1024), (2, 1024), (1, 104)]));

        needs.remove(2, 1000);
        assert!(needs.before(3).eq([(2, 1024), (1, 104)]));
    }
}
