//! What a release wrote, every later one reads. The samples are never regenerated.
#![cfg(feature = "dispatch")]

use std::time::Duration;

use plancast::{Edge, ErrorKind, Keep, Key, StageId, Store};

const LONG: Duration = Duration::from_secs(20);
const KEY: Key = Key::new(7, 1, 0).with_origin(42);

#[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
#[schema(name = "golden.Scan/1")]
struct Scan {
    table: String,
}

fn common() -> Vec<u8> {
    b"range table ".repeat(12_000)
}

#[track_caller]
fn assert_is_the_plan(view: &plancast::View) {
    let plan = view.plan().unwrap();
    assert!(view.bytes().unwrap() == common());
    assert_eq!(
        plan.stage(StageId(0)).unwrap().get::<Scan>().unwrap().table,
        "orders"
    );
    assert_eq!(
        plan.edges().unwrap(),
        [(StageId(0), StageId(1), Edge::PipelineBreaker)]
    );
}

/// The sample was copied while a writer had a reservation and a reader a view, so both look killed.
#[test]
#[cfg(target_endian = "little")]
fn a_store_of_version_1_opens_whole() {
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let bytes = lz4_flex::decompress_size_prepended(include_bytes!("golden/store-v1.lz4")).unwrap();
    std::fs::write(&file, bytes).unwrap();
    let store = Store::open(file.path()).unwrap();
    store.check(LONG).unwrap();

    let reader = store.named_reader(3).unwrap();
    let round = reader.wait(KEY, LONG).unwrap();
    assert_is_the_plan(&round);
    assert_eq!(round.round().unwrap().params().unwrap().bytes(), b"params");
    assert_eq!(
        reader
            .wait(Key::new(1, 1, 0), LONG)
            .unwrap()
            .get::<Scan>()
            .unwrap()
            .table,
        "lineitem"
    );
    assert!(
        reader
            .wait(Key::from_digest([9; 32]), LONG)
            .unwrap()
            .bytes()
            .unwrap()
            == [5; 300_000]
    );

    let cause = |query| reader.try_view(Key::new(1, query, 0)).unwrap_err();
    assert!(cause(2).kind() == ErrorKind::Cancelled && cause(2).to_string().ends_with("a reason"));
    assert_eq!(
        (cause(3).kind(), cause(4).kind()),
        (ErrorKind::WriterDied, ErrorKind::Consumed)
    );

    drop(round);
    assert_eq!(store.stat().unwrap().used_bytes, 0);

    store
        .writer()
        .unwrap()
        .publish(Key::new(1, 3, 0), "anew", Keep::claims(1), LONG)
        .unwrap();
    store.check(LONG).unwrap();
}

/// Release 0.1.1 left the sample, whose value has no fingerprint.
#[test]
#[cfg(target_endian = "little")]
fn a_typed_value_without_a_fingerprint_opens_under_its_name() {
    #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
    #[schema(name = "golden.Operator/1")]
    #[rkyv(serialize_bounds(__S: rkyv::ser::Writer + rkyv::ser::Allocator, __S::Error: rkyv::rancor::Source))]
    #[rkyv(bytecheck(bounds(__C: rkyv::validation::ArchiveContext, __C::Error: rkyv::rancor::Source)))]
    #[allow(dead_code)]
    enum Operator {
        Scan {
            table: String,
            options: std::collections::BTreeMap<String, u64>,
        },
        Limit {
            rows: u64,
            offset: u64,
            #[rkyv(omit_bounds)]
            input: Box<Operator>,
        },
    }

    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let sample = include_bytes!("golden/store-v1-typed.lz4");
    std::fs::write(&file, lz4_flex::decompress_size_prepended(sample).unwrap()).unwrap();
    let reader = Store::open(file.path()).unwrap().reader().unwrap();
    let view = reader.wait(Key::new(7, 1, 0), LONG).unwrap();

    let ArchivedOperator::Limit {
        rows,
        offset,
        input,
    } = view.get::<Operator>().unwrap()
    else {
        panic!("the root is no limit");
    };
    let ArchivedOperator::Scan { table, options } = &**input else {
        panic!("its input is no scan");
    };
    assert_eq!((rows.to_native(), offset.to_native()), (10, 1000));
    assert_eq!(table, "lineitem_1998");
    assert_eq!(options.get("rows").unwrap().to_native(), 5_000_000_000);

    assert_eq!(
        view.get::<Scan>().err().unwrap().kind(),
        ErrorKind::WrongType
    );
}

/// A link to a free entry would lend bytes that any writer may take.
#[test]
#[cfg(target_endian = "little")]
fn a_round_whose_plan_link_is_damaged_gives_no_view() {
    // Sixteen slots, buckets, entries and ledgers come before the sample's sixteen links.
    const PLANS: usize = 4 * 64 + 16 * (128 + 512 + 16 + 128 + 24);
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let mut bytes =
        lz4_flex::decompress_size_prepended(include_bytes!("golden/store-v1.lz4")).unwrap();

    for link in &mut bytes[PLANS..][..64] {
        if *link != 0 {
            *link = 1;
        }
    }
    std::fs::write(&file, bytes).unwrap();

    let error = Store::open(file.path())
        .unwrap()
        .reader()
        .unwrap()
        .try_view(KEY)
        .unwrap_err();
    assert!(
        error.to_string().contains("a round has no plan"),
        "{error:?}"
    );
}
