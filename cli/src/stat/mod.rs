//! `plancast stat`.

mod fields;
mod json;
mod prometheus;
mod text;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use plancast::{Stat, Store};

use crate::output;
use crate::store::Target;
use crate::units::parse_time;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print a line of JSON
    #[arg(long)]
    json: bool,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch", "interval"])]
    prometheus: bool,
    /// Show it again and again, until interrupted
    #[arg(long)]
    watch: bool,
    /// How often
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_time, requires = "watch")]
    interval: Duration,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let store = self.target.open()?;
        loop {
            self.print(&store, &store.stat()?)?;
            if !self.watch {
                return Ok(());
            }
            std::thread::sleep(self.interval);
        }
    }

    fn print(&self, store: &Store, stat: &Stat) -> io::Result<()> {
        if self.json {
            return output::json(&json::describe(store.path(), stat));
        }
        if self.prometheus {
            return output::bytes(prometheus::describe(&self.target.store, stat).as_bytes());
        }

        // Each report replaces the last on a screen, and follows it in a file.
        let mut text = text::describe(store.path(), stat);
        if self.watch && io::stdout().is_terminal() {
            text.insert_str(0, CLEAR_SCREEN);
        } else if self.watch {
            text.push('\n');
        }
        output::bytes(text.as_bytes())
    }
}
