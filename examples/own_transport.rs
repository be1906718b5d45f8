//! plancast over a connection that the engine already has, with no socket or thread of plancast's.
//!
//! The engine's "connection" is a pair of channels, and plancast's bytes are one kind of message
//! on it. `cargo run --example own_transport --features dispatch`

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use plancast::{Coordinator, Keep, Plan, Round, Service, Store};

const TIMEOUT: Duration = Duration::from_secs(10);

enum Message {
    Plancast(Vec<u8>),
    /// The engine's own traffic: it tells its workers itself which key to read.
    Execute(plancast::Key),
    Rows(String),
}

type Error = Box<dyn std::error::Error + Send + Sync>;

/// The engine's process on a host. One with inboxes would also poll `service.doorbell()`.
fn host(
    store: &Store,
    incoming: &Receiver<Message>,
    outgoing: &Sender<Message>,
) -> Result<(), Error> {
    let mut service = Service::builder().build(store)?;
    let peer = service.connect();
    loop {
        let until_next_step = service.step()?;
        let mut bytes = Vec::new();
        while service.transmit(peer, &mut bytes)? != 0 {
            outgoing.send(Message::Plancast(std::mem::take(&mut bytes)))?;
        }

        match incoming.recv_timeout(until_next_step) {
            Ok(Message::Plancast(bytes)) => service.receive(peer, &bytes)?,
            Ok(Message::Execute(key)) => {
                let view = store.reader()?.wait(key, TIMEOUT)?;
                let plan = String::from_utf8_lossy(view.bytes()?);
                outgoing.send(Message::Rows(format!("ran `{plan}`")))?;
            }
            Ok(Message::Rows(_)) | Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

fn main() -> Result<(), Error> {
    let dir = tempfile::tempdir_in("/dev/shm")?;
    let store = Store::options()
        .size(1 << 20)
        .create(dir.path().join("store"))?;

    let (to_host, from_coordinator) = channel();
    let (to_coordinator, from_host) = channel();
    let hosts_store = store.clone();
    let host = std::thread::spawn(move || host(&hosts_store, &from_coordinator, &to_coordinator));

    let coordinator = Coordinator::builder().threadless().build()?;
    let link = coordinator.link("segment host 1")?;
    let key = coordinator.key(7, 1, 0);
    let round = Round::new(key).readers(link.host(), Keep::claims(1));
    let query = coordinator.dispatch(&Plan::new("select 42")?, round, TIMEOUT)?;

    let mut notified = false;
    let rows = loop {
        let mut bytes = Vec::new();
        while link.transmit(&mut bytes)? != 0 {
            to_host.send(Message::Plancast(std::mem::take(&mut bytes)))?;
        }

        // The query is done once the host has published the plan, and then its reader is told.
        if !notified && query.wait_done(Duration::ZERO)? {
            to_host.send(Message::Execute(key))?;
            notified = true;
        }

        match from_host.recv_timeout(TIMEOUT)? {
            Message::Plancast(bytes) => link.receive(&bytes)?,
            Message::Rows(rows) => break rows,
            Message::Execute(_) => {}
        }
    };

    query.wait()?;
    println!("{rows}");
    assert_eq!(rows, "ran `select 42`");

    drop(to_host);
    host.join().expect("the host panicked")?;
    assert!(store.stat()?.entries.is_empty());
    Ok(())
}
