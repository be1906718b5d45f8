//! Coordinators, writers and workers of an earlier release, in every mixture with today's.
//!
//! `scripts/test-releases` builds the program in `peer/` against both, and then runs these tests.

mod cluster;

use cluster::Release::{New, Old};
use cluster::{Cluster, Mixture, Peer};

macro_rules! mixtures {
    ($($name:ident: $coordinator:expr, $writers:expr, $workers:expr;)*) => {$(
        #[test]
        #[ignore = "needs the programs that scripts/test-releases builds"]
        fn $name() {
            run_every_scenario(Mixture {
                coordinator: $coordinator,
                writers: $writers,
                workers: $workers,
            });
        }
    )*};
}

mixtures! {
    all_old: Old, [Old, Old], [Old, Old];
    only_the_coordinator_new: New, [Old, Old], [Old, Old];
    only_the_writers_new: Old, [New, New], [Old, Old];
    only_the_workers_new: Old, [Old, Old], [New, New];
    only_the_coordinator_old: Old, [New, New], [New, New];
    only_the_writers_old: New, [Old, Old], [New, New];
    only_the_workers_old: New, [New, New], [Old, Old];
    all_new: New, [New, New], [New, New];
    an_old_coordinator_amid_an_upgrade: Old, [Old, New], [Old, New];
    a_new_coordinator_amid_an_upgrade: New, [New, Old], [Old, New];
}

/// What must happen once the coordinator has been cued to run a scenario.
type Expectation = fn(&mut Cluster);

fn run_every_scenario(mixture: Mixture) {
    let scenarios: [(&str, Expectation); 9] = [
        ("keyed", keyed_readers_get_the_plan_early_or_late),
        ("streaming", streaming_tasks_get_their_share_of_the_round),
        ("prepared", a_prepared_plan_reaches_each_host_once),
        ("large", a_large_plan_arrives_whole),
        ("queued", queued_rounds_run_in_order),
        ("staged", mailboxes_are_read_locally_and_remotely),
        ("failure", a_failure_reaches_everyone),
        ("cancel", a_cancel_reaches_every_worker),
        ("finish", an_early_finish_keeps_the_outcomes),
    ];

    let mut cluster = Cluster::start(mixture);
    for (name, expect) in scenarios {
        println!("scenario: {name}");
        cluster.coordinator.cue(name);
        expect(&mut cluster);
        cluster.empties();
    }

    cluster.coordinator.cue("close");
    cluster.coordinator.says("closed");
    for host in &mut cluster.hosts {
        host.writer.cue("drain");
        host.writer.says("drained");
    }
}

fn keyed_readers_get_the_plan_early_or_late(cluster: &mut Cluster) {
    let [early_release, late_release] = cluster.mixture.workers;

    let mut early_readers = Vec::new();
    for host in &cluster.hosts {
        let mut reader = Peer::start(early_release, &["reader", &host.store]);
        reader.says("ready");
        early_readers.push(reader);
    }

    cluster.coordinator.cue("dispatch");
    cluster.coordinator.says("published");
    for reader in &mut early_readers {
        reader.says("select $1 with 42");
    }

    for host in &cluster.hosts {
        let mut reader = Peer::start(late_release, &["reader", &host.store]);
        reader.says("ready");
        reader.says("select $1 with 42");
    }
}

fn streaming_tasks_get_their_share_of_the_round(cluster: &mut Cluster) {
    for answer in [
        "stage 0, task 0 of 3: params snapshot",
        "stage 0, task 1 of 3: params snapshot",
        "stage 0, task 2 of 3: params snapshot files",
        "stage 1, task 0 of 1: params snapshot",
    ] {
        cluster.coordinator.says(answer);
    }
}

fn a_prepared_plan_reaches_each_host_once(cluster: &mut Cluster) {
    for params in ["a", "b", "c"] {
        for task in 0..4 {
            let answer = format!("stage 0, task {task} of 4: {params}");
            cluster.coordinator.says(&answer);
        }
    }
    cluster.coordinator.says("2 transfers");
}

fn a_large_plan_arrives_whole(cluster: &mut Cluster) {
    cluster.coordinator.says("4 intact copies");
}

fn queued_rounds_run_in_order(cluster: &mut Cluster) {
    proceed_once_all_have_started(cluster);
    for worker in &mut cluster.workers {
        worker.reports("Finished", "");
    }

    let mut previous = String::from("nothing");
    for round in 1..=10 {
        let answer = format!("{round} after {previous}");
        for _ in 0..4 {
            cluster.coordinator.says(&answer);
        }
        previous = round.to_string();
    }
}

/// Consumers compare the bytes themselves, and report each partition's producer, place and size.
fn mailboxes_are_read_locally_and_remotely(cluster: &mut Cluster) {
    for _ in 0..4 {
        cluster.coordinator.says("scanned");
    }
    for consumer in 0..4 {
        let host = consumer / 2;
        cluster.coordinator.says(&inputs_of(consumer, Some(host)));
    }

    // The last stage runs in the coordinator, which is on no host.
    cluster.coordinator.says(&inputs_of(0, None));
}

fn inputs_of(consumer: u32, host: Option<u32>) -> String {
    // From docs/formats.md.
    const HEADER_BYTES: u32 = 36;
    const FRAME_BYTES: u32 = 12;
    const END_MARKER_BYTES: u32 = 28;

    let inputs = [0, 1, 2, 3].map(|producer| {
        let batches = (producer + consumer) % 3;
        let batch_bytes = 100_000 + producer * 10 + consumer;
        let size = HEADER_BYTES + batches * (FRAME_BYTES + batch_bytes) + END_MARKER_BYTES;

        if host == Some(producer / 2) {
            format!("{producer} local {size}")
        } else {
            format!("{producer} remote {size}")
        }
    });
    inputs.join(", ")
}

fn a_failure_reaches_everyone(cluster: &mut Cluster) {
    for worker in &mut cluster.workers {
        worker.says("started");
    }
    let (failing, others) = cluster.workers.split_last_mut().unwrap();
    failing.cue("fail");

    let host = &cluster.hosts[1].address;
    let error = format!("Failed on {host}: 22012, division by zero, line 7");
    cluster.coordinator.says(&error);
    for worker in others {
        worker.reports("Failed", "division by zero");
    }
}

fn a_cancel_reaches_every_worker(cluster: &mut Cluster) {
    proceed_once_all_have_started(cluster);

    cluster.coordinator.reports("Cancelled", "the user gave up");
    for worker in &mut cluster.workers {
        worker.reports("Cancelled", "the user gave up");
    }
}

fn an_early_finish_keeps_the_outcomes(cluster: &mut Cluster) {
    proceed_once_all_have_started(cluster);

    for worker in &mut cluster.workers {
        worker.reports("Finished", "");
        cluster.coordinator.says("so far");
    }
}

fn proceed_once_all_have_started(cluster: &mut Cluster) {
    for worker in &mut cluster.workers {
        worker.says("started");
    }
    cluster.coordinator.cue("proceed");
}
