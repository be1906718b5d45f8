//! Each contender's sending side.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::Result;
use iceoryx2::port::update_connections::UpdateConnections;
use plancast::{Keep, Store};
use shared_memory::Shmem;

use super::contenders::{Contender, POLL_INTERVAL, key, segment};
use super::iceoryx::{self, Peer};
use super::reader::GridReader;
use super::work::{Work, share};
use crate::harness::board::Board;
use crate::harness::sys::{Arena, Shared};
use crate::harness::trial::{PAUSE, Sender, Testbed, Trial};
use crate::harness::{TIMEOUT, sockets};
use crate::report::name_of;

/// Sends one round's plan. Gives the segment, if one has to stay until the readers are done.
type Publish = Box<dyn FnMut(&Work, u32) -> Result<Option<Shmem>>>;

/// Starts a contender's readers, and makes every connection.
pub fn start(contender: Contender, readers: u32, bytes: usize) -> Result<Trial<Work>> {
    let mut testbed = Testbed::new(readers)?;
    let reader = GridReader {
        contender,
        paths: testbed.scratch.clone(),
        index: 0,
        readers,
        bytes,
        address: None,
    };

    let set_up = match contender {
        Contender::Plancast => through_plancast,
        Contender::Futex | Contender::Arena => through_arena,
        Contender::Iceoryx2 => through_iceoryx,
        Contender::Segment | Contender::SegmentPolled => through_segments,
        Contender::Unix | Contender::UnixShare => through_unix_sockets,
        Contender::Tcp | Contender::TcpShare => through_tcp,
    };
    let publisher = Publisher {
        contender,
        publish: set_up(&mut testbed, reader)?,
        segment: None,
    };
    Ok(Trial::new(name_of(&contender), testbed, publisher))
}

fn through_plancast(testbed: &mut Testbed, reader: GridReader) -> Result<Publish> {
    // The default store, unless the plan would not fit in its arena.
    let size = (2 * reader.bytes as u64).max(32 << 20);
    let store = Store::options()
        .size(size)
        .create(reader.paths.path("store"))?;
    let writer = store.writer()?;
    testbed.start_readers(|index| reader.at(index))?;

    Ok(Box::new(move |work, round| {
        writer.publish(key(round), &work.plan, Keep::claims(work.readers), TIMEOUT)?;
        Ok(None)
    }))
}

fn through_arena(testbed: &mut Testbed, reader: GridReader) -> Result<Publish> {
    let board = Board::open(&reader.paths)?;
    let mut arena = match reader.contender {
        Contender::Futex => None,
        _ => Some(Arena::open(&reader.paths.path("arena"), reader.bytes)?),
    };
    testbed.start_readers(|index| reader.at(index))?;

    Ok(Box::new(move |work, round| {
        if let Some(arena) = &mut arena {
            arena.fill(&work.plan);
        }
        board.published.set_and_wake(round);
        Ok(None)
    }))
}

fn through_iceoryx(testbed: &mut Testbed, reader: GridReader) -> Result<Publish> {
    let peer = Peer::join(&reader.paths, reader.readers)?;
    let output = peer.output("plans", reader.bytes)?;
    let notifier = peer.notifier()?;

    testbed.start_readers(|index| reader.at(index))?;
    output.update_connections()?;
    notifier.update_connections()?;

    Ok(Box::new(move |work, _| {
        iceoryx::send(&output, &work.plan)?;
        notifier.notify()?;
        Ok(None)
    }))
}

fn through_segments(testbed: &mut Testbed, reader: GridReader) -> Result<Publish> {
    let board = Board::open(&reader.paths)?;
    testbed.start_readers(|index| reader.at(index))?;

    Ok(Box::new(move |work, round| {
        let mut segment = segment(&reader.paths, round).size(reader.bytes).create()?;
        segment.fill(&work.plan);
        match reader.contender {
            Contender::Segment => board.published.set_and_wake(round),
            _ => board.published.set(round),
        }
        Ok(Some(segment))
    }))
}

fn through_unix_sockets(testbed: &mut Testbed, reader: GridReader) -> Result<Publish> {
    let listener = UnixListener::bind(reader.paths.path("socket"))?;
    let streams = testbed.connect_readers(|index| reader.at(index), || Ok(listener.accept()?.0))?;

    for stream in &streams {
        stream.set_nonblocking(true)?;
    }
    Ok(scatter_over(streams, reader.contender))
}

fn through_tcp(testbed: &mut Testbed, mut reader: GridReader) -> Result<Publish> {
    let (listener, address) = sockets::listen()?;
    reader.address = Some(address);
    let streams =
        testbed.connect_readers(|index| reader.at(index), || sockets::accept(&listener))?;

    for stream in &streams {
        stream.set_nonblocking(true)?;
    }
    Ok(scatter_over(streams, reader.contender))
}

fn scatter_over<S: AsFd + 'static>(streams: Vec<S>, contender: Contender) -> Publish
where
    for<'s> &'s S: Write,
{
    Box::new(move |work, _| {
        sockets::scatter(&streams, |reader| {
            if contender.prunes() {
                &work.plan[share(work.plan.len(), reader as u32, work.readers)]
            } else {
                &work.plan
            }
        })?;
        Ok(None)
    })
}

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
