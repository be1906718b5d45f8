//! The writer's log, on standard error.
//!
//! A write blocks when nobody reads the pipe, or a terminal is paused. So lines go through a queue
//! to a thread of their own, and when that is full they are counted and dropped.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;

use crate::output::printable;
use crate::threads;

/// About a megabyte, which is a burst of refusals from every process of a large cluster.
const QUEUED_LINES: usize = 8192;
/// How long an exit waits for the last lines. A reader that is there takes them at once.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it waits briefly for what has been logged.
pub struct Log(Arc<Queue>);

/// The counts are relaxed: they guard no data.
struct Queue {
    lines: SyncSender<Vec<u8>>,
    unwritten: AtomicU64,
    dropped: AtomicU64,
}

impl Log {
    pub fn start(level: LevelFilter) -> Result<Self> {
        let (lines, receiver) = mpsc::sync_channel(QUEUED_LINES);
        let queue = Arc::new(Queue {
            lines,
            unwritten: AtomicU64::new(0),
            dropped: AtomicU64::new(0),
        });
        let for_thread = Arc::clone(&queue);
        threads::spawn(move || for_thread.write_out(&receiver))?;

        // Fields can quote a peer, who must not be able to forge a line or drive the terminal.
        let escaped = tracing_subscriber::fmt::format::debug_fn(|out, field, value| {
            let value = printable(&format!("{value:?}"));
            match field.name() {
                "message" => out.write_str(&value),
                name => write!(out, "{name}={value}"),
            }
        });
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_target(false)
            .with_writer(Arc::clone(&queue))
            .log_internal_errors(false)
            .fmt_fields(escaped.delimited(" "))
            .init();
        Ok(Self(queue))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let began = Instant::now();
        while self.0.unwritten.load(Relaxed) != 0 && began.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Queue {
    fn write_out(&self, lines: &Receiver<Vec<u8>>) {
        for line in lines {
            // The service is no less useful if its log has been closed.
            _ = io::stderr().write_all(&line);

            let dropped = self.dropped.swap(0, Relaxed);
            if dropped != 0 {
                _ = writeln!(
                    io::stderr(),
                    "plancast: {dropped} lines were dropped, as the log was not being read"
                );
            }
            self.unwritten.fetch_sub(1, Relaxed);
        }
    }
}

/// The subscriber makes one write for each line.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.unwritten.fetch_add(1, Relaxed);
        if self.lines.try_send(line.to_vec()).is_err() {
            self.unwritten.fetch_sub(1, Relaxed);
            self.dropped.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
