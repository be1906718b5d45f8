//! What a round asks of its hosts, and whether their writers are known to lack it.

use std::collections::BTreeMap;

use super::contacts::Contacts;
use super::schedule::Schedule;
use super::shared::Shared;
use crate::coordinator::host::Host;
use crate::coordinator::round::Place;
use crate::error::error;
use crate::{Error, Result};

/// Also finds a worker that would get two tasks at once in a round that does not queue.
pub(super) fn widest_by_host(
    schedule: &Schedule,
    queues: bool,
) -> (BTreeMap<Host, u32>, Option<(Host, Error)>) {
    let mut widest = BTreeMap::new();
    let mut clash = None;

    for group in &schedule.groups {
        let mut tasks: Vec<_> = schedule.tasks[group.tasks.clone()].iter().collect();
        tasks.sort_by_key(|task| (task.outcome.host, task.place));

        for on_host in tasks.chunk_by(|a, b| a.outcome.host == b.outcome.host) {
            let Some(host) = on_host[0].outcome.host else {
                continue;
            };

            let mut at_once = 0;
            for sharers in on_host.chunk_by(|a, b| a.place == b.place) {
                match (sharers[0].place, sharers.get(1)) {
                    (Place::Worker(_, worker), Some(second)) if !queues && clash.is_none() => {
                        let error = error!(
                            Busy,
                            "worker {worker} is busy with another task of the same group, so stage {} \
                             cannot start; have the round queue its tasks to wait for it",
                            second.outcome.stage
                        );
                        clash = Some((host, error.about(second.name())));
                    }
                    (Place::Worker(..), _) => at_once += 1,
                    // Several gangs can take turns in one pool, so only a lone one is counted.
                    _ if sharers[0].streams && group.gangs == 1 => {
                        at_once += sharers.len() as u32;
                    }
                    _ => {}
                }
            }

            let most: &mut u32 = widest.entry(host).or_default();
            *most = at_once.max(*most);
        }
    }
    (widest, clash)
}

/// Fails if a writer's Welcome has shown that it would refuse the query, now or in a later group.
pub(super) fn foresee_refusal(
    shared: &Shared,
    hosts: &BTreeMap<Host, u32>,
    contacts: &Contacts,
) -> Result<()> {
    for (&host, &widest) in hosts {
        let remote = shared.peers.find(host)?;
        let check = || {
            let Some(info) = remote.conversation.welcome() else {
                return Ok(());
            };

            if let Some(twin) = remote.twin.filter(|twin| hosts.contains_key(twin)) {
                check_twin(shared, twin, info.instance)?;
            }
            info.check_width(widest as usize)?;
            info.check_size("the plan", contacts.plan.len())?;
            if contacts.ticket.is_some() {
                info.check_mailbox_dir()?;
            }
            Ok(())
        };
        check().map_err(|error| shared.peers.blame(host, error))?;
    }
    Ok(())
}

/// Fails if `twin` is still connected to the writer with this `instance`.
pub(super) fn check_twin(shared: &Shared, twin: Host, instance: u64) -> Result<()> {
    let other = shared.peers.find(twin)?;
    if other
        .conversation
        .welcome()
        .is_some_and(|info| info.instance == instance)
    {
        return Err(error!(
            AlreadyExists,
            "it is the same writer as host {}; name each writer once in a round", other.address
        ));
    }
    Ok(())
}
