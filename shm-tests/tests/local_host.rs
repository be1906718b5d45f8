//! A host that is started in one call: its workers are replaced, and nothing outlives its owner.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::mount::{MsFlags, mount};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::{ForkResult, Pid};
use plancast::{
    Coordinator, Credentials, Deadline, ErrorKind, LocalHost, LocalHostBuilder, Plan, Round, Store,
    Worker,
};
use shm_tests::{
    Child, Namespace, Outcome, PATIENCE, Scene, assert_fails, command, eventually, privileged,
    small_store,
};

/// Answers each task with its id and process id, unless the stage says otherwise.
fn work() -> Outcome {
    let mut worker = Worker::attach()?.unwrap();
    loop {
        let task = match worker.inbox.next(Deadline::NEVER) {
            Err(error) if error.kind() == ErrorKind::Removed => return Ok(()),
            task => task?,
        };
        let mut pid = std::process::id();
        match task.payload()?.bytes() {
            b"die" => std::process::exit(3),
            #[allow(clippy::zombie_processes)]
            b"have a child" => pid = Command::new("sleep").arg("600").spawn()?.id(),
            _ => {}
        }
        task.succeed(format!("{} {pid}", worker.id).as_bytes())?;
    }
}

fn builder(dir: &Path, command: Command, workers: u32) -> LocalHostBuilder {
    let builder = LocalHost::builder(command, workers).store(small_store());
    builder.store_dir(dir).mailbox_dir(dir)
}

fn start(dir: &Path, workers: u32) -> LocalHost {
    builder(dir, command(work), workers)
        .start(PATIENCE)
        .unwrap()
}

/// Runs one task, and returns the process id in its answer.
fn ask_through(
    coordinator: &Coordinator,
    host: &LocalHost,
    worker: u32,
    stage: &str,
) -> plancast::Result<u32> {
    let mut plan = Plan::builder();
    let stage = plan.stage(stage)?;
    let round = Round::new(coordinator.key(1, fastrand::u64(..), 0));
    let round = round.place(stage, coordinator.host(host.address())?, [worker]);
    let outcomes = coordinator
        .dispatch(&plan.build()?, round, PATIENCE)?
        .wait()?;

    let answer = str::from_utf8(&outcomes.tasks[0].data).unwrap();
    let pid = answer.strip_prefix(&format!("{worker} ")).unwrap();
    Ok(pid.parse().unwrap())
}

fn ask(host: &LocalHost, worker: u32, stage: &str) -> plancast::Result<u32> {
    ask_through(&Coordinator::builder().build()?, host, worker, stage)
}

/// The fields of `/proc/PID/stat` from the state on, unless the process is gone or a zombie.
fn stat(pid: u32) -> Option<Vec<String>> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields = stat.rsplit_once(") ")?.1;
    (!fields.starts_with('Z')).then(|| fields.split(' ').map(Into::into).collect())
}

/// Every process of a host: the shell that leads their group, two workers, and a worker's child.
fn processes(host: &LocalHost) -> Vec<u32> {
    let child = ask(host, 0, "have a child").unwrap();
    let shell = stat(child).unwrap()[2].parse().unwrap();
    let pid = |worker| host.worker_pid(worker).unwrap().unwrap();
    vec![shell, pid(0), pid(1), child]
}

fn send(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

fn files(scene: &Scene) -> usize {
    scene.dir().read_dir().unwrap().count()
}

#[track_caller]
fn await_nothing_left(scene: &Scene, pids: &[u32]) {
    eventually("no process is left", || {
        pids.iter().all(|pid| stat(*pid).is_none())
    });
    eventually("no file is left", || files(scene) == 0);
}

#[test]
fn a_host_is_ready_when_started_and_gone_when_dropped() {
    let scene = Scene::empty();
    // The thread that starts a host need not last.
    let host = std::thread::scope(|scope| scope.spawn(|| start(scene.dir(), 2)).join().unwrap());
    for worker in 0..2 {
        assert_eq!(
            ask(&host, worker, "").ok(),
            host.worker_pid(worker).unwrap()
        );
    }
    assert_fails(host.kill_worker(2), ErrorKind::NotFound, "no worker 2");

    let pids = processes(&host);
    send(pids[1], Signal::SIGSTOP);
    drop(host);
    assert_eq!(files(&scene), 0);
    assert!(pids[..3].iter().all(|pid| stat(*pid).is_none()));
    await_nothing_left(&scene, &pids);
}

#[test]
fn a_worker_is_replaced_however_often_it_is_killed_or_dies_in_a_task() -> Outcome {
    let scene = Scene::empty();
    let host = start(scene.dir(), 2);
    let bystander = host.worker_pid(1)?;

    for _ in 0..20 {
        host.kill_worker(0)?;
        host.wait_ready(PATIENCE)?;
    }
    for _ in 0..20 {
        let before = host.worker_pid(0)?;
        assert_fails(ask(&host, 0, "die"), ErrorKind::WorkerDied, "");
        eventually("it is replaced", || host.worker_pid(0).unwrap() != before);
        host.wait_ready(PATIENCE)?;
        host.check()?;
    }

    assert_eq!(Some(ask(&host, 0, "")?), host.worker_pid(0)?);
    assert_eq!(host.worker_pid(1)?, bystander);
    Ok(())
}

#[test]
fn a_host_that_cannot_start_says_why_and_leaves_nothing() {
    let scene = Scene::empty();
    let start = |command, workers| builder(scene.dir(), command, workers).start(PATIENCE);

    let missing = start(Command::new("/no/such/program"), 2);
    assert_fails(missing, ErrorKind::NotFound, "/no/such/program");
    assert_fails(
        start(Command::new("false"), 2),
        ErrorKind::WorkerDied,
        "status: 1",
    );
    assert_fails(
        start(command(work), u32::MAX),
        ErrorKind::InvalidInput,
        "64 slots",
    );

    let open = builder(scene.dir(), command(work), 1).listen("127.0.0.1:0", Credentials::new());
    assert_fails(open.start(PATIENCE), ErrorKind::InvalidInput, "token");

    let nowhere = builder(scene.dir(), command(work), 1).mailbox_dir(scene.dir().join("a/b"));
    assert_fails(nowhere.start(PATIENCE), ErrorKind::NotFound, "a/b");

    let mut sleeper = Command::new("sleep");
    sleeper.arg("600");
    let silent = builder(scene.dir(), sleeper, 1).start(Duration::from_millis(50));
    assert_fails(silent, ErrorKind::TimedOut, "worker 0 to attach");
    assert_eq!(files(&scene), 0);
}

#[test]
fn a_host_that_could_not_be_cleaned_up_after_a_kill_does_not_start() {
    if !privileged() {
        return;
    }
    let scene = Scene::empty();
    let bare = scene.spawn_in(&[Namespace::Mount], |me| {
        let hide = |path| {
            mount(
                Some("/dev/null"),
                path,
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )
        };
        let start = || builder(me.dir(), command(work), 0).start(PATIENCE);

        hide("/bin/rm")?;
        assert_fails(start(), ErrorKind::Unsupported, "finds no `rm`");
        hide("/bin/sh")?;
        assert_fails(start(), ErrorKind::Denied, "/bin/sh");
        Ok(())
    });
    bare.join();
    assert_eq!(files(&scene), 0);
}

#[test]
fn a_worker_that_starts_a_host_instead_of_attaching_is_refused() {
    let scene = Scene::empty();
    let forgetful = command(|| {
        let nested = LocalHost::builder(Command::new("true"), 0).spawn();
        assert_fails(nested, ErrorKind::InvalidInput, "attach as a worker first");
        std::process::exit(7)
    });
    let started = builder(scene.dir(), forgetful, 1).start(PATIENCE);
    assert_fails(started, ErrorKind::WorkerDied, "status: 7");
}

#[test]
fn a_worker_that_always_dies_is_reported_and_paced_until_it_is_mended() -> Outcome {
    let scene = Scene::empty();
    let notes = Scene::empty();
    let mut flaky = command(|| {
        if Path::new("mended").exists() {
            return work();
        }
        std::fs::write(std::process::id().to_string(), "")?;
        let _worker = Worker::attach()?;
        std::process::exit(5)
    });
    flaky.current_dir(notes.dir());

    let began = Instant::now();
    let host = builder(scene.dir(), flaky, 1).spawn()?;
    eventually("it is reported", || host.check().is_err());
    assert_fails(host.check(), ErrorKind::WorkerDied, "status: 5");
    let starts = files(&notes) as u32;
    assert!(starts >= 5 && began.elapsed() >= Duration::from_millis(25) * (1 << (starts - 2)));

    std::fs::write(notes.dir().join("mended"), "")?;
    eventually("it works", || {
        ask(&host, 0, "").is_ok() && host.check().is_ok()
    });
    Ok(())
}

#[test]
fn a_stopped_writer_comes_back_at_its_address_with_its_credentials() -> Outcome {
    let scene = Scene::empty();
    let credentials = Credentials::new().token(b"a token for this one test")?;
    let host = builder(scene.dir(), command(work), 1)
        .listen("127.0.0.1:0", credentials.clone())
        .start(PATIENCE)?;
    let ask_with = |credentials: &Credentials| {
        let coordinator = Coordinator::builder().credentials(credentials.clone());
        ask_through(&coordinator.build()?, &host, 0, "")
    };
    let pid = ask_with(&credentials)?;

    host.stop_writer()?;
    assert_fails(ask_with(&credentials), ErrorKind::Unreachable, "");

    host.restart_writer()?;
    assert_eq!(ask_with(&credentials)?, pid);
    let guess = Credentials::new().token(b"a token for some other test")?;
    assert_fails(ask_with(&guess), ErrorKind::Denied, "");

    Store::remove(host.store().path())?;
    eventually("the writer's end is reported", || {
        host.check().is_err_and(|e| e.kind() == ErrorKind::Removed)
    });
    Ok(())
}

#[test]
fn closing_lets_workers_exit_and_kills_those_that_do_not() -> Outcome {
    let scene = Scene::empty();
    let notes = Scene::empty();
    let mut tidy = command(|| {
        work()?;
        Ok(std::fs::write(std::process::id().to_string(), "")?)
    });
    tidy.current_dir(notes.dir());
    builder(scene.dir(), tidy, 2)
        .start(PATIENCE)?
        .close(PATIENCE)?;
    assert_eq!((files(&scene), files(&notes)), (0, 2));

    let host = start(scene.dir(), 2);
    let pids = processes(&host);
    send(pids[2], Signal::SIGSTOP);
    assert_fails(
        host.close(Duration::from_millis(200)),
        ErrorKind::TimedOut,
        "",
    );
    drop(host);
    await_nothing_left(&scene, &pids);
    Ok(())
}

fn own_a_host(me: &Child) -> Outcome {
    let host = start(me.dir(), 2);
    me.send(&processes(&host));
    me.pause();
    Ok(())
}

#[test]
fn nothing_outlives_an_owner_that_is_killed() {
    let scene = Scene::empty();
    let owner = scene.spawn(own_a_host);
    let pids: Vec<u32> = owner.recv();
    owner.paused();

    // As a service manager does, before it resorts to SIGKILL.
    send(pids[0], Signal::SIGTERM);
    send(pids[1], Signal::SIGSTOP);
    owner.kill();
    await_nothing_left(&scene, &pids);
}

#[test]
fn a_killed_owners_socket_goes_wherever_it_is_unless_a_successor_has_its_path() -> Outcome {
    for has_successor in [false, true] {
        let scene = Scene::empty();
        let owner = scene.spawn(|me| {
            let socket = me.dir().join("socket").display().to_string();
            let builder = builder(me.dir(), command(work), 0).listen(socket, Credentials::new());
            let _host = builder.start(PATIENCE)?;
            me.pause();
            Ok(())
        });
        owner.paused();

        let socket = scene.dir().join("socket");
        if has_successor {
            // The times of files go by the kernel's ticks.
            std::thread::sleep(Duration::from_millis(25));
            std::fs::remove_file(&socket)?;
            UnixListener::bind(&socket)?;
        }
        owner.kill();
        eventually("its files go", || files(&scene) <= has_successor.into());
        assert_eq!(socket.exists(), has_successor);
    }
    Ok(())
}

#[test]
fn a_builder_prints_neither_the_arguments_nor_the_environment_of_its_workers() {
    let mut command = Command::new("engine");
    command.arg("--password=secret").env("TOKEN", "secret");
    assert_eq!(
        format!("{:?}", LocalHost::builder(command, 4)),
        r#"LocalHostBuilder { program: "engine", workers: 4, .. }"#
    );
}

#[test]
fn nothing_outlives_an_owner_that_is_killed_while_it_starts() {
    let scene = Scene::empty();
    for _ in 0..10 {
        let owner = scene.spawn(own_a_host);
        eventually("it makes a directory", || files(&scene) > 0);
        owner.kill();
        await_nothing_left(&scene, &[]);
    }
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_neither_ends_nor_prolongs_its_parents_host() {
    let scene = Scene::empty();
    let owner = scene.spawn(|me| {
        for ignored in [Signal::SIGUSR2, Signal::SIGCHLD] {
            // SAFETY: ignoring a signal runs no handler.
            unsafe { signal(ignored, SigHandler::SigIgn) }?;
        }
        let host = start(me.dir(), 2);

        for drops_it in [true, false] {
            // SAFETY: the children use only the allocator, which glibc keeps sound across a fork.
            if let ForkResult::Child = unsafe { nix::unistd::fork() }? {
                assert_fails(host.kill_worker(0), ErrorKind::Forked, "fork");
                if drops_it {
                    drop(host);
                    me.send("dropped");
                }
                loop {
                    std::thread::sleep(PATIENCE);
                }
            }
        }

        me.recv::<()>();
        host.kill_worker(0)?;
        host.wait_ready(PATIENCE)?;
        me.send(&processes(&host));
        me.pause();
        Ok(())
    });

    assert_eq!(owner.recv::<String>(), "dropped");
    owner.send(&());
    let pids: Vec<u32> = owner.recv();
    owner.paused();
    owner.kill();
    await_nothing_left(&scene, &pids);
}

#[test]
fn the_next_host_clears_away_one_that_was_killed_with_its_shell() {
    let scene = Scene::empty();
    let survivor = start(scene.dir(), 1);
    let owner = scene.spawn(own_a_host);
    let pids: Vec<u32> = owner.recv();
    owner.paused();

    send(pids[0], Signal::SIGKILL);
    send(pids[3], Signal::SIGKILL);
    owner.kill();
    eventually("the workers die", || {
        pids.iter().all(|pid| stat(*pid).is_none())
    });
    assert_eq!(files(&scene), 4);

    eventually("only the living host's files are left", || {
        drop(start(scene.dir(), 0));
        files(&scene) == 2
    });
    ask(&survivor, 0, "").unwrap();
}
