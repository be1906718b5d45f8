//! Mailboxes in a process that forks, or whose files are limited in size.

use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};
use plancast::{Output, Service};
use shm_tests::{Child, Namespace, fork, small_store};

use crate::prelude::*;
use crate::wire::pending;

/// Plays coordinator, writer and producer on one thread, until the producer has its output.
fn with_output(me: &Child, scenario: impl FnOnce(Service, Output) -> Outcome) -> Outcome {
    let store = small_store().create(me.store_path())?;
    let mut service = Service::builder()
        .mailbox_dir(me.dir().join("mail"))
        .build(&store)?;

    let coordinator = Coordinator::builder().threadless().build()?;
    let mut inbox = store.inbox(0)?;
    let link = coordinator.link("here")?;
    let peer = service.connect();

    let round = Round::new(coordinator.key(1, 1, 0))
        .staged()
        .place_in_coordinator(SECOND);
    let round = round.place(FIRST, link.host(), [0]);
    let _query = coordinator.dispatch(&chain(&[&[], &[]]), round, PATIENCE)?;

    service.receive(peer, &pending(&link))?;
    let task = inbox.next(PATIENCE)?;
    scenario(service, task.output(SECOND)?)
}

fn outlive_a_child(service: Service, output: Output) -> Outcome {
    let mut held = Some((service, output));
    let child = fork(|| {
        let (_service, mut output) = held.take().unwrap();
        assert_fails(output.write(0, b"row"), ErrorKind::Forked, "fork");
        Ok(())
    });
    assert_eq!(waitpid(child, None)?, WaitStatus::Exited(child, 0));

    let (_service, output) = held.unwrap();
    Ok(output.commit()?)
}

#[test]
fn a_child_removes_no_mailbox_that_it_inherits() {
    alone(&[], |me| with_output(me, outlive_a_child));
}

#[test]
fn a_child_with_its_parents_process_id_removes_no_mailbox_either() {
    if privileged() {
        alone(&[Namespace::Pid], |me| {
            unshare(CloneFlags::CLONE_NEWPID)?;
            with_output(me, outlive_a_child)
        });
    }
}

#[test]
fn a_write_past_the_file_size_limit_fails_and_kills_nobody() {
    alone(&[], |me| {
        const LIMIT: usize = 16 * MIB;
        setrlimit(Resource::RLIMIT_FSIZE, LIMIT as u64, LIMIT as u64)?;
        with_output(me, |_service, mut output| {
            output.write(0, &vec![0; LIMIT / 2])?;
            assert_fails(
                output.write(0, &vec![0; LIMIT]),
                ErrorKind::Full,
                "`ulimit -f`",
            );
            assert_fails(output.commit(), ErrorKind::Full, "`ulimit -f`");
            Ok(())
        })
    });
}
