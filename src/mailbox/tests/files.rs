//! What producers write, and what becomes of files and records that are damaged or gone.

use super::*;

#[test]
fn interleaved_batches_of_any_size_come_back_in_order() {
    let sizes = [0, 1, 100, 5000, 32_755, 32_756, 40_000, 70_000];
    let mut random = fastrand::Rng::with_seed(1);
    let batches: Vec<_> = (0..900)
        .map(|n| (random.u32(..3), batch(0, n, sizes[random.usize(..8)])))
        .collect();
    let mut shuffle = Shuffle::new(2);
    for host in [0, 1] {
        shuffle.produce(host, |_, output| {
            for (partition, batch) in &batches {
                output.write(*partition, batch).unwrap();
            }
        });
    }

    for partition in shuffle.partitions(0..2, 0..3) {
        let own = batches.iter().filter(|(n, _)| *n == partition.number());
        assert!(own.map(|(_, batch)| batch).eq(&read(&partition).unwrap()));
    }
}

/// A reader looks at only a part of the file, so damage need not be found. It must never be passed on.
#[test]
fn no_altered_byte_truncation_or_wrong_record_gives_other_batches() {
    let mut shuffle = Shuffle::new(1);
    let batches = [
        b"first".to_vec(),
        Vec::new(),
        batch(0, 0, 40_000),
        b"last".to_vec(),
    ];
    shuffle.produce(0, |_, output| {
        output.write(1, b"for another").unwrap();
        for batch in &batches {
            output.write(1, batch).unwrap();
            output.write(0, batch).unwrap();
        }
        output.write(1, &batches[2]).unwrap();
    });
    let is_refused = |shuffle: &Shuffle| match read(&shuffle.partitions(0..1, 0..1)[0]) {
        Ok(found) => {
            assert!(found == batches);
            false
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
            true
        }
    };

    // The start of the piece's first run, and the end of the file, with its second and the run lists.
    let path = shuffle.hosts[0].dir().join("0-0-1-0.mailbox");
    let whole = fs::read(&path).unwrap();
    let mut refusals = 0;
    for at in (40_050..40_120).chain(whole.len() - 150..whole.len()) {
        let mut altered = whole.clone();
        altered[at] ^= 0x81;
        for file in [&altered[..], &whole[..at]] {
            fs::write(&path, file).unwrap();
            refusals += usize::from(is_refused(&shuffle));
        }
    }
    assert!(refusals > 250, "{refusals}");

    fs::write(&path, whole).unwrap();
    let (sound, other) = (shuffle.pieces[0].piece, shuffle.pieces[1].piece);
    for (locator, batches, bytes) in [
        (other.locator, other.batches, other.bytes),
        (sound.locator, 3, sound.bytes + 12),
        (sound.locator, 4, sound.bytes - 1),
        (u64::MAX, 4, sound.bytes),
        (u64::MAX - 1, 4, sound.bytes),
    ] {
        let piece = &mut shuffle.pieces[0].piece;
        (piece.locator, piece.batches, piece.bytes) = (locator, batches, bytes);
        assert!(is_refused(&shuffle));
    }
}

#[test]
fn a_digest_depends_only_on_each_partitions_batches_and_their_order() {
    let shuffle = Shuffle::new(2);
    let mut attempts = 0..;
    let mut digest = |batches: &[(u32, &str)]| {
        let attempt = attempts.next().unwrap();
        let commit = shuffle.attempt(attempt % 2, attempt, |output| {
            for (partition, batch) in batches {
                output.write(*partition, batch.as_bytes()).unwrap();
            }
        });
        commit.digest
    };

    let first = digest(&[(0, "a"), (0, "b"), (1, "c")]);
    assert_eq!(first, digest(&[(0, "a"), (1, "c"), (0, "b")]));
    for other in [
        &[(0, "b"), (0, "a"), (1, "c")][..],
        &[(0, "a"), (1, "b"), (1, "c")],
        &[(0, "a"), (0, "b"), (2, "c")],
        &[(0, "ab"), (1, "c")],
        &[(0, "a"), (0, "b"), (0, ""), (1, "c")],
    ] {
        assert_ne!(first, digest(other));
    }
}

#[test]
fn an_output_that_is_dropped_can_be_started_again_with_its_quota() {
    let mut shuffle = Shuffle::new(1);
    shuffle.quota = 10;
    let task = shuffle.task(0, TICKET, FROM, 0);
    let start = || Output::create(&task, TO, 4).unwrap();

    start().broadcast(&[0; 8]).unwrap();
    start().broadcast(&[0; 11]).unwrap_err();
    assert_eq!(fs::read_dir(shuffle.hosts[0].dir()).unwrap().count(), 0);
    let mut output = start();
    output.write(3, &[0; 10]).unwrap();
    output.commit().unwrap();

    let tally = task.end();
    assert!(tally.error.is_none());
    assert_eq!(
        Commits::decode(&tally.committed[..]).unwrap().outputs.len(),
        1
    );
}

#[test]
fn a_failed_write_fails_all_that_follow_and_the_task() {
    let mut shuffle = Shuffle::new(1);
    shuffle.quota = 10;
    let too_long = vec![0; MAX_BATCH_BYTES + 1];
    for (partition, batch, kind) in [
        (0, &[0; 3][..], ErrorKind::Full),
        (0, &too_long, ErrorKind::TooLarge),
    ] {
        let task = shuffle.task(0, TICKET, FROM, 0);
        let mut output = Output::create(&task, TO, 4).unwrap();
        output.broadcast(&[0; 8]).unwrap();
        assert_eq!(output.write(partition, batch).unwrap_err().kind(), kind);
        assert_eq!(output.write(1, b"").unwrap_err().kind(), kind);
        assert_eq!(output.commit().unwrap_err().kind(), kind);
        assert_eq!(task.end().error.unwrap().kind(), kind);
    }
}

#[test]
fn a_producer_whose_file_has_been_removed_stops_writing() {
    let shuffle = Shuffle::new(1);
    let start = |attempt| Output::create(&shuffle.task(0, TICKET, FROM, attempt), TO, 1);
    let (mut writing, committing) = (start(0).unwrap(), start(1).unwrap());
    fs::remove_dir_all(shuffle.hosts[0].dir()).unwrap();

    let written = writing.write(0, &vec![0; 1 << 20]);
    for refused in [written, committing.commit(), start(2).map(drop)] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::NotFound);
    }
}

#[test]
fn only_a_setgid_group_writable_root_lets_the_group_in() {
    for (root, dirs, files) in [
        (0o770, 0o700, 0o600),
        (0o2750, 0o700, 0o600),
        (0o2770, 0o2770, 0o660),
    ] {
        let mut shuffle = Shuffle::on(vec![Host::start(0, root)]);
        shuffle.produce_batches(0, 1, 10);
        let file = shuffle.hosts[0].dir().join("0-0-1-0.mailbox");
        let modes = file.ancestors().take(3);
        let modes = modes.map(|path| fs::metadata(path).unwrap().mode() & 0o7777);
        assert_eq!(Vec::from_iter(modes), [files, dirs, dirs]);
    }
}

#[test]
fn records_that_disagree_are_refused() {
    let falsifications: [fn(&mut Shuffle); 4] = [
        |shuffle| shuffle.sources.clear(),
        |shuffle| shuffle.pieces.reverse(),
        |shuffle| shuffle.pieces.push(shuffle.pieces[1]),
        |shuffle| {
            let mut other_copy = shuffle.pieces[1];
            (other_copy.attempt, other_copy.piece.partition) = (1, BROADCAST);
            shuffle.pieces.push(other_copy);
        },
    ];
    for falsify in falsifications {
        let mut shuffle = Shuffle::new(1);
        shuffle.produce_batches(0, 1, 10);
        shuffle.produce_batches(0, 1, 10);
        falsify(&mut shuffle);
        let refusal = shuffle.consumer(0..2, 0..1).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Damaged);
    }
}

#[test]
fn a_thousand_open_local_partitions_keep_few_files_open() {
    let mut shuffle = Shuffle::new(1);
    for _ in 0..10 {
        shuffle.produce(0, |producer, output| {
            for partition in 0..100 {
                output
                    .write(partition, &batch(producer, partition, 20_000))
                    .unwrap();
            }
        });
    }
    let partitions = shuffle.partitions(0..10, 0..100);
    let open: Vec<_> = partitions
        .iter()
        .map(|it| it.open_local().unwrap())
        .collect();
    assert_eq!(open.len(), 1000);

    let dir = shuffle.hosts[0].dir().canonicalize().unwrap();
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = descriptors.filter_map(|entry| entry.path().read_link().ok());
    assert_eq!(targets.filter(|path| path.starts_with(&dir)).count(), 64);

    for (partition, mut batches) in partitions.iter().zip(open) {
        let expected = batch(partition.producer(), partition.number(), 20_000);
        assert_eq!(batches.next_batch().unwrap(), Some(&expected[..]));
    }
}
