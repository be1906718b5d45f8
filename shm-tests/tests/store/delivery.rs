//! Getting entries from writers to readers, when nothing goes wrong.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use plancast::{ErrorKind, Keep};
use shm_tests::*;

use crate::actors::*;

#[test]
fn readers_that_come_before_and_after_the_publish_get_the_same_bytes() -> Outcome {
    for len in [0, SMALL, HUGE] {
        let scene = Scene::new();
        let mut readers: Vec<_> = (0..3).map(|_| scene.spawn(read)).collect();
        for early in &readers {
            scene.await_waiter(early);
        }
        publish(&scene.store().writer()?, KEY, len, 6);
        readers.extend((0..3).map(|_| scene.spawn(read)));
        for reader in readers {
            assert_eq!(reader.recv::<usize>(), len);
            reader.join();
        }
    }
    Ok(())
}

#[test]
fn a_polling_reader_finds_a_later_publish() -> Outcome {
    let scene = Scene::new();
    let reader = scene.spawn(|me| {
        let reader = me.store().reader()?;
        assert!(reader.try_view(KEY)?.is_none());
        assert_eq!(
            verify(&reader.wait_polling(KEY, Duration::from_millis(1), PATIENCE)?),
            SMALL
        );
        Ok(())
    });

    scene.await_waiter(&reader);
    publish(&scene.store().writer()?, KEY, SMALL, 1);
    reader.join();
    Ok(())
}

#[test]
fn the_last_reader_frees_an_entry_that_has_outlived_its_writer() {
    let scene = Scene::new();
    let writer = scene.spawn(|me| {
        let writer = me.store().writer()?;
        publish(&writer, KEY, HUGE, 2);
        me.pause();
        Ok(())
    });

    writer.paused();
    writer.kill();
    let first = holder(&scene);
    let last = holder(&scene);
    first.finish();
    assert_eq!(scene.keys(), [KEY]);

    let while_held = backed_bytes(&scene.store());
    last.finish();
    // No `stat` has run since, which could have done the reader's work for it.
    assert!(backed_bytes(&scene.store()) <= while_held - HUGE as u64);
}

#[test]
fn the_threads_of_one_handle_hold_several_views_at_once() -> Outcome {
    const THREADS: u32 = 8;
    const KEYS: u64 = 200;
    let scene = Scene::new();

    let reader = scene.spawn(|me| {
        let reader = me.store().reader()?;
        let read_in_fives = || {
            for first in (0..KEYS).step_by(5) {
                let wait = |query| reader.wait(key(query), PATIENCE).unwrap();
                let views: Vec<_> = (first..first + 5).map(wait).collect();
                assert!(views.iter().all(|view| verify(view) == SMALL));
            }
        };

        std::thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(read_in_fives);
            }
        });
        Ok(())
    });

    let writer = scene.store().writer()?;
    let keep = Keep::claims(THREADS).wait_for_space();
    for key in (0..KEYS).map(key) {
        writer.publish(key, &content(key, SMALL), keep.clone(), PATIENCE)?;
    }
    reader.join();
    Ok(())
}

#[test]
fn many_writers_share_a_store_that_is_always_nearly_full() -> Outcome {
    const EACH: u64 = 150;
    // Each writer has one entry out at a time, and only three of those fit.
    let scene = Scene::with(small_store().max_overflow(0));

    let exchange: Body = |me| {
        let store = me.store();
        let first = me.recv::<u64>() * EACH;
        let writer = store.writer()?;
        let reader = store.reader()?;
        for key in (first..first + EACH).map(key) {
            let keep = Keep::claims(1).wait_for_space();
            writer.publish(key, &content(key, 250_000), keep, PATIENCE)?;
            assert_eq!(verify(&reader.wait(key, PATIENCE)?), 250_000);
        }
        Ok(())
    };

    let writers: Vec<_> = (0..6).map(|_| scene.spawn(exchange)).collect();
    for (writer, number) in writers.iter().zip(0..) {
        writer.send(&number);
    }
    for writer in &writers {
        writer.join();
    }
    assert_eq!(scene.store().stat()?.counters.published, 6 * EACH);
    Ok(())
}

#[test]
fn of_writers_that_race_for_one_key_exactly_one_wins() {
    let scene = Scene::new();
    let racers = start_together(&scene, |me| {
        let writer = me.store().writer()?;
        me.pause();
        let result = writer.publish(KEY, &content(KEY, SMALL), Keep::claims(1), PATIENCE);
        me.send(&result.is_ok());
        if result.is_err() {
            assert_fails(result, ErrorKind::AlreadyExists, "duplicate key");
        }
        Ok(())
    });

    assert_eq!(racers.iter().filter(|racer| racer.recv()).count(), 1);
    for racer in &racers {
        racer.join();
    }
    scene.spawn(read).join();
}

#[test]
fn processes_that_race_to_create_a_store_all_get_the_same_one() {
    let scene = Scene::empty();
    let racers = start_together(&scene, |me| {
        me.pause();
        let store = small_store().open_or_create(me.store_path())?;
        let _reader = store.reader()?;
        me.send(&store.path().metadata()?.ino());
        me.pause();
        Ok(())
    });
    let files: HashSet<u64> = racers.iter().map(Process::recv).collect();
    assert_eq!(files.len(), 1);
    assert_eq!(scene.store().stat().unwrap().handles.len(), racers.len());
    assert_eq!(std::fs::read_dir(scene.dir()).unwrap().count(), 1);
}

fn start_together(scene: &Scene, body: Body) -> Vec<Process> {
    let racers: Vec<_> = (0..12).map(|_| scene.spawn(body)).collect();
    for racer in &racers {
        racer.paused();
    }
    for racer in &racers {
        racer.proceed();
    }
    racers
}

#[test]
fn a_cancel_wakes_waiters_with_its_reason_and_spares_views() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    publish(&writer, KEY, SMALL, 5);
    let holder = holder(&scene);
    let waiter = doomed_waiter(&scene, key(1));
    writer.cancel(KEY, "the user pressed Ctrl-C", PATIENCE)?;
    writer.fail(key(1), "division by zero", PATIENCE)?;
    assert_told(&waiter, ErrorKind::Failed, "division by zero");
    assert_fails(
        scene.store().reader()?.try_view(KEY),
        ErrorKind::Cancelled,
        "Ctrl-C",
    );

    holder.finish();
    Ok(())
}
