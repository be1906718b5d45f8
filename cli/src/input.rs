//! A FILE argument: a file, a pipe, or `-` for standard input.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::explain::{self, Statement};

/// The library's default for the largest plan.
pub const MAX_PLAN: u64 = 1 << 30;

pub struct Input {
    file: File,
    name: String,
    /// Known only for a large regular file.
    pub len: Option<u64>,
}

/// What messages call the input.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") {
        "standard input".into()
    } else {
        path.display().to_string()
    }
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        Self::try_open(path).with_context(|| format!("cannot open {}", name(path)))
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let mut file = if path == Path::new("-") {
            io::stdin().as_fd().try_clone_to_owned()?.into()
        } else {
            File::open(path)?
        };

        // A small size may be made up, as those in /proc and /sys are.
        let metadata = file.metadata()?;
        let len = if metadata.is_file() && metadata.len() > 64 << 10 {
            Some(metadata.len().saturating_sub(file.stream_position()?))
        } else {
            None
        };

        Ok(Self {
            file,
            name: name(path),
            len,
        })
    }

    /// Reads it all. A file over `limit` is refused unread, and a pipe as soon as it passes it.
    pub fn read(self, limit: u64, remedy: &str) -> Result<Vec<u8>> {
        let name = &self.name;
        let most = crate::units::size(limit).replace(".0 ", " ");
        if let Some(len) = self.len
            && len > limit
        {
            bail!("{name} has {len} bytes, over the limit of {most}; {remedy}");
        }

        let bytes = self
            .read_at_most(limit.saturating_add(1))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            bytes.len() as u64 <= limit,
            "{name} is over the limit of {most}; {remedy}"
        );
        Ok(bytes)
    }

    fn read_at_most(&self, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len.unwrap_or(0) as usize)?;
        (&self.file).take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Copies a file that must have exactly `len` bytes.
    pub fn copy(self, len: u64, to: &mut impl Write) -> Result<()> {
        let cannot_read = || format!("cannot read {}", self.name);
        let mut source = io::BufReader::with_capacity(1 << 20, (&self.file).take(len));
        let copied = io::copy(&mut source, to).with_context(cannot_read)?;
        let extra = (&self.file).read(&mut [0]).with_context(cannot_read)?;

        ensure!(
            copied == len && extra == 0,
            "{} changed size while it was read",
            self.name
        );
        Ok(())
    }
}

/// Reads the statements of an EXPLAIN file.
pub fn statements(path: &Path) -> Result<Vec<Statement>> {
    let bytes =
        Input::open(path)?.read(explain::MAX_BYTES as u64, "save fewer plans in one file")?;
    explain::parse(&bytes).with_context(|| name(path))
}
