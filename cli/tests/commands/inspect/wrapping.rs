//! A plan whose lines a terminal or a mail program has wrapped is read right, or refused.

use serde_json::Value;

use super::support::{assert_refused, inspect, statements};
use crate::sandbox::data;

/// It has each thing that a plan's shape is read from.
const PLAN: &str = "
 Gather Motion 12:1  (slice1; segments: 12)  (cost=0.00..9.50 rows=7 width=8)
   InitPlan 1 (returns $0)  (slice10)
     ->  Gather Motion 1:1  (slice11; segments: 1)
           ->  Seq Scan on tides
   ->  Hash Join  (cost=0.00..9.50 rows=7 width=8)
         Hash Cond: (ships.port = ports.id)
         InitPlan 2 (returns $1)
           ->  Result
         ->  Shared Scan (share slice:id 1:7)
               ->  Parallel Seq Scan on ships  (cost=0.00..1.50 rows=7 width=8)
         ->  Hash
               ->  Explicit Redistribute Motion 12:12  (slice2; segments: 12)
                     ->  Shared Scan (share slice:id 2:7)
 Optimizer: Postgres query optimizer";

fn wrap(text: &str, width: usize, at_spaces: bool) -> String {
    let mut wrapped = String::new();
    for mut line in text.lines() {
        while let Some((limit, _)) = line.char_indices().nth(width) {
            let end = match line[..limit].rfind(' ') {
                Some(space) if at_spaces => space + 1,
                _ => limit,
            };
            wrapped += &line[..end];
            wrapped += "\n";
            line = &line[end..];
        }
        wrapped += line;
        wrapped += "\n";
    }
    wrapped
}

/// All but the operators, whose names a wrap may cut short.
fn shape(mut statements: Value) -> Value {
    for statement in statements.as_array_mut().unwrap() {
        for stage in statement["stages"].as_array_mut().unwrap() {
            stage["operators"] = Value::Null;
        }
    }
    statements
}

/// Asserts one or the other, and returns whether it was read.
fn read_right_or_refused(wrapped: &str, clean: &Value) -> bool {
    let output = inspect(wrapped, &["--json"]);
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{message}");
        assert!(message.contains(": line "), "{message}");
        return false;
    }

    let mut json: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(&shape(json["statements"].take()), clean, "{wrapped}");
    true
}

/// Returns how many of the wrapped forms were read.
fn assert_never_misread(plan: &str, widths: impl Iterator<Item = usize>) -> usize {
    let clean = shape(statements(plan));

    let mut read = 0;
    for width in widths {
        // A terminal breaks anywhere, and a mail program at a space.
        for at_spaces in [false, true] {
            if read_right_or_refused(&wrap(plan, width, at_spaces), &clean) {
                read += 1;
            }
        }
    }
    read
}

#[test]
fn a_wrapped_motion_is_refused_with_its_line() {
    assert_refused(
        include_str!("pasted/wrapped-in-motion.txt"),
        "line 5: `->  Broadcast Mot` is wrapped in the middle of a Motion",
    );
}

#[test]
fn no_single_line_break_changes_the_shape() {
    let clean = shape(statements(PLAN));
    for at in 0..PLAN.len() {
        read_right_or_refused(&format!("{}\n{}", &PLAN[..at], &PLAN[at..]), &clean);
    }
}

/// Joins each line to the next in turn.
fn assert_no_join_misread(plan: &str) {
    let clean = shape(statements(plan));
    for (at, _) in plan.match_indices('\n') {
        let joined = format!("{} {}", &plan[..at], plan[at..].trim_start());
        read_right_or_refused(&joined, &clean);
    }
}

#[test]
fn no_lost_line_break_changes_the_shape() {
    assert_refused(
        include_str!("pasted/joined-first-child.txt"),
        "has a Motion joined to its end",
    );
    assert_no_join_misread(PLAN);

    // Here a lost line would move the last Motion under the one before it.
    assert_no_join_misread(
        "\
Gather Motion 4:1  (slice1; segments: 4)
  ->  Append
        ->  Redistribute Motion 4:4  (slice2; segments: 4)
              ->  Seq Scan on ships
        ->  Result
              Filter: ((log -> 'Port') = (SubPlan 1))
              ->  Broadcast Motion 4:4  (slice3; segments: 4)
                    ->  Seq Scan on ports
              SubPlan 1
                ->  Broadcast Motion 4:4  (slice4; segments: 4)
                      ->  Seq Scan on tides
Optimizer: GPORCA",
    );
}

#[test]
fn no_width_changes_the_shape() {
    let read = assert_never_misread(PLAN, 10..80);
    assert!(read > 0, "a wrap in the costs is harmless");
}

#[test]
fn no_common_width_changes_the_shape_of_a_plan_from_the_regression_suites() {
    let Some(folder) = data("greenplum") else {
        return;
    };

    let mut read = 0;
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.extension() == Some("txt".as_ref()) {
            let plan = std::fs::read_to_string(path).unwrap();
            read += assert_never_misread(&plan, [60, 72, 80, 100, 132].into_iter());
        }
    }
    assert!(read > 0);
}
