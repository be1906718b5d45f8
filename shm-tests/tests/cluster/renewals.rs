//! Certificates that are renewed, that expire, and that were saved by hand.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;

use plancast::{Credentials, Server, ServerHandle, Service};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, HandshakeKind, RootCertStore};

use crate::credentials::{issue, mutual_tls};
use crate::prelude::*;

/// A server on a thread of this process, so that the test can reload its credentials.
struct LocalWriter {
    address: String,
    handle: ServerHandle,
    thread: Option<std::thread::JoinHandle<plancast::Result<()>>>,
}

impl LocalWriter {
    fn start(scene: &Scene, credentials: Credentials) -> Self {
        let service = Service::builder().build(&scene.store()).unwrap();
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
fn a_reload_changes_certificates_for_new_connections_alone() -> Outcome {
    let scene = Scene::new();
    let setup = mutual_tls(scene.dir());
    let writers = setup.writers.load();
    let clients = setup.coordinator.load();
    let writer = LocalWriter::start(&scene, writers.clone());
    let connected_before = writer.connect(&clients)?;

    // A new authority and new certificates, in the same files.
    issue(scene.dir(), "ours");
    writer.connect(&clients)?;
    writers.reload()?;
    assert_fails(writer.connect(&clients), ErrorKind::Denied, "certificate");
    writer.reach(&connected_before)?;
    clients.reload()?;
    writer.connect(&clients)?;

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
    let writers = mutual_tls(scene.dir()).writers.load().token(b"a token")?;
    issue(scene.dir(), "theirs");
    let writer = LocalWriter::start(&scene, writers);

    for save in SAVED_FORMS {
        // Two files joined, of which it is the second that counts.
        let bundle = ["theirs-authority.crt", "ours-authority.crt"].map(|name| read(&file(name)));
        std::fs::write(file("ca"), bundle.map(|text| save(&text)).concat())?;
        std::fs::write(file("crt"), save(&read(&file("ours-client.crt"))))?;
        std::fs::write(file("key"), save(&read(&file("ours-client.key"))))?;
        std::fs::write(file("token"), save("a token\n"))?;

        let trusting = Credentials::new().trust_file(file("ca"))?;
        writer.connect(&trusting.clone().identity_files(file("crt"), file("key"))?)?;
        writer.connect(&trusting.token_file(file("token"))?)?;
    }
    Ok(())
}
