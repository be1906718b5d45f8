//! One process of the benchmark's measurement of many sessions.
//!
//! `scripts/build-bench-peers` compiles this against today's library and against release 1e1137f.
//! It says when it is ready, and ends with its standard input. The coordinator takes a time in
//! milliseconds on each line, runs queries for that long, and answers with their number.

use std::ops::Range;
use std::time::{Duration, Instant};

use plancast::{
    Coordinator, Credentials, Deadline, Host, Plan, Round, Server, Service, StageId, Store,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const STAGE_BYTES: usize = 2 << 10;
const TIMEOUT: Duration = Duration::from_secs(600);

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();

    match arguments[..] {
        ["writer", store] => serve(store),
        ["worker", store, id] => work(store, id.parse()?),
        ["coordinator", _, address, sessions, workers] => {
            coordinate(address, sessions.parse()?, workers.parse()?)
        }
        _ => Err(format!("unknown arguments {arguments:?}; run scripts/bench cluster").into()),
    }
}

fn end_with_input() {
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0)
    });
}

fn credentials() -> plancast::Result<Credentials> {
    Credentials::new().token(b"the benchmark's token")
}

fn serve(store: &str) -> Result<()> {
    end_with_input();
    let service = Service::builder().build(&Store::options().create(store)?)?;
    let server = Server::builder()
        .credentials(credentials()?)
        .bind(service, "127.0.0.1:0")?;

    println!("ready\n{}", server.address());
    Ok(server.run()?)
}

/// Returns each round's parameter, and the first byte of its stage.
fn work(store: &str, id: u32) -> Result<()> {
    end_with_input();
    let mut inbox = Store::open(store)?.inbox(id)?;
    println!("ready");

    loop {
        let task = inbox.next(Deadline::NEVER)?;
        let mut answer = [task.payload()?.bytes()[0]; 9];
        answer[..8].copy_from_slice(task.params()?.bytes());
        task.succeed(&answer)?;
    }
}

fn coordinate(address: &str, sessions: u32, workers_each: u32) -> Result<()> {
    let coordinator = Coordinator::builder().credentials(credentials()?).build()?;
    let host = coordinator.host(address)?;
    let mut sessions = (0..sessions)
        .map(|number| Session::new(number, workers_each))
        .collect::<Result<Vec<_>>>()?;
    println!("ready");

    for line in std::io::stdin().lines() {
        let end = Instant::now() + Duration::from_millis(line?.parse()?);
        let queries = std::thread::scope(|scope| -> Result<u64> {
            let mut threads = Vec::new();
            for session in &mut sessions {
                threads.push(scope.spawn(|| session.run_until(&coordinator, host, end)));
            }

            let mut queries = 0;
            for thread in threads {
                queries += thread.join().map_err(|_| "a session panicked")??;
            }
            Ok(queries)
        })?;
        println!("{queries}");
    }
    Ok(())
}

/// A prepared plan, with a stage for each of the session's own workers.
struct Session {
    number: u32,
    workers: Range<u32>,
    plan: Plan,
    last_query: u64,
}

impl Session {
    fn new(number: u32, workers: u32) -> Result<Self> {
        let mut plan = Plan::builder();
        plan.common(&number.to_le_bytes())?;
        for stage in 0..workers {
            plan.stage(&[stage as u8; STAGE_BYTES])?;
        }

        Ok(Self {
            number,
            workers: number * workers..(number + 1) * workers,
            plan: plan.build()?,
            last_query: 0,
        })
    }

    fn run_until(&mut self, coordinator: &Coordinator, host: Host, end: Instant) -> Result<u64> {
        let first = self.last_query;
        while Instant::now() < end {
            self.last_query += 1;
            let parameter = self.last_query.to_le_bytes();

            let key = coordinator.key(self.number.into(), self.last_query, 0);
            let mut round = Round::new(key).params(&parameter);
            for (stage, worker) in (0..).zip(self.workers.clone()) {
                round = round.place(StageId(stage), host, [worker]);
            }
            let outcomes = coordinator.dispatch(&self.plan, round, TIMEOUT)?.wait()?;

            let is_right = |stage: usize| {
                let data = outcomes.tasks.get(stage).map(|task| &task.data[..]);
                data.and_then(<[u8]>::split_last) == Some((&(stage as u8), &parameter[..]))
            };
            if !(0..self.workers.len()).all(is_right) {
                return Err("the outcomes differ from what was sent".into());
            }
        }
        Ok(self.last_query - first)
    }
}
