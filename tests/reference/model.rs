//! What a store should do, in plain collections and with no concurrency.

use std::collections::BTreeSet;

use plancast::ErrorKind::{self, AlreadyExists, Cancelled, Consumed, Failed, Full, WriterDied};
use plancast::{EntryState, Key, Session};

pub const ENTRIES: usize = 8;
pub const ARENA: usize = 64 << 10;
pub const MAX_PLAN: usize = 100_000;
pub const MAX_OVERFLOW: usize = 200_000;
const BLOCK: usize = 512;
const OVERFLOW_UNIT: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub enum Readers {
    Anonymous(u32),
    Named(BTreeSet<u32>),
    Lease,
}

impl Readers {
    pub fn claims(&self) -> u32 {
        match self {
            Self::Anonymous(claims) => *claims,
            Self::Named(names) => names.len() as u32,
            Self::Lease => 0,
        }
    }

    /// Spends the claim of this reader, if there is one.
    fn admit(&mut self, name: Option<u32>) -> bool {
        match self {
            Self::Anonymous(claims) => claims.checked_sub(1).map(|left| *claims = left).is_some(),
            Self::Named(names) => name.is_some_and(|name| names.remove(&name)),
            Self::Lease => true,
        }
    }
}

#[derive(Debug)]
pub struct Entry {
    pub id: u64,
    pub key: Key,
    pub len: usize,
    pub readers: Readers,
    /// What a reader is told, once it has closed.
    pub ending: Option<ErrorKind>,
    writer: u64,
    committed: bool,
    /// Views, and the reservation.
    holds: u32,
    /// `None` in the overflow.
    first_block: Option<usize>,
}

impl Entry {
    pub fn state(&self) -> EntryState {
        match self.ending {
            Some(_) => EntryState::Closed,
            None if self.committed => EntryState::Live,
            None => EntryState::Reserved,
        }
    }

    pub fn footprint(&self) -> usize {
        self.len.next_multiple_of(if self.first_block.is_some() {
            BLOCK
        } else {
            OVERFLOW_UNIT
        })
    }
}

#[derive(Debug)]
struct Tombstone {
    /// `None` once a new entry has taken the key.
    key: Option<Key>,
    ending: ErrorKind,
    /// How many entries had been made when it was freed. Those of one age go in any order.
    age: u64,
}

#[derive(Debug, Default)]
pub struct Model {
    /// Oldest first, as are the tombstones.
    pub entries: Vec<Entry>,
    tombstones: Vec<Tombstone>,
    made: u64,
    /// Whether the last entry to be made needed the place of a tombstone.
    recycled: bool,
}

pub fn is_verdict(kind: ErrorKind) -> bool {
    matches!(kind, Cancelled | Failed)
}

pub fn is_digest(key: Key) -> bool {
    key.is_digest()
}

impl Model {
    pub fn entry(&mut self, id: u64) -> &mut Entry {
        self.entries
            .iter_mut()
            .find(|entry| entry.id == id)
            .unwrap()
    }

    fn newest_first(&mut self, key: Key) -> impl Iterator<Item = &mut Entry> {
        self.entries
            .iter_mut()
            .rev()
            .filter(move |entry| entry.key == key)
    }

    fn tombstone(&mut self, key: Key) -> Option<&mut Tombstone> {
        self.tombstones
            .iter_mut()
            .find(|tombstone| tombstone.key == Some(key))
    }

    /// Why a round's key gives no more views.
    fn ending(&mut self, key: Key) -> Option<ErrorKind> {
        if is_digest(key) {
            return None;
        }
        let closed = self.newest_first(key).find_map(|entry| entry.ending);
        closed.or(self.tombstone(key).map(|tombstone| tombstone.ending))
    }

    pub fn overflow_bytes(&self) -> usize {
        self.entries
            .iter()
            .filter(|entry| entry.first_block.is_none())
            .map(Entry::footprint)
            .sum()
    }

    fn first_fit(&self, len: usize) -> Option<usize> {
        let mut taken = [false; ARENA / BLOCK];
        for entry in &self.entries {
            if let Some(first) = entry.first_block {
                taken[first..][..entry.len.div_ceil(BLOCK)].fill(true);
            }
        }
        match len.div_ceil(BLOCK) {
            0 => Some(0),
            blocks => taken.windows(blocks).position(|run| !run.contains(&true)),
        }
    }

    pub fn reserve(
        &mut self,
        writer: u64,
        key: Key,
        len: usize,
        readers: Readers,
    ) -> Result<u64, ErrorKind> {
        if len > MAX_PLAN {
            return Err(ErrorKind::TooLarge);
        }

        match self.ending(key) {
            Some(WriterDied) => {}
            Some(kind) if is_verdict(kind) => return Err(kind),
            Some(_) => return Err(AlreadyExists),
            None if !is_digest(key) && self.newest_first(key).count() > 0 => {
                return Err(AlreadyExists);
            }
            None => {}
        }

        let first_block = self.first_fit(len);
        let has_room = first_block.is_some() || self.overflow_bytes() + len <= MAX_OVERFLOW;
        if !has_room || self.entries.len() == ENTRIES {
            return Err(Full);
        }
        if let Some(replaced) = self.tombstone(key) {
            replaced.key = None;
        }
        self.recycled = self.entries.len() + self.tombstones.len() == ENTRIES;
        self.made += 1;
        let id = self.made;
        let ending = None;
        let committed = false;
        let holds = 1;

        let entry = Entry {
            id,
            key,
            len,
            readers,
            ending,
            writer,
            committed,
            holds,
            first_block,
        };

        self.entries.push(entry);
        Ok(id)
    }

    pub fn commit(&mut self, id: u64) -> Result<(), ErrorKind> {
        let entry = self.entry(id);
        entry.committed = true;
        entry.holds -= 1;
        match entry.ending {
            Some(kind) => Err(kind),
            None => Ok(()),
        }
    }

    pub fn abandon(&mut self, id: u64) {
        self.entry(id).ending.get_or_insert(WriterDied);
        self.release(id);
    }

    pub fn view(&mut self, key: Key, name: Option<u32>) -> Result<Option<u64>, ErrorKind> {
        let mut refusal = self.ending(key);
        for entry in self
            .newest_first(key)
            .filter(|entry| entry.state() == EntryState::Live)
        {
            if entry.readers.admit(name) {
                entry.holds += 1;
                return Ok(Some(entry.id));
            }
            refusal = Some(Consumed);
        }
        match refusal {
            Some(kind) => Err(kind),
            None => Ok(None),
        }
    }

    pub fn release(&mut self, id: u64) {
        self.entry(id).holds -= 1;
    }

    pub fn revoke(&mut self, key: Key, name: Option<u32>) -> bool {
        self.newest_first(key)
            .filter(|entry| entry.state() == EntryState::Live)
            .any(|entry| {
                matches!(
                    (&entry.readers, name),
                    (Readers::Anonymous(_), None) | (Readers::Named(_), Some(_))
                ) && entry.readers.admit(name)
            })
    }

    pub fn end_lease(&mut self, writer: u64, key: Key) -> bool {
        let mut open = self
            .newest_first(key)
            .filter(|entry| entry.ending.is_none());
        let lease = open.find(|entry| entry.readers == Readers::Lease && entry.writer == writer);
        lease.map(|entry| entry.ending = Some(Consumed)).is_some()
    }

    pub fn detach(&mut self, writer: u64) {
        for entry in &mut self.entries {
            if entry.writer == writer && entry.readers == Readers::Lease {
                entry.ending.get_or_insert(Consumed);
            }
        }
    }

    pub fn condemn(&mut self, writer: u64, key: Key, kind: ErrorKind) -> Result<(), ErrorKind> {
        if let Some(tombstone) = self.tombstone(key) {
            if !is_verdict(tombstone.ending) {
                tombstone.ending = kind;
            }
        } else if !is_digest(key) && self.newest_first(key).count() == 0 {
            let id = self.reserve(writer, key, 0, Readers::Lease)?;
            self.release(id);
        }
        self.condemn_all(kind, |entry| entry.key == key);
        Ok(())
    }

    pub fn end_session(&mut self, writer: u64, session: u64) {
        self.condemn_all(Cancelled, |entry| {
            entry.writer == writer && entry.key.session() == Some(Session::new(session))
        });
    }

    fn condemn_all(&mut self, kind: ErrorKind, chosen: impl Fn(&Entry) -> bool) {
        for entry in self.entries.iter_mut().filter(|entry| chosen(entry)) {
            // A digest that has closed is no longer known by its key.
            if entry
                .ending
                .is_none_or(|ending| !is_verdict(ending) && !is_digest(entry.key))
            {
                entry.ending = Some(kind);
            }
        }
    }

    /// Ends a step: forgets the tombstone that it recycled, and frees whatever nothing keeps.
    /// Returns whether it forgot a key.
    pub fn settle(&mut self, is_remembered: impl Fn(Key) -> bool) -> bool {
        let mut forgotten = None;
        if std::mem::take(&mut self.recycled) {
            let age = self.tombstones[0].age;
            let oldest = || {
                self.tombstones
                    .iter()
                    .take_while(|tombstone| tombstone.age == age)
            };
            let gone = (oldest().position(|old| old.key.is_some_and(|key| !is_remembered(key))))
                .or(oldest().position(|old| old.key.is_none()));
            forgotten = self
                .tombstones
                .remove(gone.expect("an oldest tombstone should go"))
                .key;
        }

        for key in self.tombstones.iter().filter_map(|tombstone| tombstone.key) {
            assert!(is_remembered(key), "{key} was forgotten before its turn");
        }

        for entry in &mut self.entries {
            if entry.readers != Readers::Lease && entry.readers.claims() == 0 {
                entry.ending.get_or_insert(Consumed);
            }
        }

        for entry in self
            .entries
            .extract_if(.., |entry| entry.ending.is_some() && entry.holds == 0)
        {
            if let Some(ending) = entry.ending
                && !is_digest(entry.key)
            {
                self.tombstones.push(Tombstone {
                    key: Some(entry.key),
                    ending,
                    age: self.made,
                });
            }
        }
        forgotten.is_some()
    }
}
