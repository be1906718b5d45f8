//! Remote mailboxes: a consumer streams a partition's file from the writer of the producer's host.
//!
//! ```text
//! consumer: the query's ticket: u64, then the partition's handle
//! writer:   error kind or 0: u32, length: u64, then the file or a message of that length
//! ```
//!
//! The ticket is random and reaches only the query's own workers, so nobody can name another query's
//! partitions. The file travels as it is, and the consumer checks it. A full socket holds the writer
//! back, so it keeps one buffer for each stream. The consumer hangs up first: the kernel gives up on
//! what a closed socket has not sent, and a consumer may pause for as long as it likes.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use bytes::Buf;

use crate::error::error;
use crate::lookahead::{Lookahead, Spawner};
use crate::mailbox::{Handle, PartitionReader};
use crate::net::{Address, Credentials, DEFAULT_PEER_TIMEOUT, Dialer, Purpose, Stream};
use crate::sys::sync::unpoisoned;
use crate::{Batches, Error, ErrorKind, Partition, Result};

pub(super) const REQUEST_BYTES: usize = 8 + Handle::BYTES;
pub(super) const REPLY_BYTES: usize = 4 + 8;
const MAX_MESSAGE_BYTES: u64 = 4096;

/// Opens partitions wherever they are.
///
/// ```
/// use plancast::{Credentials, Fetcher, lookahead::Pool};
///
/// # use plancast::{Edge, Plan, Round};
/// # #[cfg(feature = "net")] {
/// # mod doc { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/setup.rs")); }
/// # let (cluster, patience) = (doc::Cluster::start()?, std::time::Duration::from_secs(30));
/// # let doc::Cluster { ref store, ref coordinator, host, .. } = cluster;
/// # let (mut inbox, mut plan) = (store.inbox(0)?, Plan::builder());
/// # let (scan, gather) = (plan.stage("scan orders")?, plan.stage("gather")?);
/// # plan.edge(scan, gather, Edge::Materialized);
/// # let round = Round::new(coordinator.key(7, 1, 0)).place(scan, host, [0]).staged();
/// # let query = coordinator.dispatch(&plan.build()?, round.place_in_coordinator(gather), patience)?;
/// # let producer = inbox.next(patience)?;
/// # let mut output = producer.output(gather)?;
/// # ["first batch, ", "second batch"].iter().try_for_each(|rows| output.write(0, rows.as_bytes()))?;
/// # output.commit()?;
/// # producer.succeed(b"")?;
/// # let task = query.next_local(patience)?.unwrap();
/// # assert!(!task.inputs(scan)?[0].is_local());
/// let fetcher = Fetcher::new(Credentials::new()).spawner(Pool::new(2));
/// let mut rows = Vec::new();
/// for partition in task.inputs(scan)? {
///     let mut batches = fetcher.open(&partition)?;
///     while let Some(batch) = batches.next_batch()? {
///         rows.extend_from_slice(batch); // Meanwhile the next one is on its way.
///     }
/// }
/// assert_eq!(rows, b"first batch, second batch");
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Fetcher {
    credentials: Arc<Credentials>,
    spawner: Option<Arc<Mutex<dyn Spawner>>>,
}

impl Fetcher {
    /// Takes credentials that the writers accept, as a coordinator does.
    pub fn new(credentials: Credentials) -> Self {
        Self {
            credentials: Arc::new(credentials),
            spawner: None,
        }
    }

    /// Reads remote partitions one batch ahead, on `spawner`. Without one, the only thread
    /// is a short-lived one that looks up a host's name, so that a cancel can end that wait too.
    pub fn spawner(self, spawner: impl Spawner) -> Self {
        Self {
            spawner: Some(Arc::new(Mutex::new(spawner))),
            ..self
        }
    }

    /// Reads a partition: its file if it is local, and otherwise a stream from its host's writer, at
    /// the address under which the coordinator knows that host.
    ///
    /// # Errors
    /// `Unreachable` or `Denied` for its host; `NotFound` or `Damaged` for its file; those of
    /// [`Task::check`](crate::Task::check), which end every wait here. `InvalidInput` if the host
    /// is on TCP and there are no credentials, or is a [`Link`](crate::Link) not named by an address.
    pub fn open(&self, partition: &Partition) -> Result<Batches> {
        if partition.is_local() {
            return partition.open_local();
        }
        let (Handle { id, host, len }, locations) =
            (partition.handle, &partition.exchange.locations);
        let address = locations
            .addresses
            .get(host as usize)
            .ok_or_else(|| error!(Damaged, "{id} is on an unknown host"))?;
        let download = Download::open(partition, Address::parse(address)?, &self.credentials)
            .map_err(|e| {
                partition
                    .exchange
                    .check()
                    .err()
                    .unwrap_or_else(|| e.on_host(address))
            })?;
        let abandoned = Arc::clone(&download.abandoned);
        let mut reader = PartitionReader::new(download, id, locations.ticket, len);
        let Some(spawner) = self.spawner.clone() else {
            return Ok(partition.batches(move |batch| reader.next(batch)));
        };

        // Two buffers take turns: one is being filled while the other is lent out.
        let (give_back, spare) = mpsc::channel();
        let source = std::iter::from_fn(move || {
            let mut batch = spare.try_recv().unwrap_or_default();
            reader
                .next(&mut batch)
                .map(|more| more.then_some(batch))
                .transpose()
        });
        let mut ahead = Lookahead::builder(source)
            .spawner(move |job| unpoisoned(spawner.lock()).spawn(job))
            .on_cancel(move || abandoned.store(true, Relaxed))
            .build();
        Ok(partition.batches(move |batch| {
            let _ = give_back.send(std::mem::take(batch));
            Ok(ahead
                .next()
                .transpose()?
                .map(|next| *batch = next)
                .is_some())
        }))
    }
}

impl std::fmt::Debug for Fetcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Fetcher").finish_non_exhaustive()
    }
}

/// The consumer's end: blocking reads, which a cancel ends.
struct Download {
    stream: Stream,
    partition: Partition,
    address: String,
    began: Instant,
    /// Relaxed: it guards no data.
    abandoned: Arc<AtomicBool>,
}

impl Download {
    fn open(partition: &Partition, address: Address, credentials: &Credentials) -> Result<Self> {
        let text = address.text().to_owned();
        let dialer = Dialer::new(address, credentials, Purpose::Fetch, DEFAULT_PEER_TIMEOUT)?;
        let mut this = Self {
            stream: dialer.wait(|| partition.exchange.check())?,
            partition: partition.clone(),
            address: text,
            began: Instant::now(),
            abandoned: Arc::default(),
        };

        let mut request = partition.exchange.locations.ticket.to_le_bytes().to_vec();
        partition.handle.encode(&mut request);
        while !this.stream.send(&mut request)? {
            this.pause(true)?;
        }
        let mut reply = &this.expect(REPLY_BYTES)?[..];
        let (kind, len) = (reply.get_u32_le(), reply.get_u64_le());
        if kind != 0 {
            let message = this.expect(len.min(MAX_MESSAGE_BYTES) as usize)?;
            return Err(Error::new(
                ErrorKind::from_number(kind),
                String::from_utf8_lossy(&message),
            ));
        }
        partition.check_size(len).map(|()| this)
    }

    fn expect(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while !self.stream.expect(&mut bytes, len)? {
            self.pause(false)?;
        }
        Ok(bytes)
    }

    /// Waits briefly for the socket, unless there is a reason to stop.
    fn pause(&mut self, has_output: bool) -> Result<()> {
        self.partition.exchange.check()?;
        if self.abandoned.load(Relaxed) {
            return Err(error!(Cancelled, "the stream was dropped"));
        }
        // Keepalive covers only a connection that is up and has nothing in flight.
        if self.began.elapsed() >= DEFAULT_PEER_TIMEOUT {
            self.stream.check_answering(DEFAULT_PEER_TIMEOUT)?;
        }
        self.stream.wait_briefly(has_output);
        self.stream.push()
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let cause = loop {
            match self.stream.read(buffer) {
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => {
                    self.pause(false).map_err(io::Error::other)?
                }
                // The reader asks for no more than the length that the writer announced.
                Ok(0) if !buffer.is_empty() => break "the connection was closed".into(),
                Ok(count) => return Ok(count),
                Err(e) => break e.to_string(),
            }
        };
        let error = error!(
            Unreachable,
            "{} broke off: {cause}", self.partition.handle.id
        );
        Err(io::Error::other(error.on_host(&self.address)))
    }
}
