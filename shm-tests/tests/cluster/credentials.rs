//! Tokens, TLS, and clients that show neither.

use std::fs::Permissions;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::unistd::{Uid, setuid};
use plancast::{Credentials, Server, Service};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::prelude::*;
use crate::wire::last_words;

/// A user who is neither the test's nor root.
const STRANGER: u32 = 4242;

pub fn write_private(path: &Path, content: impl AsRef<[u8]>) {
    std::fs::write(path, content).unwrap();
    std::fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

/// Makes an authority, and certificates from it for a writer at 127.0.0.1 and for a client.
pub fn issue(dir: &Path, name: &str) -> [Option<PathBuf>; 3] {
    issue_expiring(dir, name, None)
}

/// The same, but the certificate of one role, "writer" or "client", expires at a given time.
pub fn issue_expiring(
    dir: &Path,
    name: &str,
    expiry: Option<(&str, SystemTime)>,
) -> [Option<PathBuf>; 3] {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();

    let save = |role: &str, certificate: String, key: String| {
        let path = dir.join(format!("{name}-{role}"));
        std::fs::write(path.with_extension("crt"), certificate).unwrap();
        write_private(&path.with_extension("key"), key);
        Some(path)
    };

    let [writer, client] =
        [("writer", "127.0.0.1"), ("client", "client.test")].map(|(role, subject)| {
            let key = KeyPair::generate().unwrap();
            let mut params = CertificateParams::new([subject.into()]).unwrap();
            if let Some((_, at)) = expiry.filter(|(expiring, _)| *expiring == role) {
                params.not_after = at.into();
            }
            save(
                role,
                params.signed_by(&key, &authority).unwrap().pem(),
                key.serialize_pem(),
            )
        });
    [
        save("authority", authority.pem(), String::new()),
        writer,
        client,
    ]
}

/// Certificates on both sides, and no token.
pub fn mutual_tls(dir: &Path) -> Setup {
    let [trust, writer, client] = issue(dir, "ours");
    let client = Secrets {
        token: None,
        identity: client,
        trust: trust.clone(),
    };
    let writers = Secrets {
        token: None,
        identity: writer,
        trust,
    };
    Setup {
        writers,
        coordinator: client.clone(),
        workers: client,
        ..Setup::default()
    }
}

fn probe_with(site: &Site, secrets: Secrets) -> plancast::Result<plancast::Outcomes> {
    let setup = Setup {
        coordinator: secrets,
        ..Setup::default()
    };
    probe(&coordinator(&setup), &site.address)
}

#[test]
fn a_wrong_token_is_refused_before_anything_is_read() -> Outcome {
    let cluster = Cluster::new(&[1]);
    assert_fails(
        probe_with(&cluster[0], Secrets::token("a guess at the token")),
        ErrorKind::Denied,
        "same token",
    );
    assert_fails(
        probe_with(&cluster[0], Secrets::default()),
        ErrorKind::InvalidInput,
        "needs a token",
    );
    assert_eq!(cluster[0].vitals().bytes_received, 0);

    probe_with(&cluster[0], cluster.setup.coordinator.clone())?;
    Ok(())
}

#[test]
fn a_writer_of_another_version_is_not_taken_for_one_with_another_token() -> Outcome {
    let setup = Setup::default();
    for (greeting, version) in [(b"plancast\x00", 1), (b"plancast\x20", 3)] {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let coordinator = coordinator(&setup);
        let host = coordinator.host(&listener.local_addr()?.to_string())?;
        let round = Round::new(coordinator.key(1, 1, 0)).place(FIRST, host, [0]);
        let query = coordinator.dispatch(&plan(&[]), round, PATIENCE)?;

        // The zeroes are its nonce, a refusal, and no proof.
        let (mut socket, _) = listener.accept()?;
        socket.write_all(&[&greeting[..], &[0; 16 + 1 + 32]].concat())?;
        let cause = format!("writer speaks protocol version {version},");
        assert_fails(query.wait(), ErrorKind::WrongVersion, &cause);
    }
    Ok(())
}

#[test]
fn plans_outcomes_and_mailboxes_cross_tls_with_client_certificates() -> Outcome {
    let files = Scene::empty();
    let cluster = Cluster::with(mutual_tls(files.dir()), &[1, 1]);

    let large = cluster.start(
        &padded(&[Return(MIB)], &noise(3 * MIB)),
        cluster.everywhere(),
    );
    assert!(
        large
            .wait()?
            .tasks
            .iter()
            .all(|task| task.data == noise(MIB))
    );

    let shuffle = chain(&[&[Produce(1, 64)], &[Consume(0)]]);
    assert_eq!(cluster.run(&shuffle, cluster.relay(&[0, 1])), ["", "64"]);
    Ok(())
}

#[test]
fn tls_refuses_whoever_is_not_certified_in_either_direction() -> Outcome {
    let files = Scene::empty();
    let cluster = Cluster::with(mutual_tls(files.dir()), &[1]);
    let [other_authority, _, other_client] = issue(files.dir(), "theirs");

    let good = || cluster.setup.coordinator.clone();
    let refusals = [
        (
            Secrets {
                identity: other_client,
                ..good()
            },
            ErrorKind::Denied,
            "TLS",
        ),
        (
            Secrets {
                trust: other_authority,
                ..good()
            },
            ErrorKind::Denied,
            "certificate",
        ),
        (
            Secrets {
                trust: good().trust,
                ..Secrets::token("a guess at the token")
            },
            ErrorKind::Denied,
            "refused",
        ),
        (
            Secrets::token("a guess at the token"),
            ErrorKind::Protocol,
            "only one side uses TLS",
        ),
    ];

    for (secrets, kind, words) in refusals {
        assert_fails(probe_with(&cluster[0], secrets), kind, words);
    }
    assert_eq!(cluster[0].vitals().bytes_received, 0);

    probe_with(&cluster[0], good())?;
    Ok(())
}

#[test]
fn a_token_works_inside_tls_and_a_writer_without_tls_is_named_as_such() -> Outcome {
    let files = Scene::empty();
    let [trust, identity, _] = issue(files.dir(), "ours");
    let mut setup = Setup::default();
    setup.writers.identity = identity;
    setup.coordinator.trust = trust;
    let secured = Cluster::with(setup, &[1]);
    let plain = Cluster::new(&[0]);

    probe(&secured.coordinator, &secured[0].address)?;

    let mismatched = probe(&secured.coordinator, &plain[0].address);
    assert_fails(mismatched, ErrorKind::Unreachable, "TLS handshake");
    Ok(())
}

#[test]
fn a_writer_does_not_listen_on_tcp_without_credentials_or_in_the_open_without_tls() -> Outcome {
    let scene = Scene::new();
    let bind = |credentials, address| {
        let service = Service::builder().build(&scene.store())?;
        Server::builder()
            .credentials(credentials)
            .bind(service, address)
    };
    assert_fails(
        bind(Credentials::new(), "127.0.0.1:0"),
        ErrorKind::InvalidInput,
        "needs a token",
    );

    let token = Credentials::new().token(b"the cluster's token")?;
    assert_fails(
        bind(token, "192.0.2.1:0"),
        ErrorKind::InvalidInput,
        "beyond loopback",
    );
    Ok(())
}

#[test]
fn a_unix_socket_is_for_its_owner_and_needs_no_token() -> Outcome {
    let cluster = Cluster::with(Setup::unix(), &[1]);
    assert_eq!(
        std::fs::metadata(&cluster[0].address)?.mode() & 0o777,
        0o600
    );

    probe_with(&cluster[0], Secrets::default())?;
    Ok(())
}

#[test]
fn clients_that_never_authenticate_are_dropped_and_cost_next_to_nothing() -> Outcome {
    const CLIENTS: usize = 300;
    let cluster = Cluster::new(&[1]);

    // Each sends a part of the greeting, and no more.
    let mut clients = Vec::new();
    for number in 0..CLIENTS {
        let mut socket = TcpStream::connect(&cluster[0].address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&b"plancast"[..number % 8]).unwrap();
        clients.push(socket);
    }
    assert_eq!(cluster.run(&plan(&[Rank]), cluster.on(0, 0)), ["0/1"]);

    for socket in &clients {
        assert!(last_words(socket).is_empty());
    }
    let vitals = cluster[0].vitals();
    assert!(
        vitals.peers == 1 && vitals.peak_heap < CLIENTS * (8 << 10),
        "{vitals:?}"
    );
    Ok(())
}

#[test]
fn a_writer_with_a_token_and_an_authority_lets_nobody_in_without_the_token() -> Outcome {
    let files = Scene::empty();
    let mut setup = mutual_tls(files.dir());
    let certified = setup.coordinator.clone();
    setup.writers.token = Setup::default().writers.token;
    setup.coordinator.token = setup.writers.token.clone();
    setup.coordinator.identity = None;
    let cluster = Cluster::with(setup, &[1]);

    assert_fails(
        probe_with(&cluster[0], certified),
        ErrorKind::Denied,
        "same token",
    );
    assert_eq!(cluster[0].vitals().bytes_received, 0);
    probe(&cluster.coordinator, &cluster[0].address)?;
    Ok(())
}

#[test]
fn another_users_writer_on_a_unix_socket_gets_no_plan_unless_it_has_the_token() -> Outcome {
    const TOKEN: &str = "the token of the stranger";
    if !privileged() {
        return Ok(());
    }

    let scene = Scene::empty();
    let dir = scene.dir().join("stranger");
    std::fs::create_dir(&dir)?;
    chown(&dir, Some(STRANGER), None)?;
    std::fs::set_permissions(scene.dir(), Permissions::from_mode(0o711))?;
    let writer = scene.spawn(|me| {
        setuid(Uid::from_raw(STRANGER))?;
        nix::sys::prctl::set_dumpable(true)?;
        shm_tests::small_store().create(me.dir().join("stranger/store"))?;
        serve(me)
    });
    let setup = Setup {
        writers: Secrets::token(TOKEN),
        ..Setup::default()
    };
    writer.send(&(setup, dir.join("store"), dir.join("socket")));
    let address: String = writer.recv();

    let publish = |secrets: Secrets| {
        let coordinator = Coordinator::builder().credentials(secrets.load()).build()?;
        let round = Round::new(coordinator.key(1, 1, 0));
        let round = round.readers(coordinator.host(&address)?, Keep::lease());
        coordinator.dispatch(&plan(&[]), round, PATIENCE)?.wait()
    };
    for secrets in [Secrets::default(), Secrets::token("the cluster's token")] {
        assert_fails(publish(secrets), ErrorKind::Denied, "runs as user 4242");
    }
    writer.send(&Order::Report);
    assert_eq!(writer.recv::<Vitals>().bytes_received, 0);

    publish(Secrets::token(TOKEN))?;
    Ok(())
}

#[test]
fn a_proof_that_another_users_socket_passes_on_opens_no_writer_on_tcp() -> Outcome {
    if !privileged() {
        return Ok(());
    }
    let cluster = Cluster::new(&[1]);
    let scene = Scene::empty();
    chown(scene.dir(), Some(STRANGER), None)?;

    let forwarder = scene.spawn(|me| {
        setuid(Uid::from_raw(STRANGER))?;
        let mut writer = TcpStream::connect(me.recv::<String>())?;
        let listener = UnixListener::bind(me.dir().join("socket"))?;
        me.send(&());
        let (mut client, _) = listener.accept()?;

        // The four messages of the handshake, of which the last begins with the verdict.
        let mut message = [0; 33];
        for (question, answer) in [(25, 25), (32, 33)] {
            client.read_exact(&mut message[..question])?;
            writer.write_all(&message[..question])?;
            writer.read_exact(&mut message[..answer])?;
            client.write_all(&message[..answer])?;
        }
        me.send(&message[0]);
        Ok(())
    });
    forwarder.send(&cluster[0].address);
    forwarder.recv::<()>();

    let socket = scene.dir().join("socket").display().to_string();
    let refusal = probe(&coordinator(&cluster.setup), &socket);
    assert_fails(refusal, ErrorKind::Denied, "refused these credentials");
    assert_eq!(forwarder.recv::<u8>(), 0);
    Ok(())
}

#[test]
fn a_token_of_fewer_than_sixteen_bytes_is_refused_however_it_is_given() -> Outcome {
    let scene = Scene::empty();
    let file = scene.dir().join("token");
    let give = |token: &str| {
        write_private(&file, format!("{token}\r\n"));
        let none = Credentials::new;
        [
            none().token(token.as_bytes()),
            none().accept_token(token.as_bytes()),
            none().token_file(&file),
            none().accept_token_file(&file),
        ]
    };

    for refused in give("0123456789abcde") {
        assert_fails(refused, ErrorKind::InvalidInput, "openssl rand");
    }
    assert!(give("0123456789abcdef").iter().all(Result::is_ok));
    Ok(())
}

#[test]
fn a_token_or_key_file_that_others_can_read_or_write_is_refused() {
    fn read_both(dir: &Path) -> [plancast::Result<Credentials>; 2] {
        let [token, chain, key] =
            ["token", "ours-client.crt", "ours-client.key"].map(|it| dir.join(it));
        [
            Credentials::new().token_file(token),
            Credentials::new().identity_files(chain, key),
        ]
    }
    fn set_modes(dir: &Path, mode: u32) {
        for name in ["token", "ours-client.key"] {
            std::fs::set_permissions(dir.join(name), Permissions::from_mode(mode)).unwrap();
        }
    }
    fn set_owners(dir: &Path, user: u32) {
        for name in ["token", "ours-client.key"] {
            chown(dir.join(name), Some(user), None).unwrap();
        }
    }

    alone(&[], |me| {
        let dir = me.dir();
        issue(dir, "ours");
        write_private(&dir.join("token"), "the cluster's token");
        let assert_refused = |words| {
            for refused in read_both(dir) {
                assert_fails(refused, ErrorKind::Denied, words);
            }
        };

        for mode in [0o644, 0o604, 0o602, 0o660] {
            set_modes(dir, mode);
            assert_refused("chmod 600");
        }
        set_modes(dir, 0o400);
        assert!(read_both(dir).iter().all(Result::is_ok));

        // Only a file of root's may be open to its group.
        if Uid::effective().is_root() {
            set_modes(dir, 0o640);
            assert!(read_both(dir).iter().all(Result::is_ok));
            set_owners(dir, STRANGER);
            assert_refused("chown");
            std::fs::set_permissions(dir, Permissions::from_mode(0o711))?;
            setuid(Uid::from_raw(STRANGER))?;
        }
        set_modes(dir, 0o640);
        assert_refused("chmod 600");
        Ok(())
    });
}
