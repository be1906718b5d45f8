//! Format 2: one file for all that a producer sends along an edge.
//!
//! The batches of a partition that is not empty form a *piece*. A piece is stored as one or more
//! *runs*, between those of other pieces.

mod as_v1;
mod index;
mod reader;
#[cfg(test)]
pub(super) mod tests;
mod writer;

pub(super) use as_v1::V1Stream;
#[cfg(feature = "net")]
pub(super) use index::RunCursor;
pub(super) use reader::PieceReader;
pub(super) use reader::{OutputFile, PieceBytes};
pub(super) use writer::OutputWriter;
