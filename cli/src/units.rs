//! Sizes, times and counts, as people type and read them.

use std::time::Duration;

use bytesize::ByteSize;

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    match text.trim().parse() {
        Ok(ByteSize(bytes)) => Ok(bytes),
        Err(_) => Err("write a size such as 4096, 512KiB or 64MiB"),
    }
}

pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text.trim())
        .map_err(|_| "write a time with its unit, such as 250ms, 30s or 5m")
}

/// A time, or `never`, which the library reads as no deadline.
pub fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    if text == "never" {
        Ok(Duration::MAX)
    } else {
        parse_time(text)
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

pub fn time(time: Duration) -> String {
    match time.as_secs() {
        0 if time.subsec_nanos().is_multiple_of(1_000_000) => {
            format!("{}ms", time.as_millis())
        }
        0..60 => format!("{time:.1?}"),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

/// A number with its noun, such as `1 entry` or `2 entries`.
pub fn count(number: u64, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

/// The first `shown` items, and then how many more there are.
pub fn abridge<T>(items: &[T], shown: usize, describe: impl Fn(&T) -> String) -> Vec<String> {
    let mut parts: Vec<_> = items.iter().take(shown).map(describe).collect();
    if items.len() > shown {
        parts.push(format!("{} more", items.len() - shown));
    }
    parts
}
