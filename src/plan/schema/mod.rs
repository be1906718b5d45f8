//! How a [`Schema`] knows the types inside it, and how to describe one by hand.
//!
//! The derive needs nothing from here for standard types, rkyv's `with` wrappers and other derived
//! types. For a field of any other type, or with a wrapper of your own, a name is enough:
//!
//! ```
//! # mod uuid { #[derive(rkyv::Archive, rkyv::Serialize)] pub struct Uuid([u8; 16]); }
//! #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
//! struct Scan {
//!     #[schema(foreign = "uuid/1")]
//!     files: Vec<uuid::Uuid>,
//! }
//! ```
//!
//! The fingerprint then has that name, the name of the field's type, its archived size, and the
//! structure of each [`Describe`] type that is spelt in it, as `Column` is in `IndexMap<u32, Column>`.
//! Change the name if the foreign type changes inside. One that can nest without bound needs a
//! [`DescribeWith`] instead: down a chain of boxes, nothing else can stop rkyv before the stack ends.
//!
//! Every process checks a value that has a part described by hand, and if that part has no
//! `measure`, its depth is found by checking the archive where it is built.

mod depth;
mod description;
mod serializer;
mod std_types;
mod validator;
mod wrappers;

use std::fmt;
use std::marker::PhantomData;

use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::Failure;
use rkyv::{Archive, Serialize};

pub use depth::{Depth, TooDeep};
pub use description::Description;
pub(crate) use description::Summary;
pub(super) use description::fnv1a;
#[doc(hidden)]
pub use description::{DescribeProbe, Undescribed, assert_aligned};
pub(super) use serializer::{append, stored_fingerprint};
pub(super) use validator::check;
#[doc(hidden)]
pub use validator::{NoVerify, VerifyProbe};
#[doc(hidden)]
pub use wrappers::Foreign;

/// An rkyv type that can be published and viewed in place. Derive it beside rkyv's `Archive`, on the
/// root and on the types inside it.
///
/// ```
/// #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
/// #[schema(name = "engine.Scan/1")]
/// struct Scan {
///     table: String,
///     limit: Option<Limit>,
/// }
///
/// #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
/// struct Limit {
///     rows: u64,
///     offset: u64,
/// }
/// ```
///
/// A value carries a fingerprint of the names, order and types of all the fields, variants and generic
/// arguments in its type. A build in which any of them differs gets `WrongType`. Module paths do not
/// count.
///
/// `usize` and `isize` do not compile, as rkyv would keep only 32 bits of them. Nor does an archived
/// type that is aligned to more than 32 bytes, an enum that is archived `as` another, or a type whose
/// `Archive` is written by hand. Implement [`Describe`] for those last two.
///
/// | In `#[schema(...)]` | Meaning |
/// | --- | --- |
/// | `name = "engine.Scan/1"` | [`NAME`](Self::NAME) |
/// | `max_depth = 2000` | [`MAX_DEPTH`](Self::MAX_DEPTH) |
/// | `share_checks = false` | Every process [checks](ShareChecks) a value that contains this type. Set it if you give the linker a fixed build id |
/// | `unsafe(share_checks)` | You [vouch](ShareChecks::yes) for this type's `Verify` and its foreign fields |
/// | `crate = path` | Where plancast is, if not at `::plancast` |
/// | `foreign = "uuid/1"`, on a field | [Names](crate::schema) a type that cannot derive this |
/// | `with = Describer`, on a field | Describes such a type with a [`DescribeWith`] |
#[diagnostic::on_unimplemented(note = "add `#[derive(plancast::Schema)]` to `{Self}`")]
pub trait Schema: Describe + Archivable {
    /// Identifies the type between programs. By default it is the type's own, without its module.
    /// Change it when the meaning of the fields changes and their structure does not.
    const NAME: &'static str;

    /// How many boxes, vectors, maps and strings may nest in a value of which this is the root. A
    /// deeper one gives `TooLarge` where it is built, and so does one that is too deep for the stack
    /// of the thread that builds or checks it.
    const MAX_DEPTH: usize = 512;
}

/// What rkyv's derives give: a type that plancast's serializer can write and its validator can check.
#[doc(hidden)]
pub trait Archivable:
    Archive<
        Archived: for<'a> CheckBytes<validator::Context<'a, validator::FirstCause>>
                      + for<'a> CheckBytes<validator::Context<'a, Failure>>,
    > + for<'a, 'b> Serialize<serializer::Serializer<'a, 'b>>
{
}

impl<T> Archivable for T where
    T: Archive<
            Archived: for<'a> CheckBytes<validator::Context<'a, validator::FirstCause>>
                          + for<'a> CheckBytes<validator::Context<'a, Failure>>,
        > + for<'a, 'b> Serialize<serializer::Serializer<'a, 'b>>
{
}

/// A type that can be inside a [`Schema`]. The derive implements it. Do so by hand for a type whose
/// `Archive` you have written by hand; [`DescribeWith`] has an example.
#[diagnostic::on_unimplemented(
    message = "plancast does not know the structure of `{Self}`",
    label = "derive `plancast::Schema` for it, or mark the field `#[schema(foreign = \"a name\")]`"
)]
pub trait Describe: Archive {
    /// Whether the check of this type, apart from that of its parts, may be shared.
    const SHARE_CHECKS: ShareChecks<Self> = ShareChecks::NO;

    /// Adds the type's name, and then all that decides how its bytes are read.
    fn describe(description: &mut Description);

    /// Visits the parts of `value`, before it is serialized.
    ///
    /// # Errors
    /// Those of `depth`'s methods.
    fn measure(_value: &Self, depth: &mut Depth) -> Result<(), TooDeep> {
        depth.skip()
    }
}

/// [`Describe`] on behalf of a `T`. Implement it for a wrapper that you use in `#[rkyv(with = ...)]`,
/// or for any type of yours that you name in `#[schema(with = ...)]`. Deriving [`Schema`] beside
/// `#[rkyv(remote = ...)]` implements it too.
///
/// ```
/// # mod thin { #[derive(rkyv::Archive, rkyv::Serialize)] pub struct List<T>(pub Vec<T>); }
/// use plancast::schema::{Depth, Describe, DescribeWith, Description, TooDeep};
///
/// struct AsList;
///
/// impl<T: Describe> DescribeWith<thin::List<T>> for AsList {
///     fn describe(description: &mut Description) {
///         description.word("thin.List/1").part::<T>();
///     }
///
///     fn measure(list: &thin::List<T>, depth: &mut Depth) -> Result<(), TooDeep> {
///         depth.nested(|depth| list.0.iter().try_for_each(|item| depth.visit(item)))
///     }
/// }
///
/// #[derive(rkyv::Archive, rkyv::Serialize, plancast::Schema)]
/// struct Project {
///     #[schema(with = AsList)]
///     columns: thin::List<String>,
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "plancast does not know what `{Self}` makes of `{T}`",
    label = "mark the field `#[schema(foreign = \"a name\")]`, or implement `DescribeWith`"
)]
pub trait DescribeWith<T: ?Sized> {
    /// As [`Describe::SHARE_CHECKS`].
    const SHARE_CHECKS: ShareChecks<Self, T> = ShareChecks::NO;

    /// As [`Describe::describe`].
    fn describe(description: &mut Description);

    /// As [`Describe::measure`].
    ///
    /// # Errors
    /// Those of `depth`'s methods.
    fn measure(_value: &T, depth: &mut Depth) -> Result<(), TooDeep> {
        depth.skip()
    }
}

/// Whether a process may skip its check of a value in a store when another process of the same
/// executable has just made it. It may only if every type in the value allows it.
///
/// A derived type allows it unless it has a `Verify`, is archived `as` another type, or has a field
/// that is described by hand. The parameters keep one impl's answer from being given for another.
pub struct ShareChecks<T: ?Sized, U: ?Sized = ()>(bool, PhantomData<fn(&T, &U)>);

impl<T: ?Sized, U: ?Sized> ShareChecks<T, U> {
    /// Every process checks for itself.
    pub const NO: Self = Self(false, PhantomData);

    /// For the types that rkyv itself checks, which it does by their bytes alone.
    const BY_RKYV: Self = Self(true, PhantomData);

    /// One process may check for all.
    ///
    /// # Safety
    /// The type's `CheckBytes` and `Verify` must depend on nothing but the bytes and the executable's
    /// own code: not on a registry of the process's, and not on a shared library.
    #[allow(unsafe_code)]
    pub const unsafe fn yes() -> Self {
        Self(true, PhantomData)
    }
}

impl<T: ?Sized, U: ?Sized> fmt::Debug for ShareChecks<T, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ShareChecks({})", self.0)
    }
}
