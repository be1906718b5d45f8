//! Turns a task's plan into a [`Packed`], and puts in the store what that refers to.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use plancast::{Error, ErrorKind, Plan, Result};
use tokio::sync::OnceCell;

use super::writers::{Lease, Writer, blocking, opaque_plan};
use crate::delta;
use crate::wire::{Delta, Packed};

/// A plan as Ballista encoded it.
pub(super) type Encoded = Arc<Vec<u8>>;

/// The first task plan of a stage.
pub(super) struct Base {
    encoded: Encoded,
    compressed: Plan,
    /// By the writer's address.
    leases: Mutex<HashMap<String, Arc<Lease>>>,
}

impl Base {
    async fn new(encoded: Encoded) -> Result<Self> {
        let compressed = opaque_plan(&encode(Encoded::default(), encoded.clone()).await?)?;
        Ok(Self {
            encoded,
            compressed,
            leases: Mutex::default(),
        })
    }

    async fn lease(&self, writer: &Writer) -> Result<Arc<Lease>> {
        let host = writer.host().await?;
        let mut leases = self.leases.lock();
        if let Some(lease) = leases.get(&writer.address).filter(|lease| !lease.is_lost()) {
            return Ok(lease.clone());
        }

        let lease = Arc::new(writer.lease(host, &self.compressed)?);
        leases.insert(writer.address.clone(), lease.clone());
        Ok(lease)
    }
}

/// Packs `plan` against its stage's `base`, or makes it that base.
///
/// A delta of more than `inline_limit` bytes goes to the store too. Its lease is returned, and is
/// needed only until the launch is answered: the executor decodes the plan before it answers.
pub(super) async fn shared(
    plan: &Encoded,
    base: &OnceCell<Base>,
    writer: &Writer,
    inline_limit: usize,
) -> Result<(Packed, Option<Lease>)> {
    let base = base.get_or_try_init(|| Base::new(plan.clone())).await?;
    // The base travels while the delta is worked out.
    let base_lease = base.lease(writer).await?;

    let mut delta_lease = None;
    let mut delta = None;
    if *plan != base.encoded {
        let frame = encode(base.encoded.clone(), plan.clone()).await?;
        if frame.len() <= inline_limit {
            delta = Some(Delta::Inline(frame));
        } else {
            let lease = writer.lease(writer.host().await?, &opaque_plan(&frame)?)?;
            writer.published(&lease).await?;
            delta = Some(Delta::Stored(lease.key().to_string()));
            delta_lease = Some(lease);
        }
    }

    writer.published(&base_lease).await?;
    let packed = Packed {
        base: Some(base_lease.key().to_string()),
        delta,
        options_digest: None,
    };
    Ok((packed, delta_lease))
}

/// Packs `plan` so that it needs no store.
pub(super) async fn inline(plan: &Encoded) -> Result<Packed> {
    let frame = encode(Encoded::default(), plan.clone()).await?;
    Ok(Packed {
        delta: Some(Delta::Inline(frame)),
        ..Packed::default()
    })
}

async fn encode(base: Encoded, plan: Encoded) -> Result<Vec<u8>> {
    let failed = |error| {
        Error::new(
            ErrorKind::Failed,
            format!("cannot compress a plan: {error}"),
        )
    };
    blocking(move || delta::encode(&base, &plan).map_err(failed)).await
}
