//! The store's targets outside the grid.

pub mod attach;
pub mod idle;
pub mod lookup;
pub mod memory;
pub mod poll;
