//! `FORMAT TEXT`: a tree drawn with arrows and indentation.
//!
//! Only the order of indents counts, never their size, so a plan may be shifted or indented with
//! tabs.

use std::collections::{BTreeMap, BTreeSet};

use super::crosscheck::{INITPLAN, MOTION, Reading, SHARED_SCAN};
use super::error::{Error, excerpt};
use super::names::{can_be_leaf, fewest_inputs, kind_of, motion_kind};
use super::node::{
    InitSlice, Label, MAX_DEPTH, Motion, Node, count_inputs, leading_number, too_deep,
};
use super::row::Row;

const ANNOTATIONS: [&str; 5] = ["(slice", "(cost=", "(actual ", "(never executed", "(rows="];

/// Whether `row` is the top operator of a plan. That one has no arrow, so it must be told from SQL
/// and prose.
pub fn is_root(row: &Row, next: Option<&Row>, after_header: bool) -> bool {
    let (name, annotations) = split_name(&row.text);
    if let Some((_, sides)) = motion_kind(name)
        && (sides.contains(':') || !annotations.is_empty())
    {
        return true;
    }

    let kind = kind_of(name);
    let is_word = |c: char| c.is_ascii_alphabetic() || " -".contains(c);
    if !kind.starts_with(char::is_uppercase) || !kind.chars().all(is_word) {
        return false;
    }

    // Costs, or psql's header, vouch for an operator that is not known.
    let has_child = next.is_some_and(|next| next.after_arrow().is_some());
    let has_detail = next.is_some_and(|next| next.indent > row.indent && next.text.contains(": "));
    if annotations.contains("(cost=") || (after_header && (has_child || has_detail)) {
        return true;
    }

    // One word alone, such as `Result`, could as well be a title.
    let is_known = fewest_inputs(kind) > 0 || can_be_leaf(kind);
    let is_title = !row.text.contains(' ') && !next.is_none_or(can_follow_an_operator);
    is_known && (after_header || has_child || !is_title)
}

/// Whether what follows an arrow is surely an operator, and not some other tool's list.
pub fn is_operator(text: &str) -> bool {
    let (name, annotations) = split_name(text);
    let kind = kind_of(name);
    !annotations.is_empty() || fewest_inputs(kind) > 0 || can_be_leaf(kind)
}

/// Whether `row` is a detail, a footer or a heading.
fn can_follow_an_operator(row: &Row) -> bool {
    let is_detail = row.text.contains(": ") && !row.text.contains("(slice");
    is_detail || row.text.starts_with('(') || label(row).is_some()
}

fn label(row: &Row) -> Option<Label> {
    let (_, annotations) = split_name(&row.text);
    let slice = match number_after(annotations, "(slice") {
        Some(number) => InitSlice::Printed(number),
        None => InitSlice::Enclosing,
    };
    Label::parse(&row.text, slice)
}

/// Splits an operator's name from the annotations after it. A quoted identifier may hold anything.
fn split_name(text: &str) -> (&str, &str) {
    let mut is_quoted = false;
    for (at, c) in text.char_indices() {
        if c == '"' {
            is_quoted = !is_quoted;
        } else if c == '(' && !is_quoted {
            let (name, rest) = text.split_at(at);
            if ANNOTATIONS.iter().any(|opening| rest.starts_with(opening)) {
                return (name.trim_end(), rest);
            }
        }
    }
    (text, "")
}

fn number_after(text: &str, marker: &str) -> Option<u32> {
    leading_number(text.split_once(marker)?.1.trim_start())
}

fn operator(line: usize, depth: usize, text: &str) -> Result<Node, Error> {
    let (name, annotations) = split_name(text);
    let mut node = Node {
        line,
        depth,
        name: name.to_owned(),
        segments: number_after(annotations, "segments:"),
        ..Node::default()
    };

    if let Some((kind, sides)) = motion_kind(name) {
        let slice = number_after(annotations, "(slice");
        let senders = leading_number(sides.trim_start());
        let receivers = number_after(sides, ":");
        node.motion = Some(Motion::new(&node, kind, slice, senders, receivers)?);
    } else if kind_of(name) == "Shared Scan"
        && let Some((_, ids)) = name.split_once("slice:id")
    {
        node.share = number_after(ids, ":");
    }
    Ok(node)
}

/// A line such as `InitPlan 1`, which labels the operator after it.
struct Heading {
    label: Label,
    line: usize,
    indent: usize,
}

/// A plan that is being read.
pub struct Tree {
    nodes: Vec<Node>,
    root_indent: usize,
    /// The indents of the last node and of its ancestors below the root, outermost first.
    indents: Vec<usize>,
    /// It waits for its operator.
    heading: Option<Heading>,
    /// The SubPlans that expressions name, each with the first line that does.
    named_subplans: BTreeMap<u32, usize>,
    /// Those that have had their headings.
    printed_subplans: BTreeSet<u32>,
    /// Whether one of the lines that come after a whole plan has been seen.
    has_trailer: bool,
}

impl Tree {
    pub fn new(root: &Row) -> Result<Self, Error> {
        Ok(Self {
            nodes: vec![operator(root.line, 0, &root.text)?],
            root_indent: root.indent,
            indents: Vec::new(),
            heading: None,
            named_subplans: BTreeMap::new(),
            printed_subplans: BTreeSet::new(),
            has_trailer: false,
        })
    }

    /// DML on a partitioned table lists each partition in a line that looks like an operator.
    pub fn lists_as_target(&self, row: &Row) -> bool {
        self.last().modified_table().is_some() && row.text.contains(" on ")
    }

    /// A row that is no operator and no heading is taken for a detail.
    pub fn push(&mut self, row: &Row) -> Result<Reading, Error> {
        if let Some(text) = row.after_arrow() {
            self.has_trailer = false;
            self.push_operator(row, text)?;
            return Ok(self.last_reading());
        }

        if let Some(label) = label(row) {
            let reading = match label {
                Label::InitPlan { .. } => Reading::Part(INITPLAN),
                Label::Inline => Reading::Other,
            };
            self.check_no_heading()?;
            self.printed_subplans
                .extend(number_after(&row.text, "SubPlan"));
            self.heading = Some(Heading {
                label,
                line: row.line,
                indent: row.indent,
            });
            return Ok(reading);
        }

        // Statistics and settings stand as far left as the root. Details are indented.
        self.has_trailer |= row.indent <= self.root_indent && row.text.contains(": ");
        let references = row.text.split("SubPlan ").skip(1);
        for number in references.filter_map(leading_number) {
            self.named_subplans.entry(number).or_insert(row.line);
        }

        if row.text.starts_with("Workers Planned:")
            && let Some(node) = self.nodes.last_mut()
        {
            node.plans_workers = true;
        }
        Ok(Reading::Skipped)
    }

    /// What the last operator adds to the plan's shape.
    pub fn last_reading(&self) -> Reading {
        match self.last() {
            Node {
                motion: Some(_), ..
            } => Reading::Part(MOTION),
            Node { share: Some(_), .. } => Reading::Part(SHARED_SCAN),
            _ => Reading::Other,
        }
    }

    fn push_operator(&mut self, row: &Row, text: &str) -> Result<(), Error> {
        let (label, indent) = match self.heading.take() {
            Some(heading) => (Some(heading.label), heading.indent),
            None => (None, row.indent),
        };

        // The first arrow can only be the root's child, wherever it stands.
        if indent <= self.root_indent && self.nodes.len() > 1 {
            let reason = "the operator is not indented below the first; \
                          save the plan unwrapped, with its indentation";
            return Err(Error::at(row.line, reason));
        }

        while self.indents.last().is_some_and(|&above| above >= indent) {
            self.indents.pop();
        }
        self.indents.push(indent);
        let depth = self.indents.len();
        if depth >= MAX_DEPTH {
            return Err(too_deep(row.line));
        }

        self.nodes.push(Node {
            label,
            ..operator(row.line, depth, text)?
        });
        Ok(())
    }

    fn last(&self) -> &Node {
        self.nodes.last().expect("a tree has a root")
    }

    fn check_no_heading(&self) -> Result<(), Error> {
        match &self.heading {
            Some(heading) => Err(Error::at(
                heading.line,
                "no operator follows this heading; save the whole plan",
            )),
            None => Ok(()),
        }
    }

    /// For a plan that seems to be followed at once by another, with no trailer or footer. Unless it
    /// ends in a leaf, that other plan is really the rest of a wrapped line.
    pub fn check_ends_in_a_leaf(&self) -> Result<(), Error> {
        let last = self.last();
        if can_be_leaf(kind_of(&last.name)) {
            return Ok(());
        }
        let reason = format!(
            "another plan seems to begin before an input of {}; save the whole plan, unwrapped",
            excerpt(&last.name)
        );
        Err(Error::at(last.line, reason))
    }

    /// For a plan whose text just stops. An `Append` has any number of inputs, and a SubPlan comes
    /// after them all, so there it would look whole even if it had been cut.
    pub fn check_uncut(&self) -> Result<(), Error> {
        if self.has_trailer {
            return Ok(());
        }
        let remedy = "save it down to its line `Optimizer:`";

        let mut named = self.named_subplans.iter();
        if let Some((number, &line)) = named.find(|(it, _)| !self.printed_subplans.contains(it)) {
            let reason = format!("the plan ends before SubPlan {number}; {remedy}");
            return Err(Error::at(line, reason));
        }

        // Going backwards, the first node at each smaller depth is an ancestor of the last.
        let mut depth = self.last().depth + 1;
        for node in self.nodes.iter().rev() {
            if node.depth < depth && kind_of(&node.name).ends_with("Append") {
                let reason = format!(
                    "the plan ends inside {}, which may have more inputs; {remedy}",
                    excerpt(&node.name)
                );
                return Err(Error::at(node.line, reason));
            }
            depth = depth.min(node.depth);
        }
        Ok(())
    }

    /// Returns the nodes, unless an operator lacks an input, as it does when lines or indents are
    /// lost.
    pub fn finish(self) -> Result<Vec<Node>, Error> {
        self.check_no_heading()?;

        // Innermost first, since that is nearest to where a plan was cut.
        let inputs = count_inputs(&self.nodes);
        for (node, &count) in self.nodes.iter().zip(&inputs).rev() {
            let fewest = match node.motion {
                Some(_) => 1,
                None => fewest_inputs(kind_of(&node.name)),
            };
            if count < fewest {
                let reason = format!(
                    "{} lacks an input; save the whole plan, unwrapped and with its indentation",
                    excerpt(&node.name)
                );
                return Err(Error::at(node.line, reason));
            }
        }
        Ok(self.nodes)
    }
}
