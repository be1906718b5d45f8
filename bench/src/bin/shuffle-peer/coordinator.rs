//! Runs the shuffle that each order describes, and answers `done` or with the error.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use plancast::{Coordinator, Edge, Plan, Round};

use crate::shape::{CONSUMERS, PRODUCERS, Shape};
use crate::{Result, credentials};

const TIMEOUT: Duration = Duration::from_secs(110);

pub fn run(workers: u32, addresses: &[&str], orders: Receiver<String>) -> Result<()> {
    let coordinator = Coordinator::builder().credentials(credentials()?).build()?;
    let hosts = addresses.iter().map(|address| coordinator.host(address));
    let hosts = hosts.collect::<plancast::Result<Vec<_>>>()?;

    let mut plan = Plan::builder();
    plan.stage("produce")?;
    plan.stage("consume")?;
    plan.edge(PRODUCERS, CONSUMERS, Edge::Materialized);
    let plan = plan.build()?;
    println!("ready");

    for (query, order) in (1..).zip(orders) {
        let shape = Shape::parse(&order)?;
        let mut round = Round::new(coordinator.key(1, query, 0))
            .params(&order)
            .staged()
            .queue();
        for stage in [PRODUCERS, CONSUMERS] {
            for host in &hosts {
                let tasks = 0..shape.width / hosts.len() as u32;
                round = round.place(stage, *host, tasks.map(|task| task % workers));
            }
        }

        match shuffle(&coordinator, &plan, round, &shape) {
            Ok(()) => println!("done"),
            Err(error) => println!("{error}"),
        }
    }
    Ok(())
}

fn shuffle(coordinator: &Coordinator, plan: &Plan, round: Round, shape: &Shape) -> Result<()> {
    let outcomes = coordinator.dispatch(plan, round, TIMEOUT)?.wait()?;

    let mut bytes = 0;
    for task in &outcomes.tasks {
        bytes += u64::from_le_bytes(task.data[..].try_into()?);
    }
    if bytes != shape.total_bytes() {
        return Err(format!("{bytes} bytes were read, not {}", shape.total_bytes()).into());
    }
    Ok(())
}
