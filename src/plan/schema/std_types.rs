//! The descriptions of the standard types that rkyv archives. Their words are part of stored
//! fingerprints.

#![allow(unreachable_pub)] // `Target` and `FixedWidth` are named by bounds of public impls.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::ffi::{CStr, CString};
use std::marker::{PhantomData, PhantomPinned};
use std::mem::ManuallyDrop;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::num::{
    NonZeroI8, NonZeroI16, NonZeroI32, NonZeroI64, NonZeroI128, NonZeroIsize, NonZeroU8,
    NonZeroU16, NonZeroU32, NonZeroU64, NonZeroU128, NonZeroUsize,
};
use std::ops::{Bound, Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};
use std::time::Duration;
use std::{rc, sync};

use rkyv::string::repr::INLINE_CAPACITY;
use rkyv::with::{ArchiveWith, Identity};
use rkyv::{Archive, ArchiveUnsized};

use super::depth::{COLLECTION_BYTES, POINTER_BYTES};
use super::{Depth, Describe, DescribeWith, Description, ShareChecks, TooDeep};

/// How many entries a node of rkyv's B-tree holds. It has one more child.
const NODE_ENTRIES: usize = 5;

/// Each entry is `[generics] type = "word" [parts], |value, depth| measure;`.
macro_rules! describe {
    ($([$($generics:tt)*] $type:ty = $word:literal [$($part:ty),*], |$value:pat_param, $depth:pat_param| $measure:expr;)*) => {$(
        impl<$($generics)*> Describe for $type where Self: Archive {
            const SHARE_CHECKS: ShareChecks<Self> = ShareChecks::BY_RKYV;

            fn describe(description: &mut Description) {
                description.word($word)$(.part::<$part>())*;
            }

            #[inline]
            fn measure($value: &Self, $depth: &mut Depth) -> Result<(), TooDeep> {
                $measure
            }
        }
    )*};
}

macro_rules! describe_flat {
    ($($type:ident)*) => {$(
        impl Describe for $type {
            const SHARE_CHECKS: ShareChecks<Self> = ShareChecks::BY_RKYV;

            fn describe(description: &mut Description) {
                description.word(stringify!($type));
            }

            #[inline]
            fn measure(_: &Self, _: &mut Depth) -> Result<(), TooDeep> {
                Ok(())
            }
        }
    )*};
}

describe_flat! {
    bool char f32 f64 i8 i16 i32 i64 i128 u8 u16 u32 u64 u128
    NonZeroI8 NonZeroI16 NonZeroI32 NonZeroI64 NonZeroI128
    NonZeroU8 NonZeroU16 NonZeroU32 NonZeroU64 NonZeroU128
    Duration IpAddr Ipv4Addr Ipv6Addr SocketAddr SocketAddrV4 SocketAddrV6 PhantomPinned RangeFull
}

describe! {
    [] () = "()" [], |_, _| Ok(());
    [] String = "String" [], |text, depth| measure_text(text.len(), depth);
    [] CString = "CString" [], |_, depth| depth.leaf();

    [T: Describe] Option<T> = "Option" [T], |option, depth| option.iter().try_for_each(|some| depth.visit(some));
    [T: Describe, E: Describe] Result<T, E> = "Result" [T, E], |result, depth| match result {
        Ok(value) => depth.visit(value),
        Err(error) => depth.visit(error),
    };
    [T: Describe] ManuallyDrop<T> = "ManuallyDrop" [T], |value, depth| depth.visit::<T>(value);

    [T: Describe] Range<T> = "Range" [T], |range, depth| depth.visit(&range.start).and_then(|()| depth.visit(&range.end));
    [T: Describe] RangeInclusive<T> = "RangeInclusive" [T], |range, depth| depth.visit(range.start()).and_then(|()| depth.visit(range.end()));
    [T: Describe] RangeFrom<T> = "RangeFrom" [T], |range, depth| depth.visit(&range.start);
    [T: Describe] RangeTo<T> = "RangeTo" [T], |range, depth| depth.visit(&range.end);
    [T: Describe] RangeToInclusive<T> = "RangeToInclusive" [T], |range, depth| depth.visit(&range.end);
    [T: Describe] Bound<T> = "Bound" [T], |bound, depth| match bound {
        Bound::Included(value) | Bound::Excluded(value) => depth.visit(value),
        Bound::Unbounded => Ok(()),
    };

    [T: Describe] Vec<T> = "Vec" [T], |items, depth| measure_items(items, depth);
    [T: Describe] VecDeque<T> = "VecDeque" [T], |items, depth| measure_items(items, depth);
    [T: Describe, S] HashSet<T, S> = "HashSet" [T], |items, depth| measure_items(items, depth);
    [K: Describe, V: Describe, S] HashMap<K, V, S> = "HashMap" [K, V], |map, depth| measure_entries::<Identity, Identity, K, V>(map, 1, depth);
    [T: Describe] BTreeSet<T> = "BTreeSet" [T], |set, depth| {
        let entries = set.iter().map(|item| (item, &()));
        measure_entries::<Identity, Identity, T, ()>(entries, tree_height(set.len()), depth)
    };
    [K: Describe, V: Describe] BTreeMap<K, V> = "BTreeMap" [K, V], |map, depth| measure_entries::<Identity, Identity, K, V>(map, tree_height(map.len()), depth);
}

macro_rules! describe_tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[allow(non_snake_case)] // The elements are named after their types.
        const _: () = {
            describe! {
                [$first: Describe, $($rest: Describe),*] ($first, $($rest,)*) = "tuple" [$first $(, $rest)*], |($first, $($rest,)*), depth| {
                    depth.spend(Depth::field_bytes::<Identity, $first>() $(+ Depth::field_bytes::<Identity, $rest>())*);
                    depth.visit($first)?;
                    $(depth.visit($rest)?;)*
                    Ok(())
                };
            }
        };
        describe_tuples!($($rest)*);
    };
}
describe_tuples!(A B C D E F G H I J K L M);

impl<T: Describe, const N: usize> Describe for [T; N] {
    const SHARE_CHECKS: ShareChecks<Self> = ShareChecks::BY_RKYV;

    fn describe(description: &mut Description) {
        description.word("array").word(N).part::<T>();
    }

    #[inline]
    fn measure(items: &Self, depth: &mut Depth) -> Result<(), TooDeep> {
        visit_each(items, depth)
    }
}

impl<T: ?Sized> Describe for PhantomData<T> {
    const SHARE_CHECKS: ShareChecks<Self> = ShareChecks::BY_RKYV;

    /// A marker need not be archivable, so only its name is known.
    fn describe(description: &mut Description) {
        description.word("PhantomData").type_name::<T>();
    }

    #[inline]
    fn measure(_: &Self, _: &mut Depth) -> Result<(), TooDeep> {
        Ok(())
    }
}

/// What a box or shared pointer can point to.
pub trait Target: ArchiveUnsized {
    fn describe_target(description: &mut Description);

    /// Counts the pointer's level too.
    fn measure_target(&self, depth: &mut Depth) -> Result<(), TooDeep>;
}

impl<T: Describe> Target for T {
    fn describe_target(description: &mut Description) {
        description.part::<T>();
    }

    #[inline]
    fn measure_target(&self, depth: &mut Depth) -> Result<(), TooDeep> {
        let stack_bytes = POINTER_BYTES + size_of::<<T as Archive>::Archived>();
        depth.descend(1, stack_bytes, |depth| depth.visit(self))
    }
}

impl<T: Describe> Target for [T] {
    fn describe_target(description: &mut Description) {
        description.word("slice").part::<T>();
    }

    #[inline]
    fn measure_target(&self, depth: &mut Depth) -> Result<(), TooDeep> {
        measure_items(self, depth)
    }
}

impl Target for str {
    fn describe_target(description: &mut Description) {
        description.word("str");
    }

    fn measure_target(&self, depth: &mut Depth) -> Result<(), TooDeep> {
        depth.leaf()
    }
}

impl Target for CStr {
    fn describe_target(description: &mut Description) {
        description.word("CStr");
    }

    fn measure_target(&self, depth: &mut Depth) -> Result<(), TooDeep> {
        depth.leaf()
    }
}

macro_rules! describe_pointers {
    ($($type:ty = $word:literal, |$value:ident, $depth:ident| $measure:expr;)*) => {$(
        impl<T: Target + ?Sized> Describe for $type {
            const SHARE_CHECKS: ShareChecks<Self> = ShareChecks::BY_RKYV;

            fn describe(description: &mut Description) {
                T::describe_target(description.word($word));
            }

            #[inline]
            fn measure($value: &Self, $depth: &mut Depth) -> Result<(), TooDeep> {
                $measure
            }
        }
    )*};
}

describe_pointers! {
    Box<T> = "Box", |target, depth| T::measure_target(target, depth);
    rc::Rc<T> = "Rc", |target, depth| measure_shared::<T>(target, depth);
    sync::Arc<T> = "Arc", |target, depth| measure_shared::<T>(target, depth);
    rc::Weak<T> = "rc::Weak", |weak, depth| weak.upgrade().map_or(Ok(()), |target| depth.visit(&target));
    sync::Weak<T> = "sync::Weak", |weak, depth| weak.upgrade().map_or(Ok(()), |target| depth.visit(&target));
}

/// No type has this. As the bound of an impl, it gives a type an error of its own.
#[diagnostic::on_unimplemented(
    message = "rkyv would keep only 32 bits of this `{Self}`",
    label = "use a type of fixed width, such as `u64`, `i64` or `NonZeroU64`"
)]
pub trait FixedWidth<'a> {}

macro_rules! refuse {
    ($($type:ty)*) => {$(
        // Without the lifetime, the compiler would refuse the false bound here.
        impl Describe for $type where for<'a> Self: FixedWidth<'a> {
            fn describe(_: &mut Description) {}
        }
    )*};
}
refuse!(usize isize NonZeroUsize NonZeroIsize);

#[inline]
pub(super) fn measure_text(len: usize, depth: &mut Depth) -> Result<(), TooDeep> {
    if len <= INLINE_CAPACITY {
        Ok(())
    } else {
        depth.leaf()
    }
}

#[inline]
pub(super) fn measure_items<'a, T: Describe + 'a>(
    items: impl IntoIterator<Item = &'a T>,
    depth: &mut Depth,
) -> Result<(), TooDeep> {
    // Most nodes of a tree are leaves, so this saves most of the walk's calls.
    let items = items.into_iter();
    if is_plain::<T>() || items.size_hint().1 == Some(0) {
        return depth.leaf();
    }
    let stack_bytes = COLLECTION_BYTES + size_of::<T::Archived>();
    depth.descend(1, stack_bytes, |depth| visit_each(items, depth))
}

#[inline]
fn visit_each<'a, T: Describe + 'a>(
    items: impl IntoIterator<Item = &'a T>,
    depth: &mut Depth,
) -> Result<(), TooDeep> {
    if is_plain::<T>() {
        return Ok(());
    }
    items.into_iter().try_for_each(|item| depth.visit(item))
}

/// Whether rkyv copies a `T` as it is, in which case it has no pointers.
const fn is_plain<T: Archive>() -> bool {
    T::COPY_OPTIMIZATION.is_enabled()
}

/// Measures a map of so many `levels`, whose keys are archived with `A` and values with `B`.
pub(super) fn measure_entries<'a, A, B, K: 'a, V: 'a>(
    entries: impl IntoIterator<Item = (&'a K, &'a V)>,
    levels: usize,
    depth: &mut Depth,
) -> Result<(), TooDeep>
where
    A: ArchiveWith<K> + DescribeWith<K>,
    B: ArchiveWith<V> + DescribeWith<V>,
{
    // rkyv builds the nodes of a B-tree on the stack, a leaf and an inner one at a time.
    let entry_bytes = size_of::<(A::Archived, B::Archived, A::Resolver, B::Resolver)>();
    let stack_bytes = 3 * (COLLECTION_BYTES + NODE_ENTRIES * entry_bytes);

    depth.descend(levels, stack_bytes, |depth| {
        entries.into_iter().try_for_each(|(key, value)| {
            depth.visit_with::<A, K>(key)?;
            depth.visit_with::<B, V>(value)
        })
    })
}

pub(super) fn tree_height(entries: usize) -> usize {
    entries
        .checked_ilog(NODE_ENTRIES + 1)
        .map_or(0, |log| log as usize + 1)
}

fn measure_shared<T: Target + ?Sized>(target: &T, depth: &mut Depth) -> Result<(), TooDeep> {
    let address = std::ptr::from_ref(target).addr();
    depth.shared(address, |depth| target.measure_target(depth))
}
