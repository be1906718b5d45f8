//! A task's side of the exchange of rows, which is the same in a worker and in the coordinator.

use std::sync::{Arc, OnceLock};

use super::outcome::Ending;
use crate::error::error;
use crate::mailbox::{Locations, SharedList, TaskContext, TaskInputs, Watch};
use crate::plan::TaskView;
use crate::{
    Edge, Error, ErrorKind, Failure, Output, Partition, PlanView, Result, StageId, StageInput, View,
};

/// A plan's materialized edges in ascending order, once a task has needed them.
type Edges = OnceLock<Vec<(StageId, StageId)>>;

/// What a worker's last task with mailboxes has worked out, so that setting up its next one of that
/// round costs the same however large the plan is.
#[derive(Default)]
pub(crate) struct RoundCache {
    ticket: u64,
    edges: Arc<Edges>,
    lists: Vec<Arc<SharedList>>,
}

/// One task's mailboxes, if its round has any.
#[derive(Default)]
pub(crate) struct TaskExchange(Option<Box<Mailboxes>>);

struct Mailboxes {
    stage: StageId,
    context: Arc<TaskContext>,
    inputs: TaskInputs,
    edges: Arc<Edges>,
}

impl TaskExchange {
    pub(crate) fn open(
        locations: Locations,
        task: &TaskView<'_>,
        watch: Watch,
        cache: &mut RoundCache,
    ) -> Result<Self> {
        if cache.ticket != locations.ticket {
            cache.ticket = locations.ticket;
            cache.edges = Arc::default();
        }
        let share = |encoded: &&[u8]| {
            let cached = cache.lists.iter().find(|list| list.encoded == *encoded);
            cached.map_or_else(|| SharedList::new(encoded), Arc::clone)
        };
        cache.lists = task.lists.iter().map(share).collect();

        Ok(Self(Some(Box::new(Mailboxes {
            stage: task.stage,
            context: TaskContext::new(locations, task, watch)?,
            inputs: TaskInputs::new(task.inputs, cache.lists.clone()),
            edges: Arc::clone(&cache.edges),
        }))))
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn input(&self, from: StageId) -> Result<StageInput> {
        let mailboxes = self.mailboxes()?;
        mailboxes.inputs.get(&mailboxes.context, from)
    }

    pub(crate) fn inputs(&self, from: StageId) -> Result<Vec<Partition>> {
        self.input(from)?.all_partitions()
    }

    /// The stages that will read the task's outputs, in ascending order.
    pub(super) fn consumers(&self, view: &View) -> Result<Vec<StageId>> {
        let Some(mailboxes) = &self.0 else {
            return Ok(Vec::new());
        };
        let mut consumers = Vec::new();
        for &(_, to) in mailboxes.edges(view.plan()?)? {
            if view.round()?.task_count(to)? > 0 {
                consumers.push(to);
            }
        }
        Ok(consumers)
    }

    /// `view` is the task's, unless it has been released.
    pub(super) fn output(&self, view: Result<&View>, to: StageId) -> Result<Output> {
        let mailboxes = self.mailboxes()?;
        let view = view.map_err(|error| mailboxes.context.note_output(to.0, error))?;

        let from = mailboxes.stage;
        let edges = mailboxes.edges(view.plan()?)?;
        if edges.binary_search(&(from, to)).is_err() {
            return Err(error!(
                InvalidInput,
                "no materialized edge leads from stage {from} to {to}"
            ));
        }
        Output::create(&mailboxes.context, to, view.round()?.task_count(to)?)
    }

    /// Commits an empty output for each consumer that the task has not started one for.
    pub(super) fn skip_outputs(&self, view: &View) -> Result<()> {
        for to in self.consumers(view)? {
            if !self.mailboxes()?.context.has_started_output(to) {
                self.output(Ok(view), to)?.commit()?;
            }
        }
        Ok(())
    }

    /// Ends the task's use of mailboxes, and makes `ending` true to what came of that. If it turns a
    /// success into a failure, it returns the error for the engine.
    pub(crate) fn end(&mut self, ending: &mut Ending) -> Result<()> {
        let Some(mailboxes) = self.0.take() else {
            return Ok(());
        };
        // In a forked child, the locks may belong to threads that are gone.
        mailboxes.context.check_process()?;
        let stop = mailboxes.context.check().err();
        let tally = mailboxes.context.end();
        mailboxes.inputs.close();

        let mut verdict = Ok(());
        if let Ending::Succeeded(success) = ending {
            let Some(cause) = tally.error else {
                success.committed = tally.committed;
                return Ok(());
            };
            let message = format!("the task cannot succeed, as it has lost rows: {cause}");
            let error = Error::new(cause.kind(), message);
            *ending = Ending::Failed(Failure::from(error.clone()));

            // It is no slip of the engine's to end a task that has been cancelled in this way.
            if stop.is_none_or(|stop| stop.kind() == ErrorKind::Finished) {
                verdict = Err(error);
            }
        }
        if let Ending::Failed(failure) = ending {
            failure.unreadable = tally.unreadable;
        }
        verdict
    }

    fn mailboxes(&self) -> Result<&Mailboxes> {
        let mailboxes = self.0.as_deref().ok_or_else(|| {
            error!(
                InvalidInput,
                "this round has no mailboxes; give its plan a materialized edge, and place the \
                 consumer or keep the outputs"
            )
        })?;
        mailboxes.context.check_process()?;
        Ok(mailboxes)
    }
}

impl Mailboxes {
    /// The materialized edges that leave the task's stage, in ascending order.
    fn edges(&self, plan: PlanView<'_>) -> Result<&[(StageId, StageId)]> {
        let edges = match self.edges.get() {
            Some(edges) => edges,
            None => {
                let edges = materialized_edges(plan)?;
                self.edges.get_or_init(|| edges)
            }
        };

        let start = edges.partition_point(|(from, _)| *from < self.stage);
        let end = edges.partition_point(|(from, _)| *from <= self.stage);
        Ok(&edges[start..end])
    }
}

fn materialized_edges(plan: PlanView<'_>) -> Result<Vec<(StageId, StageId)>> {
    let mut edges: Vec<_> = plan
        .edges()?
        .into_iter()
        .filter(|(_, _, kind)| *kind == Edge::Materialized)
        .map(|(from, to, _)| (from, to))
        .collect();
    edges.sort_unstable();
    edges.dedup();
    Ok(edges)
}
