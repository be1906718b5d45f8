//! What reads mailboxes wherever they are.

use std::mem::MaybeUninit;

use plancast::lookahead::{Pool, Spawner};
use plancast::{Credentials, Fetcher};

use crate::args::{Growable, give};
use crate::connection::plancast_tcp_options;
use crate::signals::with_signals_blocked;
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, plancast_handle};

/// Reads mailboxes: from their files if they are on the task's host, and otherwise from their hosts'
/// writers. One serves any number of tasks. A process keeps one connection to each writer for all its
/// fetchers that have equal credentials.
pub type plancast_fetcher = plancast_handle;

/// How to make a fetcher.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_fetcher_options {
    struct_size: usize,
    /// Credentials that the writers accept, as a coordinator has, if any writer is on TCP. Their
    /// `peer_timeout_ms` does not apply: that of each query's coordinator governs its fetches.
    tcp: *const plancast_tcp_options,
    /// The most threads that read one batch ahead. They start when needed, and take no signals. By
    /// default the only thread is a short-lived one that looks up a host's name.
    threads: usize,
}

// SAFETY: it starts with its size, and the rest is whole words that may be zero.
unsafe impl Growable for plancast_fetcher_options {}

pub(crate) struct FetcherObject {
    pub(crate) fetcher: Fetcher,
    pub(crate) credentials: Credentials,
}

impl Kind for FetcherObject {
    const NAME: &'static str = "a fetcher";
}

/// A pool starts its threads as jobs come, on the engine's own thread and with its signal mask.
struct MaskedPool(Pool);

impl Spawner for MaskedPool {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        with_signals_blocked(|| self.0.spawn(job));
    }
}

/// Makes a fetcher. It connects to nothing yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_fetcher_open(
    options: *const plancast_fetcher_options,
    fetcher: Option<&mut MaybeUninit<plancast_fetcher>>,
) -> plancast_status {
    call(|| {
        // SAFETY: the header's contract.
        let given = unsafe { Growable::read(options) }?;
        // SAFETY: the header's contract.
        let credentials = unsafe { Growable::read(given.tcp) }?.credentials()?;

        let mut new = Fetcher::new(credentials.clone());
        if given.threads != 0 {
            new = new.spawner(MaskedPool(Pool::new(given.threads)));
        }

        give(fetcher, || {
            table::insert(FetcherObject {
                fetcher: new,
                credentials,
            })
        })
    })
}
