use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use super::writer::BUFFER_BYTES;
use super::{OutputWriter, PieceBytes, PieceReader, V1Stream};
use crate::mailbox::disk::Process;
use crate::mailbox::id::BROADCAST;
use crate::mailbox::records::Piece;
use crate::mailbox::testing::{ID, TICKET, names, noise};
use crate::mailbox::v1::tests::encode;
use crate::{ErrorKind, Result};

const GOLDEN: &[u8] = include_bytes!("../../../tests/golden/output-v2.mailbox");

fn create(dir: &Path) -> OutputWriter {
    OutputWriter::create(dir, ID.output(), TICKET, &Process::current().unwrap()).unwrap()
}

/// Commits an output with these batches, each for a partition.
pub(in crate::mailbox) fn write(dir: &Path, batches: &[(u32, &[u8])]) -> Vec<Piece> {
    let mut writer = create(dir);
    for (partition, batch) in batches {
        writer.write(*partition, batch).unwrap();
    }
    writer.commit().unwrap()
}

/// Partition 4 has two runs, and partition 9 and the broadcast have one each.
fn write_golden(dir: &Path) -> Vec<Piece> {
    let mut writer = create(dir);
    writer.write(9, b"for another").unwrap();
    writer.write(4, b"first").unwrap();
    writer.write(4, b"").unwrap();
    writer.flush().unwrap();
    writer.write(BROADCAST, b"for all").unwrap();
    writer.write(4, b"the last batch").unwrap();
    writer.commit().unwrap()
}

fn open(dir: &Path) -> File {
    File::open(dir.join(ID.output().file_name())).unwrap()
}

fn read(dir: &Path, piece: &Piece) -> Result<Vec<Vec<u8>>> {
    let bytes = PieceBytes::buffered(Arc::new(open(dir)), piece);
    let mut reader = PieceReader::new(bytes, ID.output(), TICKET, piece);
    let mut batches = Vec::new();
    let mut batch = Vec::new();
    while reader.next(&mut batch)? {
        batches.push(batch.clone());
    }
    Ok(batches)
}

fn read_as_v1(dir: &Path, partition: u32) -> Result<Vec<u8>> {
    let mut stream = V1Stream::new(open(dir), ID.output().partition(partition), TICKET)?;
    let mut bytes = Vec::new();
    while stream.step(&mut bytes)? {}
    assert_eq!(stream.len(), bytes.len() as u64);
    Ok(bytes)
}

#[test]
fn the_golden_file_is_read_and_written_byte_for_byte() {
    let dir = tempfile::tempdir().unwrap();
    let pieces = write_golden(dir.path());
    let written = fs::read(dir.path().join("1-2-3.mailbox")).unwrap();
    assert_eq!(written, GOLDEN);

    let expected: [&[&[u8]]; 3] = [
        &[b"first", b"", b"the last batch"],
        &[b"for another"],
        &[b"for all"],
    ];
    assert_eq!(pieces.len(), expected.len());
    for (piece, batches) in pieces.iter().zip(expected) {
        assert_eq!(read(dir.path(), piece).unwrap(), batches);
    }
}

#[test]
fn interleaved_batches_of_any_size_come_back_in_order_in_both_formats() {
    let sizes = [0, 1, 100, 5000, 32_755, 32_756, 40_000, 70_000];
    let mut random = fastrand::Rng::with_seed(1);
    let batches: Vec<_> = (0..900)
        .map(|seed| (random.u32(..3), noise(seed, sizes[random.usize(..8)])))
        .collect();
    let dir = tempfile::tempdir().unwrap();
    let borrowed: Vec<_> = batches.iter().map(|(n, batch)| (*n, &batch[..])).collect();
    let pieces = write(dir.path(), &borrowed);

    assert_eq!(pieces.len(), 3);
    for piece in pieces {
        let own = borrowed.iter().filter(|(n, _)| *n == piece.partition);
        let own: Vec<_> = own.map(|(_, batch)| *batch).collect();
        assert!(read(dir.path(), &piece).unwrap() == own);

        let old = encode(ID.output().partition(piece.partition), TICKET, &own);
        assert!(read_as_v1(dir.path(), piece.partition).unwrap() == old);
        assert_eq!(Piece::v1_len([&piece]), old.len() as u64);
    }
}

#[test]
fn an_empty_partition_takes_no_room_and_is_an_empty_stream_of_format_1() {
    let dir = tempfile::tempdir().unwrap();
    let pieces = write(dir.path(), &[(3_000_000_000, b"x")]);
    assert_eq!(pieces.len(), 1);
    assert_eq!(open(dir.path()).metadata().unwrap().len(), 36 + 13 + 32 + 8);

    let empty = encode(ID, TICKET, &[] as &[&[u8]]);
    assert_eq!(read_as_v1(dir.path(), ID.partition).unwrap(), empty);
}

#[test]
fn the_buffers_of_many_partitions_stay_within_their_bound() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = create(dir.path());
    let batch = noise(0, 9000);
    for partition in (0..700).cycle().take(2100) {
        writer.write(partition, &batch).unwrap();
        assert!(writer.buffer_capacity() <= BUFFER_BYTES);
    }

    let pieces = writer.commit().unwrap();
    assert!(read(dir.path(), &pieces[699]).unwrap() == [&batch[..]; 3]);
}

#[test]
fn an_output_appears_only_on_commit_and_then_replaces_an_earlier_attempts() {
    let dir = tempfile::tempdir().unwrap();
    drop(create(dir.path()));
    assert!(names(dir.path()).is_empty());

    write(dir.path(), &[(0, b"committed, and then its worker died")]);
    std::mem::forget(create(dir.path()));
    assert_eq!(names(dir.path()), ["1-2-3.mailbox", "1-2-3.partial"]);

    let pieces = write(dir.path(), &[(0, b"third attempt")]);
    assert_eq!(names(dir.path()), ["1-2-3.mailbox"]);
    assert_eq!(read(dir.path(), &pieces[0]).unwrap(), [b"third attempt"]);
}

/// A reader looks at only a part of the file, so damage need not be found. It must never be passed on.
#[test]
fn no_altered_byte_or_truncation_gives_other_batches() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let piece = write_golden(dir)[0];
    let batches = read(dir, &piece).unwrap();
    let stream = read_as_v1(dir, 4).unwrap();

    let altered = (0..GOLDEN.len()).flat_map(|at| {
        [1, 0x80].map(|flip| {
            let mut file = GOLDEN.to_vec();
            file[at] ^= flip;
            file
        })
    });
    let truncated = (0..GOLDEN.len()).map(|len| GOLDEN[..len].to_vec());
    let mut refusals = 0;
    for file in altered.chain(truncated) {
        fs::write(dir.join("1-2-3.mailbox"), file).unwrap();
        match read(dir, &piece) {
            Ok(found) => assert_eq!(found, batches),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
                refusals += 1;
            }
        }
        // An older consumer compares the length with the one that was committed.
        if let Ok(found) = read_as_v1(dir, 4) {
            assert!(found == stream || found.len() != stream.len());
        }
    }
    assert!(refusals >= 3 * piece.stored_len(), "{refusals}");
}

#[test]
fn a_piece_is_refused_as_another_partition_or_with_other_totals() {
    let dir = tempfile::tempdir().unwrap();
    let piece = write_golden(dir.path())[0];
    let falsified = [
        Piece {
            partition: 5,
            ..piece
        },
        Piece {
            batches: 2,
            bytes: piece.bytes + 12,
            ..piece
        },
        Piece {
            bytes: piece.bytes - 1,
            ..piece
        },
        Piece {
            locator: u64::MAX,
            ..piece
        },
        Piece {
            locator: u64::MAX - 1,
            ..piece
        },
    ];
    for piece in falsified {
        let refusal = read(dir.path(), &piece).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Damaged, "{piece:?}");
    }
}
