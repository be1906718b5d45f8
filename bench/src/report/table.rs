//! One table, as aligned text, Markdown or JSON lines.

use std::iter::once;

use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Markdown,
    Json,
}

pub enum Cell {
    Text(String),
    /// A measurement, and its unit.
    Number(f64, &'static str),
    Count(u64),
    Empty,
}

impl Cell {
    pub fn ratio(ratio: f64) -> Self {
        Self::Number(ratio, "×")
    }

    pub fn text(&self) -> String {
        match *self {
            Self::Text(ref text) => text.replace(char::is_control, " "),
            Self::Number(number, unit) => match number.abs() {
                100.0.. if number < 0.0 => format!("{number:.0}{unit}"),
                100.0.. => format!("{}{unit}", grouped(number.round() as u64)),
                10.0.. => format!("{number:.1}{unit}"),
                _ => format!("{number:.2}{unit}"),
            },
            Self::Count(count) => grouped(count),
            Self::Empty => "-".into(),
        }
    }

    fn json(&self) -> Value {
        match *self {
            Self::Text(ref text) => text.as_str().into(),
            Self::Number(number, _) => number.into(),
            Self::Count(count) => count.into(),
            Self::Empty => Value::Null,
        }
    }
}

impl From<f64> for Cell {
    fn from(number: f64) -> Self {
        Self::Number(number, "")
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

fn grouped(number: u64) -> String {
    match number {
        1000.. => format!("{},{:03}", grouped(number / 1000), number % 1000),
        _ => number.to_string(),
    }
}

pub struct Table {
    title: String,
    columns: Vec<String>,
    rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new(title: impl Into<String>, columns: &[impl ToString]) -> Self {
        let columns = columns.iter().map(ToString::to_string).collect();
        Self {
            title: title.into(),
            columns,
            rows: Vec::new(),
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let cells: Vec<_> = cells.into_iter().collect();
        assert_eq!(cells.len(), self.columns.len(), "a row of {:?}", self.title);
        self.rows.push(cells);
    }

    pub fn render(&self, format: Format) -> String {
        match format {
            _ if self.rows.is_empty() => String::new(),
            Format::Text => self.text(),
            Format::Markdown => self.markdown(),
            Format::Json => self.rows.iter().map(|row| self.json(row)).collect(),
        }
    }

    fn is_text(&self, column: usize) -> bool {
        matches!(self.rows[0][column], Cell::Text(_))
    }

    fn lines(&self) -> Vec<Vec<String>> {
        let rows = self
            .rows
            .iter()
            .map(|row| row.iter().map(Cell::text).collect());
        once(self.columns.clone()).chain(rows).collect()
    }

    fn text(&self) -> String {
        let lines = self.lines();
        let mut widths = vec![0; self.columns.len()];
        for line in &lines {
            for (width, cell) in widths.iter_mut().zip(line) {
                *width = cell.chars().count().max(*width);
            }
        }

        let mut text = format!("{}\n", self.title);
        for line in &lines {
            let mut padded = String::new();
            for (column, (cell, &width)) in line.iter().zip(&widths).enumerate() {
                if self.is_text(column) {
                    padded += &format!("  {cell:<width$}");
                } else {
                    padded += &format!("  {cell:>width$}");
                }
            }
            text += padded.trim_end();
            text += "\n";
        }
        text + "\n"
    }

    fn markdown(&self) -> String {
        let mut lines = self.lines();
        for cell in lines.iter_mut().flatten() {
            *cell = escape_markdown(cell);
        }

        let rule = |column| if self.is_text(column) { "---" } else { "---:" }.to_owned();
        lines.insert(1, (0..self.columns.len()).map(rule).collect());

        let mut text = format!("### {}\n\n", self.title);
        for line in lines {
            text += &format!("| {} |\n", line.join(" | "));
        }
        text + "\n"
    }

    fn json(&self, row: &[Cell]) -> String {
        let mut object = Map::new();
        object.insert("table".into(), self.title.as_str().into());
        for (column, cell) in self.columns.iter().zip(row) {
            object.insert(column.clone(), cell.json());
        }
        format!("{}\n", Value::Object(object))
    }
}

fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if r"\|<*[`".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markdown_aligns_numbers_and_keeps_a_file_name_in_its_cell() {
        let mut table = Table::new("Plans", &["File", "µs"]);
        table.row(["a|b".into(), 12_345.6.into()]);
        let expected = "### Plans\n\n| File | µs |\n| --- | ---: |\n| a\\|b | 12,346 |\n\n";
        assert_eq!(table.render(Format::Markdown), expected);
    }
}
