//! The overflow's memory comes back, however the host is set up.

use std::io::Write;
use std::os::unix::fs::FileExt;

use nix::mount::{MsFlags, mount};
use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::waitpid;
use plancast::{ErrorKind, Keep, Store};
use shm_tests::*;

use crate::actors::HUGE;
use crate::service::Rig;

const STORE_BYTES: u64 = 1 << 20;
/// Large enough to be mapped for huge pages.
const SEVERAL_PAGES: usize = 5_000_000;

/// Runs `body` once for each way in which a tmpfs can use huge pages. It calls [`store_on_tmpfs`].
fn on_huge_pages(body: Body) {
    if !std::fs::exists("/sys/kernel/mm/transparent_hugepage/shmem_enabled").unwrap() {
        return skipped("needs a kernel with transparent huge pages");
    }
    if privileged() {
        for options in ["huge=always", "huge=within_size"] {
            let process = Scene::empty().spawn_in(&[Namespace::Mount], body);
            process.with(options).join();
        }
    }
}

fn store_on_tmpfs(me: &Child) -> Store {
    let options: String = me.recv();
    let tmpfs = Some("tmpfs");
    mount(tmpfs, me.dir(), tmpfs, MsFlags::empty(), Some(&*options)).unwrap();
    small_store().create(me.store_path()).unwrap()
}

#[test]
fn entries_leave_nothing_on_huge_pages() {
    on_huge_pages(|me| {
        let store = store_on_tmpfs(me);
        let writer = store.writer()?;
        let reader = store.reader()?;

        // Each entry lives on while its neighbours come and go, and must stay whole.
        let mut previous = None;
        for (query, len) in (0..24).zip([1_000_000, HUGE, SEVERAL_PAGES].into_iter().cycle()) {
            publish(&writer, key(query), len, 1);
            let view = reader.wait(key(query), PATIENCE)?;
            if let Some(previous) = previous.replace(view) {
                verify(&previous);
            }

            let used = store.stat()?.overflow_bytes;
            assert!(backed_bytes(&store) >= STORE_BYTES + len as u64);
            assert!(backed_bytes(&store) <= STORE_BYTES + used + (2 << 20));
        }

        drop((previous, writer, reader));
        assert_clean(&store);
        Ok(())
    });
}

#[test]
fn a_killed_writer_leaves_nothing_on_huge_pages() {
    on_huge_pages(|me| {
        let store = store_on_tmpfs(me);
        for query in 0..4 {
            let victim = fork(|| {
                let writer = store.writer()?;
                let mut room = writer.reserve(key(query), HUGE, Keep::claims(1), PATIENCE)?;
                room.write_all(&[1; 1000])?;
                Ok(raise(Signal::SIGKILL)?)
            });
            waitpid(victim, None)?;
            assert!(backed_bytes(&store) > STORE_BYTES);
            assert_clean(&store);
        }
        Ok(())
    });
}

#[test]
fn plans_and_long_outcomes_leave_nothing_on_huge_pages() {
    on_huge_pages(|me| {
        let store = store_on_tmpfs(me);
        let mut inbox = store.inbox(0)?;
        let mut rig = Rig::new(&store)?;
        for common_len in [0, HUGE, 0, SEVERAL_PAGES, 0] {
            let query = rig.dispatch(0, 10_000, common_len)?;
            let task = rig.await_task(&mut inbox);
            task.succeed(&content(KEY, 10_000))?;
            store.check(PATIENCE)?;
            assert_eq!(rig.finish(query)?.tasks[0].data, content(KEY, 10_000));
        }

        drop((rig, inbox));
        assert_clean(&store);
        Ok(())
    });
}

#[test]
fn a_reader_that_locks_its_memory_fills_no_hole() -> Outcome {
    if !privileged() {
        return Ok(());
    }
    let scene = Scene::new();
    let store = scene.store();
    let writer = store.writer()?;
    publish(&writer, KEY, SEVERAL_PAGES, 1);
    publish(&writer, key(1), SEVERAL_PAGES, 1);
    writer.cancel(key(1), "this leaves a hole behind the first", PATIENCE)?;

    let reader = scene.spawn(|me| {
        mlockall(MlockAllFlags::MCL_FUTURE)?;
        verify(&me.store().reader()?.wait(KEY, PATIENCE)?);
        Ok(())
    });
    reader.join();
    assert_eq!(backed_bytes(&store), STORE_BYTES);
    Ok(())
}

#[test]
fn memory_that_no_entry_accounts_for_is_reported() -> Outcome {
    const LEAKED: u64 = 6 << 20;
    let scene = Scene::new();
    let store = scene.store();
    let writer = store.writer()?;
    publish(&writer, KEY, 2 * LEAKED as usize, 1);
    assert_eq!(store.stat()?.leaked_bytes, 0);
    writer.cancel(KEY, "", PATIENCE)?;

    // This is what a copy that fills holes leaves.
    let file = std::fs::File::options().write(true).open(store.path())?;
    file.write_all_at(&vec![0; LEAKED as usize], 4 << 20)?;
    let leaked = store.stat()?.leaked_bytes;
    assert!(
        (LEAKED - STORE_BYTES..=LEAKED).contains(&leaked),
        "{leaked}"
    );
    assert_fails(
        store.check(PATIENCE),
        ErrorKind::Damaged,
        "belong to no entry",
    );
    Ok(Store::remove(store.path())?)
}

#[test]
fn a_tmpfs_that_fills_up_while_a_plan_arrives_fails_only_that_query() {
    if !privileged() {
        return;
    }
    let process = Scene::empty().spawn_in(&[Namespace::Mount], |me| {
        let store = store_on_tmpfs(me);
        let mut inbox = store.inbox(0)?;
        let mut rig = Rig::new(&store)?;

        // Its room is promised, but most of it has no memory yet.
        let query = rig.dispatch(0, 100, 12 << 20)?;
        rig.step_until("the plan begins to arrive", || {
            backed_bytes(&store) > STORE_BYTES
        });
        let ballast = me.dir().join("ballast");
        std::fs::write(&ballast, vec![1; 16 << 20]).unwrap_err();
        assert_fails(rig.finish(query), ErrorKind::Full, "--shm-size");

        let query = rig.dispatch(0, 100, 0)?;
        rig.await_task(&mut inbox).succeed(b"")?;
        rig.finish(query)?;
        drop((rig, inbox));
        assert_clean(&store);
        Ok(())
    });
    process.with("size=16m").join();
}

#[test]
fn a_long_outcome_obeys_the_overflow_limit() -> Outcome {
    let scene = Scene::with(small_store().max_overflow(100_000));
    let store = scene.store();
    let mut inbox = store.inbox(0)?;
    let mut rig = Rig::new(&store)?;

    let query = rig.dispatch(0, 100, 0)?;
    let reported = rig.await_task(&mut inbox).succeed(&[1; 100_000]);
    assert_fails(reported, ErrorKind::Full, "higher overflow limit");
    assert_fails(rig.finish(query), ErrorKind::Full, "higher overflow limit");

    let query = rig.dispatch(0, 100, 0)?;
    rig.await_task(&mut inbox).succeed(&[1; 90_000])?;
    assert_eq!(rig.finish(query)?.tasks[0].data, [1; 90_000]);
    Ok(())
}

#[test]
fn a_large_entry_is_in_memory_once_within_the_limit_and_goes_with_its_last_view() -> Outcome {
    // A last huge page would take 128 KiB more, which only the higher limit allows.
    const LEN: u64 = (8 << 20) - (128 << 10);
    for limit in [LEN, 2 * LEN] {
        let scene = Scene::with(small_store().max_overflow(limit));
        let store = scene.store();
        publish(&store.writer()?, KEY, LEN as usize, 1);
        let view = store.reader()?.wait(KEY, PATIENCE)?;
        verify(&view);

        let borrowed = backed_bytes(&store) - STORE_BYTES;
        assert!((LEN..=limit.min(8 << 20)).contains(&borrowed), "{borrowed}");
        store.check(PATIENCE)?;
        drop(view);
        assert_eq!(backed_bytes(&store), STORE_BYTES);
    }
    Ok(())
}
