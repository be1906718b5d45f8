//! Producers, consumers and a writer's end of fetching, joined by hand in one process.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use prost::Message;

use super::id::{BROADCAST, dir_name};
use super::records::{Commits, Input, Inputs, Piece, Source, Sources};
use super::testing::{TICKET, noise};
use super::*;
use crate::lookahead::Pool;
use crate::net::{Address, Credentials, Listener, ServerHandshake, Stream};
use crate::{ErrorKind, Result, StageId};

const FROM: StageId = StageId(0);
const TO: StageId = StageId(1);

/// A directory of mailboxes, and threads that serve it.
struct Host {
    shared: Arc<Shared>,
    accepting: Option<JoinHandle<()>>,
}

/// Relaxed: none of these guards data.
struct Shared {
    root: tempfile::TempDir,
    connections: AtomicUsize,
    /// Connections with a lower number are closed.
    first_open: AtomicUsize,
    is_paused: AtomicBool,
    is_stopped: AtomicBool,
}

impl Shared {
    fn dir(&self, ticket: u64) -> PathBuf {
        self.root.path().join(dir_name(ticket))
    }

    fn serve(
        &self,
        number: usize,
        mut stream: Stream,
        mut handshake: ServerHandshake,
    ) -> Result<()> {
        while handshake.advance(&mut stream)?.is_none() {
            stream.wait_briefly(handshake.has_output());
        }

        let dir = self.dir(TICKET);
        let mut upload = Upload::new();
        while !self.is_stopped.load(Relaxed) && number >= self.first_open.load(Relaxed) {
            if self.is_paused.load(Relaxed) {
                thread::sleep(Duration::from_millis(1));
                continue;
            }
            match upload.drive(&mut stream, |ticket| (ticket == TICKET).then_some(&*dir))? {
                UploadState::HasMore => {}
                state => stream.wait_briefly(state == UploadState::WaitsToWrite),
            }
        }
        Ok(())
    }
}

impl Host {
    fn start() -> Self {
        let shared = Arc::new(Shared {
            root: tempfile::tempdir().unwrap(),
            connections: AtomicUsize::new(0),
            first_open: AtomicUsize::new(0),
            is_paused: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
        });
        std::fs::create_dir(shared.dir(TICKET)).unwrap();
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
    sources: Sources,
    pieces: Vec<Piece>,
    quota: u64,
}

impl Shuffle {
    fn new(hosts: usize) -> Self {
        Self {
            hosts: (0..hosts).map(|_| Host::start()).collect(),
            sources: Sources::default(),
            pieces: Vec::new(),
            quota: u64::MAX,
        }
    }

    fn exchange(&self, host: u32, ticket: u64, stage: StageId, inputs: Inputs) -> Arc<Exchange> {
        let locations = Locations {
            ticket,
            quota: self.quota,
            host,
            dir: self.hosts[host as usize].shared.dir(ticket),
            addresses: self.hosts.iter().map(Host::address).collect(),
        };
        let sources = self.sources.encode_to_vec();
        let watch = Box::new(|| Ok(()));
        Exchange::for_consumer(locations, stage, inputs.encode_to_vec(), sources, watch)
    }

    /// Runs the next producer on `host`.
    fn produce(&mut self, host: u32, write: impl FnOnce(u32, &mut Output)) {
        let producer = self.sources.runs.len() as u32;
        let exchange = self.exchange(host, TICKET, FROM, Inputs::default());
        let mut output = exchange.output(producer, TO, 100).unwrap();
        write(producer, &mut output);
        output.commit().unwrap();

        let commits = Commits::decode(&exchange.end()[..]).unwrap();
        let pieces = Piece::unpack(&commits.outputs[0].pieces).unwrap();
        let (broadcasts, own): (Vec<_>, Vec<_>) = pieces
            .into_iter()
            .partition(|piece| piece.partition == BROADCAST);
        self.pieces.extend(own);
        self.sources.runs.push(Source {
            consumer: TO.0,
            stage: FROM.0,
            producers: (producer..producer + 1).into(),
            host,
            ticket: TICKET,
            from: FROM.0,
            to: TO.0,
            is_v1: false,
            broadcasts: Piece::pack(&broadcasts),
        });
    }

    /// Runs the next producer, which writes [`batch`]es of `len` bytes to partition 0.
    fn produce_batches(&mut self, host: u32, count: u32, len: usize) {
        self.produce(host, |producer, output| {
            for number in 0..count {
                output.write(0, &batch(producer, number, len)).unwrap();
            }
        });
    }

    /// A consumer in a later round, so its own directory is not that of the files.
    fn consumer(
        &self,
        producers: std::ops::Range<u32>,
        partitions: std::ops::Range<u32>,
    ) -> Arc<Exchange> {
        let is_wanted = |piece: &&Piece| {
            producers.contains(&piece.producer) && partitions.contains(&piece.partition)
        };
        let input = Input {
            stage: FROM.0,
            pieces: Piece::pack(self.pieces.iter().filter(is_wanted)),
            producers: producers.into(),
            partitions: partitions.into(),
        };
        self.exchange(
            0,
            TICKET + 1,
            TO,
            Inputs {
                stages: vec![input],
            },
        )
    }

    /// Partition 0 of every producer.
    fn input(&self) -> StageInput {
        let producers = 0..self.sources.runs.len() as u32;
        self.consumer(producers, 0..1).input(FROM).unwrap()
    }
}

fn batch(producer: u32, number: u32, len: usize) -> Vec<u8> {
    noise(u64::from(producer) << 32 | u64::from(number), len)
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

#[test]
fn a_task_reads_its_share_of_kept_outputs_with_each_broadcast_once() {
    let mut shuffle = Shuffle::new(2);
    for host in [0, 0, 1, 1] {
        shuffle.produce(host, |producer, output| {
            output.write(7, b"seven").unwrap();
            output.write(5, b"five").unwrap();
            output.broadcast(&[producer as u8]).unwrap();
            output.write(8, b"eight").unwrap();
        });
    }

    let partitions = shuffle.consumer(1..3, 5..8).inputs(FROM).unwrap();
    let describe = |it: &Partition| {
        let place = (it.producer(), it.number(), it.is_local());
        (
            place,
            it.size(),
            it.batch_count(),
            read(it).unwrap().concat(),
        )
    };
    assert_eq!(
        partitions.iter().map(describe).collect::<Vec<_>>(),
        [
            ((1, 5, true), 64 + 24 + 5, Some(2), b"\x01five".to_vec()),
            ((1, 6, true), 64, Some(0), Vec::new()),
            ((1, 7, true), 64 + 12 + 5, Some(1), b"seven".to_vec()),
            ((2, 5, false), 64 + 24 + 5, Some(2), b"\x02five".to_vec()),
            ((2, 6, false), 64, Some(0), Vec::new()),
            ((2, 7, false), 64 + 12 + 5, Some(1), b"seven".to_vec()),
        ]
    );
}

#[test]
fn small_partitions_arrive_with_the_first_and_empty_ones_need_no_host() {
    let mut shuffle = Shuffle::new(2);
    for producer in 0..200 {
        shuffle.produce_batches(1, producer % 2, 100);
    }
    let partitions = shuffle.consumer(0..200, 0..1).inputs(FROM).unwrap();
    assert!(read(&partitions[0]).unwrap().is_empty());
    assert_eq!(shuffle.hosts[1].connections(), 0);

    // The last to be answered, as the requests wrap around.
    read(&partitions[101]).unwrap();
    read(&partitions[99]).unwrap();
    shuffle.hosts[1].stop();
    for partition in partitions
        .iter()
        .filter(|it| ![99, 101].contains(&it.producer()))
    {
        let expected = (0..partition.producer() % 2).map(|n| batch(partition.producer(), n, 100));
        assert_eq!(read(partition).unwrap(), expected.collect::<Vec<_>>());
    }
    assert_eq!(
        read(&partitions[99]).unwrap_err().kind(),
        ErrorKind::Unreachable
    );
}

#[test]
fn threads_and_paused_readers_share_one_connection() {
    let mut shuffle = Shuffle::new(2);
    for _ in 0..6 {
        shuffle.produce_batches(1, 30, 70_000);
    }
    let partitions: Vec<_> = shuffle.input().partitions().collect();
    let mut paused = fetcher()
        .spawner(Pool::new(1))
        .open(&partitions[0])
        .unwrap();
    paused.next_batch().unwrap();

    thread::scope(|scope| {
        for partition in &partitions {
            scope.spawn(move || {
                let expected = (0..30).map(|number| batch(partition.producer(), number, 70_000));
                assert!(expected.eq(read(partition).unwrap()));
            });
        }
    });
    assert!(paused.next_batch().unwrap() == Some(&batch(0, 1, 70_000)[..]));
    assert_eq!(shuffle.hosts[1].connections(), 1);
}

#[test]
fn a_stream_goes_on_when_its_writer_closes_the_connection() {
    let mut shuffle = Shuffle::new(2);
    shuffle.produce_batches(1, 60, 100_000);
    let host = &shuffle.hosts[1];

    let mut batches = fetcher().read(&shuffle.input()).unwrap();
    for number in 0..60 {
        if number % 12 == 11 {
            host.shared.first_open.store(host.connections(), Relaxed);
        }
        let found = batches.next_batch().unwrap().unwrap();
        assert!(found.bytes == batch(0, number, 100_000));
    }
    assert!(host.connections() > 1);
}

#[test]
fn reading_a_whole_input_goes_on_with_other_hosts_while_one_is_paused() {
    let mut shuffle = Shuffle::new(3);
    for host in [1, 2, 0, 1, 2, 0] {
        shuffle.produce_batches(host, 20, 30_000);
    }

    for fetcher in [fetcher(), fetcher().spawner(Pool::new(1))] {
        let is_paused = &shuffle.hosts[1].shared.is_paused;
        // A new connection, as a turn of the last may still be under way.
        shuffle.hosts[1]
            .shared
            .first_open
            .store(shuffle.hosts[1].connections(), Relaxed);
        is_paused.store(true, Relaxed);

        let mut batches = fetcher.read(&shuffle.input()).unwrap();
        let mut counts = [0; 6];
        while let Some(found) = batches.next_batch().unwrap() {
            let count = &mut counts[found.producer as usize];
            assert!(found.bytes == batch(found.producer, *count, 30_000));
            *count += 1;
            if [1, 2, 4, 5].iter().all(|other| counts[*other] == 20) {
                is_paused.store(false, Relaxed);
            }
        }
        assert_eq!(counts, [20; 6]);
    }
}

#[test]
fn a_missing_file_or_an_unknown_ticket_is_refused_and_the_connection_stays() {
    let mut shuffle = Shuffle::new(2);
    for _ in 0..3 {
        shuffle.produce_batches(1, 1, 10);
    }
    std::fs::remove_file(shuffle.hosts[1].shared.dir(TICKET).join("0-0-1.mailbox")).unwrap();
    shuffle.sources.runs[1].ticket += 7;

    let outcomes = shuffle
        .input()
        .partitions()
        .map(|it| read(&it).map_err(|e| e.kind()))
        .collect::<Vec<_>>();
    assert_eq!(
        outcomes,
        [
            Err(ErrorKind::NotFound),
            Err(ErrorKind::Cancelled),
            Ok(vec![batch(2, 0, 10)])
        ]
    );
    assert_eq!(shuffle.hosts[1].connections(), 1);
}

#[test]
fn a_writer_makes_a_stream_of_format_1_and_never_vouches_for_a_damaged_batch() {
    let mut shuffle = Shuffle::new(2);
    shuffle.produce_batches(1, 3, 200_000);
    let piece = &mut shuffle.pieces[0];
    (piece.bytes, piece.batches) = (piece.stored_len(), 0);
    shuffle.sources.runs[0].is_v1 = true;

    let partition = shuffle.input().partitions().next().unwrap();
    assert_eq!(partition.batch_count(), None);
    assert!(
        (0..3)
            .map(|n| batch(0, n, 200_000))
            .eq(read(&partition).unwrap())
    );

    let path = shuffle.hosts[1].shared.dir(TICKET).join("0-0-1.mailbox");
    let mut file = std::fs::read(&path).unwrap();
    file[300_000] ^= 1;
    std::fs::write(&path, file).unwrap();
    assert_eq!(read(&partition).unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn a_failed_output_cannot_be_committed_but_can_be_started_again_with_its_quota() {
    let mut shuffle = Shuffle::new(1);
    shuffle.quota = 10;
    let exchange = shuffle.exchange(0, TICKET, FROM, Inputs::default());
    let start = || exchange.output(0, TO, 4);

    let too_long = vec![0; frames::MAX_BATCH_BYTES + 1];
    for (batch, kind) in [
        (&[0; 3][..], ErrorKind::Full),
        (&too_long, ErrorKind::TooLarge),
    ] {
        let mut output = start().unwrap();
        assert_eq!(start().unwrap_err().kind(), ErrorKind::InvalidInput);
        output.broadcast(&[0; 8]).unwrap();
        assert_eq!(output.write(0, batch).unwrap_err().kind(), kind);
        assert_eq!(output.write(1, b"").unwrap_err().kind(), kind);
        assert_eq!(output.commit().unwrap_err().kind(), kind);
    }

    let mut output = start().unwrap();
    output.write(3, &[0; 10]).unwrap();
    output.commit().unwrap();
    assert_eq!(start().unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        Commits::decode(&exchange.end()[..]).unwrap().outputs.len(),
        1
    );
}

#[test]
fn records_that_disagree_are_refused() {
    let falsifications: [fn(&mut Shuffle); 4] = [
        |shuffle| shuffle.sources.runs.truncate(1),
        |shuffle| shuffle.sources.runs.reverse(),
        |shuffle| shuffle.pieces.push(shuffle.pieces[0]),
        |shuffle| shuffle.sources.runs[0].broadcasts = vec![1, 2, 3],
    ];
    for falsify in falsifications {
        let mut shuffle = Shuffle::new(1);
        shuffle.produce_batches(0, 1, 10);
        shuffle.produce_batches(0, 1, 10);
        falsify(&mut shuffle);
        let refusal = shuffle.consumer(0..2, 0..1).inputs(FROM).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Damaged);
    }
}

#[test]
fn ten_thousand_open_local_partitions_keep_few_files_open() {
    let mut shuffle = Shuffle::new(1);
    for _ in 0..100 {
        shuffle.produce(0, |producer, output| {
            for partition in 0..100 {
                output
                    .write(partition, &batch(producer, partition, 8))
                    .unwrap();
            }
        });
    }
    let partitions = shuffle.consumer(0..100, 0..100).inputs(FROM).unwrap();
    let open: Vec<_> = partitions
        .iter()
        .map(|it| it.open_local().unwrap())
        .collect();
    assert_eq!(open.len(), 10_000);

    let dir = shuffle.hosts[0].shared.dir(TICKET).canonicalize().unwrap();
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = descriptors.filter_map(|entry| entry.path().read_link().ok());
    assert_eq!(targets.filter(|path| path.starts_with(&dir)).count(), 64);

    for (partition, mut batches) in partitions.iter().zip(open) {
        let expected = batch(partition.producer(), partition.number(), 8);
        assert_eq!(batches.next_batch().unwrap(), Some(&expected[..]));
    }
}
