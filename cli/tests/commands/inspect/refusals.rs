//! What is not a whole plan of Greenplum or Cloudberry is refused, with its line.

use super::support::{JOIN, assert_refused, each_line, inspect, statements};
use crate::sandbox::data;

#[test]
fn what_is_no_explain_is_refused() {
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
}

#[test]
fn a_plan_that_stops_where_it_could_go_on_is_refused() {
    let plan = "\
Gather Motion 4:1  (slice1; segments: 4)
  ->  Result
        Filter: (port = (SubPlan 1))
        ->  Append
              ->  Seq Scan on ships
              ->  Redistribute Motion 4:4  (slice2; segments: 4)
                    ->  Seq Scan on boats
        SubPlan 1
          ->  Broadcast Motion 4:4  (slice3; segments: 4)
                ->  Seq Scan on ports";
    assert_eq!(statements(plan)[0]["slices"], 4);

    let lines: Vec<_> = plan.lines().collect();
    assert_refused(
        lines[..7].join("\n"),
        "line 3: the plan ends before SubPlan 1",
    );

    let one_branch = lines[..5].join("\n").replace("(SubPlan 1)", "7");
    assert_refused(&one_branch, "line 4: the plan ends inside `Append`");
    for trailer in ["Optimizer: GPORCA", "(5 rows)", "Planning time: 1.5 ms"] {
        assert_eq!(
            statements(format!("{one_branch}\n{trailer}"))[0]["slices"],
            2
        );
    }
}

#[test]
fn a_plan_that_is_cut_or_mangled_is_refused() {
    let lines: Vec<_> = JOIN.lines().collect();
    assert_refused(
        lines[1..].join("\n"),
        "line 1: `-> Hash Join` has no operator above it",
    );
    assert_refused(
        lines[..4].join("\n"),
        "line 4: `Redistribute Motion 4:4` lacks an input",
    );
    assert_refused(lines[..5].join("\n"), "line 2: `Hash Join` lacks an input");
    assert_refused(lines[..6].join("\n"), "line 6: `Hash` lacks an input");
    assert_refused(
        each_line(JOIN, |l| l.trim().into()),
        "line 4: the operator is not indented",
    );
    assert_refused(JOIN.replace("->", "→"), "line 4: `→  Redistribute");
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
        let mut plan = String::from("Limit");
        for depth in 1..levels {
            plan += &format!("\n{}->  Result", " ".repeat(depth));
        }
        plan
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
fn an_exchange_that_is_no_motion_is_refused() {
    assert_refused(
        include_str!("pasted/exchanges-without-slices.txt"),
        "line 1: `Gather` moves rows between processes",
    );

    for exchange in [
        "Redistribution",
        "Streaming (type: BROADCAST)",
        "Remote Subquery Scan on all (dn1)",
        "Custom Scan (Citus Adaptive)",
    ] {
        let plan = format!("Limit\n  ->  {exchange}\n        ->  Seq Scan on ships");
        assert_refused(plan, &format!("line 2: `{exchange}` moves rows"));
    }

    // The names of tables and aliases mean nothing.
    let plan = "Limit\n  ->  Subquery Scan broadcasts\n        ->  Seq Scan on \"Exchange\"";
    assert_eq!(statements(plan)[0]["slices"], 1);
}

#[test]
fn a_slice_that_is_in_the_text_but_in_no_plan_is_refused() {
    assert_refused(
        JOIN.replace("->  Redistribute", "→  Redistribute"),
        "line 4: `→  Redistribute Motion 4:4  (slice1; segments: 4)` has a Motion that is no part",
    );
    assert_refused(
        format!("{JOIN}\n(slice3)    Executor memory: 1K bytes."),
        "line 9: `(slice3)    Executor memory: 1K bytes.` names slice 3",
    );

    // That the statement before has such a slice excuses nothing.
    assert_refused(
        format!("{JOIN}\nResult  (cost=0.00..0.01)\n(slice1)    Executor memory: 1K bytes."),
        "line 10: `(slice1)",
    );
    assert_refused(
        format!("{JOIN}\n\"Node Type\": \"Gather Motion\",\n"),
        "line 9: this JSON plan has lost its beginning",
    );
}

#[test]
fn the_plans_of_other_engines_are_refused() {
    for engine in ["pinot", "ballista", "substrait/tpch_compliance"] {
        let Some(folder) = data(engine) else {
            return;
        };
        for entry in std::fs::read_dir(folder).unwrap() {
            assert_refused(std::fs::read(entry.unwrap().path()).unwrap(), ": line ");
        }
    }
}
