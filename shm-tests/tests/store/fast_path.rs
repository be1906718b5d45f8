//! Taking and releasing a view of a published entry of the arena costs nothing but atomics.

use std::mem::ManuallyDrop;
use std::time::Duration;

use nix::sys::signal::Signal;
use plancast::{Keep, Reader, Session};
use shm_tests::*;

use crate::actors::*;
use crate::probes::{allocations_in, forbid_system_calls};

const NAME: u32 = 5;

/// Publishes what `take_and_release` consumes, and runs `body`. Returns its exit status.
fn status_of(len: usize, body: Body) -> i32 {
    let scene = Scene::new();
    let writer = scene.store().writer().unwrap();
    for (query, keep) in (0..).zip([Keep::claims(3), Keep::named([NAME]), Keep::lease()]) {
        writer
            .publish(key(query), &content(key(query), len), keep, PATIENCE)
            .unwrap();
    }

    let status = scene.spawn(body).ended();
    if status == 0 {
        assert_eq!(
            scene.keys(),
            [key(2)],
            "the last releases were among those watched"
        );
    }

    writer
        .end_session(Session::new(1), "done", PATIENCE)
        .unwrap();
    status
}

/// Every way of asking, every way of keeping, and both a last release and others.
fn take_and_release(reader: &Reader) {
    let views = [
        reader.try_view(key(0)).unwrap().unwrap(),
        reader.wait(key(0), PATIENCE).unwrap(),
        reader
            .wait_polling(key(0), Duration::ZERO, PATIENCE)
            .unwrap(),
        reader.wait(key(1), PATIENCE).unwrap(),
        reader.wait(key(2), PATIENCE).unwrap(),
    ];
    for view in views {
        view.check().unwrap();
        std::hint::black_box(view.bytes().unwrap()[SMALL - 1]);
    }
}

fn without_system_calls(me: &Child) -> Outcome {
    let reader = ManuallyDrop::new(me.store().named_reader(NAME)?);
    forbid_system_calls();
    take_and_release(&reader);
    Ok(())
}

#[test]
fn taking_and_releasing_a_view_makes_no_system_call() {
    assert_eq!(status_of(SMALL, without_system_calls), 0);
}

#[test]
fn the_same_filter_catches_the_mapping_of_an_overflow_entry() {
    assert_eq!(
        status_of(HUGE, without_system_calls),
        128 + Signal::SIGSYS as i32
    );
}

#[test]
fn taking_and_releasing_a_view_allocates_nothing() {
    let status = status_of(SMALL, |me| {
        let reader = me.store().named_reader(NAME)?;
        assert_eq!(allocations_in(|| take_and_release(&reader)), 0);
        assert_ne!(
            allocations_in(|| drop(reader.try_view(key(0)))),
            0,
            "an error allocates"
        );
        Ok(())
    });
    assert_eq!(status, 0);
}
