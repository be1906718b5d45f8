//! Seeded sequences of calls, made on a real store and on a simple model of one, which must agree.

mod model;

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use fastrand::Rng;
use model::{ARENA, ENTRIES, MAX_OVERFLOW, MAX_PLAN, Model, Readers, is_digest, is_verdict};
use plancast::{
    EntryState, ErrorKind, Keep, Key, Reader, Reservation, Session, Store, View, Writer,
};

const LONG: Duration = Duration::from_secs(20);
const NAMES: [Option<u32>; 3] = [None, Some(0), Some(65)];
const STEPS: usize = 400;

struct Run {
    rng: Rng,
    model: Model,
    store: Store,
    /// Each with a number that no other writer has had.
    writers: [(u64, Writer); 2],
    readers: [Reader; 3],
    /// With their entries' ids, and a reservation also with its writer's number.
    views: Vec<(u64, View)>,
    reservations: Vec<(u64, u64, Reservation)>,
    /// The cases that have come up.
    met: BTreeSet<String>,
}

fn kind<T>(result: plancast::Result<T>) -> Result<T, ErrorKind> {
    result.map_err(|error| error.kind())
}

/// Differs from one entry to the next.
fn content(id: u64, len: usize) -> Vec<u8> {
    let mut bytes = id.to_le_bytes().repeat(len.div_ceil(8));
    bytes.truncate(len);
    bytes
}

impl Run {
    fn new(store: Store, seed: u64) -> Self {
        let reader =
            |name: Option<u32>| name.map_or_else(|| store.reader(), |id| store.named_reader(id));
        Self {
            rng: Rng::with_seed(seed),
            model: Model::default(),
            writers: [0, 1].map(|number| (number, store.writer().unwrap())),
            readers: NAMES.map(|name| reader(name).unwrap()),
            store,
            views: Vec::new(),
            reservations: Vec::new(),
            met: BTreeSet::new(),
        }
    }

    #[track_caller]
    fn agree<T: PartialEq + std::fmt::Debug>(&mut self, call: &str, real: T, expected: T) {
        assert_eq!(
            real, expected,
            "{call}: the store, then the model: {:#?}",
            self.model
        );
        self.met.insert(format!("{call} {real:?}"));
    }

    fn any_key(&mut self) -> Key {
        match self.rng.u8(..6) {
            0 => Key::from_digest([self.rng.u8(..2); 32]),
            _ => Key::new(self.rng.u64(..3), self.rng.u64(..10), 0),
        }
    }

    fn likely_key(&mut self) -> Key {
        let present = self.rng.choice(&self.model.entries).map(|entry| entry.key);
        match present {
            Some(key) if self.rng.u8(..4) != 0 => key,
            _ => self.any_key(),
        }
    }

    fn reserve(&mut self, which: usize) {
        let key = self.any_key();
        let len = match self.rng.u8(..8) {
            0 => self
                .rng
                .choice([0, 1, 512, 513, ARENA, ARENA + 1, MAX_PLAN + 1])
                .unwrap(),
            1..4 => self.rng.usize(..=MAX_PLAN),
            _ => self.rng.usize(..ARENA / 4),
        };

        let claims = self.rng.u32(1..4);
        let names = &[0, 65, 3][..self.rng.usize(1..4)];
        let (keep, readers) = match self.rng.u8(..3) {
            0 => (Keep::claims(claims), Readers::Anonymous(claims)),
            1 => (
                Keep::named(names.to_vec()),
                Readers::Named(names.iter().copied().collect()),
            ),
            _ => (Keep::lease(), Readers::Lease),
        };

        let (number, writer) = self.writers[which].clone();
        let real = kind(writer.reserve(key, len, keep, LONG));
        let expected = self.model.reserve(number, key, len, readers);
        self.agree("reserve", real.as_ref().err(), expected.as_ref().err());

        if let (Ok(reservation), Ok(id)) = (real, expected) {
            self.reservations.push((id, number, reservation));
            if self.rng.u8(..4) != 0 {
                self.commit(self.reservations.len() - 1);
            }
        }
    }

    fn commit(&mut self, which: usize) {
        let (id, _, mut reservation) = self.reservations.swap_remove(which);
        reservation
            .write_all(&content(id, reservation.remaining()))
            .unwrap();
        let expected = self.model.commit(id);
        self.agree("commit", kind(reservation.commit()), expected);
    }

    fn view(&mut self, key: Key, which: usize) {
        let mut real = kind(self.readers[which].try_view(key));
        let mut expected = self.model.view(key, NAMES[which]);
        // A digest whose last claim has just been taken may or may not have closed yet.
        if is_digest(key) {
            real = real.or_else(|e| {
                if e == ErrorKind::Consumed {
                    Ok(None)
                } else {
                    Err(e)
                }
            });
            expected = expected.or(Ok(None));
        }

        self.agree(
            "view",
            real.as_ref().map(Option::is_some),
            expected.as_ref().map(Option::is_some),
        );
        if let (Ok(Some(view)), Ok(Some(id))) = (real, expected) {
            self.views.push((id, view));
        }
    }

    fn release(&mut self, which: usize) {
        let (id, view) = self.views.swap_remove(which);
        let entry = self.model.entry(id);
        assert!(
            view.bytes().unwrap() == content(id, entry.len),
            "the bytes of {entry:?} changed"
        );
        if !is_digest(entry.key) {
            let verdict = entry.ending.filter(|ending| is_verdict(*ending));
            self.agree("check", kind(view.check()).err(), verdict);
        }
        self.model.release(id);
    }

    fn replace_writer(&mut self, which: usize) {
        let old = self.writers[which].0;
        for (id, ..) in self
            .reservations
            .extract_if(.., |(_, writer, _)| *writer == old)
        {
            self.model.abandon(id);
        }
        self.model.detach(old);
        self.writers[which] = (old + 2, self.store.writer().unwrap());
    }

    fn step(&mut self) {
        let key = self.likely_key();
        let which = self.rng.usize(..2);
        let reader = self.rng.usize(..3);
        let number = self.writers[which].0;
        let view = self.rng.choice(0..self.views.len());
        let reservation = self.rng.choice(0..self.reservations.len());

        match (self.rng.u8(..100), view, reservation) {
            (0..25, ..) => self.reserve(which),
            (25..45, ..) => self.view(key, reader),
            (45..70, Some(view), _) => self.release(view),
            (70..74, _, Some(reservation)) => self.commit(reservation),
            (74..76, _, Some(which)) => self.model.abandon(self.reservations.swap_remove(which).0),
            (76..84, ..) => {
                let real = kind(self.writers[which].1.revoke(key, NAMES[reader]));
                let expected = self.model.revoke(key, NAMES[reader]);
                self.agree("revoke", real, Ok(expected));
            }
            (84..91, ..) => {
                let expected = self.model.end_lease(number, key);
                self.agree(
                    "end_lease",
                    kind(self.writers[which].1.end_lease(key)),
                    Ok(expected),
                );
            }
            (91..95, ..) => {
                let expected = self.model.condemn(number, key, ErrorKind::Cancelled);
                self.agree(
                    "cancel",
                    kind(self.writers[which].1.cancel(key, "", LONG)),
                    expected,
                );
            }
            (95..98, ..) => {
                let expected = self.model.condemn(number, key, ErrorKind::Failed);
                self.agree(
                    "fail",
                    kind(self.writers[which].1.fail(key, "", LONG)),
                    expected,
                );
            }
            (98, ..) => {
                let session = self.rng.u64(..3);
                self.writers[which]
                    .1
                    .end_session(Session::new(session), "", LONG)
                    .unwrap();
                self.model.end_session(number, session);
            }
            (99, ..) => self.replace_writer(which),
            _ => {}
        }
        self.settle();
    }

    fn settle(&mut self) {
        if self
            .model
            .settle(|key| self.readers[0].try_view(key).is_err())
        {
            self.met.insert("a key is forgotten".into());
        }
    }

    /// Both calls sweep, which would hide an entry that its last user had failed to free. So they
    /// come only now and then, and in between the model predicts every `Full`.
    fn compare(&mut self) {
        self.store.check(LONG).unwrap();
        let stat = self.store.stat().unwrap();
        let real = stat.entries.iter().map(|entry| {
            (
                entry.key,
                entry.bytes as usize,
                entry.state as u8,
                entry.claims_left,
                entry.leased,
            )
        });

        let expected = self.model.entries.iter().map(|entry| {
            let open = entry.state() != EntryState::Closed;
            let claims = if open { entry.readers.claims() } else { 0 };
            (
                entry.key,
                entry.len,
                entry.state() as u8,
                claims,
                open && entry.readers == Readers::Lease,
            )
        });

        let [mut real, mut expected]: [Vec<_>; 2] = [real.collect(), expected.collect()];
        real.sort();
        expected.sort();
        assert_eq!(real, expected);

        let used: usize = self.model.entries.iter().map(model::Entry::footprint).sum();
        assert_eq!(
            [stat.capacity_bytes, stat.used_bytes, stat.overflow_bytes],
            [ARENA, used, self.model.overflow_bytes()].map(|bytes| bytes as u64)
        );

        if stat.overflow_bytes != 0 {
            self.met.insert("the overflow is used".into());
        }
    }

    fn drain(&mut self) {
        while !self.views.is_empty() {
            self.release(0);
        }
        for which in 0..2 {
            self.replace_writer(which);
        }
        self.settle();

        while let Some(key) = self.model.entries.first().map(|entry| entry.key) {
            self.writers[0].1.cancel(key, "", LONG).unwrap();
            self.model
                .condemn(self.writers[0].0, key, ErrorKind::Cancelled)
                .unwrap();
            self.settle();
        }
        self.compare();
    }
}

#[test]
fn a_store_answers_as_the_reference_model_does() {
    let seeds = std::env::var("PLANCAST_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
    let options = Store::options()
        .size(2 * ARENA as u64)
        .entries(ENTRIES as u32)
        .slots(70)
        .max_plan(MAX_PLAN as u64)
        .max_overflow(MAX_OVERFLOW as u64);
    let mut met = BTreeSet::new();

    for seed in 0..seeds {
        println!("seed {seed}");
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let mut run = Run::new(options.create(dir.path().join("store")).unwrap(), seed);
        for step in 1..=STEPS {
            run.step();
            if step % 25 == 0 {
                run.compare();
            }
        }
        run.drain();
        met.append(&mut run.met);
    }

    // Otherwise a change to the odds above could quietly stop testing one of these.
    for case in [
        "a key is forgotten",
        "the overflow is used",
        "reserve Some(Full)",
        "reserve Some(TooLarge)",
        "reserve Some(AlreadyExists)",
        "reserve Some(Cancelled)",
        "commit Err(Cancelled)",
        "cancel Err(Full)",
        "view Err(Consumed)",
        "view Err(Failed)",
        "view Err(WriterDied)",
        "check Some(Cancelled)",
        "revoke Ok(true)",
        "end_lease Ok(true)",
    ] {
        assert!(met.contains(case), "no run met the case: {case}");
    }
}
