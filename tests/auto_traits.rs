//! `Send`, `Sync` and `Unpin` are part of the compatibility promise, and a private field can take
//! them away unnoticed. This file then fails to compile.

use plancast::lookahead::{Builder, Canceller, Lookahead, Pool, Spawner};
use plancast::*;

/// For types that can move to another thread.
macro_rules! movable {
    ($($type:ty),* $(,)?) => { $(const _: () = is_movable::<$type>();)* };
}

/// For types that threads can also share.
macro_rules! shareable {
    ($($type:ty),* $(,)?) => { $(const _: () = is_shareable::<$type>();)* };
}

const fn is_movable<T: Send + Unpin>() {}
const fn is_shareable<T: Send + Sync + Unpin>() {}

shareable!(Deadline, Error, ErrorKind, Failure);
shareable!(
    Edge,
    Key,
    Payload,
    Plan,
    PlanBuilder,
    PlanView,
    RoundView,
    Session,
    StageId
);
shareable!(
    Doorbell,
    Keep,
    Reader,
    Reservation,
    Store,
    StoreOptions,
    View,
    Writer
);
shareable!(Counters, EntryStat, EntryState, HandleStat, Role, Stat);
shareable!(Cache, Lookup, SharedBytes, Vacancy);
shareable!(Inbox, Task, Watcher);
// What `Bytes::from_owner` and Arrow's `Buffer::from_custom_allocation` ask of an owner.
const fn is_owner<T: AsRef<[u8]> + Send + Sync + std::panic::RefUnwindSafe + 'static>() {}
const _: () = is_owner::<SharedBytes>();
shareable!(Canceller, Pool);
// A batch need only be `Send`, which is all that a `Cell` is.
movable!(
    Builder<std::cell::Cell<u8>>,
    Lookahead<std::cell::Cell<u8>>,
    Box<dyn Spawner>
);

#[cfg(feature = "dispatch")]
mod dispatch {
    use super::*;

    shareable!(
        Coordinator,
        CoordinatorBuilder,
        CoordinatorStats,
        Link,
        LocalTask,
        Query
    );
    shareable!(GroupTiming, Host, Outcome, Outcomes, Round);
    shareable!(HostInfo, Job, KeptOutputs, Selection, TaskEvent);
    shareable!(Peer, Service, ServiceBuilder, ServiceStats);
    shareable!(Output, Partition, StageInput);
    movable!(Batches);
}

#[cfg(feature = "net")]
mod net {
    use super::*;

    shareable!(Credentials, Fetcher, Server, ServerBuilder, ServerHandle);
    shareable!(Batch);
    movable!(StageBatches);
}
