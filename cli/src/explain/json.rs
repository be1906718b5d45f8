//! `FORMAT JSON`.
//!
//! serde_json checks the syntax and decodes strings. The nesting is followed here, on a stack,
//! because building a value recurses, stops at 64 levels of operators, and forgets the lines.

use std::collections::HashMap;

use serde::de::IgnoredAny;

use super::error::Error;
use super::names::motion_kind;
use super::node::{InitSlice, Label, MAX_DEPTH, Motion, Node, too_deep};

/// A level of operators is an object and a list. The rest is room for statistics.
const MAX_OPEN_BRACKETS: usize = 2 * MAX_DEPTH + 16;

const PLAN_KEY: &str = "\"Plan\"";

pub enum Found {
    Plans(Vec<Vec<Node>>),
    /// Something else in braces, such as a literal in the SQL, and why it is no plan.
    Other(Error),
}

/// Whether `text` begins with an object that has a key, or with a list of such objects.
pub fn begins(text: &str) -> bool {
    let text = text.trim_start();
    let object = text.strip_prefix('[').unwrap_or(text).trim_start();
    object
        .strip_prefix('{')
        .is_some_and(|inside| inside.trim_start().starts_with('"'))
}

/// Reads the value that `text` begins with, on line `line`. Returns the number of bytes to pass
/// over, and what they held.
pub fn read(text: &str, line: usize) -> Result<(usize, Found), Error> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    if let Some(Err(cause)) = values.next() {
        return judge_invalid(text, line, &cause);
    }
    let (value, after) = text.split_at(values.byte_offset());
    let length = first_lines(text, value.lines().count()).len();

    let plans = Walk::default().plans(value, line)?;
    if plans.is_empty() {
        let reason = "not a Greenplum or Cloudberry EXPLAIN: this JSON has no \"Plan\" object";
        return Ok((length, Found::Other(Error::at(line, reason))));
    }

    let rest_of_line = after.lines().next().unwrap_or_default();
    if rest_of_line.contains(PLAN_KEY) {
        let reason = "two JSON plans share a line; put each on a line of its own";
        return Err(Error::at(line, reason));
    }
    Ok((length, Found::Plans(plans)))
}

/// Invalid JSON is refused if it is a plan, and passed over otherwise.
fn judge_invalid(
    text: &str,
    line: usize,
    cause: &serde_json::Error,
) -> Result<(usize, Found), Error> {
    let lines = if cause.is_eof() {
        text.trim_end().lines().count()
    } else {
        cause.line()
    };
    let valid_lines = lines.saturating_sub(1);

    // The position in serde_json's message is not the file's.
    let message = cause.to_string();
    let what = message.split(" at line ").next().unwrap_or_default();
    let error = Error::at(
        line + valid_lines,
        format!("invalid JSON: {what}; save the whole output, unwrapped"),
    );

    if first_lines(text, lines).contains(PLAN_KEY) {
        return Err(error);
    }
    // The line that broke the JSON may belong to a plan in text.
    Ok((first_lines(text, valid_lines).len(), Found::Other(error)))
}

/// At least one line, so that the caller always advances.
fn first_lines(text: &str, count: usize) -> &str {
    let lines = text.split_inclusive('\n').take(count.max(1));
    &text[..lines.map(str::len).sum()]
}

/// A plan node's scalar fields, still in JSON.
#[derive(Default)]
struct Fields<'a>(HashMap<&'a str, &'a str>);

impl Fields<'_> {
    fn string(&self, key: &str) -> Option<String> {
        serde_json::from_str(self.0.get(key)?).ok()
    }

    fn number(&self, key: &str) -> Option<u32> {
        self.0.get(key)?.parse().ok()
    }
}

/// An object or list that has begun and not yet ended.
enum Open<'a> {
    /// A plan node, by its index.
    Node(usize, Fields<'a>),
    /// A node's `"Plans"`.
    Children,
    Other,
}

#[derive(Default)]
struct Walk<'a> {
    open: Vec<Open<'a>>,
    /// How many of `open` are nodes.
    depth: usize,
    nodes: Vec<Node>,
    plans: Vec<Vec<Node>>,
}

impl<'a> Walk<'a> {
    /// `json` has been checked.
    fn plans(mut self, mut json: &'a str, mut line: usize) -> Result<Vec<Vec<Node>>, Error> {
        // A string turns out to be a key at the colon after it.
        let mut last_scalar = "";
        let mut key = None;

        while !json.is_empty() {
            let (token, rest) = json.split_at(token_length(json));
            json = rest;

            match token {
                "\n" => line += 1,
                " " | "\t" | "," => {}
                ":" => key = Some(last_scalar.trim_matches('"')),
                "{" | "[" => self.begin(token, key.take(), line)?,
                "}" | "]" => self.end()?,
                scalar => {
                    last_scalar = scalar;
                    if let Some(key) = key.take()
                        && let Some(Open::Node(_, fields)) = self.open.last_mut()
                    {
                        fields.0.insert(key, scalar);
                    }
                }
            }
        }
        Ok(self.plans)
    }

    fn begin(&mut self, bracket: &str, key: Option<&str>, line: usize) -> Result<(), Error> {
        let is_root = self.depth == 0 && key == Some("Plan");
        let is_child = matches!(self.open.last(), Some(Open::Children));
        let is_node = bracket == "{" && (is_root || is_child);
        if self.depth + usize::from(is_node) > MAX_DEPTH || self.open.len() > MAX_OPEN_BRACKETS {
            return Err(too_deep(line));
        }

        let open = if is_node {
            self.nodes.push(Node {
                line,
                depth: self.depth,
                ..Node::default()
            });
            self.depth += 1;
            Open::Node(self.nodes.len() - 1, Fields::default())
        } else if key == Some("Plans") && matches!(self.open.last(), Some(Open::Node(..))) {
            Open::Children
        } else {
            Open::Other
        };
        self.open.push(open);
        Ok(())
    }

    fn end(&mut self) -> Result<(), Error> {
        if let Some(Open::Node(index, fields)) = self.open.pop() {
            fill(&mut self.nodes[index], &fields)?;

            self.depth -= 1;
            if self.depth == 0 {
                self.plans.push(std::mem::take(&mut self.nodes));
            }
        }
        Ok(())
    }
}

fn token_length(json: &str) -> usize {
    if !json.starts_with('"') {
        let end = json.find(['{', '}', '[', ']', ':', ',', ' ', '\t', '\n']);
        return end.unwrap_or(json.len()).max(1);
    }

    let mut is_escaped = false;
    for (at, byte) in json.bytes().enumerate().skip(1) {
        if byte == b'"' && !is_escaped {
            return at + 1;
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    json.len()
}

/// Gives `node` the name that text would print, and the rest of what its fields say.
fn fill(node: &mut Node, fields: &Fields) -> Result<(), Error> {
    let Some(node_type) = fields.string("Node Type") else {
        return Err(Error::at(node.line, "the plan node has no \"Node Type\""));
    };
    node.name = match fields.string("Operation") {
        Some(operation) if node_type == "ModifyTable" || node_type == "DML" => operation,
        _ => node_type,
    };
    node.segments = fields.number("Segments");
    node.share = fields.number("Share ID");
    node.plans_workers = fields.number("Workers Planned").is_some();

    let slice = fields.number("Slice");
    let target = ["Relation Name", "Function Name", "CTE Name"]
        .into_iter()
        .find_map(|key| fields.string(key));
    if let Some((kind, _)) = motion_kind(&node.name) {
        let senders = fields.number("Senders");
        let receivers = fields.number("Receivers");
        let motion = Motion::new(node, kind, slice, senders, receivers)?;
        node.name = format!("{} {}:{}", node.name, motion.senders, motion.receivers);
        node.motion = Some(motion);
    } else if let Some(target) = target {
        node.name = format!("{} on {target}", node.name);
    }

    let initplan_slice = match (&node.motion, slice) {
        (Some(_), _) => InitSlice::Hidden,
        (None, Some(number)) => InitSlice::Printed(number),
        (None, None) => InitSlice::Enclosing,
    };
    node.label = ["Subplan Name", "Parent Relationship"]
        .into_iter()
        .find_map(|key| Label::parse(&fields.string(key)?, initplan_slice));
    Ok(())
}
