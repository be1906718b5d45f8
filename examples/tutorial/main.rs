//! Runs the programs of `docs/tutorial.md`, and checks that the page shows each as it is, followed by
//! what it prints.
//!
//! `cargo run --example tutorial --features net` runs them all, and `STEP=3` in front runs one.
//! Each file here is a whole program. They share a binary so that the library is linked only once.

mod hosts;
mod retry;
mod shuffle;
mod store;
mod workers;

use std::error::Error;
use std::process::{Command, Stdio};

type Main = fn() -> Result<(), Box<dyn Error>>;

const PAGE: &str = include_str!("../../docs/tutorial.md");

const STEPS: [(Main, &str); 5] = [
    (store::main, include_str!("store.rs")),
    (workers::main, include_str!("workers.rs")),
    (hosts::main, include_str!("hosts.rs")),
    (shuffle::main, include_str!("shuffle.rs")),
    (retry::main, include_str!("retry.rs")),
];

fn main() -> Result<(), Box<dyn Error>> {
    // It is a variable and not an argument, so that a step's own children inherit it.
    if let Ok(step) = std::env::var("STEP") {
        let index = step.parse::<usize>().ok().and_then(|n| n.checked_sub(1));
        let Some((main, _)) = index.and_then(|index| STEPS.get(index)) else {
            return Err(format!("STEP is a number from 1 to {}", STEPS.len()).into());
        };
        return main();
    }

    for (number, (_, source)) in (1..).zip(STEPS) {
        let run = Command::new(std::env::current_exe()?)
            .env("STEP", number.to_string())
            .stderr(Stdio::inherit())
            .output()?;
        let printed = String::from_utf8(run.stdout)?;
        println!("Step {number}\n{printed}");

        if !run.status.success() {
            return Err(format!("step {number} ended with {}", run.status).into());
        }

        let listing = format!("```rust\n{source}```\n\nIt prints:\n\n```text\n{printed}```\n");
        if !PAGE.contains(&listing) {
            return Err(format!("the page shows other code or output for step {number}").into());
        }
    }
    Ok(())
}
