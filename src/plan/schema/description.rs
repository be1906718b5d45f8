//! A type's fingerprint: a hash of the descriptions of all the types in it.
//!
//! Stored values carry it, so nothing that goes into it may ever change: not the hash, not the order,
//! and not a word that the derive or a standard type adds. It is computed at run time, because as a
//! constant it would be a cycle on a recursive type.

use std::any::{TypeId, type_name};
use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::RwLock;

use rkyv::with::{ArchiveWith, Identity};

use super::{Describe, DescribeWith};

/// rkyv pads from an array of this many zeros, and panics if it needs more.
const MAX_ALIGNMENT: usize = 32;

const FNV_OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

/// What the types in a schema come to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub(crate) fingerprint: u64,
    pub(crate) shares_checks: bool,
}

impl Summary {
    #[inline]
    pub(crate) fn of<T: Describe>() -> Self {
        Self::cached(type_id::<T>(), |description| {
            description.part::<T>();
        })
    }

    fn cached(root: TypeId, describe_root: fn(&mut Description)) -> Self {
        // Nobody waits for this lock, as a fork can leave it held for ever.
        static KNOWN: RwLock<BTreeMap<TypeId, Summary>> = RwLock::new(BTreeMap::new());
        if let Ok(known) = KNOWN.try_read()
            && let Some(summary) = known.get(&root)
        {
            return *summary;
        }

        let mut description = Description {
            summary: Self {
                fingerprint: FNV_OFFSET_BASIS,
                shares_checks: true,
            },
            numbers: BTreeMap::new(),
            waiting: VecDeque::from([describe_root]),
        };
        while let Some(describe) = description.waiting.pop_front() {
            describe(&mut description);
        }

        if let Ok(mut known) = KNOWN.try_write() {
            known.insert(root, description.summary);
        }
        description.summary
    }
}

/// Takes in the structure of a type, for its fingerprint.
#[derive(Debug)]
pub struct Description {
    summary: Summary,
    /// A type is numbered when it is first met, and described once, so recursive types end.
    numbers: BTreeMap<TypeId, usize>,
    waiting: VecDeque<fn(&mut Self)>,
}

impl Description {
    /// Adds a name or a number.
    pub fn word(&mut self, word: impl Display) -> &mut Self {
        // No UTF-8 has the byte that ends a word.
        let hash = extend_fnv1a(self.summary.fingerprint, word.to_string().as_bytes());
        self.summary.fingerprint = extend_fnv1a(hash, &[0xff]);
        self
    }

    /// Adds a type that this one contains.
    pub fn part<T: Describe>(&mut self) -> &mut Self {
        self.part_with::<Identity, T>()
    }

    /// Adds a type that this one contains, and archives with the wrapper `W`.
    pub fn part_with<W: ArchiveWith<T> + DescribeWith<T>, T: ?Sized>(&mut self) -> &mut Self {
        self.part_as::<W, W, T>()
    }

    /// Adds a `T` that `W` archives and `D` describes.
    #[doc(hidden)]
    pub fn part_as<W: ArchiveWith<T>, D: DescribeWith<T>, T: ?Sized>(&mut self) -> &mut Self {
        const { assert_aligned::<W::Archived>() };
        self.summary.shares_checks &= D::SHARE_CHECKS.0;

        self.refer_to(type_id::<(W, D, PhantomData<T>)>(), |description| {
            description.word(format_args!(
                "{{{}/{}",
                size_of::<W::Archived>(),
                align_of::<W::Archived>()
            ));
            D::describe(description);
        })
    }

    fn refer_to(&mut self, id: TypeId, describe: fn(&mut Self)) -> &mut Self {
        let next = self.numbers.len();
        let number = *self.numbers.entry(id).or_insert(next);
        if number == next {
            self.waiting.push_back(describe);
        }
        self.word(format_args!("#{number}"))
    }

    /// Adds the names in a type whose structure is unknown or has no bytes.
    #[doc(hidden)]
    pub fn type_name<T: ?Sized>(&mut self) -> &mut Self {
        names_in(type_name::<T>()).fold(self, Self::word)
    }
}

/// Lets the derive describe a type inside a foreign one if it can be: an inherent function is chosen
/// where its bounds hold, and otherwise that of [`Undescribed`].
#[derive(Debug)]
pub struct DescribeProbe<T: ?Sized>(PhantomData<T>);

impl<T: Describe> DescribeProbe<T> {
    /// Adds `T`.
    pub fn add_to(description: &mut Description) {
        description.part::<T>();
    }
}

/// The other answer of a [`DescribeProbe`].
pub trait Undescribed {
    /// Adds nothing.
    fn add_to(_: &mut Description) {}
}

impl<T: ?Sized> Undescribed for DescribeProbe<T> {}

/// Leaves out modules, and the lifetimes that only some compilers print.
fn names_in(type_name: &str) -> impl Iterator<Item = &str> {
    type_name
        .split(|c: char| !c.is_alphanumeric() && !"_:'".contains(c))
        .filter_map(|path| path.rsplit(':').next())
        .filter(|name| !name.is_empty() && !name.starts_with('\''))
}

/// Fails the build, at its caller, if rkyv could panic on an `A`.
#[track_caller]
pub const fn assert_aligned<A>() {
    assert!(
        align_of::<A>() <= MAX_ALIGNMENT,
        "rkyv cannot archive a type that is aligned to more than 32 bytes; lower its `repr(align)`"
    );
}

pub(in crate::plan) const fn fnv1a(bytes: &[u8]) -> u64 {
    extend_fnv1a(FNV_OFFSET_BASIS, bytes)
}

const fn extend_fnv1a(mut hash: u64, mut bytes: &[u8]) -> u64 {
    while let [byte, rest @ ..] = bytes {
        hash = (hash ^ *byte as u64).wrapping_mul(FNV_PRIME);
        bytes = rest;
    }
    hash
}

/// `TypeId::of`, also for a type that borrows. Its lifetimes do not count.
#[allow(unsafe_code)]
#[inline]
fn type_id<T>() -> TypeId {
    trait Identified {
        fn id(&self) -> TypeId
        where
            Self: 'static;
    }

    impl<T> Identified for PhantomData<T> {
        fn id(&self) -> TypeId
        where
            Self: 'static,
        {
            TypeId::of::<T>()
        }
    }

    // SAFETY: only a lifetime changes, of a value that holds nothing. The id is never used to cast.
    let marker = unsafe {
        std::mem::transmute::<&dyn Identified, &(dyn Identified + 'static)>(&PhantomData::<T>)
    };
    marker.id()
}

#[test]
fn a_type_name_loses_its_modules_and_lifetimes() {
    let names = names_in("alloc::vec::Vec<(a::b::Id<'_, u8>, [c::Row; 3])>");
    assert_eq!(names.collect::<Vec<_>>(), ["Vec", "Id", "u8", "Row", "3"]);
}

#[test]
fn a_check_is_shared_only_if_every_type_in_the_schema_allows_it() {
    use rkyv::{Archive, with};

    #[derive(Archive, rkyv::Serialize, crate::Schema)]
    #[schema(crate = crate)]
    struct Plain(Vec<String>, #[rkyv(with = with::AsBox)] u32);

    #[derive(Archive, rkyv::Serialize, crate::Schema)]
    #[schema(crate = crate, share_checks = false)]
    struct Declining(u32);

    #[derive(Archive, rkyv::Serialize, crate::Schema)]
    #[schema(crate = crate)]
    struct WithForeign(#[schema(foreign = "id/1")] u32);

    #[derive(Archive, rkyv::Serialize, crate::Schema)]
    #[schema(crate = crate)]
    struct Niched(#[rkyv(with = with::DefaultNiche)] Option<Box<u32>>);

    fn shares<T: Describe>() -> bool {
        Summary::of::<(Plain, Vec<Option<T>>)>().shares_checks
    }
    assert!(shares::<Plain>());
    assert!(!shares::<Declining>() && !shares::<WithForeign>() && !shares::<Niched>());
}
