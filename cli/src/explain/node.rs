//! What the text and JSON formats have in common: a plan as a list of nodes, parents first.

use super::{Error, MAX_PROCESSES, excerpt};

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
}

impl Node {
    /// The table that the node modifies, which is empty where ORCA leaves it out.
    pub fn modified_table(&self) -> Option<&str> {
        let (verb, target) = self.name.split_once(" on ").unwrap_or((&self.name, ""));
        matches!(verb, "Insert" | "Update" | "Delete" | "Merge").then_some(target)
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
    /// JSON prints one slice for each node, so a Motion at the top of an InitPlan hides the InitPlan's.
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
    /// The kind of Motion that an operator's name begins with, and the text after it.
    pub fn kind(name: &str) -> Option<(String, &str)> {
        let (words, rest) = name.split_once(" Motion")?;
        // Cloudberry's vectorized executor prefixes the operators that it takes over.
        let words = words.strip_prefix("Vec ").unwrap_or(words);
        let capitalized = |word: &str| {
            word.starts_with(char::is_uppercase) && word.chars().all(|c| c.is_ascii_alphabetic())
        };
        words
            .split(' ')
            .all(capitalized)
            .then(|| (words.to_ascii_lowercase().replace(' ', "_"), rest))
    }

    pub fn new(
        node: &Node,
        kind: String,
        slice: Option<u32>,
        sides: [Option<u32>; 2],
    ) -> Result<Self, Error> {
        let refuse =
            |lack: &str| Error::at(node.line, format!("{} needs {lack}", excerpt(&node.name)));
        let [
            Some(senders @ 1..=MAX_PROCESSES),
            Some(receivers @ 1..=MAX_PROCESSES),
        ] = sides
        else {
            return Err(refuse(&format!(
                "its numbers of senders and receivers, each from 1 to {MAX_PROCESSES}"
            )));
        };
        let Some(slice @ 1..) = slice else {
            return Err(refuse(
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

pub fn leading_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}
