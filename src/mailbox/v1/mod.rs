//! Format 1: a file for each pair of producer and consumer. Older releases know no other.

mod layout;
mod reader;
#[cfg(test)]
pub(super) mod tests;
mod writer;

pub(super) use layout::{VERSION, end_marker};
pub(super) use reader::PartitionReader;
pub(super) use reader::check_len;
pub(super) use writer::PartitionWriter;
