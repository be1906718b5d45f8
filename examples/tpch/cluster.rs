//! Hosts on loopback, each a store, a writer process and some worker processes. They are all this
//! program, run again with a role.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use plancast::lookahead::Pool;
use plancast::{Credentials, Deadline, Fetcher, Server, Service, Store};

use crate::{Result, operators};

pub const WORKERS_PER_HOST: u32 = 4;

pub struct Cluster {
    pub addresses: Vec<String>,
    children: Vec<Child>,
    /// In memory, for the stores.
    dir: tempfile::TempDir,
    /// For the mailboxes.
    disk: tempfile::TempDir,
}

impl Cluster {
    pub fn start(hosts: usize) -> Result<Self> {
        let mut cluster = Self {
            addresses: Vec::new(),
            children: Vec::new(),
            dir: tempfile::tempdir_in("/dev/shm")?,
            disk: tempfile::tempdir()?,
        };

        let token = format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?);
        std::fs::write(cluster.dir.path().join("token"), token)?;

        for host in 0..hosts {
            let store = cluster.dir.path().join(format!("host-{host}"));
            Store::options().size(2 << 20).create(&store)?;
            let address = cluster.spawn(&store, "writer")?;
            cluster.addresses.push(address);
            for worker in 0..WORKERS_PER_HOST {
                cluster.spawn(&store, &worker.to_string())?;
            }
        }
        Ok(cluster)
    }

    pub fn credentials(&self) -> Result<Credentials> {
        Ok(Credentials::new().token_file(self.dir.path().join("token"))?)
    }

    /// Returns the line that the child prints once it is ready.
    fn spawn(&mut self, store: &Path, role: &str) -> Result<String> {
        let mut child = Command::new(std::env::current_exe()?)
            .env("TMPDIR", self.disk.path())
            .arg(store)
            .arg(role)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = child.stdout.take().ok_or("the child has no pipe")?;
        self.children.push(child);

        let line = BufReader::new(output).lines().next();
        Ok(line.ok_or("a child could not start")??)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for child in &mut self.children {
            // This closes its input, which is its cue to exit.
            let _ = child.wait();
        }
    }
}

/// The `main` of a child.
pub fn run_child(arguments: &[String]) -> Result<()> {
    let [path, role] = arguments else {
        return Err("the only argument is a scale factor".into());
    };

    // It lives until its input closes, which also happens if the parent dies.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0);
    });

    let path = Path::new(path);
    let store = Store::open(path)?;
    let credentials = Credentials::new().token_file(path.with_file_name("token"))?;

    if role == "writer" {
        let mailboxes = std::env::temp_dir().join(path.file_name().unwrap_or_default());
        let service = Service::builder().mailbox_dir(mailboxes).build(&store)?;
        let server = Server::builder()
            .credentials(credentials)
            .bind(service, "127.0.0.1:0")?;
        println!("{}", server.address());
        return Ok(server.run()?);
    }

    let mut inbox = store.inbox(role.parse()?)?;
    let fetcher = Fetcher::new(credentials).spawner(Pool::new(1));
    println!("ready");

    loop {
        let task = inbox.next(Deadline::NEVER)?;
        match operators::execute(&task, &fetcher) {
            Ok(()) => task.succeed(&[])?,
            Err(error) => task.fail(error)?,
        }
    }
}
