use std::error::Error;
use std::process::Command;
use std::time::Duration;

use plancast::{Keep, Key, Store};

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "tutorial.Scan/1")]
struct Scan {
    table: String,
}

const KEY: Key = Key::new(7, 1, 0);
const TIMEOUT: Duration = Duration::from_secs(30);

pub fn main() -> Result<(), Box<dyn Error>> {
    // A reader is this program again, with the store's path as its argument.
    if let Some(path) = std::env::args().nth(1) {
        let view = Store::open(path)?.reader()?.wait(KEY, TIMEOUT)?;
        println!("a reader scans {}", view.get::<Scan>()?.table);
        return Ok(());
    }

    let dir = tempfile::tempdir_in("/dev/shm")?;
    let path = dir.path().join("store");
    let store = Store::options().size(1 << 20).create(&path)?;

    let scan = Scan {
        table: "orders".into(),
    };
    let writer = store.writer()?;
    writer.publish(KEY, &scan, Keep::claims(2), TIMEOUT)?;

    for _ in 0..2 {
        Command::new(std::env::current_exe()?).arg(&path).status()?;
        println!("entries in the store: {}", store.stat()?.entries.len());
    }
    Ok(())
}
