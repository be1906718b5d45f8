//! Values that each host gets once, however many plans and rounds name them.

use std::mem::MaybeUninit;
use std::sync::Mutex;

use plancast::{Broadcast, BroadcastId, BroadcastReservation, StageId, View};

use crate::args::{give, invalid, plancast_bytes, required};
use crate::coordinator::{CoordinatorObject, plancast_coordinator};
use crate::plan::{PlanObject, plancast_plan};
use crate::round::{change, plancast_round};
use crate::status::{call, plancast_status};
use crate::table::{self, Kind, lock, plancast_handle};
use crate::view::plancast_view;
use crate::worker::{TaskObject, Work, plancast_task};

/// A value that each host gets once, when it runs a stage for which a plan or a round names it. Hosts
/// keep it until this handle and those plans, rounds and their queries have been released, and then
/// until its last view has. One of 2 MiB or more goes straight into the store of a host that is the
/// coordinator's own machine; making it waits up to 100 ms for that host to connect.
pub type plancast_broadcast = plancast_handle;
/// Room for a broadcast that is being written in place.
pub type plancast_broadcast_room = plancast_handle;

impl Kind for Broadcast {
    const NAME: &'static str = "a broadcast";
}

/// `None` once some thread has committed it.
struct RoomObject(Mutex<Option<BroadcastReservation>>);

impl Kind for RoomObject {
    const NAME: &'static str = "room for a broadcast";
}

/// Copies `bytes` into a broadcast.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_broadcast_new(
    coordinator: plancast_coordinator,
    bytes: plancast_bytes,
    broadcast: Option<&mut MaybeUninit<plancast_broadcast>>,
) -> plancast_status {
    call(|| {
        give(broadcast, || {
            let coordinator = &table::get::<CoordinatorObject>(coordinator)?.coordinator;
            table::insert(coordinator.broadcast(bytes.get("bytes")?)?)
        })
    })
}

/// Takes room for a broadcast of `len` bytes, to be written at `bytes`. They start as zeroes, at a
/// multiple of PLANCAST_ALIGNMENT, and may be written until the room is committed or released, but not
/// in a forked child.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_broadcast_reserve(
    coordinator: plancast_coordinator,
    len: usize,
    bytes: Option<&mut MaybeUninit<*mut u8>>,
    room: Option<&mut MaybeUninit<plancast_broadcast_room>>,
) -> plancast_status {
    call(|| {
        give(room, || {
            let bytes = required(bytes, "bytes")?;
            let coordinator = &table::get::<CoordinatorObject>(coordinator)?.coordinator;
            let mut reservation = coordinator.reserve_broadcast(len)?;

            // The bytes never move, and nothing in Rust looks at them before the commit.
            let start = reservation.fill(len, <[u8]>::as_mut_ptr)?;
            let room = table::insert(RoomObject(Mutex::new(Some(reservation))))?;
            bytes.write(start);
            Ok(room)
        })
    })
}

/// Makes a broadcast of what has been written, and releases the room.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_broadcast_commit(
    room: plancast_broadcast_room,
    broadcast: Option<&mut MaybeUninit<plancast_broadcast>>,
) -> plancast_status {
    call(|| {
        give(broadcast, || {
            let object = table::get::<RoomObject>(room)?;
            table::remove(room);
            let reservation = lock(&object.0).take();
            let reservation = reservation.ok_or_else(|| invalid("the room has been committed"))?;
            table::insert(reservation.commit()?)
        })
    })
}

/// What tasks ask for a broadcast by. It is random, so put it in the stage or the parameters.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_broadcast_id(
    broadcast: plancast_broadcast,
    id: Option<&mut MaybeUninit<u64>>,
) -> plancast_status {
    call(|| give(id, || Ok(table::get::<Broadcast>(broadcast)?.id().0)))
}

/// Lets the tasks of `stage` read a broadcast, in every later round of the plan.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_plan_broadcast(
    plan: plancast_plan,
    stage: u32,
    broadcast: plancast_broadcast,
) -> plancast_status {
    call(|| {
        let plan = table::get::<PlanObject>(plan)?;
        let broadcast = table::get::<Broadcast>(broadcast)?;
        plan.plan.view().stage(StageId(stage))?;
        lock(&plan.broadcasts).push((StageId(stage), Broadcast::clone(&broadcast)));
        Ok(())
    })
}

/// Lets the tasks of `stage` read a broadcast in this round. One host can get up to 1,024 for a round.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_round_broadcast(
    round: plancast_round,
    stage: u32,
    broadcast: plancast_broadcast,
) -> plancast_status {
    call(|| {
        let broadcast = table::get::<Broadcast>(broadcast)?;
        change(round, |round| round.broadcast(StageId(stage), &broadcast))
    })
}

/// Gives a view of one of the broadcasts of the task's stage, which is the engine's to keep, also beyond
/// the task. plancast_read() has its bytes as PLANCAST_PART_COMMON, at a multiple of PLANCAST_ALIGNMENT.
/// A task in the coordinator gets a plancast_broadcast, which is read in the same way.
/// PLANCAST_NOT_FOUND if neither the plan nor the round has named it for that stage.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_task_broadcast(
    task: plancast_task,
    id: u64,
    view: Option<&mut MaybeUninit<plancast_view>>,
) -> plancast_status {
    let id = BroadcastId(id);
    let take = |work: &mut Work| match work {
        Work::Worker(task) => table::insert(task.broadcast(id)?),
        Work::Local(task, _) => table::insert(task.broadcast(id)?.clone()),
    };
    call(|| give(view, || table::get::<TaskObject>(task)?.with(take)))
}

/// Says whether a view's entry is still kept for further readers. If not, only its views keep it in
/// memory, so a worker that has cached this one should release it.
#[unsafe(no_mangle)]
pub extern "C" fn plancast_view_is_kept(
    view: plancast_view,
    is_kept: Option<&mut MaybeUninit<bool>>,
) -> plancast_status {
    let look = || match table::get::<Broadcast>(view) {
        // That is what a task in the coordinator has for a view, and it keeps itself.
        Ok(_) => Ok(true),
        Err(_) => Ok(table::get::<View>(view)?.is_kept()),
    };
    call(|| give(is_kept, look))
}
