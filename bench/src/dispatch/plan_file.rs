//! Turns a real plan into a [`Tree`], keeping its shape, names and numbers, and cuts it into stages.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::Value;

use super::tree::{Common, Node, STAGES, Tree};

/// prost refuses to decode more than 100 levels.
const MAX_DEPTH: usize = 96;
const MAX_BYTES: u64 = 16 << 20;

/// Reads `.json` as JSON, `.bin` and `.pb` as protobuf, and anything else as indented text.
pub fn read(path: &Path) -> Result<Tree> {
    let root = parse(path).with_context(|| format!("read {}", path.display()))?;
    Ok(cut(root))
}

fn parse(path: &Path) -> Result<Node> {
    ensure!(
        path.metadata()?.len() <= MAX_BYTES,
        "it is over the limit of 16 MiB"
    );

    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let root = match extension.to_str() {
        Some("json") => from_json(&read_text(path)?)?,
        Some("bin" | "pb") => {
            from_protobuf(0, &std::fs::read(path)?, 0).context("it is not protobuf")?
        }
        _ => from_text(&read_text(path)?)?,
    };

    ensure!(!root.children.is_empty(), "it holds no plan");
    ensure!(
        depth(&root) <= MAX_DEPTH,
        "it is nested deeper than {MAX_DEPTH} levels"
    );
    Ok(root)
}

fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn depth(node: &Node) -> usize {
    1 + node.children.iter().map(depth).max().unwrap_or(0)
}

fn leaf(kind: u32, name: &str) -> Node {
    Node {
        kind,
        name: name.into(),
        ..Node::default()
    }
}

/// Field names become numbers, as they would in protobuf.
fn from_json(text: &str) -> Result<Node> {
    fn add<'a>(parent: &mut Node, kind: u32, value: &'a Value, kinds: &mut HashMap<&'a str, u32>) {
        match value {
            Value::Null => {}
            Value::Bool(flag) => parent.values.push((*flag).into()),
            Value::Number(number) => parent.values.push(number.as_f64().unwrap_or(0.0) as u64),
            Value::String(text) => parent.children.push(leaf(kind, text)),
            Value::Array(items) => {
                for item in items {
                    add(parent, kind, item, kinds);
                }
            }
            Value::Object(fields) => {
                let mut node = leaf(kind, "");
                for (name, value) in fields {
                    let next = kinds.len() as u32;
                    let kind = *kinds.entry(name).or_insert(next);
                    add(&mut node, kind, value, kinds);
                }
                parent.children.push(node);
            }
        }
    }

    // Some Substrait suites put comment lines in their JSON. Blanking them keeps the line numbers.
    let lines = text.lines().map(|line| {
        if line.trim_start().starts_with("//") {
            ""
        } else {
            line
        }
    });
    let value = serde_json::from_str(&lines.collect::<Vec<_>>().join("\n"))?;

    let mut root = Node::default();
    add(&mut root, 0, &value, &mut HashMap::new());
    Ok(root)
}

/// With no schema, a field is taken for a message if it parses as one, and otherwise for text.
fn from_protobuf(kind: u32, mut bytes: &[u8], depth: usize) -> Option<Node> {
    let mut node = leaf(kind, "");
    while !bytes.is_empty() {
        match decode_key(&mut bytes).ok()? {
            (_, WireType::Varint) => node.values.push(decode_varint(&mut bytes).ok()?),
            (_, WireType::SixtyFourBit) => {
                let word = bytes.split_off(..8)?.try_into().ok()?;
                node.values.push(u64::from_le_bytes(word));
            }
            (_, WireType::ThirtyTwoBit) => {
                let word = bytes.split_off(..4)?.try_into().ok()?;
                node.values.push(u32::from_le_bytes(word).into());
            }
            (kind, WireType::LengthDelimited) => {
                let len = decode_varint(&mut bytes).ok()?;
                let field = bytes.split_off(..len as usize)?;
                if depth < MAX_DEPTH
                    && let Some(message) = from_protobuf(kind, field, depth + 1)
                {
                    node.children.push(message);
                } else {
                    node.children
                        .push(leaf(kind, &String::from_utf8_lossy(field)));
                }
            }
            (_, WireType::StartGroup | WireType::EndGroup) => return None,
        }
    }
    Some(node)
}

/// A line is a node under the last line that is indented less. Its words are its leaves and values.
fn from_text(text: &str) -> Result<Node> {
    fn close(open: &mut Vec<(usize, Node)>, root: &mut Node, from_indent: usize) {
        while let Some((_, node)) = open.pop_if(|(indent, _)| *indent >= from_indent) {
            match open.last_mut() {
                Some((_, parent)) => parent.children.push(node),
                None => root.children.push(node),
            }
        }
    }

    let mut root = Node::default();
    let mut open = Vec::new();
    for line in text.lines() {
        let Some(indent) = line.chars().position(char::is_alphanumeric) else {
            continue;
        };

        let mut node = leaf(1, "");
        for word in line.split(|c: char| !c.is_alphanumeric() && c != '_') {
            match word.parse() {
                Ok(number) => node.values.push(number),
                Err(_) if word.is_empty() => {}
                Err(_) => node.children.push(leaf(2, word)),
            }
        }

        close(&mut open, &mut root, indent);
        open.push((indent, node));
        ensure!(
            open.len() <= MAX_DEPTH,
            "it is nested deeper than {MAX_DEPTH} levels"
        );
    }

    close(&mut open, &mut root, 0);
    Ok(root)
}

/// Cuts off runs of siblings, from the leaves up, whenever they come to enough nodes. A plan too
/// small for that gets empty stages, so that every plan has the same workers.
fn cut(root: Node) -> Tree {
    fn prune(node: &mut Node, enough: usize, stages: &mut Vec<Node>) -> usize {
        let mut kept = 0;
        for mut child in std::mem::take(&mut node.children) {
            kept += prune(&mut child, enough, stages);
            node.children.push(child);
            if kept >= enough && stages.len() + 1 < STAGES {
                stages.push(Node {
                    children: std::mem::take(&mut node.children),
                    ..Node::default()
                });
                kept = 0;
            }
        }
        kept + 1
    }

    // Cuts overshoot, so an eighth of the nodes may give too few stages.
    let mut enough = root.count().div_ceil(STAGES);
    let mut stages = loop {
        let mut rest = root.clone();
        let mut stages = Vec::new();
        prune(&mut rest, enough, &mut stages);
        stages.push(rest);
        if stages.len() == STAGES || enough == 1 {
            break stages;
        }
        enough = enough * 9 / 10;
    };

    stages.resize_with(STAGES, Node::default);
    Tree {
        common: Common::default(),
        stages,
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn text_nests_by_indentation_whatever_its_line_ends() {
        let plan = "Gather 3:1\n  ->  Join\n     ->  Scan a\n     ->  Scan b\n";
        let root = from_text(plan).unwrap();
        assert_eq!(depth(&root), 5);
        assert_eq!(root.count(), 11);
        assert_eq!(root.children[0].values, [3, 1]);
        assert_eq!(
            from_text(&plan.replace('\n', "\r\n")).unwrap().walk(),
            root.walk()
        );
    }

    #[test]
    fn json_may_have_comment_lines() {
        let root =
            from_json("// q1\n{\"read\": {\"names\": [\"a\", \"b\"], \"rows\": 7}}").unwrap();
        let read = &root.children[0].children[0];
        assert_eq!(read.children.len(), 2);
        assert_eq!(read.values, [7]);
    }

    #[test]
    fn protobuf_is_read_without_a_schema_and_refused_if_cut_short() {
        let bytes = Node {
            children: vec![leaf(9, "orders")],
            ..leaf(7, "")
        }
        .encode_to_vec();
        let root = from_protobuf(0, &bytes, 0).unwrap();
        assert_eq!(root.values[0], 7);
        assert_eq!(root.children[0].children[0].name, "orders");
        assert!(from_protobuf(0, &bytes[..bytes.len() - 1], 0).is_none());
    }

    #[test]
    fn cutting_loses_no_node_and_balances_the_stages() {
        let root = Node {
            children: Tree::synthetic().stages,
            ..Node::default()
        };
        let nodes = root.count();
        let sizes: Vec<_> = cut(root).stages.iter().map(Node::count).collect();
        assert_eq!(sizes.iter().sum::<usize>(), nodes + STAGES - 1);
        assert!(sizes.iter().all(|&size| size <= nodes / 4), "{sizes:?}");
    }
}
