//! Long use, storms of signals, and deep archives.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use plancast::{ErrorKind, Keep, Plan, Store};
use rkyv::rancor::Source;
use rkyv::ser::{Allocator, Writer};
use rkyv::validation::ArchiveContext;
use shm_tests::*;

use crate::actors::*;
use crate::probes::{count_signals, signals};

const ENTRIES: usize = 256;
const SLOTS: usize = 64;

/// The length of each hash chain, which is what a look-up costs. It is read from the file.
fn chain_lengths(store: &Store) -> Vec<usize> {
    let file = std::fs::read(store.path()).unwrap();
    let link_at = |at: usize| Some(u32::from_le_bytes(*file[at..].first_chunk()?) as usize);
    let buckets = 4 * 64 + SLOTS * (128 + 512);
    let next = |link: &usize| link_at(buckets + ENTRIES * 16 + link.checked_sub(1)? * 128 + 84);
    let length = |bucket| std::iter::successors(link_at(buckets + bucket * 16), next).count() - 1;
    (0..ENTRIES).map(length).collect()
}

#[test]
fn after_long_churn_the_largest_plan_fits_again_and_chains_are_short() -> Outcome {
    let options = small_store()
        .entries(ENTRIES as u32)
        .slots(SLOTS as u32)
        .max_overflow(0);
    let scene = Scene::with(options);

    let churn: Body = |me| {
        let store = me.store();
        let first = me.recv::<u64>();
        let writer = store.writer()?;
        let reader = store.reader()?;
        let mut views = VecDeque::new();

        for query in first..first + 10_000 {
            let noise = query.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            publish(
                &writer,
                key(query),
                (noise as usize % 16_000) >> (noise % 7),
                1,
            );
            views.push_back(reader.wait(key(query), PATIENCE)?);
            if views.len() > 12 {
                verify(&views.remove(noise as usize % 13).unwrap());
            }
        }
        Ok(())
    };

    for process in [0, 10_000].map(|first| scene.spawn(churn).with(&first)) {
        process.join();
    }

    let store = scene.store();
    let lengths = chain_lengths(&store);
    assert_eq!(
        lengths.iter().sum::<usize>(),
        ENTRIES,
        "each entry is one tombstone"
    );
    assert!(lengths.iter().all(|length| *length < 12), "{lengths:?}");

    publish(
        &store.writer()?,
        key(20_000),
        store.stat()?.capacity_bytes as usize,
        1,
    );
    verify(&store.reader()?.wait(key(20_000), PATIENCE)?);
    Ok(())
}

#[test]
fn signals_throughout_a_wait_neither_shorten_nor_lengthen_it() {
    const WAIT: Duration = Duration::from_millis(500);
    fn assert_lasts<T>(kind: ErrorKind, wait: impl FnOnce() -> plancast::Result<T>) {
        let start = Instant::now();
        let before = signals();
        assert_fails(wait(), kind, "");
        assert!(
            (WAIT..WAIT + ONE_SECOND).contains(&start.elapsed()),
            "{:?}",
            start.elapsed()
        );
        assert!(signals() > before + 1, "the wait was hardly interrupted");
    }

    let scene = Scene::with(small_store().max_overflow(2 << 20));
    let waiter = scene.spawn(|me| {
        count_signals();
        me.send(&());
        let store = me.store();
        let writer = store.writer()?;
        let reader = store.reader()?;
        let mut inbox = store.inbox(0)?;
        let reserve = |key| writer.reserve(key, HUGE, Keep::claims(1).wait_for_space(), WAIT);
        let _all_the_room = reserve(key(1))?;
        assert_lasts(ErrorKind::TimedOut, || reader.wait(KEY, WAIT));
        assert_lasts(ErrorKind::TimedOut, || {
            reader.wait_polling(KEY, WAIT / 5, WAIT)
        });
        assert_lasts(ErrorKind::TimedOut, || inbox.next(WAIT));
        assert_lasts(ErrorKind::Full, || reserve(key(2)));
        Ok(())
    });

    waiter.recv::<()>();
    eventually("every wait has ended", || {
        kill(Pid::from_raw(waiter.pid() as i32), Signal::SIGUSR1).unwrap();
        waiter.status().is_some()
    });
    waiter.join();
}

/// Defines a chain of boxes. All have one fingerprint, so each can read the others.
macro_rules! chain {
    ($type:ident, $max_depth:literal) => {
        #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
        #[schema(name = "test.Chain", max_depth = $max_depth)]
        #[rkyv(serialize_bounds(__S: Writer + Allocator))]
        #[rkyv(bytecheck(bounds(__C: ArchiveContext, __C::Error: Source)))]
        struct $type(#[rkyv(omit_bounds)] Option<Box<$type>>);
    };
}
chain!(Limited, 512);
chain!(Unlimited, 1_000_000);

/// Dropping it would recurse too.
fn chain_of(depth: usize) -> ManuallyDrop<Unlimited> {
    ManuallyDrop::new((0..depth).fold(Unlimited(None), |inner, _| Unlimited(Some(inner.into()))))
}

#[test]
fn an_archive_nested_200_000_deep_is_an_error_that_names_the_limit() {
    let scene = Scene::new();
    let writer = scene.spawn(|me| {
        let writer = me.store().writer()?;
        // It is the reader that has an ordinary stack.
        let deep = std::thread::Builder::new()
            .stack_size(1 << 30)
            .spawn(move || {
                for (query, depth) in [(0, 200_000), (1, 512)] {
                    writer
                        .publish(key(query), &*chain_of(depth), Keep::claims(1), PATIENCE)
                        .unwrap();
                }
            });
        deep?.join().unwrap();
        Ok(())
    });
    writer.join();

    let reader = scene.spawn(|me| {
        limit_stack()?;
        let reader = me.store().reader()?;
        let too_deep = reader.wait(key(0), PATIENCE)?;
        assert_fails(
            too_deep.get::<Limited>(),
            ErrorKind::TooLarge,
            "limit of 512",
        );
        assert!(reader.wait(key(1), PATIENCE)?.get::<Limited>()?.0.is_some());

        assert_fails(
            too_deep.get::<Unlimited>(),
            ErrorKind::TooLarge,
            "this thread's stack",
        );
        Ok(())
    });
    reader.join();
}

fn limit_stack() -> Outcome {
    let (_, hard) = getrlimit(Resource::RLIMIT_STACK)?;
    Ok(setrlimit(Resource::RLIMIT_STACK, hard.min(4 << 20), hard)?)
}

#[test]
fn a_chain_that_is_too_deep_for_the_stack_is_refused_on_any_thread() {
    fn refuses_only_the_deep() {
        let too_deep = Plan::new(&*chain_of(200_000));
        assert_fails(too_deep, ErrorKind::TooLarge, "this thread's stack");

        let plan = Plan::new(&*chain_of(512)).unwrap();
        plan.view().common().unwrap().get::<Unlimited>().unwrap();
    }

    let scene = Scene::empty();
    let planner = scene.spawn(|_| {
        limit_stack()?;
        refuses_only_the_deep();

        let thread = std::thread::Builder::new().stack_size(2 << 20);
        thread.spawn(refuses_only_the_deep)?.join().unwrap();
        Ok(())
    });
    planner.join();
}

#[test]
fn a_reader_cannot_write_to_any_byte_of_the_arena() {
    let scene = Scene::with(Store::options());
    let reader = scene.spawn(|me| {
        let store = me.store();
        let _reader = store.reader()?;
        let stat = store.stat()?;
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        let path = store.path().display();
        let hex = |number| u64::from_str_radix(number, 16).unwrap();
        let writable = maps
            .lines()
            .filter(|map| map.ends_with(&path.to_string()) && map.contains(" rw-s "));
        let ends = writable.map(|map| {
            let fields: Vec<_> = map.split([' ', '-']).collect();
            hex(fields[4]) + hex(fields[1]) - hex(fields[0])
        });
        assert_eq!(ends.max(), Some(stat.size_bytes - stat.capacity_bytes));
        Ok(())
    });
    reader.join();
}
