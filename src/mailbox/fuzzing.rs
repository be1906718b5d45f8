//! The fuzz targets' way in to the decoders of mailboxes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::time::Duration;

use prost::Message;
use rustix::fs::{MemfdFlags, memfd_create};

use super::fetch::ReplyDecoder;
use super::format::{Chain, FileId, Run, RunCursor, add_run_list};
use super::protocol::{ReadRequest, ReplyHeader, encode_refusal};
use super::reader::{BatchBuffer, PieceReader, Step};
use super::records::{BROADCAST, Input, Inputs, Listed, Locations, Piece, PieceList, Source};
use super::{Partition, SharedList, TaskContext, TaskInputs};
use crate::error::error;
use crate::plan::TaskView;
use crate::{Result, StageId};

const FILE: FileId = FileId {
    ticket: 0x0123_4567_89ab_cdef,
    from: 1,
    producer: 2,
    to: 3,
    attempt: 0,
};

/// Hands each batch of partition 4 in `file` to `sink`. False if the file is refused.
pub fn piece(
    file: &[u8],
    [locator, batches, bytes]: [u64; 3],
    mut sink: impl FnMut(&[u8]),
) -> bool {
    struct Joined(File, RunCursor, u64);
    impl Read for Joined {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.1.read_exact_at(&self.0, buffer, self.2)?;
            self.2 += buffer.len() as u64;
            Ok(buffer.len())
        }
    }

    let mut in_memory = File::from(memfd_create("mailbox", MemfdFlags::CLOEXEC).unwrap());
    in_memory.write_all(file).unwrap();
    let piece = Piece {
        partition: 4,
        locator,
        batches,
        bytes,
    };
    let source = Joined(in_memory, RunCursor::new(locator), 0);
    let mut reader = PieceReader::new(source, FILE, &piece);

    let mut batch = BatchBuffer::default();
    loop {
        match reader.next(&mut batch) {
            Ok(Step::Batch) => sink(batch.bytes()),
            step => return step.is_ok(),
        }
    }
}

/// What [`piece`] accepts: a file in which that has two runs, and its record.
pub fn piece_sample() -> (Vec<u8>, [u64; 3]) {
    let mut chain = Chain::new(FILE, 4);
    let first = [&chain.push(b"first")[..], b"first"].concat();
    let last = [&chain.push(b"the last")[..], b"the last"].concat();
    let mut file = [&last[..], &first].concat();

    let runs = [(0, last.len()), (first.len(), 0)].map(|(start, offset)| Run {
        start: start as u64,
        offset: offset as u64,
    });
    let (len, mut lists) = (file.len() as u64, Vec::new());
    let locator = add_run_list(&runs, len, &mut lists, len);
    file.extend(lists);
    (file, [locator, chain.batches, chain.bytes])
}

/// The partitions that hold something, of a consumer with these `Inputs` and one shared list.
pub fn inputs(inputs: &[u8], list: &[u8]) -> Result<Vec<Partition>> {
    let locations = Locations {
        ticket: FILE.ticket,
        quota: 0,
        writer: 0,
        peer_timeout: Duration::ZERO,
        dir: "/nowhere".into(),
    };
    let task = TaskView {
        stage: StageId(FILE.to),
        index: 0,
        attempt: 0,
        bytes: Default::default(),
        inputs,
        lists: Vec::new(),
    };
    let context = TaskContext::new(locations, &task, Box::new(|| Ok(())))?;
    let inputs = TaskInputs::new(inputs, vec![SharedList::new(list)]);
    let input = inputs.get(&context, StageId(FILE.from))?;
    Ok(input.partitions().collect())
}

/// What [`inputs`] finds three partitions in.
pub fn input_records() -> [Vec<u8>; 2] {
    let listed = |&(producer, partition): &(u32, u32)| Listed {
        producer,
        piece: Piece {
            partition,
            locator: 72,
            batches: 1,
            bytes: 5,
        },
        ..Listed::default()
    };
    let list = |pieces: &[(u32, u32)]| PieceList {
        stage: FILE.from,
        sources: vec![Source::default()],
        pieces: Listed::pack(&Vec::from_iter(pieces.iter().map(listed))),
    };
    let inputs = Inputs {
        stages: vec![Input {
            stage: FILE.from,
            producers: (0..4).into(),
            partitions: (4..6).into(),
        }],
        lists: vec![list(&[(0, 4), (0, 5), (3, 5)])],
    };
    let shared = list(&[(0, BROADCAST)]);
    [inputs.encode_to_vec(), shared.encode_to_vec()]
}

/// Decodes the start of `bytes` as a writer does a read, and encodes that again.
pub fn read_request(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut request = ReadRequest::decode(bytes.get(..ReadRequest::BYTES)?).ok()?;
    let mut encoded = Vec::new();
    request.encode(&mut encoded);
    request.skip(request.len as usize);
    Some(encoded)
}

/// What a consumer makes of `bytes` as the replies to reads of `len` bytes each, if they arrive
/// `step` at a time: the data or the refusal of each that is whole.
pub fn replies(bytes: &[u8], len: u32, step: usize) -> Vec<Result<Vec<u8>, String>> {
    /// It would block before every read.
    struct Trickle<'a>(&'a [u8], usize, bool);
    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.2 = !self.2;
            if self.2 {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            (&mut self.0).take(self.1 as u64).read(buffer)
        }
    }

    let mut stream = Trickle(bytes, step, false);
    let mut decoder = ReplyDecoder::default();
    let (mut replies, mut data, mut room) = (Vec::new(), Vec::new(), [0; 100]);
    while let Ok(read) = decoder.read(&mut stream, len - data.len() as u32, &mut room) {
        match read {
            Ok(count) => data.extend(&room[..count]),
            Err(refusal) => replies.push(Err(format!("{refusal:?}"))),
        }
        if data.len() == len as usize {
            replies.push(Ok(std::mem::take(&mut data)));
        }
    }
    replies
}

/// A refusal, and then the reply to a read of four bytes.
pub fn reply_sample() -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_refusal(&error!(NotFound, "it is gone"), &mut bytes);
    let header = ReplyHeader {
        refusal: None,
        len: 4,
    };
    header.encode(&mut bytes);
    [&bytes[..], b"rows"].concat()
}
