//! Whatever is lost, run again or cut short, a query that succeeds has each row once.

use std::path::PathBuf;

use plancast::{Credentials, Failure, Fetcher, KeptOutputs, Outcomes, Selection, Task, WorkerPool};
use shm_tests::Child;

use crate::prelude::*;

const ROWS_PER_TASK: u32 = 1000;
const THIRD: StageId = StageId(2);

/// A first stage makes rows, from the number in the round's parameters on. Each stage but the last
/// shuffles its rows, and deals them round-robin. A task's own parameters can make it misbehave.
fn deal(me: &Child, task: &Task, fetcher: &Fetcher) -> plancast::Result<Vec<u8>> {
    let mut rows: Vec<[u8; 4]> = Vec::new();
    if let Some(from) = task.stage_id().0.checked_sub(1) {
        let mut batches = fetcher.read(&task.input(StageId(from))?)?;
        while let Some(batch) = batches.next_batch()? {
            rows.extend(batch.bytes.as_chunks().0);
        }
    } else {
        let offset = task.params()?.bytes().len() as u32 * 1_000_000;
        let first = offset + task.index() * ROWS_PER_TASK;
        rows.extend((first..first + ROWS_PER_TASK).map(u32::to_le_bytes));
    }
    fastrand::shuffle(&mut rows);

    match task.task_params()?.bytes() {
        b"pause" if task.attempt() == 0 => me.pause(),
        b"stop early" => {
            me.pause();
            while task.sleep(PATIENCE).is_ok() {}
            return Ok(Vec::new());
        }
        _ => {}
    }

    let consumers = task.consumers()?;
    if consumers.is_empty() {
        return Ok(rows.concat());
    }
    for to in consumers {
        let mut output = task.output(to)?;
        let partitions = output.partition_count() as usize;
        for partition in 0..partitions {
            let share = rows.iter().skip(partition).step_by(partitions);
            output.write(partition as u32, &Vec::from_iter(share.flatten().copied()))?;
        }
        output.commit()?;
    }
    Ok(Vec::new())
}

fn work(me: &Child) -> Outcome {
    let (store, id): (PathBuf, u32) = me.recv();
    let mut inbox = Store::open(store)?.inbox(id)?;
    let fetcher = Fetcher::new(Credentials::new());
    me.send("ready");

    loop {
        let task = inbox.next(Deadline::NEVER)?;
        let fails = task.task_params()?.bytes() == b"fail";
        let _ = match deal(me, &task, &fetcher) {
            Ok(_) if fails => task.fail(Failure::new(1, "as it was told to")),
            Ok(rows) => task.succeed(&rows),
            Err(error) => task.fail(error),
        };
    }
}

/// Hosts with two workers each.
fn cluster_of(hosts: usize) -> Cluster {
    let mut cluster = Cluster::with(Setup::unix(), &vec![0; hosts]);
    for site in &mut cluster.sites {
        for id in 0..2_u32 {
            let worker = cluster.scene.spawn(work).with(&(site.store.path(), id));
            assert_eq!(worker.recv::<String>(), "ready");
            site.workers.push(worker);
        }
    }
    cluster
}

fn pipeline(stages: usize) -> Plan {
    chain(&vec![&[][..]; stages])
}

fn pool_of(cluster: &Cluster) -> WorkerPool {
    let sites = cluster.sites.iter();
    sites.fold(WorkerPool::new(), |pool, site| pool.with(site.host, 0..2))
}

fn rows_of(outcomes: Outcomes) -> Vec<u32> {
    let data = outcomes
        .tasks
        .iter()
        .flat_map(|task| task.data.as_chunks().0);
    let mut rows: Vec<_> = data.copied().map(u32::from_le_bytes).collect();
    rows.sort_unstable();
    rows
}

fn all_rows(tasks: u32) -> Vec<u32> {
    (0..tasks * ROWS_PER_TASK).collect()
}

/// Two tasks of `stage` on the first host, between the outputs that they read and write.
fn stage_round(cluster: &Cluster, stage: u32, kept: &[KeptOutputs]) -> Round {
    let mut round = cluster
        .round()
        .place(StageId(stage), cluster[0].host, 0..2)
        .queue();
    for (from, outputs) in (0..).zip(kept) {
        if stage == from || stage == from + 1 {
            round = round.keep(StageId(from), StageId(from + 1), outputs);
        }
    }
    round
}

/// A second stage on one worker of `site`. Its first task has read and paused, and its other waits.
fn half_read(cluster: &Cluster, site: usize, outputs: &KeptOutputs) -> Query {
    let round = cluster.round().place(SECOND, cluster[site].host, [0, 0]);
    let round = round.queue().task_params(SECOND, 0, "pause");
    let query = cluster.start(&pipeline(2), round.keep(FIRST, SECOND, outputs));
    cluster[site].workers[0].paused();
    query
}

fn two_by_two<const N: usize>(cluster: &Cluster) -> [KeptOutputs; N] {
    let job = cluster.coordinator.job().unwrap();
    [(); N].map(|()| job.outputs(2, 2).unwrap())
}

#[test]
fn a_materialized_edge_is_a_barrier_in_a_round_that_does_not_say_so() -> Outcome {
    let cluster = cluster_of(2);
    let round = cluster.round().place(FIRST, cluster[0].host, 0..2);
    let round = round.place(SECOND, cluster[1].host, 0..2);
    assert_eq!(
        rows_of(cluster.start(&pipeline(2), round).wait()?),
        all_rows(2)
    );
    Ok(())
}

#[test]
fn a_round_on_a_pool_has_each_row_once_after_a_host_is_lost_under_its_last_stage() -> Outcome {
    let cluster = cluster_of(3);
    let pool = pool_of(&cluster);
    let mut round = cluster.round().attempts(4);
    for stage in 0..3 {
        round = round.place_on_pool(StageId(stage), &pool, 6);
    }
    let last = StageId(3);
    let round = round
        .place(last, cluster[0].host, [0, 0, 0])
        .task_params(last, 0, "pause");
    let query = cluster.start(&pipeline(4), round);

    // One task has read the old outputs, and two are yet to read.
    cluster[0].workers[0].paused();
    cluster[2].writer.kill();
    cluster[0].workers[0].proceed();

    let outcomes = query.wait()?;
    assert!(
        outcomes
            .tasks
            .iter()
            .all(|task| task.stage == FIRST || task.host != Some(cluster[2].host))
    );
    assert_eq!(rows_of(outcomes), all_rows(6));
    Ok(())
}

#[test]
fn a_round_on_a_pool_makes_a_deleted_file_again() -> Outcome {
    let cluster = cluster_of(1);
    let round = cluster
        .round()
        .attempts(3)
        .place_on_pool(FIRST, &pool_of(&cluster), 4);
    let round = round
        .place(SECOND, cluster[0].host, [0, 0])
        .task_params(SECOND, 0, "pause");
    let query = cluster.start(&pipeline(2), round);

    cluster[0].workers[0].paused();
    std::fs::remove_file(&cluster[0].files()[0])?;
    cluster[0].workers[0].proceed();

    let outcomes = query.wait()?;
    let scans = outcomes.tasks.iter().filter(|task| task.stage == FIRST);
    assert_eq!(scans.map(|task| task.attempt).sum::<u32>(), 1);
    assert_eq!(rows_of(outcomes), all_rows(4));
    Ok(())
}

#[test]
fn an_output_that_comes_back_with_other_rows_voids_all_that_was_built_on_it() -> Outcome {
    let cluster = cluster_of(1);
    let plan = pipeline(4);
    let kept = two_by_two::<3>(&cluster);
    let round = |stage| stage_round(&cluster, stage, &kept);
    for stage in 0..3 {
        cluster.run(&plan, round(stage));
    }
    let last = StageId(3);
    cluster.run(&plan, round(3).only_tasks(last, [0]));

    cluster.run(&plan, round(0).only_tasks(FIRST, [1]));
    let missing = Vec::from_iter(kept.iter().map(|outputs| outputs.missing().unwrap().len()));
    assert_eq!(missing, [0, 2, 2]);

    for stage in 1..3 {
        cluster.run(&plan, round(stage));
    }
    let rest = cluster
        .coordinator
        .dispatch(&plan, round(3).only_tasks(last, [1]), PATIENCE);
    assert_fails(rest, ErrorKind::Superseded, "run the whole stage again");
    assert_eq!(rows_of(cluster.start(&plan, round(3)).wait()?), all_rows(2));
    Ok(())
}

#[test]
fn one_querys_new_start_does_not_let_another_add_to_its_old_results() -> Outcome {
    let cluster = cluster_of(1);
    let plan = pipeline(2);
    let kept = two_by_two::<1>(&cluster);
    let sum = |params: &str| stage_round(&cluster, 1, &kept).params(params);
    cluster.run(&plan, stage_round(&cluster, 0, &kept));
    cluster
        .start(&plan, sum("a").only_tasks(SECOND, [0]))
        .wait()?;

    cluster.run(&plan, stage_round(&cluster, 0, &kept));
    cluster.start(&plan, sum("b")).wait()?;
    cluster
        .start(&plan, sum("b").only_tasks(SECOND, [1]))
        .wait()?;

    let rest = sum("a").only_tasks(SECOND, [1]);
    let refused = cluster.coordinator.dispatch(&plan, rest, PATIENCE);
    assert_fails(refused, ErrorKind::Superseded, "run the whole stage again");
    Ok(())
}

#[test]
fn what_a_stage_wrote_for_two_edges_stays_of_one_run() -> Outcome {
    let cluster = cluster_of(1);
    let edges = [(0, 1), (0, 3), (1, 2)].map(|(from, to)| (from, to, Edge::Materialized));
    let plan = graph(&[&[][..]; 4], &edges);
    let [left, below_left, right] = two_by_two(&cluster);
    let scan = || {
        let round = cluster.round().place(FIRST, cluster[0].host, 0..2).queue();
        round.keep(FIRST, StageId(3), &right)
    };
    cluster.run(&plan, scan().keep(FIRST, SECOND, &left));
    cluster.run(
        &plan,
        stage_round(&cluster, 1, &[left.clone(), below_left.clone()]),
    );

    let again = || scan().only_tasks(FIRST, [0]);
    let refused = cluster.coordinator.dispatch(&plan, again(), PATIENCE);
    assert_fails(refused, ErrorKind::InvalidInput, "keep all its outputs");

    drop(left);
    assert!(below_left.missing()?.is_empty());
    cluster.run(&plan, again());
    assert_eq!(below_left.missing()?, [0, 1]);
    Ok(())
}

#[test]
fn a_round_with_attempts_makes_again_the_kept_outputs_that_it_has_lost() -> Outcome {
    let cluster = cluster_of(2);
    let outputs = cluster.coordinator.job()?.outputs(5, 2)?;
    let with_site = |pool: WorkerPool, site: &Site| pool.with(site.host, [1]);
    let pool = cluster.sites.iter().fold(WorkerPool::new(), with_site);
    let round = cluster.on(0, 0).place_on_pool(FIRST, &pool, 4).attempts(2);
    let round = round.task_params(FIRST, 0, "pause");
    let query = cluster.start(&pipeline(2), round.keep(FIRST, SECOND, &outputs));

    cluster[0].workers[0].paused();
    eventually("the others have succeeded", || {
        outputs.missing().unwrap() == [0]
    });
    cluster[1].writer.kill();
    eventually("some are lost", || outputs.missing().unwrap().len() > 1);
    cluster[0].workers[0].proceed();

    query.wait()?;
    assert!(outputs.missing()?.is_empty());
    Ok(())
}

#[test]
fn a_round_with_attempts_succeeds_though_another_has_voided_what_it_wrote() -> Outcome {
    let cluster = cluster_of(2);
    let plan = pipeline(3);
    let kept = two_by_two::<2>(&cluster);
    cluster.run(&plan, stage_round(&cluster, 0, &kept));

    let round = cluster
        .round()
        .place(SECOND, cluster[1].host, 0..2)
        .attempts(3);
    let round = round
        .keep(FIRST, SECOND, &kept[0])
        .keep(SECOND, THIRD, &kept[1]);
    let query = cluster.start(&plan, round.task_params(SECOND, 0, "pause"));
    cluster[1].workers[0].paused();

    // One of its inputs changes, and the other is missing from now on.
    let other = stage_round(&cluster, 0, &kept).params("x");
    cluster.run(&plan, other.only_tasks(FIRST, [0]));
    cluster[1].workers[0].proceed();

    assert!(query.wait()?.tasks.iter().all(|task| task.attempt == 0));
    assert_eq!(kept[1].missing()?, [0, 1]);
    Ok(())
}

#[test]
fn a_late_success_does_not_replace_what_a_round_is_reading() -> Outcome {
    let cluster = cluster_of(2);
    let plan = pipeline(2);
    let [outputs] = two_by_two(&cluster);
    let scan = |site: usize| {
        let round = cluster.round().place(FIRST, cluster[site].host, 0..2);
        round
            .task_params(FIRST, 0, "pause")
            .keep(FIRST, SECOND, &outputs)
    };
    let straggler = cluster.start(&plan, scan(1).only_tasks(FIRST, [0]));
    cluster[1].workers[0].paused();
    let second_try = cluster.start(&plan, scan(0));
    cluster[0].workers[0].paused();
    cluster[0].workers[0].proceed();
    second_try.wait()?;

    // The first consumer has read when the straggler ends, and the second has not.
    let query = half_read(&cluster, 0, &outputs);
    cluster[1].workers[0].proceed();
    straggler.wait()?;
    cluster[0].workers[0].proceed();

    assert_eq!(rows_of(query.wait()?), all_rows(2));
    eventually("the straggler's file is gone", || {
        cluster[1].files().is_empty()
    });
    Ok(())
}

#[test]
fn what_a_finish_has_cut_short_is_missing() -> Outcome {
    let cluster = cluster_of(1);
    let kept = two_by_two::<1>(&cluster);
    let round = stage_round(&cluster, 0, &kept).task_params(FIRST, 0, "stop early");
    let query = cluster.start(&pipeline(2), round);
    cluster[0].workers[0].paused();
    eventually("the other task has succeeded", || {
        kept[0].missing().unwrap() == [0]
    });

    query.finish();
    cluster[0].workers[0].proceed();
    query.wait()?;
    assert_eq!(kept[0].missing()?, [0]);
    Ok(())
}

#[test]
fn a_stage_that_is_run_with_other_parameters_keeps_nothing_of_the_run_before() -> Outcome {
    let cluster = cluster_of(1);
    let plan = pipeline(2);
    let kept = two_by_two::<1>(&cluster);
    let scan = || stage_round(&cluster, 0, &kept);
    cluster.run(&plan, scan());

    let failing = scan().params("x").task_params(FIRST, 1, "fail");
    assert_fails(
        cluster.start(&plan, failing).wait(),
        ErrorKind::Failed,
        "told to",
    );
    assert!(kept[0].missing()?.contains(&1));

    // Nor does one task alone mix its rows with those of other parameters.
    cluster.run(&plan, scan());
    cluster.run(&plan, scan().params("x").only_tasks(FIRST, [0]));
    assert_eq!(kept[0].missing()?, [1]);
    Ok(())
}

#[test]
fn a_stage_that_is_run_with_other_selections_keeps_nothing_of_the_run_before() -> Outcome {
    let cluster = cluster_of(1);
    let plan = pipeline(3);
    let kept = two_by_two::<2>(&cluster);
    let join = |task| stage_round(&cluster, 1, &kept).only_tasks(SECOND, [task]);
    cluster.run(&plan, stage_round(&cluster, 0, &kept));
    cluster.run(&plan, join(0));

    // The second task reads the partition that the first has read.
    let swapped = join(1).select(FIRST, SECOND, 0, Selection::partitions(1..2));
    cluster.run(
        &plan,
        swapped.select(FIRST, SECOND, 1, Selection::partitions(0..1)),
    );
    assert_eq!(kept[1].missing()?, [0]);
    Ok(())
}

#[test]
fn a_kept_file_that_is_deleted_becomes_missing_and_its_producer_is_named() -> Outcome {
    let cluster = cluster_of(3);
    let plan = pipeline(2);
    let [outputs] = two_by_two(&cluster);
    let keep = |round: Round| round.queue().keep(FIRST, SECOND, &outputs);
    let scan = || keep(cluster.on(0, 0).place(FIRST, cluster[1].host, [0]));
    let sum = || keep(cluster.round().place(SECOND, cluster[2].host, 0..2));
    cluster.run(&plan, scan());

    std::fs::remove_file(&cluster[1].files()[0])?;
    let error = cluster.start(&plan, sum()).wait().unwrap_err();
    assert_eq!(
        (error.stage(), error.task()),
        (Some(FIRST), Some(1)),
        "{error}"
    );
    assert_eq!(error.host(), Some(&*cluster[1].address));
    assert_eq!(outputs.missing()?, [1]);

    cluster.run(&plan, scan().only_tasks(FIRST, [1]));
    assert_eq!(rows_of(cluster.start(&plan, sum()).wait()?), all_rows(2));
    Ok(())
}

#[test]
fn replaced_files_go_with_their_last_reader() -> Outcome {
    let cluster = cluster_of(2);
    let plan = pipeline(2);
    let kept = two_by_two::<1>(&cluster);
    cluster.run(&plan, stage_round(&cluster, 0, &kept));

    let reader = half_read(&cluster, 1, &kept[0]);
    for index in [0, 1].repeat(10) {
        cluster.run(
            &plan,
            stage_round(&cluster, 0, &kept).only_tasks(FIRST, [index]),
        );
    }
    eventually("only the first and the last are left", || {
        cluster[0].files().len() == 4
    });

    cluster[1].workers[0].proceed();
    assert_eq!(rows_of(reader.wait()?), all_rows(2));
    eventually("only the last are left", || cluster[0].files().len() == 2);
    Ok(())
}

#[test]
fn rounds_that_would_lose_or_mix_rows_are_refused() -> Outcome {
    let cluster = cluster_of(1);
    let host = cluster[0].host;
    let plan = pipeline(3);
    let kept = two_by_two::<1>(&cluster);
    let refuses = |round, why| {
        let dispatched = cluster.coordinator.dispatch(&plan, round, PATIENCE);
        assert_fails(dispatched, ErrorKind::InvalidInput, why);
    };
    cluster.run(&plan, stage_round(&cluster, 0, &kept));

    let half = || {
        let round = cluster
            .round()
            .place(SECOND, host, [0])
            .keep(FIRST, SECOND, &kept[0]);
        round.select(FIRST, SECOND, 0, Selection::partitions(0..1))
    };
    refuses(half(), "reads partitions 1..2");
    let rows = rows_of(
        cluster
            .start(&plan, half().allow_unread(FIRST, SECOND))
            .wait()?,
    );
    assert_eq!(rows.len(), ROWS_PER_TASK as usize);

    let twice = stage_round(&cluster, 1, &kept).keep(SECOND, THIRD, &kept[0]);
    refuses(twice, "the same outputs");
    let anew = cluster
        .round()
        .queue()
        .place(FIRST, host, 0..2)
        .place(SECOND, host, 0..2);
    refuses(anew.only_tasks(SECOND, [0]), "runs anew");

    assert!(kept[0].missing()?.is_empty());
    Ok(())
}

#[test]
fn a_drain_does_not_end_under_a_query_that_reads_its_outputs() -> Outcome {
    let cluster = cluster_of(2);
    let plan = pipeline(2);
    let kept = two_by_two::<1>(&cluster);
    cluster.run(&plan, stage_round(&cluster, 0, &kept));

    let query = half_read(&cluster, 1, &kept[0]);
    drop(kept);

    cluster[0].writer.send(&Order::Drain);
    let coordinator = &cluster.coordinator;
    eventually("the drain shows", || {
        coordinator.host_info(cluster[0].host).unwrap().is_draining
    });
    assert!(coordinator.workers(cluster[0].host, PATIENCE)?[0].is_draining);
    assert!(
        cluster
            .start(&plan, cluster.on(0, 0))
            .wait()
            .unwrap_err()
            .is_draining()
    );

    cluster[1].workers[0].proceed();
    assert_eq!(rows_of(query.wait()?), all_rows(2));
    cluster[0].writer.join();
    Ok(())
}

#[test]
fn outcomes_can_be_taken_while_other_tasks_run() -> Outcome {
    let cluster = cluster_of(1);
    let round = cluster.everywhere().task_params(FIRST, 0, "pause");
    let query = cluster.start(&pipeline(1), round);
    cluster[0].workers[0].paused();

    let first = query.next_outcome(PATIENCE)?.unwrap();
    assert_eq!(
        (first.index, first.data.len()),
        (1, 4 * ROWS_PER_TASK as usize)
    );
    assert_fails(
        query.next_outcome(Duration::ZERO),
        ErrorKind::TimedOut,
        "to end a task",
    );

    cluster[0].workers[0].proceed();
    assert_eq!(rows_of(query.wait()?), all_rows(1));
    Ok(())
}

#[test]
fn a_key_that_was_cancelled_never_runs_even_on_a_host_that_did_not_hear_of_it() -> Outcome {
    let cluster = cluster_of(1);
    let coordinator = Coordinator::builder().build()?;
    let key = coordinator.key(1, 1, 0);
    coordinator.cancel(key, "the client left")?;
    for other in 2..10_000 {
        coordinator.cancel(coordinator.key(1, other, 0), "another left")?;
    }

    let round = Round::new(key).place(FIRST, coordinator.host(&cluster[0].address)?, [0]);
    let query = coordinator.dispatch(&pipeline(1), round, PATIENCE)?;
    assert_fails(query.wait(), ErrorKind::Cancelled, "the client left");
    assert_eq!(coordinator.stats().bytes_sent, 0);
    Ok(())
}

#[test]
fn parameters_at_their_limit_reach_every_attempt_on_a_pool_and_a_byte_more_is_refused() -> Outcome {
    let cluster = cluster_of(2);
    let plan = pipeline(2);
    let round = |context_len: usize| {
        let round = cluster
            .round()
            .context(&vec![7_u8; context_len])
            .attempts(2);
        let round = round.place(FIRST, cluster[0].host, [0]);
        let round = round.task_params(FIRST, 0, "pause");
        let round = round.place_on_pool(SECOND, &pool_of(&cluster), 8);
        round.task_params(SECOND, 3, &vec![7_u8; 16 << 20])
    };
    let refused = cluster
        .coordinator
        .dispatch(&plan, round((16 << 20) + 1), PATIENCE);
    assert_fails(refused, ErrorKind::TooLarge, "33554433 bytes");

    let query = cluster.start(&plan, round(16 << 20));
    cluster[0].workers[0].paused();
    cluster[0].workers[0].kill();
    let successor = cluster
        .scene
        .spawn(work)
        .with(&(cluster[0].store.path(), 0_u32));
    assert_eq!(successor.recv::<String>(), "ready");

    assert_eq!(rows_of(query.wait()?), all_rows(1));
    Ok(())
}

#[test]
fn too_many_tasks_for_one_host_are_refused_before_any_is_sent() {
    let cluster = cluster_of(1);
    let round = cluster
        .round()
        .place_on_any(FIRST, cluster[0].host, 0..2, 4_000_000);
    let refused = cluster.coordinator.dispatch(&pipeline(1), round, PATIENCE);

    assert_fails(refused, ErrorKind::TooLarge, "4000000 tasks");
    assert!(cluster.coordinator.stats().bytes_sent < 100);
}

#[test]
fn too_many_tasks_for_a_link_that_has_not_connected_are_refused_too() -> Outcome {
    let coordinator = Coordinator::builder().build()?;
    let link = coordinator.link("far")?;
    let round = Round::new(coordinator.key(1, 1, 0));
    let round = round.place_on_any(FIRST, link.host(), 0..2, 4_000_000);
    let refused = coordinator.dispatch(&pipeline(1), round, PATIENCE);

    assert_fails(refused, ErrorKind::TooLarge, "4000000 tasks");
    assert!(!link.has_output());
    Ok(())
}
