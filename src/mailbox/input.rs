//! What a task reads: its input from a stage, worked out from the coordinator's records, and the
//! partitions of which that consists.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use prost::Message;

use super::batches::Batches;
use super::context::TaskContext;
use super::format::FileId;
use super::reader::Reader;
use super::records::{BROADCAST, Inputs, Listed, Piece, PieceList, Source, damaged_list};
use crate::error::error;
use crate::sys::sync::unpoisoned;
use crate::{ErrorKind, Result, StageId};

/// The longest list of partitions that is made: half a gibibyte.
const MAX_PARTITIONS: usize = 1 << 24;

/// An encoded [`PieceList`], decoded on first use. The tasks that one worker runs in a row share it,
/// as it can be as long as the stage before is wide.
pub(crate) struct SharedList {
    pub(crate) encoded: Vec<u8>,
    /// `None` if the bytes are malformed.
    decoded: OnceLock<Option<DecodedList>>,
}

impl SharedList {
    pub(crate) fn new(encoded: &[u8]) -> Arc<Self> {
        Arc::new(Self {
            encoded: encoded.into(),
            decoded: OnceLock::new(),
        })
    }

    fn decoded(&self) -> Result<&DecodedList> {
        let decode = || DecodedList::new(PieceList::decode(&self.encoded[..]).ok()?, None);
        let decoded = self.decoded.get_or_init(decode);
        decoded.as_ref().ok_or_else(damaged_list)
    }
}

struct DecodedList {
    stage: u32,
    sources: Arc<[Arc<Source>]>,
    /// In ascending order of producer. Each names one of the sources.
    pieces: Vec<Listed>,
}

impl DecodedList {
    /// A list without sources has those of `lender`.
    fn new(list: PieceList, lender: Option<&Self>) -> Option<Self> {
        let sources: Arc<[_]> = match lender {
            Some(lender) if list.sources.is_empty() => Arc::clone(&lender.sources),
            _ => list.sources.into_iter().map(Arc::new).collect(),
        };
        let pieces = Listed::unpack(&list.pieces)?;
        let has_source = |it: &Listed| (it.source as usize) < sources.len();
        let is_sound = pieces.is_sorted_by_key(|it| it.producer) && pieces.iter().all(has_source);
        is_sound.then_some(Self {
            stage: list.stage,
            sources,
            pieces,
        })
    }

    /// The pieces that belong to an input with these spans.
    fn select(
        &self,
        producers: &Range<u32>,
        partitions: &Range<u32>,
    ) -> impl Iterator<Item = InputPiece> {
        let first = self
            .pieces
            .partition_point(|it| it.producer < producers.start);
        let listed = self.pieces[first..].iter();
        let listed = listed.take_while(|it| it.producer < producers.end);

        listed.filter_map(|listed| {
            let number = match listed.piece.partition {
                BROADCAST => partitions.start,
                own => own,
            };
            partitions.contains(&number).then(|| InputPiece {
                source: Arc::clone(&self.sources[listed.source as usize]),
                producer: listed.producer,
                attempt: listed.attempt,
                number,
                piece: listed.piece,
            })
        })
    }
}

/// All of one task's inputs.
pub(crate) struct TaskInputs {
    /// An encoded [`Inputs`].
    encoded: Vec<u8>,
    shared_lists: Vec<Arc<SharedList>>,
    /// Kept, so that asking again costs nothing, and loses nothing that has been read ahead.
    opened: Mutex<HashMap<StageId, StageInput>>,
}

impl TaskInputs {
    pub(crate) fn new(encoded: &[u8], shared_lists: Vec<Arc<SharedList>>) -> Self {
        Self {
            encoded: encoded.into(),
            shared_lists,
            opened: Mutex::default(),
        }
    }

    /// All that the task reads from the stage `from`.
    pub(crate) fn get(&self, context: &Arc<TaskContext>, from: StageId) -> Result<StageInput> {
        context.check_process()?;
        let mut opened = unpoisoned(self.opened.lock());
        if let Some(input) = opened.get(&from) {
            return Ok(input.clone());
        }

        // Asking for a stage that does not feed this one loses no rows.
        let input = self.decode(context, from).map_err(|e| match e.kind() {
            ErrorKind::InvalidInput => e,
            _ => context.note(e),
        })?;
        opened.insert(from, input.clone());
        Ok(input)
    }

    fn decode(&self, context: &Arc<TaskContext>, from: StageId) -> Result<StageInput> {
        let Inputs { stages, lists } =
            Inputs::decode(&self.encoded[..]).map_err(|_| damaged_list())?;
        let Some(input) = stages.iter().find(|input| input.stage == from.0) else {
            return Err(error!(
                InvalidInput,
                "no materialized edge leads from stage {from} to this task's; name a stage that \
                 feeds it"
            ));
        };
        let producers = input.producers.range();
        let partitions = input.partitions.range();

        let mut pieces = Vec::new();
        let mut lender = None;
        for list in &self.shared_lists {
            let list = list.decoded()?;
            if list.stage == from.0 {
                pieces.extend(list.select(&producers, &partitions));
                lender = lender.or(list.pieces.is_empty().then_some(list));
            }
        }
        for list in lists.into_iter().filter(|list| list.stage == from.0) {
            let list = DecodedList::new(list, lender).ok_or_else(damaged_list)?;
            pieces.extend(list.select(&producers, &partitions));
        }

        // A piece that is listed twice, or two copies of one output, would give rows twice.
        pieces.sort_by_key(InputPiece::order);
        let agree = |a: &InputPiece, b: &InputPiece| {
            a.producer != b.producer || (a.order() != b.order() && a.file() == b.file())
        };
        if !pieces.is_sorted_by(agree) {
            return Err(damaged_list());
        }

        Ok(StageInput(Arc::new(SharedInput {
            context: Arc::clone(context),
            stage: from,
            producers,
            partitions,
            pieces,
            #[cfg(feature = "net")]
            window: Default::default(),
        })))
    }

    /// Withdraws what the task, which has ended, has asked of other hosts.
    pub(crate) fn close(&self) {
        #[cfg(feature = "net")]
        for input in unpoisoned(self.opened.lock()).values() {
            input.0.window.close();
        }
    }
}

/// One piece that a task reads.
pub(super) struct InputPiece {
    pub(super) source: Arc<Source>,
    pub(super) producer: u32,
    attempt: u32,
    /// The partition that the task sees it in, which differs from its own for a broadcast.
    pub(super) number: u32,
    pub(super) piece: Piece,
}

impl InputPiece {
    pub(super) fn file(&self) -> FileId {
        FileId {
            ticket: self.source.ticket,
            from: self.source.from,
            producer: self.producer,
            to: self.source.to,
            attempt: self.attempt,
        }
    }

    /// Where it comes in its input. A broadcast is first among its producer's.
    fn order(&self) -> (u32, u32, bool) {
        let is_own = self.piece.partition != BROADCAST;
        (self.producer, self.number, is_own)
    }
}

/// All that a task reads from one stage. `Fetcher::read` has an example.
///
/// It can be read until that task ends.
#[derive(Clone)]
pub struct StageInput(pub(super) Arc<SharedInput>);

pub(super) struct SharedInput {
    pub(super) context: Arc<TaskContext>,
    /// The producers' stage, as this task's plan numbers it.
    pub(super) stage: StageId,
    producers: Range<u32>,
    partitions: Range<u32>,
    /// In the order of reading.
    pub(super) pieces: Vec<InputPiece>,
    #[cfg(feature = "net")]
    pub(super) window: super::fetch::Window,
}

impl SharedInput {
    pub(super) fn is_local(&self, piece: &InputPiece) -> bool {
        piece.source.writer == self.context.locations.writer
    }
}

impl StageInput {
    /// The partitions that hold at least one batch, in order of producer and then of number. The
    /// empty ones cost nothing, however many they are.
    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        let is_same =
            |a: &InputPiece, b: &InputPiece| (a.producer, a.number) == (b.producer, b.number);
        let mut end = 0;
        self.0.pieces.chunk_by(is_same).map(move |pieces| {
            end += pieces.len();
            Partition {
                input: Arc::clone(&self.0),
                producer: pieces[0].producer,
                number: pieces[0].number,
                pieces: end - pieces.len()..end,
            }
        })
    }

    /// Every partition, empty or not, in the same order.
    pub(crate) fn all_partitions(&self) -> Result<Vec<Partition>> {
        let input = &self.0;
        let count = input.producers.len().saturating_mul(input.partitions.len());
        if count > MAX_PARTITIONS {
            return Err(input.context.note(error!(
                TooLarge,
                "the task has {count} partitions, too many to list; use `input`, which leaves out \
                 the empty ones"
            )));
        }

        let mut filled = self.partitions().peekable();
        let partition = |position: usize| {
            let producer = input.producers.start + (position / input.partitions.len()) as u32;
            let number = input.partitions.start + (position % input.partitions.len()) as u32;
            let found = filled.next_if(|it| (it.producer, it.number) == (producer, number));
            found.unwrap_or_else(|| Partition {
                input: Arc::clone(input),
                producer,
                number,
                pieces: 0..0,
            })
        };
        Ok((0..count).map(partition).collect())
    }
}

impl fmt::Debug for StageInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StageInput").finish_non_exhaustive()
    }
}

/// One committed mailbox: what one producer wrote for this task.
///
/// It can be read until that task ends. [`Output`](crate::Output) has an example.
#[derive(Clone)]
pub struct Partition {
    pub(super) input: Arc<SharedInput>,
    producer: u32,
    number: u32,
    /// Its place among the input's pieces: the producer's broadcast, its own, both or neither.
    pub(super) pieces: Range<usize>,
}

impl Partition {
    /// The producer's [index](crate::Task::index) in its stage.
    pub fn producer(&self) -> u32 {
        self.producer
    }

    /// The number under which the producer [wrote](crate::Output::write) it. That is this task's
    /// index, unless the task was given other partitions of a kept output.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The sum of its batches' lengths. Knowing it takes no I/O.
    pub fn size(&self) -> u64 {
        let sizes = self.pieces().iter().map(|it| it.piece.bytes);
        sizes.fold(0, u64::saturating_add)
    }

    /// How many batches it has.
    pub fn batch_count(&self) -> u64 {
        let counts = self.pieces().iter().map(|it| it.piece.batches);
        counts.fold(0, u64::saturating_add)
    }

    /// Whether reading it needs no other host: it is empty, or was written on this task's. A task in
    /// the coordinator is on none.
    pub fn is_local(&self) -> bool {
        self.pieces().iter().all(|it| self.input.is_local(it))
    }

    /// Reads a local partition. With the `net` feature, `Fetcher::open` reads any.
    ///
    /// # Errors
    /// `InvalidInput` if it is on another host; `NotFound` if its file is gone; `Damaged` if that
    /// is truncated; those of [`Task::check`](crate::Task::check). After any but `Finished`, the
    /// task can only fail.
    pub fn open_local(&self) -> Result<Batches> {
        Batches::open(&self.input, || {
            let mut reader = Reader::new(&self.input, self.pieces.clone());
            reader.open_first()?;
            Ok(reader.into_source())
        })
    }

    fn pieces(&self) -> &[InputPiece] {
        &self.input.pieces[self.pieces.clone()]
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Partition")
            .field("producer", &self.producer)
            .field("number", &self.number)
            .field("size", &self.size())
            .field("is_local", &self.is_local())
            .finish()
    }
}
