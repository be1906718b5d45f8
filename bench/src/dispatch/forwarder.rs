//! The best design with sockets for many hosts: a forwarder on each gets the plan once, and hands
//! each worker its own stage over a Unix socket.
//!
//! The coordinator sends every forwarder the same frame, in which the common section and each stage
//! are archived once. A forwarder answers once, for all its workers. Nothing is authenticated.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::baseline::{
    Peer, Sending, SocketWorker, archives, common_end, new_buffer, receive, seal,
};
use super::workload::{WORKERS, WORKERS_PER_STAGE, Work};
use crate::harness::network::Network;
use crate::harness::processes::{Role, answer};
use crate::harness::trial::{Sender, Testbed, Trial};
use crate::harness::{sockets, sys};

/// Starts a forwarder and its workers on each of the network's hosts. Compressing pays on slow links.
pub fn start(
    name: &str,
    network: &Network,
    sending: Sending,
    compresses: bool,
) -> Result<Trial<Work>> {
    let mut testbed = Testbed::new(network.hosts().len() as u32 * WORKERS)?;
    let coordinator = network.coordinator();
    let (listener, address) = coordinator.run(|| sockets::listen_on(&coordinator.ip))?;

    let ready = testbed.board.expect(testbed.readers);
    let mut streams = Vec::new();
    for (number, host) in network.hosts().iter().enumerate() {
        let socket = testbed.scratch.path(format!("forwarder-{number}"));
        let forwarder = Forwarder {
            coordinator: address,
            socket: socket.clone(),
            is_compressed: compresses,
        };
        host.run(|| testbed.processes.ask::<()>(forwarder))?;
        let stream = sockets::accept(&listener)?;
        stream.set_nonblocking(true)?;
        streams.push(stream);

        // A worker's stage follows from the order in which it connects, whichever that is.
        for _ in 0..WORKERS {
            let peer = Peer::Forwarder(socket.clone());
            testbed
                .processes
                .spawn(SocketWorker::new(&testbed.scratch, peer, sending, 0))?;
        }
    }
    testbed.board.wait(ready);

    let sender = ToForwarders {
        streams,
        compresses,
        expected: 0,
    };
    Ok(Trial::new(name, testbed, sender))
}

struct ToForwarders {
    streams: Vec<TcpStream>,
    compresses: bool,
    expected: u64,
}

impl Sender<Work> for ToForwarders {
    fn prepare(&mut self, work: &mut Work, round: u32) -> Result<u64> {
        self.expected = work.stamp(round);
        Ok(self.expected)
    }

    fn send(&mut self, work: &Work, _: u32) -> Result<()> {
        let mut body = join(&archives(&work.tree)?);
        if self.compresses {
            body = lz4_flex::block::compress_prepend_size(&body);
        }
        let frame = seal([&[0; 4], &body[..]].concat());
        sockets::scatter(&self.streams, |_| &frame)
    }

    fn finish(&mut self) -> Result<()> {
        let sum = sockets::sum_of_words(&self.streams)?;
        ensure!(
            sum == self.expected,
            "the outcomes differ from what was sent"
        );
        Ok(())
    }
}

/// What the stages' frames begin with, then the rest of each. Every piece has its length in front.
fn join(frames: &[Vec<u8>]) -> Vec<u8> {
    let end = common_end(&frames[0]);
    let stages = frames.iter().map(|frame| &frame[end..]);

    let mut body = Vec::with_capacity(frames.iter().map(Vec::len).sum());
    for piece in [&frames[0][..end]].into_iter().chain(stages) {
        body.extend((piece.len() as u32).to_le_bytes());
        body.extend_from_slice(piece);
    }
    body
}

/// Undoes [`join`].
fn split(mut body: &[u8]) -> Result<Vec<Vec<u8>>> {
    let mut pieces = Vec::new();
    while let Some((len, rest)) = body.split_first_chunk() {
        let (piece, rest) = rest.split_at(u32::from_le_bytes(*len) as usize);
        pieces.push(piece);
        body = rest;
    }

    let (start, stages) = pieces.split_first().context("the frame is empty")?;
    Ok(stages
        .iter()
        .map(|stage| seal([*start, stage].concat()))
        .collect())
}

/// Answers once it listens.
#[derive(Serialize, Deserialize)]
pub struct Forwarder {
    coordinator: SocketAddr,
    socket: PathBuf,
    is_compressed: bool,
}

impl Role for Forwarder {
    fn run(self) -> Result<()> {
        sys::keep_heap();
        let listener = UnixListener::bind(&self.socket)?;
        let coordinator = sockets::connect(self.coordinator)?;
        answer(&())?;

        let mut workers = Vec::new();
        for _ in 0..WORKERS {
            let (worker, _) = listener.accept()?;
            worker.set_nonblocking(true)?;
            workers.push(worker);
        }

        let mut buffer = new_buffer();
        loop {
            let body = &receive(&coordinator, &mut buffer)?[4..];
            let frames = if self.is_compressed {
                split(&lz4_flex::block::decompress_size_prepended(body)?)?
            } else {
                split(body)?
            };

            sockets::scatter(&workers, |worker| {
                &frames[worker / WORKERS_PER_STAGE as usize]
            })?;
            (&coordinator).write_all(&sockets::sum_of_words(&workers)?.to_le_bytes())?;
        }
    }
}
