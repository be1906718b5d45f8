//! The commands that act on one store of this host.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use plancast::{Keep, Key, Reader, StageId, Store, StoreOptions, View};

use crate::input::Input;
use crate::output;
use crate::units::{parse_size, parse_time, parse_timeout};

/// What the help of `read --poll` promises.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Which store.
#[derive(clap::Args)]
pub struct Target {
    /// The store's name, or its path if it has a slash
    pub store: PathBuf,
    #[command(flatten)]
    pub sharing: Sharing,
}

impl Target {
    pub fn open(&self) -> plancast::Result<Store> {
        self.sharing.options().open(&self.store)
    }
}

#[derive(clap::Args)]
pub struct Sharing {
    /// The group, by name or number, that the store is shared with
    #[arg(long, value_parser = parse_group)]
    group: Option<u32>,
}

impl Sharing {
    pub fn options(&self) -> StoreOptions {
        match self.group {
            Some(group) => Store::options().group(group),
            None => Store::options(),
        }
    }
}

fn parse_group(text: &str) -> Result<u32, &'static str> {
    if let Ok(number) = text.parse() {
        return Ok(number);
    }
    match nix::unistd::Group::from_name(text) {
        Ok(Some(group)) => Ok(group.gid.as_raw()),
        _ => Err("there is no such group"),
    }
}

#[derive(clap::Args)]
pub struct Create {
    #[command(flatten)]
    pub target: Target,
    /// Memory to reserve, tables included [default: 32MiB]
    #[arg(long, value_parser = parse_size)]
    size: Option<u64>,
    /// Its entries, for live keys and tombstones [default: 4864, at most one per 3KiB]
    #[arg(long, value_name = "N")]
    entries: Option<u32>,
    /// Its slots, one for each attached reader, writer or worker [default: 1152, fewer under 9MiB]
    #[arg(long, value_name = "N")]
    slots: Option<u32>,
    /// Its largest plan [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_plan: Option<u64>,
    /// What it may borrow for plans that find no room in it [default: twice --max-plan]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_overflow: Option<u64>,
    /// Map every page into this process now rather than on first use
    #[arg(long)]
    prefault: bool,
}

impl Create {
    /// The library's defaults, but for the flags that were given.
    pub fn options(&self) -> StoreOptions {
        let mut options = self.target.sharing.options();
        if let Some(size) = self.size {
            options = options.size(size);
        }
        if let Some(entries) = self.entries {
            options = options.entries(entries);
        }
        if let Some(slots) = self.slots {
            options = options.slots(slots);
        }
        if let Some(max_plan) = self.max_plan {
            options = options.max_plan(max_plan);
        }
        if let Some(max_overflow) = self.max_overflow {
            options = options.max_overflow(max_overflow);
        }
        if self.prefault {
            options = options.prefault();
        }
        options
    }

    pub fn run(&self) -> Result<()> {
        self.options().create(&self.target.store)?;
        Ok(())
    }
}

/// A plan, and whom it is for.
#[derive(clap::Args)]
pub struct Delivery {
    /// session.query.round, such as 7.1.0
    pub key: Key,
    /// The plan; - for standard input
    pub file: PathBuf,
    /// How many reads to keep it for, in each store
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    readers: u32,
    /// Drop it after this long, read or not [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    ttl: Option<Duration>,
    /// Wait for room in a full store, rather than fail
    #[arg(long)]
    pub wait_for_space: bool,
}

impl Delivery {
    pub fn keep(&self) -> Keep {
        let mut keep = Keep::claims(self.readers);
        if let Some(ttl) = self.ttl {
            keep = keep.ttl(ttl);
        }
        if self.wait_for_space {
            keep = keep.wait_for_space();
        }
        keep
    }
}

#[derive(clap::Args)]
pub struct Timeout {
    /// Give up after this long, or `never`
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_timeout)]
    pub timeout: Duration,
}

#[derive(clap::Args)]
pub struct Publish {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    delivery: Delivery,
    #[command(flatten)]
    wait: Timeout,
}

impl Publish {
    pub fn run(&self) -> Result<()> {
        let store = self.target.open()?;
        let writer = store.writer()?;
        let input = Input::open(&self.delivery.file)?;
        let key = self.delivery.key;
        let keep = self.delivery.keep();

        // A file of known length goes straight into the store, and a pipe through memory.
        if let Some(len) = input.len {
            let mut reservation = writer.reserve(key, len as usize, keep, self.wait.timeout)?;
            input.copy(len, &mut reservation)?;
            reservation.commit()?;
        } else {
            let remedy = "create the store with a higher --max-plan and --max-overflow";
            let bytes = input.read(store.stat()?.max_plan_bytes, remedy)?;
            writer.publish(key, &bytes, keep, self.wait.timeout)?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Read {
    #[command(flatten)]
    target: Target,
    /// session.query.round, such as 7.1.0
    key: Key,
    #[command(flatten)]
    wait: Timeout,
    /// Look every millisecond, rather than sleep until woken
    #[arg(long)]
    poll: bool,
    /// Keep the view until standard input closes, and only then write it
    #[arg(long)]
    hold: bool,
    /// Of a plan that has stages, write this one
    #[arg(long, value_name = "N")]
    stage: Option<u32>,
    /// Of a plan that has stages, write the section that they have in common
    #[arg(long, conflicts_with = "stage")]
    common: bool,
}

impl Read {
    pub fn run(&self) -> Result<()> {
        let reader = self.target.open()?.reader()?;

        // The claim is spent only once there is known to be something to write.
        let peeked = self.wait_for_view(&reader.peeking())?;
        self.part(&peeked)?;
        let view = self.wait_for_view(&reader)?;
        drop(peeked);

        if self.hold {
            io::copy(&mut io::stdin(), &mut io::sink()).context("cannot read standard input")?;
        }
        output::bytes(self.part(&view)?).context("cannot write the plan")
    }

    fn wait_for_view(&self, reader: &Reader) -> plancast::Result<View> {
        if self.poll {
            reader.wait_polling(self.key, POLL_INTERVAL, self.wait.timeout)
        } else {
            reader.wait(self.key, self.wait.timeout)
        }
    }

    /// The bytes that were asked for. A part of a plan never passes for the whole.
    fn part<'a>(&self, view: &'a View) -> Result<&'a [u8]> {
        if let Some(stage) = self.stage {
            return Ok(view.plan()?.stage(StageId(stage))?.bytes());
        }
        if let Ok(plan) = view.plan()
            && let Some(last) = plan.stage_count()?.checked_sub(1)
        {
            ensure!(
                self.common,
                "{} is a plan with stages 0 to {last}; choose a part of it with --stage N or --common",
                self.key
            );
        }
        Ok(view.bytes()?)
    }
}

#[derive(clap::Args)]
pub struct Cancel {
    #[command(flatten)]
    target: Target,
    /// session.query.round, such as 7.1.0
    key: Key,
    /// What its readers are told
    #[arg(long, value_name = "TEXT", default_value = "no reason given")]
    reason: String,
    #[command(flatten)]
    wait: Timeout,
}

impl Cancel {
    pub fn run(&self) -> Result<()> {
        let writer = self.target.open()?.writer()?;
        Ok(writer.cancel(self.key, &self.reason, self.wait.timeout)?)
    }
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    wait: Timeout,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        let store = self.target.open()?;
        store.check(self.wait.timeout)?;

        output::line(&format!("{} is consistent", store.path().display()))?;
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Remove {
    /// The store's name, or its path if it has a slash
    store: PathBuf,
}

impl Remove {
    pub fn run(&self) -> Result<()> {
        let swept = crate::writer::DefaultMailboxDir::sweep();
        Ok(Store::remove(&self.store).and(swept)?)
    }
}
