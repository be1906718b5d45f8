//! Standard output. Every write returns its error, because `println!` panics on a closed pipe.

use std::io::{self, Write};

/// Escapes whatever a terminal would act on instead of showing: control codes and direction marks.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => out.push(c),
            _ => out.extend(c.escape_debug()),
        }
    }
    out
}

pub fn bytes(bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes)?;
    out.flush()
}

/// One line, with whatever a terminal would act on escaped.
pub fn line(text: &str) -> io::Result<()> {
    bytes((printable(text) + "\n").as_bytes())
}

/// One line of JSON.
pub fn json(value: &impl serde::Serialize) -> io::Result<()> {
    json_text(&serde_json::to_string(value)?)
}

/// JSON on indented lines.
pub fn indented_json(value: &impl serde::Serialize) -> io::Result<()> {
    json_text(&serde_json::to_string_pretty(value)?)
}

fn json_text(text: &str) -> io::Result<()> {
    let mut escaped = String::with_capacity(text.len() + 1);
    for c in text.chars() {
        match c {
            // JSON lets a string hold DEL and the C1 controls as they are, but a terminal acts on
            // them.
            '\u{7f}'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(c)),
            _ => escaped.push(c),
        }
    }
    bytes((escaped + "\n").as_bytes())
}

/// Escaped rows under a header, in columns as wide as their widest cell.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut lines = vec![header.map(String::from)];
    for row in rows {
        lines.push(row.map(|cell| printable(&cell)));
    }

    let mut widths = [0; N];
    for line in &lines {
        for (width, cell) in widths.iter_mut().zip(line) {
            *width = cell.chars().count().max(*width);
        }
    }

    // The formatter's own padding panics on a width past 65,535.
    let mut text = String::new();
    for line in &lines {
        let mut padded = String::new();
        for (cell, width) in line.iter().zip(widths) {
            padded += cell;
            padded += &" ".repeat(width + 2 - cell.chars().count());
        }
        text += padded.trim_end();
        text += "\n";
    }
    text
}
