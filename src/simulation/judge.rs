//! What each query was asked to do, what its workers did, and the invariants that join the two.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::actions::padding;
use super::rows::{assert_each_row_once, decode_outcome};
use crate::store::inbox::OUTCOME_PART_BYTES;
use crate::{Broadcast, Error, ErrorKind, Key, Outcomes, Plan, Result, StageId};

/// A task: stage and index.
pub(super) type TaskId = (u32, u32);

#[derive(Clone, Debug)]
pub(super) enum TaskSpec {
    OnHost {
        host: usize,
        workers: Vec<u32>,
    },
    /// On the query's pool.
    Anywhere,
}

/// What a query is, in the simulation's own terms.
#[derive(Clone, Debug)]
pub(super) struct Spec {
    pub(super) coordinator: usize,
    pub(super) session: u64,
    pub(super) plan: Plan,
    pub(super) params_len: usize,
    /// What the tasks of one stage read beside the plan.
    pub(super) broadcast: Option<(StageId, Broadcast)>,
    /// Whether the first task of each stage has an outcome that travels in parts.
    pub(super) has_long_outcomes: bool,
    pub(super) tasks: BTreeMap<TaskId, TaskSpec>,
    /// The indexes of the tasks that run, in a round of one stage. `None` for all.
    pub(super) only: Option<Vec<u32>>,
    /// The hosts of its pool, which has all their workers.
    pub(super) pool: Vec<usize>,
    pub(super) keyed_hosts: Vec<usize>,
    /// Whether its tasks deal their rows in another order each time.
    pub(super) varies: bool,
    /// Whether a host loses files once the first task of its last stage has returned rows.
    pub(super) meets_late_loss: bool,
    /// Whether some of its tasks read as they start, and end much later.
    pub(super) has_stragglers: bool,
    /// How many tasks of its last stage return each row.
    pub(super) copies: usize,
    /// Whether none of its tasks can end before all have started.
    pub(super) streams: bool,
    pub(super) is_staged: bool,
    pub(super) queues: bool,
    pub(super) waits_for_space: bool,
    pub(super) attempts: u32,
    pub(super) timeout: Duration,
    pub(super) task_time: Duration,
    /// One task in this many reports a failure, of which half are worth retrying. 0 for none.
    pub(super) failure_odds: u32,
    /// The job whose kept outputs it writes or reads.
    pub(super) job: Option<usize>,
}

impl Spec {
    /// Far longer than any fault lasts, so that only a hang gets there.
    pub(super) const LONG: Duration = Duration::from_secs(30);

    /// More than the faults of any script can use up.
    pub(super) const ENOUGH_ATTEMPTS: u32 = 30;

    /// A query with no tasks yet, which waits for whatever it needs.
    pub(super) fn new(plan: Plan) -> Self {
        Self {
            coordinator: 0,
            session: 0,
            plan,
            params_len: 0,
            broadcast: None,
            has_long_outcomes: false,
            tasks: BTreeMap::new(),
            only: None,
            pool: Vec::new(),
            keyed_hosts: Vec::new(),
            varies: false,
            meets_late_loss: false,
            has_stragglers: false,
            copies: 1,
            streams: false,
            is_staged: false,
            queues: true,
            waits_for_space: true,
            attempts: 1,
            timeout: Self::LONG,
            task_time: Duration::from_millis(1),
            failure_odds: 0,
            job: None,
        }
    }

    /// Adds the next task of `stage`.
    pub(super) fn place(&mut self, stage: u32, host: usize, workers: &[u32]) {
        let workers = workers.into();
        self.add(stage, TaskSpec::OnHost { host, workers });
    }

    pub(super) fn add(&mut self, stage: u32, task: TaskSpec) {
        let last = self.tasks.range((stage, 0)..=(stage, u32::MAX)).next_back();
        let index = last.map_or(0, |((_, index), _)| index + 1);
        self.tasks.insert((stage, index), task);
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = usize> {
        let of_tasks = self.tasks.values().filter_map(|task| match task {
            TaskSpec::OnHost { host, .. } => Some(*host),
            TaskSpec::Anywhere => None,
        });
        of_tasks.chain(self.keyed_hosts.iter().chain(&self.pool).copied())
    }

    /// What follows the rows in the outcome of the task with this index.
    pub(super) fn outcome_tail(&self, index: u32) -> &'static [u8] {
        static TAIL: LazyLock<Vec<u8>> =
            LazyLock::new(|| padding(OUTCOME_PART_BYTES as usize + 100, 1));
        match self.has_long_outcomes && index == 0 {
            true => TAIL.as_slice(),
            false => &[],
        }
    }

    fn task_count(&self) -> usize {
        self.only.as_ref().map_or(self.tasks.len(), Vec::len)
    }

    /// Whether it must succeed whatever befalls its workers, its hosts and its files.
    pub(super) fn must_survive(&self) -> bool {
        !self.pool.is_empty() && !self.streams && self.attempts >= Self::ENOUGH_ATTEMPTS
    }

    /// A broken worker is broken for these queries only, as it would fail all others.
    pub(super) fn avoids_broken_workers(&self) -> bool {
        self.must_survive()
    }
}

/// One attempt of one task that a worker has taken.
#[derive(Debug)]
pub(super) struct Run {
    /// Unique in the whole simulation. It is also the task's outcome, and marks its files.
    pub(super) number: u32,
    pub(super) host: usize,
    pub(super) worker: u32,
    pub(super) was_killed: bool,
}

#[derive(Debug)]
pub(super) struct Record {
    pub(super) spec: Spec,
    pub(super) key: Key,
    pub(super) dispatched_at: Instant,
    /// By task and attempt.
    pub(super) runs: BTreeMap<(TaskId, u32), Run>,
    /// The tasks of its last stage that have returned rows, and whether one has done so twice.
    pub(super) results: BTreeSet<TaskId>,
    pub(super) has_repeated_a_result: bool,
    /// The errors that something in the script has given it a right to.
    pub(super) excuses: Vec<ErrorKind>,
    pub(super) was_finished_early: bool,
    pub(super) ended: Option<(Instant, Result<()>)>,
}

/// How often each thing of interest happened. A simulation in which it never does proves nothing.
#[derive(Debug, Default)]
pub(super) struct Coverage(BTreeMap<String, u64>);

impl Coverage {
    pub(super) fn note(&mut self, what: &str) {
        *self.0.entry(what.into()).or_default() += 1;
    }

    pub(super) fn add(&mut self, other: &Self) {
        for (what, count) in &other.0 {
            *self.0.entry(what.clone()).or_default() += count;
        }
    }

    pub(super) fn assert_everything_happened(&self) {
        let expected = [
            "success",
            "retried",
            "job done",
            "job rerun",
            "results superseded",
            "pool recovered",
            "lineage redone",
            "broken worker",
            "broadcast",
            "long outcome",
            "NotFound",
            "relayed",
            "drained",
            "full store",
            "lock wait",
            "Busy",
            "Cancelled",
            "Failed",
            "Full",
            "TimedOut",
            "Unreachable",
            "WorkerDied",
        ];
        for what in expected {
            assert!(
                self.0.contains_key(what),
                "never saw {what:?}: {:?}",
                self.0
            );
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Judge {
    /// A key's query number is its position here.
    pub(super) records: Vec<Record>,
    /// The last query whose first tasks each worker has had from each session of each coordinator.
    last_started: HashMap<(usize, u64, usize, u32), usize>,
    last_run: u32,
    /// Whether the script has taken any host's files, so that a consumer may not find them.
    pub(super) has_lost_files: bool,
    pub(super) has_cut_links: bool,
    /// A scenario that expects a refusal judges the errors itself.
    pub(super) is_lenient: bool,
    pub(super) coverage: Coverage,
}

impl Judge {
    /// Gives the open queries that `applies` to a right to fail with `kind`.
    pub(super) fn excuse(&mut self, kind: ErrorKind, applies: impl Fn(&Spec) -> bool) {
        for record in &mut self.records {
            if record.ended.is_none() && applies(&record.spec) {
                record.excuses.push(kind);
            }
        }
    }

    /// A worker has taken a task. Returns the number of that run.
    pub(super) fn on_start(
        &mut self,
        query: usize,
        task: TaskId,
        attempt: u32,
        host: usize,
        worker: u32,
    ) -> u32 {
        let record = &mut self.records[query];
        let spec = &record.spec;

        let (is_placed_there, takers) = match &spec.tasks[&task] {
            TaskSpec::OnHost { host: own, workers } => {
                (*own == host && workers.contains(&worker), workers.len())
            }
            TaskSpec::Anywhere => (spec.pool.contains(&host), usize::MAX),
        };
        let is_chosen = spec.only.as_ref().is_none_or(|only| only.contains(&task.1));
        assert!(
            is_placed_there && is_chosen,
            "task {task:?} of query {query} ran where it was not placed"
        );
        assert!(attempt < spec.attempts);

        // Later stages and attempts are sent later, as are a pool's tasks, and a round that does not
        // queue has no place in line. A task that comes back from a dead or stopped worker finds the
        // others of its set further on.
        let is_first = attempt == 0 && (task.0 == 0 || !spec.is_staged) && takers != usize::MAX;
        let may_have_come_back = takers > 1 && !record.excuses.is_empty();
        if spec.queues && is_first && !may_have_come_back {
            let line = (spec.coordinator, spec.session, host, worker);
            let last = self.last_started.entry(line).or_default();
            assert!(
                *last <= query,
                "worker {worker} of host {host} ran query {last} before {query}"
            );
            *last = query;
        }

        self.last_run += 1;
        let run = Run {
            number: self.last_run,
            host,
            worker,
            was_killed: false,
        };
        let earlier = record.runs.insert((task, attempt), run);
        assert!(
            earlier.is_none(),
            "an attempt of task {task:?} of query {query} ran twice"
        );
        self.last_run
    }

    /// Whether every task of a query has been taken by a worker.
    pub(super) fn have_all_started(&self, query: usize) -> bool {
        let record = &self.records[query];
        record.runs.len() == record.spec.task_count()
    }

    /// A task has not found a file that it was told of.
    pub(super) fn on_file_gone(&mut self, query: usize, now: Instant) {
        let record = &mut self.records[query];
        let may_be_gone = self.has_lost_files
            || record.ended.is_some()
            || record.spec.timeout <= now - record.dispatched_at;
        assert!(may_be_gone, "a file went before its consumer had run");
        record
            .excuses
            .extend([ErrorKind::NotFound, ErrorKind::Unreachable]);
    }

    pub(super) fn on_end(&mut self, query: usize, result: Result<Outcomes>, now: Instant) {
        let record = &mut self.records[query];
        match &result {
            Ok(outcomes) => {
                check_success(record, outcomes);
                self.coverage.note("success");
                if outcomes.tasks.iter().any(|task| task.attempt != 0) {
                    self.coverage.note("retried");
                }
                if record.spec.must_survive() && record.excuses.contains(&ErrorKind::Unreachable) {
                    self.coverage.note("pool recovered");
                }
                if record.spec.has_long_outcomes {
                    self.coverage.note("long outcome");
                }
                if record.has_repeated_a_result {
                    self.coverage.note("lineage redone");
                }
            }
            Err(error) => {
                assert!(
                    self.is_lenient || is_excused(record, error),
                    "query {query} failed: {error:?}\n{record:#?}"
                );
                self.coverage.note(&format!("{:?}", error.kind()));
            }
        }

        let is_in_time = now <= record.dispatched_at + record.spec.timeout;
        assert!(is_in_time, "query {query} outlived its deadline");
        record.ended = Some((now, result.map(drop)));
    }

    /// Every host that was told why a query failed was told the cause that its coordinator gave.
    pub(super) fn check_causes(&self, verdicts: &HashMap<Key, Error>) {
        let local_causes = BTreeSet::from([
            "the connection was lost",
            "its deadline passed",
            "its key was cancelled on this host",
        ]);

        for record in &self.records {
            let (Some(verdict), Some((_, result))) = (verdicts.get(&record.key), &record.ended)
            else {
                continue;
            };
            let told = verdict.to_string();
            if verdict.kind() == ErrorKind::Finished || local_causes.contains(&*told) {
                continue;
            }

            // A host that has not noticed a cut yet can hear of a session's end on a new connection.
            // The cause that was sent on the old one is lost.
            if self.has_cut_links && told == "the session ended" {
                continue;
            }

            let cause = result.as_ref().err().map(Error::to_string);
            assert!(
                cause.as_ref().is_some_and(|it| it.starts_with(&told)),
                "{told} for {cause:?}"
            );
        }
    }
}

fn check_success(record: &Record, outcomes: &Outcomes) {
    assert_eq!(outcomes.tasks.len(), record.spec.task_count());

    let mut rows = Vec::new();
    for outcome in &outcomes.tasks {
        let task = (outcome.stage.0, outcome.index);
        let run = record.runs.get(&(task, outcome.attempt));
        if record.was_finished_early && outcome.data.is_empty() {
            assert!(run.is_some() || !outcome.ran);
            continue;
        }

        let run = run.unwrap_or_else(|| panic!("task {task:?} succeeded without running"));
        let data = outcome
            .data
            .strip_suffix(record.spec.outcome_tail(outcome.index));
        let (number, returned) = decode_outcome(data.expect("a long outcome comes whole"));
        assert_eq!((number, outcome.worker), (run.number, Some(run.worker)));
        rows.extend(returned);
    }

    // A job's rounds are judged together.
    let spec = &record.spec;
    let has_mailboxes = spec.is_staged && !spec.plan.view().edges().unwrap().is_empty();
    if has_mailboxes && spec.job.is_none() && !record.was_finished_early {
        let first_stage = spec.tasks.keys().filter(|(stage, _)| *stage == 0);
        rows.sort_unstable();
        let copies = rows.chunks(spec.copies);
        assert!(copies.clone().all(|it| it == vec![it[0]; spec.copies]));
        assert_each_row_once(copies.map(|it| it[0]).collect(), first_stage.count() as u32);
    }
}

fn is_excused(record: &Record, error: &Error) -> bool {
    let spec = &record.spec;
    match error.kind() {
        ErrorKind::Busy if !spec.queues => true,
        ErrorKind::Full if !spec.waits_for_space => true,
        ErrorKind::TimedOut => spec.timeout < Spec::LONG,
        ErrorKind::Failed => error.failure().is_some_and(|failure| failure.code() != 0),

        ErrorKind::Cancelled => record.excuses.contains(&ErrorKind::Cancelled),
        _ if spec.must_survive() => false,

        // A loss can cost a later stage more attempts than it has.
        ErrorKind::Superseded | ErrorKind::NotFound if spec.attempts > 1 || spec.job.is_some() => {
            [ErrorKind::NotFound, ErrorKind::Unreachable]
                .iter()
                .any(|it| record.excuses.contains(it))
        }

        // A task that queues is lost with a worker only if that worker had taken it.
        ErrorKind::WorkerDied if spec.queues => {
            let task = (error.stage().unwrap().0, error.task().unwrap());
            let mut attempts = record.runs.range((task, 0)..=(task, u32::MAX));
            attempts.next_back().is_some_and(|(_, run)| run.was_killed)
        }
        kind => record.excuses.contains(&kind),
    }
}
