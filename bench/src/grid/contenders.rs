//! Each contender's two sides. Readers release what they got before they acknowledge.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use iceoryx2::port::update_connections::UpdateConnections;
use plancast::{Doorbell, Keep, Key, Store};
use serde::{Deserialize, Serialize};
use shared_memory::{Shmem, ShmemConf};

use super::iceoryx::{self, Peer};
use super::work::{Reading, Work, share};
use crate::Role;
use crate::harness::board::Board;
use crate::harness::race::{Entrant, PAUSE, Sender, Team};
use crate::harness::scratch::Place;
use crate::harness::sys::{Arena, Shared};
use crate::harness::{PATIENCE, checksum, sockets};
use crate::options::name_of;

const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum Contender {
    Plancast,
    Futex,
    Arena,
    ArenaTimed,
    Iceoryx2,
    Segment,
    SegmentPolled,
    Unix,
    Tcp,
    UnixShare,
    TcpShare,
}

impl Contender {
    pub fn label(self) -> &'static str {
        match self {
            Self::Plancast => "plancast",
            Self::Futex => "Futex wake alone (no data)",
            Self::Arena => "Bare arena (no safety)",
            Self::ArenaTimed => "Bare arena with a timeout",
            Self::Iceoryx2 => "iceoryx2",
            Self::Segment => "Segment per plan",
            Self::SegmentPolled => "Segment per plan, polled",
            Self::Unix => "Unix socket each",
            Self::Tcp => "TCP each",
            Self::UnixShare => "Unix socket, own share only",
            Self::TcpShare => "TCP, own share only",
        }
    }

    /// Whether each reader is sent only its own share.
    pub fn prunes(self) -> bool {
        matches!(self, Self::UnixShare | Self::TcpShare)
    }

    /// Whether each reader gets a copy of the whole plan.
    pub fn copies(self) -> bool {
        matches!(self, Self::Unix | Self::Tcp)
    }

    pub fn allows(self, reading: Reading) -> bool {
        reading == Reading::Share || !self.prunes()
    }

    /// Starts the readers, and makes every connection.
    pub fn enter(self, readers: u32, bytes: usize) -> Result<Entrant<Work>> {
        let mut team = Team::new(readers)?;
        let place = team.scratch.clone();
        let role = |index, address| {
            let place = place.clone();
            Role::GridReader(ReaderRole {
                contender: self,
                place,
                index,
                readers,
                bytes,
                address,
            })
        };
        let local = |index| role(index, None);
        let board = Board::open(&place)?;
        let publish: Publish = match self {
            Self::Plancast => {
                // The default store, unless the plan would not fit in its arena.
                let size = (2 * bytes as u64).max(32 << 20);
                let writer = Store::options()
                    .size(size)
                    .create(place.path("store"))?
                    .writer()?;
                team.recruit(local, || Ok(()))?;
                Box::new(move |work, round| {
                    writer.publish(key(round), &work.plan, Keep::claims(readers), PATIENCE)?;
                    Ok(None)
                })
            }
            Self::Futex | Self::Arena | Self::ArenaTimed => {
                let open = || Arena::open(&place.path("arena"), bytes);
                let mut arena = (self != Self::Futex).then(open).transpose()?;
                team.recruit(local, || Ok(()))?;
                Box::new(move |work, round| {
                    arena.iter_mut().for_each(|arena| arena.fill(&work.plan));
                    board.published.set_and_wake(round);
                    Ok(None)
                })
            }
            Self::Iceoryx2 => {
                let peer = Peer::join(&place, readers)?;
                let (output, notifier) = (peer.output("plans", bytes)?, peer.notifier()?);
                team.recruit(local, || Ok(()))?;
                output.update_connections()?;
                notifier.update_connections()?;
                Box::new(move |work, _| {
                    iceoryx::send(&output, &work.plan)?;
                    notifier.notify()?;
                    Ok(None)
                })
            }
            Self::Segment | Self::SegmentPolled => {
                team.recruit(local, || Ok(()))?;
                Box::new(move |work, round| {
                    let mut segment = segment(&place, round).size(bytes).create()?;
                    segment.fill(&work.plan);
                    match self {
                        Self::Segment => board.published.set_and_wake(round),
                        _ => board.published.set(round),
                    }
                    Ok(Some(segment))
                })
            }
            Self::Unix | Self::UnixShare => {
                let listener = UnixListener::bind(place.path("socket"))?;
                let streams = team.recruit(local, || Ok(listener.accept()?.0))?;
                streams
                    .iter()
                    .try_for_each(|stream| stream.set_nonblocking(true))?;
                self.over(streams)
            }
            Self::Tcp | Self::TcpShare => {
                let (listener, address) = sockets::listen()?;
                let streams =
                    team.recruit(|i| role(i, Some(address)), || sockets::accept(&listener))?;
                streams
                    .iter()
                    .try_for_each(|stream| stream.set_nonblocking(true))?;
                self.over(streams)
            }
        };
        Ok(Entrant::new(
            name_of(&self),
            team,
            Publisher {
                contender: self,
                publish,
                segment: None,
            },
        ))
    }

    fn over<S: AsFd + 'static>(self, streams: Vec<S>) -> Publish
    where
        for<'s> &'s S: Write,
    {
        Box::new(move |Work { plan, readers, .. }, _| {
            let own = |reader| &plan[share(plan.len(), reader as u32, *readers)];
            sockets::scatter(
                &streams,
                |reader| if self.prunes() { own(reader) } else { plan },
            )?;
            Ok(None)
        })
    }
}

fn key(round: u32) -> Key {
    Key::new(1, round.into(), 0)
}

fn segment(place: &Place, round: u32) -> ShmemConf {
    ShmemConf::new().os_id(format!("/{}", place.prefixed(round)))
}

/// Sends one round's plan. Gives the segment, if one has to stay until the readers are done.
type Publish = Box<dyn FnMut(&Work, u32) -> Result<Option<Shmem>>>;

struct Publisher {
    contender: Contender,
    publish: Publish,
    segment: Option<Shmem>,
}

impl Sender<Work> for Publisher {
    fn prepare(&mut self, work: &mut Work, round: u32) -> Result<u64> {
        let sum = work.stamp(round);
        Ok(match self.contender {
            Contender::Futex => u64::from(round) * u64::from(work.readers),
            _ => sum,
        })
    }

    fn send(&mut self, work: &Work, round: u32) -> Result<()> {
        self.segment = (self.publish)(work, round)?;
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.segment = None;
        Ok(())
    }

    fn pause(&self) -> Duration {
        match self.contender {
            // A fixed pause would always publish just after the readers had looked.
            Contender::SegmentPolled => PAUSE + POLL_INTERVAL.mul_f64(fastrand::f64()),
            _ => PAUSE,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReaderRole {
    contender: Contender,
    place: Place,
    index: u32,
    readers: u32,
    bytes: usize,
    address: Option<SocketAddr>,
}

impl ReaderRole {
    pub fn play(self) -> Result<()> {
        let (place, board) = (&self.place, &Board::open(&self.place)?);
        let own = share(self.bytes, self.index, self.readers);
        let read = |plan: &[u8]| match Reading::announced(board) {
            Reading::Share if !self.contender.prunes() => checksum(&plan[own.clone()]),
            _ => checksum(plan),
        };
        let serve = |receive: &mut dyn FnMut(u32) -> Result<u64>| {
            board.serve(|round| receive(round).map(|sum| board.acknowledge(sum)))
        };
        let serve_socket = |stream: &mut dyn Read| {
            let mut plan = vec![
                0;
                if self.contender.prunes() {
                    own.len()
                } else {
                    self.bytes
                }
            ];
            serve(&mut |_| {
                stream.read_exact(&mut plan)?;
                Ok(read(&plan))
            })
        };
        match self.contender {
            Contender::Plancast => {
                let reader = Store::open(place.path("store"))?.reader()?;
                serve(&mut |round| Ok(read(reader.wait(key(round), PATIENCE)?.bytes()?)))
            }
            Contender::Futex => serve(&mut |round| {
                board.published.wait_for(round);
                Ok(board.published.get().into())
            }),
            Contender::Arena => {
                let arena = Arena::open(&place.path("arena"), self.bytes)?;
                serve(&mut |round| {
                    board.published.wait_for(round);
                    Ok(read(arena.bytes()))
                })
            }
            Contender::ArenaTimed => {
                let arena = Arena::open(&place.path("arena"), self.bytes)?;
                serve(&mut |round| {
                    board
                        .published
                        .wait_in_slices(round, Some(Doorbell::PATIENCE));
                    Ok(read(arena.bytes()))
                })
            }
            Contender::Iceoryx2 => {
                let peer = Peer::join(place, self.readers)?;
                let (input, listener) = (peer.input("plans")?, peer.listener()?);
                serve(&mut |_| loop {
                    listener.blocking_wait(|_| {})?;
                    if let Some(sample) = input.receive()? {
                        return Ok(read(sample.payload()));
                    }
                })
            }
            Contender::Segment => serve(&mut |round| {
                board.published.wait_for(round);
                Ok(read(segment(place, round).open()?.bytes()))
            }),
            Contender::SegmentPolled => serve(&mut |round| {
                while board.published.get() < round {
                    std::thread::sleep(POLL_INTERVAL);
                }
                Ok(read(segment(place, round).open()?.bytes()))
            }),
            Contender::Unix | Contender::UnixShare | Contender::Tcp | Contender::TcpShare => {
                match self.address {
                    Some(address) => serve_socket(&mut sockets::connect(address)?),
                    None => serve_socket(&mut UnixStream::connect(place.path("socket"))?),
                }
            }
        }
    }
}
