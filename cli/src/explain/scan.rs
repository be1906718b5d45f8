//! Finds the plans in a file that may also hold prompts, SQL, notices and the results of other statements.

use super::node::Node;
use super::text::{self, Row, Tree};
use super::{Error, Statement, excerpt, frame, json, slices};

/// The lines that are not blank, with their numbers.
#[derive(Clone)]
struct Lines<'a> {
    rest: &'a str,
    /// Of the line that `rest` begins in.
    number: usize,
}

impl Lines<'_> {
    fn advance(&mut self, bytes: usize) {
        let (passed, rest) = self.rest.split_at(self.rest.len().min(bytes));
        self.number += passed.matches('\n').count();
        self.rest = rest;
    }

    fn peek(&mut self) -> Option<Row> {
        loop {
            let line = self.rest.lines().next()?;
            if let Some(row) = Row::new(self.number, line) {
                return Some(row);
            }
            self.skip_line();
        }
    }

    fn skip_line(&mut self) {
        self.advance(self.rest.find('\n').map_or(self.rest.len(), |end| end + 1));
    }
}

#[derive(Default)]
struct Scanner {
    statements: Vec<Statement>,
    open: Option<Tree>,
    /// What to say if the file turns out to hold no plan.
    doubt: Option<Error>,
}

pub fn statements(input: &str) -> Result<Vec<Statement>, Error> {
    let mut scanner = Scanner::default();
    let mut lines = Lines {
        rest: input,
        number: 1,
    };
    let mut header = None;
    let mut first = None;
    let mut next = lines.peek();
    while let Some(row) = next {
        if json::begins(lines.rest) {
            scanner.json(&mut lines)?;
            header = None;
            next = lines.peek();
            continue;
        }
        lines.skip_line();
        next = lines.peek();
        if row.text == frame::HEADER {
            scanner.close()?;
            header = Some(row.line);
            continue;
        }
        scanner.text(&row, next.as_ref(), header.take().is_some())?;
        first.get_or_insert(row);
    }
    if let Some(line) = header {
        return Err(Error::at(
            line,
            "no plan follows this header; save the whole output",
        ));
    }
    let whole = scanner.open.as_ref().map_or(Ok(()), Tree::check_not_cut);
    scanner.close().and(whole)?;
    if scanner.statements.is_empty() {
        let empty = || Error::at(1, "the input is empty; give it the output of EXPLAIN");
        return Err(scanner
            .doubt
            .or(first.as_ref().map(not_a_plan))
            .unwrap_or_else(empty));
    }
    Ok(scanner.statements)
}

impl Scanner {
    fn add(&mut self, nodes: Vec<Node>) -> Result<(), Error> {
        self.statements.push(slices::statement(nodes)?);
        Ok(())
    }

    fn close(&mut self) -> Result<(), Error> {
        match self.open.take() {
            Some(tree) => self.add(tree.finish()?),
            None => Ok(()),
        }
    }

    fn json(&mut self, lines: &mut Lines) -> Result<(), Error> {
        let (bytes, found) = json::read(lines.rest, lines.number)?;
        match found {
            json::Found::Plans(plans) => {
                self.close()?;
                plans.into_iter().try_for_each(|nodes| self.add(nodes))?;
            }
            json::Found::Other(doubt) => _ = self.doubt.get_or_insert(doubt),
        }
        lines.advance(bytes);
        Ok(())
    }

    fn text(&mut self, row: &Row, next: Option<&Row>, after_header: bool) -> Result<(), Error> {
        let text = row.text.as_str();
        for (opening, format) in [("- Plan:", "YAML"), ("<explain", "XML")] {
            if text.starts_with(opening) {
                let reason = format!(
                    "EXPLAIN in {format} format is not read; use FORMAT TEXT or FORMAT JSON"
                );
                return Err(Error::at(row.line, reason));
            }
        }
        let in_open_plan = self
            .open
            .as_ref()
            .is_some_and(|tree| tree.lists_as_target(row));
        if !in_open_plan && text::is_root(row, next, after_header) {
            self.close()?;
            self.open = Some(Tree::new(row)?);
        } else if after_header {
            return Err(not_a_plan(row));
        } else if text.starts_with("Optimizer:")
            || text.starts_with("Optimizer status:")
            || is_footer(text)
        {
            self.close()?;
        } else if let Some(tree) = &mut self.open {
            tree.push(row)?;
        } else if row.after_arrow().is_some() {
            let reason = format!(
                "{} has no operator above it; save the plan from its first line",
                excerpt(text)
            );
            return Err(Error::at(row.line, reason));
        } else if text.starts_with("ERROR:") {
            let reason = format!(
                "the server gave an error instead of a plan: {}",
                excerpt(text)
            );
            self.doubt.get_or_insert(Error::at(row.line, reason));
        }
        Ok(())
    }
}

/// `(12 rows)`, in any of psql's languages.
fn is_footer(text: &str) -> bool {
    let inside = text
        .strip_prefix('(')
        .and_then(|text| text.strip_suffix(')')?.split_once(' '));
    inside.is_some_and(|(count, unit)| {
        count.parse::<u32>().is_ok() && unit.chars().all(char::is_alphabetic)
    })
}

fn not_a_plan(row: &Row) -> Error {
    let reason = format!(
        "not a Greenplum or Cloudberry EXPLAIN: expected an operator or JSON, but found {}",
        excerpt(&row.text)
    );
    Error::at(row.line, reason)
}
