//! The barrier logic of one query: which groups may start, and when it has succeeded.
//!
//! A group is complete when each of its tasks has succeeded *and* each of its hosts has said that
//! no more reports will come. Both are flags that are set once, and only while the group runs, so a
//! doubled, stale or unexpected report changes nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::groups::Groups;
use super::outcomes::{GroupTiming, Outcome, Outcomes};
use super::round::{Host, Place};
use crate::error::error;
use crate::mailbox::{Handle, PartitionId};
use crate::{Result, StageId};

#[derive(Debug)]
pub(super) struct Task {
    pub(super) outcome: Outcome,
    pub(super) inputs: Vec<Handle>,
    group: usize,
    ended: bool,
}

/// One host's share of a group.
#[derive(Debug, Default)]
pub(super) struct Part {
    /// Indexes into `Schedule::tasks`.
    pub(super) tasks: Vec<usize>,
    closed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Group {
    pub(super) parts: BTreeMap<Host, Part>,
    /// Its tasks in the coordinator.
    pub(super) local: Vec<usize>,
    producers_left: usize,
    /// Tasks not yet ended, plus parts not yet closed.
    reports_left: usize,
    started: Option<Duration>,
    finished: Option<Duration>,
}

#[derive(Debug)]
pub(super) struct Schedule {
    pub(super) tasks: Vec<Task>,
    pub(super) groups: Vec<Group>,
    /// Every host that runs a task, in order. Handles name a host by its position here.
    pub(super) hosts: Vec<Host>,
    stages: BTreeMap<StageId, Range<usize>>,
    graph: Groups,
    /// The materialized edges again, as consumer and producer.
    feeders: std::collections::BTreeSet<(StageId, StageId)>,
    ready: Vec<usize>,
    running: usize,
    halted: bool,
    finishing: bool,
    began: Instant,
}

impl Schedule {
    pub(super) fn new(placement: &BTreeMap<StageId, Vec<Place>>, graph: Groups) -> Result<Self> {
        if let Some((from, _)) = graph
            .materialized
            .iter()
            .find(|(from, _)| placement[from].contains(&None))
        {
            return Err(error!(
                InvalidInput,
                "stage {from} runs in the coordinator, which serves no mailboxes; place it on a worker, \
                 or make its edges streaming"
            ));
        }
        let (mut tasks, mut stages) = (Vec::new(), BTreeMap::new());
        let mut groups: Vec<_> = graph
            .producer_counts()
            .into_iter()
            .map(|producers_left| Group {
                producers_left,
                ..Group::default()
            })
            .collect();
        for (number, group) in groups.iter_mut().enumerate() {
            for &stage in &graph.stages[number] {
                let first = tasks.len();
                for (index, place) in (0..).zip(&placement[&stage]) {
                    let (host, worker) = place.unzip();
                    host.map_or(&mut group.local, |host| {
                        &mut group.parts.entry(host).or_default().tasks
                    })
                    .push(tasks.len());
                    let outcome = Outcome {
                        stage,
                        index,
                        host,
                        worker,
                        ran: false,
                        data: Vec::new(),
                    };
                    tasks.push(Task {
                        outcome,
                        inputs: Vec::new(),
                        group: number,
                        ended: false,
                    });
                }
                group.reports_left += tasks.len() - first;
                stages.insert(stage, first..tasks.len());
            }
            group.reports_left += group.parts.len();
        }
        let mut hosts: Vec<_> = groups
            .iter()
            .flat_map(|group| group.parts.keys().copied())
            .collect();
        hosts.sort_unstable();
        hosts.dedup();
        Ok(Self {
            ready: (0..groups.len())
                .filter(|group| groups[*group].producers_left == 0)
                .collect(),
            feeders: graph
                .materialized
                .iter()
                .map(|&(from, to)| (to, from))
                .collect(),
            running: 0,
            halted: false,
            finishing: false,
            began: Instant::now(),
            tasks,
            groups,
            hosts,
            stages,
            graph,
        })
    }

    pub(super) fn has_mailboxes(&self) -> bool {
        !self.feeders.is_empty()
    }

    /// Each placed stage, followed by its number of tasks.
    pub(super) fn widths(&self) -> Vec<u32> {
        self.stages
            .iter()
            .flat_map(|(stage, tasks)| [stage.0, tasks.len() as u32])
            .collect()
    }

    /// Marks the groups whose producers are complete as running, and returns them.
    pub(super) fn start_ready(&mut self) -> Result<Vec<usize>> {
        let ready = std::mem::take(&mut self.ready);
        for &group in &ready {
            self.check_inputs(group)?;
            self.groups[group].started = Some(self.began.elapsed());
            self.running += 1;
        }
        Ok(ready)
    }

    /// The task that a report speaks of, if its ending is awaited.
    pub(super) fn awaited(&self, group: u32, host: Host, position: u32) -> Option<usize> {
        let group = self
            .groups
            .get(group as usize)
            .filter(|group| group.started.is_some())?;
        let task = *group.parts.get(&host)?.tasks.get(position as usize)?;
        (!self.tasks[task].ended).then_some(task)
    }

    /// Records a success, with the handles of the mailboxes that the task committed.
    pub(super) fn succeed(&mut self, task: usize, data: Vec<u8>, handles: &[u8]) -> Result<()> {
        let Outcome {
            stage, index, host, ..
        } = self.tasks[task].outcome;
        let foreign = |what: &dyn std::fmt::Display| {
            error!(
                Protocol,
                "task {index} of stage {stage} reported {what}, which is not its own"
            )
        };
        for handle in Handle::decode_all(handles).ok_or_else(|| foreign(&"a malformed mailbox"))? {
            let PartitionId {
                from,
                producer,
                to,
                partition,
            } = handle.id;
            let is_own = (from, producer) == (stage.0, index)
                && self.hosts.get(handle.host as usize).copied() == host
                && self.feeders.contains(&(StageId(to), stage));
            let consumer = is_own
                .then(|| self.stages[&StageId(to)].clone().nth(partition as usize))
                .flatten();
            self.tasks[consumer.ok_or_else(|| foreign(&handle.id))?]
                .inputs
                .push(handle);
        }
        let outcome = &mut self.tasks[task].outcome;
        (outcome.ran, outcome.data) = (true, data);
        self.end_task(task);
        Ok(())
    }

    /// Stops waiting for a task. Without a success, only a halted query may do this.
    pub(super) fn end_task(&mut self, task: usize) {
        if !std::mem::replace(&mut self.tasks[task].ended, true) {
            self.count_report(self.tasks[task].group);
        }
    }

    /// Records that `host` has no more reports for `group`.
    pub(super) fn close_part(&mut self, group: u32, host: Host) {
        let running = self
            .groups
            .get_mut(group as usize)
            .filter(|group| group.started.is_some());
        let Some(part) = running.and_then(|group| group.parts.get_mut(&host)) else {
            return;
        };
        if !std::mem::replace(&mut part.closed, true) {
            self.count_report(group as usize);
        }
    }

    fn count_report(&mut self, number: usize) {
        let group = &mut self.groups[number];
        group.reports_left -= 1;
        if group.reports_left != 0 {
            return;
        }
        group.finished = Some(self.began.elapsed());
        self.running -= 1;
        for consumer in self.graph.consumers(number).filter(|_| !self.halted) {
            self.groups[consumer].producers_left -= 1;
            self.ready
                .extend((self.groups[consumer].producers_left == 0).then_some(consumer));
        }
    }

    /// Lets the running groups end, and starts no more.
    pub(super) fn halt(&mut self) {
        self.halted = true;
        self.ready.clear();
    }

    /// Halts, and accepts that tasks end without running.
    pub(super) fn finish(&mut self) {
        self.halt();
        self.finishing = true;
    }

    pub(super) fn is_finishing(&self) -> bool {
        self.finishing
    }

    pub(super) fn is_complete(&self) -> bool {
        self.running == 0 && self.ready.is_empty()
    }

    /// The running tasks that have not ended.
    pub(super) fn outstanding(&self) -> impl Iterator<Item = &Outcome> {
        let is_running = |task: &&Task| !task.ended && self.groups[task.group].started.is_some();
        self.tasks
            .iter()
            .filter(is_running)
            .map(|task| &task.outcome)
    }

    /// Each task of `group` must have exactly one mailbox from each task that feeds it.
    fn check_inputs(&mut self, group: usize) -> Result<()> {
        for &to in &self.graph.stages[group] {
            let feeders = self
                .feeders
                .range((to, StageId(0))..=(to, StageId(u32::MAX)));
            for (partition, task) in (0..).zip(&mut self.tasks[self.stages[&to].clone()]) {
                task.inputs.sort_unstable_by_key(|handle| handle.id);
                if let Some(pair) = task.inputs.windows(2).find(|pair| pair[0].id == pair[1].id) {
                    return Err(error!(Protocol, "{} was reported twice", pair[0].id));
                }
                let mut found = task.inputs.iter().map(|handle| handle.id);
                let mut expected = feeders.clone().flat_map(|(_, from)| {
                    (0..self.stages[from].len() as u32).map(move |producer| PartitionId {
                        from: from.0,
                        producer,
                        to: to.0,
                        partition,
                    })
                });
                if let Some(id) = expected.find(|id| found.next() != Some(*id)) {
                    return Err(error!(
                        Failed,
                        "{id} is missing; its producer succeeded without committing its output"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Checks the mailboxes of every group that ran once more, and gives up the results. Nothing
    /// should have changed them since it started; the check guards this module, not the peers.
    pub(super) fn conclude(&mut self) -> Result<Outcomes> {
        let mut outcomes = Outcomes::default();
        for number in 0..self.groups.len() {
            if let Group {
                started: Some(started),
                finished: Some(finished),
                ..
            } = self.groups[number]
            {
                self.check_inputs(number)?;
                outcomes.groups.push(GroupTiming {
                    stages: self.graph.stages[number].clone(),
                    started,
                    finished,
                });
            }
        }
        let take = |task: &mut Task| Outcome {
            data: std::mem::take(&mut task.outcome.data),
            ..task.outcome
        };
        outcomes.tasks = self.tasks.iter_mut().map(take).collect();
        outcomes
            .tasks
            .sort_by_key(|outcome| (outcome.stage, outcome.index));
        Ok(outcomes)
    }
}
