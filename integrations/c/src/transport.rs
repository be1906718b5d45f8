//! Carrying the protocol over the engine's own transport.

use std::ffi::c_void;
use std::io::{self, IoSlice};
use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use plancast::{Link, Peer, Result};

use crate::args::{Text, give, invalid, plancast_bytes};
use crate::coordinator::{HostObject, plancast_host};
use crate::service::{ServiceObject, plancast_service};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, Object, lock, plancast_handle};

/// One coordinator's conversation with a service. Releasing it cancels that coordinator's queries.
pub type plancast_peer = plancast_handle;

const EITHER_END: &str = "a link or peer";

struct PeerObject {
    service: Arc<ServiceObject>,
    peer: Peer,
}

impl Kind for PeerObject {
    const NAME: &'static str = "a peer";
}

impl Drop for PeerObject {
    fn drop(&mut self) {
        lock(&self.service.0).disconnect(self.peer);
    }
}

/// What is left of a caller's buffer, which need not be initialized.
struct Sink<'a>(&'a mut [MaybeUninit<u8>]);

impl io::Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(self.0.len());
        let (room, rest) = mem::take(&mut self.0).split_at_mut(len);
        for (place, byte) in room.iter_mut().zip(bytes) {
            place.write(*byte);
        }
        self.0 = rest;
        Ok(len)
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        pieces.iter().map(|piece| self.write(piece)).sum()
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn as_link<'a>(object: &'a Object, wanted: &str) -> Result<&'a Link> {
    let link = object
        .downcast_ref::<HostObject>()
        .and_then(|host| host.link.as_ref());
    link.ok_or_else(|| table::wrong_kind(wanted))
}

/// Starts a conversation with a coordinator's link.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_service_connect(
    service: plancast_service,
    peer: Option<&mut MaybeUninit<plancast_peer>>,
) -> plancast_status {
    call(|| {
        give(peer, || {
            let service = table::get::<ServiceObject>(service)?;
            let peer = lock(&service.0).connect();
            table::insert(PeerObject { service, peer })
        })
    })
}

/// Copies the next bytes that a link or peer has to send into `buffer`. Call it until `size` is 0.
/// Carry them to the other end in order and without loss, split however you like.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_transmit(
    handle: plancast_handle,
    buffer: *mut c_void,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> plancast_status {
    call(|| {
        let object = table::find(handle, EITHER_END)?;
        if buffer.is_null() || !(1..=isize::MAX as usize).contains(&capacity) {
            return Err(invalid("`buffer` needs room for at least one byte"));
        }

        // SAFETY: the header's contract. `MaybeUninit` claims nothing about what the bytes hold.
        let mut sink = Sink(unsafe { std::slice::from_raw_parts_mut(buffer.cast(), capacity) });
        give(size, || match object.downcast_ref() {
            Some(PeerObject { service, peer }) => lock(&service.0).transmit(*peer, &mut sink),
            None => as_link(&object, EITHER_END)?.transmit(&mut sink),
        })
    })
}

/// Gives a link or peer the next bytes from the other end. After PLANCAST_PROTOCOL or
/// PLANCAST_WRONG_VERSION a link has been reset; a peer has a refusal to transmit before its release.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_receive(
    handle: plancast_handle,
    bytes: plancast_bytes,
) -> plancast_status {
    call(|| {
        let object = table::find(handle, EITHER_END)?;
        let bytes = bytes.get("bytes")?;
        match object.downcast_ref() {
            Some(PeerObject { service, peer }) => lock(&service.0).receive(*peer, bytes),
            None => as_link(&object, EITHER_END)?.receive(bytes),
        }
    })
}

/// Says that a link's connection has ended. Its queries fail with PLANCAST_UNREACHABLE and `reason`,
/// and what it transmits next is for a new peer.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_link_reset(link: plancast_host, reason: Text) -> plancast_status {
    call(|| {
        as_link(&table::find(link, "a link")?, "a link")?.reset(&reason.lossy());
        Ok(())
    })
}
