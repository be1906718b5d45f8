//! What victims do. Between them, the tours pass every crash point.
//!
//! A tour prepares, calls `arm`, and goes on whatever others have done to its keys meanwhile.

use std::time::Duration;

use plancast::{Cache, Keep, Key, Lookup, Session, Store, Writer};
use shm_tests::*;

use super::common::{KEYS, MAX_PLAN, STORE_BYTES, leave_a_corpse};
use super::tasks;
use crate::actors::{SMALL, tolerate};

type Partner = fn(&Store, is_done: &dyn Fn() -> bool) -> plancast::Result<()>;

pub struct Tour {
    pub name: &'static str,
    pub victim: fn(&Store, arm: &dyn Fn()) -> Outcome,
    /// Runs in the test until it is told that it is done. It must be able to go on with a successor,
    /// so the test takes the tour again once the victim is gone.
    pub partner: Option<Partner>,
}

pub const TOURS: [Tour; 12] = [
    Tour {
        name: "create",
        victim: create,
        partner: None,
    },
    Tour {
        name: "publish",
        victim: publish,
        partner: None,
    },
    Tour {
        name: "cancel",
        victim: cancel,
        partner: None,
    },
    Tour {
        name: "read",
        victim: read,
        partner: None,
    },
    Tour {
        name: "cache",
        victim: cache,
        partner: None,
    },
    Tour {
        name: "check",
        victim: check,
        partner: None,
    },
    Tour {
        name: "recover",
        victim: recover,
        partner: None,
    },
    Tour {
        name: "sweep",
        victim: sweep,
        partner: None,
    },
    Tour {
        name: "work",
        victim: tasks::work,
        partner: Some(tasks::keep_serving),
    },
    Tour {
        name: "broadcast",
        victim: tasks::broadcast,
        partner: Some(tasks::keep_working),
    },
    Tour {
        name: "serve",
        victim: tasks::serve,
        partner: Some(tasks::keep_working),
    },
    Tour {
        name: "recover tasks",
        victim: tasks::recover_tasks,
        partner: None,
    },
];

pub const OVERFLOWS: usize = STORE_BYTES as usize + 1;
const MOMENT: Duration = Duration::from_micros(100);

fn put(writer: &Writer, key: Key, len: usize, keep: Keep) {
    tolerate(writer.publish(key, &content(key, len), keep, PATIENCE));
}

fn create(store: &Store, arm: &dyn Fn()) -> Outcome {
    let path = store.path().with_file_name("second");
    arm();
    tolerate(small_store().size(STORE_BYTES).create(&path));
    Ok(Store::remove(&path)?)
}

fn publish(store: &Store, arm: &dyn Fn()) -> Outcome {
    arm();
    let writer = store.writer()?;
    writer.own_session(Session::new(1))?;
    put(&writer, KEY, SMALL, Keep::claims(2));
    put(&writer, key(1), OVERFLOWS, Keep::named([0, 1]));

    // A digest leaves no tombstone, so the next publish puts its entry first in the queue.
    let digest = Key::from_digest([7; 32]);
    put(&writer, digest, SMALL, Keep::lease());
    writer.end_lease(digest)?;
    drop(tolerate(writer.reserve(
        key(2),
        SMALL,
        Keep::claims(1),
        PATIENCE,
    )));
    put(&writer, key(2), SMALL, Keep::lease());

    // The overflow has room for only one of these.
    let reserve = |key| tolerate(writer.reserve(key, MAX_PLAN as usize, Keep::lease(), PATIENCE));
    drop([key(3), Key::from_digest([3; 32])].map(reserve));
    Ok(writer.own_store()?)
}

fn cancel(store: &Store, arm: &dyn Fn()) -> Outcome {
    let writer = store.writer()?;
    put(&writer, key(1), OVERFLOWS, Keep::claims(2));
    put(&writer, key(2), SMALL, Keep::claims(1));
    put(&writer, key(3), SMALL, Keep::lease());
    arm();
    writer.cancel(KEY, "before its publish", PATIENCE)?;
    writer.fail(key(1), "after its publish", PATIENCE)?;
    writer.revoke(key(2), None)?;
    Ok(writer.end_session(Session::new(1), "the session ended", PATIENCE)?)
}

fn read(store: &Store, arm: &dyn Fn()) -> Outcome {
    let writer = store.writer()?;
    put(&writer, key(1), OVERFLOWS, Keep::claims(1));
    put(&writer, key(2), SMALL, Keep::claims(2));
    put(&writer, key(3), SMALL, Keep::named([0]));
    put(
        &writer,
        key(4),
        OVERFLOWS,
        Keep::claims(1).ttl(Duration::ZERO),
    );
    arm();
    let reader = store.named_reader(0)?;
    let _bell = reader.doorbell()?;
    tolerate(reader.try_view(key(5)));

    for key in (1..KEYS).map(key) {
        if let Some(view) = tolerate(reader.wait(key, MOMENT)) {
            verify(&view);
        }
    }
    Ok(())
}

/// Finds or makes a cached entry, unless somebody else is making it.
pub fn use_cache(cache: &Cache, number: u8, timeout: Duration) -> plancast::Result<()> {
    let key = Key::from_digest([number; 32]);
    let view = match cache.lookup(key, timeout)? {
        Lookup::Hit(view) => view,
        Lookup::Miss(vacancy) => vacancy.fill(&content(key, SMALL), timeout)?,
    };
    assert_eq!(verify(&view), SMALL);
    Ok(())
}

/// A miss, a hit, and a miss that evicts.
fn cache(store: &Store, arm: &dyn Fn()) -> Outcome {
    let cache = store.cache()?.max_bytes(SMALL as u64);
    arm();
    for number in [1, 1, 2] {
        use_cache(&cache, number, PATIENCE)?;
    }
    Ok(())
}

/// Leaves the mark by which others may skip their check of a typed value.
fn check(store: &Store, arm: &dyn Fn()) -> Outcome {
    #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
    #[schema(name = "test.Text/1")]
    struct Text(String);

    let writer = store.writer()?;
    let digest = Key::from_digest([8; 32]);
    writer.publish(digest, &Text("x".repeat(1024)), Keep::lease(), PATIENCE)?;
    let view = store.reader()?.wait(digest, PATIENCE)?;
    arm();
    assert_eq!(view.get::<Text>()?.0.len(), 1024);
    Ok(())
}

/// Clears up after a process that died with one of everything, the writers' lock included.
fn recover(store: &Store, arm: &dyn Fn()) -> Outcome {
    leave_a_corpse(|| {
        let writer = store.writer()?;
        let reader = store.reader()?;
        let _inbox = store.inbox(0)?;
        writer.own_store()?;
        put(&writer, key(1), OVERFLOWS, Keep::claims(1));
        put(&writer, key(2), SMALL, Keep::lease());
        put(&writer, key(4), SMALL, Keep::claims(1));
        let _held = (reader.wait(key(1), PATIENCE)?, reader.doorbell()?);
        let _room = writer.reserve(KEY, OVERFLOWS, Keep::claims(1), PATIENCE)?;
        plancast::crash::arm("reserve.half_written", libc::SIGKILL, 0);
        put(&writer, key(3), SMALL, Keep::claims(1));
        Ok(())
    });

    arm();
    store.stat()?;
    let writer = store.writer()?;
    put(&writer, key(3), SMALL, Keep::claims(1));
    put(&writer, key(4), SMALL, Keep::claims(1));
    Ok(())
}

/// Asks for a key that never comes, until it has had its turn to sweep.
fn sweep(store: &Store, arm: &dyn Fn()) -> Outcome {
    let reader = store.reader()?;
    arm();
    tolerate(reader.wait_polling(
        key(KEYS),
        Duration::from_millis(20),
        Duration::from_millis(300),
    ));
    Ok(())
}
