//! Telling the living from the dead, and both from a lock that is only passing.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::fcntl::{FcntlArg, fcntl};
use plancast::{ErrorKind, Store};
use shm_tests::*;

/// More handles than a store tells alive by its own file alone.
const CROWD: usize = 70;

/// Takes a lock of this `kind` on a slot's byte. It lasts as long as the file that is returned.
fn lock_slot(path: &Path, slot: usize, kind: libc::c_int) -> File {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: slot as _,
        l_len: 1,
        l_pid: 0,
    };
    fcntl(&file, FcntlArg::F_OFD_SETLK(&lock)).unwrap();
    file
}

#[test]
fn an_inbox_can_be_reopened_while_another_thread_spawns_programs() {
    let scene = Scene::new();
    let worker = scene.spawn(|me| {
        let store = me.store();
        let spawner = std::thread::spawn(|| {
            for _ in 0..200 {
                assert!(Command::new("true").status().unwrap().success());
            }
        });
        while !spawner.is_finished() {
            drop(store.inbox(4)?);
        }

        let _inbox = store.inbox(4)?;
        assert_fails(
            store.inbox(4),
            ErrorKind::AlreadyExists,
            "has an inbox already",
        );
        Ok(())
    });
    worker.join();
}

/// Kills the holder of the store's only slot, and locks that as a reaper does.
fn begin_to_reap(scene: &Scene) -> File {
    let victim = scene.spawn(|me| {
        let _reader = me.store().reader()?;
        me.pause();
        Ok(())
    });
    victim.paused();
    victim.kill();
    lock_slot(&scene.store_path(), 0, libc::F_RDLCK)
}

#[test]
fn the_only_free_slot_is_had_once_another_process_has_reaped_it() {
    let scene = Scene::with(small_store().slots(1));
    let reaping = begin_to_reap(&scene);

    let newcomer = scene.spawn(|me| {
        let store = me.store();
        me.send(&());
        store.reader()?;
        Ok(())
    });
    newcomer.recv::<()>();
    eventually("the newcomer waits, or has given up", || {
        newcomer.state() == Some('S') || newcomer.status().is_some()
    });

    drop(reaping);
    newcomer.join();
}

#[test]
fn a_stopped_reaper_of_the_only_free_slot_is_named() {
    let scene = Scene::with(small_store().slots(1));
    let _reaping = begin_to_reap(&scene);
    assert_fails(scene.store().reader(), ErrorKind::Full, "may be stopped");
}

/// A paused process with [`CROWD`] readers.
fn crowd(scene: &Scene) -> Process {
    let process = scene.spawn(|me| {
        let store = me.store();
        let _readers: Vec<_> = (0..CROWD).map(|_| store.reader().unwrap()).collect();
        me.pause();
        Ok(())
    });
    process.paused();
    process
}

fn probe_files(scene: &Scene) -> Vec<PathBuf> {
    let files = std::fs::read_dir(scene.dir()).unwrap();
    let paths = files.map(|file| file.unwrap().path());
    let mut found: Vec<_> = paths.filter(|path| *path != scene.store_path()).collect();
    found.sort();
    found
}

fn handles(scene: &Scene) -> usize {
    scene.store().stat().unwrap().handles.len()
}

#[test]
fn a_probe_file_goes_with_the_last_of_its_handles_dead_or_detached() {
    let scene = Scene::with(small_store().slots(256));
    let leaver = crowd(&scene);
    let victim = crowd(&scene);
    assert_eq!(handles(&scene), 2 * CROWD);
    assert_eq!(probe_files(&scene).len(), 2);

    victim.kill();
    assert_eq!(handles(&scene), CROWD);
    assert_eq!(probe_files(&scene).len(), 1);

    leaver.finish();
    assert_eq!(probe_files(&scene).len(), 0);
}

#[test]
fn probe_files_go_with_their_store() -> Outcome {
    let scene = Scene::with(small_store().slots(256));
    crowd(&scene).kill();
    assert_eq!(probe_files(&scene).len(), 1);

    Store::remove(scene.store_path())?;
    assert_eq!(probe_files(&scene).len(), 0);
    Ok(())
}

#[test]
fn the_loss_of_a_probe_file_passes_nobody_off_as_dead() -> Outcome {
    let scene = Scene::with(small_store().slots(256));
    let process = crowd(&scene);
    std::fs::remove_file(&probe_files(&scene)[0])?;
    assert_eq!(handles(&scene), CROWD);

    process.kill();
    assert_eq!(handles(&scene), 0);
    Ok(())
}

#[test]
fn a_probe_file_that_anyone_could_lock_passes_nobody_off_as_alive() -> Outcome {
    let scene = Scene::with(small_store().slots(256));
    let store = scene.store();
    crowd(&scene).kill();
    let path = &probe_files(&scene)[0];

    // While the file is trusted, a sweep asks no further.
    let _lock = lock_slot(path, CROWD - 1, libc::F_WRLCK);
    assert_eq!(store.stat()?.handles.len(), 1);

    std::fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
    assert_eq!(store.stat()?.handles.len(), 0);
    Ok(std::fs::remove_file(path)?)
}
