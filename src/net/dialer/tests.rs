use std::net::SocketAddr;

use rustix::event::{PollFd, Timespec, poll};
use socket2::{Socket, Type};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A listener whose queue one connection fills.
fn listen(at: &SockAddr) -> Socket {
    let listener = Socket::new(at.domain(), Type::STREAM, None).unwrap();
    listener.bind(at).unwrap();
    listener.listen(0).unwrap();
    listener
}

fn listen_on_loopback() -> Socket {
    listen(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
}

fn is_reached(listener: &Socket, within: Duration) -> bool {
    let within = Timespec::try_from(within).unwrap();
    poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&within)) == Ok(1)
}

fn fill(listener: &Socket) -> Socket {
    let at = listener.local_addr().unwrap();
    let client = Socket::new(at.domain(), Type::STREAM, None).unwrap();
    client.connect(&at).unwrap();
    assert!(is_reached(listener, TIMEOUT));
    client
}

fn dialer(address: &str, peer_timeout: Duration) -> Dialer {
    let credentials = Credentials::new().token(b"the test's own token").unwrap();
    let address = Address::parse(address).unwrap();
    Dialer::new(address, &credentials, Purpose::Dispatch, peer_timeout).unwrap()
}

/// A dialer for a name that leads to all of `listeners`.
fn dialer_of(listeners: &[Socket], peer_timeout: Duration) -> Dialer {
    let mut dialer = dialer("several.invalid:1", peer_timeout);
    let candidates = listeners.iter().map(|it| it.local_addr().unwrap());
    dialer.set_candidates(candidates.collect());
    dialer
}

impl Dialer {
    /// Dials until `check` or the dialer fails.
    fn wait(mut self, mut check: impl FnMut() -> Result<()>) -> Result<Stream> {
        let briefly = Timespec::try_from(Duration::from_millis(10)).unwrap();
        loop {
            if let Some(stream) = self.advance()? {
                return Ok(stream);
            }
            check()?;
            poll(&mut Vec::from_iter(self.poll_fd()), Some(&briefly)).unwrap();
        }
    }
}

#[test]
fn a_name_whose_first_address_is_silent_is_reached_at_its_second() {
    let listeners = [listen_on_loopback(), listen_on_loopback()];
    // With its queue full, it drops what comes, as a filter does.
    let _filler = fill(&listeners[0]);

    let ending = dialer_of(&listeners, Duration::from_millis(50)).wait(|| {
        if is_reached(&listeners[1], Duration::ZERO) {
            return Err(error!(Finished, "reached"));
        }
        Ok(())
    });
    assert_eq!(ending.err().unwrap().kind(), ErrorKind::Finished);
}

#[test]
fn a_peer_that_hangs_up_is_tried_again_but_one_that_answers_is_not() {
    let tries = |answer: &[u8]| {
        let listeners = [listen_on_loopback(), listen_on_loopback()];
        let mut tries = [0, 0];
        let ending = dialer_of(&listeners, TIMEOUT).wait(|| {
            for (listener, tries) in listeners.iter().zip(&mut tries) {
                if is_reached(listener, Duration::ZERO) {
                    listener.accept().unwrap().0.send(answer).unwrap();
                    *tries += 1;
                }
            }
            Ok(())
        });
        (tries, ending.err().unwrap().kind())
    };

    let (hung_up, kind) = tries(b"");
    assert!(hung_up.iter().all(|tries| *tries >= TRIES_PER_CANDIDATE));
    assert_eq!(kind, ErrorKind::Unreachable);
    assert_eq!(tries(b"HTTP/1.1 400"), ([1, 0], ErrorKind::Protocol));
}

#[test]
fn a_socket_with_a_full_queue_is_busy_rather_than_unreachable() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let listener = listen(&SockAddr::unix(&path).unwrap());
    let _filler = fill(&listener);

    let refusal = dialer(path.to_str().unwrap(), TIMEOUT).advance().err();
    assert_eq!(refusal.unwrap().kind(), ErrorKind::Busy);
}

#[test]
fn an_error_keeps_the_systems_own_as_its_source() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("absent");

    let error = dialer(path.to_str().unwrap(), TIMEOUT).advance().err();
    let error = error.unwrap();
    let source = std::error::Error::source(&error).unwrap();
    let source = source.downcast_ref::<std::io::Error>().unwrap();
    assert_eq!(source.kind(), std::io::ErrorKind::NotFound);
}
