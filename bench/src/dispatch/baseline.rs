//! Dispatch over a TCP connection to every worker, as engines do it today.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Context, Result, ensure};
use prost::Message;
use rkyv::rancor::{BoxedError, Failure};
use rkyv::util::AlignedVec;
use serde::{Deserialize, Serialize};

use super::tree::{ArchivedNode, Common, Node, Tree};
use super::workload::{WORKERS, WORKERS_PER_STAGE, Work};
use crate::harness::board::Board;
use crate::harness::processes::Role;
use crate::harness::scratch::Paths;
use crate::harness::trial::{Sender, Testbed, Trial};
use crate::harness::{checksum, sockets, sys};

/// What each worker is sent.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sending {
    WholePlan,
    /// With the common section.
    OwnStage,
    /// The same as an rkyv archive, to tell what the transport gains from what the format does.
    OwnArchive,
}

pub fn start(name: &str, sending: Sending) -> Result<Trial<Work>> {
    let mut testbed = Testbed::new(WORKERS)?;
    let paths = testbed.scratch.clone();
    let (listener, address) = sockets::listen()?;

    let role = |worker| SocketWorker {
        paths: paths.clone(),
        address,
        sending,
        stage: match sending {
            Sending::WholePlan => (worker / WORKERS_PER_STAGE) as usize,
            Sending::OwnStage | Sending::OwnArchive => 0,
        },
    };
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

/// A length, then a [`Tree`] of these stages, encoded with no copy of them.
fn frame(common: &Common, stages: &[Node]) -> Vec<u8> {
    use prost::encoding::message::{encode, encode_repeated};
    let mut frame = vec![0; 4];
    encode(1, common, &mut frame);
    encode_repeated(2, stages, &mut frame);
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    frame
}

/// A length, the query's number and the archive. Each is padded to 8 bytes, so as to stay aligned.
fn archive(common: &Common, stage: &Node) -> Result<Vec<u8>> {
    let start = [0, common.query].map(u64::to_le_bytes).concat();
    let mut frame = rkyv::api::high::to_bytes_in::<_, BoxedError>(stage, start)?;
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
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
            Sending::OwnArchive => stages
                .iter()
                .map(|stage| archive(common, stage))
                .collect::<Result<_>>()?,
        };

        let workers_to_a_frame = self.streams.len() / frames.len();
        sockets::scatter(&self.streams, |worker| &frames[worker / workers_to_a_frame])
    }

    /// Collects the outcomes. Doing it only now spares the baseline a wake-up for each.
    fn finish(&mut self) -> Result<()> {
        let mut sum = 0_u64;
        for stream in &self.streams {
            sum = sum.wrapping_add(sockets::read_word(stream)?);
        }
        ensure!(
            sum == self.expected,
            "the outcomes differ from what was sent"
        );
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct SocketWorker {
    paths: Paths,
    address: SocketAddr,
    sending: Sending,
    /// The position of its own among the stages that it is sent.
    stage: usize,
}

/// Reads straight into `buffer`, with one call if the frame has all arrived. No second one follows it.
fn receive<'a>(mut stream: &TcpStream, buffer: &'a mut AlignedVec<16>) -> Result<&'a [u8]> {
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
        sys::keep_heap();
        let board = Board::open(&self.paths)?;
        let stream = sockets::connect(self.address)?;
        let mut buffer = AlignedVec::<16>::new();
        buffer.resize(128 << 10, 0);

        board.serve(|_| {
            let frame = receive(&stream, &mut buffer)?;

            // It acknowledges before it frees what it has decoded.
            let acknowledge = |sum| {
                board.acknowledge(sum);
                sum
            };
            let sum = if self.sending == Sending::OwnArchive {
                let stage = rkyv::access::<ArchivedNode, Failure>(frame)?;
                acknowledge(stage.walk().wrapping_add(checksum(&frame[8..16])))
            } else {
                let tree = Tree::decode(&frame[4..])?;
                let stage = tree.stages.get(self.stage).context("a stage is missing")?;
                acknowledge(stage.walk().wrapping_add(tree.common.query))
            };
            Ok((&stream).write_all(&sum.to_le_bytes())?)
        })
    }
}
