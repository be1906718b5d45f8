//! Loom models of the store's protocols. `scripts/test-loom` runs them.
//!
//! They drive the handles that ship. A thread with a handle of its own stands for a process. The
//! control records are loom's atomics; the arena, the file locks and the pipes are real.
//!
//! Every execution must leave the store empty. An unordered read and write of an entry's bytes
//! fails a model, and a lost wake-up is a deadlock. The models have these bounds:
//!
//! - Two or three threads, up to four entries, and up to three preemptions.
//!   `LOOM_MAX_PREEMPTIONS=4 scripts/test-loom entries::` searches deeper in those that it names.
//! - Deaths happen only between calls, nothing expires, and the overflow is not used.
//! - Loom treats a `SeqCst` fence as stronger than the language does, and does not reorder a load
//!   with a later store. A weak ordering next to such a fence can go unnoticed.

/// Runs the blocks at once, each with the world under the given name, and returns their results.
macro_rules! race {
    ($world:ident, $($body:block),+ $(,)?) => {
        $crate::store::model::join([$({
            #[allow(unused_variables)]
            let $world = std::rc::Rc::clone($world);
            loom::thread::spawn(move || $body)
        }),+])
    };
}

mod entries;
mod inboxes;
mod recovery;
mod waking;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::format::{BLOCK_BYTES, State};
use super::mapped::MappedStore;
use super::{EntryRef, Request};
use crate::plan::Tag;
use crate::sys::file;
use crate::sys::sync::Relaxed;
use crate::{Deadline, ErrorKind, Keep, Key, Reader, Reservation, Store, View, Writer};

/// Time stands still in a model, so that a run can be replayed.
const NEVER: Deadline = Deadline::NEVER;
const KEY: Key = Key::new(1, 1, 0);
const OTHER: Key = Key::new(1, 2, 0);
const PLAN: Key = Key {
    words: [9; 4],
    is_digest: true,
};

/// Whether a step got what it asked for, or the kind of its error.
type Got = Result<bool, ErrorKind>;

/// One execution's store.
struct World {
    store: Store,
    writer: Writer,
    /// Detaching is a protocol of its own, so readers are kept out of races that are not about it.
    readers: RefCell<Vec<Reader>>,
    /// Loom cannot see plain memory, so each block of the arena has a cell that is read and written
    /// along with it. It fails any two accesses that the protocol has not ordered.
    blocks: [loom::cell::Cell<()>; 4],
}

/// Runs `scenario` under every schedule with at most `preemptions`, and every stale read that
/// loom allows, on a store with that many entries. It must leave the store empty.
fn explore(entries: u32, preemptions: usize, scenario: fn(&Rc<World>)) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    let options = Store::options()
        .size(128 << 10)
        .entries(entries)
        .slots(4)
        .max_overflow(0);
    let created = path.clone();
    loom::model(move || drop(options.create(&created).unwrap()));

    let runs = Arc::new(AtomicUsize::new(0));
    let mut model = loom::model::Builder::new();
    // LOOM_MAX_PREEMPTIONS asks for a deeper search.
    model.preemption_bound = model.preemption_bound.max(Some(preemptions));
    model.max_branches = 10_000;
    let counted = Arc::clone(&runs);
    model.check(move || {
        counted.fetch_add(1, Relaxed);
        let world = Rc::new(World::new(&path));
        scenario(&world);
        world.assert_empty();
    });
    println!(
        "{:6} executions: {}",
        runs.load(Relaxed),
        std::thread::current().name().unwrap()
    );
}

fn join<T, const N: usize>(threads: [loom::thread::JoinHandle<T>; N]) -> [T; N] {
    threads.map(|thread| thread.join().unwrap())
}

impl World {
    fn new(path: &Path) -> Self {
        // The records are not in the file, so each opening starts with blank ones.
        let file = file::open_trusted(path, None).unwrap();
        let mut mapped = MappedStore::open(file, path.into(), false).unwrap();
        mapped.lock.initialize();
        let store = Store(Arc::from(mapped));
        Self {
            writer: store.writer().unwrap(),
            store,
            readers: RefCell::default(),
            blocks: Default::default(),
        }
    }

    fn mapped(&self) -> &MappedStore {
        &self.store.0
    }

    fn reader(&self, name: Option<u32>) -> Reader {
        let reader = match name {
            Some(name) => self.store.named_reader(name).unwrap(),
            None => self.store.reader().unwrap(),
        };
        self.readers.borrow_mut().push(reader.clone());
        reader
    }

    fn block(&self, bytes: &[u8]) -> &loom::cell::Cell<()> {
        // Every mapping of the arena starts on a page.
        &self.blocks[bytes.as_ptr().addr() % 4096 / BLOCK_BYTES as usize]
    }

    /// Each entry holds one byte, which tells its key.
    fn fill(&self, reservation: &mut Reservation, key: Key) {
        let write = |bytes: &mut [u8]| {
            self.block(bytes).set(());
            bytes[0] = key.words[2] as u8;
        };
        reservation.fill(1, write).unwrap();
    }

    fn publish_with(&self, writer: &Writer, key: Key, keep: Keep) -> Got {
        let mut reservation = writer.reserve(key, 1, keep, NEVER).map_err(|e| e.kind())?;
        self.fill(&mut reservation, key);
        reservation.commit().map(|()| true).map_err(|e| e.kind())
    }

    fn publish(&self, key: Key, keep: Keep) -> Got {
        self.publish_with(&self.writer, key, keep)
    }

    /// Publishes as the writer service does: a plan, or a round that holds one.
    fn dispatch(
        &self,
        key: Key,
        keep: Keep,
        plan: Option<EntryRef>,
    ) -> Result<EntryRef, ErrorKind> {
        let request = Request {
            plan,
            ..Request::new(key, 1, Tag::OPAQUE, &keep)
        };
        let mut reservation = self
            .writer
            .try_reserve(&request, NEVER)
            .map_err(|e| e.kind())?;
        self.fill(&mut reservation, key);
        reservation
            .commit_entry(&self.writer.attachment)
            .map_err(|e| e.kind())
    }

    /// Writes over whatever is free, and lets go of it again.
    fn scribble(&self) -> Got {
        let mut reservation = self
            .writer
            .reserve(OTHER, 1, Keep::lease(), NEVER)
            .map_err(|e| e.kind())?;
        self.fill(&mut reservation, OTHER);
        Ok(true)
    }

    /// Reads a view, and its plan if it has one.
    fn verify(&self, view: &View) {
        let entry = view.pin().entry();
        let word = self.mapped().entries.word(entry.index);
        let held = word.generation() == entry.generation && word.state() != State::Free;
        assert!(held, "an entry was freed under its view");

        let plan = view.plan().ok().map(|plan| (plan.0, PLAN));
        for (bytes, key) in plan
            .into_iter()
            .chain([(view.bytes().unwrap(), view.key())])
        {
            self.block(bytes).get();
            assert_eq!(
                bytes,
                [key.words[2] as u8],
                "a view shows another entry's bytes"
            );
        }
    }

    /// Takes a view, reads it and releases it.
    fn read(&self, reader: &Reader, key: Key) -> Got {
        let Some(view) = reader.try_view(key).map_err(|e| e.kind())? else {
            return Ok(false);
        };
        self.verify(&view);
        Ok(true)
    }

    fn cancel(&self, key: Key) -> Got {
        self.writer
            .cancel(key, "why", NEVER)
            .map(|()| true)
            .map_err(|e| e.kind())
    }

    fn end_lease(&self, key: Key) -> Got {
        self.writer.end_lease(key).map_err(|e| e.kind())
    }

    /// No sweep has run, so whatever is free was freed by its last user.
    fn assert_empty(&self) {
        let entries = &self.mapped().entries;
        for index in 0..entries.len() {
            let state = entries.word(index).state();
            assert_eq!(state, State::Free, "an entry was never freed");
            let holder = entries.holders(index).next();
            assert_eq!(holder, None, "a holder bit was left set");
        }

        // With every entry FREE, this shows that all their bytes have been given back.
        let guard = self.writer.attachment.lock(NEVER).unwrap();
        guard.allocator().collect_freed();
        assert_eq!(self.mapped().lock.hints().free_entries(), entries.len());
        guard.allocator().check_memory().unwrap();
    }
}
