//! Credentials that are renewed, withdrawn or expire, and files that were saved by hand.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use plancast::{Credentials, HostState, Server, ServerHandle, Service};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, HandshakeKind, RootCertStore};

use crate::credentials::{issue, issue_expiring, mutual_tls, write_private};
use crate::prelude::*;

/// A server on a thread of this process, so that the test can reload its credentials.
struct LocalWriter {
    address: String,
    handle: ServerHandle,
    thread: Option<std::thread::JoinHandle<plancast::Result<()>>>,
}

impl LocalWriter {
    fn start(scene: &Scene, credentials: Credentials) -> Self {
        let service = Service::builder().mailbox_dir(scene.dir().join("mail"));
        let service = service.build(&scene.store()).unwrap();
        let builder = Server::builder().credentials(credentials);
        let server = builder.bind(service, "127.0.0.1:0").unwrap();
        Self {
            address: server.address().into(),
            handle: server.handle(),
            thread: Some(std::thread::spawn(move || server.run())),
        }
    }

    /// Publishes a round that lasts no longer than the call.
    fn reach(&self, coordinator: &Coordinator) -> plancast::Result<()> {
        let key = coordinator.key(1, fastrand::u64(..), 0);
        let round = Round::new(key).readers(coordinator.host(&self.address)?, Keep::claims(1));
        let query = coordinator.dispatch(&plan(&[]), round, PATIENCE)?;
        query.wait_published(PATIENCE)
    }

    /// Starts a query whose one task is the test's to end.
    fn hold(
        &self,
        coordinator: &Coordinator,
        inbox: &mut plancast::Inbox,
    ) -> (Query, plancast::Task) {
        let host = coordinator.host(&self.address).unwrap();
        let round = Round::new(coordinator.key(2, 1, 0)).place(FIRST, host, [0]);
        let query = coordinator.dispatch(&plan(&[]), round, PATIENCE).unwrap();
        (query, inbox.next(PATIENCE).unwrap())
    }

    /// Ends a query that was open when its connection lapsed. It must succeed, and then the
    /// connection must close.
    fn assert_closes_after(
        &self,
        coordinator: &Coordinator,
        (query, task): (Query, plancast::Task),
    ) {
        task.succeed(b"all rows").unwrap();
        assert_eq!(returned(query.wait().unwrap()), ["all rows"]);

        let host = coordinator.host(&self.address).unwrap();
        eventually("the connection is closed", || {
            !matches!(
                coordinator.host_info(host).unwrap().state,
                HostState::Connected
            )
        });
    }

    fn connect(&self, credentials: &Credentials) -> plancast::Result<Coordinator> {
        let builder = Coordinator::builder().credentials(credentials.clone());
        let coordinator = builder.build()?;
        self.reach(&coordinator)?;
        Ok(coordinator)
    }
}

impl Drop for LocalWriter {
    fn drop(&mut self) {
        self.handle.stop();
        self.thread.take().unwrap().join().unwrap().unwrap();
    }
}

#[test]
fn a_connection_whose_token_is_withdrawn_finishes_its_queries_and_starts_none() -> Outcome {
    let scene = Scene::new();
    let file = scene.dir().join("token");
    write_private(&file, "the token before the change");
    let writers = Credentials::new().token_file(&file)?;
    let writer = LocalWriter::start(&scene, writers.clone());
    let coordinator = writer.connect(&Credentials::new().token_file(&file)?)?;
    let open = writer.hold(&coordinator, &mut scene.store().inbox(0)?);

    write_private(&file, "the token after the change");
    writers.reload()?;
    assert_fails(writer.reach(&coordinator), ErrorKind::Denied, "withdrawn");

    writer.assert_closes_after(&coordinator, open);
    assert_fails(writer.reach(&coordinator), ErrorKind::Denied, "same token");
    Ok(())
}

#[test]
fn a_coordinator_that_follows_a_change_of_token_keeps_its_connection_and_is_never_refused()
-> Outcome {
    for builder in [Coordinator::builder(), Coordinator::builder().threadless()] {
        let scene = Scene::new();
        let file = scene.dir().join("token");
        write_private(&file, "the token before the change");
        let writers = Credentials::new().token_file(&file)?;
        let clients = Credentials::new().token_file(&file)?;
        let writer = LocalWriter::start(&scene, writers.clone());
        let coordinator = builder.credentials(clients.clone()).build()?;
        writer.reach(&coordinator)?;
        let (query, task) = writer.hold(&coordinator, &mut scene.store().inbox(0)?);

        write_private(&file, "the token after the change");
        writers.reload()?;
        clients.reload()?;
        writer.reach(&coordinator)?;

        task.succeed(b"all rows")?;
        assert_eq!(returned(query.wait()?), ["all rows"]);
    }
    Ok(())
}

/// Here the passing of time is the input: the writer looks at its connections twice a second.
#[test]
fn a_consumer_whose_token_is_withdrawn_reads_on_in_its_query_and_is_then_shut_out() -> Outcome {
    let scene = Scene::new();
    let file = scene.dir().join("token");
    write_private(&file, "the token before the change");
    let followed = Credentials::new().token_file(&file)?;
    let writer = LocalWriter::start(&scene, followed.clone());
    let coordinator = writer.connect(&followed)?;
    let host = coordinator.host(&writer.address)?;
    let fetcher = plancast::Fetcher::new(Credentials::new().token_file(&file)?);

    let mut inbox = scene.store().inbox(0)?;
    let mut produce = || -> plancast::Result<_> {
        let round = Round::new(coordinator.key(2, fastrand::u64(..), 0)).staged();
        let round = round.place(FIRST, host, [0]).place_in_coordinator(SECOND);
        let query = coordinator.dispatch(&chain(&[&[], &[]]), round, PATIENCE)?;
        let producer = inbox.next(PATIENCE)?;
        let mut output = producer.output(SECOND)?;
        output.write(0, b"a row")?;
        output.commit()?;
        producer.succeed(b"")?;
        Ok((query.next_local(PATIENCE)?.unwrap(), query))
    };
    let read = |task: &plancast::LocalTask| -> plancast::Result<()> {
        let mut batches = fetcher.open(&task.inputs(FIRST)?[0])?;
        assert!(batches.next_batch()?.is_some());
        Ok(())
    };

    let open = produce()?;
    read(&open.0)?;
    write_private(&file, "the token after the change");
    followed.reload()?;
    std::thread::sleep(Duration::from_millis(1500));
    read(&open.0)?;

    drop(open);
    eventually("the consumer is refused", || {
        let refusal = read(&produce().unwrap().0).err();
        refusal.is_some_and(|error| error.to_string().contains("same token"))
    });
    Ok(())
}

/// Here the passing of time is the input.
fn outlive_the_certificate_of(role: &str) -> Outcome {
    let scene = Scene::new();
    let setup = mutual_tls(scene.dir());
    let expiry = SystemTime::now() + Duration::from_secs(4);
    issue_expiring(scene.dir(), "ours", Some((role, expiry)));
    let writer = LocalWriter::start(&scene, setup.writers.load());
    let coordinator = writer.connect(&setup.coordinator.load())?;
    let open = writer.hold(&coordinator, &mut scene.store().inbox(0)?);

    // A certificate names whole seconds, and is valid through its last.
    let last_second = expiry.duration_since(SystemTime::UNIX_EPOCH)?.as_secs();
    let lapse = SystemTime::UNIX_EPOCH + Duration::from_secs(last_second + 1);
    std::thread::sleep(lapse.duration_since(SystemTime::now())?);
    let words = format!("the {role}'s certificate is no longer accepted");
    assert_fails(writer.reach(&coordinator), ErrorKind::Denied, &words);

    writer.assert_closes_after(&coordinator, open);
    Ok(())
}

#[test]
fn a_connection_whose_clients_certificate_expires_finishes_its_queries_and_starts_none() -> Outcome
{
    outlive_the_certificate_of("client")
}

#[test]
fn a_connection_whose_writers_certificate_expires_finishes_its_queries_and_starts_none() -> Outcome
{
    outlive_the_certificate_of("writer")
}

#[test]
fn a_reload_that_changes_the_authority_refuses_open_connections_until_they_follow() -> Outcome {
    let scene = Scene::new();
    let setup = mutual_tls(scene.dir());
    let writers = setup.writers.load();
    let clients = setup.coordinator.load();
    let writer = LocalWriter::start(&scene, writers.clone());
    let connected_before = writer.connect(&clients)?;
    let (query, task) = writer.hold(&connected_before, &mut scene.store().inbox(0)?);

    // A new authority and new certificates, in the same files.
    issue(scene.dir(), "ours");
    writer.connect(&clients)?;
    writers.reload()?;
    assert_fails(writer.connect(&clients), ErrorKind::Denied, "certificate");
    assert_fails(
        writer.reach(&connected_before),
        ErrorKind::Denied,
        "certificate",
    );

    clients.reload()?;
    writer.connect(&clients)?;
    writer.reach(&connected_before)?;
    task.succeed(b"")?;
    query.wait()?;

    // In the middle of the next renewal, the key is not the certificate's.
    let key = scene.dir().join("ours-writer.key");
    std::fs::copy(scene.dir().join("ours-client.key"), key)?;
    assert_fails(writers.reload(), ErrorKind::InvalidInput, "ours-writer.key");
    writer.connect(&clients)?;
    Ok(())
}

/// A resumed session would skip the check of the certificate, which may have expired meanwhile.
#[test]
fn a_client_that_would_resume_its_session_must_show_its_certificate_again() -> Outcome {
    let scene = Scene::new();
    let writer = LocalWriter::start(&scene, mutual_tls(scene.dir()).writers.load());

    let file = |name: &str| scene.dir().join(name);
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(file("ours-authority.crt"))?)?;
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_client_auth_cert(
            vec![CertificateDer::from_pem_file(file("ours-client.crt"))?],
            PrivateKeyDer::from_pem_file(file("ours-client.key"))?,
        )?;
    let config = Arc::new(config);

    for _ in 0..2 {
        let mut session = ClientConnection::new(config.clone(), "127.0.0.1".try_into()?)?;
        let mut socket = TcpStream::connect(&writer.address)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut stream = rustls::Stream::new(&mut session, &mut socket);

        stream.write_all(&[&b"plancast\x01"[..], &[0; 16 + 32]].concat())?;
        let mut answers = [0; 25 + 33];
        stream.read_exact(&mut answers)?;
        assert_eq!(answers[25], 1, "the client was not let in");
        assert_eq!(session.handshake_kind(), Some(HandshakeKind::Full));
    }
    Ok(())
}

/// The tests turn on rustls's TLS 1.2, as any other crate of a program can.
#[test]
fn a_client_that_offers_only_tls_1_2_is_refused() -> Outcome {
    let scene = Scene::new();
    let writer = LocalWriter::start(&scene, mutual_tls(scene.dir()).writers.load());

    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(
        scene.dir().join("ours-authority.crt"),
    )?)?;
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS12])?
        .with_root_certificates(roots)
        .with_no_client_auth();

    let mut session = ClientConnection::new(Arc::new(config), "127.0.0.1".try_into()?)?;
    let mut socket = TcpStream::connect(&writer.address)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let refusal = session.complete_io(&mut socket).unwrap_err();
    assert!(refusal.to_string().contains("ProtocolVersion"), "{refusal}");
    Ok(())
}

/// Ways in which editors, shells and pasting save a text.
const SAVED_FORMS: [fn(&str) -> Vec<u8>; 7] = [
    |text| text.replace('\n', "\r\n").into(),
    |text| format!("\u{feff}{text}").into(),
    |text| text.trim_end().into(),
    |text| format!("\n  {}", text.replace('\n', " \n\t")).into(),
    |text| utf16(text).flat_map(u16::to_le_bytes).collect(),
    |text| utf16(text).flat_map(u16::to_be_bytes).collect(),
    |text| text.replace('\n', "\r").into(),
];

fn utf16(text: &str) -> impl Iterator<Item = u16> {
    [0xfeff].into_iter().chain(text.encode_utf16())
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap()
}

#[test]
fn pem_and_token_files_work_however_they_were_saved() -> Outcome {
    let scene = Scene::new();
    let file = |name: &str| scene.dir().join(name);
    let mutual_tls_writer = mutual_tls(scene.dir()).writers.load();
    let writers = mutual_tls_writer.clone().token(b"the cluster's token")?;
    issue(scene.dir(), "theirs");
    let by_certificate = LocalWriter::start(&scene, mutual_tls_writer);
    let second = Scene::new();
    let by_token = LocalWriter::start(&second, writers);

    for save in SAVED_FORMS {
        // Two files joined, of which it is the second that counts.
        let bundle = ["theirs-authority.crt", "ours-authority.crt"].map(|name| read(&file(name)));
        std::fs::write(file("ca"), bundle.map(|text| save(&text)).concat())?;
        std::fs::write(file("crt"), save(&read(&file("ours-client.crt"))))?;
        write_private(&file("key"), save(&read(&file("ours-client.key"))));
        write_private(&file("token"), save("the cluster's token\n"));

        let trusting = Credentials::new().trust_file(file("ca"))?;
        by_certificate.connect(&trusting.clone().identity_files(file("crt"), file("key"))?)?;
        by_token.connect(&trusting.token_file(file("token"))?)?;
    }
    Ok(())
}
