//! Any free worker, attempts, jobs and their kept outputs, and hosts and workers that come and go.

use plancast::{HostState, KeptOutputs, TaskState};
use shm_tests::Child;

use crate::prelude::*;

/// Waits until a worker has taken this attempt of a task, and returns its id.
fn worker_of(query: &Query, attempt: u32) -> usize {
    loop {
        let event = query.next_event(PATIENCE).unwrap().unwrap();
        if event.state == TaskState::Running && event.attempt == attempt {
            return event.worker.unwrap() as usize;
        }
    }
}

/// The first stage writes two batches for each partition, which the second counts.
fn exchange() -> Plan {
    chain(&[&[Produce(1, 2)], &[Consume(0)]])
}

fn keeping(round: Round, outputs: &KeptOutputs) -> Round {
    round.keep(FIRST, SECOND, outputs)
}

#[test]
fn many_tasks_go_once_each_to_the_workers_of_their_pool_that_are_free() -> Outcome {
    let cluster = Cluster::new(&[4]);
    let busy = cluster.start(&plan(&[Pause]), cluster.on(0, 0));
    cluster[0].workers[0].paused();

    let round = cluster
        .round()
        .place_on_any(FIRST, cluster[0].host, 0..3, 500);
    let outcomes = cluster.start(&plan(&[Rank]), round).wait()?;

    let mut workers = outcomes.tasks.iter().map(|task| task.worker);
    assert!(workers.all(|worker| matches!(worker, Some(1 | 2))));
    let ranks = Vec::from_iter((0..500).map(|index| format!("{index}/500")));
    assert_eq!(returned(outcomes), ranks);

    cluster[0].workers[0].proceed();
    busy.wait()?;
    Ok(())
}

#[test]
fn a_slow_task_holds_up_no_other_of_its_pool() -> Outcome {
    let cluster = Cluster::new(&[2]);
    let round = cluster
        .round()
        .place_on_any(FIRST, cluster[0].host, 0..2, 20);
    let query = cluster.start(&plan(&[Pause]), round);
    let [slow, quick] = &cluster[0].workers[..] else {
        unreachable!()
    };

    slow.paused();
    for _ in 0..19 {
        quick.paused();
        quick.proceed();
    }
    eventually("the progress shows one task left", || {
        let stage = query.progress().unwrap()[0];
        (stage.queued, stage.running, stage.done) == (0, 1, 19)
    });

    slow.proceed();
    assert_eq!(query.wait()?.tasks.len(), 20);
    Ok(())
}

/// Kills the worker of a producer's first attempt, and checks what its consumers read.
fn retry_after_a_kill(first_attempt: Step) -> Outcome {
    let cluster = Cluster::new(&[2, 1]);
    let plan = chain(&[&[first_attempt, Produce(1, 2)], &[Consume(0)]]);
    let round = cluster
        .round()
        .staged()
        .attempts(2)
        .place_on_any(FIRST, cluster[0].host, 0..2, 1)
        .place_on_any(SECOND, cluster[0].host, 0..2, 1)
        .place(SECOND, cluster[1].host, [0]);
    let query = cluster.start(&plan, round);

    let victim = worker_of(&query, 0);
    cluster[0].workers[victim].paused();
    let written = cluster[0].files()[0].metadata()?.len();
    assert!(written > MIB as u64, "only {written} bytes are in the file");
    cluster[0].workers[victim].kill();

    let outcomes = query.wait()?;
    let producer = &outcomes.tasks[0];
    assert_eq!(producer.attempt, 1);
    assert_eq!(producer.worker, Some(1 - victim as u32));
    assert_eq!(returned(outcomes), ["", "2", "2"]);
    Ok(())
}

#[test]
fn consumers_see_nothing_of_an_attempt_that_was_killed_while_it_wrote() -> Outcome {
    retry_after_a_kill(JunkThenPause {
        to: 1,
        commits: false,
    })
}

#[test]
fn consumers_see_nothing_of_an_attempt_that_was_killed_after_its_commit() -> Outcome {
    retry_after_a_kill(JunkThenPause {
        to: 1,
        commits: true,
    })
}

#[test]
fn a_task_that_kills_every_worker_fails_the_query_after_its_last_attempt() {
    let cluster = Cluster::new(&[3]);
    let round = cluster.round().attempts(2);
    let round = round.place_on_any(FIRST, cluster[0].host, 0..3, 1);
    let query = cluster.start(&plan(&[Pause]), round);

    let mut victim = 0;
    for attempt in 0..2 {
        victim = worker_of(&query, attempt);
        cluster[0].workers[victim].kill();
    }

    let error = query.wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WorkerDied);
    assert_eq!(error.host(), Some(&*cluster[0].address));
    assert_eq!(error.task(), Some(0));
    assert_eq!(error.worker(), Some(victim as u32));
}

#[test]
fn an_idle_worker_that_was_killed_costs_its_pool_no_task_and_no_attempt() -> Outcome {
    let cluster = Cluster::new(&[2]);
    cluster[0].workers[0].kill();

    let round = cluster
        .round()
        .place_on_any(FIRST, cluster[0].host, 0..2, 10);
    let outcomes = cluster.start(&plan(&[]), round).wait()?;

    let tasks = outcomes
        .tasks
        .iter()
        .map(|task| (task.worker, task.attempt));
    assert_eq!(Vec::from_iter(tasks), [(Some(1), 0); 10]);
    Ok(())
}

#[test]
fn a_task_queued_for_an_idle_worker_that_was_killed_waits_for_its_successor() -> Outcome {
    let cluster = Cluster::new(&[1]);
    cluster[0].workers[0].kill();

    let impatient = cluster.on(0, 0).queue().absent_worker_timeout(BRIEFLY);
    let error = cluster.start(&plan(&[]), impatient).wait().unwrap_err();
    assert_eq!((error.kind(), error.task()), (ErrorKind::TimedOut, Some(0)));

    cluster.start_worker(0, 0).kill();
    let query = cluster.start(&plan(&[Rank]), cluster.on(0, 0).queue());
    eventually("the writer has the task", || cluster[0].vitals().tasks == 1);

    let _successor = cluster.start_worker(0, 0);
    assert_eq!(returned(query.wait()?), ["0/1"]);
    Ok(())
}

#[test]
fn a_draining_writer_takes_the_later_rounds_of_a_job_and_exits_when_that_ends() -> Outcome {
    let cluster = Cluster::new(&[1]);
    let outputs = cluster.coordinator.job()?.outputs(1, 1)?;
    cluster.run(&exchange(), keeping(cluster.on(0, 0), &outputs));

    cluster[0].writer.send(&Order::Drain);
    let another = || cluster.start(&plan(&[]), cluster.on(0, 0)).wait();
    eventually("the writer has heard", || another().is_err());
    assert_fails(another(), ErrorKind::Busy, "draining");

    let later = cluster.round().place(SECOND, cluster[0].host, [0]);
    assert_eq!(cluster.run(&exchange(), keeping(later, &outputs)), ["2"]);
    assert_eq!(cluster[0].writer.status(), None);

    drop(outputs);
    cluster[0].writer.join();
    assert!(cluster[0].files().is_empty());
    Ok(())
}

#[test]
fn kept_files_outlive_their_readers_and_go_with_the_last_clone_of_their_handle() -> Outcome {
    let cluster = Cluster::new(&[1, 1]);
    let job = cluster.coordinator.job()?;
    let outputs = job.outputs(2, 2)?;
    cluster.run(&exchange(), keeping(cluster.everywhere(), &outputs));

    let clone = outputs.clone();
    drop(outputs);
    for _ in 0..2 {
        let round = keeping(cluster.spread(cluster.round(), SECOND), &clone);
        assert_eq!(cluster.run(&exchange(), round), ["4", "4"]);
    }
    assert!(cluster.sites.iter().all(|site| site.files().len() == 1));

    // The job lives on, and does not hold them.
    drop(clone);
    eventually("the files are gone", || {
        cluster.sites.iter().all(|site| site.files().is_empty())
    });
    Ok(())
}

fn keeping_coordinator(me: &Child) -> Outcome {
    let coordinator = coordinator(&Setup::default());
    let host = coordinator.host(&me.recv::<String>())?;
    let outputs = coordinator.job()?.outputs(1, 1)?;

    let round = Round::new(coordinator.key(1, 1, 0)).place(FIRST, host, [0]);
    let query = coordinator.dispatch(&exchange(), keeping(round, &outputs), PATIENCE)?;
    query.wait()?;
    me.pause();
    Ok(())
}

#[test]
fn kept_files_go_with_a_killed_coordinator() {
    let cluster = Cluster::new(&[1]);
    let engine = cluster.scene.spawn(keeping_coordinator);
    engine.send(&cluster[0].address);
    engine.paused();
    assert_eq!(cluster[0].files().len(), 1);

    engine.kill();
    cluster[0].empties();
}

#[test]
fn the_outputs_of_a_killed_writer_are_missing_until_those_tasks_have_run_elsewhere() -> Outcome {
    let cluster = Cluster::new(&[2, 1]);
    let outputs = cluster.coordinator.job()?.outputs(3, 1)?;
    cluster.run(&exchange(), keeping(cluster.everywhere(), &outputs));
    let consumer = || {
        keeping(
            cluster.round().place(SECOND, cluster[0].host, [0]),
            &outputs,
        )
    };

    cluster[1].writer.kill();
    eventually("the loss is known", || outputs.missing().unwrap() == [2]);
    let refused = cluster
        .coordinator
        .dispatch(&exchange(), consumer(), PATIENCE);
    assert_fails(refused, ErrorKind::NotFound, "task 2");

    let again = cluster
        .round()
        .place_on_any(FIRST, cluster[0].host, 0..2, 3)
        .only_tasks(FIRST, outputs.missing()?);
    assert_eq!(cluster.run(&exchange(), keeping(again, &outputs)).len(), 1);
    assert_eq!(cluster.run(&exchange(), consumer()), ["6"]);
    Ok(())
}

#[test]
fn a_host_lists_its_live_workers_and_which_are_free() -> Outcome {
    let cluster = Cluster::new(&[3]);
    let listed = || {
        let workers = cluster.coordinator.workers(cluster[0].host, PATIENCE);
        Vec::from_iter(workers.unwrap().iter().map(|it| (it.id, it.is_free)))
    };
    assert_eq!(listed(), [(0, true), (1, true), (2, true)]);

    let query = cluster.start(&plan(&[Pause]), cluster.on(0, 1));
    cluster[0].workers[1].paused();
    assert_eq!(listed(), [(0, true), (1, false), (2, true)]);

    cluster[0].workers[1].proceed();
    query.wait()?;
    cluster[0].workers[2].kill();
    let _newcomer = cluster.start_worker(0, 7);
    eventually("the list follows", || {
        listed() == [(0, true), (1, true), (7, true)]
    });

    cluster[0].writer.kill();
    let workers = cluster.coordinator.workers(cluster[0].host, PATIENCE);
    assert_fails(workers, ErrorKind::Unreachable, &cluster[0].address);
    Ok(())
}

#[test]
fn a_forgotten_host_fails_its_queries_and_is_not_dialled_again() -> Outcome {
    let cluster = Cluster::new(&[1, 1]);
    let coordinator = &cluster.coordinator;
    // A first task can start before the coordinator has read its writer's welcome.
    assert_eq!(cluster.run(&plan(&[Rank]), cluster.on(1, 0)), ["0/1"]);

    let query = cluster.start(&plan(&[Hold]), cluster.on(1, 0));
    cluster[1].workers[0].started();
    let info = coordinator.host_info(cluster[1].host)?;
    assert_eq!(info.address, cluster[1].address);
    assert_eq!(info.state, HostState::Connected);

    coordinator.forget(cluster[1].host)?;
    assert_fails(query.wait(), ErrorKind::Unreachable, &cluster[1].address);
    cluster[1].workers[0].stopped_by(ErrorKind::Cancelled, "");
    let refused = coordinator.dispatch(&plan(&[]), cluster.on(1, 0), PATIENCE);
    assert_fails(refused, ErrorKind::InvalidInput, "host");
    cluster[1].empties();

    // A stopped writer answers no goodbye, so `close` would time out if it had been dialled.
    cluster[1].writer.stop();
    coordinator.end_session(coordinator.session(2), "the client left")?;
    coordinator.cancel(cluster.key(), "in advance")?;
    assert_eq!(cluster.run(&plan(&[Rank]), cluster.on(0, 0)), ["0/1"]);
    coordinator.close(PATIENCE)?;
    cluster[1].writer.resume();
    Ok(())
}
