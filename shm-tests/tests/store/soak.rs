//! Writers and readers under random kills and stops. `scripts/soak` runs it for longer.
//!
//! A supervisor keeps a crowd of forked workers going. Each makes some calls and then sets a
//! high-resolution timer to SIGKILL it, so that the kill lands on any instruction and not only where
//! the scheduler happened to leave it. After each batch the crowd dies out and the store must drain.
//! A worker that hangs sets no timer, so its batch is never reported, and the test gives up.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigEvent, SigevNotify, Signal, kill};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::time::ClockId;
use plancast::{Keep, Reader, Session, Store, View, Writer};
use shm_tests::*;

use crate::actors::tolerate;
use crate::probes::shared_counters;

const CROWD: usize = 6;
const BATCH: u64 = 500;
/// Only a plan this long is sure to go to the overflow.
const STORE_BYTES: u64 = 512 << 10;
const DEADLINE: Duration = Duration::from_millis(1);

// Indexes of the shared counters. Relaxed throughout: they order nothing.
const KEYS: usize = 0;
const VIEWS: usize = 1;
const OVERFLOW_VIEWS: usize = 2;
const STOPS: usize = 3;
type Tally = [AtomicU64; 4];

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[test]
fn random_kills_and_stops_cause_no_wrong_byte_no_hang_and_no_leak() -> Outcome {
    let kills = setting("PLANCAST_SOAK_KILLS", BATCH);
    let seed = setting("PLANCAST_SOAK_SEED", 1);
    let scene = Scene::with(
        small_store()
            .size(STORE_BYTES)
            .slots(32)
            .max_overflow(4 << 20),
    );
    let start = Instant::now();
    let supervisor = scene.spawn(supervise).with(&(kills, seed));
    let batches = (0..kills.div_ceil(BATCH)).map(|_| supervisor.recv::<[u64; 4]>());
    let tally = batches
        .reduce(|_, latest| latest)
        .ok_or("there must be at least one kill")?;
    supervisor.join();
    let counters = scene.store().stat()?.counters;
    println!(
        "seed {seed}: {kills} kills and {} stops in {:.0?}; {} entries published, {} views \
         verified ({} in the overflow), {} holds taken back from the dead",
        tally[STOPS],
        start.elapsed(),
        counters.published,
        tally[VIEWS],
        tally[OVERFLOW_VIEWS],
        counters.reclaimed,
    );
    assert!(
        tally[VIEWS] >= kills / 10,
        "the readers hardly got anything to verify"
    );
    Ok(())
}

fn supervise(me: &Child) -> Outcome {
    let (kills, seed): (u64, u64) = me.recv();
    let store = me.store();
    let tally = shared_counters();
    let mut dice = Dice(seed);

    for done in (0..kills).step_by(BATCH as usize) {
        run_batch(&store, tally, &mut dice, BATCH.min(kills - done))?;
        store.check(PATIENCE)?;
        let is_unclaimed = |entry: &plancast::EntryStat| entry.claims_left == 0;
        let left = store.stat()?.entries;
        assert!(
            !left.iter().any(is_unclaimed),
            "nothing should keep these: {left:#?}"
        );
        eventually("the rest expire", || {
            store.stat().unwrap().entries.is_empty()
        });
        assert_clean(&store);
        me.send(&tally.each_ref().map(|count| count.load(Relaxed)));
    }
    Ok(())
}

fn run_batch(store: &Store, tally: &Tally, dice: &mut Dice, mut unborn: u64) -> Outcome {
    let mut alive = 0;
    let mut stopped = VecDeque::new();
    while unborn > 0 || alive > 0 {
        while unborn > 0 && alive < CROWD {
            let dice = Dice(dice.below(u64::MAX));
            fork(|| live(store, tally, dice));
            unborn -= 1;
            alive += 1;
        }

        match waitpid(None, Some(WaitPidFlag::WUNTRACED))? {
            WaitStatus::Stopped(pid, _) => {
                tally[STOPS].fetch_add(1, Relaxed);
                stopped.push_back(pid);
            }
            WaitStatus::Signaled(pid, Signal::SIGKILL, _) => {
                alive -= 1;
                stopped.retain(|other| *other != pid);
            }
            other => panic!("a worker ended by itself: {other:?}"),
        }

        // A stop lasts for several other lives, but somebody must be left running.
        let is_due = stopped.len() > alive / 2 || dice.below(8) == 0;
        if is_due && let Some(pid) = stopped.pop_front() {
            kill(pid, Signal::SIGCONT)?;
        }
    }
    Ok(())
}

fn signal_soon(signal: Signal, dice: &mut Dice) -> nix::Result<()> {
    let event = SigEvent::new(SigevNotify::SigevSignal {
        signal,
        si_value: 0,
    });
    let delay = Duration::from_nanos(1 + dice.below(400_000));
    let mut timer = std::mem::ManuallyDrop::new(Timer::new(ClockId::CLOCK_MONOTONIC, event)?);
    timer.set(
        Expiration::OneShot(delay.into()),
        TimerSetTimeFlags::empty(),
    )
}

/// One worker's life, which only its own timer ends.
fn live(store: &Store, tally: &Tally, mut dice: Dice) -> Outcome {
    let longest = if dice.below(50) == 0 { 200 } else { 16 };
    let kill_at = dice.below(longest);
    let stop_at = dice.below(2 * longest);

    // Of every four calls, this many are a writer's.
    let writes = [0, 1, 2, 4][dice.below(4) as usize];
    let mut writer = None;
    let mut reader = None;
    let mut views = VecDeque::new();

    for call in 0.. {
        if call == kill_at {
            signal_soon(Signal::SIGKILL, &mut dice)?;
        } else if call == stop_at {
            signal_soon(Signal::SIGSTOP, &mut dice)?;
        }

        if dice.below(4) < writes {
            if writer.is_none() {
                writer = tolerate(store.writer());
            }
            if let Some(writer) = &writer {
                write(writer, tally, &mut dice);
            }
        } else {
            if reader.is_none() {
                reader = tolerate(store.named_reader(dice.below(2) as u32));
            }
            views.extend(
                reader
                    .as_ref()
                    .and_then(|reader| read(reader, tally, &mut dice)),
            );
        }

        while views.len() as u64 > dice.below(4) {
            verify(&views.pop_front().unwrap());
        }

        match dice.below(64) {
            0 => {
                writer = None;
                reader = None;
            }
            1 => drop(store.stat()?),
            2 => drop(reader.as_ref().map(Reader::doorbell).transpose()?),
            _ => {}
        }
    }
    Ok(())
}

/// One of the last few keys, or the next.
fn recent(tally: &Tally, dice: &mut Dice) -> plancast::Key {
    key(tally[KEYS].load(Relaxed).saturating_sub(dice.below(12)))
}

fn write(writer: &Writer, tally: &Tally, dice: &mut Dice) {
    let len = match dice.below(40) {
        0 => STORE_BYTES + dice.below(100_000),
        1..8 => dice.below(60_000),
        _ => dice.below(4_000),
    };

    let keep = match dice.below(8) {
        0 => Keep::lease(),
        1 => Keep::named([0, 1]),
        _ => Keep::claims(1 + dice.below(2) as u32),
    };

    let keep = keep
        .ttl(Duration::from_millis(dice.below(30)))
        .wait_for_space();
    let old = recent(tally, dice);

    tolerate(match dice.below(24) {
        0 => writer.cancel(old, "soak", DEADLINE),
        1 => writer.revoke(old, None).map(drop),
        2 => writer.end_lease(old).map(drop),
        3 => writer.reserve(old, len as usize, keep, DEADLINE).map(drop),
        4 => writer.own_session(Session::new(1)),
        _ => {
            let key = key(tally[KEYS].fetch_add(1, Relaxed));
            writer.publish(key, &content(key, len as usize), keep, DEADLINE)
        }
    });
}

fn read(reader: &Reader, tally: &Tally, dice: &mut Dice) -> Option<View> {
    let key = recent(tally, dice);
    let view = match dice.below(4) {
        0 => tolerate(reader.wait(key, DEADLINE))?,
        _ => tolerate(reader.try_view(key))??,
    };
    tally[OVERFLOW_VIEWS].fetch_add((verify(&view) as u64 >= STORE_BYTES).into(), Relaxed);
    tally[VIEWS].fetch_add(1, Relaxed);
    Some(view)
}
