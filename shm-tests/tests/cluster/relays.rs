//! Writers pass plans on to each other.
//!
//! Hosts form a binary tree in their order: the coordinator feeds 0 and 1, host 0 feeds 2 and 3, and
//! host 1 feeds 4 and 5.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::credentials::issue;
use crate::prelude::*;
use crate::wire::{DISPATCH, control, enter, last_words};

const PLAN_BYTES: usize = 300 << 10;

fn relaying(setup: Setup, hosts: usize) -> Cluster {
    let setup = Setup {
        relays: true,
        ..setup
    };
    Cluster::with(setup, &vec![1; hosts])
}

/// One of several chunks, which differs with `number`.
fn new_plan(number: usize) -> Plan {
    padded(&[], &noise(PLAN_BYTES + number))
}

/// A source that a busy machine holds up is passed over too. So a scenario asserts what must always
/// hold, and returns whether the plans also took the ways that they do when nobody is held up.
#[track_caller]
fn until_undisturbed(scenario: impl FnMut() -> bool) {
    eventually("the plans take the expected ways", scenario);
}

fn await_successes(query: &Query, count: usize) {
    eventually("the tasks of the other hosts have succeeded", || {
        assert!(query.error().is_none(), "{:?}", query.error());
        query.outcomes().unwrap().len() == count
    });
}

/// How many copies each writer has passed on, once it has nothing left to do.
fn relayed(cluster: &Cluster) -> Vec<u64> {
    let count = |site: &Site| {
        site.empties();
        site.vitals().plans_relayed
    };
    cluster.sites.iter().map(count).collect()
}

#[test]
fn the_coordinator_sends_two_copies_for_seven_hosts() {
    until_undisturbed(|| {
        let cluster = relaying(Setup::default(), 7);
        assert_eq!(cluster.run(&new_plan(0), cluster.everywhere()).len(), 7);

        let copies_sent = cluster.coordinator.stats().bytes_sent / PLAN_BYTES as u64;
        copies_sent == 2 && relayed(&cluster) == [2, 2, 1, 0, 0, 0, 0]
    });
}

#[test]
fn a_stopped_source_holds_up_only_its_own_task_and_is_a_leaf_next_time() {
    until_undisturbed(|| {
        let cluster = relaying(Setup::default(), 4);
        cluster[0].writer.stop();
        let query = cluster.start(&new_plan(0), cluster.everywhere());
        await_successes(&query, 3);

        cluster[0].writer.resume();
        query.wait().unwrap();
        let before = relayed(&cluster);

        cluster.run(&new_plan(1), cluster.everywhere());
        let after = relayed(&cluster);
        after[0] == before[0] && after[1] == before[1] + 2
    });
}

#[test]
fn a_source_that_is_killed_after_its_own_task_costs_its_puller_nothing() {
    let cluster = relaying(Setup::default(), 3);
    cluster[2].writer.stop();
    let query = cluster.start(&new_plan(0), cluster.everywhere());
    await_successes(&query, 2);

    cluster[0].writer.kill();
    cluster[2].writer.resume();
    assert_eq!(query.wait().unwrap().tasks.len(), 3);
    assert_eq!(cluster.transfers(), 3);
}

#[test]
fn a_source_that_is_killed_between_queries_is_not_missed() {
    until_undisturbed(|| {
        let cluster = relaying(Setup::default(), 4);
        cluster.run(&new_plan(0), cluster.everywhere());
        let was_a_source = relayed(&cluster) == [2, 0, 0, 0];
        cluster[0].writer.kill();

        let mut round = cluster.round();
        for site in &cluster.sites[1..] {
            round = round.place(FIRST, site.host, [0]);
        }
        assert_eq!(cluster.run(&new_plan(1), round).len(), 3);

        cluster[1].empties();
        was_a_source && cluster[1].vitals().plans_relayed == 1
    });
}

#[test]
fn a_source_that_refuses_other_writers_costs_no_query_and_is_a_leaf_next_time() {
    let files = Scene::empty();
    let [writers_authority, writer, _] = issue(files.dir(), "writers");
    let [clients_authority, _, client] = issue(files.dir(), "clients");

    let both = files.dir().join("both");
    let read = |authority: &Option<std::path::PathBuf>| {
        std::fs::read(authority.as_ref().unwrap().with_extension("crt")).unwrap()
    };
    let certificates = [read(&writers_authority), read(&clients_authority)].concat();
    std::fs::write(both.with_extension("crt"), certificates).unwrap();

    let secrets = |identity, trust| Secrets {
        token: None,
        identity,
        trust,
    };
    let setup = Setup {
        writers: secrets(writer.clone(), Some(both)),
        coordinator: secrets(client, writers_authority),
        ..Setup::default()
    };
    let wary = Setup {
        writers: secrets(writer, clients_authority),
        ..setup.clone()
    };

    until_undisturbed(|| {
        let mut cluster = relaying(setup.clone(), 4);

        // All are replaced, since the coordinator orders hosts by when it first heard of them.
        for (site, setup) in [&wary, &setup, &setup, &setup].into_iter().enumerate() {
            cluster.replace_writer(site, setup);
        }

        assert_eq!(cluster.run(&new_plan(0), cluster.everywhere()).len(), 4);
        assert_eq!(relayed(&cluster), [0; 4]);

        // Host 0 trusts no writer as its own source either, so host 1 feeds only host 3.
        assert_eq!(cluster.run(&new_plan(1), cluster.everywhere()).len(), 4);
        relayed(&cluster) == [0, 1, 0, 0]
    });
}

/// A greeting, and a `Pull` for the plan that a host's store has.
fn pull_request(site: &Site) -> Vec<u8> {
    let entries = site.store.stat().unwrap().entries;
    let plan = entries.iter().find(|entry| entry.key.is_digest()).unwrap();
    let hex = plan.key.to_string();
    let digest = (0..32).map(|at| u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap());

    let mut pull = vec![0xd2, 0x02, 36, 0x08, 1, 0x12, 32];
    pull.extend(digest);
    let hello_of_puller = control(&[0x0a, 6, 0x08, 2, 0x10, 2, 0x28, 1]);
    [hello_of_puller, control(&pull)].concat()
}

#[test]
fn a_peer_that_has_not_authenticated_gets_no_plan() -> Outcome {
    const SECRET: &str = "select * from salaries";
    let plan = padded(&[], SECRET.as_bytes());

    // The request is sound: a peer that has been let in gets the plan with it.
    let open = Cluster::with(Setup::unix(), &[1]);
    open.run(&plan, open.everywhere());
    let mut socket = enter(&open[0], DISPATCH);
    socket.write_all(&pull_request(&open[0]))?;
    let mut answer = Vec::new();
    while !String::from_utf8_lossy(&answer).contains(SECRET) {
        let mut byte = [0];
        socket.read_exact(&mut byte)?;
        answer.extend(byte);
    }

    let guarded = Cluster::new(&[1]);
    guarded.run(&plan, guarded.everywhere());
    let without_proof = [&b"plancast"[..], &[DISPATCH], &[0; 16 + 32]].concat();
    for handshake in [&without_proof[..], &[]] {
        let mut socket = TcpStream::connect(&guarded[0].address)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.write_all(&[handshake, &pull_request(&guarded[0])].concat())?;
        assert!(!last_words(socket).contains(SECRET));
    }
    assert_eq!(guarded[0].vitals().plans_relayed, 0);

    // The clusters end only once no plan is left.
    drop(plan);
    Ok(())
}

#[test]
fn writers_with_a_token_over_tls_pass_plans_on_once_they_have_the_authority() {
    let files = Scene::empty();
    let [trust, identity, _] = issue(files.dir(), "ours");
    let mut setup = Setup::default();
    setup.coordinator.trust = trust.clone();
    setup.writers.trust = trust;
    setup.writers.identity = identity;
    let cluster = relaying(setup, 3);

    let mut number = 0;
    until_undisturbed(|| {
        number += 1;
        cluster.run(&new_plan(number), cluster.everywhere());
        relayed(&cluster).iter().sum::<u64>() > 0
    });
}
