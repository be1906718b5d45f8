use std::path::Path;
use std::{fs, io};

use super::{PartitionReader, PartitionWriter};
use crate::error::error;
use crate::mailbox::disk::Process;
use crate::mailbox::frames::{FRAME_BYTES, MAX_BATCH_BYTES};
use crate::mailbox::id::PartitionId;
use crate::mailbox::testing::{ID, TICKET, names};
use crate::{ErrorKind, Result};

const HEADER_BYTES: usize = 36;
const GOLDEN: &[u8] = include_bytes!("../../../tests/golden/partition-v1.mailbox");
const GOLDEN_BATCHES: [&[u8]; 3] = [b"first", b"", b"the last batch"];

pub(in crate::mailbox) fn create(
    dir: &Path,
    id: PartitionId,
    ticket: u64,
) -> Result<PartitionWriter> {
    PartitionWriter::create(dir, id, ticket, &Process::current()?)
}

pub(in crate::mailbox) fn encode(
    id: PartitionId,
    ticket: u64,
    batches: &[impl AsRef<[u8]>],
) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = create(dir.path(), id, ticket).unwrap();
    batches
        .iter()
        .for_each(|batch| writer.write(batch.as_ref()).unwrap());
    let length = writer.commit().unwrap();
    let file = fs::read(dir.path().join(id.file_name())).unwrap();
    assert_eq!(file.len() as u64, length);
    file
}

fn decode(source: impl io::Read, length: usize) -> Result<Vec<Vec<u8>>> {
    let mut reader = PartitionReader::new(source, ID, TICKET, length as u64);
    let (mut batches, mut batch) = (Vec::new(), Vec::new());
    while reader.next(&mut batch)? {
        batches.push(batch.clone());
    }
    assert!(!reader.next(&mut batch)?, "the end repeats");
    Ok(batches)
}

fn refusal(file: &[u8]) -> ErrorKind {
    decode(file, file.len()).unwrap_err().kind()
}

#[test]
fn the_golden_file_is_read_and_written_byte_for_byte() {
    assert_eq!(decode(GOLDEN, GOLDEN.len()).unwrap(), GOLDEN_BATCHES);
    assert_eq!(encode(ID, TICKET, &GOLDEN_BATCHES), GOLDEN);
}

#[test]
fn batches_of_any_size_come_back_in_order() {
    let sizes = [
        0, 1, 4096, 4097, 0, 8180, 8192, 100_000, 3, 4000, 4000, 4000, 0,
    ];
    let batches = sizes.map(|size: usize| (0..size).map(|i| (i + size) as u8).collect::<Vec<_>>());
    for count in 0..=batches.len() {
        let file = encode(ID, TICKET, &batches[..count]);
        assert_eq!(decode(&file[..], file.len()).unwrap(), batches[..count]);
    }
}

#[test]
fn every_alteration_of_one_byte_is_refused() {
    for at in 0..GOLDEN.len() {
        let expected = if (8..12).contains(&at) {
            ErrorKind::WrongVersion
        } else {
            ErrorKind::Damaged
        };
        for flip in 1..=u8::MAX {
            let mut file = GOLDEN.to_vec();
            file[at] ^= flip;
            assert_eq!(refusal(&file), expected, "byte {at} ^ {flip}");
        }
    }
}

#[test]
fn every_truncation_is_refused() {
    for cut in 0..GOLDEN.len() {
        for (file, length) in [(cut, cut), (cut, GOLDEN.len()), (GOLDEN.len(), cut)] {
            let failure = decode(&GOLDEN[..file], length).unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::Damaged);
            assert!(failure.to_string().contains("truncated"), "{failure}");
        }
    }
}

#[test]
fn bytes_after_the_end_are_refused_within_the_length_and_unread_beyond_it() {
    let file = [GOLDEN, b"more"].concat();
    assert_eq!(refusal(&file), ErrorKind::Damaged);
    let mut source = &file[..];
    decode(&mut source, GOLDEN.len()).unwrap();
    assert_eq!(source, b"more");
}

#[test]
fn moved_doubled_dropped_and_transplanted_batches_are_refused() {
    let file = encode(ID, TICKET, &[b"a", b"b"]);
    let (header, rest) = file.split_at(HEADER_BYTES);
    let (a, rest) = rest.split_at(FRAME_BYTES + 1);
    let (b, end) = rest.split_at(FRAME_BYTES + 1);
    let foreign = encode(ID, TICKET + 1, &[b"a", b"b"]);
    let bodies: [&[&[u8]]; 5] = [
        &[b, a, end],
        &[a, a, b, end],
        &[a, end],
        &[end],
        &[&foreign[HEADER_BYTES..]],
    ];
    for body in bodies {
        assert_eq!(
            refusal(&[header, &body.concat()].concat()),
            ErrorKind::Damaged
        );
    }
}

#[test]
fn the_file_of_another_partition_or_query_is_refused() {
    for (id, ticket) in [
        (PartitionId { partition: 5, ..ID }, TICKET),
        (ID, TICKET + 1),
    ] {
        assert_eq!(
            refusal(&encode(id, ticket, &GOLDEN_BATCHES)),
            ErrorKind::Damaged
        );
    }
}

#[test]
fn a_false_batch_length_allocates_nothing() {
    for (claimed, length) in [(MAX_BATCH_BYTES + 1, u64::MAX), (1000, GOLDEN.len() as u64)] {
        let mut file = GOLDEN.to_vec();
        file[HEADER_BYTES..][..4].copy_from_slice(&(claimed as u32).to_le_bytes());
        let mut batch = Vec::new();
        let failure = PartitionReader::new(&file[..], ID, TICKET, length).next(&mut batch);
        assert_eq!(
            (failure.unwrap_err().kind(), batch.capacity()),
            (ErrorKind::Damaged, 0)
        );
    }
}

#[test]
fn an_error_of_the_source_comes_through_unchanged_and_repeats() {
    struct Cancelled;
    impl io::Read for Cancelled {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other(error!(Cancelled, "by the client")))
        }
    }
    let source = io::Read::chain(&GOLDEN[..HEADER_BYTES + FRAME_BYTES + 2], Cancelled);
    let mut reader = PartitionReader::new(source, ID, TICKET, GOLDEN.len() as u64);
    let mut batch = Vec::new();
    for _ in 0..2 {
        let failure = reader.next(&mut batch).unwrap_err();
        assert_eq!(format!("{failure:?}"), "Cancelled: by the client");
        assert!(batch.is_empty());
    }
}

#[test]
fn a_partition_appears_once_and_only_on_commit() {
    let dir = tempfile::tempdir().unwrap();
    let start = || create(dir.path(), ID, TICKET);
    drop(start().unwrap());
    assert!(names(dir.path()).is_empty());

    let mut writer = start().unwrap();
    writer.write(&[1; 20_000]).unwrap();
    assert_eq!(start().unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(names(dir.path()), ["1-2-3-4.partial"]);
    writer.commit().unwrap();
    assert_eq!(start().unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(names(dir.path()), [ID.file_name()]);
}

#[test]
fn a_batch_at_the_limit_passes() {
    let file = encode(ID, TICKET, &[vec![0; MAX_BATCH_BYTES]]);
    let batches = decode(&file[..], file.len()).unwrap();
    assert_eq!(batches[0].len(), MAX_BATCH_BYTES);
}
