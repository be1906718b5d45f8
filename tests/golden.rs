//! What a release wrote, every later one reads. The samples are never regenerated.
#![cfg(feature = "dispatch")]

use std::time::Duration;

use plancast::{
    Coordinator, Deadline, Edge, ErrorKind, Keep, Key, Plan, Round, Schema, Service, StageId, Store,
};

const LONG: Duration = Duration::from_secs(20);
const KEY: Key = Key::new(7, 1, 0).with_origin(42);

#[derive(rkyv::Archive, rkyv::Serialize)]
struct Scan {
    table: String,
}

impl Schema for Scan {
    const NAME: &str = "golden.Scan/1";
}

/// It is compressed in the sample of the wire.
fn common() -> Vec<u8> {
    b"range table ".repeat(12_000)
}

/// The plan of the samples.
fn plan() -> Plan {
    let mut plan = Plan::builder();
    plan.common(&common()).unwrap();

    let scan = plan
        .stage(&Scan {
            table: "orders".into(),
        })
        .unwrap();
    let top = plan.stage("top").unwrap();
    plan.edge(scan, top, Edge::PipelineBreaker);
    plan.build().unwrap()
}

#[track_caller]
fn assert_is_the_plan(view: &plancast::View) {
    let plan = view.plan().unwrap();
    assert!(view.bytes().unwrap() == common());
    assert_eq!(
        plan.stage(StageId(0)).unwrap().get::<Scan>().unwrap().table,
        "orders"
    );
    assert_eq!(
        plan.edges().unwrap(),
        [(StageId(0), StageId(1), Edge::PipelineBreaker)]
    );
}

/// The sample was copied while a writer had a reservation and a reader a view, so both look killed.
#[test]
#[cfg(target_endian = "little")]
fn a_store_of_version_1_opens_whole() {
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let bytes = lz4_flex::decompress_size_prepended(include_bytes!("golden/store-v1.lz4")).unwrap();
    std::fs::write(&file, bytes).unwrap();
    let store = Store::open(file.path()).unwrap();
    store.check(LONG).unwrap();

    let reader = store.named_reader(3).unwrap();
    let round = reader.wait(KEY, LONG).unwrap();
    assert_is_the_plan(&round);
    assert_eq!(round.round().unwrap().params().unwrap().bytes(), b"params");
    assert_eq!(
        reader
            .wait(Key::new(1, 1, 0), LONG)
            .unwrap()
            .get::<Scan>()
            .unwrap()
            .table,
        "lineitem"
    );
    assert!(
        reader
            .wait(Key::from_digest([9; 32]), LONG)
            .unwrap()
            .bytes()
            .unwrap()
            == [5; 300_000]
    );

    let cause = |query| reader.try_view(Key::new(1, query, 0)).unwrap_err();
    assert!(cause(2).kind() == ErrorKind::Cancelled && cause(2).to_string().ends_with("a reason"));
    assert_eq!(
        (cause(3).kind(), cause(4).kind()),
        (ErrorKind::WriterDied, ErrorKind::Consumed)
    );

    drop(round);
    assert_eq!(store.stat().unwrap().used_bytes, 0);

    store
        .writer()
        .unwrap()
        .publish(Key::new(1, 3, 0), "anew", Keep::claims(1), LONG)
        .unwrap();
    store.check(LONG).unwrap();
}

/// A link to a free entry would lend bytes that any writer may take.
#[test]
#[cfg(target_endian = "little")]
fn a_round_whose_plan_link_is_damaged_gives_no_view() {
    // Sixteen slots, buckets, entries and ledgers come before the sample's sixteen links.
    const PLANS: usize = 4 * 64 + 16 * (128 + 512 + 16 + 128 + 24);
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let mut bytes =
        lz4_flex::decompress_size_prepended(include_bytes!("golden/store-v1.lz4")).unwrap();

    for link in &mut bytes[PLANS..][..64] {
        if *link != 0 {
            *link = 1;
        }
    }
    std::fs::write(&file, bytes).unwrap();

    let error = Store::open(file.path())
        .unwrap()
        .reader()
        .unwrap()
        .try_view(KEY)
        .unwrap_err();
    assert!(
        error.to_string().contains("a round has no plan"),
        "{error:?}"
    );
}

/// An empty store, which goes with its directory.
fn new_store() -> (tempfile::TempDir, Store) {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = Store::options()
        .size(1 << 20)
        .create(dir.path().join("store"))
        .unwrap();
    (dir, store)
}

#[test]
fn a_coordinator_of_version_1_is_understood() {
    let (_dir, store) = new_store();
    let mut inbox = store.inbox(5).unwrap();
    let mut service = Service::builder().build(&store).unwrap();

    let peer = service.connect();
    service
        .receive(peer, include_bytes!("golden/wire-v1-coordinator.bin"))
        .unwrap();

    assert_is_the_plan(&store.reader().unwrap().wait(KEY, LONG).unwrap());

    let task = inbox.next(LONG).unwrap();
    assert_is_the_plan(task.view().unwrap());
    assert_eq!(
        (task.key(), task.task_params().unwrap().bytes()),
        (KEY, &b"files"[..])
    );
    assert_eq!(task.params().unwrap().bytes(), b"params");
}

#[test]
fn a_writer_of_version_1_is_understood() {
    let coordinator = Coordinator::builder().threadless().build().unwrap();
    let link = coordinator.link("host").unwrap();
    let round =
        Round::new(KEY)
            .readers(link.host(), Keep::claims(1))
            .place(StageId(0), link.host(), [5]);
    let query = coordinator
        .dispatch(&plan(), round, Deadline::NEVER)
        .unwrap();

    link.receive(include_bytes!("golden/wire-v1-writer.bin"))
        .unwrap();

    assert!(query.wait_done(Duration::ZERO).unwrap());
    assert_eq!(query.wait().unwrap().tasks[0].data, b"3 rows");
}

/// The round of the samples with features: two tasks on any free worker, each with two attempts.
fn pooled_round(host: plancast::Host) -> Round {
    Round::new(KEY)
        .place_on_any(StageId(0), host, [5, 6], 2)
        .attempts(2)
        .absent_worker_timeout(Duration::from_secs(600))
}

/// Runs that round's tasks on worker 5.
fn run_pooled_tasks(service: &mut Service, inbox: &mut plancast::Inbox) {
    for index in 0..2 {
        service.step().unwrap();
        let task = inbox.next(LONG).unwrap();
        assert_is_the_plan(task.view().unwrap());
        assert_eq!((task.index(), task.attempt()), (index, 0));
        task.succeed(b"3 rows").unwrap();
    }
}

#[test]
fn a_coordinator_with_features_is_understood() {
    let (_dir, store) = new_store();
    let mut inbox = store.inbox(5).unwrap();
    let mut service = Service::builder().build(&store).unwrap();

    let peer = service.connect();
    let sample = include_bytes!("golden/wire-v1-features-coordinator.bin");
    service.receive(peer, sample).unwrap();

    run_pooled_tasks(&mut service, &mut inbox);
}

#[test]
fn a_writer_with_features_is_understood() {
    let coordinator = Coordinator::builder().threadless().build().unwrap();
    let link = coordinator.link("host").unwrap();
    let query = coordinator
        .dispatch(&plan(), pooled_round(link.host()), Deadline::NEVER)
        .unwrap();

    // The round is sent only after the Welcome, so the coordinator gets a turn after every byte.
    for byte in include_bytes!("golden/wire-v1-features-writer.bin") {
        link.receive(&[*byte]).unwrap();
        while link.transmit(&mut std::io::sink()).unwrap() > 0 {}
    }

    assert!(query.wait_done(Duration::ZERO).unwrap());
    let tasks = query.wait().unwrap().tasks;
    let rows: Vec<_> = tasks.iter().map(|task| &task.data[..]).collect();
    assert_eq!(rows, [b"3 rows"; 2]);
}
