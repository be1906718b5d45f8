//! Shuffles between two hosts, beside the same bytes in plain files, copied with `sendfile`.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::cluster::Hosts;
use super::exchange::Shuffle;
use super::probe;
use super::worker::Job;
use crate::harness::network::{Machine, Network};
use crate::harness::samples::Series;
use crate::harness::scratch::Scratch;
use crate::harness::trial::Effort;
use crate::harness::{KIB, sockets};
use crate::report::{Cell, Report, Table, mebibytes, progress};

const WORKERS_PER_HOST: u32 = 2;
const COPY_BUFFER_BYTES: usize = 256 * KIB;
/// Lets the writers remove a shuffle's files, so that they slow nothing else.
const REST: Duration = Duration::from_secs(2);

pub fn run(effort: Effort, report: &Report) -> Result<()> {
    let network = Network::new(2)?;
    let hosts = Hosts::on(network.hosts(), WORKERS_PER_HOST, Job::Shuffle)?;
    let cluster = network.coordinator().run(|| hosts.join())?;

    let mut table = Table::new(
        "A shuffle between two hosts",
        &[
            "Shuffle",
            "MiB",
            "plancast ms",
            "Plain copy ms",
            "Throughput",
        ],
    );
    let shuffles = [
        Shuffle::dense(effort.size(300, 20), 1, 100),
        Shuffle::dense(effort.size(64, 4), 16, 64 * KIB),
    ];

    let mut query = 0;
    for shuffle in shuffles {
        let name = format!("{0} × {0}", shuffle.width);
        let [mut ours, mut copy] = <[Series; 2]>::default();
        for _ in 0..effort.times(3) {
            progress(format_args!("shuffle: {name}"));
            query += 1;
            settle(effort, shuffle.total_bytes())?;
            let began = Instant::now();
            network
                .coordinator()
                .run(|| probe::shuffle(&cluster, shuffle, query))?;
            ours.push(began.elapsed());

            settle(effort, shuffle.total_bytes())?;
            copy.push(plain_copy(network.hosts(), shuffle.total_bytes())?);
        }

        table.row([
            name.into(),
            mebibytes(shuffle.total_bytes()).into(),
            (ours.median() / 1e3).into(),
            (copy.median() / 1e3).into(),
            Cell::Number(100.0 * copy.median() / ours.median(), "%"),
        ]);
    }
    report.print(&table)
}

/// Gives each contender the same start. A virtual machine may hand memory that has been free for a
/// moment back to its host, and whoever touches it next would take half as long again.
fn settle(effort: Effort, total_bytes: u64) -> Result<()> {
    thread::sleep(effort.size(REST, Duration::ZERO));
    let scratch = Scratch::new()?;
    write(&scratch.on_disk("warm"), total_bytes)
}

type Step<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// As in a shuffle, each host writes half of the bytes, and half of those are for the other host.
/// Nothing is checksummed.
fn plain_copy(machines: &[Machine], total_bytes: u64) -> Result<Duration> {
    let len = total_bytes / 4;
    let scratch = Scratch::new()?;
    let path = |host: usize, whose: &str| scratch.on_disk(format_args!("{host}-{whose}"));
    let listen = |machine: &Machine| machine.run(|| sockets::listen_on(&machine.ip));
    let listeners = [listen(&machines[0])?, listen(&machines[1])?];

    let mut writes = Vec::<Step>::new();
    let mut moves = Vec::<Step>::new();
    for (host, machine) in machines.iter().enumerate() {
        let listener = &listeners[host].0;
        let other = listeners[1 - host].1;
        writes.push(Box::new(move || write(&path(host, "local"), len)));
        writes.push(Box::new(move || write(&path(host, "remote"), len)));
        moves.push(Box::new(move || {
            read(File::open(path(host, "local"))?, len)
        }));
        moves.push(Box::new(move || {
            machine.run(|| send(&path(host, "remote"), other))
        }));
        moves.push(Box::new(move || receive(listener, len)));
    }

    let began = Instant::now();
    in_parallel(writes)?;
    in_parallel(moves)?;
    Ok(began.elapsed())
}

fn in_parallel(steps: Vec<Step>) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = steps.into_iter().map(|step| scope.spawn(step)).collect();
        for thread in threads {
            thread.join().map_err(|_| anyhow!("a copy panicked"))??;
        }
        Ok(())
    })
}

fn write(path: &Path, len: u64) -> Result<()> {
    let mut file = File::create(path)?;
    let buffer = vec![7; COPY_BUFFER_BYTES];
    for start in (0..len as usize).step_by(COPY_BUFFER_BYTES) {
        file.write_all(&buffer[..COPY_BUFFER_BYTES.min(len as usize - start)])?;
    }
    Ok(())
}

fn send(path: &Path, address: SocketAddr) -> Result<()> {
    let file = File::open(path)?;
    let socket = TcpStream::connect(address)?;
    while rustix::fs::sendfile(&socket, &file, None, 1 << 30)? > 0 {}
    Ok(())
}

fn receive(listener: &TcpListener, len: u64) -> Result<()> {
    read(listener.accept()?.0, len)
}

fn read(mut source: impl Read, len: u64) -> Result<()> {
    let mut buffer = vec![0; COPY_BUFFER_BYTES];
    let mut total = 0;
    while let count @ 1.. = source.read(&mut buffer)? {
        total += count as u64;
    }
    ensure!(total == len, "{total} bytes were read, not {len}");
    Ok(())
}
