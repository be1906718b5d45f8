//! What a worker of `run` does with its stage. It stands in for an executor.

use plancast::{Error, ErrorKind, Fetcher, Partition, Payload, Result, StageId, Task};
use sha2::{Digest, Sha256};

/// A stage that has a type. Any other is a file's bytes.
#[derive(Default, rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "plancast.run.Slice/1")]
pub struct Slice {
    pub operators: Vec<Operator>,
    /// The stages whose mailboxes it reads.
    pub inputs: Vec<u32>,
    /// The stage that it writes mailboxes for.
    pub output: Option<u32>,
}

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
pub struct Operator {
    pub name: String,
    pub depth: u32,
}

/// A round's parameters: the result of the InitPlan before it.
#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "plancast.run.Params/1")]
pub struct Params(pub u64);

impl Slice {
    /// A scan of a table with many partitions, which is what makes real plans large.
    pub fn built_in() -> Self {
        let top = ["Gather Motion", "Partial Aggregate", "Append"].map(String::from);
        let scans = (1..=2000).map(|part| (format!("Seq Scan on sales_1_prt_{part}"), 3));
        let operators = top.into_iter().zip(0..).chain(scans);
        let operators = operators
            .map(|(name, depth)| Operator { name, depth })
            .collect();
        Self {
            operators,
            ..Self::default()
        }
    }
}

/// A task's outcome.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Report {
    pub sha256: String,
    pub bytes: u64,
    pub operators: u64,
    /// The parameters that it saw.
    pub params: u64,
    /// A function of its parameters and operators.
    pub result: u64,
    pub mailboxes_written: u64,
    pub mailboxes_read: u64,
}

impl Report {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("numbers and a string are valid JSON")
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

pub fn sum(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::wrapping_add)
}

pub fn run(task: &Task, fetcher: &Fetcher) -> Result<Report> {
    let stage = task.payload()?;
    let slice = match stage.get::<Slice>() {
        Err(error) if error.kind() == ErrorKind::WrongType => return Ok(digest(stage)),
        slice => slice?,
    };

    // Only a replay's rounds have parameters.
    let params = task.params()?;
    let params = match params.bytes() {
        [] => 0,
        _ => params.get::<Params>()?.0.to_native(),
    };
    let inputs = |from| task.inputs(from);
    let mut report = execute(stage, params, task.index(), inputs, fetcher)?;

    if let Some(to) = slice.output.as_ref() {
        let mut output = task.output(StageId(to.to_native()))?;
        for consumer in 0..output.partition_count() {
            output.write(consumer, &batch(task.stage_id(), task.index(), consumer))?;
            report.mailboxes_written += 1;
        }
        output.commit()?;
    }
    Ok(report)
}

/// Walks a slice's operators in place, and reads its mailboxes.
pub fn execute(
    stage: Payload<'_>,
    params: u64,
    index: u32,
    inputs: impl Fn(StageId) -> Result<Vec<Partition>>,
    fetcher: &Fetcher,
) -> Result<Report> {
    let slice = stage.get::<Slice>()?;
    let mut report = Report {
        params,
        result: params,
        ..digest(stage)
    };

    for operator in slice.operators.iter() {
        let terms = operator.name.bytes().map(u64::from);
        let term = sum(terms) + u64::from(operator.depth.to_native());
        report.result = report.result.wrapping_mul(31).wrapping_add(term);
        report.operators += 1;
    }

    for from in slice.inputs.iter().map(|from| StageId(from.to_native())) {
        for partition in inputs(from)? {
            let producer = partition.producer();
            let expected = batch(from, producer, index);

            let mut batches = fetcher.open(&partition)?;
            if batches.next_batch()? != Some(&expected) || batches.next_batch()?.is_some() {
                let message = format!("stage {from} task {producer} sent rows meant for another");
                return Err(Error::new(ErrorKind::Damaged, message));
            }
            report.mailboxes_read += 1;
        }
    }
    Ok(report)
}

fn digest(stage: Payload<'_>) -> Report {
    Report {
        sha256: sha256(stage.bytes()),
        bytes: stage.bytes().len() as u64,
        ..Report::default()
    }
}

/// Rows that say who sent them to whom, so that the consumer can check.
fn batch(from: StageId, producer: u32, consumer: u32) -> Vec<u8> {
    [from.0, producer, consumer].map(u32::to_le_bytes).concat()
}
