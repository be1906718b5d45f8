//! One task's connection to its round's mailboxes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::catalog::{Catalog, SourceTable, damaged_list};
use super::context::{TaskContext, Watch};
use super::handle::Locations;
use super::id::OutputId;
use super::input::{Partition, StageInput};
use super::ledger::Ledger;
use super::output::Output;
use crate::error::error;
use crate::plan::MailboxFormat;
use crate::{Error, Result, StageId};

/// How a task was told of its inputs. It writes its outputs in the same format.
#[derive(Debug)]
pub(crate) enum InputRecords {
    V1 {
        handles: Vec<u8>,
    },
    V2 {
        /// An encoded `Inputs`.
        inputs: Vec<u8>,
        sources: Arc<SourceTable>,
    },
}

#[derive(Debug)]
pub(crate) struct Exchange {
    context: Arc<TaskContext>,
    stage: StageId,
    records: InputRecords,
    /// Kept, so that asking again costs nothing, and loses nothing that has been read ahead.
    inputs: Mutex<HashMap<StageId, StageInput>>,
    ledger: Arc<Ledger>,
}

impl Exchange {
    /// For a task of `stage`.
    pub(crate) fn new(
        locations: Locations,
        stage: StageId,
        records: InputRecords,
        watch: Watch,
    ) -> Arc<Self> {
        Arc::new(Self {
            ledger: Arc::new(Ledger::new(locations.quota)),
            context: Arc::new(TaskContext::new(locations, watch)),
            stage,
            records,
            inputs: Mutex::default(),
        })
    }

    /// For a task of `stage` in the coordinator, with its encoded `Inputs` and `Sources`.
    pub(crate) fn for_consumer(
        locations: Locations,
        stage: StageId,
        inputs: Vec<u8>,
        sources: Vec<u8>,
        watch: Watch,
    ) -> Arc<Self> {
        let sources = Arc::new(SourceTable::new(sources));
        let records = InputRecords::V2 { inputs, sources };
        Self::new(locations, stage, records, watch)
    }

    /// Reads what [`Locations::encode`] wrote.
    pub(crate) fn decode_locations(bytes: &[u8]) -> Result<Locations> {
        Locations::decode(bytes).ok_or_else(damaged_list)
    }

    pub(crate) fn format(&self) -> MailboxFormat {
        match self.records {
            InputRecords::V1 { .. } => MailboxFormat::V1,
            InputRecords::V2 { .. } => MailboxFormat::V2,
        }
    }

    /// Starts the output of the task with the index `producer` to the stage `to`.
    pub(crate) fn output(&self, producer: u32, to: StageId, partitions: u32) -> Result<Output> {
        let id = OutputId {
            from: self.stage.0,
            producer,
            to: to.0,
        };
        Output::create(&self.context, &self.ledger, self.format(), id, partitions)
    }

    /// All that the task reads from the stage `from`.
    pub(crate) fn input(&self, from: StageId) -> Result<StageInput> {
        // No caller waits here, as in a forked child the lock may be held for ever.
        let Ok(mut inputs) = self.inputs.try_lock() else {
            return self.decode_input(from);
        };
        if let Some(input) = inputs.get(&from) {
            return Ok(input.clone());
        }

        let input = self.decode_input(from)?;
        inputs.insert(from, input.clone());
        Ok(input)
    }

    fn decode_input(&self, from: StageId) -> Result<StageInput> {
        let catalog = match &self.records {
            InputRecords::V1 { handles } => {
                Catalog::from_handles(handles, self.context.locations.ticket, from.0)?
            }
            InputRecords::V2 { inputs, sources } => {
                Catalog::from_records(inputs, sources, self.stage.0, from.0)?
            }
        };
        Ok(StageInput::new(&self.context, catalog))
    }

    /// Every partition of [`Self::input`], empty or not.
    pub(crate) fn inputs(&self, from: StageId) -> Result<Vec<Partition>> {
        self.input(from)?.all_partitions()
    }

    /// Ends the task's use of mailboxes. Returns what it has committed: handles in format 1, and an
    /// encoded `Commits` in format 2.
    pub(crate) fn end(&self) -> Vec<u8> {
        self.context.end();
        self.ledger.close()
    }
}

pub(crate) fn not_staged() -> Error {
    error!(
        InvalidInput,
        "this round has no mailboxes; give its plan a materialized edge, make it staged, and \
         place the consumer or keep the outputs"
    )
}
