//! Children that inherit handles and views.

use std::io::Write;

use nix::sys::wait::{WaitStatus, waitpid};
use plancast::{ErrorKind::Forked, Keep};
use shm_tests::*;

use crate::actors::*;

#[test]
fn a_child_can_neither_use_nor_release_what_it_inherits_but_can_attach_afresh() -> Outcome {
    let scene = Scene::new();
    publish(&scene.store().writer()?, KEY, HUGE, 2);
    let parent = scene.spawn(|me| {
        let store = me.store();
        let writer = store.writer()?;
        let reader = store.reader()?;
        writer.publish(key(1), "leased", Keep::lease(), PATIENCE)?;
        let room = writer.reserve(key(2), 0, Keep::claims(1), PATIENCE)?;
        let view = reader.wait(KEY, PATIENCE)?;
        let bell = reader.doorbell()?;
        let mut held = Some((writer, reader, view, room, bell));

        let child = fork(|| {
            let (writer, reader, view, mut room, _bell) = held.take().unwrap();
            assert_fails(view.bytes(), Forked, "fork");
            assert_fails(reader.try_view(KEY), Forked, "fork");
            assert_fails(reader.wait(KEY, PATIENCE), Forked, "fork");
            assert_fails(writer.cancel(KEY, "", PATIENCE), Forked, "fork");
            assert_fails(writer.end_lease(key(1)), Forked, "fork");
            assert!(room.write(b"").is_err());
            assert_fails(room.commit(), Forked, "fork");
            assert_eq!(verify(&store.reader()?.wait(KEY, PATIENCE)?), HUGE);
            Ok(())
        });
        assert_eq!(waitpid(child, None)?, WaitStatus::Exited(child, 0));

        let stat = store.stat()?;
        let holders: Vec<_> = stat
            .entries
            .iter()
            .map(|entry| entry.holders.len())
            .collect();
        assert_eq!((holders, stat.handles.len()), (vec![1, 0, 1], 2));
        assert_eq!(
            std::fs::read_dir(me.dir())?.count(),
            2,
            "the doorbell is still there"
        );

        let (_writer, reader, view, room, _bell) = held.unwrap();
        assert_eq!(verify(&view), HUGE);
        room.commit()?;
        reader.wait(key(2), PATIENCE)?;
        Ok(())
    });
    parent.join();
    Ok(())
}

#[test]
fn a_killed_parent_is_found_dead_while_its_child_lives_on() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    publish(&writer, KEY, SMALL, 1);

    let family = scene.spawn(|me| {
        let store = me.store();
        let mut view = Some(store.reader()?.wait(KEY, PATIENCE)?.into_bytes()?);
        let child = fork(|| {
            me.pause();
            // This takes the slot that the inherited view still names.
            let own = store.reader()?.wait(key(1), PATIENCE)?;
            assert_fails(view.take().unwrap().try_as_slice(), Forked, "fork");
            me.pause();
            me.send(&verify(&own));
            Ok(())
        });
        waitpid(child, None)?;
        Ok(())
    });

    family.paused();
    family.kill();
    assert_eq!(scene.keys(), []);

    publish(&writer, key(1), SMALL, 1);
    family.proceed();
    family.paused();
    assert_eq!(scene.keys(), [key(1)]);

    family.proceed();
    assert_eq!(family.recv::<usize>(), SMALL);
    Ok(())
}
