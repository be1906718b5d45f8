//! A small store's image, and every call that could trip over damage to it. The fuzz target shares it.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use plancast::{ErrorKind, Keep, Key, Plan, Result, Session, Store};

/// The header and all the tables of the image lie within this many bytes.
pub const TABLE_BYTES: usize = 10 << 10;
const NOW: Duration = Duration::ZERO;
/// More than the arena has.
const LARGE: usize = 65 << 10;

fn key(query: u64) -> Key {
    if query == 0 {
        Key::from_digest([7; 32])
    } else {
        Key::new(1, query, 0)
    }
}

/// A store with one of everything, as it would be found had all its users been killed.
pub fn image(dir: &Path) -> Result<Vec<u8>> {
    let options = Store::options()
        .size(128 << 10)
        .entries(10)
        .slots(7)
        .max_plan(LARGE as u64);
    let store = options.create(dir.join("original"))?;
    let writer = store.writer()?;
    let reader = store.reader()?;
    let _inbox = store.inbox(4)?;
    writer.own_session(Session::new(2))?;
    writer.publish(key(0), "shared", Keep::claims(3), NOW)?;
    writer.publish(key(1), &Plan::new("common")?, Keep::claims(2), NOW)?;
    writer.publish(key(2), "named", Keep::named([1, 2]), NOW)?;
    writer.publish(key(3), "leased", Keep::lease(), NOW)?;
    writer.publish(key(4), &vec![4; LARGE], Keep::claims(1), NOW)?;
    writer.cancel(key(5), "a reason", NOW)?;
    let _held = (
        reader.try_view(key(1))?,
        writer.reserve(key(6), 600, Keep::claims(1), NOW)?,
    );
    Ok(std::fs::read(store.path()).unwrap())
}

/// Opens `image` as a store and uses it. Returns the kinds of the errors that it met.
pub fn exercise(dir: &Path, image: &[u8]) -> Vec<ErrorKind> {
    let path = dir.join("copy");
    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)
        .unwrap();
    file.write_all(image).unwrap();
    let mut errors = Vec::new();
    let mut note = |result: Result<()>| errors.extend(result.err().map(|error| error.kind()));
    let used = Store::open(&path).and_then(|store| use_store(&store, &mut note));
    note(used);
    std::fs::remove_file(path).unwrap();
    errors
}

fn use_store(store: &Store, note: &mut impl FnMut(Result<()>)) -> Result<()> {
    note(store.stat().map(drop));
    note(store.check(NOW));
    note(
        store
            .inbox(4)
            .and_then(|mut inbox| inbox.try_next().map(drop)),
    );
    let writer = store.writer()?;
    let readers = [store.reader()?, store.named_reader(1)?];

    let read = |which: usize, query| {
        let Some(view) = readers[which].try_view(key(query))? else {
            return Ok(());
        };
        // Damage can make a view as long as a sparse file, so only its ends are touched.
        let bytes = view.bytes()?;
        std::hint::black_box((bytes.first().copied(), bytes.last().copied()));
        view.check()
    };

    for query in 0..7 {
        note(read(query as usize % 2, query));
        note(
            writer
                .revoke(key(query), (query == 2).then_some(2))
                .map(drop),
        );
    }

    // Enough to recycle every entry.
    for query in 7..18 {
        let len = if query == 9 { LARGE } else { 700 };
        note(writer.publish(
            key(query),
            &vec![1; len],
            Keep::claims(1).wait_for_space(),
            NOW,
        ));
        note(read(0, query));
    }

    for query in 0..7 {
        note(writer.end_lease(key(query)).map(drop));
        note(writer.cancel(key(query), "enough", NOW));
    }
    note(writer.end_session(Session::new(1), "over", NOW));
    note(store.stat().map(drop));
    store.check(NOW)
}
