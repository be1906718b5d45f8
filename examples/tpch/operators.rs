//! The example's tiny engine. A row is three numbers, and the first decides its partition.

use std::collections::{BTreeMap, HashMap};

use plancast::{Fetcher, Partition, Result, Schema, StageId, Task};
use tpchgen::distribution::Distributions;
use tpchgen::generators::{LineItemGenerator, OrderGenerator};
use tpchgen::text::TextPool;

#[derive(rkyv::Archive, rkyv::Serialize)]
pub enum Stage {
    /// Gives order key and priority.
    ScanOrders { scale: f64 },
    /// Gives order key and revenue.
    ScanLines { scale: f64, quantity_below: i64 },
    /// Gives priority, 1 and revenue for each line.
    Join { orders: u32, lines: u32 },
    /// Gives priority, lines and revenue for each priority.
    Aggregate { input: u32 },
}

impl Schema for Stage {
    const NAME: &str = "tpch.Stage/1";
}

type Row = [i64; 3];

#[derive(Debug, Default, PartialEq)]
pub struct Totals {
    pub lines: i64,
    /// In ten-thousandths, so that sums are exact in any order.
    pub revenue: i64,
}

const BATCH_BYTES: usize = 32 << 10;

/// Runs the task's stage, and shuffles its rows to the stage that it feeds.
pub fn execute(task: &Task, fetcher: &Fetcher) -> Result<()> {
    let (view, me) = (task.view()?, task.stage_id());
    let share = (
        task.index() as i32 + 1,
        view.round()?.worker_count(me)? as i32,
    );
    let rows = match task.stage::<Stage>()? {
        ArchivedStage::ScanOrders { scale } => orders(scale.to_native(), share),
        ArchivedStage::ScanLines {
            scale,
            quantity_below,
        } => lines(scale.to_native(), quantity_below.to_native(), share),
        ArchivedStage::Join { orders, lines } => {
            let input = |stage: u32| read(fetcher, &task.inputs(StageId(stage))?);
            join(input(orders.to_native())?, input(lines.to_native())?)
        }
        ArchivedStage::Aggregate { input } => {
            let totals = merge(fetcher, &task.inputs(StageId(input.to_native()))?)?;
            totals
                .into_iter()
                .map(|(priority, totals)| [priority, totals.lines, totals.revenue])
                .collect()
        }
    };
    for (_, consumer, _) in view
        .plan()?
        .edges()?
        .into_iter()
        .filter(|(from, ..)| *from == me)
    {
        let mut output = task.output(consumer)?;
        let count = output.partition_count() as usize;
        let mut partitions = vec![Vec::new(); count];
        for row in &rows {
            partitions[row[0] as usize % count].extend(row.map(i64::to_le_bytes).as_flattened());
        }
        for (partition, bytes) in (0..).zip(&partitions) {
            let whole_rows = BATCH_BYTES - BATCH_BYTES % size_of::<Row>();
            bytes
                .chunks(whole_rows)
                .try_for_each(|batch| output.write(partition, batch))?;
        }
        output.commit()?;
    }
    Ok(())
}

pub fn merge(fetcher: &Fetcher, partitions: &[Partition]) -> Result<BTreeMap<i64, Totals>> {
    read(fetcher, partitions).map(aggregate)
}

pub fn in_one_process(scale: f64, quantity_below: i64) -> BTreeMap<i64, Totals> {
    aggregate(join(
        orders(scale, (1, 1)),
        lines(scale, quantity_below, (1, 1)),
    ))
}

fn read(fetcher: &Fetcher, partitions: &[Partition]) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for partition in partitions {
        let mut batches = fetcher.open(partition)?;
        while let Some(batch) = batches.next_batch()? {
            let (encoded, _) = batch.as_chunks::<8>().0.as_chunks::<3>();
            rows.extend(encoded.iter().map(|row| row.map(i64::from_le_bytes)));
        }
    }
    Ok(rows)
}

/// The query reads no comment, so the generator need not make its usual 300 MB of text.
fn small_text_pool() -> TextPool {
    TextPool::new(4096, Distributions::static_default())
}

fn orders(scale: f64, (part, parts): (i32, i32)) -> Vec<Row> {
    let text = small_text_pool();
    OrderGenerator::new_with_distributions_and_text_pool(
        scale,
        part,
        parts,
        Distributions::static_default(),
        &text,
    )
    .iter()
    .map(|order| {
        [
            order.o_orderkey,
            i64::from(order.o_orderpriority.as_bytes()[0] - b'0'),
            0,
        ]
    })
    .collect()
}

fn lines(scale: f64, quantity_below: i64, (part, parts): (i32, i32)) -> Vec<Row> {
    let text = small_text_pool();
    LineItemGenerator::new_with_distributions_and_text_pool(
        scale,
        part,
        parts,
        Distributions::static_default(),
        &text,
    )
    .iter()
    .filter(|line| line.l_quantity < quantity_below)
    .map(|line| {
        [
            line.l_orderkey,
            line.l_extendedprice.0 * (100 - line.l_discount.0),
            0,
        ]
    })
    .collect()
}

fn join(orders: Vec<Row>, lines: Vec<Row>) -> Vec<Row> {
    let priorities: HashMap<_, _> = orders
        .into_iter()
        .map(|[key, priority, _]| (key, priority))
        .collect();
    lines
        .into_iter()
        .filter_map(|[key, revenue, _]| Some([*priorities.get(&key)?, 1, revenue]))
        .collect()
}

fn aggregate(rows: Vec<Row>) -> BTreeMap<i64, Totals> {
    let mut groups = BTreeMap::<_, Totals>::new();
    for [priority, lines, revenue] in rows {
        let totals = groups.entry(priority).or_default();
        totals.lines += lines;
        totals.revenue += revenue;
    }
    groups
}
