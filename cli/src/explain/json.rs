//! `FORMAT JSON`.
//!
//! serde_json checks the syntax and decodes strings. The nesting is followed here, on a stack, because building a
//! value recurses, stops at 64 levels of operators, and forgets the lines.

use std::collections::HashMap;

use serde::de::IgnoredAny;

use super::node::{InitSlice, Label, Motion, Node};
use super::{Error, MAX_DEPTH};

pub enum Found {
    Plans(Vec<Vec<Node>>),
    /// Something else in braces, such as a literal in the SQL, and why it is no plan.
    Other(Error),
}

/// The text from the first key on, if `text` begins with an object or a list of objects.
fn first_key(text: &str) -> Option<&str> {
    let text = text.trim_start();
    let object = text.strip_prefix('[').unwrap_or(text).trim_start();
    Some(object.strip_prefix('{')?.trim_start()).filter(|key| key.starts_with('"'))
}

pub fn begins(text: &str) -> bool {
    first_key(text).is_some()
}

/// Reads the value that `text` begins with, on line `line`, and returns the bytes to pass over with what they held.
pub fn read(text: &str, line: usize) -> Result<(usize, Found), Error> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let checked = values.next();
    let through_line = |count: usize| {
        text.split_inclusive('\n')
            .take(count.max(1))
            .map(str::len)
            .sum()
    };
    if let Some(Err(cause)) = checked {
        let message = cause.to_string();
        let what = message.split(" at line ").next().unwrap_or_default();
        let lines = if cause.is_eof() {
            text.trim_end().lines().count()
        } else {
            cause.line()
        };
        let error = Error::at(
            line + lines.saturating_sub(1),
            format!("invalid JSON: {what}; save the whole output, unwrapped"),
        );
        if text[..through_line(lines)].contains("\"Plan\"") {
            return Err(error);
        }
        // The line that broke the JSON may belong to a plan in text.
        return Ok((through_line(lines.saturating_sub(1)), Found::Other(error)));
    }
    let value = &text[..values.byte_offset()];
    let plans = Walk::default().plans(value, line)?;
    if plans.is_empty() {
        let doubt = Error::at(
            line,
            "not a Greenplum or Cloudberry EXPLAIN: this JSON has no \"Plan\" object",
        );
        return Ok((through_line(value.lines().count()), Found::Other(doubt)));
    }
    if text[value.len()..]
        .lines()
        .next()
        .is_some_and(|rest| rest.contains("\"Plan\""))
    {
        return Err(Error::at(
            line,
            "two JSON plans share a line; put each on a line of its own",
        ));
    }
    Ok((through_line(value.lines().count()), Found::Plans(plans)))
}

/// An object or list that has begun and not yet ended.
enum Open<'a> {
    /// A plan node, by its index, with its scalar fields still in JSON.
    Node(usize, HashMap<&'a str, &'a str>),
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
        let mut previous = "";
        let mut key = "";
        while !json.is_empty() {
            let token;
            (token, json) = json.split_at(token_length(json));
            match token {
                "\n" => line += 1,
                " " | "\t" | "," => {}
                ":" => key = previous.trim_matches('"'),
                "{" | "[" => self.begin(token, std::mem::take(&mut key), line)?,
                "}" | "]" => self.end()?,
                scalar => {
                    previous = scalar;
                    let key = std::mem::take(&mut key);
                    if let Some(Open::Node(_, fields)) =
                        self.open.last_mut().filter(|_| !key.is_empty())
                    {
                        fields.insert(key, scalar);
                    }
                }
            }
        }
        Ok(self.plans)
    }

    fn begin(&mut self, bracket: &str, key: &str, line: usize) -> Result<(), Error> {
        let is_node = bracket == "{"
            && (matches!(self.open.last(), Some(Open::Children))
                || self.depth == 0 && key == "Plan");
        // A level of operators is an object and a list; the rest is room for statistics.
        if self.depth + usize::from(is_node) > MAX_DEPTH || self.open.len() > 2 * MAX_DEPTH + 16 {
            return Err(Error::too_deep(line));
        }
        let open = if is_node {
            self.nodes.push(Node {
                line,
                depth: self.depth,
                ..Node::default()
            });
            self.depth += 1;
            Open::Node(self.nodes.len() - 1, HashMap::new())
        } else if key == "Plans" && matches!(self.open.last(), Some(Open::Node(..))) {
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
    if json.starts_with('"') {
        let mut escaped = false;
        let end = json.bytes().skip(1).position(|byte| {
            let closes = byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            closes
        });
        return end.map_or(json.len(), |end| end + 2);
    }
    json.bytes()
        .position(|byte| b"{}[]:, \t\n".contains(&byte))
        .unwrap_or(json.len())
        .max(1)
}

fn fill(node: &mut Node, fields: &HashMap<&str, &str>) -> Result<(), Error> {
    let string = |key| {
        fields
            .get(key)
            .and_then(|json| serde_json::from_str::<String>(json).ok())
    };
    let number = |key| fields.get(key).and_then(|json| json.parse::<u32>().ok());

    let node_type = string("Node Type")
        .ok_or_else(|| Error::at(node.line, "the plan node has no \"Node Type\""))?;
    node.name = string("Operation")
        .filter(|_| node_type == "ModifyTable" || node_type == "DML")
        .unwrap_or(node_type);
    node.segments = number("Segments");
    node.share = number("Share ID");
    if let Some((kind, _)) = Motion::kind(&node.name) {
        let motion = Motion::new(
            node,
            kind,
            number("Slice"),
            [number("Senders"), number("Receivers")],
        )?;
        node.name = format!("{} {}:{}", node.name, motion.senders, motion.receivers);
        node.motion = Some(motion);
    } else if let Some(target) = ["Relation Name", "Function Name", "CTE Name"]
        .into_iter()
        .find_map(string)
    {
        node.name = format!("{} on {target}", node.name);
    }
    let slice = match node.motion {
        Some(_) => InitSlice::Hidden,
        None => number("Slice").map_or(InitSlice::Enclosing, InitSlice::Printed),
    };
    node.label = ["Subplan Name", "Parent Relationship"]
        .into_iter()
        .find_map(|key| Label::parse(&string(key)?, slice));
    Ok(())
}
