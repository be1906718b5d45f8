//! Tokens, TLS, and clients that show neither.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use plancast::{Credentials, Server, Service};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::prelude::*;
use crate::wire::last_words;

/// Makes an authority, and certificates from it for a writer at 127.0.0.1 and for a client.
pub fn issue(dir: &Path, name: &str) -> [Option<PathBuf>; 3] {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();

    let save = |role: &str, certificate: String, key: String| {
        let path = dir.join(format!("{name}-{role}"));
        std::fs::write(path.with_extension("crt"), certificate).unwrap();
        std::fs::write(path.with_extension("key"), key).unwrap();
        Some(path)
    };

    let [writer, client] =
        [("writer", "127.0.0.1"), ("client", "client.test")].map(|(role, subject)| {
            let key = KeyPair::generate().unwrap();
            let params = CertificateParams::new([subject.into()]);
            save(
                role,
                params.unwrap().signed_by(&key, &authority).unwrap().pem(),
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
        probe_with(&cluster[0], Secrets::token("a guess")),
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
                ..Secrets::token("x")
            },
            ErrorKind::Denied,
            "refused",
        ),
        (
            Secrets::token("x"),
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

    let token = Credentials::new().token(b"a token")?;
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
