//! Bytes that know their type: opaque, or an rkyv archive with a schema id.

mod serializer;

use std::fmt;
use std::num::NonZeroUsize;

use rkyv::api::high::HighValidator;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{BoxedError, Failure, Source};
use rkyv::validation::{Validator, archive::ArchiveValidator, shared::SharedValidator};
use rkyv::{Archive, Archived, Serialize};

use super::envelope::Buffer;
use crate::Result;
use crate::error::error;
use crate::sys::cache;
use sealed::Private;
use serializer::Serializer;

/// As much as a first-level cache holds.
const PREFETCHED_LINES: usize = 512;

/// An rkyv type that can be published and viewed in place.
///
/// ```
/// #[derive(rkyv::Archive, rkyv::Serialize)]
/// struct Scan {
///     table: String,
/// }
///
/// impl plancast::Schema for Scan {
///     const NAME: &str = "engine.Scan/1";
/// }
/// ```
///
/// # Caveats
///
/// **Use `u64` and `i64`, not `usize` and `isize`.** rkyv keeps only the low 32 bits of those,
/// without an error, unless its `pointer_width_64` feature is on in every program.
///
/// ```
/// #[derive(rkyv::Archive, rkyv::Serialize)]
/// struct Estimate {
///     cut_short: usize,
///     rows: u64,
/// }
/// # impl plancast::Schema for Estimate { const NAME: &str = "engine.Estimate/1"; }
///
/// let plan = plancast::Plan::new(&Estimate { cut_short: 5_000_000_000, rows: 5_000_000_000 })?;
/// let estimate = plan.view().common()?.get::<Estimate>()?;
/// assert_eq!(estimate.cut_short, 705_032_704);
/// assert_eq!(estimate.rows, 5_000_000_000);
/// # Ok::<(), plancast::Error>(())
/// ```
///
/// **Keep a tree's children in a `Vec`, or bound its depth.** Serializing recurses. Through vectors
/// and hash maps, a value that is too deep for the thread's stack gives `TooLarge`, provided that
/// 128 KiB of it were free at the start. Down a chain of bare `Box`es or small `BTreeMap`s rkyv
/// makes no call in which to refuse it, so some thousands of those overflow the stack and end the
/// process.
///
/// **Align no archived type to more than 32 bytes.** rkyv panics if it needs more padding than that.
pub trait Schema:
    Archive<
        Archived: for<'a> CheckBytes<HighValidator<'a, BoxedError>>
                      + for<'a> CheckBytes<HighValidator<'a, Failure>>,
    > + for<'a, 'b> Serialize<Serializer<'a, 'b>>
{
    /// Identifies the type between programs; change it whenever the fields change. Validation
    /// proves only that bytes have the right shape, and two types can share a shape.
    const NAME: &str;

    /// How many boxes, vectors and strings may nest. Checking recurses, so the limit is what
    /// keeps a deep archive from overflowing a reader's stack.
    const MAX_DEPTH: usize = 512;

    /// Whether a process may skip its check of a value in a store when another process of the same
    /// executable has just made it. Turn it off if a hand-written `CheckBytes` or `Verify` looks at
    /// anything but the bytes, such as a registry of the process's own or a shared library. The
    /// executable is known by its build id, so turn it off too if you give the linker a fixed one.
    const SHARE_CHECKS: bool = true;
}

/// Says what a run of bytes holds. For an archive, the low byte is rkyv's format and the rest is a
/// hash of the schema's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(unreachable_pub)] // Named by the sealed trait.
pub struct Tag(pub(crate) u64);

impl Tag {
    pub(crate) const OPAQUE: Self = Self(0);
    pub(crate) const PLAN: Self = Self(1);
    pub(crate) const ROUND: Self = Self(2);
    const ARCHIVE_BIT: u64 = 0x80;

    fn of<T: Schema>() -> Self {
        Self(const { fnv1a(T::NAME.as_bytes()) << 8 } | rkyv_format())
    }

    fn is_archive(self) -> bool {
        self.0 & Self::ARCHIVE_BIT != 0
    }
}

const fn fnv1a(mut bytes: &[u8]) -> u64 {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    while let [byte, rest @ ..] = bytes {
        hash = (hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3);
        bytes = rest;
    }
    hash
}

/// Any crate in a program can change rkyv's byte order, alignment and pointer width through its
/// features, so they are observed rather than assumed.
fn rkyv_format() -> u64 {
    let big_endian = std::any::type_name::<Archived<u32>>().ends_with("be");
    let unaligned = align_of::<Archived<u32>>() == 1;
    Tag::ARCHIVE_BIT
        | u64::from(big_endian) << 5
        | u64::from(unaligned) << 4
        | size_of::<Archived<usize>>() as u64
}

/// What can be published, or be a stage or parameters: bytes, text, a [`Schema`] value, a
/// [`Payload`] or a [`Plan`](crate::Plan).
pub trait Content: sealed::Encode {}

impl<T: sealed::Encode + ?Sized> Content for T {}

/// A bound on `Content` brings these methods into scope, but nobody else can name their argument.
#[allow(unreachable_pub)]
pub(crate) mod sealed {
    use super::{Buffer, Payload, Result, Tag};

    #[derive(Debug)]
    pub struct Private;

    pub trait Encode {
        /// Lends the encoded form to `sink`.
        #[doc(hidden)]
        fn lend_payload<R>(&self, _: Private, sink: impl FnOnce(Payload<'_>) -> R) -> Result<R>;

        /// Adds the encoded form to a buffer whose length is a multiple of its alignment.
        #[doc(hidden)]
        fn append_payload(&self, _: Private, buffer: &mut Buffer) -> Result<Tag> {
            self.lend_payload(Private, |payload| {
                buffer.extend_from_slice(payload.bytes);
                payload.tag
            })
        }
    }
}

macro_rules! opaque_content {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> sealed::Encode for $type {
            fn lend_payload<R>(&self, _: Private, sink: impl FnOnce(Payload<'_>) -> R) -> Result<R> {
                Ok(sink(Payload::opaque(self.as_ref())))
            }
        }
    )*};
}
opaque_content!([] [u8], [const N: usize] [u8; N], [] Vec<u8>, [] str, [] String);

/// So a part of one plan can go into another without being decoded.
impl sealed::Encode for Payload<'_> {
    fn lend_payload<R>(&self, _: Private, sink: impl FnOnce(Payload<'_>) -> R) -> Result<R> {
        Ok(sink(*self))
    }
}

impl<T: Schema> sealed::Encode for T {
    fn lend_payload<R>(&self, _: Private, sink: impl FnOnce(Payload<'_>) -> R) -> Result<R> {
        let mut bytes = Buffer::new();
        let tag = self.append_payload(Private, &mut bytes)?;
        Ok(sink(Payload { bytes: &bytes, tag }))
    }

    fn append_payload(&self, _: Private, buffer: &mut Buffer) -> Result<Tag> {
        serializer::append(self, T::NAME, buffer)?;
        Ok(Tag::of::<T>())
    }
}

/// One piece of a plan or round, borrowed in place.
#[derive(Clone, Copy, Default)]
pub struct Payload<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) tag: Tag,
}

impl<'a> Payload<'a> {
    pub(crate) fn opaque(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            tag: Tag::OPAQUE,
        }
    }

    /// The bytes, whatever their type.
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Checks that the bytes are a well-formed `T`, and returns it without copying.
    ///
    /// # Errors
    /// `WrongType` if something else was stored, `TooLarge` past [`Schema::MAX_DEPTH`], and
    /// `Damaged` if the archive is malformed.
    pub fn get<T: Schema>(self) -> Result<&'a Archived<T>> {
        self.expect::<T>()?;
        self.prefetch();

        // Checking is quicker with an error that says nothing, so only a refusal is done again.
        self.check::<T, Failure>()
            .or_else(|_| self.check::<T, BoxedError>().map_err(refusal::<T>))
    }

    /// Checks and walks jump about, and would wait for one cache line at a time.
    pub(crate) fn prefetch(self) {
        for line in self.bytes.chunks(64).take(PREFETCHED_LINES) {
            cache::will_read(line.as_ptr());
        }
    }

    fn check<T: Schema, E: Source>(self) -> Result<&'a Archived<T>, E>
    where
        Archived<T>: for<'v> CheckBytes<HighValidator<'v, E>>,
    {
        // The root takes one level, and rkyv fails on *reaching* its limit.
        let depth = NonZeroUsize::new(T::MAX_DEPTH.saturating_add(2));
        let archive = ArchiveValidator::with_max_depth(self.bytes, depth);
        let mut validator = Validator::new(archive, SharedValidator::new());
        rkyv::api::access_with_context(self.bytes, &mut validator)
    }

    /// Like [`get`](Self::get), but compares only the schema id and does not walk the archive.
    ///
    /// # Safety
    /// The bytes must be an unaltered archive of this very `T`, whose alignment is at most 64.
    ///
    /// # Errors
    /// `WrongType` if something else was stored.
    #[allow(unsafe_code)]
    pub unsafe fn get_unchecked<T: Schema>(self) -> Result<&'a Archived<T>> {
        self.expect::<T>()?;
        // SAFETY: the caller vouches for the archive, and every payload is aligned to 64.
        Ok(unsafe { rkyv::access_unchecked(self.bytes) })
    }

    fn expect<T: Schema>(self) -> Result<()> {
        let wanted = Tag::of::<T>();
        let name = T::NAME;
        if self.tag == wanted {
            Ok(())
        } else if self.tag == Tag::OPAQUE && self.bytes.is_empty() {
            Err(error!(
                WrongType,
                "expected {name}, but found nothing; was it set?"
            ))
        } else if !self.tag.is_archive() {
            Err(error!(
                WrongType,
                "expected {name}, but found opaque bytes; read them as bytes"
            ))
        } else if self.tag.0 >> 8 == wanted.0 >> 8 {
            Err(error!(
                WrongType,
                "the {name} was archived with other rkyv format features (byte order, alignment \
                 or pointer width); build both programs with the same"
            ))
        } else {
            Err(error!(
                WrongType,
                "expected {name}, but found another type; compare Schema::NAME on both sides"
            ))
        }
    }
}

/// rkyv wraps its first error in a trace per level. Only the `Debug` form of the innermost trace
/// tells the depth limit from damage.
#[cold]
fn refusal<T: Schema>(error: BoxedError) -> crate::Error {
    let chain = std::iter::successors(Some(BoxedError::inner(&error)), |error| error.source());
    let chain: Vec<_> = chain.collect();
    if matches!(chain[..], [.., trace, _] if format!("{trace:?}").contains("MaximumSubtreeDepth")) {
        let name = T::NAME;
        let limit = T::MAX_DEPTH;
        return error!(
            TooLarge,
            "the {name} is nested deeper than the limit of {limit}; flatten it, or raise \
             Schema::MAX_DEPTH"
        );
    }
    error!(
        Damaged,
        "the archive of {} is damaged: {}",
        T::NAME,
        chain[chain.len() - 1]
    )
}

impl fmt::Debug for Payload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.bytes.len())
    }
}
