use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::thread;

use super::Spool;
use super::directories::{check_root, sweep};
use super::removal::{Removal, STEP_BYTES};
use crate::ErrorKind;

const TICKET: u64 = 0x0123_4567_89ab_cdef;

fn open(root: &Path) -> crate::Result<Spool> {
    Spool::open(root, 1)
}

/// What is in `dir`, in order.
fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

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
    let mut spool = open(&root).unwrap();
    for ticket in [1, 2] {
        let dir = spool.create(ticket).unwrap();
        assert_eq!(spool.dir(ticket), Some(&*dir));
        fs::write(dir.join("1-2-3-0.mailbox"), "rows").unwrap();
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
    let mut spool = open(&root).unwrap();

    for (ticket, removed) in [(1, spool.path.clone()), (2, root.clone())] {
        fs::remove_dir_all(removed).unwrap();
        let dir = spool.create(ticket).unwrap();
        assert_eq!(dir.parent(), Some(&*spool.path));

        // Another service's sweep must leave it alone.
        drop(open(&root).unwrap());
        for path in [&root, &dir] {
            assert_eq!(fs::metadata(path).unwrap().mode() & 0o7777, 0o2770);
        }
    }
}

#[test]
fn discarding_takes_an_edges_files_or_single_attempts_and_no_others() {
    let root = tempfile::tempdir().unwrap();
    let mut spool = open(root.path()).unwrap();
    let dir = spool.create(TICKET).unwrap();
    let kept = ["1-3-2-0.mailbox", "11-0-3-0.mailbox", "3-0-1-1.mailbox"];
    let discarded = ["1-0-3-0.mailbox", "1-1-3-2.mailbox", "3-0-1-0.mailbox"];
    for name in kept.iter().chain(&discarded) {
        fs::write(dir.join(name), "rows").unwrap();
    }

    spool.discard(TICKET, 1, 3, &[]);
    spool.discard(TICKET, 3, 1, &[(0, 0), (5, 0)]);
    finish(&mut spool);
    assert_eq!(names(&dir), kept);
}

#[test]
fn a_directory_that_could_not_be_removed_is_tried_again() {
    let root = tempfile::tempdir().unwrap();
    let mut spool = open(root.path()).unwrap();
    spool.create(1).unwrap();
    spool.remove(1);

    // With a file in its place, it can be neither listed nor removed as a directory.
    let ended = spool.ended[0].clone();
    fs::remove_dir(&ended).unwrap();
    fs::write(&ended, "").unwrap();
    finish(&mut spool);
    fs::remove_file(&ended).unwrap();
    fs::create_dir(&ended).unwrap();

    spool.create(2).unwrap();
    spool.remove(2);
    finish(&mut spool);
    assert!(names(&spool.path).is_empty());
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

        let mut removal = Removal::of_directory(dir.clone());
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
fn a_sweep_of_a_network_file_system_leaves_other_machines_spools() {
    let root = tempfile::tempdir().unwrap();
    let spools = ["0000000a00000001", "0000000b00000001"].map(|it| format!("plancast-spool-{it}"));
    for spool in &spools {
        fs::create_dir(root.path().join(spool)).unwrap();
    }
    sweep(root.path(), Some(0xa)).unwrap();
    assert_eq!(names(root.path()), spools[1..]);
}

#[test]
fn a_sweep_takes_dead_spools_and_nothing_else() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path();
    let _live = open(root).unwrap();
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
        fs::write(root.join(dead).join("query/1-2-3-4.mailbox"), "rows").unwrap();
    }
    drop(open(root).unwrap());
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
                    let mut spool = open(root.path()).unwrap();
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
    let refusal = |path: &Path| open(path).unwrap_err().kind();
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
