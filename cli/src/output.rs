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
            // JSON lets a string hold DEL and the C1 controls as they are, but a terminal acts on them.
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
    let escaped = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = [header.map(String::from)]
        .into_iter()
        .chain(escaped)
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let pad = |(cell, width): (&String, usize)| {
        format!("{cell}{}", " ".repeat(width + 2 - cell.chars().count()))
    };
    let line = |row: &[String; N]| row.iter().zip(widths).map(pad).collect::<String>();
    rows.iter()
        .map(|row| line(row).trim_end().to_owned() + "\n")
        .collect()
}
