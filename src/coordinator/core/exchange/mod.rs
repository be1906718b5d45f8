//! What the producers of each materialized edge have committed, and its lineage.
//!
//! A task that runs again need not write what it wrote before. If some consumers read its old
//! output and some the new, rows would be lost and doubled. Four rules prevent that:
//!
//! 1. **All the outputs of an exchange were made the same way**: by one *recipe* (plan, stage,
//!    parameters and selections), from one *basis* (the digests of all their inputs). A round that
//!    brings another makes the outputs missing, and the late successes of earlier rounds no longer count.
//! 2. **An output that comes back with another digest makes missing all that was built on it**, in
//!    every exchange downstream. One with the same digest changes nothing.
//! 3. **Consumers read a [`Snapshot`]**, so nothing is replaced under them.
//! 4. **What one stage wrote for several edges is written again together.** Those exchanges are
//!    *siblings*. When one goes, what was built on it counts as built on the others.
//!
//! An exchange belongs to the query whose edge it is, or else to the engine's handle and to every
//! query that uses it.

mod files;
mod snapshot;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::peers::Peers;
use crate::StageId;
pub(super) use files::{Committed, Discards, EdgeFiles, EdgePath};
pub(crate) use snapshot::Snapshot;

pub(super) type ExchangeId = u64;

/// Stands for a value in comparisons within this process.
pub(super) fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Debug, Default)]
struct Producer {
    output: Option<Arc<Committed>>,
    /// The digest of its latest output, which is remembered when that is lost.
    digest: Option<u64>,
    /// The fingerprint of what its task alone was given: its own parameters.
    share: Option<u64>,
}

#[derive(Debug, Default)]
pub(crate) struct Exchange {
    partitions: u32,
    producers: Vec<Producer>,
    /// Made when it is asked for, and dropped when an output changes.
    snapshot: Option<Arc<Snapshot>>,
    users: usize,

    recipe: Option<u64>,
    /// Counts the changes of the recipe, or of any producer's share.
    edition: u64,
    /// `None` until a stage begins to write, and after an exchange upstream has changed.
    basis: Option<u64>,
    /// The sum of the fingerprints of each producer with its digest.
    content: u64,
    /// Counts the outputs that have come back with another digest.
    changes: u64,
    /// For each last stage that has read it, the count of changes when it first did.
    first_read: BTreeMap<StageId, u64>,
    /// The recipes of those of them that have begun anew, with all their tasks, since the last change.
    /// Two queries can read one exchange from stages that have the same id.
    begun_anew: BTreeSet<u64>,
    /// The kept exchanges that its producers have written with it, each with its edition then.
    siblings: BTreeMap<ExchangeId, u64>,
    /// The exchanges that its outputs were built on, and those that have been built on them.
    parents: BTreeSet<ExchangeId>,
    children: BTreeSet<ExchangeId>,
}

impl Exchange {
    pub(crate) fn producers(&self) -> u32 {
        self.producers.len() as u32
    }

    pub(crate) fn partitions(&self) -> u32 {
        self.partitions
    }

    /// The producers that have no output, or have lost it.
    pub(crate) fn missing(&self) -> Vec<u32> {
        (0..self.producers())
            .filter(|it| self.output(*it).is_none())
            .collect()
    }

    pub(crate) fn snapshot(&mut self) -> Arc<Snapshot> {
        let snapshot = self.snapshot.get_or_insert_with(|| {
            let outputs = self.producers.iter().map(|it| it.output.clone());
            Arc::new(Snapshot::new(
                self.partitions,
                self.content,
                outputs.collect(),
            ))
        });
        Arc::clone(snapshot)
    }

    pub(super) fn output(&self, producer: u32) -> Option<&Committed> {
        self.producers.get(producer as usize)?.output.as_deref()
    }

    pub(super) fn edition(&self) -> u64 {
        self.edition
    }

    pub(super) fn is_made_by(&self, recipe: u64) -> bool {
        self.recipe == Some(recipe)
    }

    pub(super) fn basis(&self) -> Option<u64> {
        self.basis
    }

    pub(super) fn content(&self) -> u64 {
        self.content
    }

    /// Makes way for a round that runs these producers, each with its share. Their old outputs are
    /// missing from now on, and so are all the others if they were made another way.
    pub(super) fn supersede(&mut self, recipe: u64, shares: &[(u32, u64)]) {
        let differs = |&(producer, share): &(u32, u64)| {
            let before = self.producers[producer as usize].share;
            before.is_some_and(|before| before != share)
        };
        if !self.is_made_by(recipe) || shares.iter().any(differs) {
            self.recipe = Some(recipe);
            self.edition += 1;
            self.siblings.clear();
            for producer in &mut self.producers {
                producer.output = None;
                producer.share = None;
            }
        }

        for &(producer, share) in shares {
            let producer = &mut self.producers[producer as usize];
            producer.output = None;
            producer.share = Some(share);
        }
        self.snapshot = None;
    }

    /// Notes that tasks of `stage`, which writes no mailboxes, are about to read it. False if only
    /// some of them are, and the results that they would add to may be built on other outputs.
    pub(super) fn begin_results(&mut self, stage: StageId, recipe: u64, is_whole: bool) -> bool {
        if *self.first_read.entry(stage).or_insert(self.changes) == self.changes {
            return true;
        }
        if is_whole {
            self.begun_anew.insert(recipe);
        }
        self.begun_anew.contains(&recipe)
    }

    /// Makes every output missing. Their digests stay, so that equal ones change nothing.
    pub(super) fn drop_outputs(&mut self) {
        self.drop_outputs_where(|_| true);
    }

    pub(super) fn drop_lost_outputs(&mut self, peers: &Peers) {
        self.drop_outputs_where(|output| output.is_lost(peers));
    }

    fn drop_outputs_where(&mut self, is_gone: impl Fn(&Committed) -> bool) {
        for producer in &mut self.producers {
            if producer.output.take_if(|output| is_gone(output)).is_some() {
                self.snapshot = None;
            }
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Exchanges(BTreeMap<ExchangeId, Exchange>);

impl Exchanges {
    /// Makes an exchange with one user.
    pub(super) fn create(&mut self, id: ExchangeId, producers: u32, partitions: u32) {
        let exchange = Exchange {
            partitions,
            producers: (0..producers).map(|_| Producer::default()).collect(),
            users: 1,
            ..Exchange::default()
        };
        self.0.insert(id, exchange);
    }

    pub(super) fn find(&self, id: ExchangeId) -> Option<&Exchange> {
        self.0.get(&id)
    }

    /// An exchange that the caller is a user of.
    pub(super) fn get(&self, id: ExchangeId) -> &Exchange {
        &self.0[&id]
    }

    pub(super) fn get_mut(&mut self, id: ExchangeId) -> &mut Exchange {
        let exchange = self.0.get_mut(&id);
        exchange.expect("an exchange stays while it has a user or a relative")
    }

    pub(super) fn add_user(&mut self, id: ExchangeId) {
        self.get_mut(id).users += 1;
    }

    pub(super) fn remove_user(&mut self, id: ExchangeId) {
        let exchange = self.get_mut(id);
        exchange.users -= 1;
        if exchange.users != 0 {
            return;
        }

        // What was built on it is still built on what it was, and on the runs that wrote it.
        let children = std::mem::take(&mut exchange.children);
        let mut parents = self.take_parents(id);
        parents.extend(self.siblings(id));
        for child in children {
            self.get_mut(child).parents.remove(&id);
            self.add_parents(child, parents.iter().copied());
        }
        self.0.remove(&id);
    }

    /// The kept exchanges that were written together with this one, and still hold that stage's outputs.
    pub(super) fn siblings(&self, id: ExchangeId) -> impl Iterator<Item = ExchangeId> {
        let siblings = self.get(id).siblings.iter();
        siblings.filter_map(|(&sibling, &edition)| {
            (self.find(sibling)?.edition == edition).then_some(sibling)
        })
    }

    /// Notes that a stage is about to write an exchange from `inputs`, whose contents give `basis`.
    /// It is `keeping` its outputs in these exchanges, at these editions.
    pub(super) fn begin_writing(
        &mut self,
        id: ExchangeId,
        basis: u64,
        inputs: &[ExchangeId],
        keeping: &[(ExchangeId, u64)],
    ) {
        let exchange = self.get_mut(id);
        let others = keeping.iter().copied().filter(|(other, _)| *other != id);
        exchange.siblings = others.collect();

        if exchange.basis.replace(basis) != Some(basis) {
            exchange.drop_outputs();
            self.take_parents(id);
        }
        self.add_parents(id, inputs.iter().copied());
    }

    /// Takes a producer's output. Returns whether it differs from the one before.
    pub(super) fn commit(&mut self, id: ExchangeId, output: Committed) -> bool {
        let exchange = self.get_mut(id);
        let index = output.producer;
        let producer = &mut exchange.producers[index as usize];
        let digest = output.digest;
        let before = producer.digest.replace(digest);

        // Of two equal copies the old one stays, since consumers may be reading it.
        if before != Some(digest) || producer.output.is_none() {
            producer.output = Some(Arc::new(output));
            exchange.snapshot = None;
        }
        let term = |digest: Option<u64>| digest.map_or(0, |digest| fingerprint((index, digest)));
        let others = exchange.content.wrapping_sub(term(before));
        exchange.content = others.wrapping_add(term(Some(digest)));

        let has_changed = before.is_some_and(|before| before != digest);
        if has_changed {
            exchange.changes += 1;
            exchange.begun_anew.clear();
            self.drop_descendants(id);
        }
        has_changed
    }

    pub(super) fn drop_lost_outputs(&mut self, peers: &Peers) {
        for exchange in self.0.values_mut() {
            exchange.drop_lost_outputs(peers);
        }
    }

    /// Makes missing all that was built on an exchange. That also cuts the links, so that its next
    /// thousand changes cost nothing.
    fn drop_descendants(&mut self, origin: ExchangeId) {
        let mut stale = Vec::from_iter(self.get(origin).children.iter().copied());
        while let Some(id) = stale.pop() {
            // An engine that iterates can write two exchanges from each other in turn.
            if id == origin {
                continue;
            }

            self.take_parents(id);
            let exchange = self.get_mut(id);
            if exchange.basis.take().is_some() {
                exchange.drop_outputs();
                stale.extend(&exchange.children);
            }
        }
    }

    fn add_parents(&mut self, id: ExchangeId, parents: impl Iterator<Item = ExchangeId>) {
        for parent in parents.filter(|parent| *parent != id) {
            self.get_mut(parent).children.insert(id);
            self.get_mut(id).parents.insert(parent);
        }
    }

    fn take_parents(&mut self, id: ExchangeId) -> BTreeSet<ExchangeId> {
        let parents = std::mem::take(&mut self.get_mut(id).parents);
        for &parent in &parents {
            self.get_mut(parent).children.remove(&id);
        }
        parents
    }
}
