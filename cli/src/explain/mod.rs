//! Reads the output of Greenplum's and Cloudberry's `EXPLAIN` into the shape that is dispatched.
//!
//! A file passes through these steps, none of which recurses:
//!
//! 1. [`frame`] takes psql's decoration off.
//! 2. [`scan`] finds the plans among whatever else was saved.
//! 3. [`text`] or [`json`] turns a plan into a flat list of nodes.
//! 4. [`slices`] cuts the nodes into a [`Statement`].
//! 5. [`crosscheck`] refuses a result that lacks something which is in the text.
//!
//! Of this crate it uses only `output`, so a fuzz target can include the two.

mod crosscheck;
mod error;
mod frame;
mod json;
mod model;
mod names;
mod node;
mod row;
mod scan;
mod slices;
mod staging;
mod text;

pub use error::Error;
pub use model::{Edge, Operator, Placement, SharedScan, Statement};
pub use staging::Group;

/// The largest input, in bytes.
pub const MAX_BYTES: usize = 32 << 20;

/// Returns the statements in `input`, of which there is at least one.
pub fn parse(input: &[u8]) -> Result<Vec<Statement>, Error> {
    if input.len() > MAX_BYTES {
        let reason = format!(
            "the input is over the limit of {} MiB; save fewer plans in one file",
            MAX_BYTES >> 20
        );
        return Err(Error { line: None, reason });
    }

    let (decoded, ..) = encoding_rs::UTF_8.decode(input);
    scan::statements(&frame::remove(&decoded)?)
}
