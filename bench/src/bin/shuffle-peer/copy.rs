//! The limit for a shuffle between two hosts: plain files and `sendfile`, with no checksum.
//!
//! The orders are `write LOCAL REMOTE`, which writes a file of each of those lengths, then `move`,
//! which reads the first while it exchanges the second with the other host, and then `remove`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::thread;

use crate::Result;

const BUFFER_BYTES: usize = 256 << 10;

pub fn run(dir: &Path, address: &str, other: &str, orders: Receiver<String>) -> Result<()> {
    fs::create_dir(dir)?;
    let local = &dir.join("local");
    let remote = &dir.join("remote");
    let listener = TcpListener::bind(address)?;
    println!("ready");

    for order in orders {
        match order.split(' ').collect::<Vec<_>>()[..] {
            ["write", local_bytes, remote_bytes] => {
                in_parallel(&[&|| write(local, local_bytes.parse()?), &|| {
                    write(remote, remote_bytes.parse()?)
                }])?
            }
            ["move"] => in_parallel(&[
                &|| send(remote, other),
                &|| read(listener.accept()?.0, fs::metadata(remote)?.len()),
                &|| read(File::open(local)?, fs::metadata(local)?.len()),
            ])?,
            ["remove"] => [local, remote].into_iter().try_for_each(fs::remove_file)?,
            _ => return Err(format!("unknown order {order:?}").into()),
        }
        println!("done");
    }
    Ok(())
}

fn in_parallel(jobs: &[&(dyn Fn() -> Result<()> + Sync)]) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = jobs.iter().map(|job| scope.spawn(job)).collect();
        for thread in threads {
            thread.join().map_err(|_| "a thread panicked")??;
        }
        Ok(())
    })
}

fn write(path: &Path, len: usize) -> Result<()> {
    let mut file = File::create(path)?;
    let buffer = vec![7; BUFFER_BYTES];
    for start in (0..len).step_by(BUFFER_BYTES) {
        file.write_all(&buffer[..BUFFER_BYTES.min(len - start)])?;
    }
    Ok(())
}

fn send(path: &Path, address: &str) -> Result<()> {
    let file = File::open(path)?;
    let socket = TcpStream::connect(address)?;
    while rustix::fs::sendfile(&socket, &file, None, 1 << 30).map_err(io::Error::from)? > 0 {}
    Ok(())
}

fn read(mut source: impl Read, expected: u64) -> Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut total = 0;
    while let count @ 1.. = source.read(&mut buffer)? {
        total += count as u64;
    }

    if total != expected {
        return Err(format!("{total} bytes were read, not {expected}").into());
    }
    Ok(())
}
