//! Pinning, claiming, closing, freeing and reusing entries.

use super::*;
use crate::ErrorKind::{Cancelled, Consumed, NotFound};

#[test]
fn one_claim_goes_to_exactly_one_of_two_readers() {
    explore(1, 3, |w| {
        let a = w.reader(None);
        let b = w.reader(None);
        w.publish(KEY, Keep::claims(1)).unwrap();
        let got = race!(w, { w.read(&a, KEY) }, { w.read(&b, KEY) });
        assert!(
            got.contains(&Ok(true)) && got.contains(&Err(Consumed)),
            "{got:?}"
        );
    });
}

#[test]
fn a_release_never_frees_the_entry_of_a_late_reader() {
    explore(1, 3, |w| {
        let early = w.reader(Some(0));
        let late = w.reader(Some(1));
        w.publish(KEY, Keep::named([0, 1])).unwrap();
        let view = early.try_view(KEY).unwrap().unwrap();
        let [_, got] = race!(
            w,
            {
                drop(view);
                w.scribble()
            },
            { w.read(&late, KEY) }
        );
        assert_eq!(got, Ok(true));
    });
}

#[test]
fn the_last_release_races_a_late_acquire_and_the_end_of_the_lease() {
    explore(1, 2, |w| {
        let early = w.reader(None);
        let late = w.reader(None);
        w.publish(KEY, Keep::lease()).unwrap();
        let view = early.try_view(KEY).unwrap().unwrap();
        let [_, got, _] = race!(
            w,
            {
                drop(view);
                Ok(true)
            },
            { w.read(&late, KEY) },
            { w.end_lease(KEY) }
        );
        assert!(matches!(got, Ok(true) | Err(Consumed)), "{got:?}");
    });
}

#[test]
fn a_claim_is_taken_or_revoked_but_not_both() {
    explore(1, 3, |w| {
        let reader = w.reader(Some(1));
        w.publish(KEY, Keep::named([1])).unwrap();
        let got = race!(w, { w.read(&reader, KEY) }, {
            Ok(w.writer.revoke(KEY, Some(1)).unwrap())
        });
        assert!(
            matches!(got, [Ok(true), Ok(false)] | [Err(Consumed), Ok(true)]),
            "{got:?}"
        );
    });
}

#[test]
fn two_threads_of_one_handle_keep_its_bit_until_both_are_done() {
    explore(1, 3, |w| {
        let one = w.reader(None);
        let same = one.clone();
        w.publish(KEY, Keep::claims(2)).unwrap();
        let got = race!(w, { w.read(&one, KEY) }, { w.read(&same, KEY) });
        assert_eq!(got, [Ok(true); 2]);
    });
}

#[test]
fn a_reader_sees_the_whole_of_a_publish_or_nothing() {
    explore(1, 3, |w| {
        let reader = w.reader(None);
        let [_, got] = race!(w, { w.publish(KEY, Keep::claims(1)) }, {
            w.read(&reader, KEY)
        });
        assert_eq!(
            w.read(&w.reader(None), KEY),
            if got.unwrap() {
                Err(Consumed)
            } else {
                Ok(true)
            }
        );
    });
}

#[test]
fn an_acquire_that_races_a_cancel_gets_a_safe_view_or_the_cause() {
    explore(1, 3, |w| {
        let reader = w.reader(None);
        w.publish(KEY, Keep::claims(2)).unwrap();
        let [got, _] = race!(w, { w.read(&reader, KEY) }, { w.cancel(KEY) });
        assert!(matches!(got, Ok(true) | Err(Cancelled)), "{got:?}");
    });
}

#[test]
fn the_bytes_of_a_cancelled_view_are_reused_only_after_its_release() {
    explore(1, 3, |w| {
        w.publish(KEY, Keep::claims(2)).unwrap();
        let view = w.reader(None).try_view(KEY).unwrap().unwrap();
        race!(w, { w.verify(&view) }, {
            w.cancel(KEY).unwrap();
            let _ = w.scribble();
        });
    });
}

#[test]
fn the_bytes_of_a_cancelled_reservation_are_reused_only_after_its_end() {
    explore(1, 3, |w| {
        let mut reservation = w
            .store
            .writer()
            .unwrap()
            .reserve(KEY, 1, Keep::claims(1), NEVER);
        let [got, _] = race!(
            w,
            {
                w.fill(reservation.as_mut().unwrap(), KEY);
                reservation
                    .unwrap()
                    .commit()
                    .map(|()| true)
                    .map_err(|e| e.kind())
            },
            { w.cancel(KEY).and(w.scribble()) }
        );
        assert!(matches!(got, Ok(true) | Err(Cancelled)), "{got:?}");
    });
}

#[test]
fn a_stale_reader_takes_nothing_from_the_next_use_of_its_entry() {
    explore(1, 1, |w| {
        let stale = w.reader(None);
        w.publish(KEY, Keep::claims(1)).unwrap();
        let [_, published] = race!(w, { w.read(&stale, KEY) }, {
            w.writer.revoke(KEY, None).unwrap();
            w.publish(OTHER, Keep::claims(1))
        });
        assert_eq!(w.read(&w.reader(None), OTHER), Ok(published.is_ok()));
    });
}

/// The key is unknown, or was cancelled for this reason.
fn assert_reason(reader: &Reader, key: Key, reason: &str) {
    if let Err(error) = reader.try_view(key) {
        assert!(error.to_string().ends_with(reason), "{error}");
    }
}

#[test]
fn a_recycled_tombstone_never_speaks_for_another_key() {
    fn ask(w: &Rc<World>, key: Key, reason: &'static str) {
        let reader = w.reader(None);
        w.writer.cancel(KEY, "old", NEVER).unwrap();
        race!(w, { w.writer.cancel(OTHER, "new", NEVER).unwrap() }, {
            assert_reason(&reader, key, reason)
        });
    }
    explore(1, 2, |w| ask(w, KEY, "old"));
    explore(1, 2, |w| ask(w, OTHER, "new"));
}

#[test]
fn a_tombstone_never_gives_the_reason_that_a_later_writer_left_in_its_entry() {
    explore(1, 1, |w| {
        let reader = w.reader(None);
        w.writer.cancel(KEY, "old", NEVER).unwrap();
        race!(w, { assert_reason(&reader, KEY, "old") }, {
            let _reservation = w.writer.reserve(OTHER, 0, Keep::lease(), NEVER).unwrap();
            let w = &w;
            race!(w, { w.writer.cancel(OTHER, "new", NEVER).unwrap() });
        });
    });
}

#[test]
fn a_key_is_found_while_its_neighbour_moves_to_another_chain() {
    explore(2, 2, |w| {
        let reader = w.reader(None);
        let table = &w.mapped().table;
        let home = table.bucket_of(KEY);
        let keys = || (2..).map(|query| Key::new(1, query, 0));
        let neighbour = keys().find(|key| table.bucket_of(*key) == home).unwrap();
        let stranger = keys().find(|key| table.bucket_of(*key) != home).unwrap();
        w.publish(KEY, Keep::claims(1)).unwrap();
        w.cancel(neighbour).unwrap();
        let got = race!(w, { w.read(&reader, KEY) }, { w.cancel(stranger) });
        assert_eq!(got, [Ok(true); 2]);
    });
}

#[test]
fn a_round_keeps_its_plan_past_the_lease_and_its_last_reader_frees_both() {
    explore(2, 3, |w| {
        let reader = w.reader(None);
        let plan = w.dispatch(PLAN, Keep::plan(), None).unwrap();
        w.dispatch(KEY, Keep::claims(1), Some(plan)).unwrap();
        let [got, _] = race!(w, { w.read(&reader, KEY) }, {
            w.end_lease(PLAN).and(w.scribble())
        });
        assert_eq!(got, Ok(true));
    });
}

#[test]
fn a_round_that_races_the_end_of_the_lease_has_its_plan_or_is_refused() {
    explore(2, 3, |w| {
        let plan = w.dispatch(PLAN, Keep::plan(), None).unwrap();
        let [got, _] = race!(
            w,
            { w.dispatch(KEY, Keep::claims(1), Some(plan)).map(|_| true) },
            { w.end_lease(PLAN) }
        );
        assert!(matches!(got, Ok(true) | Err(NotFound)), "{got:?}");
        let _ = w.scribble();
        assert_eq!(w.read(&w.reader(None), KEY), Ok(got.is_ok()));
    });
}

#[test]
fn of_two_lookups_one_makes_the_entry_and_the_other_waits_for_it() {
    /// Whether it had to make the entry.
    fn look_up(cache: &crate::Cache) -> bool {
        let (view, is_maker) = match cache.lookup(PLAN, NEVER).unwrap() {
            crate::Lookup::Hit(view) => (view, false),
            crate::Lookup::Miss(vacancy) => (vacancy.fill("p", NEVER).unwrap(), true),
        };
        assert_eq!(view.bytes().unwrap(), b"p");
        is_maker
    }

    explore(4, 2, |w| {
        let caches = [w.store.cache().unwrap(), w.store.cache().unwrap()];
        let [a, b] = caches.clone();
        let [by_a, by_b] = race!(w, { look_up(&a) }, { look_up(&b) });
        assert_ne!(by_a, by_b);
        caches[0].clear().unwrap();
    });
}
