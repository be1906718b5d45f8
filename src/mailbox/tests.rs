//! Producers, consumers and a writer's end of fetching, joined by hand in one process.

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

    let partitions = shuffle.partitions(1..3, 5..8);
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
            ((1, 5, true), 5, 2, b"\x01five".to_vec()),
            ((1, 6, true), 0, 0, Vec::new()),
            ((1, 7, true), 5, 1, b"seven".to_vec()),
            ((2, 5, false), 5, 2, b"\x02five".to_vec()),
            ((2, 6, true), 0, 0, Vec::new()),
            ((2, 7, false), 5, 1, b"seven".to_vec()),
        ]
    );
}

#[test]
fn small_partitions_arrive_with_the_first_and_empty_ones_need_no_host() {
    let mut shuffle = Shuffle::new(2);
    for producer in 0..200 {
        shuffle.produce_batches(1, producer % 2, 100);
    }
    let partitions = shuffle.partitions(0..200, 0..1);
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
fn a_whole_input_comes_in_order_of_producer_however_its_hosts_answer() {
    let mut shuffle = Shuffle::new(3);
    for host in [1, 2, 0, 1, 2, 0] {
        shuffle.produce_batches(host, 20, 30_000);
    }

    for fetcher in [fetcher(), fetcher().spawner(Pool::new(1))] {
        shuffle.hosts[1].pause();
        shuffle.hosts[2].pause();
        shuffle.hosts[2].shared.is_paused.store(false, Relaxed);
        let connections = shuffle.hosts[2].connections();

        // The second host is asked while the first is waited for.
        let input = shuffle.input();
        let mut batches = fetcher.read(&input).unwrap();
        loop {
            let waited = batches.next_batch_until(Duration::from_millis(5));
            assert_eq!(waited.unwrap_err().kind(), ErrorKind::TimedOut);
            if connections > 0 || shuffle.hosts[2].connections() > 0 {
                break;
            }
        }

        shuffle.hosts[1].shared.is_paused.store(false, Relaxed);
        let kept = Vec::from_iter(std::iter::from_fn(|| batches.next_owned().unwrap()));
        assert!(input.0.context.end().error.is_none());
        drop((batches, input));

        assert_eq!(kept.len(), 120);
        for (n, found) in (0..).zip(kept) {
            assert_eq!((found.producer(), found.as_ptr().addr() % 64), (n / 20, 0));
            assert!(*found == batch(n / 20, n % 20, 30_000));
        }
    }
}

#[test]
fn each_task_goes_round_the_producers_from_one_of_its_own() {
    let mut shuffle = Shuffle::new(2);
    for host in [0, 1, 1, 0] {
        shuffle.produce(host, |_, output| {
            output.write(0, b"own").unwrap();
            output.broadcast(b"for all").unwrap();
        });
    }

    for (consumer, first) in [(0, 0), (1, 2), (2, 0), (3, 3), (4, 1)] {
        shuffle.consumer = consumer;
        let mut batches = fetcher().read(&shuffle.input()).unwrap();
        for producer in (0..4).cycle().skip(first).take(4) {
            for bytes in [&b"for all"[..], b"own"] {
                let found = batches.next_batch().unwrap().unwrap();
                assert_eq!((found.producer, found.bytes), (producer, bytes));
            }
        }
        assert!(batches.next_batch().unwrap().is_none());
    }
}

#[test]
fn a_reading_that_is_left_after_a_timeout_costs_the_task_its_success() {
    let mut shuffle = Shuffle::new(2);
    shuffle.produce_batches(1, 1, 10);
    shuffle.hosts[1].pause();
    let input = shuffle.input();
    let mut batches = fetcher().read(&input).unwrap();
    assert!(batches.next_batch_until(Duration::ZERO).is_err());
    drop(batches);

    let tally = input.0.context.end();
    assert_eq!(tally.error.unwrap().kind(), ErrorKind::TimedOut);
    assert_eq!(tally.unreadable, None);
}

#[test]
fn a_deadline_holds_for_a_read_that_a_dropped_future_has_left_behind() {
    for has_started in [false, true] {
        let mut shuffle = Shuffle::new(2);
        shuffle.produce_batches(1, 1, 10);
        shuffle.hosts[1].pause();
        let input = shuffle.input();
        let mut batches = fetcher().read(&input).unwrap();

        let (hold, held) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let holder = move |read| hold.send(read).unwrap();
        let context = &mut Context::from_waker(Waker::noop());
        assert!(
            pin!(batches.next_batch_async(&holder))
                .poll(context)
                .is_pending()
        );
        if has_started {
            thread::spawn(held.recv().unwrap());
            while shuffle.hosts[1].connections() == 0 {
                thread::yield_now();
            }
        }

        let waited = batches.next_batch_until(Duration::from_millis(5));
        assert_eq!(waited.unwrap_err().kind(), ErrorKind::TimedOut);
        shuffle.hosts[1].shared.is_paused.store(false, Relaxed);
        assert!(batches.next_batch().unwrap().unwrap().bytes == batch(0, 0, 10));
        assert!(input.0.context.end().error.is_none());
    }
}

#[test]
fn no_refusal_passes_for_the_end_of_the_query_or_for_a_timeout() {
    for (kind, is_accepted) in [
        (ErrorKind::NotFound, true),
        (ErrorKind::Finished, false),
        (ErrorKind::Forked, false),
        (ErrorKind::TimedOut, false),
    ] {
        let mut reply = Vec::new();
        protocol::encode_refusal(&crate::Error::new(kind, "no"), &mut reply);
        let header = protocol::ReplyHeader::decode(*reply.first_chunk().unwrap(), 100);
        let found = header.map(|it| it.refusal).map_err(|error| error.kind());
        assert_eq!(
            found,
            is_accepted.then_some(Some(kind)).ok_or(ErrorKind::Protocol)
        );
    }
}

#[test]
fn a_loopback_address_that_fails_is_named_as_the_likely_cause() {
    let mut shuffle = Shuffle::new(2);
    shuffle.produce_batches(1, 1, 10);

    // The port stays this test's own, and nothing listens there.
    let unused = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    unused
        .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let address = unused.local_addr().unwrap().as_socket().unwrap();
    shuffle.sources[1].address = address.to_string();

    let fetcher = Fetcher::new(Credentials::new().token(&[b'7'; 32]).unwrap());
    let error = fetcher
        .read(&shuffle.input())
        .unwrap()
        .next_batch()
        .unwrap_err();
    let cause = format!("the address {address} leads to the consumer's own machine");
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains(&cause), "{error}");
}

#[test]
fn an_input_that_cannot_be_read_names_its_output_and_the_connection_stays() {
    let mut shuffle = Shuffle::new(2);
    for host in [0, 1, 1, 1, 1] {
        shuffle.produce_batches(host, 1, 10);
    }
    fs::remove_file(shuffle.hosts[0].dir().join("0-0-1-0.mailbox")).unwrap();
    fs::remove_file(shuffle.hosts[1].dir().join("0-1-1-0.mailbox")).unwrap();
    shuffle.sources.extend(vec![shuffle.sources[1].clone(); 2]);
    (shuffle.sources[2].ticket, shuffle.pieces[2].source) = (7, 2);
    (shuffle.sources[3].writer, shuffle.pieces[3].source) = (7, 3);

    for (producer, kind, words, ticket, is_whole_host) in [
        (0, ErrorKind::NotFound, "task 0", TICKET, false),
        (1, ErrorKind::NotFound, "task 1", TICKET, false),
        (2, ErrorKind::Unreachable, "is gone", 7, true),
        (3, ErrorKind::Unreachable, "another writer", TICKET, true),
    ] {
        let partition = shuffle.partitions(producer..producer + 1, 0..1).remove(0);
        let error = read(&partition).unwrap_err();
        assert_eq!(error.kind(), kind);
        assert!(error.to_string().contains(words), "{error}");

        let expected = Unreadable {
            stage: FROM.0,
            producer,
            ticket,
            attempt: 0,
            is_whole_host,
        };
        assert_eq!(partition.input.context.end().unreadable, Some(expected));
    }
    let last = shuffle.partitions(4..5, 0..1).remove(0);
    assert_eq!(read(&last).unwrap(), [batch(4, 0, 10)]);
    assert_eq!(shuffle.hosts[1].connections(), 1);
}

#[test]
fn interleaved_batches_of_any_size_come_back_in_order() {
    let sizes = [0, 1, 100, 5000, 32_755, 32_756, 40_000, 70_000];
    let mut random = fastrand::Rng::with_seed(1);
    let batches: Vec<_> = (0..900)
        .map(|n| (random.u32(..3), batch(0, n, sizes[random.usize(..8)])))
        .collect();
    let mut shuffle = Shuffle::new(2);
    for host in [0, 1] {
        shuffle.produce(host, |_, output| {
            for (partition, batch) in &batches {
                output.write(*partition, batch).unwrap();
            }
        });
    }

    for partition in shuffle.partitions(0..2, 0..3) {
        let own = batches.iter().filter(|(n, _)| *n == partition.number());
        assert!(own.map(|(_, batch)| batch).eq(&read(&partition).unwrap()));
    }
}

/// A reader looks at only a part of the file, so damage need not be found. It must never be passed on.
#[test]
fn no_altered_byte_truncation_or_wrong_record_gives_other_batches() {
    let mut shuffle = Shuffle::new(1);
    let batches = [
        b"first".to_vec(),
        Vec::new(),
        batch(0, 0, 40_000),
        b"last".to_vec(),
    ];
    shuffle.produce(0, |_, output| {
        output.write(1, b"for another").unwrap();
        for batch in &batches {
            output.write(1, batch).unwrap();
            output.write(0, batch).unwrap();
        }
        output.write(1, &batches[2]).unwrap();
    });
    let is_refused = |shuffle: &Shuffle| match read(&shuffle.partitions(0..1, 0..1)[0]) {
        Ok(found) => {
            assert!(found == batches);
            false
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
            true
        }
    };

    // The start of the piece's first run, and the end of the file, with its second and the run lists.
    let path = shuffle.hosts[0].dir().join("0-0-1-0.mailbox");
    let whole = fs::read(&path).unwrap();
    let mut refusals = 0;
    for at in (40_050..40_120).chain(whole.len() - 150..whole.len()) {
        let mut altered = whole.clone();
        altered[at] ^= 0x81;
        for file in [&altered[..], &whole[..at]] {
            fs::write(&path, file).unwrap();
            refusals += usize::from(is_refused(&shuffle));
        }
    }
    assert!(refusals > 250, "{refusals}");

    fs::write(&path, whole).unwrap();
    let (sound, other) = (shuffle.pieces[0].piece, shuffle.pieces[1].piece);
    for (locator, batches, bytes) in [
        (other.locator, other.batches, other.bytes),
        (sound.locator, 3, sound.bytes + 12),
        (sound.locator, 4, sound.bytes - 1),
        (u64::MAX, 4, sound.bytes),
        (u64::MAX - 1, 4, sound.bytes),
    ] {
        let piece = &mut shuffle.pieces[0].piece;
        (piece.locator, piece.batches, piece.bytes) = (locator, batches, bytes);
        assert!(is_refused(&shuffle));
    }
}

#[test]
fn a_digest_depends_only_on_each_partitions_batches_and_their_order() {
    let shuffle = Shuffle::new(2);
    let mut attempts = 0..;
    let mut digest = |batches: &[(u32, &str)]| {
        let attempt = attempts.next().unwrap();
        let commit = shuffle.attempt(attempt % 2, attempt, |output| {
            for (partition, batch) in batches {
                output.write(*partition, batch.as_bytes()).unwrap();
            }
        });
        commit.digest
    };

    let first = digest(&[(0, "a"), (0, "b"), (1, "c")]);
    assert_eq!(first, digest(&[(0, "a"), (1, "c"), (0, "b")]));
    for other in [
        &[(0, "b"), (0, "a"), (1, "c")][..],
        &[(0, "a"), (1, "b"), (1, "c")],
        &[(0, "a"), (0, "b"), (2, "c")],
        &[(0, "ab"), (1, "c")],
        &[(0, "a"), (0, "b"), (0, ""), (1, "c")],
    ] {
        assert_ne!(first, digest(other));
    }
}

#[test]
fn an_output_that_is_dropped_can_be_started_again_with_its_quota() {
    let mut shuffle = Shuffle::new(1);
    shuffle.quota = 10;
    let task = shuffle.task(0, TICKET, FROM, 0);
    let start = || Output::create(&task, TO, 4).unwrap();

    start().broadcast(&[0; 8]).unwrap();
    start().broadcast(&[0; 11]).unwrap_err();
    assert_eq!(fs::read_dir(shuffle.hosts[0].dir()).unwrap().count(), 0);
    let mut output = start();
    output.write(3, &[0; 10]).unwrap();
    output.commit().unwrap();

    let tally = task.end();
    assert!(tally.error.is_none());
    assert_eq!(
        Commits::decode(&tally.committed[..]).unwrap().outputs.len(),
        1
    );
}

#[test]
fn a_failed_write_fails_all_that_follow_and_the_task() {
    let mut shuffle = Shuffle::new(1);
    shuffle.quota = 10;
    let too_long = vec![0; MAX_BATCH_BYTES + 1];
    for (partition, batch, kind) in [
        (0, &[0; 3][..], ErrorKind::Full),
        (0, &too_long, ErrorKind::TooLarge),
    ] {
        let task = shuffle.task(0, TICKET, FROM, 0);
        let mut output = Output::create(&task, TO, 4).unwrap();
        output.broadcast(&[0; 8]).unwrap();
        assert_eq!(output.write(partition, batch).unwrap_err().kind(), kind);
        assert_eq!(output.write(1, b"").unwrap_err().kind(), kind);
        assert_eq!(output.commit().unwrap_err().kind(), kind);
        assert_eq!(task.end().error.unwrap().kind(), kind);
    }
}

#[test]
fn a_producer_whose_file_has_been_removed_stops_writing() {
    let shuffle = Shuffle::new(1);
    let start = |attempt| Output::create(&shuffle.task(0, TICKET, FROM, attempt), TO, 1);
    let (mut writing, committing) = (start(0).unwrap(), start(1).unwrap());
    fs::remove_dir_all(shuffle.hosts[0].dir()).unwrap();

    let written = writing.write(0, &vec![0; 1 << 20]);
    for refused in [written, committing.commit(), start(2).map(drop)] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::NotFound);
    }
}

#[test]
fn only_a_setgid_group_writable_root_lets_the_group_in() {
    for (root, dirs, files) in [
        (0o770, 0o700, 0o600),
        (0o2750, 0o700, 0o600),
        (0o2770, 0o2770, 0o660),
    ] {
        let mut shuffle = Shuffle::on(vec![Host::start(0, root)]);
        shuffle.produce_batches(0, 1, 10);
        let file = shuffle.hosts[0].dir().join("0-0-1-0.mailbox");
        let modes = file.ancestors().take(3);
        let modes = modes.map(|path| fs::metadata(path).unwrap().mode() & 0o7777);
        assert_eq!(Vec::from_iter(modes), [files, dirs, dirs]);
    }
}

#[test]
fn records_that_disagree_are_refused() {
    let falsifications: [fn(&mut Shuffle); 4] = [
        |shuffle| shuffle.sources.clear(),
        |shuffle| shuffle.pieces.reverse(),
        |shuffle| shuffle.pieces.push(shuffle.pieces[1]),
        |shuffle| {
            let mut other_copy = shuffle.pieces[1];
            (other_copy.attempt, other_copy.piece.partition) = (1, BROADCAST);
            shuffle.pieces.push(other_copy);
        },
    ];
    for falsify in falsifications {
        let mut shuffle = Shuffle::new(1);
        shuffle.produce_batches(0, 1, 10);
        shuffle.produce_batches(0, 1, 10);
        falsify(&mut shuffle);
        let refusal = shuffle.consumer(0..2, 0..1).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Damaged);
    }
}

#[test]
fn a_thousand_open_local_partitions_keep_few_files_open() {
    let mut shuffle = Shuffle::new(1);
    for _ in 0..10 {
        shuffle.produce(0, |producer, output| {
            for partition in 0..100 {
                output
                    .write(partition, &batch(producer, partition, 20_000))
                    .unwrap();
            }
        });
    }
    let partitions = shuffle.partitions(0..10, 0..100);
    let open: Vec<_> = partitions
        .iter()
        .map(|it| it.open_local().unwrap())
        .collect();
    assert_eq!(open.len(), 1000);

    let dir = shuffle.hosts[0].dir().canonicalize().unwrap();
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = descriptors.filter_map(|entry| entry.path().read_link().ok());
    assert_eq!(targets.filter(|path| path.starts_with(&dir)).count(), 64);

    for (partition, mut batches) in partitions.iter().zip(open) {
        let expected = batch(partition.producer(), partition.number(), 20_000);
        assert_eq!(batches.next_batch().unwrap(), Some(&expected[..]));
    }
}
