use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use super::Spool;
use super::directories::check_root;
use super::removal::{Removal, STEP_BYTES};
use crate::ErrorKind;
use crate::mailbox::handle::Handle;
use crate::mailbox::id::{BROADCAST, PartitionId};
use crate::mailbox::testing::{ID, TICKET, names, noise};
use crate::mailbox::v1::tests::{create, encode};
use crate::mailbox::v2::tests::write;

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn finish(spool: &mut Spool) {
    while spool.step() {}
}

#[test]
fn removing_a_round_or_dropping_the_spool_removes_its_files() {
    let parent = tempfile::tempdir().unwrap();
    let root = parent.path().join("not/there");
    let mut spool = Spool::open(&root).unwrap();
    for ticket in [1, 2] {
        let dir = spool.create(ticket).unwrap();
        assert_eq!(spool.dir(ticket), Some(&*dir));
        create(&dir, ID, TICKET).unwrap().commit().unwrap();
    }
    assert_eq!(
        spool.create(1).unwrap_err().kind(),
        ErrorKind::AlreadyExists
    );

    spool.remove(1);
    assert_eq!(spool.dir(1), None);
    finish(&mut spool);
    assert_eq!(names(&spool.path), ["0000000000000002"]);

    drop(spool);
    assert!(names(&root).is_empty());
}

#[test]
fn what_a_cleaner_removed_is_made_again_with_its_mode_and_lock() {
    let parent = tempfile::tempdir().unwrap();
    let root = parent.path().join("root");
    fs::create_dir(&root).unwrap();
    chmod(&root, 0o2770);
    let mut spool = Spool::open(&root).unwrap();

    for (ticket, removed) in [(1, spool.path.clone()), (2, root.clone())] {
        fs::remove_dir_all(removed).unwrap();
        let dir = spool.create(ticket).unwrap();
        assert_eq!(dir.parent(), Some(&*spool.path));

        // Another service's sweep must leave it alone.
        drop(Spool::open(&root).unwrap());
        for path in [&root, &dir] {
            assert_eq!(fs::metadata(path).unwrap().mode() & 0o7777, 0o2770);
        }
    }
}

#[test]
fn discarding_an_edge_takes_its_files_of_both_formats_and_no_others() {
    let root = tempfile::tempdir().unwrap();
    let mut spool = Spool::open(root.path()).unwrap();
    let dir = spool.create(TICKET).unwrap();
    let kept = ["1-3-2.mailbox", "11-0-3.mailbox", "3-0-1-0.mailbox"];
    let discarded = ["1-0-3.mailbox", "1-1-3-0.mailbox", "1-2-3.partial"];
    for name in kept.iter().chain(&discarded) {
        fs::write(dir.join(name), "rows").unwrap();
    }

    spool.discard(TICKET, 1, 3);
    finish(&mut spool);
    assert_eq!(names(&dir), kept);
}

#[test]
fn a_large_file_is_cut_down_a_step_at_a_time_unless_it_has_another_name() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("round");
    let remove_watching = |other_name: Option<&str>| {
        fs::create_dir(&dir).unwrap();
        let file = File::create(dir.join("large")).unwrap();
        file.set_len(3 * STEP_BYTES + 5).unwrap();
        if let Some(name) = other_name {
            fs::hard_link(dir.join("large"), root.path().join(name)).unwrap();
        }

        let mut removal = Removal::of_directory(dir.clone()).unwrap();
        let mut lengths = Vec::new();
        while removal.step() {
            lengths.push(file.metadata().unwrap().len() / STEP_BYTES);
        }
        assert!(!dir.exists());
        lengths
    };
    assert_eq!(remove_watching(None), [3, 2, 1, 0, 0]);
    assert_eq!(remove_watching(Some("backup")), [3]);
}

#[test]
fn an_expansion_makes_the_files_that_an_older_producer_would_have() {
    let root = tempfile::tempdir().unwrap();
    let mut spool = Spool::open(root.path()).unwrap();
    let dir = spool.create(TICKET).unwrap();
    let large = noise(1, 300_000);
    write(&dir, &[(BROADCAST, b"for all"), (4, &large)]);

    let own = encode(ID, TICKET, &[&b"for all"[..], &large]);
    let other_id = ID.output().partition(5);
    let other = encode(other_id, TICKET, &[b"for all"]);
    let handle = |id, file: &[u8]| Handle {
        id,
        host: 0,
        len: file.len() as u64,
    };
    spool.expand(7, TICKET, vec![handle(ID, &own), handle(other_id, &other)]);
    spool.expand(8, TICKET, vec![handle(ID, &other)]);
    spool.expand(9, TICKET + 1, vec![handle(ID, &own)]);
    finish(&mut spool);

    let ended = spool.take_expanded().into_iter();
    let ended: Vec<_> = ended
        .map(|(job, how)| (job, how.map_err(|e| e.kind())))
        .collect();
    assert_eq!(
        ended,
        [
            (7, Ok(())),
            (8, Err(ErrorKind::Damaged)),
            (9, Err(ErrorKind::Cancelled))
        ]
    );
    assert_eq!(fs::read(dir.join(ID.file_name())).unwrap(), own);
    assert_eq!(fs::read(dir.join(other_id.file_name())).unwrap(), other);
}

#[test]
fn producers_of_a_round_that_has_ended_are_cancelled() {
    let root = tempfile::tempdir().unwrap();
    let mut spool = Spool::open(root.path()).unwrap();
    let dir = spool.create(TICKET).unwrap();
    let start = |partition| create(&dir, PartitionId { partition, ..ID }, TICKET);
    let mut writing = start(0).unwrap();
    let committing = start(1).unwrap();

    spool.remove(TICKET);
    assert_eq!(
        committing.commit().unwrap_err().kind(),
        ErrorKind::Cancelled
    );
    assert_eq!(start(2).unwrap_err().kind(), ErrorKind::Cancelled);

    finish(&mut spool);
    let refused = writing.write(&vec![0; 1 << 20]);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(names(&spool.path).is_empty());
}

#[test]
fn a_sweep_takes_dead_spools_and_nothing_else() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path();
    let _live = Spool::open(root).unwrap();
    for name in [
        "notes",
        "plancast-spool-mine",
        "plancast-spool-0000000000000001.old",
    ] {
        fs::create_dir(root.join(name)).unwrap();
    }
    fs::write(root.join("notes/keep"), "").unwrap();
    fs::write(root.join("plancast-spool-0000000000000002"), "").unwrap();
    symlink("notes", root.join("plancast-spool-0000000000000003")).unwrap();
    let kept = names(root);
    for dead in [
        "plancast-spool-00000000000000aa",
        "plancast-spool-00000000000000bb.ended",
    ] {
        fs::create_dir_all(root.join(dead).join("query")).unwrap();
        fs::write(root.join(dead).join("query/1-2-3-4.partial"), "rows").unwrap();
    }
    drop(Spool::open(root).unwrap());
    assert_eq!(names(root), kept);
    assert_eq!(names(&root.join("notes")), ["keep"]);
}

#[test]
fn services_that_start_together_keep_their_own_spools() {
    let root = tempfile::tempdir().unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for ticket in 0..50 {
                    let mut spool = Spool::open(root.path()).unwrap();
                    assert!(spool.create(ticket).unwrap().is_dir());
                }
            });
        }
    });
}

#[test]
fn a_root_that_others_control_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path();
    let refusal = |path: &Path| Spool::open(path).unwrap_err().kind();
    symlink(root, root.join("link")).unwrap();
    assert_eq!(refusal(&root.join("link")), ErrorKind::Denied);
    assert_eq!(refusal(&root.join("link/")), ErrorKind::Denied);
    fs::write(root.join("file"), "").unwrap();
    assert_eq!(refusal(&root.join("file")), ErrorKind::InvalidInput);
    let metadata = fs::metadata(root).unwrap();
    let foreign = check_root(root, &metadata, metadata.uid() + 1);
    assert_eq!(foreign.unwrap_err().kind(), ErrorKind::Denied);
    chmod(root, 0o777);
    assert_eq!(refusal(root), ErrorKind::Denied);
}

#[test]
fn only_a_setgid_group_writable_root_lets_the_group_in() {
    for (root_mode, dirs, files) in [
        (0o770, 0o700, 0o600),
        (0o2750, 0o700, 0o600),
        (0o2770, 0o2770, 0o660),
    ] {
        let root = tempfile::tempdir().unwrap();
        chmod(root.path(), root_mode);
        let mut spool = Spool::open(root.path()).unwrap();
        let dir = spool.create(TICKET).unwrap();
        create(&dir, ID, TICKET).unwrap().commit().unwrap();
        let modes = [&spool.path, &dir, &dir.join(ID.file_name())]
            .map(|path| fs::metadata(path).unwrap().mode() & 0o7777);
        assert_eq!(modes, [dirs, dirs, files]);
    }
}

#[test]
fn a_query_that_ends_under_busy_producers_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    let mut spool = Spool::open(root.path()).unwrap();
    for ticket in 0..20 {
        let dir = &spool.create(ticket).unwrap();
        let (progress, progressed) = mpsc::channel();
        let produce = |producer| {
            (0..u32::MAX).try_for_each(|partition| {
                let id = PartitionId {
                    producer,
                    partition,
                    ..ID
                };
                let committed = create(dir, id, ticket).and_then(|w| w.commit());
                progress.send(()).unwrap();
                committed.map(drop)
            })
        };
        thread::scope(|scope| {
            let producers = [0, 1, 2].map(|producer| scope.spawn(move || produce(producer)));
            progressed.iter().take(3).for_each(drop);
            spool.remove(ticket);
            for producer in producers {
                assert_eq!(
                    producer.join().unwrap().unwrap_err().kind(),
                    ErrorKind::Cancelled
                );
            }
        });
        finish(&mut spool);
        assert!(names(&spool.path).is_empty());
    }
}
