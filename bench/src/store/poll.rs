//! Two spinning processes, each on its own core, bounce 64 bytes. One way is half a round trip.

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use plancast::{Deadline, Keep, Key, Reader, Store, Writer};
use serde::{Deserialize, Serialize};

use crate::grid::iceoryx::{self, Peer};
use crate::harness::board::Board;
use crate::harness::checksum;
use crate::harness::processes::Role;
use crate::harness::scratch::Paths;
use crate::harness::trial::{Effort, Sender, Testbed, Trial, interleave};
use crate::report::{Bound, Report, Table, progress};

/// Round trips in one sample, so that reading the clock does not count.
const TRIPS: u64 = 500;
const BYTES: usize = 64;
const THIS_THREAD: Pid = Pid::from_raw(0);

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    progress("poll");
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let (Some(own_core), Some(core)) = (cores.next(), cores.next_back()) else {
        eprintln!("poll is left out: it needs two cores");
        return Ok(());
    };

    let start = |name: &str, medium| -> Result<_> {
        let mut testbed = Testbed::new(1)?;
        let paths = testbed.scratch.clone();
        let end = End::open(&paths, medium, 0)?;
        testbed.start_readers(|_| Poller {
            paths: paths.clone(),
            medium,
            core,
        })?;
        Ok(Trial::new(name, testbed, end))
    };
    let mut trials = [
        start("plancast", Medium::StoreEachWay)?,
        start("iceoryx2", Medium::Iceoryx2)?,
        start("plancast, two writers on one store", Medium::OneStore)?,
    ];

    pin(own_core)?;
    let results = interleave(&mut trials, &mut (), effort.budget(1000))?;
    sched_setaffinity(THIS_THREAD, &allowed)?;

    let title = format!("One polling reader, 64 bytes, one way (means of {TRIPS} round trips)");
    let mut table = Table::new(title, &["Contender", "Median ns", "p99 ns"]);
    for (trial, samples) in trials.iter().zip(&results) {
        let one_way = |microseconds: f64| (microseconds * 1e3 / (2 * TRIPS) as f64).into();
        table.row([
            trial.name().into(),
            one_way(samples.ready.median()),
            one_way(samples.ready.p99()),
        ]);
    }

    let measure = "One polling reader: plancast ÷ iceoryx2";
    let ratio = results[0].ready.median() / results[1].ready.median();
    report.ratio_target(measure, ratio, Bound::AtMost(1.0));
    report.print(&table)
}

fn pin(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core)?;
    Ok(sched_setaffinity(THIS_THREAD, &set)?)
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Medium {
    /// One writer and one reader on each, as on each of iceoryx2's two topics.
    StoreEachWay,
    /// The two sides also take turns at the writers' lock and the allocator.
    OneStore,
    Iceoryx2,
}

enum End {
    Plancast {
        side: u64,
        writer: Writer,
        reader: Reader,
    },
    Iceoryx2(Box<(iceoryx::Output, iceoryx::Input)>),
}

impl End {
    fn open(paths: &Paths, medium: Medium, side: u64) -> Result<Self> {
        let own_topic = format!("from-{side}");
        let other_topic = format!("from-{}", 1 - side);

        if medium == Medium::Iceoryx2 {
            let peer = Peer::join(paths, 1)?;
            let output = peer.output(&own_topic, BYTES)?;
            let input = peer.input(&other_topic)?;
            return Ok(Self::Iceoryx2(Box::new((output, input))));
        }

        let open = |topic: &str| {
            let name = match medium {
                Medium::OneStore => "both",
                _ => topic,
            };
            Store::options().prefault().open_or_create(paths.path(name))
        };
        Ok(Self::Plancast {
            side,
            writer: open(&own_topic)?.writer()?,
            reader: open(&other_topic)?.reader()?,
        })
    }

    fn put(&self, trip: u64) -> Result<()> {
        let mut message = [0; BYTES];
        message[..8].copy_from_slice(&trip.to_le_bytes());
        match self {
            Self::Plancast { side, writer, .. } => {
                let key = Key::new(*side, trip, 0);
                Ok(writer.publish(key, &message, Keep::claims(1), Deadline::NEVER)?)
            }
            Self::Iceoryx2(ports) => iceoryx::send(&ports.0, &message),
        }
    }

    /// Spins with no deadline, as iceoryx2's `receive` has none.
    fn take(&self, trip: u64) -> Result<()> {
        let sum = match self {
            Self::Plancast { side, reader, .. } => {
                let key = Key::new(1 - side, trip, 0);
                let view = reader.wait_polling(key, Duration::ZERO, Deadline::NEVER)?;
                checksum(view.bytes()?)
            }
            Self::Iceoryx2(ports) => loop {
                if let Some(sample) = ports.1.receive()? {
                    break checksum(sample.payload());
                }
            },
        };
        ensure!(sum == trip, "got message {sum} in place of {trip}");
        Ok(())
    }
}

fn trips(round: u32) -> std::ops::Range<u64> {
    u64::from(round) * TRIPS..u64::from(round + 1) * TRIPS
}

impl Sender<()> for End {
    fn prepare(&mut self, (): &mut (), round: u32) -> Result<u64> {
        Ok(round.into())
    }

    fn send(&mut self, (): &(), round: u32) -> Result<()> {
        for trip in trips(round) {
            self.put(trip)?;
            self.take(trip)?;
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Poller {
    paths: Paths,
    medium: Medium,
    core: usize,
}

impl Role for Poller {
    fn run(self) -> Result<()> {
        pin(self.core)?;
        let board = Board::open(&self.paths)?;
        let end = End::open(&self.paths, self.medium, 1)?;

        board.serve(|round| {
            for trip in trips(round) {
                end.take(trip)?;
                end.put(trip)?;
            }
            board.acknowledge(round.into());
            Ok(())
        })
    }
}
