//! Sleeping and waking. A sleep has no timeout here, so a lost wake-up is a deadlock.

use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;
use crate::Doorbell;

impl World {
    fn wait(&self, reader: &Reader, key: Key) -> Got {
        self.verify(&reader.wait(key, NEVER).map_err(|e| e.kind())?);
        Ok(true)
    }
}

pub(super) fn has_rung(doorbell: &Doorbell) -> bool {
    poll(
        &mut [PollFd::new(&doorbell.as_fd(), PollFlags::IN)],
        Some(&Timespec::default()),
    ) == Ok(1)
}

#[test]
fn a_publish_wakes_its_reader() {
    explore(1, 3, |w| {
        let reader = w.reader(None);
        let got = race!(w, { w.wait(&reader, KEY) }, {
            w.publish(KEY, Keep::claims(1))
        });
        assert_eq!(got, [Ok(true); 2]);
    });
}

#[test]
fn a_cancel_wakes_both_of_two_readers() {
    explore(1, 2, |w| {
        let a = w.reader(None);
        let b = w.reader(None);
        let _reservation = w.writer.reserve(KEY, 1, Keep::claims(2), NEVER).unwrap();
        let got = race!(w, { w.wait(&a, KEY) }, { w.wait(&b, KEY) }, {
            w.cancel(KEY)
        });
        assert_eq!(got[..2], [Err(ErrorKind::Cancelled); 2]);
    });
}

#[test]
fn the_last_release_wakes_a_writer_that_waits_for_space() {
    explore(1, 3, |w| {
        let reader = w.reader(None);
        w.publish(KEY, Keep::claims(1)).unwrap();
        let got = race!(w, { w.publish(OTHER, Keep::lease().wait_for_space()) }, {
            w.read(&reader, KEY)
        });
        assert_eq!((got, w.end_lease(OTHER)), ([Ok(true); 2], Ok(true)));
    });
}

#[test]
fn of_two_writers_of_one_key_the_second_is_woken_and_refused() {
    explore(2, 3, |w| {
        // It must not detach during the race. Loom does not know that the kernel's release of its lock
        // orders that, and would let a sweep take it for dead.
        let second = w.store.writer().unwrap();
        let same = second.clone();
        let got = race!(w, { w.publish(KEY, Keep::claims(1)) }, {
            w.publish_with(&same, KEY, Keep::claims(1))
        });
        let refused = Err(ErrorKind::AlreadyExists);
        assert!(got.contains(&Ok(true)) && got.contains(&refused), "{got:?}");
        assert_eq!(w.read(&w.reader(None), KEY), Ok(true));
    });
}

#[test]
fn a_reader_that_misses_a_publish_has_its_doorbell_rung() {
    explore(1, 3, |w| {
        let reader = w.reader(None);
        let doorbell = reader.doorbell().unwrap();
        let same = reader.clone();
        let [got, _] = race!(w, { w.read(&same, KEY) }, {
            w.publish(KEY, Keep::claims(1))
        });
        if got == Ok(false) {
            assert!(has_rung(&doorbell));
            assert_eq!(w.read(&reader, KEY), Ok(true));
        }
    });
}
