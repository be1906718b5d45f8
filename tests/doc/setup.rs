// What the examples in the API documentation include on a hidden line: one host and a coordinator,
// in this process.

use std::error::Error;
use std::thread::JoinHandle;

use plancast::{Coordinator, Deadline, Host, Server, ServerHandle, Service, Store};

pub struct Cluster {
    pub store: Store,
    pub socket: String,
    pub coordinator: Coordinator,
    pub host: Host,
    server: ServerHandle,
    serving: Option<JoinHandle<plancast::Result<()>>>,
    _dir: tempfile::TempDir,
}

impl Cluster {
    pub fn start() -> Result<Self, Box<dyn Error>> {
        let dir = tempfile::tempdir_in("/dev/shm")?;
        let store = Store::options()
            .size(1 << 20)
            .create(dir.path().join("store"))?;

        let socket = format!("{}/writer.sock", dir.path().display());
        let service = Service::builder()
            .mailbox_dir(dir.path().join("mailboxes"))
            .build(&store)?;
        let server = Server::builder().bind(service, &socket)?;

        let coordinator = Coordinator::builder().build()?;
        Ok(Self {
            host: coordinator.host(&socket)?,
            server: server.handle(),
            serving: Some(std::thread::spawn(move || server.run())),
            store,
            socket,
            coordinator,
            _dir: dir,
        })
    }

    /// Starts a worker that runs one task, and succeeds.
    pub fn worker(&self, id: u32) -> plancast::Result<()> {
        let mut inbox = self.store.inbox(id)?;
        std::thread::spawn(move || inbox.next(Deadline::NEVER)?.succeed(b""));
        Ok(())
    }
}

/// The server must have let go of the directory before that is removed.
impl Drop for Cluster {
    fn drop(&mut self) {
        self.server.stop();
        if let Some(serving) = self.serving.take() {
            serving
                .join()
                .expect("the server panicked")
                .expect("the server failed");
        }
    }
}
