//! Kill at every step: `scripts/test-crash-points`.
//!
//! A dry run of each tour shows which crash points it passes, and how often. Then, for each of
//! those, a new victim takes the tour in a new store and is killed there; another is stopped there
//! and later resumed. A witness uses the store throughout.

mod common;
mod source;
mod tasks;
mod tours;
mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use libc::{SIGKILL, SIGSTOP};
use plancast::crash;
use shm_tests::*;

use common::{ENTRIES, MAX_OVERFLOW, MAX_PLAN, STORE_BYTES};
use tours::TOURS;
use witness::Witness;

/// Of a point that a tour passes many times, this many passes are tried, from first to last.
const PASSES_TRIED: u32 = 6;
/// Much of a trial is spent waiting.
const THREADS: usize = 4;

#[derive(Debug)]
struct Trial {
    tour: usize,
    point: String,
    signal: i32,
    passes: u32,
}

impl Trial {
    /// Returns `None` if the fault struck, and otherwise the points that the victim passed.
    fn run(&self) -> Result<Option<Vec<String>>, Panics> {
        let options = small_store().size(STORE_BYTES).entries(ENTRIES).slots(16);
        let scene = Scene::with(options.max_plan(MAX_PLAN).max_overflow(MAX_OVERFLOW));
        let mut witness = Witness::new(&scene)?;
        let tour = &TOURS[self.tour];
        let store = scene.store();
        let trial = Arc::new(());

        let partner = tour.partner.map(|partner| {
            // A panic here drops `trial` too, and so ends the partner.
            let store = store.clone();
            let trial = Arc::downgrade(&trial);
            std::thread::spawn(move || partner(&store, &|| trial.strong_count() == 0).unwrap())
        });

        let victim = scene.spawn(|me| {
            let (tour, point, signal, passes): (usize, String, _, _) = me.recv();
            (TOURS[tour].victim)(&me.store(), &|| crash::arm(&point, signal, passes))?;
            me.send(&crash::disarm());
            Ok(())
        });

        victim.send(&(self.tour, &self.point, self.signal, self.passes));
        eventually("the victim halts", || {
            victim.status().is_some() || victim.state() == Some('T')
        });

        let is_stopped = victim.status().is_none();
        let struck = is_stopped || victim.ended() == 128 + SIGKILL;

        witness.during(is_stopped)?;
        // The victim may have been creating or removing this one.
        small_store()
            .size(STORE_BYTES)
            .open_or_create(scene.dir().join("second"))?;
        if is_stopped {
            victim.resume();
            victim.join();
        }

        if let Some(partner) = partner {
            (tour.victim)(&store, &|| ()).unwrap();
            drop(trial);
            partner.join().unwrap();
        }

        witness.after()?;
        if struck {
            Ok(None)
        } else {
            Ok(Some(victim.recv()))
        }
    }

    /// Runs it in a thread of its own, whose name says which trial a failure is in.
    fn strikes(&self) -> Option<bool> {
        let name = format!("{} tour, {self:?}", TOURS[self.tour].name);
        // Whose turn it is to sweep depends on the clock, so a victim can miss its point.
        let run = || (0..3).any(|_| self.run().unwrap().is_none());
        std::thread::scope(|scope| {
            std::thread::Builder::new()
                .name(name)
                .spawn_scoped(scope, run)
                .unwrap()
                .join()
                .ok()
        })
    }
}

fn plan_trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for tour in 0..TOURS.len() {
        let dry_run = Trial {
            tour,
            point: String::new(),
            signal: 0,
            passes: 0,
        };

        let mut counts = BTreeMap::<String, u32>::new();
        for point in dry_run.run().unwrap().unwrap() {
            *counts.entry(point).or_default() += 1;
        }

        for (point, count) in counts {
            let spread = |step| step * (count - 1) / (PASSES_TRIED - 1);
            for passes in (0..PASSES_TRIED).map(spread).collect::<BTreeSet<_>>() {
                let trial = |signal| Trial {
                    tour,
                    point: point.clone(),
                    signal,
                    passes,
                };
                trials.extend([SIGKILL, SIGSTOP].map(trial));
            }
        }
    }
    trials
}

#[test]
fn a_kill_or_a_stop_at_any_crash_point_harms_nobody_else() {
    let only = std::env::var("PLANCAST_CRASH_POINT").unwrap_or_default();
    let names: Vec<_> = source::names()
        .into_iter()
        .filter(|name| name.starts_with(&only))
        .collect();
    assert!(
        !names.is_empty(),
        "no crash point's name starts with {only:?}"
    );

    let trials = Mutex::new(
        plan_trials()
            .into_iter()
            .filter(|trial| names.contains(&trial.point)),
    );
    let next = || trials.lock().unwrap().next();

    let work = || {
        std::iter::from_fn(next)
            .map(|trial| (trial.strikes(), trial))
            .collect()
    };

    let results: Vec<(Option<bool>, Trial)> = std::thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(work));
        threads
            .into_iter()
            .flat_map(|thread| -> Vec<_> { thread.join().unwrap() })
            .collect()
    });

    let with = |wanted| {
        results
            .iter()
            .filter(move |(result, _)| *result == wanted)
            .map(|it| &it.1)
    };

    let failed: Vec<_> = with(None).map(|trial| format!("{trial:?}")).collect();
    assert!(failed.is_empty(), "these trials failed: {failed:#?}");
    for signal in [SIGKILL, SIGSTOP] {
        let struck =
            |name: &String| with(Some(true)).any(|t| t.point == *name && t.signal == signal);
        let missed: Vec<_> = names.iter().filter(|name| !struck(name)).collect();
        assert!(
            missed.is_empty(),
            "signal {signal} never struck at {missed:?}; extend a tour"
        );
    }

    println!(
        "{} crash points, {} kills and stops",
        names.len(),
        with(Some(true)).count()
    );
}
