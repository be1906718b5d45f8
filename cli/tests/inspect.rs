//! `plancast inspect`, run as a user runs it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

const JOIN: &str = "\
Gather Motion 4:1  (slice2; segments: 4)  (cost=0.00..9.50 rows=7 width=8)
  ->  Hash Join
        Hash Cond: (ships.port = ports.id)
        ->  Redistribute Motion 4:4  (slice1; segments: 4)
              ->  Seq Scan on ships
        ->  Hash
              ->  Seq Scan on ports
Optimizer: Postgres query optimizer";

fn inspect(input: impl AsRef<[u8]>, flags: &[&str]) -> Output {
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

fn printed(input: impl AsRef<[u8]>, flags: &[&str]) -> String {
    let output = inspect(&input, flags);
    let [input, error] = [input.as_ref(), &output.stderr].map(String::from_utf8_lossy);
    assert!(output.status.success(), "{error}{input}");
    String::from_utf8(output.stdout).unwrap()
}

fn statements(input: impl AsRef<[u8]>) -> Value {
    serde_json::from_str::<Value>(&printed(input, &["--json"])).unwrap()["statements"].take()
}

fn assert_refused(input: impl AsRef<[u8]>, expected: &str) {
    let output = inspect(input, &[]);
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.status.code(), output.stdout.len()),
        (Some(1), 0),
        "{expected}: {message}"
    );
    assert!(
        message.contains(expected),
        "expected {expected:?} in {message:?}"
    );
}

fn column(list: &Value, field: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[field].clone())
        .collect()
}

fn edges(statement: &Value) -> String {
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

fn each_line(plan: &str, decorate: impl Fn(&str) -> String) -> String {
    plan.lines().map(|line| decorate(line) + "\n").collect()
}

fn json_motion(kind: &str, slice: u32, receivers: u32, input: Value) -> Value {
    json!({
        "Node Type": format!("{kind} Motion"), "Senders": 4, "Receivers": receivers,
        "Slice": slice, "Segments": 4, "Plans": [input],
    })
}

fn json_scan() -> Value {
    json!({"Node Type": "Seq Scan", "Relation Name": "ships", "Filter": "(name = '}\"[\\')", "Output": ["a", "b"]})
}

#[test]
fn a_plan_is_cut_into_slices_at_its_motions() {
    let plan = &statements(JOIN)[0];
    assert_eq!(
        (&plan["slices"], &plan["initplans"]),
        (&json!(3), &json!(0))
    );
    assert_eq!(edges(plan), "1>2:redistribute:4:4,2>0:gather:4:1");
    assert_eq!(column(&plan["stages"], "processes"), json!([1, 4, 4]));
    let operators = &plan["stages"][2]["operators"];
    assert_eq!(
        column(operators, "name"),
        json!([
            "Gather Motion 4:1",
            "Hash Join",
            "Hash",
            "Seq Scan on ports"
        ])
    );
    assert_eq!(column(operators, "depth"), json!([0, 1, 2, 3]));
    assert!(
        printed(JOIN, &["--hosts", "2"]).contains("2 copies of the plan instead of 8 (75% fewer)")
    );
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let aligned = format!(
        "   QUERY PLAN\n-------\n{}(8 rows)\n\n",
        each_line(JOIN, |l| format!(" {l}"))
    );
    let sql = "db=# explain select doc\n  -> 'a', '\n{\"a\": 1}'\ndb-# from ships;";
    let forms = [
        aligned.replace('\n', "\r\n"),
        aligned.replace('\n', "\r"),
        aligned.replace('\n', "\n\n"),
        aligned.replace(' ', "\u{a0}"),
        aligned.replace("    ", "\t"),
        each_line(&aligned, |l| format!("\x1b[1;32m{l}\x1b[0m")),
        format!("\u{feff}{JOIN}"),
        format!("Result\n\n{sql}\n{aligned}Time: 1 ms\ndb=# "),
        format!(
            "```\n{}```",
            each_line(JOIN, |l| format!("      {l}")).trim_start()
        ),
        format!(
            "+---+\n| QUERY PLAN |\n+---+\n{}+---+\n",
            each_line(JOIN, |l| format!("| {l:90} |"))
        ),
        format!(
            "┌───┐\n│ QUERY PLAN │\n├───┤\n{}└───┘\n",
            each_line(JOIN, |l| format!("│ {l:90} │"))
        ),
        each_line(JOIN, |l| format!("-[ RECORD 1 ]---\nQUERY PLAN | {l}")),
        each_line(JOIN, |l| format!("+-[ RECORD 1 ]-+\n| QUERY PLAN | {l} |")),
        each_line(JOIN, |l| format!("* Record 1\nQUERY PLAN {l}")),
        each_line(&format!("QUERY PLAN\n{JOIN}"), |l| format!("\"{l}\"")),
        aligned.replace("(slice1;", "(sli.\n.ce1;"),
    ];
    let clean = statements(JOIN);
    for form in forms {
        assert_eq!(statements(&form), clean, "{form}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{JOIN}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(statements(utf16), clean);
}

#[test]
fn json_reads_the_same_however_it_was_saved() {
    let plan = json!([{"Execution Time": 1.5, "Plan": json_motion("Gather", 1, 1, json_scan())}]);
    let pretty = format!("{plan:#}");
    let clean = statements(plan.to_string());
    assert_eq!(edges(&clean[0]), "1>0:gather:4:1");
    for form in [
        format!(
            "db=# explain (format json) table ships;\n QUERY PLAN\n----\n {}\n(1 row)",
            pretty.replace('\n', "  +\r\n ")
        ),
        format!(
            "-[ RECORD 1 ]--\nQUERY PLAN | {}",
            pretty.replace('\n', " +\n           | ")
        ),
        format!("│ {} │", pretty.replace('\n', " ↵│\n│ ")),
        format!("QUERY PLAN\n\"{}\"\n", pretty.replace('"', "\"\"")),
        plan[0].to_string(),
    ] {
        assert_eq!(statements(&form), clean, "{form}");
    }
}

#[test]
fn every_statement_of_a_file_is_read() {
    let update = "Update on t\n  Update on t_1\n  Update on t_2\n  ->  Seq Scan on t_1";
    let json = json!([{"Plan": json_scan()}, {"Plan": json_motion("Gather", 1, 1, json_scan())}]);
    let all = statements(format!("{update}\n{update}\n\n{JOIN}\n{json}\n{JOIN}"));
    assert_eq!(column(&all, "slices"), json!([1, 1, 3, 1, 2, 3]));
}

#[test]
fn initplans_run_innermost_first_and_count_once() {
    let initplans = "        InitPlan 2 (returns $1)  (slice2)
          ->  Gather Motion 4:1  (slice3; segments: 4)
                InitPlan 1 (returns $0)  (slice4)
                  ->  Result
                ->  Seq Scan on ports";
    let plan = &statements(format!(
        "Gather Motion 4:1  (slice1; segments: 4)
  ->  Append
      ->  Seq Scan on a\n{initplans}
      ->  Seq Scan on b\n{initplans}
        InitPlan 3 (returns $2)
          ->  Result
        SubPlan 4  (slice1; segments: 4)
          ->  Broadcast Motion 4:4  (slice5; segments: 4)
                ->  Seq Scan on c
  (slice0)    Executor memory: 1K bytes.
* (slice9)    Executor memory: 1K bytes."
    ))[0];
    assert_eq!(
        edges(plan),
        "1>0:gather:4:1,3>2:gather:4:1,5>1:broadcast:4:4"
    );
    assert_eq!(
        (&plan["slices"], &plan["initplans"], &plan["rounds"]),
        (&json!(6), &json!(3), &json!(3))
    );
    assert_eq!(column(&plan["stages"], "round"), json!([2, 2, 1, 1, 0, 2]));
    assert_eq!(
        column(&plan["stages"][3]["operators"], "depth"),
        json!([0, 1])
    );
}

#[test]
fn a_json_initplan_that_begins_with_a_motion_gets_the_unused_slice() {
    for (inner, outer, expected) in [
        (3, 1, "1>0:gather:4:1,3>2:gather:4:1"),
        (1, 2, "1>3:gather:4:1,2>0:gather:4:1"),
    ] {
        let mut initplan = json_motion("Gather", inner, 1, json_scan());
        initplan["Subplan Name"] = json!("InitPlan 1 (returns $0)");
        let root = json!({"Node Type": "Limit", "Plans": [initplan, json_motion("Gather", outer, 1, json_scan())]});
        assert_eq!(
            edges(&statements(json!([{"Plan": root}]).to_string())[0]),
            expected
        );
    }
}

#[test]
fn the_top_slice_runs_where_its_rows_go() {
    let below = |motion: &str| {
        format!("Insert on t\n  ->  {motion}  (slice1; segments: 4)\n        ->  Seq Scan on u")
    };
    for (plan, placement, processes) in [
        (below("Redistribute Motion 4:4"), "segments", 4),
        (below("Broadcast Motion 4:1"), "singleton", 1),
        (below("Gather Motion 4:1"), "coordinator", 1),
        ("Delete on t\n  ->  Seq Scan on t".into(), "segments", 3),
        (
            "Delete  (slice0; segments: 8)\n  ->  Seq Scan on t".into(),
            "segments",
            8,
        ),
        (
            "Delete on pg_class\n  ->  Seq Scan on pg_class".into(),
            "coordinator",
            1,
        ),
        ("Result".into(), "coordinator", 1),
    ] {
        let top = &statements(&plan)[0]["stages"][0];
        assert_eq!(
            (&top["placement"], &top["processes"]),
            (&json!(placement), &json!(processes)),
            "{plan}"
        );
    }
}

#[test]
fn a_redistribute_motion_is_a_barrier_unless_its_ends_must_run_together() {
    let groups = |plan: &str| column(&statements(plan)[0]["groups"], "stages");
    assert_eq!(groups(JOIN), json!([[1], [0, 2]]));
    assert_eq!(
        groups(&JOIN.replace("4:4  (slice1; segments: 4)", "1:4  (slice1)")),
        json!([[0, 1, 2]])
    );

    // The share joins 1 and 3, so barriers on either side of 2 would wait for each other.
    let cycle = "\
Gather Motion 4:1  (slice1; segments: 4)
  ->  Append
        ->  Shared Scan (share slice:id 1:7)
        ->  Redistribute Motion 4:4  (slice2; segments: 4)
              ->  Redistribute Motion 4:4  (slice3; segments: 4)
                    ->  Shared Scan (share slice:id 3:7)
                          ->  Redistribute Motion 4:4  (slice4; segments: 4)
                                ->  Seq Scan on ships";
    assert_eq!(groups(cycle), json!([[4], [0, 1, 2, 3]]));
    assert_eq!(
        statements(cycle)[0]["shared_scans"],
        json!([{"share": 7, "producer": 3, "consumer": 1}])
    );
    let dot = printed(cycle, &["--dot"]);
    assert!(
        dot.contains(r#"s1_4 -> s1_3 [label="redistribute 4:4\nmaterialized""#),
        "{dot}"
    );
    assert!(
        dot.contains(r#"s1_3 -> s1_2 [label="redistribute 4:4","#),
        "{dot}"
    );
    assert!(
        dot.contains(r#"s1_3 -> s1_1 [label="shared scan 7""#),
        "{dot}"
    );
}

#[test]
fn names_from_the_file_stay_text() {
    let plan = "Seq Scan on \"a\u{1b}[2J\\N&lt; Motion 1:1 (slice9)\"";
    assert_eq!(statements(plan)[0]["slices"], 1);
    assert!(printed(plan, &[]).contains(r#""a\u{1b}[2J\N"#));
    assert!(printed(plan, &["--dot"]).contains(r#"\"a\\u{1b}[2J\\N&amp;lt;"#));
    assert_refused("\u{1b}[2J", r"`\u{1b}[2J`");
}

#[test]
fn what_is_not_a_whole_explain_is_refused_with_its_line() {
    assert_refused("", "line 1: the input is empty");
    assert_refused(
        "\nUpdate ships set port = 1;",
        "line 2: not a Greenplum or Cloudberry EXPLAIN",
    );
    assert_refused("QUERY PLAN\n---\n|--SCAN ships", "line 3: not a Greenplum");
    assert_refused(
        "QUERY PLAN\n---\n - Plan:  +\n     Node Type: \"Result\"",
        "line 3: EXPLAIN in YAML",
    );
    assert_refused("<explain xmlns=\"x\">", "line 1: EXPLAIN in XML");
    assert_refused(
        "explain x;\nERROR:  syntax error",
        "line 2: the server gave an error",
    );
    assert_refused(b"\x0a\x12\x00\xff", "line 2: this is binary data");
    assert_refused(
        "{\"relations\": []}",
        "line 1: not a Greenplum or Cloudberry EXPLAIN: this JSON has no",
    );
    assert_refused(
        "QUERY PLAN\n[{\"Plan\": {\n\"Node Type\": ",
        "line 3: invalid JSON",
    );
    assert_refused(
        "[{\n\"Plan\": {}}]",
        "line 2: the plan node has no \"Node Type\"",
    );

    let lines: Vec<_> = JOIN.lines().collect();
    assert_refused(
        lines[1..].join("\n"),
        "line 1: `-> Hash Join` has no operator above it",
    );
    assert_refused(
        lines[..4].join("\n"),
        "line 4: `Redistribute Motion 4:4` has 0 inputs",
    );
    assert_refused(
        lines[..5].join("\n"),
        "line 2: the plan ends before an input of `Hash Join`",
    );
    assert_refused(
        lines[..6].join("\n"),
        "line 6: the plan ends before an input of `Hash`",
    );
    assert_refused(
        each_line(JOIN, |l| l.trim().into()),
        "line 2: the operator is not indented",
    );
    assert_refused(JOIN.replace("->", "→"), "line 4: `→ Redistribute");
    assert_refused(
        JOIN.replace("slice1", "slice2"),
        "line 4: slice 2 already belongs",
    );
    assert_refused(
        JOIN.replace("4:4", "4:99999999999"),
        "line 4: `Redistribute Motion 4:99999999999` needs",
    );
}

#[test]
fn input_is_read_up_to_the_limits_and_refused_past_them() {
    let text = |levels: usize| {
        (1..levels).fold("Limit".to_owned(), |plan, depth| {
            plan + "\n" + &" ".repeat(depth) + "->  Result"
        })
    };
    let json = |levels| {
        format!(
            "[{{\"Plan\":{}{}}}]",
            "{\"Node Type\":\"Result\",\"Plans\":[".repeat(levels),
            "]}".repeat(levels)
        )
    };
    for deepest in [text(1000), json(1000)] {
        assert_eq!(
            statements(deepest)[0]["stages"][0]["operators"][999]["depth"],
            999
        );
    }
    assert_refused(
        text(1001),
        "line 1001: the plan is nested deeper than the limit of 1000",
    );
    assert_refused(json(1001), "deeper than the limit");
    assert_refused(json(100_000), "deeper than the limit");
    assert_refused(vec![b' '; (32 << 20) + 1], "over the limit of 32 MiB");
    assert_eq!(inspect(JOIN, &["--json", "--dot"]).status.code(), Some(2));
}

#[test]
fn plans_from_the_regression_suites_have_their_expected_shape() {
    let Some(data) = std::env::var_os("PLANCAST_TEST_DATA") else {
        return eprintln!("skipped: PLANCAST_TEST_DATA is not set");
    };
    let folder = Path::new(&data).join("greenplum");
    let expected = std::fs::read_to_string(folder.join("expected.tsv")).unwrap();
    let rows: Vec<Vec<_>> = expected
        .lines()
        .skip(1)
        .map(|row| row.split('\t').collect())
        .collect();
    assert!(!rows.is_empty());
    for file in rows.chunk_by(|a, b| a[0] == b[0]) {
        let found = statements(std::fs::read(folder.join(file[0][0])).unwrap());
        assert_eq!(
            found.as_array().unwrap().len(),
            file.len(),
            "{}",
            file[0][0]
        );
        for (row, plan) in file.iter().zip(found.as_array().unwrap()) {
            let shape = [
                plan["slices"].to_string(),
                edges(plan),
                plan["initplans"].to_string(),
            ];
            assert_eq!(
                shape,
                [row[3], row[4].trim_matches('-'), row[5]],
                "{}",
                row[0]
            );
        }
    }
    for other in ["pinot", "ballista", "substrait/tpch_compliance"] {
        for entry in std::fs::read_dir(Path::new(&data).join(other)).unwrap() {
            assert_refused(std::fs::read(entry.unwrap().path()).unwrap(), ": line ");
        }
    }
}

#[test]
fn json_holds_no_control_code_that_a_terminal_would_act_on() {
    let text = printed(JOIN.replace("ships\n", "sh\u{9b}\u{7f}ips\n"), &["--json"]);
    assert!(text.contains(r"sh\u009b\u007fips"), "{text}");
}
