//! Dispatch over a TCP connection to every worker, as engines do it today.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use prost::Message;
use rkyv::rancor::{BoxedError, Failure};
use rkyv::util::AlignedVec;
use serde::{Deserialize, Serialize};

use super::tree::{ArchivedCommon, ArchivedNode, Common, Node, Tree};
use super::workload::{WORKERS, WORKERS_PER_STAGE, Work};
use crate::harness::board::Board;
use crate::harness::processes::Role;
use crate::harness::scratch::Paths;
use crate::harness::trial::{Sender, Testbed, Trial};
use crate::harness::{sockets, sys};

/// What each worker is sent.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sending {
    WholePlan,
    /// With the common section.
    OwnStage,
    /// The same as an rkyv archive, to tell what the transport gains from what the format does.
    OwnArchive,
    /// The same, which the worker trusts and does not check.
    OwnUncheckedArchive,
}

/// An archive's frame begins with its length and the end of its common section, padded to keep the
/// archives aligned.
const ARCHIVE_HEADER_BYTES: usize = 16;

/// One host's workers on loopback, where compressing does not pay.
pub fn start(name: &str, sending: Sending) -> Result<Trial<Work>> {
    let mut testbed = Testbed::new(WORKERS)?;
    let paths = testbed.scratch.clone();
    let (listener, address) = sockets::listen()?;

    let role = |worker| SocketWorker::new(&paths, Peer::Coordinator(address), sending, worker);
    let streams = testbed.connect_readers(role, || sockets::accept(&listener))?;
    for stream in &streams {
        stream.set_nonblocking(true)?;
    }

    let sender = SocketDispatcher {
        streams,
        sending,
        expected: 0,
    };
    Ok(Trial::new(name, testbed, sender))
}

struct SocketDispatcher {
    streams: Vec<TcpStream>,
    sending: Sending,
    expected: u64,
}

/// Fills in the length with which every frame begins.
pub fn seal(mut frame: Vec<u8>) -> Vec<u8> {
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    frame
}

/// A length, then a [`Tree`] of these stages, encoded with no copy of them.
fn frame(common: &Common, stages: &[Node]) -> Vec<u8> {
    use prost::encoding::message::{encode, encode_repeated};
    let mut frame = vec![0; 4];
    encode(1, common, &mut frame);
    encode_repeated(2, stages, &mut frame);
    seal(frame)
}

/// A frame for each stage: the header, the common section's archive, and the stage's. The common
/// section is serialized once.
pub fn archives(Tree { common, stages }: &Tree) -> Result<Vec<Vec<u8>>> {
    let header = vec![0; ARCHIVE_HEADER_BYTES];
    let mut start = rkyv::api::high::to_bytes_in::<_, BoxedError>(common, header)?;
    let common_end = start.len() as u32;
    start[4..8].copy_from_slice(&common_end.to_le_bytes());

    let mut frames = Vec::new();
    for stage in stages {
        let frame = rkyv::api::high::to_bytes_in::<_, BoxedError>(stage, start.clone())?;
        frames.push(seal(frame));
    }
    Ok(frames)
}

/// Where the common section ends, in a frame of [`archives`].
pub fn common_end(frame: &[u8]) -> usize {
    u32::from_le_bytes([frame[4], frame[5], frame[6], frame[7]]) as usize
}

#[allow(unsafe_code)]
fn walk_archives(frame: &[u8], checks: bool) -> Result<u64> {
    let common = &frame[..common_end(frame)];

    let (common, stage): (&ArchivedCommon, &ArchivedNode) = if checks {
        (
            rkyv::access::<_, Failure>(common)?,
            rkyv::access::<_, Failure>(frame)?,
        )
    } else {
        // SAFETY: `archives` made the frame in this very program, and it came over a connection that
        // nobody else has, into an aligned buffer.
        unsafe {
            (
                rkyv::access_unchecked(common),
                rkyv::access_unchecked(frame),
            )
        }
    };
    Ok(stage.walk().wrapping_add(common.walk()))
}

impl Sender<Work> for SocketDispatcher {
    fn prepare(&mut self, work: &mut Work, round: u32) -> Result<u64> {
        self.expected = work.stamp(round);
        Ok(self.expected)
    }

    fn send(&mut self, Work { tree, .. }: &Work, _: u32) -> Result<()> {
        let Tree { common, stages } = tree;
        let frames = match self.sending {
            Sending::WholePlan => vec![frame(common, stages)],
            Sending::OwnStage => stages.chunks(1).map(|stage| frame(common, stage)).collect(),
            Sending::OwnArchive | Sending::OwnUncheckedArchive => archives(tree)?,
        };

        let stage_of = |worker| worker / WORKERS_PER_STAGE as usize;
        sockets::scatter(&self.streams, |worker| {
            &frames[stage_of(worker) % frames.len()]
        })
    }

    /// Collects the outcomes. Doing it only now spares the baseline a wake-up for each.
    fn finish(&mut self) -> Result<()> {
        let sum = sockets::sum_of_words(&self.streams)?;
        ensure!(
            sum == self.expected,
            "the outcomes differ from what was sent"
        );
        Ok(())
    }
}

/// Whom a worker connects to.
#[derive(Serialize, Deserialize)]
pub enum Peer {
    Coordinator(SocketAddr),
    Forwarder(PathBuf),
}

#[derive(Serialize, Deserialize)]
pub struct SocketWorker {
    paths: Paths,
    peer: Peer,
    sending: Sending,
    /// The position of its own among the stages that it is sent.
    stage: usize,
}

impl SocketWorker {
    pub fn new(paths: &Paths, peer: Peer, sending: Sending, worker: u32) -> Self {
        Self {
            paths: paths.clone(),
            peer,
            sending,
            stage: match sending {
                Sending::WholePlan => (worker / WORKERS_PER_STAGE) as usize,
                _ => 0,
            },
        }
    }
}

pub fn new_buffer() -> AlignedVec<16> {
    let mut buffer = AlignedVec::new();
    buffer.resize(128 << 10, 0);
    buffer
}

/// Reads straight into `buffer`, with one call if the frame has all arrived. No second one follows it.
pub fn receive(mut stream: impl Read, buffer: &mut AlignedVec<16>) -> Result<&[u8]> {
    let mut filled = 0;
    let mut whole = 4;
    while filled < whole {
        let count = stream.read(&mut buffer[filled..])?;
        ensure!(count != 0, "the coordinator has gone");
        filled += count;

        if let Some(len) = buffer[..filled].first_chunk() {
            whole = 4 + u32::from_le_bytes(*len) as usize;
            buffer.resize(whole.max(buffer.len()), 0);
        }
    }
    Ok(&buffer[..whole])
}

impl Role for SocketWorker {
    fn run(self) -> Result<()> {
        match &self.peer {
            Peer::Coordinator(address) => self.serve(sockets::connect(*address)?),
            Peer::Forwarder(path) => self.serve(UnixStream::connect(path)?),
        }
    }
}

impl SocketWorker {
    fn serve(&self, mut stream: impl Read + Write) -> Result<()> {
        sys::keep_heap();
        let board = Board::open(&self.paths)?;
        let mut buffer = new_buffer();

        board.serve(|_| {
            let frame = receive(&mut stream, &mut buffer)?;

            // It acknowledges before it frees what it has decoded.
            let acknowledge = |sum| {
                board.acknowledge(sum);
                sum
            };
            let sum = match self.sending {
                Sending::OwnArchive => acknowledge(walk_archives(frame, true)?),
                Sending::OwnUncheckedArchive => acknowledge(walk_archives(frame, false)?),
                Sending::WholePlan | Sending::OwnStage => {
                    let tree = Tree::decode(&frame[4..])?;
                    let stage = tree.stages.get(self.stage).context("a stage is missing")?;
                    acknowledge(stage.walk().wrapping_add(tree.common.walk()))
                }
            };
            Ok(stream.write_all(&sum.to_le_bytes())?)
        })
    }
}
