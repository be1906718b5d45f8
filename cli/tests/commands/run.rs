//! `plancast run`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use plancast::Store;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::sandbox::{Process, Sandbox, data, eventually, noise};

/// An InitPlan, then a join of two redistributed inputs, one of them after an aggregation.
const PLAN: &str = "\
Gather Motion 3:1  (slice1; segments: 3)
  InitPlan 1 (returns $0)  (slice7)
    ->  Aggregate
          ->  Gather Motion 1:1  (slice8; segments: 1)
                ->  Seq Scan on tides
  ->  Hash Join
        ->  Redistribute Motion 3:3  (slice2; segments: 3)
              ->  Seq Scan on ships
        ->  Hash
              ->  Redistribute Motion 3:3  (slice3; segments: 3)
                    ->  HashAggregate
                          ->  Redistribute Motion 3:3  (slice4; segments: 3)
                                ->  Seq Scan on ports";

/// The lines of `run --json`, which must leave nothing behind.
#[track_caller]
fn run(sandbox: &Sandbox, flags: &str, files: &[PathBuf]) -> Vec<Value> {
    let before = sandbox.files();
    let mut command = sandbox.command(&format!("run --json --dir . {flags}"));
    let output = Process::spawn(command.env_clear().args(files)).ok();
    assert_eq!(sandbox.files(), before);
    assert_eq!(sandbox.processes(), []);

    String::from_utf8(output)
        .unwrap()
        .lines()
        .map(|line| line.parse().unwrap())
        .collect()
}

#[track_caller]
fn assert_delivered(hosts: u32, readers: u32, files: &[PathBuf]) {
    let lines = run(
        &Sandbox::new(),
        &format!("--hosts {hosts} --readers {readers}"),
        files,
    );
    assert_eq!(lines.len(), files.len());

    for (line, file) in lines.iter().zip(files) {
        let bytes = fs::read(file).unwrap();
        assert_eq!(line["file"], file.to_str().unwrap());
        assert_eq!(line["bytes"], bytes.len());
        assert_eq!(
            line["sha256"],
            json!([format!("{:x}", Sha256::digest(&bytes))])
        );
        assert_eq!(line["readers"], hosts * readers);
        assert_eq!(line["plan_transfers"], hosts);
        assert_eq!(line["entries_left"], 0);
    }
}

#[test]
fn with_no_arguments_it_sends_a_built_in_plan() {
    let text = Sandbox::new().text("run");
    for part in ["to 12 readers", "3 transfers", "all with SHA-256", "0 left"] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn empty_repeated_oddly_named_and_overflowing_files_arrive_whole() {
    let sandbox = Sandbox::new();
    let files = [
        ("empty", 0),
        ("\"a\"\n\x1b", 999),
        ("the same again", 999),
        ("large", 13 << 20),
    ];
    for (name, len) in files {
        sandbox.write(name, noise(len));
    }

    assert_delivered(2, 2, &files.map(|(name, _)| sandbox.path(name)));
}

#[test]
fn the_wire_carries_one_copy_for_each_host() {
    let sandbox = Sandbox::new();
    sandbox.write("plan", noise(1_000_000));
    let line = &run(&sandbox, "--hosts 2 --readers 5 plan", &[])[0];
    assert!(
        (2_000_000..2_020_000).contains(&line["wire_bytes"].as_u64().unwrap()),
        "{line}"
    );
    assert_eq!(line["viewed_bytes"], 10_000_000);
}

#[test]
fn every_substrait_plan_reaches_48_readers_in_3_transfers() {
    let Some(root) = data("substrait") else {
        return;
    };
    let list = |dir| {
        fs::read_dir(dir)
            .into_iter()
            .flatten()
            .map(|file| file.unwrap().path())
    };
    let files: Vec<_> = list(root).flat_map(list).collect();
    assert!(!files.is_empty());
    assert_delivered(3, 16, &files);
}

/// A cluster that is up, and waits for a plan on its standard input.
fn idle_cluster(sandbox: &Sandbox) -> Process {
    let mut process = sandbox.spawn("run - --dir . --hosts 2 --readers 2");
    process.line();
    assert_eq!(sandbox.processes().len(), 5);
    assert_eq!(sandbox.files().len(), 4);
    process
}

#[test]
fn a_signal_leaves_no_process_and_no_file() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        let sandbox = Sandbox::new();
        let mut process = idle_cluster(&sandbox);

        // Waiting would close its input, which is another way to end it.
        let _input = process.0.stdin.take();
        process.signal(signal);
        assert_eq!(process.0.wait().unwrap().signal(), Some(signal as i32));

        // It cleans up before it dies, if it gets the chance.
        let is_clean = || sandbox.files().is_empty() && sandbox.processes().is_empty();
        assert!(signal == Signal::SIGKILL || is_clean());
        eventually("the children clean up", is_clean);
    }
}

#[test]
fn a_killed_reader_is_replaced() {
    let sandbox = Sandbox::new();
    let process = idle_cluster(&sandbox);
    let before = sandbox.processes();
    let is_reader = |pid: &&Pid| pid.as_raw() as u32 != process.0.id();
    kill(*before.iter().find(is_reader).unwrap(), Signal::SIGKILL).unwrap();

    eventually("another has attached", || {
        let new = sandbox
            .processes()
            .into_iter()
            .find(|it| !before.contains(it));
        let stores = sandbox
            .files()
            .into_iter()
            .map(|dir| sandbox.path(&dir).join("store"));
        let mut handles = stores
            .flat_map(Store::open)
            .flat_map(|it| it.stat().unwrap().handles);
        handles.any(|handle| Some(Pid::from_raw(handle.pid as i32)) == new)
    });
    assert!(
        String::from_utf8(process.ok())
            .unwrap()
            .contains("to 4 readers")
    );
    assert!(sandbox.files().is_empty() && sandbox.processes().is_empty());
}

#[test]
fn what_cannot_start_is_refused_with_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.fails("run --dir missing", 1, "cannot create");
    sandbox.fails("run --dir . missing", 1, "cannot open missing");
    sandbox.fails("run --dir . --hosts 100 --readers 100", 1, "limit of 4096");
    sandbox.fails("run --staged", 2, "--explain");
    assert!(sandbox.files().is_empty() && sandbox.processes().is_empty());
}

fn stages(groups: &Value) -> Vec<&Value> {
    groups
        .as_array()
        .unwrap()
        .iter()
        .map(|group| &group["stages"])
        .collect()
}

#[test]
fn a_replay_sends_the_plan_once_for_all_its_rounds() {
    let sandbox = Sandbox::new();
    sandbox.write("plan", PLAN);
    let line = &run(&sandbox, "--explain plan --hosts 2", &[])[0];

    assert_eq!(line["readers"], 13);
    assert_eq!(line["plan_transfers"], 2);
    assert_eq!(line["rounds"], 2);
    assert_eq!(line["mailboxes_written"], 0);
    assert_eq!(line["entries_left"], 0);

    // Slices 1 to 4 on three segments each, then the InitPlan's two.
    assert_eq!(line["operators"], 3 * (3 + 2 + 2 + 2) + 1 + 2);
    assert_eq!(
        json!(stages(&line["groups"])),
        json!([[7, 8], [0, 1, 2, 3, 4]])
    );
}

#[test]
fn a_staged_replay_starts_each_group_after_its_producers() {
    let sandbox = Sandbox::new();
    sandbox.write("plan", PLAN);
    let line = &run(&sandbox, "--explain plan --staged", &[])[0];
    assert_eq!(
        json!(stages(&line["groups"])),
        json!([[7, 8], [2], [4], [3], [0, 1]])
    );

    let micros = |group: usize, field| line["groups"][group][field].as_u64().unwrap();
    for (before, after) in [(0, 1), (0, 2), (2, 3), (1, 4), (3, 4)] {
        assert!(
            micros(before, "finished_us") <= micros(after, "started_us"),
            "{line}"
        );
    }

    assert_eq!(line["mailboxes_written"], 27);
    assert_eq!(line["mailboxes_read"], 27);
    assert_eq!(line["plan_transfers"], 3);
    assert_eq!(line["entries_left"], 0);

    let text = sandbox.text("run --dir . --explain plan --staged");
    assert!(text.contains("TIMELINE"), "{text}");
}

/// What a command writes to a terminal that is its standard error.
fn on_a_terminal(sandbox: &Sandbox, line: &str, term: &str) -> String {
    let pty = nix::pty::openpty(None, None).unwrap();
    let mut command = sandbox.command(line);
    command
        .env("TERM", term)
        .stderr(pty.slave.try_clone().unwrap());
    assert!(command.output().unwrap().status.success());

    // Other tests' children may have inherited the terminal, so a mark stands for its end.
    fs::File::from(pty.slave).write_all(b"\0").unwrap();
    let mut shown = Vec::new();
    let mut terminal = BufReader::new(fs::File::from(pty.master));
    terminal.read_until(0, &mut shown).unwrap();
    shown.pop();
    String::from_utf8(shown).unwrap()
}

#[test]
fn a_staged_replay_shows_a_progress_bar_on_a_terminal_and_nowhere_else() {
    let sandbox = Sandbox::new();
    sandbox.write("plan", PLAN);
    let plain = "run --dir . --explain plan";
    let staged = &format!("{plain} --staged");

    let shown = on_a_terminal(&sandbox, staged, "xterm");
    assert!(shown.contains("Round 2 of 2 ["), "{shown:?}");
    assert!(shown.contains("/13 tasks"), "{shown:?}");
    assert!(shown.ends_with("\r\x1b[K"), "{shown:?}");

    assert_eq!(on_a_terminal(&sandbox, staged, "dumb"), "");
    assert_eq!(on_a_terminal(&sandbox, plain, "xterm"), "");

    let piped = sandbox.command(staged).output().unwrap();
    assert!(piped.status.success() && piped.stderr.is_empty());
    assert!(!piped.stdout.contains(&b'\r'));
}

#[test]
fn every_greenplum_plan_replays_in_the_groups_that_inspect_shows() {
    let Some(root) = data("greenplum") else {
        return;
    };
    let sandbox = Sandbox::new();
    let files = fs::read_dir(root).unwrap().map(|file| file.unwrap().path());

    for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "txt")) {
        let shown = Process::spawn(sandbox.command("inspect --json").arg(&file)).ok();
        let shown: Value = serde_json::from_slice(&shown).unwrap();

        let lines = run(&sandbox, "--staged --explain", &[file]);
        assert_eq!(lines.len(), shown["statements"].as_array().unwrap().len());

        for (line, shown) in lines.iter().zip(shown["statements"].as_array().unwrap()) {
            assert_eq!(stages(&line["groups"]), stages(&shown["groups"]), "{line}");
            assert_eq!(line["readers"], shown["sends"]["per_process"], "{line}");
            assert_eq!(line["plan_transfers"], shown["sends"]["per_host"], "{line}");
            assert_eq!(line["mailboxes_read"], line["mailboxes_written"], "{line}");
        }
    }
}
