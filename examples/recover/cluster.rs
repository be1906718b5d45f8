//! A host is a store, a writer's process and some workers'. Each is this program, run with a role.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use plancast::{Credentials, Deadline, Fetcher, Server, Service, Store};

use crate::{Result, operators};

const WORKERS: u32 = 3;

pub struct Machine {
    pub socket: String,
    pub workers: Vec<Child>,
    writer: Child,
    _dir: tempfile::TempDir,
}

impl Machine {
    pub fn start() -> Result<Self> {
        let dir = tempfile::tempdir_in("/dev/shm")?;
        Store::options()
            .size(1 << 20)
            .create(dir.path().join("store"))?;

        Ok(Self {
            socket: socket(dir.path()),
            writer: spawn(dir.path(), "writer")?,
            workers: (0..WORKERS)
                .map(|id| spawn(dir.path(), &id.to_string()))
                .collect::<Result<_>>()?,
            _dir: dir,
        })
    }

    pub fn kill(&mut self) {
        kill(&mut self.writer);
        self.workers.iter_mut().for_each(kill);
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Sends SIGKILL, and waits until the process is dead.
pub fn kill(process: &mut Child) {
    let _ = process.kill();
    let _ = process.wait();
}

fn socket(dir: &Path) -> String {
    format!("{}/writer.sock", dir.display())
}

/// Returns once the child is ready.
fn spawn(dir: &Path, role: &str) -> Result<Child> {
    let mut child = Command::new(std::env::current_exe()?)
        .arg(dir)
        .arg(role)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;

    let output = child.stdout.take().ok_or("the child has no pipe")?;
    let line = BufReader::new(output).lines().next();
    line.ok_or("a child could not start")??;
    Ok(child)
}

/// The `main` of a child.
pub fn run_child(dir: &Path, role: &str) -> Result<()> {
    // Its input closes if the parent dies.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0);
    });

    let store = Store::open(dir.join("store"))?;
    if role == "writer" {
        let service = Service::builder()
            .mailbox_dir(dir.join("mailboxes"))
            .build(&store)?;
        let server = Server::builder().bind(service, &socket(dir))?;
        println!("ready");
        return Ok(server.run()?);
    }

    let mut inbox = store.inbox(role.parse()?)?;
    let fetcher = Fetcher::new(Credentials::new());
    println!("ready");
    loop {
        operators::run(inbox.next(Deadline::NEVER)?, &fetcher)?;
    }
}
