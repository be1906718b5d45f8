// What the examples in the API documentation include on a hidden line: one host and a coordinator,
// in this process.

use std::error::Error;
use std::process::Command;

use plancast::{Coordinator, Deadline, Host, LocalHost, Store};

pub struct Cluster {
    pub store: Store,
    pub socket: String,
    pub coordinator: Coordinator,
    pub host: Host,
    _local: LocalHost,
}

impl Cluster {
    pub fn start() -> Result<Self, Box<dyn Error>> {
        // It has no worker processes, as each example plays its workers itself.
        let local = LocalHost::builder(Command::new("false"), 0)
            .store(Store::options().size(1 << 20))
            .spawn()?;

        let coordinator = Coordinator::builder().build()?;
        Ok(Self {
            store: local.store().clone(),
            socket: local.address().into(),
            host: coordinator.host(local.address())?,
            coordinator,
            _local: local,
        })
    }

    /// Starts a worker that runs one task, and succeeds.
    pub fn worker(&self, id: u32) -> plancast::Result<()> {
        let mut inbox = self.store.inbox(id)?;
        std::thread::spawn(move || inbox.next(Deadline::NEVER)?.succeed(b""));
        Ok(())
    }
}
