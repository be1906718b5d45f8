//! Producers, consumers and a writer's end of fetching, joined by hand in one process.

mod files;
mod reading;

use std::fs;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use prost::Message;

use super::format::MAX_BATCH_BYTES;
use super::records::{BROADCAST, Commit, Commits, Input, Inputs, Listed, Piece, PieceList, Source};
use super::*;
use crate::error::Unreadable;
use crate::lookahead::Pool;
use crate::net::{Address, Credentials, Listener, ServerHandshake, Stream};
use crate::plan::TaskView;
use crate::{ErrorKind, Result, StageId};

const FROM: StageId = StageId(0);
const TO: StageId = StageId(1);
const TICKET: u64 = 0x0123_4567_89ab_cdef;

/// A directory of mailboxes, and threads that serve it.
struct Host {
    shared: Arc<Shared>,
    accepting: Option<JoinHandle<()>>,
}

/// Relaxed: none of these guards data.
struct Shared {
    spool: Spool,
    root: tempfile::TempDir,
    connections: AtomicUsize,
    /// Connections with a lower number are closed.
    first_open: AtomicUsize,
    is_paused: AtomicBool,
    is_stopped: AtomicBool,
}

impl Shared {
    fn serve(
        &self,
        number: usize,
        mut stream: Stream,
        mut handshake: ServerHandshake,
    ) -> Result<()> {
        while !self.is_stopped.load(Relaxed) && handshake.advance(&mut stream)?.is_none() {
            stream.wait_briefly(handshake.has_output());
        }

        let mut upload = Upload::new();
        while !self.is_stopped.load(Relaxed) && number >= self.first_open.load(Relaxed) {
            if self.is_paused.load(Relaxed) {
                thread::sleep(Duration::from_millis(1));
                continue;
            }
            match upload.drive(&mut stream, Some(&self.spool))? {
                UploadState::HasMore => {}
                state => stream.wait_briefly(state == UploadState::WaitsToWrite),
            }
        }
        Ok(())
    }
}

impl Host {
    fn start(writer: u64, root_mode: u32) -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(root_mode)).unwrap();
        let mut spool = Spool::open(root.path(), writer).unwrap();
        spool.create(TICKET).unwrap();
        let shared = Arc::new(Shared {
            spool,
            root,
            connections: AtomicUsize::new(0),
            first_open: AtomicUsize::new(0),
            is_paused: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
        });
        let mut host = Self {
            shared: Arc::clone(&shared),
            accepting: None,
        };

        let address = Address::parse(&host.address()).unwrap();
        let listener = Listener::bind(&address, Credentials::new(), Duration::MAX).unwrap();
        host.accepting = Some(thread::spawn(move || {
            let shared = &*shared;
            thread::scope(|scope| {
                while !shared.is_stopped.load(Relaxed) {
                    let crate::net::Accepted::Client(client) = listener.accept().unwrap() else {
                        thread::sleep(Duration::from_millis(1));
                        continue;
                    };
                    let number = shared.connections.fetch_add(1, Relaxed);
                    scope.spawn(move || shared.serve(number, client.0, client.1));
                }
            });
        }));
        host
    }

    fn address(&self) -> String {
        format!("{}/socket", self.shared.root.path().display())
    }

    fn dir(&self) -> PathBuf {
        self.shared.spool.dir(TICKET).unwrap().into()
    }

    /// Answers nothing more, as a turn of an open connection may still be under way.
    fn pause(&self) {
        self.shared.is_paused.store(true, Relaxed);
        self.shared.first_open.store(self.connections(), Relaxed);
    }

    fn connections(&self) -> usize {
        self.shared.connections.load(Relaxed)
    }

    fn stop(&mut self) {
        self.shared.is_stopped.store(true, Relaxed);
        if let Some(accepting) = self.accepting.take() {
            accepting.join().unwrap();
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stop();
    }
}

/// One edge, and what the coordinator would know of it. Consumers are on the first host.
struct Shuffle {
    hosts: Vec<Host>,
    sources: Vec<Source>,
    pieces: Vec<Listed>,
    producers: u32,
    /// The index of consumers' tasks.
    consumer: u32,
    quota: u64,
}

impl Shuffle {
    fn new(hosts: u64) -> Self {
        Self::on((0..hosts).map(|n| Host::start(n, 0o700)).collect())
    }

    fn on(hosts: Vec<Host>) -> Self {
        let source = |host: &Host| Source {
            address: host.address(),
            writer: host.shared.spool.writer(),
            ticket: TICKET,
            from: FROM.0,
            to: TO.0,
        };
        Self {
            sources: hosts.iter().map(source).collect(),
            hosts,
            pieces: Vec::new(),
            producers: 0,
            consumer: 0,
            quota: u64::MAX,
        }
    }

    fn task(&self, host: u32, ticket: u64, stage: StageId, attempt: u32) -> Arc<TaskContext> {
        let host = &self.hosts[host as usize];
        let locations = Locations {
            ticket,
            quota: self.quota,
            writer: host.shared.spool.writer(),
            peer_timeout: Duration::MAX,
            dir: host.dir().with_file_name(format::dir_name(ticket)),
        };
        let task = TaskView {
            stage,
            index: if stage == FROM {
                self.producers
            } else {
                self.consumer
            },
            attempt,
            bytes: Default::default(),
            inputs: &[],
            lists: Vec::new(),
        };
        TaskContext::new(locations, &task, Box::new(|| Ok(()))).unwrap()
    }

    /// Runs one attempt of the next producer.
    fn attempt(&self, host: u32, attempt: u32, write: impl FnOnce(&mut Output)) -> Commit {
        let task = self.task(host, TICKET, FROM, attempt);
        let mut output = Output::create(&task, TO, 1000).unwrap();
        write(&mut output);
        output.commit().unwrap();
        let commits = Commits::decode(&task.end().committed[..]);
        commits.unwrap().outputs.remove(0)
    }

    /// Runs the next producer on `host`.
    fn produce(&mut self, host: u32, write: impl FnOnce(u32, &mut Output)) {
        let producer = self.producers;
        let commit = self.attempt(host, 0, |output| write(producer, output));
        let listed = |piece| Listed {
            source: host,
            producer,
            attempt: 0,
            piece,
        };
        let pieces = Piece::unpack(&commit.pieces).unwrap();
        self.pieces.extend(pieces.into_iter().map(listed));
        self.producers += 1;
    }

    /// Runs the next producer, which writes [`batch`]es of `len` bytes to partition 0.
    fn produce_batches(&mut self, host: u32, count: u32, len: usize) {
        self.produce(host, |producer, output| {
            for number in 0..count {
                output.write(0, &batch(producer, number, len)).unwrap();
            }
        });
    }

    /// The input of a consumer in a later round, so its own directory is not that of the files. It is
    /// told of every piece, and of the broadcasts in a shared list.
    fn consumer(&self, producers: Range<u32>, partitions: Range<u32>) -> Result<StageInput> {
        let list = |is_broadcast| {
            let is_listed = |it: &&Listed| (it.piece.partition == BROADCAST) == is_broadcast;
            PieceList {
                stage: FROM.0,
                sources: self.sources.clone(),
                pieces: Listed::pack(self.pieces.iter().filter(is_listed)),
            }
        };
        let inputs = Inputs {
            stages: vec![Input {
                stage: FROM.0,
                producers: producers.into(),
                partitions: partitions.into(),
            }],
            lists: vec![list(false)],
        };
        let shared = vec![SharedList::new(&list(true).encode_to_vec())];
        let task = self.task(0, TICKET + 1, TO, 0);
        TaskInputs::new(&inputs.encode_to_vec(), shared).get(&task, FROM)
    }

    fn partitions(&self, producers: Range<u32>, partitions: Range<u32>) -> Vec<Partition> {
        let input = self.consumer(producers, partitions).unwrap();
        input.all_partitions().unwrap()
    }

    /// Partition 0 of every producer.
    fn input(&self) -> StageInput {
        self.consumer(0..self.producers, 0..1).unwrap()
    }
}

/// `len` bytes that differ from those of any other batch.
fn batch(producer: u32, number: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(u64::from(producer) << 32 | u64::from(number)).fill(&mut bytes);
    bytes
}

fn fetcher() -> Fetcher {
    Fetcher::new(Credentials::new())
}

fn read(partition: &Partition) -> Result<Vec<Vec<u8>>> {
    let mut batches = fetcher().open(partition)?;
    let mut all = Vec::new();
    while let Some(batch) = batches.next_batch()? {
        all.push(batch.to_vec());
    }
    Ok(all)
}
