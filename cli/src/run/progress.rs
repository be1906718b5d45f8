//! The progress bar of a staged replay, on standard error if that is a terminal.

use std::io::{IsTerminal, Write, stderr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use plancast::{Query, StageProgress};

const REDRAW_INTERVAL: Duration = Duration::from_millis(50);
/// With the words around it, the line fits 80 columns. One that wrapped could not be erased.
const BAR_WIDTH: u64 = 24;
const ERASE_LINE: &str = "\r\x1b[K";

pub fn can_draw() -> bool {
    stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Shows the progress of `query` until `work` has returned, and then erases it.
pub fn show_during<T>(query: &Query, title: &str, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let redraw = move || {
            loop {
                if let Ok(stages) = query.progress() {
                    draw(&line(title, &stages));
                }
                if ended.recv_timeout(REDRAW_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    return draw("");
                }
            }
        };
        // Without a thread there is no bar, which is no reason to fail the query.
        let _ = std::thread::Builder::new().spawn_scoped(scope, redraw);

        // The scope waits for the thread, so this must go before it ends, in a panic too.
        let _working = working;
        work()
    })
}

fn line(title: &str, stages: &[StageProgress]) -> String {
    let sum = |count: fn(&StageProgress) -> u32| stages.iter().map(count).map(u64::from).sum();
    let done: u64 = sum(|stage| stage.done);
    let running: u64 = sum(|stage| stage.running);
    let total = done + running + sum(|stage| stage.waiting + stage.queued);

    let filled = "#".repeat((done * BAR_WIDTH / total.max(1)) as usize);
    let width = BAR_WIDTH as usize;
    format!("{title} [{filled:-<width$}] {done}/{total} tasks, {running} running")
}

fn draw(line: &str) {
    // One write, so that it does not flicker. A terminal that has gone needs no bar.
    let _ = stderr().write_all(format!("{ERASE_LINE}{line}").as_bytes());
}
