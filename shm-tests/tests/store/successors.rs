//! Writers that own a session or a store, and those that replace them.

use plancast::{ErrorKind, Keep, Key, Session};
use shm_tests::*;

use crate::actors::*;

/// A paused writer that owns session 1, or the whole store, and detaches when it proceeds.
fn owner(scene: &Scene, whole_store: bool) -> Process {
    let owner = scene.spawn(|me| {
        let writer = me.store().writer()?;
        if me.recv() {
            writer.own_store()
        } else {
            writer.own_session(Session::new(1))
        }?;
        me.pause();
        Ok(())
    });
    owner.send(&whole_store);
    owner.paused();
    owner
}

#[test]
fn the_death_of_an_owner_ends_waits_for_its_keys_until_a_successor_comes() -> Outcome {
    for whole_store in [false, true] {
        let scene = Scene::new();
        let owner = owner(&scene, whole_store);
        let waiter = doomed_waiter(&scene, KEY);
        owner.kill();
        assert_told(&waiter, ErrorKind::WriterDied, "writer died");
        let reader = scene.store().reader()?;
        assert_eq!(reader.try_view(Key::new(2, 0, 0)).is_err(), whole_store);

        let successor = scene.store().writer()?;
        successor.own_session(Session::new(1))?;
        assert!(reader.try_view(KEY)?.is_none());
        publish(&successor, KEY, SMALL, 1);
        verify(&reader.wait(KEY, PATIENCE)?);
    }
    Ok(())
}

#[test]
fn an_owner_that_detaches_has_not_died() -> Outcome {
    let scene = Scene::new();
    owner(&scene, true).finish();
    assert_eq!(scene.keys(), []);
    assert!(scene.store().reader()?.try_view(KEY)?.is_none());
    Ok(())
}

#[test]
fn a_replacement_publishes_a_dead_writers_key_at_once() -> Outcome {
    let scene = Scene::new();
    let writer = slow_writer(&scene, HUGE);
    let replacement = scene.store().writer()?;
    let publish = || replacement.publish(KEY, &content(KEY, SMALL), Keep::claims(1), PATIENCE);
    assert_fails(publish(), ErrorKind::AlreadyExists, "duplicate key");
    writer.kill();
    publish()?;
    assert_eq!(scene.spawn(read).recv::<usize>(), SMALL);
    Ok(())
}

#[test]
fn an_old_writers_clean_up_cannot_touch_its_successors_entries() -> Outcome {
    for is_killed in [false, true] {
        let scene = Scene::new();
        let old = scene.spawn(|me| {
            let writer = me.store().writer()?;
            writer.own_session(Session::new(1))?;
            writer.publish(key(9), "old", Keep::lease(), PATIENCE)?;
            drop(writer.reserve(KEY, SMALL, Keep::lease(), PATIENCE)?);
            me.pause();
            assert!(!writer.end_lease(KEY)?);
            Ok(writer.end_session(Session::new(1), "exiting", PATIENCE)?)
        });

        old.paused();
        let successor = scene.store().writer()?;
        let reader = scene.store().reader()?;
        successor.own_session(Session::new(1))?;
        successor.publish(KEY, &content(KEY, SMALL), Keep::lease(), PATIENCE)?;
        publish(&successor, key(1), SMALL, 1);
        let unfinished = successor.reserve(key(2), 0, Keep::claims(1), PATIENCE)?;

        if is_killed {
            old.kill()
        } else {
            old.finish()
        }

        assert_eq!(scene.keys(), [0, 1, 2].map(key));
        unfinished.commit()?;
        for query in 0..3 {
            verify(&reader.wait(key(query), PATIENCE)?);
        }
        assert!(
            reader.try_view(key(3))?.is_none(),
            "the session's owner is alive"
        );
    }
    Ok(())
}

#[test]
fn a_second_owner_that_comes_and_goes_does_not_hide_the_first_ones_death() -> Outcome {
    let scene = Scene::new();
    let first = owner(&scene, true);
    scene.store().writer()?.own_store()?;
    let waiter = doomed_waiter(&scene, KEY);
    first.kill();
    assert_told(&waiter, ErrorKind::WriterDied, "writer died");
    Ok(())
}

#[test]
fn a_restarted_publisher_replaces_what_its_killed_predecessor_left_unread() -> Outcome {
    for is_killed in [true, false] {
        let scene = Scene::new();
        let old = scene.spawn(|me| {
            let writer = me.store().writer()?;
            publish(&writer, KEY, HUGE, 2);
            me.pause();
            Ok(())
        });
        old.paused();
        let reader = scene.store().reader()?;
        let old_view = reader.wait(KEY, PATIENCE)?;
        let writer = scene.store().writer()?;
        let again = || writer.publish(KEY, &content(KEY, SMALL), Keep::claims(1), PATIENCE);
        assert_fails(again(), ErrorKind::AlreadyExists, "duplicate key");

        if is_killed {
            old.kill();
            again()?;
            assert_eq!(verify(&reader.wait(KEY, PATIENCE)?), SMALL);
            assert_fails(old_view.check(), ErrorKind::WriterDied, "writer died");
        } else {
            // One that left in good order meant its entry to be read.
            old.finish();
            assert_fails(again(), ErrorKind::AlreadyExists, "duplicate key");
            assert_eq!(verify(&reader.wait(KEY, PATIENCE)?), HUGE);
        }
        assert_eq!(verify(&old_view), HUGE);
    }
    Ok(())
}
