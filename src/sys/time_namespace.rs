//! How far this process's monotonic clock is from the host's: `time_namespaces(7)`.
//!
//! The kernel shows a namespace's offsets only in `/proc/PID/timens_offsets`, and that describes
//! the namespace of a process's *children*. After `unshare(CLONE_NEWTIME)` it is not its own.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use crate::Result;
use crate::error::error;

/// The host's own namespace, whose number is fixed in the kernel.
const INITIAL_NAMESPACE: &str = "time:[4026531834]";

pub(super) fn monotonic_offset_ms() -> Result<i64> {
    // A kernel without time namespaces has no such link.
    let Ok(namespace) = fs::read_link("/proc/thread-self/ns/time") else {
        return Ok(0);
    };
    if namespace == Path::new(INITIAL_NAMESPACE) {
        return Ok(0);
    }

    // Any thread or process will do whose children would be born in our namespace.
    let others = ["/proc/self/task", "/proc"].into_iter().flat_map(names_in);
    for process in std::iter::once("self".into()).chain(others) {
        if let Some(offset_ms) = offset_ms_through(&Path::new("/proc").join(process), &namespace) {
            return Ok(offset_ms);
        }
    }
    Err(error!(
        Unsupported,
        "the offset of this process's time namespace cannot be read, since it has called \
         unshare(CLONE_NEWTIME); attach before that call, or in a child"
    ))
}

fn names_in(dir: &str) -> impl Iterator<Item = OsString> {
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    files.map(|file| file.file_name())
}

/// The offset of `namespace`, if that is the one for the children of `process`.
fn offset_ms_through(process: &Path, namespace: &Path) -> Option<i64> {
    let link = process.join("ns/time_for_children");
    let is_for_children = || fs::read_link(&link).is_ok_and(|found| found == namespace);
    if !is_for_children() {
        return None;
    }

    let offsets = fs::read_to_string(process.join("timens_offsets")).ok()?;
    // It may have unshared meanwhile.
    if !is_for_children() {
        return None;
    }
    parse_monotonic_ms(&offsets)
}

fn parse_monotonic_ms(offsets: &str) -> Option<i64> {
    let line = offsets
        .lines()
        .find_map(|line| line.strip_prefix("monotonic"))?;
    let mut fields = line.split_whitespace();
    let seconds: i64 = fields.next()?.parse().ok()?;
    let nanoseconds: i64 = fields.next()?.parse().ok()?;
    Some(
        seconds
            .saturating_mul(1000)
            .saturating_add(nanoseconds / 1_000_000),
    )
}

#[test]
fn a_negative_offset_keeps_its_positive_fraction() {
    let offsets = "monotonic  -5  250000000\nboottime 9 0\n";
    assert_eq!(parse_monotonic_ms(offsets), Some(-4750));
}
