//! Refuses a result that lacks a slice or an exchange which is in the text.
//!
//! The reader of text goes by lines and passes over those that it does not know, as it must: most
//! are details, SQL or prose. So a line that was wrapped or mangled could vanish without an error.
//! This module looks at the same text in a way that layout cannot disturb. It drops all white
//! space, line breaks included, and finds every mention of a Motion, an InitPlan, a shared scan or
//! a slice. Each mention must then be in the result.

use std::ops::Range;

use super::error::{Error, excerpt};
use super::model::Statement;
use super::names::is_exchange;
use super::node::{Node, leading_number};
use super::row::{Cursor, Row};

/// The words that can come before `Motion`, from the last to the first.
const MOTION_WORDS: [&str; 7] = [
    "Workers",
    "Gather",
    "Broadcast",
    "Redistribute",
    "Explicit",
    "Vec",
    "->",
];

/// The parts that a plan's shape is built from, as messages name them.
pub const MOTION: &str = "a Motion";
pub const INITPLAN: &str = "an InitPlan";
pub const SHARED_SCAN: &str = "a shared scan";

const JOINED: &str = "joined to its end; save the plan with each operator on a line of its own";

/// What the reader of text made of a line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Skipped,
    Part(&'static str),
    /// An operator or a heading that adds nothing to the shape.
    Other,
}

/// What a piece of the text speaks of.
#[derive(Clone, Copy)]
enum Subject {
    /// Something that the plan is built from. It must be on one line, and that line must be read.
    Part(&'static str),
    /// A slice that is only referred to, as in the statistics. Its statement must have it.
    Slice(u32),
}

struct Mention {
    subject: Subject,
    first_line: usize,
    last_line: usize,
}

/// Everything that a text says about the shape of its plans.
pub struct Mentions<'a> {
    input: &'a str,
    /// In the order of the text.
    mentions: Vec<Mention>,
}

impl<'a> Mentions<'a> {
    pub fn find(input: &'a str) -> Self {
        let squeezed = Squeezed::new(input);

        let mut mentions = Vec::new();
        let mut at = 0;
        while at < squeezed.text.len() {
            let Some((subject, span)) = mention_at(&squeezed.text, at) else {
                at += 1;
                continue;
            };
            mentions.push(Mention {
                subject,
                first_line: squeezed.line_at(span.start),
                last_line: squeezed.line_at(span.end - 1),
            });
            at = span.end;
        }
        Self { input, mentions }
    }

    /// Comes before the plans are read, because a wrapped line can cause any other error.
    pub fn check_unwrapped(&self) -> Result<(), Error> {
        for mention in &self.mentions {
            if let Subject::Part(part) = mention.subject
                && mention.first_line != mention.last_line
            {
                let complaint = format!(
                    "is wrapped in the middle of {part}; save the plan without wrapping its lines"
                );
                return Err(self.refuse(mention, &complaint));
            }
        }
        Ok(())
    }

    /// Checks that a line speaks of no part but the one that was read from it.
    pub fn check_line(&self, line: usize, read: Reading) -> Result<(), Error> {
        let first = self
            .mentions
            .partition_point(|mention| mention.first_line < line);
        let on_this_line = self.mentions[first..]
            .iter()
            .take_while(|mention| mention.first_line == line);

        let mut unmatched = read;
        for mention in on_this_line {
            let Subject::Part(part) = mention.subject else {
                continue;
            };
            let complaint = match unmatched {
                Reading::Part(own) if own == part => {
                    unmatched = Reading::Other;
                    continue;
                }
                Reading::Skipped => format!(
                    "has {part} that is no part of a plan; save the plan as plain text, \
                     with `->` before each operator but the first"
                ),
                Reading::Part(_) | Reading::Other => format!("has {part} {JOINED}"),
            };
            return Err(self.refuse(mention, &complaint));
        }
        Ok(())
    }

    /// Checks the result, in which each statement comes with its first line.
    pub fn check_slices(&self, statements: &[(usize, Statement)]) -> Result<(), Error> {
        for mention in &self.mentions {
            // What comes before all plans can only be about the first.
            let begun = statements.partition_point(|(line, _)| *line <= mention.first_line);
            let (_, statement) = &statements[begun.saturating_sub(1)];

            if let Subject::Slice(number) = mention.subject
                && statement.position(number).is_none()
            {
                let complaint = format!(
                    "names slice {number}, but no Motion or InitPlan begins it; \
                     save the whole plan, unwrapped"
                );
                return Err(self.refuse(mention, &complaint));
            }
        }
        Ok(())
    }

    fn refuse(&self, mention: &Mention, complaint: &str) -> Error {
        let line = mention.first_line;
        let text = self.input.lines().nth(line - 1).unwrap_or_default();
        Error::at(line, format!("{} {complaint}", excerpt(text)))
    }
}

/// Refuses a row of a plan that has swallowed the next operator or heading. The operators below that
/// one would be given to another parent, and so perhaps to another slice.
pub fn check_unjoined(row: &Row) -> Result<(), Error> {
    // SQL has an arrow too, but PostgreSQL prints no word after it that is capitalized.
    let is_capitalized = |text: &str| {
        let mut letters = text.trim_start().chars();
        letters.next().is_some_and(|c| c.is_ascii_uppercase())
            && letters.next().is_some_and(|c| c.is_ascii_lowercase())
    };
    let text = without_quotes(row.after_arrow().unwrap_or(&row.text));
    let has_operator = text.split("->").skip(1).any(is_capitalized);

    // In an expression, a bracket closes after a SubPlan's number.
    let words: Vec<_> = text.split(' ').collect();
    let has_heading = match words[..] {
        [_, .., "SubPlan", number] => number.parse::<u32>().is_ok(),
        [_, .., "CTE", name] => name != "Scan",
        _ => false,
    };

    if has_operator || has_heading {
        let reason = format!("{} has another line {JOINED}", excerpt(&row.text));
        return Err(Error::at(row.line, reason));
    }
    Ok(())
}

/// Refuses an exchange of another engine, whose plan would otherwise seem to be one slice.
pub fn check_exchanges(nodes: &[Node]) -> Result<(), Error> {
    for node in nodes {
        if is_exchange(&node.name) && node.motion.is_none() && !node.plans_workers {
            let reason = format!(
                "{} moves rows between processes, but is not a Motion with a slice; \
                 only plans of Greenplum and Cloudberry are read",
                excerpt(&node.name)
            );
            return Err(Error::at(node.line, reason));
        }
    }
    Ok(())
}

/// The input without white space, and without what is in quotes, since that may hold anything.
struct Squeezed {
    text: String,
    /// For each row, its offset in `text` and its line.
    rows: Vec<(usize, usize)>,
}

impl Squeezed {
    fn new(input: &str) -> Self {
        let mut squeezed = Self {
            text: String::new(),
            rows: Vec::new(),
        };

        let mut cursor = Cursor::new(input);
        while let Some(row) = cursor.next_row() {
            squeezed.push(&row);
            cursor.skip_line();
        }
        squeezed
    }

    fn push(&mut self, row: &Row) {
        self.rows.push((self.text.len(), row.line));
        self.text.extend(without_quotes(&row.text).split(' '));
    }

    fn line_at(&self, offset: usize) -> usize {
        let begun = self.rows.partition_point(|&(start, _)| start <= offset);
        self.rows[begun - 1].1
    }
}

/// Each quoted piece becomes its opening quote. A quote that the row does not close hides nothing.
fn without_quotes(mut rest: &str) -> String {
    let mut text = String::new();
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        text.push(c);
        if matches!(c, '"' | '\'')
            && let Some((_, after)) = rest.split_once(c)
        {
            rest = after;
        }
    }
    text
}

/// The mention whose keyword begins at this offset of a squeezed text, with all of its span.
fn mention_at(text: &str, at: usize) -> Option<(Subject, Range<usize>)> {
    let (mut before, here) = text.split_at_checked(at)?;

    let (subject, after) = if let Some(after) = after_motion(here) {
        for word in MOTION_WORDS {
            before = before.strip_suffix(word).unwrap_or(before);
        }
        (Subject::Part(MOTION), after)
    } else if let Some(after) = after_initplan(here) {
        (Subject::Part(INITPLAN), after)
    } else if let Some(after) = after_shared_scan(here) {
        before = before.strip_suffix("->").unwrap_or(before);
        (Subject::Part(SHARED_SCAN), after)
    } else {
        let (number, after) = slice(here)?;
        (Subject::Slice(number), after)
    };
    Some((subject, before.len()..text.len() - after.len()))
}

/// What follows `Motion3:1(slice2;`.
fn after_motion(text: &str) -> Option<&str> {
    let (senders, rest) = number(text.strip_prefix("Motion")?)?;
    let (_, rest) = number(rest.strip_prefix(':')?)?;
    let (_, rest) = slice(rest)?;

    // Only its size tells a single sender on a segment from one in the coordinator.
    if senders == 1
        && let Some(rest) = rest.strip_prefix("segments:1")
    {
        return Some(rest);
    }
    Some(rest)
}

/// What follows the `InitPlan1` of a heading. In an expression, a bracket closes after it.
fn after_initplan(text: &str) -> Option<&str> {
    let rest = text.strip_prefix("InitPlan")?;
    let rest = rest.trim_start_matches(|c: char| c.is_ascii_digit());

    let follows_a_heading = ["(returns", "(slice", "->"];
    if follows_a_heading.iter().any(|next| rest.starts_with(next)) {
        Some(rest)
    } else {
        None
    }
}

/// What follows `SharedScan(shareslice:id1:0`.
fn after_shared_scan(text: &str) -> Option<&str> {
    let (_, rest) = number(text.strip_prefix("SharedScan(shareslice:id")?)?;
    let (_, rest) = number(rest.strip_prefix(':')?)?;
    Some(rest)
}

/// Splits `(slice2;` or `(slice2)` off, and returns its number.
fn slice(text: &str) -> Option<(u32, &str)> {
    let (slice, rest) = number(text.strip_prefix("(slice")?)?;
    Some((slice, rest.strip_prefix([';', ')'])?))
}

fn number(text: &str) -> Option<(u32, &str)> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    Some((leading_number(text)?, rest))
}
