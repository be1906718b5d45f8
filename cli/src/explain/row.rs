//! The input as numbered lines.

/// As in a terminal.
const TAB_WIDTH: usize = 8;

/// A line that is not blank.
pub struct Row {
    pub line: usize,
    pub indent: usize,
    /// With single spaces between its words.
    pub text: String,
}

impl Row {
    pub fn new(line: usize, raw: &str) -> Option<Self> {
        let unquoted = unquote(raw);
        let raw = unquoted.as_deref().unwrap_or(raw);

        let text = raw.split_whitespace().collect::<Vec<_>>().join(" ");
        if text.is_empty() {
            return None;
        }

        let mut indent = 0;
        for c in raw.chars().take_while(|c| c.is_whitespace()) {
            indent += match c {
                '\t' => TAB_WIDTH - indent % TAB_WIDTH,
                _ => 1,
            };
        }
        Some(Self { line, indent, text })
    }

    /// The operator, if the row is one below a plan's first.
    pub fn after_arrow(&self) -> Option<&str> {
        let rest = self.text.strip_prefix("->")?.trim_start();

        // SQL has an arrow too, but what follows that one is a quote or a number.
        let is_sql = rest.starts_with(|c: char| c.is_ascii_digit() || "'>".contains(c));
        if is_sql { None } else { Some(rest) }
    }
}

/// CSV output and pgAdmin quote whole rows.
fn unquote(raw: &str) -> Option<String> {
    let inside = raw.trim().strip_prefix('"')?.strip_suffix('"')?;
    Some(inside.replace("\"\"", "\""))
}

/// A position in the input.
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// The number of the line that `rest` begins in.
    pub line: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(input: &'a str) -> Self {
        Self {
            rest: input,
            line: 1,
        }
    }

    /// Moves to the next line that is not blank, and returns it without passing it.
    pub fn next_row(&mut self) -> Option<Row> {
        loop {
            let line = self.rest.lines().next()?;
            if let Some(row) = Row::new(self.line, line) {
                return Some(row);
            }
            self.skip_line();
        }
    }

    pub fn skip_line(&mut self) {
        let length = self.rest.find('\n').map_or(self.rest.len(), |end| end + 1);
        self.advance(length);
    }

    pub fn advance(&mut self, bytes: usize) {
        let (passed, rest) = self.rest.split_at(self.rest.len().min(bytes));
        self.line += passed.matches('\n').count();
        self.rest = rest;
    }
}
