//! Times each call while a gigabyte comes and goes, beside a writer that does the same at once.

use std::collections::BTreeMap;

use rustix::time::{ClockId, clock_gettime};

use super::*;
use crate::Keep;
use crate::plan::Tag;

const LEN: usize = 1 << 30;
const CHUNK_BYTES: usize = 64 << 10;

/// The CPU time of each call, by its name. Unlike the wall clock, that leaves other processes out.
#[derive(Default)]
struct Timings(BTreeMap<&'static str, Vec<Duration>>);

impl Timings {
    fn time<T>(&mut self, name: &'static str, call: impl FnOnce() -> T) -> T {
        let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
        let start = now();
        let result = call();
        let took = now() - start;
        self.0.entry(name).or_default().push(took);
        result
    }

    fn print(self) {
        for (name, mut times) in self.0 {
            times.sort();
            let p99 = times[times.len() * 99 / 100];
            let longest = times[times.len() - 1];
            let calls = times.len();
            println!("  {name:<12} {calls:>6} calls, p99 {p99:>10.2?}, longest {longest:>10.2?}");
        }
    }
}

/// Publishes and closes one entry, and fills and drops another.
fn come_and_go(host: &HostWriter) -> Timings {
    let mut timings = Timings::default();
    for (query, is_published) in [(1, true), (2, false)] {
        let keep = Keep::lease();
        let key = Key::from_digest([query; 32]);
        let request = Request::new(key, LEN, Tag::OPAQUE, &keep);
        let reserved = timings.time("reserve", || host.reserve(&request));
        let mut reservation = reserved.unwrap();

        while reservation.remaining() != 0 {
            let chunk = timings.time("unfilled", || reservation.unfilled(CHUNK_BYTES));
            chunk.unwrap().fill(query);
            reservation.advance(CHUNK_BYTES);
        }

        if is_published {
            let entry = timings.time("commit", || host.commit(reservation)).unwrap();
            timings.time("close", || host.close(entry, Cause::LeaseEnded));
        } else {
            timings.time("drop", || drop(reservation));
        }
        while host.is_reclaiming() {
            timings.time("reclaim_some", || host.reclaim_some());
        }
    }
    timings
}

#[test]
#[ignore = "a measurement that takes 1 GiB of /dev/shm; run it with --ignored --nocapture"]
fn a_gigabyte_comes_and_goes() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::options().create(dir.path().join("store")).unwrap();
    for pace in [Pace::AtOnce, Pace::Stepwise] {
        let writer = Writer::attach(&store.0, pace).unwrap();
        println!("{pace:?}");
        come_and_go(&HostWriter {
            spares: Spares::default(),
            writer,
        })
        .print();

        let stat = store.stat().unwrap();
        assert_eq!((stat.used_bytes, stat.leaked_bytes), (0, 0));
    }
}
