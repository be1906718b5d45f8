//! Finds the plans in a file that may also hold prompts, SQL, notices and other results.

use super::crosscheck::{self, Mentions, Reading};
use super::error::{Error, excerpt};
use super::model::Statement;
use super::node::Node;
use super::row::{Cursor, Row};
use super::text::{self, Tree};
use super::{frame, json, slices};

pub fn statements(input: &str) -> Result<Vec<Statement>, Error> {
    let mentions = Mentions::find(input);
    mentions.check_unwrapped()?;

    let mut scanner = Scanner::default();
    scanner.read(input, &mentions)?;
    if scanner.statements.is_empty() {
        return Err(scanner.explain_absence(input));
    }

    mentions.check_slices(&scanner.statements)?;
    let statements = scanner.statements.into_iter();
    Ok(statements.map(|(_, statement)| statement).collect())
}

#[derive(Default)]
struct Scanner {
    /// Each with its first line.
    statements: Vec<(usize, Statement)>,
    /// The plan in text that the next row may belong to.
    open: Option<Tree>,
    /// The line of psql's header, until the row after it has been read.
    header: Option<usize>,
    /// What to say if the file turns out to hold no plan.
    likely_cause: Option<Error>,
}

impl Scanner {
    fn read(&mut self, input: &str, mentions: &Mentions) -> Result<(), Error> {
        let mut cursor = Cursor::new(input);
        let mut next = cursor.next_row();
        while let Some(row) = next {
            if json::begins(cursor.rest) {
                self.read_json(&mut cursor)?;
                next = cursor.next_row();
            } else {
                cursor.skip_line();
                next = cursor.next_row();
                let reading = self.read_row(&row, next.as_ref())?;
                mentions.check_line(row.line, reading)?;
                if self.open.is_some() {
                    crosscheck::check_unjoined(&row)?;
                }
            }
        }

        if let Some(line) = self.header {
            let reason = "no plan follows this header; save the whole output";
            return Err(Error::at(line, reason));
        }
        self.close()
    }

    fn read_json(&mut self, cursor: &mut Cursor) -> Result<(), Error> {
        let (bytes, found) = json::read(cursor.rest, cursor.line)?;
        cursor.advance(bytes);
        self.header = None;

        match found {
            json::Found::Plans(plans) => {
                self.close()?;
                for nodes in plans {
                    self.add(nodes)?;
                }
            }
            json::Found::Other(cause) => self.note_cause(cause),
        }
        Ok(())
    }

    fn read_row(&mut self, row: &Row, next: Option<&Row>) -> Result<Reading, Error> {
        if row.text == frame::HEADER {
            self.header = Some(row.line);
            self.close()?;
            return Ok(Reading::Skipped);
        }
        let after_header = self.header.take().is_some();
        check_format(row)?;

        let is_target = matches!(&self.open, Some(tree) if tree.lists_as_target(row));
        if !is_target && text::is_root(row, next, after_header) {
            if let Some(tree) = &self.open {
                tree.check_ends_in_a_leaf()?;
            }
            self.close()?;
            return Ok(self.open.insert(Tree::new(row)?).last_reading());
        }

        if after_header {
            return Err(not_a_plan(row));
        } else if ends_a_plan(&row.text) {
            self.close_whole()?;
        } else if let Some(tree) = &mut self.open {
            return tree.push(row);
        } else if row.after_arrow().is_some_and(text::is_operator) {
            let reason = format!(
                "{} has no operator above it; save the plan from its first line",
                excerpt(&row.text)
            );
            return Err(Error::at(row.line, reason));
        } else if row.text.starts_with("ERROR:") {
            let reason = format!(
                "the server gave an error instead of a plan: {}",
                excerpt(&row.text)
            );
            self.note_cause(Error::at(row.line, reason));
        }
        Ok(Reading::Skipped)
    }

    /// Ends the open plan where its text just stops. Any surer fault in it is named first.
    fn close(&mut self) -> Result<(), Error> {
        let uncut = self.open.as_ref().map_or(Ok(()), Tree::check_uncut);
        self.close_whole().and(uncut)
    }

    /// Ends the open plan at a line that shows it to be whole.
    fn close_whole(&mut self) -> Result<(), Error> {
        match self.open.take() {
            Some(tree) => self.add(tree.finish()?),
            None => Ok(()),
        }
    }

    fn add(&mut self, nodes: Vec<Node>) -> Result<(), Error> {
        crosscheck::check_exchanges(&nodes)?;
        let first_line = nodes[0].line;
        let statement = slices::statement(nodes)?;
        self.statements.push((first_line, statement));
        Ok(())
    }

    fn note_cause(&mut self, cause: Error) {
        if self.likely_cause.is_none() {
            self.likely_cause = Some(cause);
        }
    }

    fn explain_absence(self, input: &str) -> Error {
        if let Some(cause) = self.likely_cause {
            return cause;
        }
        match Cursor::new(input).next_row() {
            Some(first) => not_a_plan(&first),
            None => Error::at(1, "the input is empty; give it the output of EXPLAIN"),
        }
    }
}

/// Refuses a row that belongs to a plan in a form that is not read.
fn check_format(row: &Row) -> Result<(), Error> {
    let reason = if row.text.starts_with("- Plan:") {
        "EXPLAIN in YAML format is not read; use FORMAT TEXT or FORMAT JSON"
    } else if row.text.starts_with("<explain") {
        "EXPLAIN in XML format is not read; use FORMAT TEXT or FORMAT JSON"
    } else if row.text.starts_with("\"Node Type\":") {
        "this JSON plan has lost its beginning; save the whole output, unwrapped"
    } else {
        return Ok(());
    };
    Err(Error::at(row.line, reason))
}

fn ends_a_plan(text: &str) -> bool {
    text.starts_with("Optimizer:") || text.starts_with("Optimizer status:") || is_footer(text)
}

/// `(12 rows)`, in any of psql's languages.
fn is_footer(text: &str) -> bool {
    if let Some(rest) = text.strip_prefix('(')
        && let Some(inside) = rest.strip_suffix(')')
        && let Some((count, unit)) = inside.split_once(' ')
    {
        count.parse::<u32>().is_ok() && unit.chars().all(char::is_alphabetic)
    } else {
        false
    }
}

fn not_a_plan(row: &Row) -> Error {
    let reason = format!(
        "not a Greenplum or Cloudberry EXPLAIN: expected an operator or JSON, but found {}",
        excerpt(&row.text)
    );
    Error::at(row.line, reason)
}
