//! Two spinning processes, each on its own core, bounce 64 bytes. One way is half a round trip.

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use plancast::{Deadline, Keep, Key, Reader, Store, Writer};
use serde::{Deserialize, Serialize};

use crate::Role;
use crate::grid::iceoryx::{self, Peer};
use crate::harness::board::Board;
use crate::harness::checksum;
use crate::harness::race::{Entrant, Sender, Team, race};
use crate::harness::scratch::Place;
use crate::options::Options;
use crate::report::{Bound, Report, Table, progress};

/// Round trips in one sample, so that reading the clock does not count.
const TRIPS: u64 = 500;
const BYTES: usize = 64;
const THIS_THREAD: Pid = Pid::from_raw(0);

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    progress("poll");
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let (Some(own_core), Some(core)) = (cores.next(), cores.next_back()) else {
        eprintln!("poll is left out: it needs two cores");
        return Ok(());
    };
    let enter = |name: &str, medium| -> Result<_> {
        let mut team = Team::new(1)?;
        let place = team.scratch.clone();
        let end = End::open(&place, medium, 0)?;
        team.recruit(
            |_| {
                Role::Poller(Poller {
                    place: place.clone(),
                    medium,
                    core,
                })
            },
            || Ok(()),
        )?;
        Ok(Entrant::new(name, team, end))
    };
    let mut entrants = [
        enter("plancast", Medium::StoreEachWay)?,
        enter("iceoryx2", Medium::Iceoryx2)?,
        enter("plancast, two writers on one store", Medium::OneStore)?,
    ];
    pin(own_core)?;
    let results = race(&mut entrants, &mut (), options.budget(1000))?;
    sched_setaffinity(THIS_THREAD, &allowed)?;

    let title = format!("One polling reader, 64 bytes, one way (means of {TRIPS} round trips)");
    let mut table = Table::new(title, &["Contender", "Median ns", "p99 ns"]);
    for (entrant, samples) in entrants.iter().zip(&results) {
        let one_way = |microseconds: f64| (microseconds * 1e3 / (2 * TRIPS) as f64).into();
        table.row([
            entrant.name().into(),
            one_way(samples.ready.median()),
            one_way(samples.ready.p99()),
        ]);
    }
    let ratio = results[0].ready.median() / results[1].ready.median();
    report.target(
        "One polling reader: plancast ÷ iceoryx2",
        ratio,
        "×",
        Bound::AtMost(1.0),
    );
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
    fn open(place: &Place, medium: Medium, side: u64) -> Result<Self> {
        if medium != Medium::Iceoryx2 {
            let open = |writer: u64| {
                let store = if medium == Medium::OneStore {
                    0
                } else {
                    writer
                };
                Store::options()
                    .prefault()
                    .open_or_create(place.path(format!("from-{store}")))
            };
            let (writer, reader) = (open(side)?.writer()?, open(1 - side)?.reader()?);
            return Ok(Self::Plancast {
                side,
                writer,
                reader,
            });
        }
        let peer = Peer::join(place, 1)?;
        let output = peer.output(&format!("from-{side}"), BYTES)?;
        Ok(Self::Iceoryx2(Box::new((
            output,
            peer.input(&format!("from-{}", 1 - side))?,
        ))))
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
                checksum(
                    reader
                        .wait_polling(key, Duration::ZERO, Deadline::NEVER)?
                        .bytes()?,
                )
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
        trips(round).try_for_each(|trip| self.put(trip).and_then(|()| self.take(trip)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Poller {
    place: Place,
    medium: Medium,
    core: usize,
}

impl Poller {
    pub fn play(self) -> Result<()> {
        pin(self.core)?;
        let (board, end) = (
            Board::open(&self.place)?,
            End::open(&self.place, self.medium, 1)?,
        );
        board.serve(|round| {
            trips(round).try_for_each(|trip| end.take(trip).and_then(|()| end.put(trip)))?;
            board.acknowledge(round.into());
            Ok(())
        })
    }
}
