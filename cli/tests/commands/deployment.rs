//! `plancast writer` as a service manager and an operator treat it.

use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::sandbox::{Process, Sandbox};

const WRITER: &str = "writer ./s --size 1MiB --listen 127.0.0.1:0";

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
    for (file, token) in [("old", "one"), ("new", "two"), ("own", "one"), ("also", "")] {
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

    sandbox.write("also", "two");
    assert!(reload(&mut writer).contains("reloaded"));
    assert_eq!(admitted(), [true, true]);

    // A file that is caught half written changes nothing, not even what the other file says.
    sandbox.write("own", "");
    sandbox.write("also", "");
    assert!(reload(&mut writer).contains("own is empty"));
    assert_eq!(admitted(), [true, true]);

    sandbox.write("own", "two");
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
            String::from_utf8_lossy(&state[..len]).into_owned()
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
