//! What a simulated task does with its rows: it reads real lists of inputs, and writes files.
//!
//! A first stage makes rows that each have a number. Every stage but the last deals its rows
//! round-robin, in an order that may differ from one attempt to the next. The last returns them. So
//! if any two tasks read different copies of an output, some row is lost or doubled.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use prost::Message as _;

use super::actions::Action;
use super::world::World;
use crate::error::Unreadable;
use crate::mailbox::Locations;
use crate::mailbox::records::{BROADCAST, Commit, Commits, Inputs, Listed, Piece, PieceList};
use crate::plan::TaskView;
use crate::worker::{Ending, Success};
use crate::{Edge, ErrorKind, Failure, RoundView, StageId};

pub(super) type Row = u32;
pub(super) const ROWS_PER_TASK: u32 = 6;

/// An outcome is the number of its run, and then its rows.
pub(super) fn decode_outcome(data: &[u8]) -> (u32, Vec<Row>) {
    let mut numbers = data.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    (numbers.next().unwrap(), numbers.collect())
}

/// Asserts that `rows` are those of a first stage of `tasks`, each once.
#[track_caller]
pub(super) fn assert_each_row_once(mut rows: Vec<Row>, tasks: u32) {
    rows.sort_unstable();
    assert_eq!(
        rows,
        Vec::from_iter(0..tasks * ROWS_PER_TASK),
        "rows were lost or doubled"
    );
}

/// A task that a worker has taken.
pub(super) struct Work<'a> {
    pub(super) query: usize,
    pub(super) host: usize,
    pub(super) run: u32,
    pub(super) round: RoundView<'a>,
    pub(super) task: TaskView<'a>,
    /// It has been asked to finish, and stops after half of its rows.
    pub(super) is_cut_short: bool,
}

impl World {
    /// The rows of a task that reads as soon as it starts, unless it cannot.
    pub(super) fn read_early(&mut self, work: &Work<'_>) -> Option<Vec<Row>> {
        let locations = Locations::decode(work.round.mailboxes().unwrap()).ok()?;
        self.read_rows(work, &locations).ok()
    }

    /// `read` is what the task has [read early](Self::read_early).
    pub(super) fn work(&mut self, work: &Work<'_>, read: Option<Vec<Row>>) -> Ending {
        let spec = &self.judge.records[work.query].spec;
        let tail = spec.outcome_tail(work.task.index);
        let data = |rows: &[Row]| -> Vec<u8> {
            let numbers = [work.run].into_iter().chain(rows.iter().copied());
            let mut data: Vec<u8> = numbers.flat_map(u32::to_le_bytes).collect();
            data.extend_from_slice(tail);
            data
        };
        let locations = match work.round.mailboxes().unwrap() {
            [] => return Ending::Succeeded(Success::new(&data(&[]))),
            encoded => Locations::decode(encoded).unwrap(),
        };

        let mut rows = match read.map_or_else(|| self.read_rows(work, &locations), Ok) {
            Ok(rows) => rows,
            Err(failure) => return Ending::Failed(failure),
        };
        if self.judge.records[work.query].spec.varies {
            self.rng.shuffle(&mut rows);
        }
        if work.is_cut_short {
            rows.truncate(rows.len() / 2);
        }

        let commits = self.write_rows(work, &locations, &rows);
        let mut returned = &[][..];
        if commits.outputs.is_empty() {
            let record = &mut self.judge.records[work.query];
            let task = (work.task.stage.0, work.task.index);
            let is_loss_due = record.spec.meets_late_loss && record.results.is_empty();
            record.has_repeated_a_result |= !record.results.insert(task);
            returned = &rows;

            if is_loss_due {
                let host = self.rng.usize(..self.hosts.len());
                let loss = match self.rng.bool() {
                    true => Action::KillWriter(host),
                    false => Action::DeleteFile(host),
                };
                self.after(Duration::ZERO, loss);
            }
        }
        Ending::Succeeded(Success {
            committed: commits.encode_to_vec(),
            ..Success::new(&data(returned))
        })
    }

    fn read_rows(&mut self, work: &Work<'_>, locations: &Locations) -> Result<Vec<Row>, Failure> {
        let Inputs { stages, mut lists } = Inputs::decode(work.task.inputs).unwrap();
        lists.extend(
            work.task
                .lists
                .iter()
                .map(|it| PieceList::decode(*it).unwrap()),
        );
        let Some(input) = stages.first() else {
            let first = work.task.index * ROWS_PER_TASK;
            return Ok((first..first + ROWS_PER_TASK).collect());
        };

        let mut rows = Vec::new();
        for list in &lists {
            assert_eq!(list.stage, input.stage);
            let sources = match &list.sources[..] {
                [] => {
                    &lists
                        .iter()
                        .find(|it| it.pieces.is_empty())
                        .unwrap()
                        .sources[..]
                }
                own => own,
            };
            for listed in Listed::unpack(&list.pieces).unwrap() {
                let Listed {
                    producer,
                    attempt,
                    piece,
                    ..
                } = listed;
                let is_broadcast = piece.partition == BROADCAST;
                if is_broadcast && !input.producers.range().contains(&producer) {
                    continue;
                }
                assert!(input.producers.range().contains(&producer));
                assert!(is_broadcast || input.partitions.range().contains(&piece.partition));

                let source = &sources[listed.source as usize];
                let host = World::host_at(&source.address);
                assert!(host == work.host || source.writer != locations.writer);
                let store = self.hosts[host].store.borrow();
                let directory = store.directories.get(&source.ticket);
                let file =
                    directory.and_then(|it| it.get(&(source.from, source.to, producer, attempt)));

                let Some(&run) = file else {
                    let kind = if directory.is_some() {
                        ErrorKind::NotFound
                    } else {
                        ErrorKind::Unreachable
                    };
                    self.judge.on_file_gone(work.query, self.now);
                    return Err(Failure {
                        unreadable: Some(Unreadable {
                            stage: input.stage,
                            producer,
                            ticket: source.ticket,
                            attempt,
                            is_whole_host: directory.is_none(),
                        }),
                        ..Failure::from(crate::Error::new(kind, "the file is gone"))
                    });
                };
                assert_eq!(piece.locator, run, "the file is another attempt's");
                if !is_broadcast {
                    rows.extend(&self.files[&run][piece.partition as usize]);
                }
            }
        }
        Ok(rows)
    }

    fn write_rows(&mut self, work: &Work<'_>, locations: &Locations, rows: &[Row]) -> Commits {
        let TaskView {
            stage,
            index,
            attempt,
            ..
        } = work.task;
        let plan = &self.judge.records[work.query].spec.plan;
        let edges = plan.view().edges().unwrap();
        let leaves =
            |edge: &&(StageId, StageId, Edge)| edge.0 == stage && edge.2 == Edge::Materialized;
        let Some(&(_, to, _)) = edges.iter().find(leaves) else {
            return Commits::default();
        };

        let count = work.round.task_count(to).unwrap() as usize;
        let mut partitions = vec![Vec::new(); count];
        for (position, row) in rows.iter().enumerate() {
            partitions[(index as usize + position) % count].push(*row);
        }

        // The second producer also has a broadcast, which holds no rows.
        let run = u64::from(work.run);
        let piece = |partition, bytes| Piece {
            partition,
            locator: run,
            batches: 1,
            bytes,
        };
        let written = (0..).zip(&partitions).filter(|(_, rows)| !rows.is_empty());
        let written = written.map(|(partition, rows)| piece(partition, rows.len() as u64));
        let broadcast = (index == 1).then(|| piece(BROADCAST, 0));
        let mut digest = DefaultHasher::new();
        partitions.hash(&mut digest);
        let commit = Commit {
            to: to.0,
            pieces: Piece::pack(&Vec::from_iter(written.chain(broadcast))),
            digest: digest.finish(),
        };

        let mut store = self.hosts[work.host].store.borrow_mut();
        let directory = store.directories.get_mut(&locations.ticket);
        let directory = directory.expect("a task that has not been stopped has its directory");
        directory.insert((stage.0, to.0, index, attempt), run);
        self.files.insert(run, partitions);
        Commits {
            outputs: vec![commit],
        }
    }
}
