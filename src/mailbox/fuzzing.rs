//! The fuzz targets' way in to the decoders of mailboxes.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use prost::Message;
use rustix::fs::{MemfdFlags, memfd_create};

use super::exchange::Exchange;
use super::handle::Locations;
use super::id::{BROADCAST, PartitionId};
use super::input::Partition;
use super::records::{Input, Inputs, Piece, Source, Sources};
use super::v1::PartitionReader;
use super::v2::{PieceBytes, PieceReader, V1Stream};
use crate::{Result, StageId};

// The identity of the golden files in `tests`.
const ID: PartitionId = PartitionId {
    from: 1,
    producer: 2,
    to: 3,
    partition: 4,
};
const TICKET: u64 = 0x0123_4567_89ab_cdef;

/// A few bytes of records can stand for more partitions than a fuzzer has time to list.
const MAX_LISTED: usize = 1000;

/// Hands each batch of a stream of format 1 to `sink`.
pub fn mailbox(bytes: &[u8], mut sink: impl FnMut(&[u8])) -> Result<()> {
    let mut reader = PartitionReader::new(bytes, ID, TICKET, bytes.len() as u64);
    let mut batch = Vec::new();
    while reader.next(&mut batch)? {
        sink(&batch);
    }
    Ok(())
}

/// Hands each batch of a piece in a file of format 2 to `sink`.
pub fn piece(
    file: &[u8],
    [locator, batches, bytes]: [u64; 3],
    mut sink: impl FnMut(&[u8]),
) -> Result<()> {
    let piece = Piece {
        producer: ID.producer,
        partition: ID.partition,
        locator,
        batches,
        bytes,
    };
    let source = PieceBytes::buffered(Arc::new(in_memory(file)), &piece);
    let mut reader = PieceReader::new(source, ID.output(), TICKET, &piece);

    let mut batch = Vec::new();
    while reader.next(&mut batch)? {
        sink(&batch);
    }
    Ok(())
}

/// The stream of format 1 that a writer makes from a file of format 2.
pub fn output_as_v1(file: &[u8]) -> Result<Vec<u8>> {
    let mut stream = V1Stream::new(in_memory(file), ID, TICKET)?;
    let mut bytes = Vec::new();
    while stream.step(&mut bytes)? {}
    assert_eq!(stream.len(), bytes.len() as u64);
    Ok(bytes)
}

fn in_memory(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("mailbox", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

/// A consumer's partitions that hold something, and all of them unless they are many.
pub fn inputs(inputs: &[u8], sources: &[u8]) -> Result<(Vec<Partition>, Option<Vec<Partition>>)> {
    let locations = Locations {
        ticket: TICKET,
        quota: 0,
        host: 0,
        dir: "/nowhere".into(),
        addresses: Vec::new(),
    };
    let watch = Box::new(|| Ok(()));
    let exchange = Exchange::for_consumer(
        locations,
        StageId(ID.to),
        inputs.into(),
        sources.into(),
        watch,
    );
    let input = exchange.input(StageId(ID.from))?;

    let all = match input.0.catalog.partition_count() {
        ..=MAX_LISTED => Some(input.all_partitions()?),
        _ => None,
    };
    Ok((input.partitions().collect(), all))
}

/// An encoded `Inputs` and `Sources` with three partitions that hold something.
pub fn input_records() -> [Vec<u8>; 2] {
    let piece = |producer, partition| Piece {
        producer,
        partition,
        locator: 72,
        batches: 1,
        bytes: 5,
    };
    let input = Input {
        stage: ID.from,
        producers: (0..4).into(),
        partitions: (4..6).into(),
        pieces: Piece::pack(&[piece(0, 4), piece(0, 5), piece(3, 5)]),
    };
    let new = Source {
        consumer: ID.to,
        stage: ID.from,
        producers: (0..2).into(),
        host: 0,
        ticket: TICKET,
        from: ID.from,
        to: ID.to,
        is_v1: false,
        broadcasts: Piece::pack(&[piece(0, BROADCAST)]),
    };
    let old = Source {
        producers: (2..4).into(),
        host: 1,
        is_v1: true,
        broadcasts: Vec::new(),
        ..new
    };

    let stages = vec![input];
    let runs = vec![new, old];
    [
        Inputs { stages }.encode_to_vec(),
        Sources { runs }.encode_to_vec(),
    ]
}
