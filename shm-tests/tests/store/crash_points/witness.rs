//! The others, who work and verify before, during and after a victim's fault.

use std::time::Duration;

use plancast::{ErrorKind, Keep, Key, Reader, Store, View, Writer};
use shm_tests::*;

use super::common::{ENTRIES, KEYS};
use super::tours::{OVERFLOWS, use_cache};
use crate::actors::{SMALL, tolerate, within_a_second};

/// The witness has a session of its own, and the victim has session 1.
const fn own(query: u64) -> Key {
    Key::new(2, query, 0)
}
const UNREAD: Key = own(0);

pub struct Witness {
    store: Store,
    writer: Writer,
    reader: Reader,
    /// Asleep in a wait for `KEY`, so that a victim has somebody to fail to wake.
    waiter: Process,
    views: Vec<View>,
    queries: std::ops::RangeFrom<u64>,
}

impl Witness {
    pub fn new(scene: &Scene) -> Result<Self, Panics> {
        let store = scene.store();
        let waiter = scene.spawn(|me| {
            if let Some(view) = tolerate(me.store().reader()?.wait(KEY, 2 * PATIENCE)) {
                verify(&view);
            }
            Ok(())
        });

        let writer = store.writer()?;
        let reader = store.reader()?;
        let mut witness = Self {
            store,
            writer,
            reader,
            waiter,
            views: Vec::new(),
            queries: 1..,
        };

        // With the table full of tombstones, each publish of the victim's recycles one.
        witness.churn(PATIENCE)?;
        publish(&witness.writer, UNREAD, SMALL, 1);

        // This arms a doorbell, for a victim to ring.
        witness.reader.doorbell()?;
        assert!(witness.reader.try_view(KEY)?.is_none());

        scene.await_waiter(&witness.waiter);
        Ok(witness)
    }

    /// Uses every free entry, through a new slot, and keeps a view in the arena and one outside it.
    fn churn(&mut self, timeout: Duration) -> plancast::Result<()> {
        let reader = self.store.reader()?;
        for (number, key) in (0..ENTRIES).zip(self.queries.by_ref().map(own)) {
            let len = if number == 0 { OVERFLOWS } else { SMALL };
            self.writer
                .publish(key, &content(key, len), Keep::claims(1), timeout)?;
            let view = reader.try_view(key)?.expect("it has just been published");
            assert_eq!(verify(&view), len);
            if number < 2 {
                self.views.push(view);
            }
        }
        Ok(())
    }

    /// Works while the victim is dead, or stopped.
    pub fn during(&mut self, is_stopped: bool) -> Outcome {
        assert_eq!(
            verify(&self.reader.try_view(UNREAD)?.expect("it was published")),
            SMALL
        );

        for key in (1..KEYS).map(key) {
            self.views
                .extend(tolerate(self.reader.try_view(key)).flatten());
        }

        let timeout = if is_stopped {
            Duration::from_millis(2)
        } else {
            ONE_SECOND
        };

        let written = self.store.check(timeout).and_then(|()| {
            self.writer.cancel(key(2), "by the witness", timeout)?;
            self.churn(timeout)?;
            self.store.check(timeout)
        });

        if is_stopped && written.is_err() {
            assert_fails(written, ErrorKind::TimedOut, "it may be stopped");
        } else {
            written?;
        }

        for view in &self.views {
            verify(view);
        }
        Ok(())
    }

    /// Works once the victim is gone, and takes what it has left for readers.
    pub fn after(mut self) -> Outcome {
        tolerate(
            self.writer
                .publish(KEY, &content(KEY, SMALL), Keep::claims(1), PATIENCE),
        );
        within_a_second(|| self.waiter.join());
        self.churn(PATIENCE)?;

        // No vacancy of the victim's is left in the way.
        let cache = self.store.cache()?;
        for number in [1, 2] {
            use_cache(&cache, number, ONE_SECOND)?;
        }
        cache.clear()?;
        let entries = self.store.stat()?.entries;

        for view in self.views.drain(..) {
            verify(&view);
            let held = entries
                .iter()
                .any(|it| it.key == view.key() && !it.holders.is_empty());
            assert!(held, "the witness has lost its hold on {}", view.key());
        }

        let readers = [self.store.named_reader(0)?, self.store.named_reader(1)?];
        for entry in entries.iter().filter(|entry| entry.claims_left > 0) {
            for reader in &readers {
                if let Some(Some(view)) = tolerate(reader.try_view(entry.key)) {
                    verify(&view);
                }
            }
        }
        Ok(())
    }
}
