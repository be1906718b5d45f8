//! Deals the tasks of one [`WorkerPool`](crate::WorkerPool) to its hosts, as they have room.
//!
//! A host holds a few tasks for each of its workers, so that none idles for a round trip. Three
//! things then keep a slow host from holding up the end of a stage:
//!
//! - A slow host gets, or keeps, no task that the others could finish first.
//! - When nothing is left to deal, tasks that wait at one host are asked back for an idle one.
//! - So are tasks that have not started after a while, as on a host that is busy with other queries.
//!
//! A broken host fails its tasks at once, and so always looks idle. A task therefore keeps away from
//! the hosts where it has failed, for as long as another gets on with its work.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::messages::{Routed, Takers};
use crate::coordinator::host::Host;

/// A host holds this many tasks for each worker: the one that runs, and its successor.
const LEAST_DEPTH: usize = 2;
/// While thousands wait, it holds up to this many, so that short tasks travel in batches.
const GREATEST_DEPTH: usize = 64;
/// The hosts together hold no more than this part of what waits, beyond the least depth.
const SHARE_OF_WAITING: usize = 8;
/// The most task parameters that a host holds beyond those of its running tasks.
const HELD_BYTES: usize = 4 << 20;
/// A host counts as slow if its tasks take this many times the pool's mean. Less is often chance.
const SLOW_FACTOR: f64 = 2.0;
/// A slow host's task is allowed this many times its mean, since a late one holds up all the rest.
const SLOW_MARGIN: f64 = 1.5;

/// The load of a host that holds one task for each worker. Loads are fractions of this.
const FULL_LOAD: usize = 1 << 20;

/// Whether a host is given tasks. The earlier variants are served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fitness {
    Fit,
    /// Its tasks do not start, so it gets one at a time until one does.
    Stuck,
    /// It gets tasks only if no other host can.
    Draining,
    /// It does not have the query open, and cannot be given it just now.
    Out,
}

/// How long tasks take.
#[derive(Clone, Copy, Debug, Default)]
struct Pace {
    /// Summed over the workers that had a task.
    busy: Duration,
    endings: u32,
}

impl Pace {
    /// In seconds for each task. Before the first ending, it is a lower bound.
    fn mean(self, workers: usize) -> f64 {
        let endings = if self.endings == 0 {
            workers as u32
        } else {
            self.endings
        };
        self.busy.as_secs_f64() / f64::from(endings)
    }
}

/// A host's share of the pool.
#[derive(Debug)]
struct Member {
    host: Host,
    /// The position of its workers among the round's sets, and how many they are.
    set: usize,
    workers: usize,
    fitness: Fitness,
    /// The tasks that it has and has not been asked to give back, by their order of dealing.
    held: BTreeMap<u64, usize>,
    pace: Pace,
    paced_until: Instant,
    /// It has said that none of these workers has an inbox open.
    is_absent: bool,
    /// A task of its has started or ended since the last review.
    has_progressed: bool,
}

impl Member {
    /// How many tasks it can be expected to run at once.
    fn capacity(&self) -> usize {
        if self.fitness == Fitness::Stuck {
            1
        } else {
            self.workers
        }
    }

    /// Its place in the order in which members are served.
    fn key(&self, position: usize) -> (Fitness, usize, usize) {
        let load = self.held.len() * FULL_LOAD / self.workers;
        (self.fitness, load, position)
    }

    fn on_progress(&mut self) {
        self.is_absent = false;
        self.has_progressed = true;
        if self.fitness == Fitness::Stuck {
            self.fitness = Fitness::Fit;
        }
    }
}

#[derive(Debug)]
pub(super) struct Dealer {
    members: Vec<Member>,
    positions: BTreeMap<Host, usize>,
    /// The members that are not out, by [`Member::key`], and how many workers they have.
    order: BTreeSet<(Fitness, usize, usize)>,
    workers: usize,
    greatest_depth: usize,
    /// Tasks for any host, and those that are to avoid some, by those hosts in ascending order.
    waiting: VecDeque<usize>,
    avoiding: BTreeMap<Vec<Host>, VecDeque<usize>>,
    undealt: usize,
    /// The hosts that each task avoids because it has failed there.
    failed_on: BTreeMap<usize, Vec<Host>>,
    /// The member that has each task, and the task's number in the order of dealing.
    dealt: BTreeMap<usize, (usize, u64)>,
    last_dealt: u64,
    /// How many of those have been asked back.
    recalled: usize,
    /// Tasks up to this number were dealt before the last review.
    reviewed: u64,
    last_looked_at: usize,
    pace: Pace,
}

impl Dealer {
    /// `members` are each host with its set and that set's size. Of two equally loaded ones, the
    /// earlier is served first. `task_bytes` is the length of the longest task's own parameters.
    pub(super) fn new(members: &[(Host, usize, usize)], task_bytes: usize, now: Instant) -> Self {
        let member = |&(host, set, workers): &(Host, usize, usize)| Member {
            host,
            set,
            workers,
            fitness: Fitness::Fit,
            held: BTreeMap::new(),
            pace: Pace::default(),
            paced_until: now,
            is_absent: false,
            has_progressed: false,
        };
        let members: Vec<_> = members.iter().map(member).collect();
        let numbered = || members.iter().enumerate();

        let widest = members.iter().map(|it| it.workers).max().unwrap_or(1);
        Self {
            positions: numbered().map(|(at, it)| (it.host, at)).collect(),
            order: numbered().map(|(at, it)| it.key(at)).collect(),
            workers: members.iter().map(|it| it.workers).sum(),
            greatest_depth: GREATEST_DEPTH.min(1 + HELD_BYTES / (task_bytes * widest).max(1)),
            members,
            waiting: VecDeque::new(),
            avoiding: BTreeMap::new(),
            undealt: 0,
            failed_on: BTreeMap::new(),
            dealt: BTreeMap::new(),
            last_dealt: 0,
            recalled: 0,
            reviewed: 0,
            last_looked_at: 0,
            pace: Pace::default(),
        }
    }

    /// Each host, with the most tasks that it is given at once.
    pub(super) fn hosts(&self) -> impl Iterator<Item = (Host, usize)> {
        let members = self.members.iter();
        members.map(|member| (member.host, member.workers * self.greatest_depth))
    }

    pub(super) fn has_work(&self) -> bool {
        self.undealt != 0 || !self.dealt.is_empty()
    }

    /// Whether it has tasks to deal, and every host is out.
    pub(super) fn lacks_hosts(&self) -> bool {
        self.undealt != 0 && self.order.is_empty()
    }

    /// Whether it has work, and every host is out or has none of its workers.
    pub(super) fn lacks_workers(&self) -> bool {
        let is_useless = |it: &Member| it.is_absent || it.fitness == Fitness::Out;
        self.has_work() && self.members.iter().all(is_useless)
    }

    /// Has a task wait for a host. It avoids those where it has `failed`, of which the latest comes
    /// first, and then the one that it has `left` without starting.
    pub(super) fn add(
        &mut self,
        task: usize,
        failed: impl Iterator<Item = Host>,
        left: Option<Host>,
    ) {
        // It cannot avoid them all, so the earliest failures are forgiven.
        let most = self.order.len().saturating_sub(1).max(1);
        let mut avoided = Vec::new();
        for host in failed {
            let position = self.positions.get(&host);
            let is_in = position.is_some_and(|it| self.members[*it].fitness != Fitness::Out);
            if is_in && avoided.len() < most && !avoided.contains(&host) {
                avoided.push(host);
            }
        }
        if !avoided.is_empty() {
            self.failed_on.insert(task, avoided.clone());
        }
        let left = left.filter(|host| avoided.len() < most && !avoided.contains(host));
        avoided.extend(left);

        self.undealt += 1;
        if avoided.is_empty() {
            return self.waiting.push_back(task);
        }
        avoided.sort_unstable();
        self.avoiding.entry(avoided).or_default().push_back(task);
    }

    /// Forgets the undealt tasks that `is_gone` picks.
    pub(super) fn remove_undealt(&mut self, is_gone: impl Fn(usize) -> bool) {
        self.undealt = 0;
        for queue in self.avoiding.values_mut().chain([&mut self.waiting]) {
            queue.retain(|task| !is_gone(*task));
            self.undealt += queue.len();
        }
        self.avoiding.retain(|_, queue| !queue.is_empty());
    }

    /// Adds to `routed` all the tasks that hosts have room for, serving the least loaded first.
    pub(super) fn deal(&mut self, routed: &mut Vec<Routed>, now: Instant) {
        while self.undealt != 0 {
            let share = self.undealt / self.workers.max(1) / SHARE_OF_WAITING;
            let depth = share.max(LEAST_DEPTH).min(self.greatest_depth);

            // A host that holds many gets more only when half have gone. One message and one entry
            // of its store then serve many tasks, and not one for each ending.
            let low_water = depth.min(LEAST_DEPTH).max(depth / 2);
            let Some(position) = self.choose(low_water) else {
                return;
            };
            let member = &self.members[position];
            let count = match member.fitness {
                Fitness::Stuck => 1,
                _ => ((depth - low_water) * member.workers).max(1),
            };
            self.give(position, count, routed, now);
        }
    }

    /// A member that holds fewer tasks than `depth` for each worker, and may take one that waits.
    fn choose(&self, depth: usize) -> Option<usize> {
        let &(best, ..) = self.order.first()?;

        // Full members come last among those of their fitness, so the search ends at the first.
        for (fitness, limit) in [
            (Fitness::Fit, depth * FULL_LOAD),
            (Fitness::Stuck, 1),
            (Fitness::Draining, depth * FULL_LOAD),
        ] {
            if fitness == Fitness::Draining && best != fitness {
                break;
            }
            for &(.., position) in self.order.range((fitness, 0, 0)..(fitness, limit, 0)) {
                if self.queue_for(&self.members[position], 0).is_some() {
                    return Some(position);
                }
            }
        }
        None
    }

    /// Gives a member up to `count` tasks.
    fn give(&mut self, position: usize, count: usize, routed: &mut Vec<Routed>, now: Instant) {
        let mut given = Vec::with_capacity(count);
        while given.len() < count
            && let Some(avoided) = self.queue_for(&self.members[position], given.len())
        {
            let avoided = avoided.to_vec();
            let task = self.take_undealt(&avoided);
            self.last_dealt += 1;
            self.dealt.insert(task, (position, self.last_dealt));
            given.push((self.last_dealt, task));
        }

        let Member { host, set, .. } = self.members[position];
        let takers = Takers::PoolSet(set);
        routed.extend(given.iter().map(|&(_, task)| Routed { task, host, takers }));
        self.change(position, now, |member| member.held.extend(given));
    }

    /// The queue from which `member` may take once it has been `given` this many more, named by the
    /// hosts that its tasks avoid. Tasks that have been dealt before come first.
    fn queue_for(&self, member: &Member, given: usize) -> Option<&[Host]> {
        if self.is_too_slow(member, member.held.len() + given) {
            return None;
        }
        let suits = |avoided: &&Vec<Host>| {
            avoided.binary_search(&member.host).is_err() || !self.has_rival(member, avoided)
        };
        match self.avoiding.keys().find(suits) {
            Some(avoided) => Some(avoided.as_slice()),
            None if self.waiting.is_empty() => None,
            None => Some(&[]),
        }
    }

    /// Whether a member that is not `avoided` is at least as fit as this one.
    fn has_rival(&self, member: &Member, avoided: &[Host]) -> bool {
        let serves = |&(fitness, _, position): &(Fitness, usize, usize)| {
            let host = self.members[position].host;
            fitness <= member.fitness && avoided.binary_search(&host).is_err()
        };
        self.order.iter().take(avoided.len() + 1).any(serves)
    }

    fn take_undealt(&mut self, avoided: &[Host]) -> usize {
        self.undealt -= 1;
        let Some(queue) = self.avoiding.get_mut(avoided) else {
            return self.waiting.pop_front().expect("the queue was chosen");
        };

        let task = queue.pop_front().expect("an empty queue is removed");
        if queue.is_empty() {
            self.avoiding.remove(avoided);
        }
        task
    }

    fn has_failed_on(&self, task: usize, host: Host) -> bool {
        let hosts = self.failed_on.get(&task);
        hosts.is_some_and(|hosts| hosts.contains(&host))
    }

    /// Whether all other tasks would have ended before `member` could end one that has this many
    /// ahead of it.
    fn is_too_slow(&self, member: &Member, ahead: usize) -> bool {
        if self.pace.endings == 0 || self.dealt.is_empty() || self.workers == 0 {
            return false;
        }
        let usual = self.pace.mean(self.workers);
        let own = member.pace.mean(member.workers);

        let all_done = usual * ((self.undealt + self.dealt.len()) / self.workers + 1) as f64;
        let own_done = own * (ahead / member.workers + 1) as f64;
        own > SLOW_FACTOR * usual && SLOW_MARGIN * own_done > all_done
    }

    /// Looks at the next host in turn, and returns the tasks to ask back because it has turned out to
    /// be too slow for them.
    pub(super) fn recall_late(&mut self, now: Instant) -> Vec<usize> {
        // A pool to which the round gives no tasks need not have a host.
        if self.dealt.is_empty() {
            return Vec::new();
        }
        self.last_looked_at = (self.last_looked_at + 1) % self.members.len();
        let position = self.last_looked_at;
        self.change(position, now, |_| ());

        let mut recalled = Vec::new();
        loop {
            let member = &self.members[position];
            match member.held.last_key_value() {
                // A task that has failed elsewhere may have no better place.
                Some((&number, task))
                    if member.held.len() > member.workers
                        && !self.failed_on.contains_key(task)
                        && self.is_too_slow(member, member.held.len() - 1) =>
                {
                    recalled.push(self.recall(position, number, now));
                }
                _ => return recalled,
            }
        }
    }

    /// A task to ask back, because it waits at its host while another has an idle worker.
    pub(super) fn recall_surplus(&mut self, now: Instant) -> Option<usize> {
        let is_idle = |&&(_, load, _): &&(Fitness, usize, usize)| load < FULL_LOAD;
        let fit = self.order.range(..(Fitness::Stuck, 0, 0));
        let idle = fit.clone().take_while(is_idle);
        let mut idle = idle.map(|&(.., position)| &self.members[position]);
        let taker = idle.find(|member| !self.is_too_slow(member, member.held.len()))?;

        let &(.., fullest) = fit.clone().next_back()?;
        let giver = &self.members[fullest];
        let is_wanted = self.undealt + self.recalled < taker.workers - taker.held.len();
        if !is_wanted || giver.held.len() <= giver.workers {
            return None;
        }

        // The task that was dealt last is the least likely to have started.
        let surplus = giver.held.len() - giver.workers;
        let mut queued = giver.held.iter().rev().take(surplus);
        let (&number, _) = queued.find(|(_, task)| !self.has_failed_on(**task, taker.host))?;
        Some(self.recall(fullest, number, now))
    }

    /// The tasks to ask back, because they have not started since the last review and another host
    /// has an idle worker.
    pub(super) fn review(
        &mut self,
        is_running: impl Fn(usize) -> bool,
        now: Instant,
    ) -> Vec<usize> {
        // A host stands still if it has had a task for a whole interval, and has run none.
        let overdue = ..=std::mem::replace(&mut self.reviewed, self.last_dealt);
        for position in 0..self.members.len() {
            // Short tasks end without ever being known to run.
            let member = &mut self.members[position];
            let stands_still = !std::mem::take(&mut member.has_progressed)
                && member.held.range(overdue).next().is_some()
                && !member.held.values().any(|task| is_running(*task));
            if stands_still && member.fitness == Fitness::Fit {
                self.change(position, now, |member| member.fitness = Fitness::Stuck);
            }
        }

        // No more are asked back than idle workers could start at once.
        let idle = |member: &Member| match member.fitness {
            Fitness::Fit | Fitness::Stuck => member.capacity().saturating_sub(member.held.len()),
            Fitness::Draining | Fitness::Out => 0,
        };
        let idle: Vec<usize> = self.members.iter().map(idle).collect();
        let mut room = idle.iter().sum::<usize>().saturating_sub(self.undealt);

        let takers = self
            .members
            .iter()
            .zip(&idle)
            .filter(|(_, room)| **room != 0);
        let takers: Vec<Host> = takers.map(|(member, _)| member.host).collect();

        let mut recalled = Vec::new();
        for (position, own_room) in idle.into_iter().enumerate() {
            // Only a host that stands still is worse than one where the task has failed.
            let member = &self.members[position];
            let has_better_place = |task: usize| {
                let is_better = |it: &Host| *it != member.host && !self.has_failed_on(task, *it);
                member.fitness != Fitness::Fit || takers.iter().any(is_better)
            };
            let held = member.held.range(overdue).rev();
            let queued = held.filter(|(_, task)| !is_running(**task) && has_better_place(**task));
            let numbers = queued.map(|(number, _)| *number);
            for number in Vec::from_iter(numbers.take(room.saturating_sub(own_room))) {
                recalled.push(self.recall(position, number, now));
                room -= 1;
            }
        }
        recalled
    }

    fn recall(&mut self, position: usize, number: u64, now: Instant) -> usize {
        self.recalled += 1;
        let task = self.change(position, now, |member| member.held.remove(&number));
        task.expect("the caller has found it")
    }

    /// Notes that a worker has taken a task.
    pub(super) fn on_started(&mut self, task: usize, now: Instant) {
        let (position, number) = self.dealt[&task];
        let was_recalled = self.change(position, now, |member| {
            member.on_progress();
            member.held.insert(number, task).is_none()
        });
        self.recalled -= usize::from(was_recalled);
    }

    /// Notes that a host no longer has a task, which `has_run` there or has come back.
    pub(super) fn on_returned(&mut self, task: usize, has_run: bool, now: Instant) {
        let (position, number) = self.dealt.remove(&task).expect("the task is out");
        let was_recalled = self.change(position, now, |member| {
            if has_run {
                member.on_progress();
                member.pace.endings += 1;
            }
            member.held.remove(&number).is_none()
        });
        self.recalled -= usize::from(was_recalled);
        self.pace.endings += u32::from(has_run);

        // The next stage's tasks take another time.
        if !self.has_work() {
            self.forget_paces();
        }
    }

    /// Notes what a host has said of its workers.
    pub(super) fn on_absence(&mut self, host: Host, is_absent: bool) {
        // A host also says that the absence is over when its tasks have been withdrawn.
        if let Some(&position) = self.positions.get(&host)
            && (is_absent || !self.members[position].held.is_empty())
        {
            self.members[position].is_absent = is_absent;
        }
    }

    pub(super) fn set_fitness(&mut self, host: Host, fitness: Fitness, now: Instant) {
        if let Some(&position) = self.positions.get(&host)
            && self.members[position].fitness != fitness
        {
            self.change(position, now, |member| member.fitness = fitness);
            self.forget_paces();
        }
    }

    fn forget_paces(&mut self) {
        if std::mem::take(&mut self.pace).busy.is_zero() {
            return;
        }
        for member in &mut self.members {
            member.pace = Pace::default();
        }
    }

    /// Changes a member, and keeps its pace and its place in the order true.
    fn change<T>(
        &mut self,
        position: usize,
        now: Instant,
        act: impl FnOnce(&mut Member) -> T,
    ) -> T {
        let member = &mut self.members[position];
        let elapsed = now - std::mem::replace(&mut member.paced_until, now);
        let busy = elapsed * member.held.len().min(member.workers) as u32;
        member.pace.busy += busy;
        self.pace.busy += busy;

        if self.order.remove(&member.key(position)) {
            self.workers -= member.workers;
        }
        let result = act(member);
        if member.fitness != Fitness::Out {
            self.order.insert(member.key(position));
            self.workers += member.workers;
        }
        result
    }
}
