//! `plancast writer` and `plancast dispatch`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use nix::sys::signal::Signal;
use plancast::{Coordinator, Deadline, Plan, Query, Round, Store};

use crate::sandbox::{Process, Sandbox, eventually, noise};

const TCP: &str = "--listen 127.0.0.1:0";

/// A writer, and the address that it printed.
#[track_caller]
fn writer(sandbox: &Sandbox, arguments: &str) -> (Process, String) {
    let mut writer = sandbox.spawn(&format!("writer {arguments} --size 1MiB"));
    let address = writer.line();
    (writer, address)
}

#[test]
fn a_dispatched_plan_outlives_the_command_until_its_last_read() {
    let sandbox = Sandbox::new();
    let (_a, a) = writer(&sandbox, &format!("./a {TCP}"));
    let (_b, b) = writer(&sandbox, "./b --listen ./socket");
    let plan = noise(2 << 20);
    sandbox.write("plan", &plan);

    let early = sandbox.spawn("read ./a 7.1.0");
    sandbox.ok(&format!("dispatch 7.1.0 plan --to {a},{b} --readers 2"));
    assert!(early.ok() == plan);
    for store in ["./a", "./b", "./b"] {
        assert!(sandbox.ok(&format!("read {store} 7.1.0")) == plan);
    }
    sandbox.assert_empty("./a");
    sandbox.assert_empty("./b");

    // A key is used once.
    sandbox.fails(
        &format!("dispatch 7.1.0 plan --to {a} --readers 1"),
        1,
        "7.1.0",
    );

    sandbox.ok("cancel ./a 7.2.0 --reason too-late");
    sandbox.fails(
        &format!("dispatch 7.2.0 plan --to {a} --readers 1"),
        4,
        "too-late",
    );

    sandbox.ok(&format!("dispatch 7.3.0 /dev/null --to {a} --readers 1"));
    assert_eq!(sandbox.ok("read ./a 7.3.0"), b"");
    sandbox.assert_empty("./a");
}

#[test]
fn a_writer_that_its_peer_refuses_gets_the_plan_and_logs_who_refused_it() {
    for (relay, pulls) in [("always", true), ("never", false)] {
        let sandbox = Sandbox::new();
        let plan = noise(100 << 10);
        sandbox.write("plan", &plan);
        sandbox.write("common", "the token of the cluster");
        sandbox.write("own", "the token of the last writer");

        // The third writer of a tree pulls from the first.
        let (_source, a) = writer(&sandbox, &format!("./a {TCP} --token-file common"));
        let (_other, b) = writer(&sandbox, &format!("./b {TCP} --token-file common"));
        let tokens = "--token-file own --accept-token-file common";
        let (mut puller, c) = writer(&sandbox, &format!("./c {TCP} {tokens}"));

        let flags = format!("--to {a},{b},{c} --readers 1 --token-file common --relay {relay}");
        sandbox.ok(&format!("dispatch 1.1.0 plan {flags}"));
        assert!(sandbox.ok("read ./c 1.1.0") == plan);

        puller.signal(Signal::SIGTERM);
        let (_, _, log) = puller.finish();
        assert_eq!(log.contains(&format!("writer=\"{a}\"")), pulls, "{log}");
        assert_eq!(log.contains("asking the coordinator"), pulls, "{log}");
    }
}

#[test]
fn an_absent_host_fails_the_dispatch_and_a_stopped_one_times_it_out() {
    let sandbox = Sandbox::new();
    let (process, address) = writer(&sandbox, &format!("./s {TCP}"));
    sandbox.fails(
        &format!("dispatch 1.1.0 - --to {address},./gone --readers 1"),
        1,
        "./gone",
    );
    eventually("the other host is left empty", || {
        sandbox.stat("./s")["used_bytes"] == 0
    });

    process.signal(Signal::SIGSTOP);
    sandbox.fails(
        &format!("dispatch 1.2.0 - --to {address} --readers 1 --timeout 200ms"),
        3,
        "",
    );
}

#[test]
fn racing_first_users_agree_on_one_private_token_even_without_a_home() {
    let sandbox = Sandbox::new();
    let without_home = |line: String| Process::spawn(sandbox.command(&line).env_remove("HOME"));
    let mut writers = [0, 1, 2, 3].map(|n| without_home(format!("writer ./{n} {TCP} --size 1MiB")));
    let addresses = writers.each_mut().map(Process::line).join(",");
    without_home(format!("dispatch 1.1.0 - --to {addresses} --readers 1")).ok();

    let token = sandbox.path(&format!("plancast-{}/token", nix::unistd::geteuid()));
    assert_eq!(
        token.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );

    // With a home, the same user has another token.
    sandbox.fails(
        &format!("dispatch 1.2.0 - --to {addresses} --readers 1"),
        1,
        "token",
    );

    fs::set_permissions(token.parent().unwrap(), fs::Permissions::from_mode(0o777)).unwrap();
    without_home(format!("dispatch 1.3.0 - --to {addresses} --readers 1")).fails(1, "mode 700");
}

#[test]
fn a_token_file_is_read_however_it_was_saved() {
    const TOKEN: &str = "correct horse battery staple";
    let sandbox = Sandbox::new();
    sandbox.write("token", TOKEN);
    let (_writer, address) = writer(&sandbox, &format!("./s {TCP} --token-file token"));
    let dispatch = |query: u32, token: &str| {
        sandbox.write("mine", token);
        sandbox.spawn(&format!(
            "dispatch 1.{query}.0 - --to {address} --readers 1 --token-file mine"
        ))
    };

    dispatch(1, &format!("{TOKEN}!")).fails(1, "token");
    dispatch(2, "\n").fails(1, "token");
    sandbox.assert_empty("./s");

    dispatch(3, &format!("{TOKEN}\n")).ok();
    dispatch(4, &format!("\u{feff}{TOKEN}\r\n")).ok();
}

#[test]
fn beyond_loopback_takes_explicit_credentials_and_tls_or_a_flag() {
    let sandbox = Sandbox::new();
    sandbox.write("token", "correct horse battery staple");
    sandbox.fails(
        "writer ./s --listen 0.0.0.0:0 --allow-plaintext",
        1,
        "--token-file",
    );
    sandbox.fails(
        "writer ./s --listen 0.0.0.0:0 --token-file token",
        1,
        "--allow-plaintext",
    );

    // Were the refusal missing, this address would still lead to the test's own socket.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    sandbox.fails(
        &format!("dispatch 1.1.0 - --to 0.0.0.0:{port} --readers 1"),
        1,
        "--token-file",
    );

    sandbox.fails("writer ./s --listen localhost", 2, "host:port");
    assert_eq!(sandbox.files(), ["token"]);
}

#[test]
fn a_client_certificate_takes_the_place_of_a_token() {
    let sandbox = Sandbox::new();
    for name in ["writer", "client", "unknown"] {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        sandbox.write(&format!("{name}.crt"), made.cert.pem());
        sandbox.write(&format!("{name}.key"), made.signing_key.serialize_pem());
    }

    let tls = |own, peer| format!("--tls-cert {own}.crt --tls-key {own}.key --tls-ca {peer}.crt");
    let (_writer, address) = writer(&sandbox, &format!("./s {TCP} {}", tls("writer", "client")));
    sandbox.write("plan", "a plan");

    let dispatch = format!("dispatch 1.1.0 plan --to {address} --readers 1");
    sandbox.fails(
        &format!("{dispatch} {}", tls("unknown", "writer")),
        1,
        &address,
    );
    sandbox.fails(
        &format!("{dispatch} {}", tls("client", "unknown")),
        1,
        &address,
    );
    sandbox.fails(&dispatch, 1, &address);

    sandbox.ok(&format!("{dispatch} {}", tls("client", "writer")));
    assert_eq!(sandbox.ok("read ./s 1.1.0"), b"a plan");
}

#[test]
fn a_signalled_writer_exits_cleanly_and_leaves_only_its_store() {
    let sandbox = Sandbox::new();
    for (query, signal) in [(1, Signal::SIGTERM), (2, Signal::SIGINT)] {
        let (mut process, _) = writer(&sandbox, "./s --listen ./socket");
        sandbox.ok(&format!("dispatch 1.{query}.0 - --to ./socket --readers 1"));

        process.signal(signal);
        let (status, _, log) = process.finish();
        assert!(
            status.success() && log.contains("listening address=./socket"),
            "{status}: {log}"
        );
        assert_eq!(sandbox.files(), ["s"]);
        sandbox.ok(&format!("read ./s 1.{query}.0"));
    }
}

#[test]
fn a_writer_that_is_named_twice_is_wrong_usage() {
    Sandbox::new().fails("dispatch 1.1.0 - --to ./a,./a --readers 1", 2, "./a twice");
}

#[test]
fn an_unusable_temporary_directory_points_to_the_mailbox_flag() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let mut command = sandbox.command("writer ./s --listen ./socket --size 1MiB");
    Process::spawn(command.env("TMPDIR", sandbox.path("file"))).fails(1, "--mailbox-dir");
}

/// Starts a query on worker 0 of `./s`, signals its writer, and waits until that is draining.
fn drain_with_a_task(sandbox: &Sandbox, flag: &str) -> (Process, Query, plancast::Task) {
    let (process, _) = writer(sandbox, &format!("./s --listen ./socket {flag}"));
    let mut inbox = Store::open(sandbox.path("s")).unwrap().inbox(0).unwrap();
    let coordinator = Coordinator::builder().build().unwrap();
    let host = coordinator
        .host(sandbox.path("socket").to_str().unwrap())
        .unwrap();

    let mut plan = Plan::builder();
    let round = Round::new(coordinator.key(1, 1, 0)).place(plan.stage("scan").unwrap(), host, 0..1);
    let query = coordinator
        .dispatch(&plan.build().unwrap(), round, Deadline::NEVER)
        .unwrap();
    let task = inbox.next(Duration::from_secs(30)).unwrap();

    process.signal(Signal::SIGTERM);
    let mut number = 0;
    eventually("new work is refused", || {
        number += 1;
        let line = format!("dispatch 2.{number}.0 - --to ./socket --readers 1");
        !sandbox.spawn(&line).finish().0.success()
    });
    (process, query, task)
}

#[test]
fn a_draining_writer_lets_a_running_query_finish() {
    let sandbox = Sandbox::new();
    let (process, query, task) = drain_with_a_task(&sandbox, "--drain-timeout never");
    task.succeed(b"rows").unwrap();
    assert_eq!(query.wait().unwrap().tasks[0].data, b"rows");
    process.ok();
}

#[test]
fn a_second_signal_or_the_drain_timeout_stops_a_busy_writer() {
    for (timeout, signal) in [("never", Some(Signal::SIGINT)), ("50ms", None)] {
        let sandbox = Sandbox::new();
        let (process, query, task) =
            drain_with_a_task(&sandbox, &format!("--drain-timeout {timeout}"));
        if let Some(signal) = signal {
            process.signal(signal);
        }

        process.ok();
        assert!(query.wait().is_err());
        assert!(task.sleep(Duration::from_secs(30)).is_err());
    }
}

#[test]
fn a_thread_that_cannot_start_is_an_error_and_no_panic() {
    let sandbox = Sandbox::new();
    for line in ["writer ./s --listen ./socket --size 1MiB", "run --dir ."] {
        // Unlike `ulimit -u`, a stack that fits no address space stops root too.
        let mut command = sandbox.command(line);
        command.env("RUST_MIN_STACK", (1_u64 << 60).to_string());
        Process::spawn(&mut command).fails(1, "cannot start a thread");
    }
}
