//! What the workers run. The tables are made up from their row numbers.

use std::collections::HashMap;

use plancast::{Deadline, Fetcher, Output, Result, StageId, Task};

pub const SCAN: StageId = StageId(0);
pub const JOIN: StageId = StageId(1);
pub const SUM: StageId = StageId(2);

const CUSTOMERS: u32 = 500;
const REGIONS: usize = 5;

/// The first byte of a batch says what its rows are.
const CUSTOMER_ROWS: u8 = 0;
const ORDER_ROWS: u8 = 1;
const JOINED_ROWS: u8 = 2;

/// A key and a value.
type Row = [u32; 2];

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "recover.Stage/1")]
pub enum Stage {
    /// The first attempt of the task with the index `stuck` hangs with half of its output written.
    Scan {
        orders: u32,
        stuck: Option<u32>,
    },
    Join,
    Sum,
}

/// The sum of the orders' amounts in each region.
#[derive(Debug, Default, PartialEq, rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "recover.Totals/1")]
pub struct Totals(pub [u64; REGIONS]);

/// A customer's id and region.
fn customer(id: u32) -> Row {
    [id, id * id / 7 % REGIONS as u32]
}

/// An order's customer and amount.
fn order(number: u32) -> Row {
    let hash = number.wrapping_mul(0x9e37_79b9) >> 8;
    [hash % CUSTOMERS, hash % 977]
}

pub fn in_one_process(orders: u32) -> Totals {
    let mut totals = Totals::default();
    for [id, amount] in (0..orders).map(order) {
        let [_, region] = customer(id);
        totals.0[region as usize] += u64::from(amount);
    }
    totals
}

/// Runs a task and reports how it went.
pub fn run(task: Task, fetcher: &Fetcher) -> Result<()> {
    match execute(&task, fetcher) {
        Ok(Some(totals)) => task.succeed_with(&totals),
        Ok(None) => task.succeed(b""),
        Err(error) => task.fail(error),
    }
}

fn execute(task: &Task, fetcher: &Fetcher) -> Result<Option<Totals>> {
    match task.stage::<Stage>()? {
        ArchivedStage::Scan { orders, stuck } => {
            let is_stuck =
                task.attempt() == 0 && stuck.as_ref().is_some_and(|it| *it == task.index());
            scan(task, orders.to_native(), is_stuck)?;
        }
        ArchivedStage::Join => join(task, fetcher)?,
        ArchivedStage::Sum => return Ok(Some(sum(task, fetcher)?)),
    }
    Ok(None)
}

/// Partitions this task's share of both tables by customer.
fn scan(task: &Task, orders: u32, is_stuck: bool) -> Result<()> {
    let stride = task.task_count()? as usize;
    let share = |rows| (task.index()..rows).step_by(stride);
    let mut output = task.output(JOIN)?;

    write(&mut output, CUSTOMER_ROWS, share(CUSTOMERS).map(customer))?;
    if is_stuck {
        task.sleep(Deadline::NEVER)?;
    }
    write(&mut output, ORDER_ROWS, share(orders).map(order))?;
    output.commit()
}

fn join(task: &Task, fetcher: &Fetcher) -> Result<()> {
    let mut regions = HashMap::new();
    let mut orders = Vec::new();
    read(task, fetcher, SCAN, |table, [id, value]| {
        if table == CUSTOMER_ROWS {
            regions.insert(id, value);
        } else {
            orders.push([id, value]);
        }
    })?;

    let joined = orders
        .iter()
        .filter_map(|[id, amount]| Some([*regions.get(id)?, *amount]));
    let mut output = task.output(SUM)?;
    write(&mut output, JOINED_ROWS, joined)?;
    output.commit()
}

fn sum(task: &Task, fetcher: &Fetcher) -> Result<Totals> {
    let mut totals = Totals::default();
    read(task, fetcher, JOIN, |_, [region, amount]| {
        totals.0[region as usize] += u64::from(amount);
    })?;
    Ok(totals)
}

/// Writes a batch to each partition, with the rows whose keys belong there.
fn write(output: &mut Output, table: u8, rows: impl Iterator<Item = Row>) -> Result<()> {
    let partitions = output.partition_count();
    let mut batches = vec![vec![table]; partitions as usize];
    for [key, value] in rows {
        let batch = &mut batches[(key % partitions) as usize];
        batch.extend_from_slice(&key.to_le_bytes());
        batch.extend_from_slice(&value.to_le_bytes());
    }

    for (partition, batch) in (0..).zip(&batches) {
        output.write(partition, batch)?;
    }
    Ok(())
}

fn read(
    task: &Task,
    fetcher: &Fetcher,
    from: StageId,
    mut each: impl FnMut(u8, Row),
) -> Result<()> {
    let mut batches = fetcher.read(&task.input(from)?)?;
    while let Some(batch) = batches.next_batch()? {
        let (words, _) = batch.bytes[1..].as_chunks();
        for row in words.as_chunks().0 {
            each(batch.bytes[0], row.map(u32::from_le_bytes));
        }
    }
    Ok(())
}
