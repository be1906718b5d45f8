//! A coordinator's machine and its hosts', each behind a slow link to one switch.

use std::time::Duration;

use anyhow::Result;

use crate::harness::network::{Machine, Network};

const LINK_BITS_PER_SECOND: u64 = 100_000_000;

pub struct CappedNetwork(Network);

impl CappedNetwork {
    pub fn new(hosts: usize) -> Result<Self> {
        let network = Network::new(1 + hosts)?;
        network.cap_links(LINK_BITS_PER_SECOND)?;
        Ok(Self(network))
    }

    pub fn coordinator(&self) -> &Machine {
        &self.0.machines[0]
    }

    pub fn hosts(&self) -> &[Machine] {
        &self.0.machines[1..]
    }
}

/// How long a link takes for so many bytes, with no headers and no delay.
pub fn time_on_wire(bytes: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 * 8.0 / LINK_BITS_PER_SECOND as f64)
}
