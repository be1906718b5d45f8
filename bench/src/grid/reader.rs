//! Each contender's reading side. A reader releases what it got before it acknowledges.

use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use plancast::Store;
use serde::{Deserialize, Serialize};

use super::contenders::{Contender, POLL_INTERVAL, key, segment};
use super::iceoryx::Peer;
use super::work::{Reading, share};
use crate::harness::board::Board;
use crate::harness::processes::Role;
use crate::harness::scratch::Paths;
use crate::harness::sys::{Arena, Shared};
use crate::harness::{TIMEOUT, checksum, sockets};

#[derive(Clone, Serialize, Deserialize)]
pub struct GridReader {
    pub(super) contender: Contender,
    pub(super) paths: Paths,
    pub(super) index: u32,
    pub(super) readers: u32,
    pub(super) bytes: usize,
    /// Of the sender, if it uses TCP.
    pub(super) address: Option<SocketAddr>,
}

impl GridReader {
    /// The same role, for the reader with this index.
    pub(super) fn at(&self, index: u32) -> Self {
        Self {
            index,
            ..self.clone()
        }
    }
}

impl Role for GridReader {
    fn run(self) -> Result<()> {
        let paths = &self.paths;
        let board = &Board::open(paths)?;
        let own = share(self.bytes, self.index, self.readers);

        // What every contender does with a plan, once it has it.
        let read = |plan: &[u8]| match Reading::announced(board) {
            Reading::Share if !self.contender.prunes() => checksum(&plan[own.clone()]),
            _ => checksum(plan),
        };
        let serve = |receive: &mut dyn FnMut(u32) -> Result<u64>| {
            board.serve(|round| {
                board.acknowledge(receive(round)?);
                Ok(())
            })
        };
        let serve_socket = |stream: &mut dyn Read| {
            let len = if self.contender.prunes() {
                own.len()
            } else {
                self.bytes
            };
            let mut plan = vec![0; len];
            serve(&mut |_| {
                stream.read_exact(&mut plan)?;
                Ok(read(&plan))
            })
        };

        match self.contender {
            Contender::Plancast => {
                let reader = Store::open(paths.path("store"))?.reader()?;
                serve(&mut |round| Ok(read(reader.wait(key(round), TIMEOUT)?.bytes()?)))
            }
            Contender::Futex => serve(&mut |round| {
                board.published.wait_for(round);
                Ok(board.published.get().into())
            }),
            Contender::Arena => {
                let arena = Arena::open(&paths.path("arena"), self.bytes)?;
                serve(&mut |round| {
                    board.published.wait_for(round);
                    Ok(read(arena.bytes()))
                })
            }
            Contender::Iceoryx2 => {
                let peer = Peer::join(paths, self.readers)?;
                let input = peer.input("plans")?;
                let listener = peer.listener()?;
                serve(&mut |_| loop {
                    listener.blocking_wait(|_| {})?;
                    if let Some(sample) = input.receive()? {
                        return Ok(read(sample.payload()));
                    }
                })
            }
            Contender::Segment => serve(&mut |round| {
                board.published.wait_for(round);
                Ok(read(segment(paths, round).open()?.bytes()))
            }),
            Contender::SegmentPolled => serve(&mut |round| {
                while board.published.get() < round {
                    std::thread::sleep(POLL_INTERVAL);
                }
                Ok(read(segment(paths, round).open()?.bytes()))
            }),
            Contender::Unix | Contender::UnixShare | Contender::Tcp | Contender::TcpShare => {
                match self.address {
                    Some(address) => serve_socket(&mut sockets::connect(address)?),
                    None => serve_socket(&mut UnixStream::connect(paths.path("socket"))?),
                }
            }
        }
    }
}
