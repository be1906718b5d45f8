use std::fmt;

/// What a [`Launcher`](crate::Launcher) has done since it started. Bytes are those of encoded
/// messages, without the framing of HTTP/2 and TCP.
///
/// It displays as one line of `name=value` pairs.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Tasks that an executor accepted with their plan in the store.
    pub shared_tasks: u64,
    /// Tasks that an executor accepted with their whole plan in the launch message.
    pub inline_tasks: u64,
    /// Launch messages sent.
    pub launches: u64,
    /// Launch messages that an executor rejected, or that were too large.
    pub refusals: u64,
    /// The launch messages that Ballista would have sent by itself.
    pub stock_launch_bytes: u64,
    /// The plans in those.
    pub stock_plan_bytes: u64,
    /// The launch messages that were sent, refused ones included.
    pub launch_bytes: u64,
    /// The plans, deltas and keys in those.
    pub plan_bytes: u64,
    /// Everything sent to writers.
    pub writer_bytes: u64,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "shared_tasks={} inline_tasks={} launches={} refusals={} stock_launch_bytes={} \
             stock_plan_bytes={} launch_bytes={} plan_bytes={} writer_bytes={}",
            self.shared_tasks,
            self.inline_tasks,
            self.launches,
            self.refusals,
            self.stock_launch_bytes,
            self.stock_plan_bytes,
            self.launch_bytes,
            self.plan_bytes,
            self.writer_bytes,
        )
    }
}
