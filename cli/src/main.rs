//! The `plancast` command.

fn main() {}
