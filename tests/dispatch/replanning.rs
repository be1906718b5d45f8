//! Outputs that outlive their round, and what later rounds make of them.

use plancast::{Inbox, KeptOutputs, Selection};

use super::*;

const SCAN: StageId = StageId(0);
const SUM: StageId = StageId(1);

struct Engine {
    fixture: Fixture,
    wire: Wire,
    inbox: Inbox,
    plan: Plan,
    scanned: KeptOutputs,
}

impl Engine {
    /// Its scan has three producers and four partitions.
    fn new() -> Self {
        let mut fixture = Fixture::small();
        let wire = fixture.connect();
        Self {
            inbox: fixture.store.inbox(0).unwrap(),
            plan: chain(2, Edge::Materialized),
            scanned: wire.coordinator.job().unwrap().outputs(3, 4).unwrap(),
            fixture,
            wire,
        }
    }

    fn round(&self, number: u64, stage: StageId, tasks: u32) -> Round {
        let round = self.wire.round(number).keep(SCAN, SUM, &self.scanned);
        round.place_on_any(stage, self.wire.link.host(), [0], tasks)
    }

    /// A producer writes its own index and the partition's to each partition but the last. A consumer
    /// returns all that it reads.
    fn run(&mut self, round: Round) -> plancast::Result<Vec<String>> {
        let query = self.wire.coordinator.dispatch(&self.plan, round, LONG)?;
        loop {
            self.fixture.settle(&self.wire);
            if query.wait_done(Duration::ZERO)? {
                break;
            }

            let task = self.inbox.next(LONG)?;
            let mut read = Vec::new();
            if task.stage_id() == SCAN {
                let mut output = task.output(SUM)?;
                for partition in 0..output.partition_count() - 1 {
                    output.write(
                        partition,
                        format!("{}{partition} ", task.index()).as_bytes(),
                    )?;
                }
                output.commit()?;
            } else {
                for partition in task.inputs(SCAN)? {
                    let mut batches = partition.open_local()?;
                    while let Some(batch) = batches.next_batch()? {
                        read.extend_from_slice(batch);
                    }
                }
            }
            task.succeed(read.trim_ascii())?;
        }

        let tasks = query.wait()?.tasks.into_iter();
        Ok(tasks
            .map(|task| String::from_utf8(task.data).unwrap())
            .collect())
    }
}

#[test]
fn a_later_round_merges_splits_and_broadcasts_partitions() {
    let mut engine = Engine::new();
    engine.run(engine.round(1, SCAN, 3)).unwrap();

    let sizes = engine.scanned.sizes().unwrap();
    let sizes: Vec<_> = sizes
        .iter()
        .map(|size| (size.bytes, size.batches))
        .collect();
    assert_eq!(sizes, [(9, 3), (9, 3), (9, 3), (0, 0)]);
    assert_eq!(engine.scanned.sizes_by_producer(1).unwrap()[2].bytes, 3);
    assert_eq!(
        engine.scanned.sizes_by_producer(4).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );

    let selections = [
        Selection::partitions(0..2),
        Selection::partitions(2..3).producers(0..1),
        Selection::partitions(2..3).producers(1..3),
        Selection::partitions(0..4),
    ];
    let mut round = engine.round(2, SUM, 4);
    for (index, selection) in (0..).zip(selections) {
        round = round.select(SCAN, SUM, index, selection);
    }
    let expected = [
        "00 01 10 11 20 21",
        "02",
        "12 22",
        "00 01 02 10 11 12 20 21 22",
    ];
    assert_eq!(engine.run(round).unwrap(), expected);
}

#[test]
fn a_round_runs_just_the_missing_producers_and_then_their_consumers() {
    let mut engine = Engine::new();
    engine
        .run(engine.round(1, SCAN, 3).only_tasks(SCAN, [1]))
        .unwrap();
    assert_eq!(engine.scanned.missing().unwrap(), [0, 2]);

    let error = engine.run(engine.round(2, SUM, 4)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(error.to_string().contains("task 0 of stage 0"), "{error}");

    // The second time, no producer is left to run.
    for (number, producers) in [(3, 2), (4, 0)] {
        let round = engine
            .round(number, SCAN, 3)
            .only_tasks(SCAN, engine.scanned.missing().unwrap())
            .place_on_any(SUM, engine.wire.link.host(), [0], 4);
        let results = engine.run(round).unwrap();
        assert_eq!(
            results[producers..],
            ["00 10 20", "01 11 21", "02 12 22", ""]
        );
    }

    engine.wire.link.reset("it is gone");
    assert_eq!(engine.scanned.missing().unwrap(), [0, 1, 2]);
}

#[test]
fn a_round_that_does_not_fit_its_kept_outputs_is_refused() {
    let mut engine = Engine::new();
    let select_twice = |round: Round| {
        let round = round.select(SCAN, SUM, 0, Selection::partitions(0..1));
        round.select(SCAN, SUM, 0, Selection::partitions(2..3))
    };
    let mistakes = [
        (select_twice(engine.round(1, SUM, 1)), "two selections"),
        (
            engine.round(1, SCAN, 2),
            "have 3 producers and 4 partitions",
        ),
        (engine.round(1, SUM, 2), "select what each task reads"),
        (
            engine
                .round(1, SUM, 1)
                .select(SCAN, SUM, 0, Selection::partitions(3..5)),
            "has 4 partitions",
        ),
        (
            engine.round(1, SCAN, 3).only_tasks(SCAN, [3]),
            "place the whole stage",
        ),
        (
            engine
                .round(1, SCAN, 3)
                .job(&engine.wire.coordinator.job().unwrap()),
            "two jobs",
        ),
    ];

    for (round, words) in mistakes {
        let error = engine.run(round).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_draining_writer_takes_the_later_rounds_of_a_job_and_stays_until_it_ends() {
    let mut engine = Engine::new();
    engine.run(engine.round(1, SCAN, 3)).unwrap();
    engine.fixture.service.drain();

    let stranger = engine
        .wire
        .round(2)
        .place(SUM, engine.wire.link.host(), [0]);
    assert_eq!(engine.run(stranger).unwrap_err().kind(), ErrorKind::Busy);
    engine.run(engine.round(3, SUM, 4)).unwrap();

    let Engine {
        mut fixture,
        wire,
        scanned,
        ..
    } = engine;
    fixture.settle(&wire);
    assert!(!fixture.service.is_drained());
    drop(scanned);
    fixture.settle(&wire);
    assert!(fixture.service.is_drained());
}

#[test]
fn a_producer_that_succeeds_without_committing_keeps_its_consumer_from_starting() {
    let Engine {
        mut fixture,
        wire,
        mut inbox,
        plan,
        ..
    } = Engine::new();
    let host = wire.link.host();
    let query = wire.dispatch(
        &plan,
        wire.round(1)
            .place(SCAN, host, [0])
            .place(SUM, host, [0])
            .staged(),
    );

    fixture.settle(&wire);
    inbox.next(LONG).unwrap().succeed(&[]).unwrap();
    fixture.settle(&wire);

    let error = query.wait().unwrap_err();
    assert!(error.to_string().contains("without committing"), "{error}");
    assert!(inbox.try_next().unwrap().is_none());
}

#[test]
fn a_round_that_fails_leaves_only_the_files_that_are_kept() {
    let Engine {
        mut fixture,
        wire,
        mut inbox,
        scanned,
        ..
    } = Engine::new();
    let [first, second, third] = [0, 1, 2].map(StageId);
    let host = wire.link.host();
    let round = wire
        .round(1)
        .place(first, host, [0])
        .place_on_any(second, host, [0], 3);
    let query = wire.dispatch(
        &chain(3, Edge::Materialized),
        round.keep(second, third, &scanned),
    );

    fixture.settle(&wire);
    let task = inbox.next(LONG).unwrap();
    let mut output = task.output(second).unwrap();
    output.write(0, b"rows").unwrap();
    output.commit().unwrap();
    task.succeed(&[]).unwrap();
    fixture.settle(&wire);

    let dir = fixture
        .spool()
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    assert_eq!(dir.read_dir().unwrap().count(), 1);

    query.cancel("enough");
    fixture.settle(&wire);
    while fixture.service.step().unwrap().is_zero() {}
    assert!(!dir.exists(), "it has written nothing that is kept");
}
