//! `plancast list`.

use anyhow::Result;
use plancast::{ErrorKind, Stat, Store};
use serde_json::{Value, json};

use crate::output;
use crate::store::Sharing;
use crate::units::size;

#[derive(clap::Args)]
pub struct Args {
    /// Print a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sharing: Sharing,
}

struct Listed {
    name: String,
    stat: plancast::Result<Stat>,
}

impl Args {
    pub fn run(&self) -> Result<()> {
        let options = self.sharing.options();
        let mut stores = Vec::new();
        for name in Store::list()? {
            match options.open(&name).and_then(|store| store.stat()) {
                // It has gone since the directory was read.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Removed) => {}
                stat => stores.push(Listed { name, stat }),
            }
        }

        if self.json {
            let stores: Value = stores.iter().map(Listed::json).collect();
            output::json(&json!({ "stores": stores }))?;
        } else {
            let header = ["STORE", "USED", "CAPACITY", "ENTRIES", "HANDLES", ""];
            output::bytes(output::table(header, stores.iter().map(Listed::row)).as_bytes())?;
        }
        Ok(())
    }
}

impl Listed {
    fn json(&self) -> Value {
        match &self.stat {
            Ok(stat) => json!({
                "name": self.name,
                "capacity_bytes": stat.capacity_bytes,
                "used_bytes": stat.used_bytes,
                "entries": stat.entries.len(),
                "handles": stat.handles.len(),
            }),
            Err(error) => json!({ "name": self.name, "error": error.to_string() }),
        }
    }

    fn row(&self) -> [String; 6] {
        match &self.stat {
            Ok(stat) => [
                self.name.clone(),
                size(stat.used_bytes),
                size(stat.capacity_bytes),
                stat.entries.len().to_string(),
                stat.handles.len().to_string(),
                String::new(),
            ],
            Err(error) => [&self.name, "-", "-", "-", "-", &error.to_string()].map(String::from),
        }
    }
}
