//! Host names that move, and name servers that do not answer. Each scenario has a network, a hosts
//! file and a name server of its own.

use std::net::UdpSocket;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use plancast::{CoordinatorBuilder, Host, Key};
use shm_tests::{Child, Namespace, Process, small_store};

use crate::prelude::*;

const OWN_NETWORK: &[Namespace] = &[Namespace::Net, Namespace::Mount];
const MAX_LOOKUP_THREADS: usize = 16;

/// A hosts file, and behind it a name server that says nothing until it is told to.
struct Names {
    hosts: PathBuf,
    server: UdpSocket,
}

impl Names {
    fn install(me: &Child) -> Self {
        ip(std::process::id(), "link set lo up");
        let server = UdpSocket::bind("127.0.0.53:53").unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();

        // A lookup outlasts the patience of any test.
        let resolver = "nameserver 127.0.0.53\noptions timeout:30 attempts:5\n";
        for (name, text) in [
            ("hosts", ""),
            ("resolv.conf", resolver),
            ("nsswitch.conf", "hosts: files dns\n"),
        ] {
            std::fs::write(me.dir().join(name), text).unwrap();
            cover(&Path::new("/etc").join(name), &me.dir().join(name));
        }
        // A caching daemon would answer from outside the namespaces.
        cover(Path::new("/var/run/nscd"), me.dir());

        let hosts = me.dir().join("hosts");
        Self { hosts, server }
    }

    fn set(&self, hosts: &str) {
        std::fs::write(&self.hosts, hosts).unwrap();
    }

    fn await_question(&self) {
        self.server.peek(&mut [0; 512]).unwrap();
    }

    /// From now on, answers that no name exists.
    fn deny_all(self) {
        std::thread::spawn(move || {
            let mut message = [0; 512];
            while let Ok((len, asker)) = self.server.recv_from(&mut message) {
                // The question itself, with the flags of an answer of NXDOMAIN.
                message[2..4].copy_from_slice(&[0x81, 0x83]);
                self.server.send_to(&message[..len], asker).unwrap();
            }
        });
    }

    /// Hosts whose names were known when they were added, and are now the name server's to find.
    fn forgotten(&self, coordinator: &Coordinator, count: usize) -> Vec<Host> {
        let names: Vec<_> = (0..count).map(|n| format!("gone{n}.test")).collect();
        let lines = names.iter().map(|name| format!("127.0.0.9 {name}\n"));
        self.set(&lines.collect::<String>());

        let add = |name| coordinator.host(&format!("{name}:7000")).unwrap();
        let hosts = names.iter().map(add).collect();
        self.set("");
        hosts
    }
}

fn cover(target: &Path, with: &Path) {
    if target.exists() {
        mount(
            Some(with),
            target,
            None::<&str>,
            MsFlags::MS_BIND,
            None::<&str>,
        )
        .unwrap();
    }
}

fn builder() -> CoordinatorBuilder {
    Coordinator::builder().credentials(Setup::default().coordinator.load())
}

fn publish(coordinator: &Coordinator, host: Host) -> (Key, Query) {
    let key = coordinator.key(1, fastrand::u64(..), 0);
    let round = Round::new(key).readers(host, Keep::claims(1));
    let query = coordinator.dispatch(&plan(&[]), round, PATIENCE);
    (key, query.unwrap())
}

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

fn follow_a_swap(me: &Child, coordinator: &Coordinator) -> Outcome {
    let names = Names::install(me);
    let scene = Scene::empty();
    let stores = ["a", "b"].map(|name| scene.add_store(name, small_store()));
    let start_writer = |store: &Store, ip: &str| -> Process {
        let address = format!("{ip}:7000");
        let writer = scene.spawn(serve);
        writer.send(&(Setup::default(), store.path(), address));
        writer.recv::<String>();
        writer
    };

    names.set("127.0.0.2 a.test\n127.0.0.3 b.test\n");
    let hosts = [
        coordinator.host("a.test:7000")?,
        coordinator.host("b.test:7000")?,
    ];
    for [a, b] in [["127.0.0.2", "127.0.0.3"], ["127.0.0.3", "127.0.0.2"]] {
        names.set(&format!("{a} a.test\n{b} b.test\n"));
        let writers = [start_writer(&stores[0], a), start_writer(&stores[1], b)];

        for (host, store) in hosts.iter().zip(&stores) {
            // The first try can meet the end of the connection before.
            let (mut key, query) = publish(coordinator, *host);
            if query.wait().is_err() {
                let second = publish(coordinator, *host);
                key = second.0;
                second.1.wait()?;
            }
            store.reader()?.wait(key, Duration::ZERO)?;
        }
        writers.iter().for_each(Process::kill);
    }
    Ok(())
}

#[test]
fn hosts_that_swap_their_ip_addresses_each_get_their_own_rounds() {
    if privileged() {
        alone(OWN_NETWORK, |me| follow_a_swap(me, &builder().build()?));
        alone(OWN_NETWORK, |me| {
            follow_a_swap(me, &builder().threadless().build()?)
        });
    }
}

#[test]
fn a_cancel_ends_a_consumers_wait_for_a_silent_name_server() {
    if privileged() {
        alone(OWN_NETWORK, |me| {
            let names = Names::install(me);
            let mut cluster = Cluster::new(&[1, 1]);
            names.set("127.0.0.1 source.test\n");
            let by_name = cluster[0].address.replace("127.0.0.1", "source.test");
            cluster.sites[0].host = cluster.coordinator.host(&by_name)?;

            let plan = chain(&[&[Produce(1, 1)], &[Pause, Consume(0)]]);
            let query = cluster.start(&plan, cluster.relay(&[0, 1]));
            let consumer = &cluster[1].workers[0];
            consumer.paused();
            names.set("");
            consumer.proceed();
            names.await_question();

            query.cancel("it takes too long");
            consumer.stopped_by(ErrorKind::Cancelled, "it takes too long");
            Ok(())
        });
    }
}

#[test]
fn a_silent_name_server_delays_no_other_host_and_holds_few_threads() {
    if privileged() {
        alone(OWN_NETWORK, |me| {
            let names = Names::install(me);
            let cluster = Cluster::new(&[1]);
            let coordinator = &cluster.coordinator;
            let hosts = names.forgotten(coordinator, 3 * MAX_LOOKUP_THREADS);

            let threads_before = threads();
            let stuck: Vec<_> = hosts.iter().map(|it| publish(coordinator, *it).1).collect();
            names.await_question();
            probe(coordinator, &cluster[0].address)?;
            assert_eq!(threads(), threads_before + MAX_LOOKUP_THREADS);

            names.deny_all();
            for query in stuck {
                assert_fails(query.wait(), ErrorKind::Unreachable, "cannot resolve");
            }
            eventually("only the name server's thread is left", || {
                threads() == threads_before + 1
            });
            Ok(())
        });
    }
}

#[test]
fn a_threadless_coordinator_looks_names_up_in_its_caller_and_holds_up_no_other() {
    if privileged() {
        alone(OWN_NETWORK, |me| {
            let names = Names::install(me);
            let cluster = Cluster::new(&[1]);
            let coordinator = builder().threadless().build()?;
            let host = names.forgotten(&coordinator, 1)[0];

            let threads_before = threads();
            let (_, stuck) = publish(&coordinator, host);
            let caller = std::thread::spawn(move || stuck.wait());
            names.await_question();
            probe(&coordinator, &cluster[0].address)?;
            assert_eq!(threads(), threads_before + 1);

            names.deny_all();
            let ending = caller.join().unwrap();
            assert_fails(ending, ErrorKind::Unreachable, "cannot resolve");
            Ok(())
        });
    }
}

#[test]
fn with_lookup_threads_a_threadless_wait_keeps_its_deadline() {
    if privileged() {
        alone(OWN_NETWORK, |me| {
            let names = Names::install(me);
            let coordinator = builder().threadless().lookup_threads().build()?;
            let (_, stuck) = publish(&coordinator, names.forgotten(&coordinator, 1)[0]);
            names.await_question();
            assert!(!stuck.wait_done(BRIEFLY)?);
            Ok(())
        });
    }
}

#[test]
fn a_dial_that_is_given_its_writers_own_port_fails_and_leaves_that_port_free() {
    if privileged() {
        alone(OWN_NETWORK, |_| {
            ip(std::process::id(), "link set lo up");
            std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40000")?;

            let dial = probe(&builder().build()?, "127.0.0.1:40000");
            assert_fails(dial, ErrorKind::Unreachable, "is its writer running?");
            std::net::TcpListener::bind("127.0.0.1:40000")?;
            Ok(())
        });
    }
}

#[test]
fn a_writer_listens_at_the_first_address_of_its_name_that_its_machine_has() {
    if privileged() {
        alone(OWN_NETWORK, |me| {
            // The resolver sorts an address last only if there is no route to it.
            let names = Names::install(me);
            ip(std::process::id(), "address add 192.0.2.200/32 dev lo");
            ip(
                std::process::id(),
                "link add name near type veth peer name far",
            );
            ip(std::process::id(), "link set near up");
            ip(
                std::process::id(),
                "address add 2001:db8::1/64 dev near nodad",
            );
            names.set("2001:db8::2 both.test\n192.0.2.200 both.test\n");
            let mut found = std::net::ToSocketAddrs::to_socket_addrs("both.test:7000")?;
            assert!(found.next().unwrap().is_ipv6());

            let scene = Scene::new();
            let service = plancast::Service::builder().build(&scene.store())?;
            let builder = plancast::Server::builder().credentials(Setup::default().writers.load());
            assert_eq!(
                builder.bind(service, "both.test:7000")?.address(),
                "192.0.2.200:7000"
            );
            Ok(())
        });
    }
}

#[test]
fn a_fork_waits_for_a_lookup_but_not_for_a_silent_name_server() {
    /// How many threads were left as the fork happened.
    #[allow(unsafe_code)]
    fn threads_after_a_fork() -> usize {
        // SAFETY: the child only exits.
        match unsafe { nix::unistd::fork() }.unwrap() {
            // SAFETY: it takes no pointer.
            nix::unistd::ForkResult::Child => unsafe { libc::_exit(0) },
            nix::unistd::ForkResult::Parent { .. } => lookup_threads(),
        }
    }
    fn lookup_threads() -> usize {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
        names
            .filter(|name| name.starts_with("plancast-lookup"))
            .count()
    }

    if privileged() {
        alone(OWN_NETWORK, |me| {
            let names = Names::install(me);
            let coordinator = builder().build()?;
            let host = names.forgotten(&coordinator, 1)[0];

            let began = Instant::now();
            let (_, _stuck) = publish(&coordinator, host);
            names.await_question();
            assert_eq!(threads_after_a_fork(), 1);
            assert!(began.elapsed() >= Duration::from_secs(1));
            Ok(())
        });
    }
}

#[test]
fn a_coordinators_thread_takes_no_signals() {
    alone(&[], |_| {
        let _coordinator = builder().build()?;
        let own = std::process::id().to_string();
        let mut tasks = std::fs::read_dir("/proc/self/task")?.flatten();
        let thread = tasks.find(|task| task.file_name() != *own).unwrap().path();

        // The C library blocks every signal until a thread has started, which its name shows.
        let read = |name| std::fs::read_to_string(thread.join(name)).unwrap();
        eventually("the thread has started", || read("comm") == "plancast\n");
        let status = read("status");
        let blocked = status
            .lines()
            .find_map(|line| line.strip_prefix("SigBlk:\t"));
        let blocked = u64::from_str_radix(blocked.unwrap(), 16)?;
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGALRM] {
            assert_ne!(blocked & 1 << (signal - 1), 0);
        }
        Ok(())
    });
}
