//! Names for everything that a run creates. They share a prefix, so one sweep removes them all.

use std::fs::{self, DirBuilder};
use std::ops::Deref;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use nix::unistd::{Pid, getppid};
use serde::{Deserialize, Serialize};

const MEMORY: &str = "/dev/shm";

/// One experiment's directory in memory, and the prefix of its other names.
#[derive(Clone, Serialize, Deserialize)]
pub struct Paths(String);

impl Paths {
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new(MEMORY).join(&self.0).join(name)
    }

    /// For peers that put their own names in `/dev/shm`.
    pub fn prefixed(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.0)
    }

    pub fn on_disk(&self, name: impl std::fmt::Display) -> PathBuf {
        std::env::temp_dir().join(self.prefixed(name))
    }
}

/// Owns [`Paths`], and removes their files when it is dropped.
pub struct Scratch(Paths);

impl Scratch {
    pub fn new() -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed); // Only has to be unique.
        let paths = Paths(format!("{}{number}-", prefix(getppid())));

        let directory = paths.path("");
        DirBuilder::new()
            .mode(0o700)
            .create(&directory)
            .with_context(|| format!("create {}", directory.display()))?;
        Ok(Self(paths))
    }
}

impl Deref for Scratch {
    type Target = Paths;

    fn deref(&self) -> &Paths {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        sweep(&self.0.0);
    }
}

pub fn prefix(supervisor: Pid) -> String {
    format!("plancast-bench-{supervisor}-")
}

pub fn sweep(prefix: &str) {
    for directory in [MEMORY.into(), std::env::temp_dir()] {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(prefix) {
                remove(&entry.path());
            }
        }
    }
}

fn remove(path: &Path) {
    let removed = if path.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };
    if let Err(error) = removed {
        eprintln!("bench: cannot remove {}: {error}", path.display());
    }
}
