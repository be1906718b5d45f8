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
    /// If it `hangs`, so do the first attempts of the first scan and of the first sum.
    Scan {
        orders: u32,
        hangs: bool,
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
    [hash % CUSTOMERS, hash]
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
        ArchivedStage::Scan { orders, .. } => scan(task, orders.to_native())?,
        ArchivedStage::Join => join(task, fetcher)?,
        ArchivedStage::Sum => return Ok(Some(sum(task, fetcher)?)),
    }
    Ok(None)
}

fn hang_if_asked(task: &Task) -> Result<()> {
    let scan = task.view()?.plan()?.stage(SCAN)?.get::<Stage>()?;
    let hangs = matches!(scan, ArchivedStage::Scan { hangs: true, .. });
    if hangs && (task.index(), task.attempt()) == (0, 0) {
        task.sleep(Deadline::NEVER)?;
    }
    Ok(())
}

/// Partitions this task's share of both tables by customer.
fn scan(task: &Task, orders: u32) -> Result<()> {
    let stride = task.task_count()? as usize;
    let share = |rows| (task.index()..rows).step_by(stride);
    let mut output = task.output(JOIN)?;

    let by_key = |row: Row| (row[0], row);
    write(
        &mut output,
        CUSTOMER_ROWS,
        share(CUSTOMERS).map(customer).map(by_key),
    )?;
    hang_if_asked(task)?;

    // Like a real scan, it does not give its rows in the same order every time.
    let mut rows: Vec<Row> = share(orders).map(order).collect();
    let turn = task.attempt() as usize % rows.len().max(1);
    rows.rotate_left(turn);
    write(&mut output, ORDER_ROWS, rows.into_iter().map(by_key))?;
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
    write(&mut output, JOINED_ROWS, (0..).zip(joined))?;
    output.commit()
}

fn sum(task: &Task, fetcher: &Fetcher) -> Result<Totals> {
    hang_if_asked(task)?;
    let mut totals = Totals::default();
    read(task, fetcher, JOIN, |_, [region, amount]| {
        totals.0[region as usize] += u64::from(amount);
    })?;
    Ok(totals)
}

/// Writes a batch to each partition, with the rows whose numbers belong there.
fn write(output: &mut Output, table: u8, rows: impl Iterator<Item = (u32, Row)>) -> Result<()> {
    let partitions = output.partition_count();
    let mut batches = vec![vec![table]; partitions as usize];
    for (number, [key, value]) in rows {
        let batch = &mut batches[(number % partitions) as usize];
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
