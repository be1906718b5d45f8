//! Namespaces, and a small `/dev/shm`.

use std::path::PathBuf;
use std::time::Duration;

use nix::mount::{MsFlags, mount};
use plancast::{ErrorKind, Keep};
use shm_tests::*;

use crate::actors::*;
use crate::probes::refuse_wipe_on_fork;

const MINUTE: Duration = Duration::from_secs(60);
const DAY_SECONDS: i64 = 86_400;

#[test]
fn of_two_readers_with_equal_pids_only_the_killed_one_is_reaped() -> Outcome {
    if !privileged() {
        return Ok(());
    }

    let scene = Scene::new();
    let store = scene.store();
    publish(&store.writer()?, KEY, SMALL, 2);

    let [victim, survivor] = [(); 2].map(|()| {
        let reader = scene.spawn_in(&[Namespace::Pid], hold);
        reader.paused();
        reader
    });

    let before = store.stat()?.handles;
    assert_eq!([before[0].pid, before[1].pid], [1, 1]);
    victim.kill();
    assert_eq!(store.stat()?.entries[0].holders, [before[1].slot]);

    survivor.finish();
    Ok(())
}

#[test]
fn a_time_to_live_means_the_same_in_every_time_namespace() -> Outcome {
    if !privileged() {
        return Ok(());
    }

    let scene = Scene::new();
    let store = scene.store();
    store.writer()?.publish(
        KEY,
        &content(KEY, SMALL),
        Keep::claims(1).ttl(MINUTE),
        PATIENCE,
    )?;

    let a_day_ahead = scene.spawn_in(&[Namespace::Time(DAY_SECONDS)], |me| {
        assert_eq!(me.store().stat()?.counters.expired, 0);
        verify(&me.store().reader()?.wait(KEY, PATIENCE)?);
        let writer = me.store().writer()?;
        writer.publish(key(1), "", Keep::claims(1).ttl(MINUTE), PATIENCE)?;
        Ok(writer.publish(key(2), "", Keep::claims(1).ttl(BRIEFLY), PATIENCE)?)
    });

    a_day_ahead.join();
    eventually("the brief entry expires", || scene.keys() == [key(1)]);
    assert!(
        store.stat()?.entries[0]
            .expires_in
            .is_some_and(|left| left <= MINUTE)
    );

    store.reader()?.wait(key(1), PATIENCE)?;
    Ok(())
}

#[test]
fn a_time_namespace_for_its_children_does_not_shift_a_process_itself() -> Outcome {
    if !privileged() {
        return Ok(());
    }
    for own_namespace in [&[][..], &[Namespace::Time(DAY_SECONDS)]] {
        let scene = Scene::new();
        let writer = scene.spawn_in(own_namespace, |me| {
            unshare_time(7 * DAY_SECONDS);
            let keep = Keep::claims(1).ttl(MINUTE);
            Ok(me.store().writer()?.publish(KEY, "", keep, PATIENCE)?)
        });
        writer.join();

        let left = scene.store().stat()?.entries[0].expires_in.unwrap();
        assert!((MINUTE - PATIENCE..=MINUTE).contains(&left), "{left:?}");
        scene.store().reader()?.wait(KEY, PATIENCE)?;
    }
    Ok(())
}

#[test]
fn a_process_that_cannot_learn_its_time_offset_is_refused_by_name() {
    if !privileged() {
        return;
    }
    let scene = Scene::new();
    let container = [
        Namespace::Mount,
        Namespace::Pid,
        Namespace::Time(DAY_SECONDS),
    ];

    let alone = scene.spawn_in(&container, |me| {
        // From now on it sees no other process.
        let proc = Some("proc");
        mount(proc, "/proc", proc, MsFlags::empty(), None::<&str>)?;
        me.store().reader()?;

        unshare_time(7 * DAY_SECONDS);
        assert_fails(me.store().reader(), ErrorKind::Unsupported, "CLONE_NEWTIME");
        Ok(())
    });
    alone.join();
}

#[test]
fn a_sandbox_without_wipe_on_fork_is_named_as_a_cause() {
    let scene = Scene::new();
    let sandboxed = scene.spawn(|me| {
        refuse_wipe_on_fork();
        assert_fails(me.store().reader(), ErrorKind::Unsupported, "gVisor");
        let created = small_store().create(me.dir().join("second"));
        assert_fails(created, ErrorKind::Unsupported, "gVisor");
        Ok(())
    });
    sandboxed.join();
}

/// Mounts a tmpfs of 3 MiB over the scene's directory, and returns the path for a store in it.
fn small_tmpfs(me: &Child) -> PathBuf {
    mount(
        Some("tmpfs"),
        me.dir(),
        Some("tmpfs"),
        MsFlags::empty(),
        Some("size=3m"),
    )
    .unwrap();
    me.store_path()
}

fn fill_tmpfs(me: &Child) -> PathBuf {
    let ballast = me.dir().join("ballast");
    let error = std::fs::write(&ballast, vec![1; 4 << 20]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    ballast
}

fn with_own_mounts(body: Body) {
    if privileged() {
        Scene::empty().spawn_in(&[Namespace::Mount], body).join();
    }
}

#[test]
fn a_tmpfs_that_is_too_small_gives_the_bytes_needed_and_the_remedy() {
    with_own_mounts(|me| {
        let path = small_tmpfs(me);
        for words in ["needs 33554432 bytes", "3145728 free", "--shm-size"] {
            assert_fails(
                plancast::Store::options().open_or_create(&path),
                ErrorKind::Full,
                words,
            );
        }
        assert_eq!(std::fs::read_dir(me.dir())?.count(), 0);
        assert_clean(&small_store().size(3 << 20).create(&path)?);
        Ok(())
    });
}

#[test]
fn a_store_on_overlayfs_is_refused_since_nobody_would_look_alive() {
    with_own_mounts(|me| {
        small_store().create(small_tmpfs(me))?;
        let [lower, upper, work, merged] = ["l", "u", "w", "m"].map(|name| me.dir().join(name));
        for dir in [&lower, &upper, &work, &merged] {
            std::fs::create_dir(dir)?;
        }
        std::fs::rename(me.store_path(), upper.join("moved"))?;
        let [lower, upper, work] = [&lower, &upper, &work].map(|dir| dir.display());
        let layers = format!("lowerdir={lower},upperdir={upper},workdir={work}");
        mount(
            Some("overlay"),
            &merged,
            Some("overlay"),
            MsFlags::empty(),
            Some(&*layers),
        )?;
        assert_fails(
            small_store().create(merged.join("new")),
            ErrorKind::Unsupported,
            "tmpfs",
        );

        let moved = plancast::Store::open(merged.join("moved"))?;
        assert_fails(moved.reader(), ErrorKind::Unsupported, "overlayfs");
        Ok(())
    });
}

#[test]
fn a_tmpfs_that_fills_up_later_refuses_only_the_overflow() {
    with_own_mounts(|me| {
        let store = small_store().create(small_tmpfs(me))?;
        let ballast = fill_tmpfs(me);
        let writer = store.writer()?;
        let reader = store.reader()?;
        let publish_huge = || writer.publish(KEY, &content(KEY, HUGE), Keep::claims(1), PATIENCE);
        assert_fails(publish_huge(), ErrorKind::Full, "needs 1200000 bytes");
        assert_fails(publish_huge(), ErrorKind::Full, "--shm-size");
        // This touches every page of the arena, which would raise SIGBUS if one had no memory.
        publish(&writer, key(1), store.stat()?.capacity_bytes as usize, 1);
        verify(&reader.wait(key(1), PATIENCE)?);

        std::fs::remove_file(ballast)?;
        publish_huge()?;
        verify(&reader.wait(KEY, PATIENCE)?);
        drop((writer, reader));
        assert_clean(&store);
        Ok(())
    });
}

#[test]
fn waiting_for_room_in_a_full_tmpfs_neither_spins_nor_erases_tombstones() {
    with_own_mounts(|me| {
        let store = small_store().entries(4).create(small_tmpfs(me))?;
        let writer = store.writer()?;
        writer.cancel(key(1), "remember me", PATIENCE)?;
        fill_tmpfs(me);
        let room = writer.reserve(KEY, HUGE, Keep::claims(1).wait_for_space(), 10 * BRIEFLY);
        assert_fails(room, ErrorKind::Full, "--shm-size");

        let attempts = store.stat()?.counters.freed;
        assert!(attempts < 10, "{attempts} entries were made and withdrawn");
        assert_fails(
            store.reader()?.try_view(key(1)),
            ErrorKind::Cancelled,
            "remember me",
        );
        Ok(())
    });
}
