//! Threads that the system may refuse, where `thread::spawn` would panic.

use anyhow::{Context, Result};

/// Runs `work` on a thread that nobody waits for.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new()
        .spawn(work)
        .context("cannot start a thread; see `ulimit -u`")?;
    Ok(())
}
