//! Sets up a task's mailboxes, at a cost that does not grow with its plan.

use std::sync::{Arc, OnceLock};

use crate::mailbox::{Exchange, InputRecords, SourceTable, Watch};
use crate::plan::{MailboxFormat, TaskView};
use crate::{Edge, PlanView, Result, StageId};

/// A plan's materialized edges in ascending order, once a task has needed them.
type Edges = OnceLock<Vec<(StageId, StageId)>>;

/// What the last task with mailboxes has worked out, for the worker's next task of that round.
#[derive(Debug, Default)]
pub(super) struct RoundCache {
    /// With the ticket of their round.
    edges: Option<(u64, Arc<Edges>)>,
    sources: Option<Arc<SourceTable>>,
}

#[derive(Debug)]
pub(super) struct Mailboxes {
    pub(super) exchange: Arc<Exchange>,
    edges: Arc<Edges>,
}

impl RoundCache {
    /// `locations` are encoded, as the round has them.
    pub(super) fn open(
        &mut self,
        locations: &[u8],
        task: &TaskView<'_>,
        watch: Watch,
    ) -> Result<Mailboxes> {
        let locations = Exchange::decode_locations(locations)?;
        let records = match task.format {
            MailboxFormat::V1 => InputRecords::V1 {
                handles: task.inputs.to_vec(),
            },
            MailboxFormat::V2 => InputRecords::V2 {
                inputs: task.inputs.to_vec(),
                sources: self.sources(task.sources),
            },
        };
        Ok(Mailboxes {
            edges: self.edges(locations.ticket),
            exchange: Exchange::new(locations, task.stage, records, watch),
        })
    }

    fn edges(&mut self, ticket: u64) -> Arc<Edges> {
        if let Some((cached_ticket, edges)) = &self.edges
            && *cached_ticket == ticket
        {
            return Arc::clone(edges);
        }
        let edges = Arc::default();
        self.edges = Some((ticket, Arc::clone(&edges)));
        edges
    }

    fn sources(&mut self, encoded: &[u8]) -> Arc<SourceTable> {
        if let Some(sources) = &self.sources
            && sources.encoded() == encoded
        {
            return Arc::clone(sources);
        }
        let sources = Arc::new(SourceTable::new(encoded.to_vec()));
        self.sources = Some(Arc::clone(&sources));
        sources
    }
}

impl Mailboxes {
    /// The materialized edges that leave the stage `from`, in ascending order.
    pub(super) fn edges_from(
        &self,
        plan: PlanView<'_>,
        from: StageId,
    ) -> Result<&[(StageId, StageId)]> {
        let edges = match self.edges.get() {
            Some(edges) => edges,
            None => {
                let edges = materialized_edges(plan)?;
                self.edges.get_or_init(|| edges)
            }
        };

        let start = edges.partition_point(|(stage, _)| *stage < from);
        let end = edges.partition_point(|(stage, _)| *stage <= from);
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
