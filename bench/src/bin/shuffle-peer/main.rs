//! One process of the benchmark's shuffle part.
//!
//! `scripts/build-bench-peers` compiles this against today's library and against release 1e1137f.
//! It takes a line for each order on standard input, answers each with a line, and ends with its
//! input.

mod coordinator;
mod copy;
mod shape;
mod worker;

use std::sync::mpsc::{self, Receiver};

use plancast::{Credentials, Server, Service, Store};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let orders = orders();

    match arguments[..] {
        ["writer", store, mailboxes, address] => serve(store, mailboxes, address),
        ["worker", store, id] => worker::run(store, id.parse()?),
        ["coordinator", workers, ref hosts @ ..] => {
            coordinator::run(workers.parse()?, hosts, orders)
        }
        ["copier", dir, address, other] => copy::run(dir.as_ref(), address, other, orders),
        _ => Err(format!("unknown arguments {arguments:?}; run scripts/bench shuffle").into()),
    }
}

fn orders() -> Receiver<String> {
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
    let credentials = Credentials::new().token(b"the benchmark's token")?;
    Ok(credentials.allow_plaintext())
}

fn serve(store: &str, mailboxes: &str, address: &str) -> Result<()> {
    let store = Store::options().create(store)?;
    let service = Service::builder().mailbox_dir(mailboxes).build(&store)?;
    let server = Server::builder()
        .credentials(credentials()?)
        .bind(service, address)?;
    println!("ready");
    Ok(server.run()?)
}
