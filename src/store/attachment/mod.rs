//! A handle's presence in the store, and what it does to entries through that.

mod attach;
#[allow(unsafe_code)]
mod bytes;
mod pin;
pub(super) mod prefetch;
mod presence;
mod publish;
mod window;

pub(super) use attach::{Pace, Purpose};
pub(super) use bytes::{Published, Span, Unpublished};
pub(super) use pin::Pin;
pub(crate) use presence::Attachment;
pub(super) use publish::Publisher;
pub(crate) use publish::Request;
#[cfg(feature = "dispatch")]
pub(super) use publish::check_unused;
