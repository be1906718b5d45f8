//! What the text and JSON formats have in common: a plan as a list of nodes, parents first.

use super::error::{Error, excerpt};

/// The deepest nesting of operators.
pub const MAX_DEPTH: usize = 1000;
/// The most processes on either side of a Motion.
pub const MAX_PROCESSES: u32 = 100_000;

#[derive(Default)]
pub struct Node {
    pub line: usize,
    /// 0 for the root, and at most one more than the node before.
    pub depth: usize,
    pub name: String,
    /// Set on the top node of an InitPlan, SubPlan or CTE.
    pub label: Option<Label>,
    pub motion: Option<Motion>,
    /// The size of the node's slice, where it is printed. 0 is the coordinator.
    pub segments: Option<u32>,
    /// The id of a Shared Scan.
    pub share: Option<u32>,
    /// Set on PostgreSQL's own Gather, whose workers belong to the slice that it is in.
    pub plans_workers: bool,
}

impl Node {
    /// The table that the node modifies, which is empty where ORCA leaves it out.
    pub fn modified_table(&self) -> Option<&str> {
        let (verb, target) = self.name.split_once(" on ").unwrap_or((&self.name, ""));
        match verb {
            "Insert" | "Update" | "Delete" | "Merge" => Some(target),
            _ => None,
        }
    }
}

pub enum Label {
    InitPlan {
        number: Option<u32>,
        slice: InitSlice,
    },
    /// A SubPlan or CTE, which runs in the slice that uses it.
    Inline,
}

#[derive(Clone, Copy)]
pub enum InitSlice {
    Printed(u32),
    /// The InitPlan has none of its own.
    Enclosing,
    /// JSON prints one slice for each node, so a Motion at the top of an InitPlan hides the
    /// InitPlan's.
    Hidden,
}

impl Label {
    /// Reads `InitPlan 1 (returns $0)`, `SubPlan 2` or `CTE name`.
    pub fn parse(text: &str, slice: InitSlice) -> Option<Self> {
        let (word, rest) = text.split_once(' ').unwrap_or((text, ""));
        match word {
            "InitPlan" => Some(Self::InitPlan {
                number: leading_number(rest),
                slice,
            }),
            "SubPlan" | "CTE" => Some(Self::Inline),
            _ => None,
        }
    }
}

pub struct Motion {
    pub kind: String,
    pub slice: u32,
    pub senders: u32,
    pub receivers: u32,
}

impl Motion {
    /// Checks the numbers that were found for the Motion at `node`.
    pub fn new(
        node: &Node,
        kind: String,
        slice: Option<u32>,
        senders: Option<u32>,
        receivers: Option<u32>,
    ) -> Result<Self, Error> {
        let needs =
            |what: &str| Error::at(node.line, format!("{} needs {what}", excerpt(&node.name)));

        let (Some(senders @ 1..=MAX_PROCESSES), Some(receivers @ 1..=MAX_PROCESSES)) =
            (senders, receivers)
        else {
            return Err(needs(&format!(
                "its numbers of senders and receivers, each from 1 to {MAX_PROCESSES}"
            )));
        };
        let Some(slice @ 1..) = slice else {
            return Err(needs(
                "a slice number above 0; if the line was cut or wrapped, save the plan again",
            ));
        };

        Ok(Self {
            kind,
            slice,
            senders,
            receivers,
        })
    }
}

/// Counts each node's children, subplans aside.
pub fn count_inputs(nodes: &[Node]) -> Vec<usize> {
    let mut inputs = vec![0; nodes.len()];
    let mut ancestors = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        ancestors.truncate(node.depth);
        if let Some(&parent) = ancestors.last()
            && node.label.is_none()
        {
            inputs[parent] += 1;
        }
        ancestors.push(index);
    }
    inputs
}

pub fn too_deep(line: usize) -> Error {
    let reason = format!("the plan is nested deeper than the limit of {MAX_DEPTH} levels");
    Error::at(line, reason)
}

pub fn leading_number(text: &str) -> Option<u32> {
    let digits = text.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}
