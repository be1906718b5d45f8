//! Sizes and times, as people type and read them.

use std::time::Duration;

use bytesize::ByteSize;

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size = text
        .trim()
        .parse()
        .map_err(|_| "write a size such as 4096, 512KiB or 64MiB");
    size.map(|ByteSize(bytes)| bytes)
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

pub fn count(number: u64, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}
