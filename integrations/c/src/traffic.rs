//! What a coordinator has sent and received.

use crate::args::Growable;
use crate::coordinator::{CoordinatorObject, plancast_coordinator};
use crate::status::{call, plancast_status};
use crate::table;

/// A coordinator's traffic with all its hosts, since it was opened.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_traffic {
    struct_size: usize,
    /// How many times a whole plan has been sent to a host.
    plan_transfers: u64,
    /// Protocol bytes, after compression.
    bytes_sent: u64,
    bytes_received: u64,
}

// SAFETY: it starts with its size, and is whole words.
unsafe impl Growable for plancast_traffic {}

/// Counts a coordinator's traffic.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_coordinator_traffic(
    coordinator: plancast_coordinator,
    traffic: *mut plancast_traffic,
) -> plancast_status {
    call(|| {
        let stats = table::get::<CoordinatorObject>(coordinator)?
            .coordinator
            .stats();
        let counted = plancast_traffic {
            struct_size: 0,
            plan_transfers: stats.plan_transfers,
            bytes_sent: stats.bytes_sent,
            bytes_received: stats.bytes_received,
        };

        // SAFETY: the header's contract.
        unsafe { counted.write(traffic) }
    })
}
