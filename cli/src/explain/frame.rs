//! Takes psql's decoration off: borders, rules, continuation marks and the labels of expanded mode.

use super::Error;

pub const HEADER: &str = "QUERY PLAN";
const BARS: [char; 3] = ['|', '│', '║'];
const WRAP_MARKS: [char; 2] = ['.', '…'];

/// Returns the content of every line, each ended by `\n` and under the line number that it had.
pub fn remove(input: &str) -> Result<String, Error> {
    // Files that were joined keep a byte order mark each.
    let input = without_colours(input)
        .replace("\r\n", "\n")
        .replace('\u{feff}', "");
    let mut out = String::with_capacity(input.len());
    let mut lines = input.split(['\n', '\r']).enumerate().peekable();
    let mut in_csv_field = false;
    while let Some((index, first)) = lines.next() {
        let mut line = content(first).to_owned();
        let mut taken = 1;
        // `\pset format wrapped` marks both sides of a break.
        while line.ends_with(WRAP_MARKS)
            && let Some(rest) = lines
                .peek()
                .and_then(|(_, next)| content(next).trim_start().strip_prefix(WRAP_MARKS))
        {
            line.pop();
            line.push_str(rest);
            lines.next();
            taken += 1;
        }
        if line.contains('\0') {
            return Err(Error::at(
                index + 1,
                "this is binary data, not an EXPLAIN; save the plan as UTF-8 text",
            ));
        }
        // `psql --csv` puts a whole JSON plan in one quoted field.
        if matches!(line.trim_start(), "\"[") || line.trim_start().starts_with("\"[{") {
            in_csv_field = true;
            line = line.replacen('"', "", 1);
        }
        if in_csv_field {
            if line.ends_with("]\"") {
                in_csv_field = false;
                line.pop();
            }
            line = line.replace("\"\"", "\"");
        }
        out.extend(line.chars().map(|c| {
            if c.is_whitespace() && c != '\t' {
                ' '
            } else {
                c
            }
        }));
        out.extend(std::iter::repeat_n('\n', taken));
    }
    Ok(out)
}

/// A terminal log keeps the codes that set colours. Other control codes stay, to be shown escaped.
fn without_colours(input: &str) -> String {
    let mut pieces = input.split("\x1b[");
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece
            .trim_start_matches(|c: char| c.is_ascii_digit() || c == ';')
            .strip_prefix('m')
        {
            Some(text) => out.push_str(text),
            None => out.extend(["\x1b[", piece]),
        }
    }
    out
}

fn content(line: &str) -> &str {
    if is_rule(line.trim()) {
        return "";
    }
    let line = line.trim_end();
    let line = line.strip_suffix(BARS).unwrap_or(line).trim_end();
    let line = after_bar(line.strip_suffix(['+', '↵']).unwrap_or(line).trim_end());
    match line.trim_start().strip_prefix(HEADER) {
        Some(row) if !row.is_empty() => after_bar(row),
        _ => after_bar(line),
    }
}

fn after_bar(line: &str) -> &str {
    line.trim_start().strip_prefix(BARS).unwrap_or(line)
}

fn is_rule(line: &str) -> bool {
    let rest = line
        .trim_start_matches(|c| matches!(c, '-' | '+' | '=' | '|' | '*' | '\u{2500}'..='\u{257f}'));
    rest.is_empty() || rest.starts_with("[ RECORD ") || rest.starts_with(" Record ")
}
