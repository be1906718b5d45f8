//! Running the command on a text, and picking its JSON apart.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

pub const JOIN: &str = "\
Gather Motion 4:1  (slice2; segments: 4)  (cost=0.00..9.50 rows=7 width=8)
  ->  Hash Join
        Hash Cond: (ships.port = ports.id)
        ->  Redistribute Motion 4:4  (slice1; segments: 4)
              ->  Seq Scan on ships
        ->  Hash
              ->  Seq Scan on ports
Optimizer: Postgres query optimizer";

pub fn inspect(input: impl AsRef<[u8]>, flags: &[&str]) -> Output {
    let mut child = Command::new(env!("CARGO_BIN_EXE_plancast"))
        .args(["inspect", "-"])
        .args(flags)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();

    // The command stops reading an input that it refuses.
    _ = child.stdin.take().unwrap().write_all(input.as_ref());
    child.wait_with_output().unwrap()
}

pub fn printed(input: impl AsRef<[u8]>, flags: &[&str]) -> String {
    let output = inspect(&input, flags);
    let [input, error] = [input.as_ref(), &output.stderr].map(String::from_utf8_lossy);
    assert!(output.status.success(), "{error}{input}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn statements(input: impl AsRef<[u8]>) -> Value {
    serde_json::from_str::<Value>(&printed(input, &["--json"])).unwrap()["statements"].take()
}

#[track_caller]
pub fn assert_refused(input: impl AsRef<[u8]>, expected: &str) {
    let output = inspect(input, &[]);
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{expected}: {message}");
    assert!(output.stdout.is_empty());
    assert!(
        message.contains(expected),
        "expected {expected:?} in {message:?}"
    );
}

/// One field of each item of a list.
pub fn column(list: &Value, field: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[field].clone())
        .collect()
}

/// As `sender>receiver:kind:senders:receivers`, with commas between them.
pub fn edges(statement: &Value) -> String {
    let spell = |e: &Value| {
        format!(
            "{}>{}:{}:{}:{}",
            e["sender"],
            e["receiver"],
            e["kind"].as_str().unwrap(),
            e["senders"],
            e["receivers"]
        )
    };
    statement["edges"]
        .as_array()
        .unwrap()
        .iter()
        .map(spell)
        .collect::<Vec<_>>()
        .join(",")
}

pub fn each_line(plan: &str, decorate: impl Fn(&str) -> String) -> String {
    plan.lines().map(|line| decorate(line) + "\n").collect()
}

pub fn json_motion(kind: &str, slice: u32, receivers: u32, input: Value) -> Value {
    json!({
        "Node Type": format!("{kind} Motion"), "Senders": 4, "Receivers": receivers,
        "Slice": slice, "Segments": 4, "Plans": [input],
    })
}

pub fn json_scan() -> Value {
    json!({"Node Type": "Seq Scan", "Relation Name": "ships", "Filter": "(name = '}\"[\\')", "Output": ["a", "b"]})
}
