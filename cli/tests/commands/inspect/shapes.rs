//! The slices, rounds and groups that a plan is read into.

use serde_json::json;

use super::support::{JOIN, column, edges, json_motion, json_scan, printed, statements};
use crate::sandbox::data;

#[test]
fn a_plan_is_cut_into_slices_at_its_motions() {
    let plan = &statements(JOIN)[0];
    assert_eq!(plan["slices"], 3);
    assert_eq!(plan["initplans"], 0);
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
* (slice5)    Executor memory: 1K bytes."
    ))[0];

    assert_eq!(
        edges(plan),
        "1>0:gather:4:1,3>2:gather:4:1,5>1:broadcast:4:4"
    );
    assert_eq!(plan["slices"], 6);
    assert_eq!(plan["initplans"], 3);
    assert_eq!(plan["rounds"], 3);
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
        let input = json_motion("Gather", outer, 1, json_scan());
        let root = json!({"Node Type": "Limit", "Plans": [initplan, input]});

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
        assert_eq!(top["placement"], placement, "{plan}");
        assert_eq!(top["processes"], processes, "{plan}");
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
                                ->  Seq Scan on ships
Optimizer: GPORCA";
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
fn postgresqls_own_gather_stays_within_its_slice() {
    let text = "Gather\n  Workers Planned: 2\n  ->  Parallel Seq Scan on ships";
    let gather = json!({"Node Type": "Gather", "Workers Planned": 2, "Plans": [json_scan()]});

    let all = statements(format!("{text}\n{}", json!([{"Plan": gather}])));
    assert_eq!(column(&all, "slices"), json!([1, 1]));
}

#[test]
fn plans_from_the_regression_suites_have_their_expected_shape() {
    let Some(folder) = data("greenplum") else {
        return;
    };

    // It has a row for each statement, and a file's rows stand together.
    let expected = std::fs::read_to_string(folder.join("expected.tsv")).unwrap();
    let rows: Vec<Vec<_>> = expected
        .lines()
        .skip(1)
        .map(|row| row.split('\t').collect())
        .collect();
    assert!(!rows.is_empty());

    for rows in rows.chunk_by(|a, b| a[0] == b[0]) {
        let file = rows[0][0];
        let found = statements(std::fs::read(folder.join(file)).unwrap());
        let found = found.as_array().unwrap();
        assert_eq!(found.len(), rows.len(), "{file}");

        for (row, plan) in rows.iter().zip(found) {
            assert_eq!(plan["slices"].to_string(), row[3], "{file}");
            assert_eq!(edges(plan), row[4].trim_matches('-'), "{file}");
            assert_eq!(plan["initplans"].to_string(), row[5], "{file}");
        }
    }
}
