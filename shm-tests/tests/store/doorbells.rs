//! Waiting in `poll(2)` rather than on a futex.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use plancast::{Doorbell, ErrorKind, Store};
use shm_tests::*;

use crate::actors::*;

fn rings_within(bell: &Doorbell, time: Duration) -> bool {
    let mut fds = [PollFd::new(bell.as_fd(), PollFlags::POLLIN)];
    poll(&mut fds, PollTimeout::try_from(time).unwrap()).unwrap() == 1
}

#[test]
fn a_doorbell_rings_for_a_publish_a_cancel_and_the_removal_of_the_store() -> Outcome {
    let scene = Scene::new();
    let listener = scene.spawn(|me| {
        let reader = me.store().reader()?;
        let bell = reader.doorbell()?;
        let await_key = |key| {
            bell.clear();
            assert!(reader.try_view(key)?.is_none());
            assert!(!rings_within(&bell, Duration::ZERO));
            me.pause();
            assert!(rings_within(&bell, PATIENCE));
            reader.try_view(key)
        };

        assert_eq!(verify(&await_key(KEY)?.unwrap()), SMALL);
        assert_fails(await_key(key(1)), ErrorKind::Cancelled, "enough");
        assert_fails(await_key(key(2)), ErrorKind::Removed, "removed");
        Ok(())
    });

    let writer = scene.store().writer()?;
    listener.paused();
    publish(&writer, KEY, SMALL, 1);
    listener.proceed();
    listener.paused();
    writer.cancel(key(1), "enough", PATIENCE)?;
    listener.proceed();
    listener.paused();
    Store::remove(scene.store_path())?;
    listener.finish();
    Ok(())
}

#[test]
fn no_ring_is_lost_when_publishes_race_with_arming() {
    // Each side publishes a key only once it has read the other's, so one lost ring stalls both.
    let rally: Body = |me| {
        let store = me.store();
        let side = me.recv::<u64>();
        let writer = store.writer()?;
        let reader = store.reader()?;
        let bell = reader.doorbell()?;

        for query in 0..2000 {
            if query % 2 == side {
                publish(&writer, key(query), 100, 1);
                continue;
            }
            while reader.try_view(key(query))?.is_none() {
                assert!(
                    rings_within(&bell, PATIENCE / 2),
                    "the ring for query {query} was lost"
                );
                bell.clear();
            }
        }
        Ok(())
    };

    let scene = Scene::new();
    let players = [0, 1].map(|side| scene.spawn(rally).with(&side));
    for player in &players {
        player.join();
    }
}

#[test]
fn the_slot_of_a_killed_listener_gets_a_doorbell_that_works() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    // The writer has the pipe of each earlier life open when it rings the next.
    for query in 0..3 {
        let listener = scene.spawn(|me| {
            let reader = me.store().reader()?;
            let key = key(me.recv());
            let bell = reader.doorbell()?;
            assert!(reader.try_view(key)?.is_none());
            me.pause();
            assert!(rings_within(&bell, PATIENCE));
            let _view = reader.try_view(key)?.unwrap();
            me.pause();
            Ok(())
        });

        listener.send(&query);
        listener.paused();
        publish(&writer, key(query), SMALL, 1);
        listener.proceed();
        listener.paused();
        listener.kill();
        assert_eq!(scene.keys(), []);
    }
    Ok(())
}
