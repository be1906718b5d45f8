//! The flags of `plancast writer` that show to a coordinator.

use std::time::Duration;

use plancast::{Coordinator, ErrorKind, Host, Keep, Plan, Round};

use crate::sandbox::{Process, Sandbox};

const WRITER: &str = "writer ./s --size 4MiB --listen ./socket";
const TIMEOUT: Duration = Duration::from_secs(30);

fn start(sandbox: &Sandbox, flags: &str) -> Process {
    let mut writer = sandbox.spawn(&format!("{WRITER} {flags}"));
    writer.line();
    writer
}

fn coordinator_of(sandbox: &Sandbox) -> (Coordinator, Host) {
    let coordinator = Coordinator::builder().build().unwrap();
    let host = coordinator.host(sandbox.path("socket").to_str().unwrap());
    (coordinator, host.unwrap())
}

#[test]
fn a_coordinator_learns_the_writers_name_and_advertised_address() {
    let sandbox = Sandbox::new();
    let _writer = start(&sandbox, "--name db1 --advertise 127.0.0.1:7000");

    let (coordinator, host) = coordinator_of(&sandbox);
    coordinator.workers(host, TIMEOUT).unwrap();
    let info = coordinator.host_info(host).unwrap();
    assert_eq!(info.name.as_deref(), Some("db1"));
    assert_eq!(info.advertised.as_deref(), Some("127.0.0.1:7000"));

    let (mistaken, host) = coordinator_of(&sandbox);
    mistaken.expect_name(host, "db2").unwrap();
    let error = mistaken.workers(host, TIMEOUT).unwrap_err();
    assert!(error.to_string().contains("db1"), "{error}");
}

#[test]
fn a_query_past_the_backlog_limit_is_refused() {
    for (limit, expected) in [("1KiB", Err(ErrorKind::Busy)), ("1MiB", Ok(()))] {
        let sandbox = Sandbox::new();
        let _writer = start(&sandbox, &format!("--backlog-limit {limit}"));
        let (coordinator, host) = coordinator_of(&sandbox);
        let plan = Plan::new("select 1").unwrap();
        let dispatch = |query| {
            let round = Round::new(coordinator.key(1, query, 0)).readers(host, Keep::claims(1));
            coordinator.dispatch(&plan, round, TIMEOUT).unwrap()
        };

        // The first is let in whatever its size, and stays open.
        let first = dispatch(1);
        first.wait_published(TIMEOUT).unwrap();
        let second = dispatch(2).wait_published(TIMEOUT);
        assert_eq!(second.map_err(|error| error.kind()), expected);
    }
}

#[test]
fn values_that_cannot_work_are_refused_before_anything_is_made() {
    let sandbox = Sandbox::new();
    for (flag, message) in [
        ("--name=", "write a name"),
        ("--advertise db1", "write host:port"),
        ("--advertise db1:0", "its real port"),
        ("--advertise 0.0.0.0:7000", "nobody can dial"),
        ("--advertise [::]:7000", "nobody can dial"),
        ("--backlog-limit much", "write a size"),
    ] {
        sandbox.fails(&format!("{WRITER} {flag}"), 2, message);
    }
    assert!(sandbox.files().is_empty());
}

#[test]
fn a_killed_writers_mailboxes_go_with_its_store_or_the_next_writer_of_any_store() {
    let sandbox = Sandbox::new();
    let root = sandbox.path(&format!("plancast-mailboxes-{}", nix::unistd::geteuid()));
    let kill_a_writer = || {
        let mut writer = start(&sandbox, "--name db1");
        let spool = root.read_dir().unwrap().next().unwrap().unwrap().path();
        std::fs::write(spool.join("rows"), "rows").unwrap();
        writer.signal(nix::sys::signal::Signal::SIGKILL);
        writer.finish();
        spool
    };

    kill_a_writer();
    sandbox.ok("remove ./s");
    assert!(!root.exists());

    let spool = kill_a_writer();
    let mut other = sandbox.spawn("writer ./other --size 4MiB --listen ./other-socket");
    other.line();
    assert!(!spool.exists());
}
