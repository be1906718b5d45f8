//! What can happen to the store's file and to its name.

use std::fs::Permissions;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown, symlink};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid, mkfifo, setgid, setgroups, setuid};
use plancast::{ErrorKind, Keep, Store};
use shm_tests::*;

use crate::actors::*;

const STRANGER: u32 = 65_534;

fn become_the_stranger() -> nix::Result<()> {
    setgroups(&[])?;
    setgid(Gid::from_raw(STRANGER))?;
    setuid(Uid::from_raw(STRANGER))
}

#[test]
fn when_the_file_is_deleted_views_stay_valid_and_waiters_are_told() -> Outcome {
    let scene = Scene::new();
    publish(&scene.store().writer()?, KEY, HUGE, 1);
    let holder = holder(&scene);
    let waiter = doomed_waiter(&scene, key(1));
    std::fs::remove_file(scene.store_path())?;
    assert_told(&waiter, ErrorKind::Removed, "RemoveIPC");
    holder.finish();
    Ok(())
}

#[test]
fn no_publish_succeeds_in_a_deleted_store_that_has_been_replaced() -> Outcome {
    let scene = Scene::new();
    let old = scene.store();
    let writer = scene.store().writer()?;
    std::fs::remove_file(scene.store_path())?;
    let new = small_store().open_or_create(scene.store_path())?;
    let published = writer.publish(KEY, "lost", Keep::claims(1), PATIENCE);
    assert_fails(published, ErrorKind::Removed, "removed");
    assert_fails(old.reader(), ErrorKind::Removed, "removed");
    assert!(new.reader()?.try_view(KEY)?.is_none());
    Ok(())
}

#[test]
fn no_cancel_succeeds_in_a_deleted_store() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    std::fs::remove_file(scene.store_path())?;
    assert_fails(
        writer.cancel(KEY, "unheard", PATIENCE),
        ErrorKind::Removed,
        "removed",
    );
    Ok(())
}

#[test]
fn writers_that_are_copying_or_waiting_for_space_are_told_of_the_deletion() {
    let scene = Scene::with(small_store().max_overflow(0));
    let copying = slow_writer(&scene, 600_000);
    let waiting = scene.spawn(|me| {
        let writer = me.store().writer()?;
        me.send(&());
        let room = writer.reserve(key(1), 600_000, Keep::claims(1).wait_for_space(), PATIENCE);
        assert_fails(room, ErrorKind::Removed, "removed");
        Ok(())
    });

    waiting.recv::<()>();
    eventually("the writer sleeps", || waiting.state() == Some('S'));
    std::fs::remove_file(scene.store_path()).unwrap();
    within_a_second(|| waiting.join());
    copying.proceed();
    assert!(
        copying
            .recv::<Result<(), String>>()
            .unwrap_err()
            .starts_with("Removed")
    );
}

#[test]
fn what_is_planted_under_the_stores_name_is_refused_and_left_alone() -> Outcome {
    let scene = Scene::new();
    let path = |name| scene.dir().join(name);
    symlink(scene.store_path(), path("link"))?;
    symlink(path("target"), path("dangling"))?;
    mkfifo(&path("pipe"), Mode::S_IRWXU)?;
    std::fs::write(path("notes"), "keep me")?;
    scene.add_store("open", small_store());
    std::fs::set_permissions(path("open"), Permissions::from_mode(0o666))?;
    for (name, kind, words) in [
        ("link", ErrorKind::Denied, "symbolic link"),
        ("dangling", ErrorKind::Denied, "symbolic link"),
        ("pipe", ErrorKind::Denied, "not a regular file"),
        ("notes", ErrorKind::Damaged, "not a plancast store"),
        ("open", ErrorKind::Denied, "every user may write"),
    ] {
        assert_fails(small_store().open_or_create(path(name)), kind, words);
        assert_fails(
            small_store().create(path(name)),
            ErrorKind::AlreadyExists,
            name,
        );
        assert_fails(Store::remove(path(name)), kind, words);
        std::fs::remove_file(path(name))?;
    }
    assert!(!path("target").exists());
    Ok(())
}

#[test]
fn a_store_that_another_user_planted_is_refused() -> Outcome {
    if privileged() {
        let scene = Scene::new();
        chown(scene.store_path(), Some(STRANGER), None)?;
        let opened = small_store().open_or_create(scene.store_path());
        assert_fails(opened, ErrorKind::Denied, "another user (uid 65534)");
        chown(scene.store_path(), Some(0), None)?;
    }
    Ok(())
}

#[test]
fn another_user_gets_in_only_through_a_group_that_both_sides_name() -> Outcome {
    if !privileged() {
        return Ok(());
    }

    let scene = Scene::new();
    std::fs::set_permissions(scene.dir(), Permissions::from_mode(0o1777))?;
    let shared = scene.add_store("shared", small_store().group(STRANGER));
    publish(&shared.writer()?, KEY, SMALL, 1);

    let stranger = scene.spawn(|me| {
        become_the_stranger()?;
        let private = me.store_path();
        let shared = me.dir().join("shared");
        assert_fails(
            small_store().open_or_create(&private),
            ErrorKind::Denied,
            "run as its owner",
        );
        assert_fails(
            Store::remove(&private),
            ErrorKind::Denied,
            "permission denied",
        );
        assert_fails(
            Store::open(&shared),
            ErrorKind::Denied,
            "another user (uid 0)",
        );

        verify(
            &Store::options()
                .group(STRANGER)
                .open(&shared)?
                .reader()?
                .wait(KEY, PATIENCE)?,
        );
        Ok(())
    });

    stranger.join();
    Ok(())
}

#[test]
fn a_doorbell_that_a_dead_user_left_in_a_sticky_directory_stops_no_other_user() -> Outcome {
    if !privileged() {
        return Ok(());
    }

    let scene = Scene::new();
    std::fs::set_permissions(scene.dir(), Permissions::from_mode(0o1777))?;
    let shared = scene.add_store("shared", small_store().group(STRANGER));

    let victim = scene.spawn(|me| {
        let _doorbell = Store::open(me.dir().join("shared"))?.reader()?.doorbell()?;
        me.pause();
        Ok(())
    });

    victim.paused();
    victim.kill();
    let stranger = scene.spawn(|me| {
        become_the_stranger()?;
        let store = Store::options()
            .group(STRANGER)
            .open(me.dir().join("shared"))?;
        assert!(store.stat()?.handles.is_empty());
        let reader = store.reader()?;
        let doorbell = reader.doorbell()?;
        assert!(reader.try_view(KEY)?.is_none());
        me.pause();
        let mut watched = [PollFd::new(doorbell.as_fd(), PollFlags::POLLIN)];
        assert_eq!(poll(&mut watched, 0_u8)?, 1);
        verify(&reader.wait(KEY, PATIENCE)?);
        Ok(())
    });

    stranger.paused();
    publish(&shared.writer()?, KEY, SMALL, 1);
    stranger.finish();

    // The stranger could not remove it. Its owner's next doorbell does.
    shared.reader()?.doorbell()?;
    Ok(())
}

#[test]
fn a_writer_that_publishes_without_a_pause_is_told_of_the_deletion() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    let reader = scene.store().reader()?;
    let cycle = |query| {
        writer.publish(key(query), "", Keep::claims(1), PATIENCE)?;
        reader.wait(key(query), PATIENCE).map(drop)
    };
    (0..100).try_for_each(cycle)?;
    std::fs::remove_file(scene.store_path())?;

    // A thousand of them outlast the lag that is allowed, and not the interval between sweeps.
    assert_fails(
        (100..1100).try_for_each(cycle),
        ErrorKind::Removed,
        "removed",
    );
    Ok(())
}
