//! The consumer's end of mailboxes that are on other hosts.

// Each uses only those before it.
mod stop;

mod download;

mod socket;

mod connection;

mod pool;

mod piece;

mod prefetch;

pub(super) use connection::Chunk;
pub(super) use download::Download;
pub(super) use piece::RemotePiece;
pub(super) use prefetch::{PieceKey, Prefetch, Route, keyed_pieces};
pub(super) use stop::Stop;
