//! Shuffles across network namespaces, beside release 1e1137f and a plain copy of the same bytes.

mod contenders;

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::harness::network::Network;
use crate::harness::peers::Peers;
use crate::harness::trial::Effort;
use crate::report::{Bound, Cell, Report, Table, mebibytes, progress};
use contenders::{Cluster, Cost, PlainCopy, Shuffle};

const OLD: &str = "Release 1e1137f";

pub fn run(effort: Effort, report: &mut Report) -> Result<()> {
    if !Network::is_possible() {
        eprintln!("bench: skipping the shuffle part, which needs root, util-linux and iproute2");
        return Ok(());
    }
    progress("shuffle: building its processes");
    let peers = Peers::build("shuffle-peer")?;
    let repeats = effort.times(3) as usize;

    let small = Shuffle::dense(300, 1, 100);
    let times = race(
        report,
        &peers,
        small,
        repeats,
        "300 × 300, 100 bytes in each partition",
    )?;
    report.target(
        "A 300 × 300 shuffle of small partitions, against release 1e1137f",
        times.old.div_duration_f64(times.in_turn),
        "×",
        Bound::AtLeast(30.0),
    );

    let large = Shuffle::dense(64, 16, 64 << 10);
    let times = race(
        report,
        &peers,
        large,
        repeats,
        "4 GiB through 64 × 64, in batches of 64 KiB",
    )?;
    report.target(
        "The throughput of a 4 GiB shuffle, against a plain copy",
        100.0 * times.copy.div_duration_f64(times.in_turn),
        "%",
        Bound::AtLeast(70.0),
    );

    sparse(report, &peers, repeats)?;
    few_ports(report, &peers)
}

fn median<T: Ord>(values: impl IntoIterator<Item = T>) -> T {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort();
    values.swap_remove(values.len() / 2)
}

struct Medians {
    in_turn: Duration,
    old: Duration,
    copy: Duration,
}

/// Runs every contender on two hosts, in turns.
fn race(
    report: &Report,
    peers: &Peers,
    shuffle: Shuffle,
    repeats: usize,
    title: &str,
) -> Result<Medians> {
    progress(format_args!("shuffle: {title}"));
    let at_once = Shuffle {
        reads_at_once: true,
        ..shuffle
    };
    let mut today = Cluster::start(&peers.today, 2, &[])?;
    let mut copy = PlainCopy::start(&peers.today)?;

    let mut samples = Vec::new();
    for _ in 0..repeats {
        // It gets new machines each time, as it would run out of ports.
        let old = Cluster::start(&peers.old, 2, &[])?.measure(shuffle)?.time;
        samples.push([
            today.measure(shuffle)?.time,
            today.measure(at_once)?.time,
            old,
            copy.measure(shuffle.total_bytes())?,
        ]);
    }

    let mut table = Table::new(
        format!("A shuffle between two hosts: {title}"),
        &["Contender", "Median, ms", "Least", "Most", "MiB/s"],
    );
    let names = ["Fetcher::open", "Fetcher::read", OLD, "Plain copy"];
    let column = |contender: usize| samples.iter().map(move |sample| sample[contender]);
    for (contender, name) in names.into_iter().enumerate() {
        let time = median(column(contender));
        let times = [Some(time), column(contender).min(), column(contender).max()];
        let throughput = mebibytes(shuffle.total_bytes()) / time.as_secs_f64();
        let figures = times.into_iter().flatten().map(milliseconds);
        table.row(
            [name.into()]
                .into_iter()
                .chain(figures)
                .chain([throughput.into()]),
        );
    }
    report.print(&table)?;

    Ok(Medians {
        in_turn: median(column(0)),
        old: median(column(2)),
        copy: median(column(3)),
    })
}

fn milliseconds(time: Duration) -> Cell {
    (time.as_secs_f64() * 1e3).into()
}

/// Release 1e1137f is left out: it would need a file for each of 100 million pairs.
fn sparse(report: &mut Report, peers: &Peers, repeats: usize) -> Result<()> {
    progress("shuffle: 10,000 × 10,000");
    let mut cluster = Cluster::start(&peers.today, 4, &["--nofile=1024", "--data=268435456"])?;
    let of_width = |width| Shuffle {
        filled: 10,
        reads_at_once: true,
        ..Shuffle::dense(width, 1, 100)
    };

    // The first run also pays for connecting.
    cluster.measure(of_width(100))?;
    let mut samples = Vec::new();
    for _ in 0..repeats {
        samples.push([
            cluster.measure(of_width(1000))?,
            cluster.measure(of_width(10_000))?,
        ]);
    }

    let [narrow, wide] = [0, 1].map(|size| {
        let costs = || samples.iter().map(|sample| &sample[size]);
        Cost {
            time: median(costs().map(|cost| cost.time)),
            coordinator_cpu: median(costs().map(|cost| cost.coordinator_cpu)),
            coordinator_bytes: median(costs().map(|cost| cost.coordinator_bytes)),
        }
    });
    let mut table = Table::new(
        "A shuffle on four hosts, with ten partitions filled by each producer and 1,024 descriptors",
        &[
            "Tasks",
            "ms",
            "Coordinator's CPU, ms",
            "Coordinator's bytes",
        ],
    );
    for (name, cost) in [("1,000 × 1,000", &narrow), ("10,000 × 10,000", &wide)] {
        table.row([
            name.into(),
            milliseconds(cost.time),
            milliseconds(cost.coordinator_cpu),
            Cell::Count(cost.coordinator_bytes),
        ]);
    }

    report.target(
        "The most memory of any process, for 10,000 × 10,000",
        mebibytes(cluster.peak_bytes()?),
        " MiB",
        Bound::Below(256.0),
    );
    report.target(
        "The coordinator's CPU, for ten times the tasks on each side",
        wide.coordinator_cpu
            .div_duration_f64(narrow.coordinator_cpu),
        "×",
        Bound::AtMost(12.0),
    );
    report.target(
        "The coordinator's bytes, for ten times the tasks on each side",
        wide.coordinator_bytes as f64 / narrow.coordinator_bytes as f64,
        "×",
        Bound::AtMost(12.0),
    );
    report.print(&table)
}

fn few_ports(report: &mut Report, peers: &Peers) -> Result<()> {
    const SHUFFLES: u64 = 1000;
    progress("shuffle: 1,000 in a row");
    let mut table = Table::new(
        "1,000 shuffles of 32 × 32 in a row, between two hosts with 1,000 ports each",
        &["Contender", "Succeeded", "ms for each", "Then"],
    );

    for (name, peer) in [("Fetcher::open", &peers.today), (OLD, &peers.old)] {
        let mut cluster = Cluster::start(peer, 2, &[])?;
        for machine in &cluster.network.machines {
            machine.shell("echo 40000 40999 >/proc/sys/net/ipv4/ip_local_port_range")?;
        }

        let began = Instant::now();
        let mut succeeded = 0;
        let mut failure = String::new();
        while succeeded < SHUFFLES && failure.is_empty() {
            match cluster.try_run(Shuffle::dense(32, 1, 100))? {
                Ok(()) => succeeded += 1,
                Err(error) => failure = error,
            }
        }

        let tried = succeeded + u64::from(!failure.is_empty());
        let each = milliseconds(began.elapsed() / tried as u32);
        table.row([name.into(), Cell::Count(succeeded), each, failure.into()]);
        if name != OLD {
            let bound = Bound::AtLeast(SHUFFLES as f64);
            report.target(
                "Shuffles in a row with 1,000 ports",
                succeeded as f64,
                "",
                bound,
            );
        }
    }
    report.print(&table)
}
