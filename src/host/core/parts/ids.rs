//! The names by which the parts refer to each other's things.

/// One coordinator's connection to a [`Service`](crate::Service).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(pub(crate) u64);

/// A coordinator's connection, and its number for the query.
pub(crate) type QueryId = (Peer, u64);

/// A batch's place in the order of arrival on this host, which is also its name.
pub(crate) type Turn = u64;

/// A task in its batch. These sort in the order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TaskRef {
    pub(crate) turn: Turn,
    pub(crate) index: usize,
}
