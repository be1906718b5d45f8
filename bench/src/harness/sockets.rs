//! A connection per reader, as the socket baselines use it.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use anyhow::{Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub fn listen() -> Result<(TcpListener, SocketAddr)> {
    listen_on("127.0.0.1")
}

pub fn listen_on(ip: &str) -> Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind((ip, 0))?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

pub fn accept(listener: &TcpListener) -> Result<TcpStream> {
    without_delay(listener.accept()?.0)
}

pub fn connect(address: SocketAddr) -> Result<TcpStream> {
    without_delay(TcpStream::connect(address)?)
}

fn without_delay(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// What one socket has yet to take.
struct Unsent<'a, S> {
    socket: &'a S,
    bytes: &'a [u8],
    is_writable: bool,
}

/// Writes each non-blocking socket its message. A full one holds up no other.
pub fn scatter<'a, S: AsFd>(sockets: &[S], message: impl Fn(usize) -> &'a [u8]) -> Result<()>
where
    for<'s> &'s S: Write,
{
    let mut unsent: Vec<_> = sockets
        .iter()
        .enumerate()
        .map(|(index, socket)| Unsent {
            socket,
            bytes: message(index),
            is_writable: true,
        })
        .collect();

    loop {
        for each in unsent.iter_mut().filter(|each| each.is_writable) {
            match each.socket.write(each.bytes) {
                Ok(written) => each.bytes = &each.bytes[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
        }

        unsent.retain(|each| !each.bytes.is_empty());
        if unsent.is_empty() {
            return Ok(());
        }

        let mut waits: Vec<_> = unsent
            .iter()
            .map(|&Unsent { socket, .. }| PollFd::new(socket.as_fd(), PollFlags::POLLOUT))
            .collect();
        poll(&mut waits, PollTimeout::NONE)?;
        for (each, wait) in unsent.iter_mut().zip(waits) {
            each.is_writable = wait.any() != Some(false);
        }
    }
}

/// Waits for eight bytes, on a blocking or a non-blocking socket.
pub fn read_word<S: AsFd>(mut stream: &S) -> Result<u64>
where
    for<'s> &'s S: Read,
{
    let mut word = [0; 8];
    let mut filled = 0;
    while filled < word.len() {
        match stream.read(&mut word[filled..]) {
            Ok(0) => bail!("a connection was closed"),
            Ok(read) => filled += read,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                poll(
                    &mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)],
                    PollTimeout::NONE,
                )?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(u64::from_le_bytes(word))
}

/// Waits for a word from each.
pub fn sum_of_words<S: AsFd>(streams: &[S]) -> Result<u64>
where
    for<'s> &'s S: Read,
{
    let mut sum = 0_u64;
    for stream in streams {
        sum = sum.wrapping_add(read_word::<S>(stream)?);
    }
    Ok(sum)
}
