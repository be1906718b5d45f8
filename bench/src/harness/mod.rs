//! What every part shares: processes, their acknowledgement, the interleaving, and cleaning up.

pub mod board;
pub mod network;
pub mod processes;
pub mod samples;
pub mod scratch;
pub mod sockets;
pub mod supervisor;
#[allow(unsafe_code)]
pub mod sys;
pub mod trial;
pub mod watchdog;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Reads every byte, at about the speed of memory. The length must be a multiple of 8.
#[inline(never)] // So that every contender runs the same machine code.
pub fn checksum(bytes: &[u8]) -> u64 {
    bytes
        .as_chunks()
        .0
        .iter()
        .fold(0, |sum, word| sum.wrapping_add(u64::from_le_bytes(*word)))
}

/// The same incompressible bytes in every run.
pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// The deadline of plancast's calls. It is finite, as an engine's would be, so they pay for it.
pub const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(600);
