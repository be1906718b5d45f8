//! Takes the decoration off: psql's borders, rules, continuation marks and expanded mode's labels,
//! a terminal's colours, and Markdown's fences.

use super::error::Error;

pub const HEADER: &str = "QUERY PLAN";
const BARS: [char; 3] = ['|', '│', '║'];
const WRAP_MARKS: [char; 2] = ['.', '…'];
const FENCES: [&str; 2] = ["```", "~~~"];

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

        // `\pset format wrapped` marks both sides of a break.
        let mut lines_joined = 1;
        while line.ends_with(WRAP_MARKS)
            && let Some((_, next)) = lines.peek()
            && let Some(rest) = content(next).trim_start().strip_prefix(WRAP_MARKS)
        {
            line.pop();
            line.push_str(rest);
            lines.next();
            lines_joined += 1;
        }

        if line.contains('\0') {
            return Err(Error::at(
                index + 1,
                "this is binary data, not an EXPLAIN; save the plan as UTF-8 text",
            ));
        }

        // `psql --csv` puts a whole JSON plan in one quoted field.
        if line.trim_start() == "\"[" || line.trim_start().starts_with("\"[{") {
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

        out.extend(line.chars().map(plain_space));
        out.extend(std::iter::repeat_n('\n', lines_joined));
    }
    Ok(out)
}

/// Web pages indent with no-break spaces. A tab stays, since its width depends on its column.
fn plain_space(c: char) -> char {
    if c.is_whitespace() && c != '\t' {
        ' '
    } else {
        c
    }
}

/// A terminal log keeps the codes that set colours. Other control codes stay, to be shown escaped.
fn without_colours(input: &str) -> String {
    let mut pieces = input.split("\x1b[");
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let after_numbers = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        match after_numbers.strip_prefix('m') {
            Some(text) => out.push_str(text),
            None => out.extend(["\x1b[", piece]),
        }
    }
    out
}

/// A line without its decoration, and with its indent.
fn content(line: &str) -> &str {
    let line = without_fences(line.trim_end());
    if is_rule(line.trim()) {
        return "";
    }

    let line = line.strip_suffix(BARS).unwrap_or(line).trim_end();
    let line = line.strip_suffix(['+', '↵']).unwrap_or(line).trim_end();
    let line = after_bar(line);

    // Expanded mode repeats the header before each row.
    match line.trim_start().strip_prefix(HEADER) {
        Some(row) if !row.is_empty() => after_bar(row),
        _ => after_bar(line),
    }
}

/// A fence has a line of its own, perhaps with a language. In a chat it shares the plan's.
fn without_fences(mut line: &str) -> &str {
    for fence in FENCES {
        if let Some(rest) = line.trim_start().strip_prefix(fence) {
            let is_language = rest.trim().chars().all(|c| c.is_ascii_lowercase());
            line = if is_language { "" } else { rest };
        }
        line = line.strip_suffix(fence).unwrap_or(line);
    }
    line
}

fn after_bar(line: &str) -> &str {
    line.trim_start().strip_prefix(BARS).unwrap_or(line)
}

fn is_rule(line: &str) -> bool {
    let is_drawing = |c| matches!(c, '-' | '+' | '=' | '|' | '*' | '\u{2500}'..='\u{257f}');
    let rest = line.trim_start_matches(is_drawing);
    rest.is_empty() || rest.starts_with("[ RECORD ") || rest.starts_with(" Record ")
}
