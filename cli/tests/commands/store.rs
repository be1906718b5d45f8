//! The commands that act on one store.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, eventually, noise};

/// With a store at `./s` and a file named `plan`.
fn with_store() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("create ./s --size 1MiB");
    sandbox.write("plan", "a plan");
    sandbox
}

#[test]
fn the_last_read_frees_a_plan_of_any_size() {
    let sandbox = with_store();
    for (query, len) in [0, 1, 100_000, 3 << 20].into_iter().enumerate() {
        sandbox.write("plan", noise(len));
        sandbox.ok(&format!("publish ./s 7.{query}.0 plan --readers 2"));

        assert!(sandbox.ok(&format!("read ./s 7.{query}.0")) == noise(len));
        let entry = &sandbox.stat("./s")["entries"][0];
        assert_eq!(entry["key"], format!("7.{query}.0"));
        assert_eq!(
            [&entry["bytes"], &entry["holders"], &entry["claims_left"]],
            [len, 0, 1]
        );

        assert!(sandbox.ok(&format!("read ./s 7.{query}.0 --poll")) == noise(len));
        sandbox.assert_empty("./s");
    }

    sandbox.fails("read ./s 7.1.0", 1, "7.1.0");
    sandbox.ok("remove ./s");
    assert_eq!(sandbox.files(), ["plan"]);
}

#[test]
fn a_plan_can_come_from_a_pipe() {
    let sandbox = with_store();
    for (key, file) in [("1.1.0", "-"), ("1.2.0", "/dev/stdin")] {
        let mut publish = sandbox.spawn(&format!("publish ./s {key} {file} --readers 1"));
        let input = publish.0.stdin.as_mut().unwrap();
        input.write_all(&noise(200_000)).unwrap();
        publish.ok();
        assert!(sandbox.ok(&format!("read ./s {key}")) == noise(200_000));
    }
}

#[test]
fn stat_shows_who_waits_and_who_holds() {
    let sandbox = with_store();
    let reader = sandbox.spawn("read ./s 7.1.0 --hold");
    eventually("it waits", || {
        sandbox.stat("./s")["handles"][0]["waits_for"] == "7.1.0"
    });
    sandbox.ok("publish ./s 7.1.0 plan --readers 1");
    eventually("it holds", || {
        sandbox.stat("./s")["entries"][0]["claims_left"] == 0
    });

    let stat = sandbox.stat("./s");
    assert_eq!(stat["entries"][0]["holders"], 1);
    assert_eq!(stat["handles"][0]["pid"], reader.0.id());
    assert_eq!(stat["handles"][0]["holds"], json!(["7.1.0"]));

    let text = sandbox.text("stat ./s");
    let pid = reader.0.id().to_string();
    assert!(
        text.lines()
            .any(|row| row.contains(&pid) && row.contains("7.1.0")),
        "{text}"
    );

    sandbox.ok("cancel ./s 7.1.0");
    assert_eq!(reader.ok(), b"a plan");
    sandbox.assert_empty("./s");
}

#[test]
fn a_killed_holder_and_an_expired_plan_show_in_the_counters() {
    let sandbox = with_store();
    sandbox.ok("publish ./s 1.1.0 plan --readers 1");
    let holder = sandbox.spawn("read ./s 1.1.0 --hold");
    eventually("it holds", || {
        sandbox.stat("./s")["entries"][0]["claims_left"] == 0
    });
    drop(holder);

    sandbox.ok("publish ./s 1.2.0 plan --readers 1 --ttl 200ms");
    eventually("both go", || sandbox.stat("./s")["used_bytes"] == 0);

    // The store's name becomes a label, which must be escaped.
    fs::rename(sandbox.path("s"), sandbox.path("a\"b\\")).unwrap();
    let metrics = sandbox.text("stat ./a\"b\\ --prometheus");
    for (name, value) in [
        ("published", 2),
        ("freed", 2),
        ("expired", 1),
        ("reclaimed", 1),
    ] {
        let sample = format!("counter\nplancast_{name}_total{{store=\"./a\\\"b\\\\\"}} {value}\n");
        assert!(metrics.contains(&sample), "{metrics}");
    }
}

#[test]
fn each_kind_of_failure_has_its_exit_code() {
    let sandbox = with_store();
    sandbox.fails("publish ./none 1.1.0 plan --readers 1", 1, "no store");
    sandbox.fails("publish ./s 1.1.0 none --readers 1", 1, "cannot open none");
    sandbox.fails("create ./s", 1, "exists already");
    sandbox.fails("remove ./plan", 1, "not a plancast store");

    sandbox.fails("read ./s 7.1", 2, "session.query.round");
    sandbox.fails("read ./s 1.1.0 --timeout 5", 2, "250ms");
    sandbox.fails("create ./t --size big", 2, "64MiB");
    sandbox.fails("publish ./s 1.1.0 plan --readers 0", 2, "--readers");

    sandbox.fails("read ./s 1.1.0 --timeout 10ms", 3, "nothing was published");

    sandbox.ok("cancel ./s 1.1.0 --reason \x1b[2J\nbye");
    sandbox.fails("read ./s 1.1.0", 4, r"\u{1b}[2J\nbye");
    sandbox.fails("publish ./s 1.1.0 plan --readers 1", 4, "bye");
    sandbox.ok("cancel ./s 1.2.0/0 --reason as-stat-shows-it");
    sandbox.fails("read ./s 1.2.0", 4, "as-stat-shows-it");
    sandbox.assert_empty("./s");
}

#[test]
fn a_file_over_the_limit_is_refused_unread() {
    let sandbox = with_store();
    File::create(sandbox.path("huge"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    for line in [
        "publish ./s 1.1.0 huge",
        "dispatch 1.1.0 huge --to ./socket",
        "run huge --dir .",
    ] {
        sandbox.fails(&format!("{line} --readers 1"), 1, "1099511627776 bytes");
    }
    sandbox.fails(
        "dispatch 1.1.0 /dev/zero --to ./socket --readers 1 --max-plan 1MiB",
        1,
        "1 MiB",
    );
    sandbox.assert_empty("./s");
}

#[test]
fn check_fails_on_a_damaged_store() {
    let sandbox = with_store();
    sandbox.ok("publish ./s 1.1.0 plan --readers 1");
    let file = File::options().write(true).open(sandbox.path("s")).unwrap();
    file.write_all_at(&noise(200_000), 4096).unwrap();
    sandbox.fails("check ./s", 1, "damaged");
}

#[test]
fn a_closed_pipe_ends_the_output_quietly() {
    let sandbox = with_store();
    sandbox.write("plan", noise(500_000));
    sandbox.ok("publish ./s 1.1.0 plan --readers 1");
    for line in [
        "read ./s 1.1.0",
        "stat ./s --watch --interval 1ms",
        "completions zsh",
    ] {
        let mut process = sandbox.spawn(line);
        process.0.stdout = None;
        let (status, _, messages) = process.finish();
        assert_eq!(status.code(), Some(0));
        assert_eq!(messages, "");
    }
    sandbox.assert_empty("./s");
}

#[test]
fn watch_follows_the_store_until_it_is_removed() {
    let sandbox = with_store();
    let mut watch = sandbox.spawn("stat ./s --watch --json --interval 10ms");
    assert!(!watch.line().contains("7.1.0"));
    sandbox.ok("publish ./s 7.1.0 plan --readers 1");
    eventually("it shows", || watch.line().contains("7.1.0"));

    sandbox.ok("remove ./s");
    watch.fails(1, "removed");
}

#[test]
fn stat_gives_the_size_that_the_store_was_created_with() {
    let sandbox = Sandbox::new();
    sandbox.ok("create ./s --size 3MiB");
    assert_eq!(sandbox.stat("./s")["size_bytes"], 3 << 20);
}

#[test]
fn list_shows_named_stores_with_their_names_escaped() {
    let sandbox = Sandbox::new();
    let name = format!("list-test-{}\x1b\u{9b}", std::process::id());
    sandbox.ok(&format!("create {name} --size 1MiB"));
    let text = sandbox.text("list");
    let json = sandbox.text("list --json");
    sandbox.ok(&format!("remove {name}"));

    assert!(text.contains(&name.escape_debug().to_string()), "{text}");
    assert!(!(text + &json).contains(['\x1b', '\u{9b}']));

    let json: Value = serde_json::from_str(&json).unwrap();
    let listed = json["stores"]
        .as_array()
        .unwrap()
        .iter()
        .find(|store| store["name"] == *name);
    assert_eq!(listed.unwrap()["used_bytes"], 0);
}

#[test]
fn doctor_names_the_remedy_for_too_little_space() {
    let sandbox = Sandbox::new();
    assert!(
        sandbox
            .text("doctor --dir . --size 1MiB")
            .contains("ok    store")
    );

    let (status, output, _) = sandbox
        .spawn("doctor --dir . --size 1000PiB --json")
        .finish();
    let output: Value = serde_json::from_slice(&output).unwrap();
    assert_eq!(
        (status.code(), &output["checks"][1]["status"]),
        (Some(1), &json!("fail"))
    );
    assert!(
        output["checks"][1]["remedy"]
            .as_str()
            .unwrap()
            .contains("--shm-size")
    );
    assert!(sandbox.files().is_empty());
}

#[test]
fn completions_offer_the_public_commands_only() {
    let script = Sandbox::new().text("completions bash");
    assert!(script.contains("--prometheus") && !script.contains("run-reader"));
}

#[test]
fn doctor_and_check_report_memory_that_belongs_to_no_entry() {
    use std::os::unix::fs::FileExt;

    let sandbox = Sandbox::new();
    let path = sandbox.path("plancast.old");
    plancast::Store::options()
        .size(2 << 20)
        .create(&path)
        .unwrap();
    let doctor = || sandbox.text("doctor --dir . --size 1MiB");
    assert!(doctor().contains("none; stores examined: 1"));

    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(&vec![0; 4 << 20], 2 << 20).unwrap();
    let report = doctor();
    assert!(
        report.contains("warn  leaks") && report.contains("MiB in \"old\""),
        "{report}"
    );

    let (status, _, complaint) = sandbox.spawn("check ./plancast.old").finish();
    assert_eq!(status.code(), Some(1));
    assert!(complaint.contains("4194304 bytes of memory"), "{complaint}");
}

#[test]
fn a_flag_that_could_have_no_effect_is_wrong_usage() {
    let sandbox = with_store();
    sandbox.fails("run --staged plan", 2, "--staged");
    sandbox.fails("run --staged", 2, "--explain");
    sandbox.fails("stat ./s --prometheus --interval 5s", 2, "--interval");
    sandbox.fails("stat ./s --json --interval 5s", 2, "--watch");
}

#[test]
fn a_plan_with_stages_is_read_by_part_and_a_refusal_spends_no_claim() -> plancast::Result<()> {
    let sandbox = with_store();
    let mut plan = plancast::Plan::builder();
    plan.common("tables")?;
    plan.stage("scan")?;
    plan.stage("join")?;
    let writer = plancast::Store::open(sandbox.path("s"))?.writer()?;
    let keep = plancast::Keep::claims(2);
    writer.publish(
        "7.1.0".parse()?,
        &plan.build()?,
        keep,
        plancast::Deadline::NEVER,
    )?;

    sandbox.fails("read ./s 7.1.0", 1, "stages 0 to 1; choose");
    sandbox.fails("read ./s 7.1.0 --stage 2", 1, "stage count is 2");
    assert_eq!(sandbox.ok("read ./s 7.1.0 --stage 1"), b"join");
    assert_eq!(sandbox.ok("read ./s 7.1.0 --common"), b"tables");
    sandbox.assert_empty("./s");
    Ok(())
}

#[test]
fn a_writer_refuses_a_store_that_differs_from_its_flags() {
    let sandbox = with_store();
    for (flag, words) in [
        ("--max-overflow 0", "2147483648, not 0"),
        ("--size 2MiB", "1048576, not 2097152"),
    ] {
        sandbox.fails(&format!("writer ./s {flag} --listen ./socket"), 1, words);
    }
    sandbox
        .spawn("writer ./s --size 1MiB --listen ./socket")
        .line();
}
