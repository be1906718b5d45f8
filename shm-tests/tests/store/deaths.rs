//! Readers and writers that are killed or stopped.

use std::time::Duration;

use plancast::{Deadline, ErrorKind, Keep, Store};
use shm_tests::*;

use crate::actors::*;

/// Kills the holder of an overflow entry, and repeats `activity` until its memory is back. That is
/// read from the file system, so that looking does not itself recover anything.
fn assert_a_dead_hold_is_reclaimed_by(scene: &Scene, mut activity: impl FnMut()) {
    let store = scene.store();
    let before = backed_bytes(&store);
    publish(&store.writer().unwrap(), KEY, HUGE, 1);
    let reader = holder(scene);
    assert!(backed_bytes(&store) > before);
    reader.kill();
    within_a_second(|| {
        eventually("the memory is back", || {
            activity();
            backed_bytes(&store) == before
        });
    });
    assert_eq!(store.stat().unwrap().counters.reclaimed, 1);
}

#[test]
fn a_dead_readers_hold_goes_within_a_second_while_anyone_publishes() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    let reader = scene.store().reader()?;
    let mut keys = (1..).map(key);
    assert_a_dead_hold_is_reclaimed_by(&scene, || {
        let key = keys.next().unwrap();
        publish(&writer, key, 10, 1);
        reader.try_view(key).unwrap().unwrap();
    });
    Ok(())
}

#[test]
fn a_dead_readers_hold_goes_within_a_second_while_anyone_waits() {
    let scene = Scene::new();
    let _waiter = doomed_waiter(&scene, key(1));
    assert_a_dead_hold_is_reclaimed_by(&scene, || ());
}

#[test]
fn a_dead_readers_hold_goes_within_a_second_when_anyone_runs_stat() {
    let scene = Scene::new();
    assert_a_dead_hold_is_reclaimed_by(&scene, || drop(scene.store().stat()));
}

#[test]
fn a_writer_that_waits_for_space_gets_what_a_dead_reader_held() -> Outcome {
    let scene = Scene::with(small_store().max_overflow(0));
    let writer = scene.store().writer()?;
    let len = 600_000;
    publish(&writer, KEY, len, 1);
    let reader = holder(&scene);
    let reserve = |keep, time| writer.reserve(key(1), len, keep, time).map(drop);
    assert_fails(
        reserve(Keep::claims(1).wait_for_space(), BRIEFLY),
        ErrorKind::Full,
        "600000",
    );

    reader.kill();
    Ok(within_a_second(|| {
        reserve(Keep::claims(1).wait_for_space(), PATIENCE)
    })?)
}

#[test]
fn a_stopped_reader_keeps_its_view_and_delays_nobody() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    let reader = scene.store().reader()?;
    publish(&writer, KEY, SMALL, 2);
    let stopped = holder(&scene);
    stopped.stop();
    verify(&reader.try_view(KEY)?.unwrap());
    writer.cancel(KEY, "too slow", Duration::ZERO)?;

    for key in (1..200).map(key) {
        assert_eq!(scene.keys(), [KEY]);
        writer.publish(key, &content(key, SMALL), Keep::claims(1), Duration::ZERO)?;
        verify(&reader.try_view(key)?.unwrap());
    }

    stopped.resume();
    stopped.finish();
    Ok(())
}

#[test]
fn a_writer_stopped_in_mid_copy_and_cancelled_overwrites_nothing_and_learns_of_it() -> Outcome {
    let scene = Scene::with(small_store().max_overflow(0));
    let stopped = slow_writer(&scene, 300_000);
    stopped.stop();
    let writer = scene.store().writer()?;
    let reader = scene.store().reader()?;
    writer.cancel(KEY, "too slow", PATIENCE)?;
    assert_eq!(scene.keys(), [KEY]);

    // These take every piece of the arena that the allocator thinks is free.
    let take_room = |key| {
        writer
            .publish(key, &content(key, 20_000), Keep::claims(1), PATIENCE)
            .ok()?;
        reader.try_view(key).unwrap()
    };

    let views: Vec<_> = (1..).map(key).map_while(take_room).collect();
    assert!(views.len() > 20);
    stopped.resume();
    stopped.proceed();
    let refusal = stopped.recv::<Result<(), String>>().unwrap_err();
    assert!(
        refusal.starts_with("Cancelled") && refusal.contains("too slow"),
        "{refusal}"
    );
    assert!(views.iter().all(|view| verify(view) == 20_000));
    Ok(())
}

#[test]
fn a_slow_writer_is_waited_for() -> Outcome {
    let scene = Scene::new();
    let writer = slow_writer(&scene, SMALL);
    let reader = scene.spawn(read);
    writer.stop();
    // This outlasts several sweeps for the dead.
    let impatient = scene.store().reader()?.wait(KEY, ONE_SECOND);
    assert_fails(impatient, ErrorKind::TimedOut, "still filling");
    writer.resume();
    writer.finish();
    assert_eq!(reader.recv::<usize>(), SMALL);
    Ok(())
}

#[test]
fn a_wait_for_an_absent_writer_says_that_nothing_was_published() -> Outcome {
    let scene = Scene::new();
    let reader = scene.store().reader()?;
    assert_fails(
        reader.wait(KEY, BRIEFLY),
        ErrorKind::TimedOut,
        "nothing was published",
    );
    assert_fails(
        reader.wait_polling(KEY, BRIEFLY, BRIEFLY),
        ErrorKind::TimedOut,
        "nothing was published",
    );
    Ok(())
}

#[test]
fn waiters_hear_within_a_second_that_their_writer_died_in_mid_copy() {
    let scene = Scene::new();
    let writer = slow_writer(&scene, HUGE);
    let waiter = doomed_waiter(&scene, KEY);
    writer.kill();
    assert_told(&waiter, ErrorKind::WriterDied, "writer died");
}

#[test]
fn slots_are_reused_when_more_readers_are_killed_than_there_are_slots() -> Outcome {
    let scene = Scene::with(small_store().slots(4));
    publish(&scene.store().writer()?, KEY, SMALL, 24);
    for _ in 0..6 {
        let readers = [(); 4].map(|()| holder(&scene));
        assert_fails(scene.store().reader(), ErrorKind::Full, "all 4 slots");
        for reader in &readers {
            reader.kill();
        }
    }
    assert_eq!(scene.keys(), []);
    Ok(())
}

#[test]
fn usage_stays_bounded_when_every_process_is_killed_again_and_again() {
    // Each generation leaves a view, a lease and a reservation, in the arena and in the overflow.
    // Neither those nor the slots and entries have room for a second generation's.
    let generation: Body = |me| {
        let options = small_store()
            .slots(3)
            .entries(8)
            .max_overflow(4 * HUGE as u64);
        let store = options.open_or_create(me.store_path())?;
        let writer = store.writer()?;
        let reader = store.reader()?;
        let first = me.recv::<u64>();
        let mut held = Vec::new();

        for (first, len) in [(first, 200_000), (first + 3, HUGE)] {
            let [viewed, leased, reserved] = [first, first + 1, first + 2].map(key);
            let claim = Keep::claims(1).wait_for_space();
            let lease = Keep::lease().wait_for_space();
            writer.publish(viewed, &content(viewed, len), claim.clone(), ONE_SECOND)?;
            writer.publish(leased, &content(leased, len), lease, ONE_SECOND)?;
            let room = writer.reserve(reserved, len, claim, ONE_SECOND)?;
            held.push((reader.wait(viewed, Deadline::NEVER)?, room));
        }

        let _bell = reader.doorbell()?;
        me.pause();
        Ok(())
    };

    let scene = Scene::empty();
    for number in 0..25 {
        let process = scene.spawn(generation).with(&(number * 6));
        process.paused();
        process.kill();
        let store = Store::open(scene.store_path()).unwrap();
        assert!(backed_bytes(&store) <= (1 << 20) + 4 * HUGE as u64);
        assert!(
            std::fs::read_dir(scene.dir()).unwrap().count() <= 3,
            "doorbells pile up"
        );
    }
}
