//! That no call's work grows with an entry. Work is counted in memory backed or returned, not timed.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::plan::Tag;
use crate::{Deadline, ErrorKind, Keep};

const MIB: u64 = 1 << 20;
const LEN: usize = (24 << 20) + 12_345;
/// Not a divisor of any step, so that pieces straddle them.
const PIECE_BYTES: usize = 50_000;
/// One step, and a huge page if the file system uses them.
const MOST_PER_CALL: u64 = 4 * MIB;
const KEY: Key = Key::new(7, 1, 0);
const NEVER: Deadline = Deadline::NEVER;

struct Host {
    writer: HostWriter,
    store: Store,
    _dir: tempfile::TempDir,
}

impl Host {
    fn new() -> Self {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let options = Store::options().size(MIB).max_overflow(32 * MIB);
        let store = options.create(dir.path().join("store")).unwrap();
        Self {
            writer: HostWriter::attach(&store).unwrap(),
            store,
            _dir: dir,
        }
    }

    /// The memory that the file takes beyond the store's size.
    fn overflow_bytes(&self) -> u64 {
        self.store.path().metadata().unwrap().blocks() * 512 - MIB
    }

    /// Runs `call`, and asserts that it backs or returns little.
    #[track_caller]
    fn briefly<T>(&self, call: impl FnOnce() -> T) -> T {
        let before = self.overflow_bytes();
        let result = call();
        let changed = self.overflow_bytes().abs_diff(before);
        assert!(changed <= MOST_PER_CALL, "one call moved {changed} bytes");
        result
    }

    fn try_reserve(&self, key: Key, keep: &Keep) -> Result<Reservation> {
        let request = Request::new(key, LEN, Tag::OPAQUE, keep);
        self.briefly(|| self.writer.reserve(&request))
    }

    /// Fills all of a reservation, each piece with its number.
    fn fill(&self, keep: &Keep) -> Reservation {
        let mut reservation = self.try_reserve(KEY, keep).unwrap();
        for number in 0..LEN.div_ceil(PIECE_BYTES) {
            let len = reservation.remaining().min(PIECE_BYTES);
            self.briefly(|| reservation.unfilled(len).unwrap().fill(number as u8));
            reservation.advance(len);
        }
        reservation
    }

    fn publish(&self, keep: &Keep) -> EntryRef {
        self.writer.commit(self.fill(keep)).unwrap()
    }

    /// Asserts that the entry's memory is still there, and that `reclaim_some` returns it all.
    #[track_caller]
    fn assert_reclaims(&self) {
        // This sweeps, as any worker may.
        self.store.check(NEVER).unwrap();
        assert!(self.overflow_bytes() >= LEN as u64);
        assert!(self.writer.is_reclaiming());

        while self.writer.is_reclaiming() {
            self.briefly(|| self.writer.reclaim_some());
        }
        assert_eq!(self.overflow_bytes(), 0);
        assert_eq!(self.store.stat().unwrap().used_bytes, 0);
        self.store.check(NEVER).unwrap();
    }
}

#[test]
fn a_large_entry_is_backed_as_it_is_filled_and_read_whole() {
    let host = Host::new();
    host.publish(&Keep::claims(1));

    let view = host.store.reader().unwrap().wait(KEY, NEVER).unwrap();
    let bytes = view.bytes().unwrap();
    assert_eq!(bytes.len(), LEN);
    for (number, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
        assert!(piece == vec![number as u8; piece.len()], "piece {number}");
    }
}

#[test]
fn a_closed_entry_is_returned_bit_by_bit() {
    let host = Host::new();
    let entry = host.publish(&Keep::lease());
    host.briefly(|| host.writer.close(entry, Cause::LeaseEnded));
    host.assert_reclaims();
}

#[test]
fn a_cancelled_entry_is_returned_bit_by_bit() {
    let host = Host::new();
    host.publish(&Keep::claims(1));
    let cancel = || host.writer.record_cancel(KEY, Cause::Cancelled, "why");
    host.briefly(cancel).unwrap();
    assert_eq!(
        host.writer.verdict(KEY).unwrap().kind(),
        ErrorKind::Cancelled
    );
    host.assert_reclaims();
}

#[test]
fn an_ended_sessions_entry_is_returned_bit_by_bit() {
    let host = Host::new();
    host.publish(&Keep::claims(1));
    let end_session = || host.writer.end_session(Session::new(7), "why");
    host.briefly(end_session).unwrap();
    host.assert_reclaims();
}

#[test]
fn an_entry_that_a_sweep_finds_expired_is_returned_bit_by_bit() {
    let host = Host::new();
    let reservation = host.fill(&Keep::claims(1).ttl(std::time::Duration::ZERO));
    host.writer.commit(reservation).unwrap();
    host.briefly(|| host.writer.attachment().sweeper().sweep());
    host.assert_reclaims();
}

#[test]
fn a_dropped_reservation_is_returned_bit_by_bit() {
    let host = Host::new();
    let reservation = host.fill(&Keep::lease());
    host.briefly(|| drop(reservation));
    host.assert_reclaims();
}

#[test]
fn room_that_is_being_reclaimed_can_be_had_afterwards() {
    let host = Host::new();
    let next = Key::new(7, 2, 0);
    drop(host.fill(&Keep::lease()));

    let refusal = host.try_reserve(next, &Keep::lease()).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Full);
    host.assert_reclaims();
    drop(host.try_reserve(next, &Keep::lease()).unwrap());
}

#[test]
fn a_writer_that_is_dropped_returns_the_rest() {
    let host = Host::new();
    drop(host.fill(&Keep::lease()));
    host.writer.reclaim_some();
    assert!(host.writer.is_reclaiming());

    drop(host.writer);
    let backed = host.store.path().metadata().unwrap().blocks() * 512;
    assert_eq!(backed, MIB);
}
