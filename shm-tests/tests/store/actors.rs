//! What the processes of several scenarios do.

use std::io::Write;
use std::time::{Duration, Instant};

use plancast::{ErrorKind, Keep, Key};
use shm_tests::{Child, KEY, ONE_SECOND, Outcome, PATIENCE, Process, Scene, content, verify};

/// A length that fits the arena of a small store many times.
pub const SMALL: usize = 5_000;
/// A length that goes to the overflow of a small store.
pub const HUGE: usize = 1_200_000;
/// A deadline that is meant to pass.
pub const BRIEFLY: Duration = Duration::from_millis(30);

/// Waits for `KEY`, and sends its verified length.
pub fn read(me: &Child) -> Outcome {
    me.send(&verify(&me.store().reader()?.wait(KEY, PATIENCE)?));
    Ok(())
}

/// Holds a view of `KEY` across a pause.
pub fn hold(me: &Child) -> Outcome {
    let view = me.store().reader()?.wait(KEY, PATIENCE)?;
    me.pause();
    verify(&view);
    Ok(())
}

/// A process that has a view of `KEY`, and is paused.
#[track_caller]
pub fn holder(scene: &Scene) -> Process {
    let process = scene.spawn(hold);
    process.paused();
    process
}

/// A process that is asleep in a wait for `key`, which is to fail. See [`assert_told`].
#[track_caller]
pub fn doomed_waiter(scene: &Scene, key: Key) -> Process {
    let process = scene.spawn(|me| {
        let error = me
            .store()
            .reader()?
            .wait(me.recv::<String>().parse()?, PATIENCE)
            .unwrap_err();
        me.send(&format!("{:?}: {error}", error.kind()));
        Ok(())
    });
    process.send(&key.to_string());
    scene.await_waiter(&process);
    process
}

/// Asserts that a [`doomed_waiter`] gets this error within a second from now.
#[track_caller]
pub fn assert_told(waiter: &Process, kind: ErrorKind, words: &str) {
    let error: String = within_a_second(|| waiter.recv());
    assert!(
        error.starts_with(&format!("{kind:?}:")) && error.contains(words),
        "got {error}"
    );
    waiter.join();
}

/// A process that is paused with half of `KEY` copied, and publishes it when it proceeds.
#[track_caller]
pub fn slow_writer(scene: &Scene, len: usize) -> Process {
    let process = scene.spawn(|me| {
        let bytes = content(KEY, me.recv());
        let (first, second) = bytes.split_at(bytes.len() / 2);
        let mut room = me
            .store()
            .writer()?
            .reserve(KEY, bytes.len(), Keep::claims(1), PATIENCE)?;
        room.write_all(first)?;
        me.pause();
        room.write_all(second)?;
        me.send(
            &room
                .commit()
                .map_err(|error| format!("{:?}: {error}", error.kind())),
        );
        Ok(())
    });

    process.send(&len);
    process.paused();
    process
}

#[track_caller]
pub fn within_a_second<T>(work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    assert!(
        start.elapsed() < ONE_SECOND,
        "it took {:?}",
        start.elapsed()
    );
    result
}

/// For calls that race with faults. An error that some other process's doing explains gives `None`;
/// any other, such as `Damaged`, panics.
#[track_caller]
pub fn tolerate<T>(result: plancast::Result<T>) -> Option<T> {
    use ErrorKind::*;
    let Err(error) = &result else {
        return result.ok();
    };
    let ended = [Cancelled, Failed, Finished, Consumed, Expired, WriterDied];
    let refused = [TimedOut, Full, AlreadyExists];
    assert!(
        ended.contains(&error.kind()) || refused.contains(&error.kind()),
        "{error:?}"
    );
    None
}
