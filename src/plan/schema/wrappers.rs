//! The descriptions of rkyv's `with` wrappers. Their words are part of stored fingerprints.

use std::borrow::Cow;
use std::cell::{Cell, UnsafeCell};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{CStr, OsString};
use std::marker::PhantomData;
use std::num::NonZero;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{
    AtomicBool, AtomicI8, AtomicI16, AtomicI32, AtomicI64, AtomicIsize, AtomicU8, AtomicU16,
    AtomicU32, AtomicU64, AtomicUsize,
};
use std::sync::{Arc, Mutex, RwLock};
use std::time::SystemTime;

use rkyv::with::{
    ArchiveWith, AsBox, AsOwned, AsString, AsUnixTime, AsVec, AtomicLoad, DefaultNiche, Identity,
    Inline, InlineAsBox, Lock, Map, MapKV, MapNiche, Niche, NicheInto, Skip, Unsafe, Unshare,
};

use super::std_types::{
    FixedWidth, Target, measure_entries, measure_items, measure_text, tree_height,
};
use super::{Depth, Describe, DescribeWith, Description, ShareChecks, TooDeep};

/// A field without a wrapper is described as if it had this one.
impl<T: Describe> DescribeWith<T> for Identity {
    const SHARE_CHECKS: ShareChecks<Self, T> = ShareChecks(T::SHARE_CHECKS.0, PhantomData);

    fn describe(description: &mut Description) {
        T::describe(description);
    }

    #[inline]
    fn measure(value: &T, depth: &mut Depth) -> Result<(), TooDeep> {
        T::measure(value, depth)
    }
}

/// Describes a field that is marked `foreign`, and archived with `W`.
#[derive(Debug)]
pub struct Foreign<W>(PhantomData<W>);

impl<W, T: ?Sized> DescribeWith<T> for Foreign<W> {
    /// The field's owner answers for it, and says no unless its author has vouched.
    const SHARE_CHECKS: ShareChecks<Self, T> = ShareChecks(true, PhantomData);

    fn describe(description: &mut Description) {
        description
            .word("foreign")
            .type_name::<W>()
            .type_name::<T>();
    }
}

/// A wrapper that both archives and describes a `T`.
#[allow(unreachable_pub)] // It is named by bounds of public impls.
pub trait Wrapper<T>: ArchiveWith<T> + DescribeWith<T> {}

impl<W: ArchiveWith<T> + DescribeWith<T>, T> Wrapper<T> for W {}

/// Each entry is `[generics] wrapper, type: |description| describe, |value, depth| measure;`.
macro_rules! describe_with {
    ($sharing:ident: $(
        [$($generics:tt)*] $wrapper:ty, $type:ty: |$description:ident| $describe:expr,
        |$value:pat_param, $depth:pat_param| $measure:expr;
    )*) => {$(
        impl<$($generics)*> DescribeWith<$type> for $wrapper {
            const SHARE_CHECKS: ShareChecks<Self, $type> = ShareChecks::$sharing;

            fn describe($description: &mut Description) {
                $describe;
            }

            #[inline]
            fn measure($value: &$type, $depth: &mut Depth) -> Result<(), TooDeep> {
                $measure
            }
        }
    )*};
}

describe_with! { BY_RKYV:
    [T] Skip, T: |d| d.word("Skip"), |_, _| Ok(());
    [] AsUnixTime, SystemTime: |d| d.word("AsUnixTime"), |_, _| Ok(());

    ['a, T: Describe] Inline, &'a T: |d| d.word("Inline").part::<T>(), |value, depth| depth.visit::<T>(value);
    [T: Describe] Unshare, Rc<T>: |d| d.word("Unshare").part::<T>(), |value, depth| depth.visit::<T>(value);
    [T: Describe] Unshare, Arc<T>: |d| d.word("Unshare").part::<T>(), |value, depth| depth.visit::<T>(value);
    [T: Target + ?Sized] AsBox, T: |d| T::describe_target(d.word("Box")), |value, depth| value.measure_target(depth);
    ['a, T: Target + ?Sized] InlineAsBox, &'a T: |d| T::describe_target(d.word("Box")), |value, depth| T::measure_target(value, depth);
    [T: Target + ?Sized] Niche, Option<Box<T>>: |d| d.word("Niche").part::<Box<T>>(), |option, depth| depth.visit(option);

    ['a] AsString, &'a str: |d| d.word("String"), |text, depth| measure_text(text.len(), depth);
    [] AsString, OsString: |d| d.word("OsString"), |text, depth| measure_text(text.len(), depth);
    [] AsString, PathBuf: |d| d.word("PathBuf"), |path, depth| measure_text(path.as_os_str().len(), depth);

    ['a] AsOwned, Cow<'a, str>: |d| d.word("String"), |text, depth| measure_text(text.len(), depth);
    ['a] AsOwned, Cow<'a, CStr>: |d| d.word("CString"), |_, depth| depth.leaf();
    ['a, T: Describe + Clone] AsOwned, Cow<'a, T>: |d| d.word("AsOwned").part::<T>(), |value, depth| depth.visit::<T>(value);
    ['a, T: Describe + Clone] AsOwned, Cow<'a, [T]>: |d| d.word("Vec").part::<T>(), |items, depth| measure_items(items.iter(), depth);

    ['a, T: Describe] AsVec, &'a [T]: |d| d.word("Vec").part::<T>(), |items, depth| measure_items(*items, depth);
    [T: Describe] AsVec, BTreeSet<T>: |d| d.word("AsVec BTreeSet").part::<T>(), |items, depth| measure_items(items, depth);
    [T: Describe, S] AsVec, HashSet<T, S>: |d| d.word("AsVec HashSet").part::<T>(), |items, depth| measure_items(items, depth);
    [K: Describe, V: Describe] AsVec, BTreeMap<K, V>: |d| d.word("AsVec BTreeMap").part::<K>().part::<V>(),
        |map, depth| measure_entries::<Identity, Identity, K, V>(map, 1, depth);
    [K: Describe, V: Describe, S] AsVec, HashMap<K, V, S>: |d| d.word("AsVec HashMap").part::<K>().part::<V>(),
        |map, depth| measure_entries::<Identity, Identity, K, V>(map, 1, depth);

    [W: Wrapper<T>, T] Map<W>, Option<T>: |d| d.word("Option").part_with::<W, T>(), |option, depth| visit_each::<W, T>(option, depth);
    [W: Wrapper<T>, T, const N: usize] Map<W>, [T; N]: |d| d.word("array").word(N).part_with::<W, T>(), |items, depth| visit_each::<W, T>(items, depth);
    [W: Wrapper<T>, T] Map<W>, Vec<T>: |d| d.word("Vec").part_with::<W, T>(), |items, depth| {
        depth.spend(size_of::<W::Archived>());
        depth.nested(|depth| visit_each::<W, T>(items, depth))
    };
    [A: Wrapper<K>, B: Wrapper<V>, K, V] MapKV<A, B>, BTreeMap<K, V>: |d| d.word("BTreeMap").part_with::<A, K>().part_with::<B, V>(),
        |map, depth| measure_entries::<A, B, K, V>(map, tree_height(map.len()), depth);
    [A: Wrapper<K>, B: Wrapper<V>, K, V, S] MapKV<A, B>, HashMap<K, V, S>: |d| d.word("HashMap").part_with::<A, K>().part_with::<B, V>(),
        |map, depth| measure_entries::<A, B, K, V>(map, 1, depth);

    // rkyv refuses a poisoned lock. A cell cannot be looked into safely.
    [T: Describe] Lock, Mutex<T>: |d| d.word("Lock").part::<T>(), |lock, depth| lock.lock().map_or(Ok(()), |value| depth.visit::<T>(&value));
    [T: Describe] Lock, RwLock<T>: |d| d.word("Lock").part::<T>(), |lock, depth| lock.read().map_or(Ok(()), |value| depth.visit::<T>(&value));
    [T: Describe] Unsafe, Cell<T>: |d| d.word("Unsafe").part::<T>(), |_, depth| depth.skip();
    [T: Describe] Unsafe, UnsafeCell<T>: |d| d.word("Unsafe").part::<T>(), |_, depth| depth.skip();
}

// The check of these calls a `Niching`, which anyone can have written.
describe_with! { NO:
    [T: Describe] DefaultNiche, Option<T>: |d| d.word("NicheInto").type_name::<Self>().part::<T>(), |option, depth| depth.visit(option);
    [T: Describe, N: ?Sized] NicheInto<N>, Option<T>: |d| d.word("NicheInto").type_name::<N>().part::<T>(), |option, depth| depth.visit(option);
    [W: Wrapper<T>, T, N: ?Sized] MapNiche<W, N>, Option<T>: |d| d.word("NicheInto").type_name::<N>().part_with::<W, T>(),
        |option, depth| visit_each::<W, T>(option, depth);
}

macro_rules! describe_integers {
    ($($integer:ty)*; $($atomic:ty = $plain:ty),*) => {
        describe_with! { BY_RKYV:
            $([] Niche, Option<NonZero<$integer>>: |d| d.word("Niche").part::<NonZero<$integer>>(), |_, _| Ok(());)*
            $([O] AtomicLoad<O>, $atomic: |d| d.word("AtomicLoad").part::<$plain>(), |_, _| Ok(());)*
        }
    };
}

describe_integers! {
    i8 i16 i32 i64 i128 u8 u16 u32 u64 u128;
    AtomicBool = bool, AtomicI8 = i8, AtomicI16 = i16, AtomicI32 = i32, AtomicI64 = i64,
    AtomicU8 = u8, AtomicU16 = u16, AtomicU32 = u32, AtomicU64 = u64
}

/// Gives the wrappers of `usize` and `isize` the same error as those.
macro_rules! refuse {
    ($([$($generics:tt)*] $wrapper:ty, $type:ty;)*) => {$(
        impl<$($generics)*> DescribeWith<$type> for $wrapper where for<'a> $type: FixedWidth<'a> {
            fn describe(_: &mut Description) {}
        }
    )*};
}

refuse! {
    [] Niche, Option<NonZero<usize>>;
    [] Niche, Option<NonZero<isize>>;
    [O] AtomicLoad<O>, AtomicUsize;
    [O] AtomicLoad<O>, AtomicIsize;
}

fn visit_each<'a, W: Wrapper<T>, T: 'a>(
    items: impl IntoIterator<Item = &'a T>,
    depth: &mut Depth,
) -> Result<(), TooDeep> {
    items
        .into_iter()
        .try_for_each(|item| depth.visit_with::<W, T>(item))
}
