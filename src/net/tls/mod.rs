//! TLS 1.3, through rustls. None of its types are public, so it can be upgraded freely.

mod config;
mod pem;
mod session;

pub(super) use config::Certificates;
pub(super) use session::{PeerChain, TlsSession};
