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
    let parse = || {
        ensure!(
            path.metadata()?.len() <= MAX_BYTES,
            "it is over the limit of 16 MiB"
        );
        let text = || -> Result<String> {
            Ok(std::fs::read_to_string(path)?
                .trim_start_matches('\u{feff}')
                .to_owned())
        };
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let root = match extension.to_str() {
            Some("json") => from_json(&text()?)?,
            Some("bin" | "pb") => {
                from_protobuf(0, &std::fs::read(path)?, 0).context("it is not protobuf")?
            }
            _ => from_text(&text()?)?,
        };
        ensure!(!root.children.is_empty(), "it holds no plan");
        ensure!(
            depth(&root) <= MAX_DEPTH,
            "it is nested deeper than {MAX_DEPTH} levels"
        );
        Ok(cut(root))
    };
    parse().with_context(|| format!("read {}", path.display()))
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
            Value::Array(items) => items.iter().for_each(|item| add(parent, kind, item, kinds)),
            Value::Object(fields) => {
                let mut node = leaf(kind, "");
                for (name, value) in fields {
                    let next = kinds.len() as u32;
                    add(&mut node, *kinds.entry(name).or_insert(next), value, kinds);
                }
                parent.children.push(node);
            }
        }
    }
    // Some Substrait suites put comment lines in their JSON.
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
                node.values
                    .push(u64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?));
            }
            (_, WireType::ThirtyTwoBit) => {
                node.values
                    .push(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?).into());
            }
            (kind, WireType::LengthDelimited) => {
                let len = decode_varint(&mut bytes).ok()?;
                let field = bytes.split_off(..len as usize)?;
                let message = (depth < MAX_DEPTH).then(|| from_protobuf(kind, field, depth + 1));
                let text = || leaf(kind, &String::from_utf8_lossy(field));
                node.children.push(message.flatten().unwrap_or_else(text));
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
            open.last_mut()
                .map_or(&mut *root, |(_, parent)| parent)
                .children
                .push(node);
        }
    }
    let (mut root, mut open) = (Node::default(), Vec::new());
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
        let (mut rest, mut stages) = (root.clone(), Vec::new());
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
        assert_eq!(
            (depth(&root), root.count(), &root.children[0].values[..]),
            (5, 11, &[3, 1][..])
        );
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
        assert_eq!((read.children.len(), &read.values[..]), (2, &[7][..]));
    }

    #[test]
    fn protobuf_is_read_without_a_schema_and_refused_if_cut_short() {
        let bytes = Node {
            children: vec![leaf(9, "orders")],
            ..leaf(7, "")
        }
        .encode_to_vec();
        let root = from_protobuf(0, &bytes, 0).unwrap();
        assert_eq!(
            (root.values[0], root.children[0].children[0].name.as_str()),
            (7, "orders")
        );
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
