//! A directory of one test's own: the working, home and temporary directory of its commands.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
        // It may be a token or a key.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
        fs::set_permissions(self.path(name), private).unwrap();
    }

    pub fn files(&self) -> Vec<String> {
        let name = |file: fs::DirEntry| file.file_name().into_string().unwrap();
        let mut names: Vec<_> = fs::read_dir(&self.0).unwrap().flatten().map(name).collect();
        names.sort();
        names
    }

    /// `line` is split at its spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plancast"));
        command
            .args(line.split(' '))
            .current_dir(&self.0)
            .env_clear()
            .env("HOME", self.0.path())
            .env("TMPDIR", self.0.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, line: &str) -> Process {
        Process::spawn(&mut self.command(line))
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Vec<u8> {
        self.spawn(line).ok()
    }

    #[track_caller]
    pub fn text(&self, line: &str) -> String {
        String::from_utf8(self.ok(line)).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, line: &str, code: i32, message: &str) {
        self.spawn(line).fails(code, message);
    }

    #[track_caller]
    pub fn stat(&self, store: &str) -> Value {
        serde_json::from_slice(&self.ok(&format!("stat {store} --json"))).unwrap()
    }

    #[track_caller]
    pub fn assert_empty(&self, store: &str) {
        let stat = self.stat(store);
        assert!(
            stat["entries"] == serde_json::json!([]) && stat["used_bytes"] == 0,
            "{stat}"
        );
        self.ok(&format!("check {store}"));
    }

    /// The processes that work in this directory, zombies aside.
    pub fn processes(&self) -> Vec<Pid> {
        let here = self.0.path().canonicalize().unwrap();
        let mut found = Vec::new();
        for entry in fs::read_dir("/proc").unwrap().flatten() {
            if let Ok(pid) = entry.file_name().to_string_lossy().parse()
                && let Ok(dir) = entry.path().join("cwd").read_link()
                && dir == here
            {
                found.push(Pid::from_raw(pid));
            }
        }
        found
    }
}

/// Killed when dropped, so that a failed test leaves nothing running.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        // A larger buffer would swallow the lines after this one.
        let mut line = String::new();
        BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert!(line.ends_with('\n'), "no line, but {:?}", self.finish());
        line.trim_end().into()
    }

    /// Closes its input, and returns its status, output and messages.
    pub fn finish(&mut self) -> (ExitStatus, Vec<u8>, String) {
        self.0.stdin = None;

        let mut output = Vec::new();
        if let Some(pipe) = &mut self.0.stdout {
            pipe.read_to_end(&mut output).unwrap();
        }
        let mut messages = String::new();
        if let Some(pipe) = &mut self.0.stderr {
            pipe.read_to_string(&mut messages).unwrap();
        }

        (self.0.wait().unwrap(), output, messages)
    }

    #[track_caller]
    pub fn ok(mut self) -> Vec<u8> {
        let (status, output, messages) = self.finish();
        assert!(status.success(), "{status}: {messages}");
        output
    }

    #[track_caller]
    pub fn fails(mut self, code: i32, message: &str) {
        let (status, _, messages) = self.finish();
        assert_eq!(status.code(), Some(code), "{messages}");
        assert!(
            messages.contains(message),
            "expected {message:?} in {messages:?}"
        );
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// For what another process does without announcing it.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < Duration::from_secs(30),
            "never happened: {what}"
        );
        thread::sleep(Duration::from_millis(5));
    }
}

/// Bytes that do not compress.
pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len + 8);
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    while bytes.len() < len {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// A folder of real plans, if PLANCAST_TEST_DATA says where they are. If not, says that the
/// calling test is skipped.
pub fn data(folder: &str) -> Option<PathBuf> {
    let Some(root) = std::env::var_os("PLANCAST_TEST_DATA") else {
        let thread = thread::current();
        let test = thread.name().unwrap_or("a test");
        let notice = format!("\nSKIPPED: {test} needs the real plans in PLANCAST_TEST_DATA\n");

        // The test runner would swallow `eprintln!`.
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        return None;
    };
    Some(Path::new(&root).join(folder).canonicalize().unwrap())
}
