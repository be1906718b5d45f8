//! The store as one process sees it. Behaviour between processes is tested in `shm-tests`.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use plancast::{
    Edge, ErrorKind, Keep, Key, Plan, Reservation, Result, SharedBytes, StageId, Store,
    StoreOptions, View,
};

const KEY: Key = Key::new(7, 1, 0);
const LONG: Duration = Duration::from_secs(20);

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "test.Scan")]
struct Scan {
    table: String,
}

/// The same shape as `Scan`.
#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "test.Sort")]
struct Sort {
    column: String,
}

/// Gives `test` a new store, which it must leave consistent and empty.
fn with_store(options: StoreOptions, test: impl FnOnce(&Store) -> Result<()>) {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = options.create(dir.path().join("store")).unwrap();
    test(&store).unwrap();
    store.check(LONG).unwrap();
    let stat = store.stat().unwrap();
    assert!(
        stat.entries.is_empty() && stat.handles.is_empty() && stat.used_bytes == 0,
        "{stat:#?}"
    );
}

fn small() -> StoreOptions {
    Store::options().size(1 << 20)
}

#[track_caller]
fn refused<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("it should have been refused");
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}

#[test]
fn the_last_release_frees_the_entry_and_one_reader_more_is_told() {
    with_store(small(), |store| {
        store
            .writer()?
            .publish(KEY, "plan", Keep::claims(2), LONG)?;
        let reader = store.reader()?;
        let first = reader.wait(KEY, LONG)?;
        let second = reader.wait_polling(KEY, LONG, LONG)?;
        refused(
            reader.try_view(KEY),
            ErrorKind::Consumed,
            "already consumed",
        );
        drop(first);
        assert_eq!(store.stat()?.entries[0].holders.len(), 1);
        assert_eq!(second.bytes()?, b"plan");

        drop(second);
        assert!(store.stat()?.entries.is_empty());
        refused(
            reader.try_view(KEY),
            ErrorKind::Consumed,
            "already consumed",
        );
        Ok(())
    });
}

#[test]
fn plans_of_every_size_come_back_whole() {
    with_store(small(), |store| {
        let writer = store.writer()?;
        let reader = store.reader()?;
        for (query, len) in [0, 1, 511, 512, 513, 600_000, 5_000_000]
            .into_iter()
            .enumerate()
        {
            let key = Key::new(1, query as u64, 0);
            let bytes = Vec::from_iter((0..len).map(|i| (i % 251) as u8));
            writer.publish(key, &bytes, Keep::claims(1), LONG)?;
            assert!(reader.wait(key, LONG)?.bytes()? == bytes);
        }
        let blocks = std::os::unix::fs::MetadataExt::blocks(&store.path().metadata().unwrap());
        assert!(blocks * 512 <= 2 << 20, "overflow was not returned");
        Ok(())
    });
}

#[test]
fn a_value_is_viewed_only_as_its_own_type() {
    with_store(small(), |store| {
        let writer = store.writer()?;
        let reader = store.reader()?;
        writer.publish(
            KEY,
            &Scan {
                table: "orders".into(),
            },
            Keep::lease(),
            LONG,
        )?;
        let view = reader.wait(KEY, LONG)?;
        assert_eq!(view.get::<Scan>()?.table, "orders");

        refused(view.get::<Sort>(), ErrorKind::WrongType, "test.Sort");
        refused(view.plan(), ErrorKind::WrongType, "not a plan");
        assert!(writer.end_lease(KEY)?);
        Ok(())
    });
}

#[test]
fn a_reader_reaches_its_own_stage_of_a_plan() {
    with_store(small(), |store| {
        let mut plan = Plan::builder();
        plan.common("range table")?;
        let scan = plan.stage(&Scan {
            table: "a name long enough to be out of line".into(),
        })?;
        let sort = plan.stage(&Sort { column: "x".into() })?;
        plan.edge(scan, sort, Edge::Materialized);
        store
            .writer()?
            .publish(KEY, &plan.build()?, Keep::claims(1), LONG)?;

        let view = store.reader()?.wait(KEY, LONG)?;
        assert_eq!(view.bytes()?, b"range table");
        assert_eq!(view.plan()?.stage(sort)?.get::<Sort>()?.column, "x");
        assert_eq!(view.plan()?.edges()?, [(scan, sort, Edge::Materialized)]);
        refused(
            view.plan()?.stage(StageId(2)),
            ErrorKind::NotFound,
            "stage count is 2",
        );
        Ok(())
    });
}

#[test]
fn a_damaged_archive_is_an_error() {
    with_store(small(), |store| {
        store.writer()?.publish(
            KEY,
            &Scan {
                table: "findable table name".into(),
            },
            Keep::claims(1),
            LONG,
        )?;
        let mut file = std::fs::read(store.path()).unwrap();
        let at = file
            .windows(8)
            .position(|bytes| bytes == b"findable")
            .unwrap();
        file[at] = 0xff;
        std::fs::OpenOptions::new()
            .write(true)
            .open(store.path())
            .unwrap()
            .write_all(&file)
            .unwrap();
        refused(
            store.reader()?.wait(KEY, LONG)?.get::<Scan>(),
            ErrorKind::Damaged,
            "test.Scan",
        );
        Ok(())
    });
}

#[test]
fn the_first_verdict_stands_before_or_after_the_publish() {
    with_store(small(), |store| {
        let writer = store.writer()?;
        let reader = store.reader()?;
        writer.cancel(KEY, "user pressed ^C", LONG)?;
        writer.fail(KEY, "too late", LONG)?;
        refused(
            writer.publish(KEY, "plan", Keep::claims(1), LONG),
            ErrorKind::Cancelled,
            "user pressed ^C",
        );
        refused(
            reader.wait(KEY, LONG),
            ErrorKind::Cancelled,
            "user pressed ^C",
        );

        let key = Key::new(7, 2, 0);
        writer.publish(key, "plan", Keep::claims(5), LONG)?;
        let view = reader.wait(key, LONG)?;
        view.check()?;
        writer.fail(key, &"é".repeat(200), LONG)?;
        refused(view.check(), ErrorKind::Failed, &"é".repeat(124));
        assert_eq!(view.bytes()?, b"plan");
        Ok(())
    });
}

#[test]
fn bad_publishes_disturb_nothing() {
    with_store(small().max_plan(800_000).max_overflow(0), |store| {
        let writer = store.writer()?;
        let other = Key::new(7, 2, 0);
        writer.publish(KEY, &vec![1; 400_000], Keep::claims(1), LONG)?;
        refused(
            writer.publish(KEY, "again", Keep::claims(1), LONG),
            ErrorKind::AlreadyExists,
            "duplicate key",
        );
        refused(
            writer.publish(other, &vec![0; 900_000], Keep::claims(1), LONG),
            ErrorKind::TooLarge,
            "900000",
        );
        refused(
            writer.publish(other, &vec![0; 400_000], Keep::claims(1), LONG),
            ErrorKind::Full,
            "400000",
        );
        refused(
            writer.publish(other, "", Keep::claims(0), LONG),
            ErrorKind::InvalidInput,
            "nobody",
        );
        refused(
            writer.publish(other, "", Keep::named([9999]), LONG),
            ErrorKind::InvalidInput,
            "9999",
        );
        assert_eq!(store.reader()?.wait(KEY, LONG)?.bytes()?, vec![1; 400_000]);
        Ok(())
    });
}

#[test]
fn a_writer_can_wait_for_the_space_that_a_reader_frees() {
    with_store(small().max_overflow(0), |store| {
        let writer = store.writer()?;
        let reader = store.reader()?;
        let next = Key::new(7, 2, 0);
        writer.publish(KEY, &vec![1; 400_000], Keep::claims(1), LONG)?;

        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| {
                writer.publish(
                    next,
                    &vec![2; 400_000],
                    Keep::claims(1).wait_for_space(),
                    LONG,
                )
            });
            drop(reader.wait(KEY, LONG)?);
            waiting.join().unwrap()
        })?;

        assert_eq!(reader.wait(next, LONG)?.bytes()?, vec![2; 400_000]);
        Ok(())
    });
}

#[test]
fn a_reservation_never_shows_an_earlier_plan() {
    with_store(small(), |store| {
        let writer = store.writer()?;
        let reader = store.reader()?;
        let next = Key::new(7, 2, 0);
        writer.publish(KEY, "secret", Keep::claims(1), LONG)?;
        drop(reader.wait(KEY, LONG)?);
        let mut reservation = writer.reserve(next, 6, Keep::claims(1), LONG)?;
        reservation.fill(3, |bytes| assert_eq!(bytes, [0; 3]))?;
        refused(
            reader.wait(next, Duration::ZERO),
            ErrorKind::TimedOut,
            "still filling",
        );
        refused(
            reservation.commit(),
            ErrorKind::InvalidInput,
            "3 reserved bytes",
        );
        refused(reader.wait(next, LONG), ErrorKind::WriterDied, "gave up");
        Ok(())
    });
}

#[test]
fn a_reservation_that_was_overrun_is_not_published() {
    let overruns: [fn(&mut Reservation); 4] = [
        |room| std::io::BufWriter::new(room).write_all(&[1; 31]).unwrap(),
        |room| assert_eq!(room.write(&[1; 31]).unwrap(), 18),
        |room| _ = write!(room, "{:18}{}", "", "more".len()),
        |room| _ = (room.fill(18, |_| ()), room.fill(1, |_| ())),
    ];
    for overrun in overruns {
        with_store(small(), |store| {
            let mut room = store.writer()?.reserve(KEY, 18, Keep::claims(1), LONG)?;
            overrun(&mut room);
            refused(room.commit(), ErrorKind::InvalidInput, "than the 18 bytes");
            refused(
                store.reader()?.wait(KEY, LONG),
                ErrorKind::WriterDied,
                "gave up",
            );
            Ok(())
        });
    }
}

#[test]
fn shared_bytes_are_aligned_and_keep_their_entry_until_the_last_clone_goes() {
    for len in [0, 1, 1000, 3_000_000] {
        with_store(small(), |store| {
            let mut plan = Plan::builder();
            plan.common("odd")?;
            let scan = plan.stage(&vec![7; len])?;
            store
                .writer()?
                .publish(KEY, &plan.build()?, Keep::claims(1), LONG)?;

            let common = store.reader()?.wait(KEY, LONG)?.into_bytes()?;
            let part = |pick: &dyn Fn(&View) -> Result<&[u8]>| {
                SharedBytes::new(common.view().clone(), pick)
            };
            let stage = part(&|view| Ok(view.plan()?.stage(scan)?.bytes()))?;
            refused(
                part(&|_| Ok(b"elsewhere")),
                ErrorKind::InvalidInput,
                "no part of",
            );
            assert_eq!(common.as_ref(), b"odd");
            for bytes in [&common, &stage] {
                assert_eq!(bytes.as_ptr().addr() % View::ALIGNMENT, 0);
            }

            drop(common);
            assert_eq!(store.stat()?.entries.len(), 1);
            std::thread::spawn(move || assert!(*stage == *vec![7; len]))
                .join()
                .unwrap();
            Ok(())
        });
    }
}

#[test]
fn the_defaults_hold_4096_entries_and_1024_readers_in_under_64_mb() {
    with_store(Store::options(), |store| {
        let writer = store.writer()?;
        for query in 0..4096 {
            writer.publish(Key::new(1, query, 0), &[0; 4000], Keep::claims(1), LONG)?;
        }
        let readers = (0..1024)
            .map(|_| store.reader())
            .collect::<Result<Vec<_>>>()?;
        assert!(store.path().metadata().unwrap().len() < 64_000_000);
        (0..4096).try_for_each(|query| {
            readers[query % 1024]
                .wait(Key::new(1, query as u64, 0), LONG)
                .map(drop)
        })
    });
}

#[test]
fn what_is_not_this_kind_of_store_is_refused() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = dir.path().join("store");
    refused(Store::open(&path), ErrorKind::NotFound, "create it first");
    refused(
        Store::options().size(4096).create(&path),
        ErrorKind::InvalidInput,
        "too small",
    );

    std::fs::write(&path, "notes").unwrap();
    refused(
        Store::open(&path),
        ErrorKind::Damaged,
        "not a plancast store",
    );
    refused(
        Store::remove(&path),
        ErrorKind::Damaged,
        "not a plancast store",
    );
    refused(
        small().create(&path),
        ErrorKind::AlreadyExists,
        "exists already",
    );

    std::fs::write(
        &path,
        [b"plancast".as_slice(), &[9, 0, 0, 0], &[0; 52]].concat(),
    )
    .unwrap();
    refused(Store::open(&path), ErrorKind::WrongVersion, "version 9");
    Store::remove(&path).unwrap();
}

#[test]
fn an_option_that_an_existing_store_lacks_is_refused() {
    with_store(small(), |store| {
        for (options, words) in [
            (small().size(2 << 20), "size is 1048576, not 2097152"),
            (small().entries(7), "entries is 341, not 7"),
            (small().slots(7), "slots is 128, not 7"),
            (small().max_plan(7), "plan limit is 1073741824, not 7"),
            (small().max_overflow(0), "limit is 2147483648, not 0"),
            (small().group(7), "not shared with group 7"),
        ] {
            refused(options.open(store.path()), ErrorKind::AlreadyExists, words);
            refused(
                options.open_or_create(store.path()),
                ErrorKind::AlreadyExists,
                words,
            );
        }
        small().slots(128).open_or_create(store.path())?;
        Store::options().open_or_create(store.path()).map(drop)
    });
}

#[test]
fn a_store_that_others_can_read_is_refused_but_can_be_removed() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = dir.path().join("store");
    for mode in [0o604, 0o640, 0o644, 0o664] {
        small().create(&path).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
        refused(
            small().open_or_create(&path),
            ErrorKind::Denied,
            "chmod it to 600",
        );
        Store::remove(&path).unwrap();
    }
}

#[test]
fn a_doorbell_takes_one_page_of_the_users_budget_for_pipes() {
    with_store(small(), |store| {
        let bytes = rustix::pipe::fcntl_getpipe_size(store.reader()?.doorbell()?).unwrap();
        assert_eq!(bytes, rustix::param::page_size());
        Ok(())
    });
}

#[test]
fn on_a_disk_the_file_grows_no_longer_than_what_it_holds_at_once() {
    const LEN: usize = 1 << 20;
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let kind = rustix::fs::statfs(dir.path()).unwrap().f_type;
    let store = match small().create(dir.path().join("store")) {
        Ok(store) if kind != libc::TMPFS_MAGIC => store,
        _ => return eprintln!("skipped: needs the target directory on a disk"),
    };

    // Each thread has two entries at a time, and one entry outlives them all.
    let publish = |thread: u8, query: u64| {
        let key = Key::new(thread.into(), query, 0);
        let bytes = vec![thread * 32 + query as u8; LEN];
        store
            .writer()?
            .publish(key, &bytes, Keep::claims(1), LONG)?;
        Ok::<_, plancast::Error>((store.reader()?.wait(key, LONG)?, bytes))
    };
    let verify = |(view, bytes): (View, Vec<u8>)| assert!(view.bytes().unwrap() == bytes);
    let lasting = publish(4, 0).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..3 {
            scope.spawn(move || {
                let mut held = publish(thread, 0).unwrap();
                for query in 1..32 {
                    verify(std::mem::replace(
                        &mut held,
                        publish(thread, query).unwrap(),
                    ));
                }
            });
        }
    });
    verify(lasting);

    store.check(LONG).unwrap();
    assert!(store.path().metadata().unwrap().len() <= 12 * LEN as u64);
}

#[test]
fn a_worker_that_finds_no_slot_is_told_that_the_store_is_full() {
    with_store(small().slots(1), |store| {
        let _reader = store.reader()?;
        refused(store.inbox(4), ErrorKind::Full, "all 1 slots");
        Ok(())
    });
}

#[test]
fn a_claim_on_a_digest_is_found_behind_a_newer_entry_of_that_digest() {
    with_store(small(), |store| {
        let writer = store.writer()?;
        let digest = Key::from_digest([7; 32]);
        for name in [1, 2, 3] {
            writer.publish(digest, "plan", Keep::named([name]), LONG)?;
        }
        assert_eq!(store.named_reader(1)?.wait(digest, LONG)?.bytes()?, b"plan");
        refused(
            store.named_reader(1)?.try_view(digest),
            ErrorKind::Consumed,
            "is spent",
        );
        assert!(writer.revoke(digest, Some(2))? && writer.revoke(digest, Some(3))?);
        Ok(())
    });
}
