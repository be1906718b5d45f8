//! What 256 waiters cost while nothing happens, and while other keys are published.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use plancast::{Keep, Key};

use super::memory::Holders;
use crate::dispatch::cluster::Cluster;
use crate::dispatch::worker::Job;
use crate::harness::processes::{Processes, status};
use crate::harness::trial::PAUSE;
use crate::harness::{TIMEOUT, noise};
use crate::report::{Bound, Cell, Report, Table, progress};

const WAITERS: u32 = 256;
const WINDOW: Duration = Duration::from_secs(2);

pub fn run(report: &mut Report) -> Result<()> {
    progress("idle");
    let rest = || {
        std::thread::sleep(WINDOW);
        Ok(())
    };

    let on_inboxes = {
        let (testbed, _cluster) = Cluster::start(1, WAITERS, Job::Touch)?;
        watch(&testbed.processes, rest)?
    };

    let waiters = Holders::start(WAITERS, |index| index)?;
    let on_keys = watch(&waiters.testbed.processes, rest)?;

    let reader = waiters.store.reader()?;
    let mut publishes = 0;
    let among_others = watch(&waiters.testbed.processes, || {
        publishes += 1;
        let key = Key::new(WAITERS.into(), publishes, 0);
        waiters
            .writer
            .publish(key, "another plan", Keep::claims(1), TIMEOUT)?;
        reader
            .try_view(key)?
            .context("a published key was not found")?;
        // Whoever was woken has to sleep again before the next wake-up can be counted.
        std::thread::sleep(PAUSE);
        Ok(())
    })?;

    // They were waiting all along only if they answer now.
    waiters.deliver(WAITERS, &noise(64))?;

    let mut table = Table::new(
        "256 waiting processes",
        &["Waiting", "CPU, of one core", "Wake-ups per second"],
    );
    for (name, usage) in [
        ("On inboxes, with their writer", &on_inboxes),
        ("On keys", &on_keys),
        ("On keys, while others are published", &among_others),
    ] {
        table.row([
            name.into(),
            Cell::Number(usage.cpu_percent, "%"),
            usage.wakes_per_second.into(),
        ]);
    }

    for (who, usage) in [("waiters on keys", &on_keys), ("workers", &on_inboxes)] {
        let measure = format!("CPU of 256 idle {who}");
        report.target(measure, usage.cpu_percent, "%", Bound::Below(2.0));
    }

    let extra = (among_others.wakes_per_second - on_keys.wakes_per_second).max(0.0);
    let per_publish = extra * WINDOW.as_secs_f64() / publishes as f64;
    // The table has at least one bucket per entry.
    let collisions = f64::from(WAITERS) / waiters.store.stat()?.entry_capacity as f64;
    let measure = "Waiters woken by a publish of another key (the bound is bucket collisions)";
    report.target(measure, per_publish, "", Bound::AtMost(collisions));
    report.print(&table)
}

struct Usage {
    cpu_percent: f64,
    wakes_per_second: f64,
}

/// Repeats `step` for a window of time.
fn watch(processes: &Processes, mut step: impl FnMut() -> Result<()>) -> Result<Usage> {
    let sleeps = || -> Result<u64> {
        let of = |pid| status(pid, "voluntary_ctxt_switches");
        processes.pids().map(of).sum()
    };
    let sleeps_before = sleeps()?;
    let cpu_before = processes.cpu()?;

    let start = Instant::now();
    while start.elapsed() < WINDOW {
        step()?;
    }

    let cpu = processes.cpu()? - cpu_before;
    let seconds = start.elapsed().as_secs_f64();
    Ok(Usage {
        cpu_percent: cpu.as_secs_f64() / seconds * 100.0,
        wakes_per_second: (sleeps()? - sleeps_before) as f64 / seconds,
    })
}
