//! Recovering from the dead. Each death comes before the race, or in the thread that finds it: loom
//! cannot see the order that the kernel gives between a process's last write and the end of its
//! lock.

use super::*;
use crate::store::attachment::Attachment;
use crate::store::lifecycle::{Settler, Sweeper};
use crate::sys::clock::Clock;

/// Ends a handle and its belongings as SIGKILL would.
fn kill<T>(attachment: Arc<Attachment>, belongings: T) {
    // From now on nothing of it touches the store, and its lock ends when it is dropped.
    attachment.fork_guard().wipe();
    drop((attachment, belongings));
}

impl World {
    fn sweep(&self) -> Got {
        let settler = Settler::new(self.mapped(), None);
        Sweeper::new(settler, Clock::new().unwrap()).sweep();
        Ok(true)
    }

    fn kill_a_reader_of(&self, key: Key) {
        let view = self.store.reader().unwrap().try_view(key).unwrap().unwrap();
        kill(Arc::clone(view.pin().attachment()), view);
    }
}

#[test]
fn two_recoverers_free_a_dead_readers_entry_once() {
    explore(1, 2, |w| {
        w.publish(KEY, Keep::claims(1)).unwrap();
        w.kill_a_reader_of(KEY);
        assert_eq!(race!(w, { w.sweep() }, { w.sweep() }), [Ok(true); 2]);
        let totals = &w.mapped().totals;
        assert_eq!(
            [&totals.reclaimed, &totals.freed].map(|total| total.load(Relaxed)),
            [1, 1]
        );
    });
}

#[test]
fn a_slow_recoverer_leaves_the_next_owner_of_the_slot_alone() {
    explore(1, 2, |w| {
        w.publish(KEY, Keep::claims(2)).unwrap();
        w.kill_a_reader_of(KEY);
        let [_, view] = race!(
            w,
            {
                w.sweep().unwrap();
                None
            },
            {
                w.sweep().unwrap();
                w.reader(None).try_view(KEY).unwrap()
            }
        );
        w.sweep().unwrap();
        w.verify(&view.unwrap());
    });
}

#[test]
fn two_writers_take_the_lock_from_a_dead_one_in_turn() {
    explore(3, 2, |w| {
        let dead = w.store.writer().unwrap();
        let second = w.store.writer().unwrap();
        let reservation = dead.reserve(PLAN, 1, Keep::lease(), NEVER);
        std::mem::forget(dead.attachment.lock(NEVER));
        kill(Arc::clone(&dead.attachment), (dead, reservation));
        let got = race!(w, { w.publish(KEY, Keep::claims(1)) }, {
            w.publish_with(&second, OTHER, Keep::claims(1))
        });
        assert_eq!(got, [Ok(true); 2]);
        w.sweep().unwrap();
        let reader = w.reader(None);
        assert_eq!([KEY, OTHER].map(|key| w.read(&reader, key)), [Ok(true); 2]);
    });
}

#[test]
fn a_dead_writers_bytes_come_back_once_while_the_allocator_is_rebuilt() {
    explore(2, 2, |w| {
        let dead = w.store.writer().unwrap();
        let reservation = dead.reserve(OTHER, 1, Keep::claims(1), NEVER);
        std::mem::forget(dead.attachment.lock(NEVER));
        kill(Arc::clone(&dead.attachment), (dead, reservation));
        assert_eq!(
            race!(w, { w.sweep() }, { w.publish(KEY, Keep::claims(1)) }),
            [Ok(true); 2]
        );
        assert_eq!(w.read(&w.reader(None), KEY), Ok(true));
    });
}

#[test]
fn what_an_owner_published_before_it_died_is_never_reported_as_lost() {
    explore(1, 1, |w| {
        let reader = w.reader(None);
        let [got, _] = race!(w, { w.read(&reader, KEY) }, {
            let owner = w.store.writer().unwrap();
            owner.own_store().unwrap();
            w.publish_with(&owner, KEY, Keep::claims(1)).unwrap();
            kill(Arc::clone(&owner.attachment), owner);
            w.sweep()
        });
        assert_eq!(
            got,
            w.read(&w.reader(None), KEY).or(Ok(false)).map(|late| !late)
        );
    });
}
