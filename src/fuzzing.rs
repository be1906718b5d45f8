//! The fuzz targets' way in to decoders that are not public. It exists only with `--cfg fuzzing`.

use crate::mailbox::Locations;
pub use crate::mailbox::fuzzing::*;
use crate::plan::{SharedSections, TaskView, encode_round};
use crate::worker::Ending;
use crate::{Payload, Plan, PlanView, Result, RoundView, StageId};

/// Any bytes, as a plan.
pub fn plan(bytes: &[u8]) -> PlanView<'_> {
    PlanView(bytes)
}

/// Any bytes, as a round.
pub fn round(bytes: &[u8]) -> RoundView<'_> {
    RoundView(bytes)
}

/// Decodes what a worker does when it starts a task, and returns the task's own bytes.
pub fn task(round: RoundView<'_>, position: u32) -> Result<Payload<'_>> {
    let task = round.task(position)?;
    if !round.mailboxes()?.is_empty() {
        Locations::decode(round.mailboxes()?)?;
    }
    let _ = round.broadcast(task.stage, crate::BroadcastId(0));
    Ok(task.bytes)
}

/// Decodes a worker's outcome, and encodes it again.
pub fn outcome(record: &[u8]) -> Option<Vec<u8>> {
    Ending::decode(record.into()).map(|ending| ending.encode())
}

/// The bytes of `plan`, and of a round that carries its common section.
pub fn envelopes(plan: &Plan) -> Result<[Vec<u8>; 2]> {
    let bytes = plan.view().common()?;
    let task = TaskView {
        stage: StageId(0),
        index: 0,
        attempt: 0,
        lists: vec![&[2; 9]],
        bytes,
        inputs: &[0; 28],
    };
    let shared = SharedSections {
        params: bytes,
        context: bytes,
        widths: &[0, 1],
        mailboxes: &[1; 40],
        broadcasts: &[0; 36],
    };

    let round = encode_round(shared, &[task])?;
    Ok([plan.0.bytes.to_vec(), round.to_vec()])
}
