//! The contenders, and what their two sides agree on.

use std::time::Duration;

use clap::ValueEnum;
use plancast::Key;
use serde::{Deserialize, Serialize};
use shared_memory::ShmemConf;

use super::work::Reading;
use crate::harness::scratch::Paths;

/// How often the readers of [`Contender::SegmentPolled`] look.
pub const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum Contender {
    Plancast,
    Futex,
    Arena,
    Iceoryx2,
    Segment,
    SegmentPolled,
    Unix,
    Tcp,
    UnixShare,
    TcpShare,
}

impl Contender {
    pub fn label(self) -> &'static str {
        match self {
            Self::Plancast => "plancast",
            Self::Futex => "Futex wake alone (no data)",
            Self::Arena => "Bare arena (no safety)",
            Self::Iceoryx2 => "iceoryx2",
            Self::Segment => "Segment per plan",
            Self::SegmentPolled => "Segment per plan, polled",
            Self::Unix => "Unix socket each",
            Self::Tcp => "TCP each",
            Self::UnixShare => "Unix socket, own share only",
            Self::TcpShare => "TCP, own share only",
        }
    }

    /// Whether each reader is sent only its own share.
    pub fn prunes(self) -> bool {
        matches!(self, Self::UnixShare | Self::TcpShare)
    }

    /// Whether each reader gets a copy of the whole plan.
    pub fn copies(self) -> bool {
        matches!(self, Self::Unix | Self::Tcp)
    }

    pub fn allows(self, reading: Reading) -> bool {
        reading == Reading::Share || !self.prunes()
    }
}

pub fn key(round: u32) -> Key {
    Key::new(1, round.into(), 0)
}

pub fn segment(paths: &Paths, round: u32) -> ShmemConf {
    ShmemConf::new().os_id(format!("/{}", paths.prefixed(round)))
}
