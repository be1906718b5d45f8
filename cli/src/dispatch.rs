//! `plancast dispatch`: one plan, to the keyed readers of several hosts.

use std::time::Duration;

use anyhow::{Result, ensure};
use plancast::{Coordinator, Credentials, Plan, Relay, Round};

use crate::credentials::{self, Reach, parse_address};
use crate::exit::Usage;
use crate::input::Input;
use crate::store::{Delivery, Timeout};
use crate::units::parse_size;

/// How long the writers get to say goodbye.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// After a failure, one of them may well be stopped, and must not stretch `--timeout`.
const CANCEL_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The writers, separated by commas: host:port, or a socket path if it has a slash
    #[arg(long, required = true, value_name = "ADDR", value_delimiter = ',', value_parser = parse_address)]
    to: Vec<String>,
    #[command(flatten)]
    delivery: Delivery,
    #[command(flatten)]
    wait: Timeout,
    /// Refuse a larger FILE; raise it for stores created with a higher limit
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = parse_size)]
    max_plan: u64,
    /// When the writers get the plan from each other, and not each from this command
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    relay: When,
    #[command(flatten)]
    credentials: credentials::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum When {
    Auto,
    Always,
    Never,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let credentials = self.load_credentials()?;
        let remedy = "raise --max-plan, here and on the stores";
        let plan = Plan::new(&Input::open(&self.delivery.file)?.read(self.max_plan, remedy)?)?;

        let relay = match self.relay {
            When::Auto => Relay::Auto,
            When::Always => Relay::Always,
            When::Never => Relay::Never,
        };
        let coordinator = Coordinator::builder()
            .credentials(credentials)
            .relay(relay)
            .build()?;

        let mut round = Round::new(self.delivery.key);
        for address in &self.to {
            round = round.readers(coordinator.host(address)?, self.delivery.keep());
        }
        if self.delivery.wait_for_space {
            round = round.wait_for_space();
        }

        let query = coordinator.dispatch(&plan, round, self.wait.timeout)?;
        let published = query.wait();

        // With the plan's lease ended, the last read frees it.
        drop(plan);

        // After a failure, closing is what gets the cancel to the hosts that have published. A
        // writer that misses the goodbye ends the lease when it sees the connection close.
        let close_timeout = match published {
            Ok(_) => CLOSE_TIMEOUT,
            Err(_) => CANCEL_TIMEOUT,
        };
        _ = coordinator.close(close_timeout);

        published?;
        Ok(())
    }

    /// The furthest of the writers decides what must be shown.
    fn load_credentials(&self) -> Result<Credentials> {
        let mut furthest = (Reach::UnixSocket, "");
        for (index, address) in self.to.iter().enumerate() {
            ensure!(
                !self.to[..index].contains(address),
                Usage(format!("--to names {address} twice"))
            );
            furthest = furthest.max((Reach::of(address)?, address));
        }

        let (reach, address) = furthest;
        self.credentials.load(address, reach)
    }
}
