//! The example's tiny engine. A row is three numbers, and the first decides its partition.

use std::collections::{BTreeMap, HashMap};

use plancast::{Fetcher, Output, Result, StageId, StageInput, Task};
use tpchgen::distribution::Distributions;
use tpchgen::generators::{LineItemGenerator, OrderGenerator};
use tpchgen::text::TextPool;

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "tpch.Stage/1")]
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

type Row = [i64; 3];

#[derive(Debug, Default, PartialEq)]
pub struct Totals {
    pub lines: i64,
    /// In ten-thousandths, so that sums are exact in any order.
    pub revenue: i64,
}

/// The part of a table that one task generates. Parts count from 1.
#[derive(Clone, Copy)]
struct Share {
    part: i32,
    parts: i32,
}

const WHOLE: Share = Share { part: 1, parts: 1 };

/// Whole rows, of about 32 KiB.
const BATCH_BYTES: usize = 1365 * size_of::<Row>();

/// Runs the task's stage, and shuffles its rows to the stage that it feeds.
pub fn execute(task: &Task, fetcher: &Fetcher) -> Result<()> {
    let view = task.view()?;
    let share = Share {
        part: task.index() as i32 + 1,
        parts: view.round()?.task_count(task.stage_id())? as i32,
    };

    let rows = match task.stage::<Stage>()? {
        ArchivedStage::ScanOrders { scale } => orders(scale.to_native(), share),
        ArchivedStage::ScanLines {
            scale,
            quantity_below,
        } => lines(scale.to_native(), quantity_below.to_native(), share),
        ArchivedStage::Join { orders, lines } => {
            let input = |stage: u32| read(fetcher, &task.input(StageId(stage))?);
            join(input(orders.to_native())?, input(lines.to_native())?)
        }
        ArchivedStage::Aggregate { input } => {
            let totals = merge(fetcher, &task.input(StageId(input.to_native()))?)?;
            totals
                .into_iter()
                .map(|(priority, totals)| [priority, totals.lines, totals.revenue])
                .collect()
        }
    };

    for (from, to, _) in view.plan()?.edges()? {
        if from == task.stage_id() {
            shuffle(&rows, task.output(to)?)?;
        }
    }
    Ok(())
}

fn shuffle(rows: &[Row], mut output: Output) -> Result<()> {
    let count = output.partition_count() as usize;
    let mut partitions = vec![Vec::new(); count];
    for row in rows {
        partitions[row[0] as usize % count].extend(row.map(i64::to_le_bytes).as_flattened());
    }

    for (partition, bytes) in (0..).zip(&partitions) {
        for batch in bytes.chunks(BATCH_BYTES) {
            output.write(partition, batch)?;
        }
    }
    output.commit()
}

pub fn merge(fetcher: &Fetcher, input: &StageInput) -> Result<BTreeMap<i64, Totals>> {
    read(fetcher, input).map(aggregate)
}

pub fn in_one_process(scale: f64, quantity_below: i64) -> BTreeMap<i64, Totals> {
    aggregate(join(
        orders(scale, WHOLE),
        lines(scale, quantity_below, WHOLE),
    ))
}

fn read(fetcher: &Fetcher, input: &StageInput) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for partition in input.partitions() {
        let mut batches = fetcher.open(&partition)?;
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

fn orders(scale: f64, share: Share) -> Vec<Row> {
    let words = Distributions::static_default();
    let text = small_text_pool();
    let generator = OrderGenerator::new_with_distributions_and_text_pool(
        scale,
        share.part,
        share.parts,
        words,
        &text,
    );

    let mut rows = Vec::new();
    for order in generator.iter() {
        // A priority begins with its number, as in `1-URGENT`.
        let priority = order.o_orderpriority.as_bytes()[0] - b'0';
        rows.push([order.o_orderkey, priority.into(), 0]);
    }
    rows
}

fn lines(scale: f64, quantity_below: i64, share: Share) -> Vec<Row> {
    let words = Distributions::static_default();
    let text = small_text_pool();
    let generator = LineItemGenerator::new_with_distributions_and_text_pool(
        scale,
        share.part,
        share.parts,
        words,
        &text,
    );

    let mut rows = Vec::new();
    for line in generator.iter() {
        if line.l_quantity < quantity_below {
            let revenue = line.l_extendedprice.0 * (100 - line.l_discount.0);
            rows.push([line.l_orderkey, revenue, 0]);
        }
    }
    rows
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
