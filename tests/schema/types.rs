//! The types that can be inside a schema.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::ops::{Bound, Range};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rkyv::niche::niching::NaN;
use rkyv::with::{self, ArchiveWith, SerializeWith};

use super::*;

schemas! {
    struct Standard {
        numbers: (bool, char, u8, i16, u32, i64, u128, f32, f64, NonZeroU32),
        texts: (String, CString, Box<str>, Arc<str>),
        lists: (Vec<String>, VecDeque<u32>, [u16; 3], Box<[u64]>),
        maps: (HashMap<String, u32>, BTreeMap<u32, String>),
        sets: (HashSet<u32>, BTreeSet<u32>),
        choices: (Option<Rc<u32>>, std::result::Result<(), String>, Bound<i32>),
        others: (Range<u64>, Duration, IpAddr),
        r#type: Kind,
    }

    enum Kind {
        Unit,
        Tuple(u32),
        Named { rows: u64 },
    }

    struct Wrapped<'a> {
        #[rkyv(with = with::InlineAsBox)]
        borrowed: &'a str,
        #[rkyv(with = with::AsOwned)]
        cow: Cow<'a, [u32]>,
        #[rkyv(with = with::Map<with::AsString>)]
        files: Vec<PathBuf>,
        #[rkyv(with = with::MapKV<with::Identity, with::AsBox>)]
        boxed: BTreeMap<u32, u64>,
        #[rkyv(with = with::AsVec)]
        pairs: HashMap<u32, u32>,
        #[rkyv(with = with::Niche)]
        id: Option<NonZeroU32>,
        #[rkyv(with = with::NicheInto<NaN>)]
        cost: Option<f64>,
        #[rkyv(with = with::Lock)]
        locked: Mutex<u32>,
        #[rkyv(with = with::AtomicLoad<with::Relaxed>)]
        count: AtomicU64,
        #[rkyv(with = with::AsUnixTime)]
        now: SystemTime,
        #[rkyv(with = with::Skip)]
        scratch: usize,
    }
}

fn standard() -> Standard {
    Standard {
        numbers: (true, 'x', 1, -2, 3, -4, 5, 6.0, 7.0, NonZeroU32::MIN),
        texts: ("orders".into(), c"c".into(), "box".into(), "arc".into()),
        lists: (
            vec!["a long column".into()],
            [1].into(),
            [1, 2, 3],
            [4].into(),
        ),
        maps: ([("k".into(), 1)].into(), [(2, "v".into())].into()),
        sets: ([1].into(), [2].into()),
        choices: (Some(7.into()), Ok(()), Bound::Unbounded),
        others: (1..2, Duration::ZERO, Ipv4Addr::LOCALHOST.into()),
        r#type: Kind::Named {
            rows: 5_000_000_000,
        },
    }
}

fn wrapped(borrowed: &str) -> Wrapped<'_> {
    Wrapped {
        borrowed,
        cow: Cow::Borrowed(&[1, 2]),
        files: vec!["part-0.parquet".into()],
        boxed: [(1, 2)].into(),
        pairs: [(3, 4)].into(),
        id: None,
        cost: Some(0.5),
        locked: 5.into(),
        count: 6.into(),
        now: SystemTime::UNIX_EPOCH,
        scratch: 7,
    }
}

#[test]
fn standard_types_are_read_as_they_were_written() {
    let plan = Plan::new(&standard()).unwrap();
    let value = read::<Standard>(&plan).unwrap();
    assert_eq!(value.lists.0[0], "a long column");
    assert_eq!(value.maps.0["k"], 1);
    assert!(matches!(value.r#type, ArchivedKind::Named { rows } if rows == 5_000_000_000));
}

#[test]
fn wrapped_and_borrowed_fields_are_read_as_they_were_written() {
    let plan = Plan::new(&wrapped(&String::from("orders"))).unwrap();
    let value = read::<Wrapped<'_>>(&plan).unwrap();
    assert_eq!(&*value.borrowed, "orders");
    assert_eq!(value.files[0], "part-0.parquet");
    assert_eq!((value.locked, value.count), (5.into(), 6.into()));
}

/// Stores outlive a release, so these numbers never change.
#[test]
fn fingerprints_are_those_that_stored_values_have() {
    fn fingerprint(value: &impl Schema) -> String {
        let plan = Plan::new(value).unwrap();
        let (magic, rest) = plan.view().common().unwrap().bytes().split_at(8);
        assert_eq!(magic, b"\xffPCtype\xfe");
        format!("{:x}", u64::from_le_bytes(*rest.first_chunk().unwrap()))
    }
    assert_eq!(
        [fingerprint(&standard()), fingerprint(&wrapped(""))],
        ["46150653576f7fff", "bc040f5f5ea28303"]
    );
}

#[test]
fn a_generic_tree_is_read_as_it_was_written() {
    recursive_schemas! {
        struct Tree<T>(T, #[rkyv(omit_bounds)] Vec<Tree<T>>);
    }
    let plan = Plan::new(&Tree(1_u8, vec![Tree(2, vec![])])).unwrap();
    assert_eq!(read::<Tree<u8>>(&plan).unwrap().1[0].0, 2);
}

#[test]
fn a_generic_type_may_have_bounds_of_its_own_and_foreign_fields() {
    schemas! {
        #[rkyv(archive_bounds(T: rkyv::Archive, T::Archived: Copy))]
        enum Keys<T, U> {
            Own(Vec<T>),
            Foreign(#[schema(foreign = "list/1")] Vec<U>),
        }
    }
    let plan = Plan::new(&Keys::<u8, u8>::Foreign(vec![7])).unwrap();
    let keys = read::<Keys<u8, u8>>(&plan).unwrap();
    assert!(matches!(keys, ArchivedKeys::Foreign(list) if list[0] == 7));
}

#[test]
fn a_type_that_is_aligned_to_32_is_read_after_any_padding() {
    schemas! {
        #[rkyv(attr(repr(align(32))))]
        struct Block(Vec<u8>);
    }
    for len in 0..64 {
        let plan = Plan::new(&Block(vec![7; len])).unwrap();
        assert_eq!(read::<Block>(&plan).unwrap().0.len(), len);
    }
}

#[test]
fn a_remote_type_is_described_by_its_stand_in() {
    mod other_crate {
        pub struct Column<T>(pub T, String);

        impl<T> Column<T> {
            pub fn new(default: T) -> Self {
                Self(default, "o_orderkey".into())
            }

            pub fn name(&self) -> &String {
                &self.1
            }
        }

        #[allow(dead_code)]
        pub enum Order {
            Ascending { nulls_first: bool },
            Descending,
        }
    }
    use other_crate::{Column, Order};

    schemas! {
        #[rkyv(remote = Column<T>)]
        struct ColumnDef<T>(T, #[rkyv(getter = Column::name)] String);

        #[rkyv(remote = Order)]
        enum OrderDef {
            Ascending { nulls_first: bool },
            #[rkyv(other)]
            Unknown,
        }

        struct Sort(#[rkyv(with = with::Map<ColumnDef<u8>>)] Vec<Column<u8>>, #[rkyv(with = OrderDef)] Order);
    }

    let plan = Plan::new(&Sort(vec![Column::new(7)], Order::Descending)).unwrap();
    let sort = read::<Sort>(&plan).unwrap();
    assert_eq!(sort.0[0].1, "o_orderkey");
    assert!(matches!(sort.1, ArchivedOrderDef::Unknown));
}

#[test]
fn a_wrapper_of_ones_own_can_keep_a_usize_whole() {
    struct AsU64;

    impl ArchiveWith<usize> for AsU64 {
        type Archived = rkyv::Archived<u64>;
        type Resolver = ();

        fn resolve_with(field: &usize, (): (), out: rkyv::Place<Self::Archived>) {
            out.write((*field as u64).into());
        }
    }

    impl<S: rkyv::rancor::Fallible + ?Sized> SerializeWith<usize, S> for AsU64 {
        fn serialize_with(_: &usize, _: &mut S) -> std::result::Result<(), S::Error> {
            Ok(())
        }
    }

    schemas! {
        struct Estimate(#[rkyv(with = AsU64)] #[schema(foreign = "u64")] usize);
    }
    let plan = Plan::new(&Estimate(5_000_000_000)).unwrap();
    assert_eq!(read::<Estimate>(&plan).unwrap().0, 5_000_000_000);
}
