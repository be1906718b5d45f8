//! The ways in which people save a plan, and what is safe to print of it.

use serde_json::json;

use super::support::{
    JOIN, assert_refused, column, each_line, edges, json_motion, json_scan, printed, statements,
};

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
        format!("QUERY PLAN\n~~~sql\n{JOIN}\n~~~"),
        format!("```{JOIN}```"),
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
fn names_from_the_file_stay_text() {
    let plan = "Seq Scan on \"a\u{1b}[2J\\N&lt; Motion 1:1 (slice9)\"";
    assert_eq!(statements(plan)[0]["slices"], 1);
    assert!(printed(plan, &[]).contains(r#""a\u{1b}[2J\N"#));
    assert!(printed(plan, &["--dot"]).contains(r#"\"a\\u{1b}[2J\\N&amp;lt;"#));
    assert_refused("\u{1b}[2J", r"`\u{1b}[2J`");
}

#[test]
fn json_holds_no_control_code_that_a_terminal_would_act_on() {
    let text = printed(JOIN.replace("ships\n", "sh\u{9b}\u{7f}ips\n"), &["--json"]);
    assert!(text.contains(r"sh\u009b\u007fips"), "{text}");
}

#[test]
fn a_fence_may_come_between_the_header_and_the_plan() {
    let plan = &statements(include_str!("pasted/fence-after-header.txt"))[0];
    assert_eq!(edges(plan), "1>0:gather:6:1");
    assert_eq!(column(&plan["stages"], "processes"), json!([1, 6]));
}

#[test]
fn another_tools_arrows_may_follow_the_footer() {
    let pasted = include_str!("pasted/arrow-after-footer.txt");
    let plans = statements(pasted);
    assert_eq!(column(&plans, "slices"), json!([2]));
    assert_eq!(edges(&plans[0]), "1>0:gather:2:1");

    let fragment = format!("{pasted} ->  Seq Scan on ships");
    super::support::assert_refused(fragment, "has no operator above it");
}

#[test]
fn the_first_child_need_not_be_indented() {
    let plan = &statements(include_str!("pasted/first-child-not-indented.txt"))[0];
    assert_eq!(edges(plan), "1>2:redistribute:6:6,2>0:gather:6:1");
}
