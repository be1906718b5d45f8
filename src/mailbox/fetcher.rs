//! Reading mailboxes wherever they are.

use std::sync::{Arc, Mutex, mpsc};
use std::{fmt, iter, mem};

use super::batches::{BatchSource, Batches};
use super::catalog::Stored;
use super::handle::Handle;
use super::input::Partition;
use super::remote::{Download, Stop};
use super::v1::PartitionReader;
use crate::Result;
use crate::error::error;
use crate::lookahead::{Lookahead, Spawner};
use crate::net::Credentials;
use crate::sys::sync::unpoisoned;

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

        let context = &partition.input.context;
        context.check()?;
        let Some(mailbox) = partition.mailbox() else {
            return Ok(Batches::new(context, None));
        };

        let Stored::V1 { len } = mailbox.stored else {
            return Err(error!(Unsupported, "{} has format 2", mailbox.id));
        };
        let (id, host) = (mailbox.id, mailbox.host);
        let address = context.locations.addresses.get(host as usize);
        let address = address.ok_or_else(|| error!(Damaged, "{id} is on an unknown host"))?;

        let stop = Stop::new(context);
        let handle = Handle { id, host, len };
        let download = Download::open(
            address,
            &self.credentials,
            mailbox.ticket,
            handle,
            stop.clone(),
        )
        .map_err(|error| context.explain(error.on_host(address)))?;
        let mut reader = PartitionReader::new(download, id, mailbox.ticket, len);
        let source = Box::new(move |batch: &mut _| reader.next(batch));
        Ok(Batches::new(context, Some(self.one_ahead(source, stop))))
    }

    /// Makes `source` run one batch ahead, if there is a spawner.
    fn one_ahead(&self, mut source: BatchSource, stop: Stop) -> BatchSource {
        let Some(spawner) = self.spawner.clone() else {
            return source;
        };

        // Two buffers take turns: one is being filled while the other is lent out.
        let (give_back, spare) = mpsc::channel();
        let batches = iter::from_fn(move || {
            let mut batch = spare.try_recv().unwrap_or_default();
            match source(&mut batch) {
                Ok(true) => Some(Ok(batch)),
                Ok(false) => None,
                Err(error) => Some(Err(error)),
            }
        });
        let mut ahead = Lookahead::builder(batches)
            .spawner(move |job| unpoisoned(spawner.lock()).spawn(job))
            .on_cancel(move || stop.abandon())
            .build();

        Box::new(move |batch| {
            let _ = give_back.send(mem::take(batch));
            let Some(next) = ahead.next() else {
                return Ok(false);
            };
            *batch = next?;
            Ok(true)
        })
    }
}

impl fmt::Debug for Fetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher").finish_non_exhaustive()
    }
}
