//! A host as the engine sees it.

/// One host's writer, as one [`Coordinator`](crate::Coordinator) knows it.
///
/// One that comes from a [`Link`](crate::Link) is retired when the link's last clone is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host {
    pub(crate) coordinator: u64,
    pub(crate) index: usize,
}

/// What a coordinator knows of a host just now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostInfo {
    /// The address that the coordinator dials, or the name of its link.
    pub address: String,
    /// How far the conversation has come.
    pub state: HostState,
    /// The [name](crate::ServiceBuilder::name) that its writer has given, or is expected to give.
    pub name: Option<String>,
    /// The address that its writer has [advertised](crate::ServiceBuilder::advertise).
    pub advertised: Option<String>,
    /// Whether its writer takes no new queries, and will exit when the open ones have ended.
    pub is_draining: bool,
    /// Why the last connection ended, unless there has been a new one since.
    pub error: Option<crate::Error>,
}

/// The state of the connection to a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostState {
    /// There is none. One is opened when there is something to send.
    Disconnected,
    /// The writer has not answered yet.
    Connecting,
    /// The writer has answered.
    Connected,
}

/// A worker that has its inbox open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// The id under which it opened it.
    pub id: u32,
    /// Whether it has no task, running or queued, of any coordinator, and has not been found stopped.
    pub is_free: bool,
    /// Whether its host is [draining](HostInfo::is_draining), so that no new query can have it.
    pub is_draining: bool,
}

/// When writers get a new plan from each other, rather than each from the coordinator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Relay {
    /// When a plan of 16 KiB or more goes to at least 8 hosts on TCP, 512 KiB or more in all. Hosts
    /// on the coordinator's own machine get theirs directly.
    #[default]
    Auto,
    /// Whenever a plan goes to more than two hosts on TCP.
    Always,
    /// Never. Writers then open no connections to each other.
    Never,
}
