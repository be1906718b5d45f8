//! One process of a cluster: a coordinator, a writer, a worker or a keyed reader.
//!
//! `scripts/test-releases` compiles this against each release, so it may use only what the oldest
//! has made public. It takes its cues from standard input, and reports what it sees on standard
//! output, a line for each. The test that started it judges those lines.

mod coordinator;
mod job;
mod worker;

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use plancast::{Credentials, Key, Server, Service, Store};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The round for keyed readers. It has no origin, so that they can wait before it is dispatched.
const READERS_KEY: Key = Key::new(2, 1, 0);

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();

    match arguments[..] {
        ["coordinator", first, second] => coordinator::run([first, second], cues()),
        ["writer", store] => serve(store, cues()),
        ["worker", store, id] => worker::run(store, id.parse()?, cues()),
        ["reader", store] => read(store),
        ["check", store] => check(store),
        _ => Err(format!("unknown arguments {arguments:?}; run scripts/test-releases").into()),
    }
}

/// The lines of standard input. The process ends with them, so it cannot outlive its test.
fn cues() -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(std::io::Result::ok) {
            let _ = sender.send(line);
        }
        std::process::exit(0)
    });
    receiver
}

fn credentials() -> plancast::Result<Credentials> {
    Credentials::new().token(b"the cluster's token")
}

/// Creates the store, prints its address, and serves until it is cued to drain.
fn serve(store: &str, cues: Receiver<String>) -> Result<()> {
    let options = Store::options().size(1 << 20).entries(256).slots(64);
    let service = Service::builder()
        .mailbox_dir(format!("{store}.mail"))
        .build(&options.create(store)?)?;
    let server = Server::builder()
        .credentials(credentials()?)
        .bind(service, "127.0.0.1:0")?;
    println!("{}", server.address());

    let handle = server.handle();
    std::thread::spawn(move || {
        if cues.recv().is_ok() {
            handle.drain();
        }
    });
    server.run()?;
    println!("drained");
    Ok(())
}

fn read(store: &str) -> Result<()> {
    let reader = Store::open(store)?.reader()?;
    println!("ready");

    let view = reader.wait(READERS_KEY, TIMEOUT)?;
    let plan = str::from_utf8(view.plan()?.common()?.bytes())?;
    let params = str::from_utf8(view.round()?.params()?.bytes())?;
    println!("{plan} with {params}");
    Ok(())
}

/// Judges a store as this release's `plancast check` and `plancast stat` would.
fn check(store: &str) -> Result<()> {
    let store = Store::open(store)?;
    store.check(TIMEOUT)?;

    let stat = store.stat()?;
    println!("{} entries, {} bytes", stat.entries.len(), stat.used_bytes);
    Ok(())
}
