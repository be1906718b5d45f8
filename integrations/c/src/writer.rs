//! Publishing into this host's store.

use std::mem::MaybeUninit;
use std::time::Duration;

use plancast::{Error, ErrorKind, Keep, Key, Result, Session, Store, Writer};

use crate::args::{
    Growable, Text, array, check_flags, deadline, give, invalid, plancast_bytes, plancast_key,
};
use crate::plan::{PlanObject, plancast_plan};
use crate::status::{call, plancast_status};
use crate::store::plancast_store;
use crate::table::{self, Kind, plancast_handle};
use crate::view::reader_name;

/// Publishes and cancels entries. Releasing it ends its leases.
pub type plancast_writer = plancast_handle;

impl Kind for Writer {
    const NAME: &'static str = "a writer";
}

/// Keep the entry for any number of views, until its lease ends or its writer dies.
pub const PLANCAST_KEEP_LEASE: u32 = 1;
/// Wait for room until the timeout, rather than give PLANCAST_FULL at once.
pub const PLANCAST_KEEP_WAIT_FOR_SPACE: u32 = 2;

/// How long an entry stays. Set one of `claims`, `names` and PLANCAST_KEEP_LEASE.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_keep {
    struct_size: usize,
    /// PLANCAST_KEEP_ flags.
    flags: u32,
    /// Until this many views have been taken and released.
    claims: u32,
    /// Until each of these named readers has taken and released one view.
    names: *const u32,
    name_count: usize,
    /// When to give up on readers. The default is 10 minutes, and never for a lease.
    ttl_ms: u64,
}

// SAFETY: it starts with its size and ends with a whole word, and `names` may be null.
unsafe impl Growable for plancast_keep {}

/// # Safety
/// `keep`, and the names that it points to, obey the header's contract.
pub(crate) unsafe fn read_keep(keep: *const plancast_keep) -> Result<Keep> {
    // SAFETY: the header's contract.
    let given = unsafe { Growable::read(keep) }?;
    // SAFETY: the header's contract.
    let names = unsafe { array(given.names, given.name_count, "names") }?;
    check_flags(
        given.flags,
        PLANCAST_KEEP_LEASE | PLANCAST_KEEP_WAIT_FOR_SPACE,
    )?;

    let mut keep = match (given.claims, names, given.flags & PLANCAST_KEEP_LEASE) {
        (1.., [], 0) => Keep::claims(given.claims),
        (0, [_, ..], 0) => Keep::named(names.iter().copied()),
        (0, [], 1..) => Keep::lease(),
        _ => {
            return Err(invalid(
                "`keep` needs exactly one of claims, names and PLANCAST_KEEP_LEASE",
            ));
        }
    };

    if given.ttl_ms != 0 {
        keep = keep.ttl(Duration::from_millis(given.ttl_ms));
    }
    if given.flags & PLANCAST_KEEP_WAIT_FOR_SPACE != 0 {
        keep = keep.wait_for_space();
    }
    Ok(keep)
}

/// Attaches a writer. A writer's timeouts bound the wait for space and for the writers' lock, which
/// is held for microseconds unless its holder is stopped.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_writer_open(
    store: plancast_store,
    writer: Option<&mut MaybeUninit<plancast_writer>>,
) -> plancast_status {
    call(|| {
        give(writer, || {
            table::insert(table::get::<Store>(store)?.writer()?)
        })
    })
}

/// Copies `bytes` into the store under `key`, and wakes the readers that wait for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_writer_publish(
    writer: plancast_writer,
    key: plancast_key,
    bytes: plancast_bytes,
    keep: *const plancast_keep,
    timeout_ms: i64,
) -> plancast_status {
    call(|| {
        let writer = table::get::<Writer>(writer)?;
        // SAFETY: the header's contract.
        let keep = unsafe { read_keep(keep) }?;
        writer.publish(key.into(), bytes.get("bytes")?, keep, deadline(timeout_ms))
    })
}

/// Like plancast_writer_publish(), for a plan with stages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plancast_writer_publish_plan(
    writer: plancast_writer,
    key: plancast_key,
    plan: plancast_plan,
    keep: *const plancast_keep,
    timeout_ms: i64,
) -> plancast_status {
    call(|| {
        let writer = table::get::<Writer>(writer)?;
        let plan = table::get::<PlanObject>(plan)?;
        // SAFETY: the header's contract.
        let keep = unsafe { read_keep(keep) }?;
        writer.publish(key.into(), &plan.plan, keep, deadline(timeout_ms))
    })
}

/// Cancels `key`, before or after its publish. Readers get PLANCAST_CANCELLED with `reason`.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_writer_cancel(
    writer: plancast_writer,
    key: plancast_key,
    reason: Text,
    timeout_ms: i64,
) -> plancast_status {
    call(|| table::get::<Writer>(writer)?.cancel(key.into(), &reason.lossy(), deadline(timeout_ms)))
}

/// Gives up on a reader that will not come: a name, or PLANCAST_ANONYMOUS. PLANCAST_NOT_FOUND if it
/// has no claim.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_writer_revoke(
    writer: plancast_writer,
    key: plancast_key,
    name: i64,
) -> plancast_status {
    call(|| {
        let revoked = table::get::<Writer>(writer)?.revoke(key.into(), reader_name(name)?)?;
        require_found(revoked, key.into(), "such claim")
    })
}

/// Ends this writer's lease on `key`. PLANCAST_NOT_FOUND if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_writer_end_lease(
    writer: plancast_writer,
    key: plancast_key,
) -> plancast_status {
    call(|| {
        let ended = table::get::<Writer>(writer)?.end_lease(key.into())?;
        require_found(ended, key.into(), "lease from this writer")
    })
}

fn require_found(was_found: bool, key: Key, what: &str) -> Result<()> {
    if was_found {
        Ok(())
    } else {
        Err(Error::new(
            ErrorKind::NotFound,
            format!("{key} has no {what}"),
        ))
    }
}

/// Promises to publish this session's keys, so that readers get PLANCAST_WRITER_DIED if this
/// process dies first. A writer owns one session at a time.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_writer_own_session(
    writer: plancast_writer,
    origin: u64,
    session: u64,
) -> plancast_status {
    call(|| table::get::<Writer>(writer)?.own_session(Session::new(session).with_origin(origin)))
}

/// Cancels every entry of the session that this writer published.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_writer_end_session(
    writer: plancast_writer,
    origin: u64,
    session: u64,
    reason: Text,
    timeout_ms: i64,
) -> plancast_status {
    call(|| {
        let writer = table::get::<Writer>(writer)?;
        let session = Session::new(session).with_origin(origin);
        writer.end_session(session, &reason.lossy(), deadline(timeout_ms))
    })
}
