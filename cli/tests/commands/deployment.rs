//! `plancast writer` as a service manager and an operator treat it.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use plancast::{Coordinator, Failure, Plan, Round, Store};

use crate::sandbox::{Process, Sandbox};

const WRITER: &str = "writer ./s --size 1MiB --listen 127.0.0.1:0";
const OLD_TOKEN: &str = "the token before the change";
const NEW_TOKEN: &str = "the token after the change";

/// Sends SIGHUP, and returns what the writer logs about it.
fn reload(writer: &mut Process) -> String {
    writer.signal(Signal::SIGHUP);
    // A larger buffer would swallow the lines after this one.
    let log = BufReader::with_capacity(1, writer.0.stderr.as_mut().unwrap());
    let mut lines = log.lines().map(Result::unwrap);
    lines.find(|line| line.contains("reload")).unwrap()
}

#[test]
fn a_token_is_changed_without_a_restart() {
    let sandbox = Sandbox::new();
    for (file, token) in [
        ("old", OLD_TOKEN),
        ("new", NEW_TOKEN),
        ("own", OLD_TOKEN),
        ("also", ""),
    ] {
        sandbox.write(file, token);
    }
    let mut writer = sandbox.spawn(&format!(
        "{WRITER} --token-file own --accept-token-file also"
    ));
    let address = writer.line();
    let mut query = 0;
    let mut admitted = || {
        ["old", "new"].map(|token| {
            query += 1;
            let line =
                format!("dispatch 1.{query}.0 - --to {address} --readers 1 --token-file {token}");
            sandbox.spawn(&line).finish().0.success()
        })
    };
    assert_eq!(admitted(), [true, false]);

    sandbox.write("also", NEW_TOKEN);
    assert!(reload(&mut writer).contains("reloaded"));
    assert_eq!(admitted(), [true, true]);

    // A file that is caught half written changes nothing, not even what the other file says.
    sandbox.write("own", "");
    sandbox.write("also", "");
    assert!(reload(&mut writer).contains("own is empty"));
    assert_eq!(admitted(), [true, true]);

    sandbox.write("own", NEW_TOKEN);
    assert!(reload(&mut writer).contains("reloaded"));
    assert_eq!(admitted(), [false, true]);
}

#[test]
fn the_manuals_recipe_makes_certificates_that_work() {
    if Command::new("openssl").arg("version").output().is_err() {
        // The test runner would swallow `eprintln!`.
        let notice = b"\nSKIPPED: the recipe for certificates needs openssl\n";
        return std::io::stderr().write_all(notice).unwrap();
    }
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operating.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    let (_, section) = manual.split_once("## Making certificates").unwrap();
    let recipe = section
        .split("```")
        .nth(1)
        .unwrap()
        .trim_start_matches("sh");
    let recipe = recipe
        .replace("db1.example.com", "localhost")
        .replace("10.0.0.5", "127.0.0.1");

    let sandbox = Sandbox::new();
    let mut shell = Command::new("sh");
    shell.args(["-ec", &recipe]).current_dir(sandbox.path(""));
    let made = shell.output().unwrap();
    assert!(made.status.success(), "{made:?}");

    let tls = "--tls-cert host.crt --tls-key host.key --tls-ca ca.crt";
    let mut writer = sandbox.spawn(&format!("{WRITER} {tls}"));
    let by_ip = writer.line();
    let by_name = by_ip.replace("127.0.0.1", "localhost");
    sandbox.ok(&format!("dispatch 1.1.0 - --to {by_ip} --readers 1 {tls}"));
    sandbox.ok(&format!(
        "dispatch 1.2.0 - --to {by_name} --readers 1 {tls}"
    ));
}

#[test]
fn a_service_manager_hears_when_the_writer_is_ready_and_when_it_stops() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("manager").display().to_string();
    let sockets = [
        (SocketAddr::from_pathname(&path), path.clone()),
        (SocketAddr::from_abstract_name(&path), format!("@{path}")),
    ];

    for (query, (address, variable)) in sockets.into_iter().enumerate() {
        let manager = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        let timeout = Some(Duration::from_secs(30));
        manager.set_read_timeout(timeout).unwrap();
        let next_state = || {
            let mut state = [0; 64];
            let len = manager.recv(&mut state).unwrap();
            String::from_utf8_lossy(&state[..len]).trim_end().to_owned()
        };

        let mut command = sandbox.command("writer ./s --size 1MiB --listen ./socket");
        let writer = Process::spawn(command.env("NOTIFY_SOCKET", variable));
        assert_eq!(next_state(), "READY=1");
        sandbox.ok(&format!("dispatch 1.{query}.0 - --to ./socket --readers 1"));

        writer.signal(Signal::SIGTERM);
        assert_eq!(next_state(), "STOPPING=1");
        writer.ok();
    }
}

#[test]
fn a_service_manager_that_reads_nothing_holds_up_neither_queries_nor_a_stop() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("manager");
    let _manager = UnixDatagram::bind(&path).unwrap();

    // A sender has a limit of its own, so the queue is full only when a new one is refused.
    let is_taken = || {
        let sender = UnixDatagram::unbound().unwrap();
        sender.set_nonblocking(true).unwrap();
        sender.send_to(b"STATUS=", &path).is_ok()
    };
    while is_taken() {}

    let mut command = sandbox.command("writer ./s --size 1MiB --listen ./socket");
    let mut writer = Process::spawn(command.env("NOTIFY_SOCKET", &path));
    writer.line();
    sandbox.ok("dispatch 1.1.0 - --to ./socket --readers 1");
    writer.signal(Signal::SIGTERM);
    writer.ok();
}

#[test]
fn a_writer_raises_its_limit_on_descriptors_as_far_as_it_may() {
    let sandbox = Sandbox::new();
    let script = format!(
        "ulimit -Sn 64; ulimit -Hn 512; exec \"$0\" writer ./s --size 1MiB --listen ./socket \
         --mailbox-dir {}",
        sandbox.path("mail").display()
    );
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", &script, env!("CARGO_BIN_EXE_plancast")])
        .current_dir(sandbox.path(""))
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::piped());
    let mut writer = Process::spawn(&mut shell);
    writer.line();

    let limits = std::fs::read_to_string(format!("/proc/{}/limits", writer.0.id())).unwrap();
    let (_, rest) = limits.split_once("Max open files").unwrap();
    let soft_and_hard: Vec<_> = rest.split_whitespace().take(2).collect();
    assert_eq!(soft_and_hard, ["512", "512"]);
}

#[test]
fn a_writer_whose_log_nobody_reads_serves_on_and_stops_when_told() {
    let sandbox = Sandbox::new();
    let mut writer = sandbox.spawn("writer ./s --size 1MiB --listen ./socket");
    writer.line();

    // Each refusal is a line, and together they are several times what a pipe holds.
    for _ in 0..2000 {
        let mut client = UnixStream::connect(sandbox.path("socket")).unwrap();
        client
            .set_read_timeout(Some(Duration::from_secs(30)))
            .unwrap();
        client.write_all(b"GET /").unwrap();
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
    }
    sandbox.ok("dispatch 1.1.0 - --to ./socket --readers 1");

    writer.signal(Signal::SIGTERM);
    shm_tests::eventually("the writer exits", || {
        writer.0.try_wait().unwrap().is_some()
    });
    assert!(writer.0.wait().unwrap().success());
}

#[test]
fn the_log_has_no_text_of_the_engines_at_any_level() {
    const ROW: &str = "card 4111-1111";
    let sandbox = Sandbox::new();
    let mut writer = sandbox.spawn("writer ./s --size 1MiB --listen ./socket --log trace");
    writer.line();

    let timeout = Duration::from_secs(30);
    let coordinator = Coordinator::builder().build().unwrap();
    let host = coordinator
        .host(sandbox.path("socket").to_str().unwrap())
        .unwrap();
    let mut plan = Plan::builder();
    let stage = plan.stage(ROW).unwrap();
    let plan = plan.build().unwrap();
    let dispatch = |query| {
        let round = Round::new(coordinator.key(1, query, 0)).params(ROW);
        coordinator.dispatch(&plan, round.place(stage, host, [0]), timeout)
    };

    let own_log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(own_log.reopen().unwrap());
    tracing::subscriber::set_global_default(subscriber.finish()).unwrap();

    // A task's failure, a query's cancel, and a key that the store knows to be cancelled.
    let store = Store::open(sandbox.path("s")).unwrap();
    let mut inbox = store.inbox(0).unwrap();
    let failed = dispatch(1).unwrap();
    inbox
        .next(timeout)
        .unwrap()
        .fail(Failure::new(22012, ROW))
        .unwrap();
    assert!(failed.wait().unwrap_err().to_string().contains(ROW));
    dispatch(2).unwrap().cancel(ROW);
    store
        .writer()
        .unwrap()
        .cancel(coordinator.key(1, 3, 0), ROW, timeout)
        .unwrap();
    assert!(
        dispatch(3)
            .unwrap()
            .wait()
            .unwrap_err()
            .to_string()
            .contains(ROW)
    );
    coordinator.close(timeout).unwrap();

    writer.signal(Signal::SIGTERM);
    let mut writers_log = String::new();
    let mut pipe = writer.0.stderr.take().unwrap();
    pipe.read_to_string(&mut writers_log).unwrap();
    let own_log = std::fs::read_to_string(own_log.path()).unwrap();

    assert!(own_log.contains("with code 22012"), "{own_log}");
    assert!(writers_log.contains("reason_bytes"), "{writers_log}");
    for log in [own_log, writers_log] {
        assert!(!log.contains(ROW), "{log}");
    }
}
