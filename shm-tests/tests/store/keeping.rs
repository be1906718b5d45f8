//! Claims, leases and times to live: how long an entry stays.

use std::time::Duration;

use plancast::{ErrorKind, Keep};
use shm_tests::*;

use crate::actors::*;

#[test]
fn a_leased_entry_serves_any_number_of_readers_until_the_lease_ends() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    writer.publish(KEY, &content(KEY, SMALL), Keep::lease(), PATIENCE)?;
    for _ in 0..5 {
        scene.spawn(read).join();
    }
    let last = holder(&scene);
    assert!(writer.end_lease(KEY)?);
    assert_fails(
        scene.store().reader()?.try_view(KEY),
        ErrorKind::Consumed,
        "lease",
    );
    assert_eq!(scene.keys(), [KEY]);

    last.finish();
    assert_eq!(scene.keys(), []);
    Ok(())
}

#[test]
fn a_lease_ends_with_its_writer_and_a_view_of_it_does_not() -> Outcome {
    let scene = Scene::new();
    let writer = scene.spawn(|me| {
        let writer = me.store().writer()?;
        writer.publish(KEY, &content(KEY, HUGE), Keep::lease(), PATIENCE)?;
        me.pause();
        Ok(())
    });

    writer.paused();
    let view = scene.store().reader()?.wait(KEY, PATIENCE)?;
    writer.kill();
    assert_eq!(scene.keys(), [KEY]);
    assert_fails(view.check(), ErrorKind::WriterDied, "died");
    assert_eq!(verify(&view), HUGE);
    Ok(())
}

#[test]
fn an_entry_whose_reader_never_comes_goes_at_its_time_to_live() -> Outcome {
    let scene = Scene::new();
    let writer = scene.store().writer()?;
    let reader = scene.store().reader()?;
    let start = std::time::Instant::now();
    let ttl = Duration::from_millis(300);
    writer.publish(KEY, &content(KEY, HUGE), Keep::claims(1).ttl(ttl), PATIENCE)?;
    eventually("the entry expires", || scene.keys().is_empty());
    // The store's clock ticks every few milliseconds.
    assert!(start.elapsed() > ttl - BRIEFLY);
    assert_fails(reader.try_view(KEY), ErrorKind::Expired, "time to live");
    assert_eq!(scene.store().stat()?.counters.expired, 1);
    Ok(())
}

#[test]
fn expiry_voids_the_claims_left_but_not_a_view() -> Outcome {
    let scene = Scene::new();
    let store = scene.store();
    let waiter = scene.spawn(hold);
    scene.await_waiter(&waiter);
    let keep = Keep::claims(2).ttl(ONE_SECOND);
    store
        .writer()?
        .publish(KEY, &content(KEY, HUGE), keep, PATIENCE)?;
    waiter.paused();
    eventually("the entry expires", || {
        store.stat().unwrap().counters.expired == 1
    });
    assert_eq!(scene.keys(), [KEY]);

    waiter.finish();
    Ok(())
}

#[test]
fn an_entry_goes_at_once_when_the_claim_of_its_missing_reader_is_revoked() -> Outcome {
    for (keep, missing) in [(Keep::claims(2), None), (Keep::named([3, 7]), Some(7))] {
        let scene = Scene::new();
        let writer = scene.store().writer()?;
        writer.publish(KEY, &content(KEY, SMALL), keep, PATIENCE)?;
        scene.spawn(hold_as_named).with(&3).finish();
        assert_eq!(scene.keys(), [KEY]);
        assert!(writer.revoke(KEY, missing)?);
        assert_eq!(scene.keys(), []);
        assert!(!writer.revoke(KEY, missing)?);
    }
    Ok(())
}

#[test]
fn a_restarted_named_reader_is_told_that_its_claim_is_spent_and_takes_no_other() -> Outcome {
    let scene = Scene::new();
    scene
        .store()
        .writer()?
        .publish(KEY, &content(KEY, SMALL), Keep::named([3, 7]), PATIENCE)?;
    let first_life = scene.spawn(hold_as_named).with(&3);
    first_life.paused();
    first_life.kill();

    let second_life = scene.spawn(|me| {
        let again = me.store().named_reader(3)?.wait(KEY, PATIENCE);
        assert_fails(again, ErrorKind::Consumed, "spent");
        assert_fails(
            me.store().reader()?.try_view(KEY),
            ErrorKind::Consumed,
            "named readers",
        );
        Ok(())
    });

    second_life.join();
    assert_eq!(scene.store().stat()?.entries[0].claims_left, 1);
    scene.spawn(hold_as_named).with(&7).finish();
    Ok(())
}

fn hold_as_named(me: &Child) -> Outcome {
    let view = me.store().named_reader(me.recv())?.wait(KEY, PATIENCE)?;
    me.pause();
    verify(&view);
    Ok(())
}
