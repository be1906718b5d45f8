//! A typed plan goes from one process to another, which reads it in place.
//!
//! `cargo run --example typed_plan`

use std::process::Command;
use std::time::Duration;

use plancast::{Keep, Key, Schema, Store};

#[derive(rkyv::Archive, rkyv::Serialize)]
struct Scan {
    table: String,
    columns: Vec<u32>,
}

impl Schema for Scan {
    const NAME: &str = "example.Scan/1";
}

const KEY: Key = Key::new(7, 1, 0);
const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The reader is this program again, with the store's name as its argument.
    if let Some(name) = std::env::args().nth(1) {
        let view = Store::open(name)?.reader()?.wait(KEY, TIMEOUT)?;
        let scan = view.get::<Scan>()?;
        println!("reader: scan {} for columns {:?}", scan.table, scan.columns);
        return Ok(()); // Dropping the last view frees the entry.
    }

    let name = format!("typed-plan-{}", std::process::id());
    let store = Store::options().size(1 << 20).create(&name)?;
    let mut reader = Command::new(std::env::current_exe()?).arg(&name).spawn()?;

    let scan = Scan {
        table: "orders".into(),
        columns: vec![0, 4],
    };
    store
        .writer()?
        .publish(KEY, &scan, Keep::claims(1), TIMEOUT)?;

    let status = reader.wait()?;
    let left = store.stat()?.entries.len();
    Store::remove(&name)?;

    println!("writer: {left} entries left");
    assert!(status.success() && left == 0);
    Ok(())
}
