//! Programs that are built against both today's library and an earlier release.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::watchdog::heartbeat;

/// The same program, built against each library.
pub struct Peers {
    pub today: PathBuf,
    pub old: PathBuf,
}

impl Peers {
    /// `name` is that of a folder in `src/bin`.
    pub fn build(name: &str) -> Result<Self> {
        // A first build can take longer than a stall is allowed to.
        nix::unistd::alarm::cancel();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/build-bench-peers");
        let built = Command::new(script)
            .arg(name)
            .stderr(Stdio::inherit())
            .output();
        heartbeat();

        let built = built.with_context(|| format!("run {script}"))?;
        ensure!(built.status.success(), "{script} failed");
        let paths: Vec<_> = str::from_utf8(&built.stdout)?.lines().collect();
        let [today, old] = paths[..] else {
            bail!("{script} printed {paths:?}");
        };

        Ok(Self {
            today: today.into(),
            old: old.into(),
        })
    }
}
