//! TPC-H's tables as Parquet files, and its 22 queries.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use datafusion::arrow::array::RecordBatchReader;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::error::Result;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::prelude::SessionContext;
use tpchgen::distribution::Distributions;
use tpchgen::generators::*;
use tpchgen::text::TextPool;
use tpchgen_arrow::*;

pub const SCALE: f64 = 0.01;
pub const FILES_PER_TABLE: i32 = 64;

const TABLES: [&str; 8] = [
    "nation", "region", "part", "supplier", "partsupp", "customer", "orders", "lineitem",
];

/// Values for each query's `:1`, `:2` and so on, such that each has rows at this scale.
const PARAMETERS: [&str; 22] = [
    "90",
    "15,BRASS,EUROPE",
    "BUILDING,1995-03-15",
    "1993-07-01",
    "ASIA,1994-01-01",
    "1994-01-01,0.06,24",
    "FRANCE,GERMANY",
    "BRAZIL,AMERICA,ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY,0.0001",
    "MAIL,SHIP,1994-01-01",
    "special,requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45,MEDIUM POLISHED,49,14,23,45,19,3,36,9",
    "Brand#13,JUMBO PKG",
    "300",
    "Brand#12,Brand#23,Brand#34,1,10,20",
    "forest,1994-01-01,CANADA",
    "SAUDI ARABIA",
    "13,31,23,29,30,18,17",
];

/// The text of query 1 to 22, as one statement.
pub fn query(number: usize) -> String {
    let mut sql = tpchgen::q_and_a::queries::query(number as i32)
        .unwrap()
        .to_owned();
    let values: Vec<_> = PARAMETERS[number - 1].split(',').collect();
    // Backwards, so that `:1` does not take the start of `:10`.
    for (index, value) in values.iter().enumerate().rev() {
        sql = sql.replace(&format!(":{}", index + 1), value);
    }

    if let Some(rest) = sql.trim().strip_prefix("create view") {
        let (view, rest) = rest.split_once(';').unwrap();
        let (name, view) = view.split_once(" as\n").unwrap();
        let (select, _drop_view) = rest.split_once(';').unwrap();
        sql = format!("with {name} as ({view}) {select}").replace(":s", "");
    }
    sql.replace("day (3)", "day")
}

/// The result as text, sorted, since rows that tie may come in any order.
pub async fn rows(context: &SessionContext, sql: &str) -> Result<Vec<Vec<String>>> {
    let mut rows: Vec<Vec<String>> = Vec::new();
    for batch in context.sql(sql).await?.collect().await? {
        for row in 0..batch.num_rows() {
            let cells = batch
                .columns()
                .iter()
                .map(|column| array_value_to_string(column, row));
            rows.push(cells.collect::<Result<_, _>>()?);
        }
    }
    rows.sort();
    Ok(rows)
}

/// What DataFusion gives in one process.
pub async fn expected(sql: &str) -> Vec<Vec<String>> {
    let rows = rows(&register(SessionContext::new()).await, sql)
        .await
        .unwrap();
    assert!(
        rows.iter().flatten().any(|cell| !cell.is_empty()),
        "nothing to compare: {sql:.2000}"
    );
    rows
}

pub async fn register(context: SessionContext) -> SessionContext {
    static DATA: LazyLock<PathBuf> = LazyLock::new(generate);
    for table in TABLES {
        let files = format!("{}/{table}/", DATA.display());
        context
            .register_parquet(table, files, Default::default())
            .await
            .unwrap();
    }
    context
}

/// Writes the tables into the build directory, unless an earlier run has.
fn generate() -> PathBuf {
    let parent = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let data = parent.join(format!("tpch-{SCALE}-{FILES_PER_TABLE}"));
    if data.exists() {
        return data;
    }

    let partial = tempfile::tempdir_in(parent).unwrap();
    let words = Distributions::static_default();
    // The standard pool has 300 MB, which take minutes to fill without optimization.
    let text: &TextPool = Box::leak(Box::new(TextPool::new(1 << 20, words)));

    macro_rules! write_table {
        ($table:literal, $part:expr, $arrow:ident, $generator:ident $(, $argument:expr)*) => {
            let rows = $generator::new_with_distributions_and_text_pool($($argument,)* words, text);
            write(&partial.path().join($table), $part, $arrow::new(rows));
        };
    }

    write_table!("nation", 1, NationArrow, NationGenerator);
    write_table!("region", 1, RegionArrow, RegionGenerator);
    let parts = FILES_PER_TABLE;
    for part in 1..=parts {
        write_table!("part", part, PartArrow, PartGenerator, SCALE, part, parts);
        write_table!(
            "supplier",
            part,
            SupplierArrow,
            SupplierGenerator,
            SCALE,
            part,
            parts
        );
        write_table!(
            "customer",
            part,
            CustomerArrow,
            CustomerGenerator,
            SCALE,
            part,
            parts
        );
        write_table!(
            "orders",
            part,
            OrderArrow,
            OrderGenerator,
            SCALE,
            part,
            parts
        );
        write_table!(
            "lineitem",
            part,
            LineItemArrow,
            LineItemGenerator,
            SCALE,
            part,
            parts
        );
        let rows = PartSuppGenerator::new_with_text_pool(SCALE, part, parts, text);
        write(
            &partial.path().join("partsupp"),
            part,
            PartSuppArrow::new(rows),
        );
    }

    // Another run may have finished first.
    let renamed = fs::rename(partial.path(), &data);
    assert!(data.exists(), "{renamed:?}");
    data
}

fn write(table: &Path, part: i32, batches: impl RecordBatchReader) {
    fs::create_dir_all(table).unwrap();
    let file = File::create(table.join(format!("part-{part}.parquet"))).unwrap();
    let mut writer = ArrowWriter::try_new(file, batches.schema(), None).unwrap();
    for batch in batches {
        writer.write(&batch.unwrap()).unwrap();
    }
    writer.close().unwrap();
}
