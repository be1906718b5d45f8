//! Bytes that know their type: opaque, opaque with a name, or the archive of a [`Schema`] value.

use std::fmt;

use rkyv::Archived;

use super::envelope::Buffer;
use super::schema::{self, Schema, Summary, fnv1a};
use crate::error::error;
use crate::sys::cache;
use crate::{Error, Result};
use sealed::Private;

/// As much as a first-level cache holds.
const PREFETCHED_LINES: usize = 512;

/// Says what a run of bytes holds. For an archive or named bytes, the low byte says which, with
/// rkyv's format, and the rest is a hash of the name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(unreachable_pub)] // Named by the sealed trait.
pub struct Tag(pub(crate) u64);

impl Tag {
    pub(crate) const OPAQUE: Self = Self(0);
    pub(crate) const PLAN: Self = Self(1);
    pub(crate) const ROUND: Self = Self(2);
    const NAMED: u64 = 3;
    const ARCHIVE_BIT: u64 = 0x80;

    fn of<T: Schema>() -> Self {
        Self(const { fnv1a(T::NAME.as_bytes()) << 8 } | rkyv_format())
    }

    fn named(name: &str) -> Self {
        Self(fnv1a(name.as_bytes()) << 8 | Self::NAMED)
    }

    fn is_archive(self) -> bool {
        self.0 & Self::ARCHIVE_BIT != 0
    }

    fn is_named(self) -> bool {
        self.0 & 0xff == Self::NAMED
    }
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
        schema::append(self, buffer)?;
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

    /// Opaque bytes with a name that a reader can [insist on](Self::bytes_named), for a plan in a format
    /// of its own. Publish it, or make it a stage, parameters or an outcome.
    ///
    /// ```
    /// use plancast::{Payload, Plan};
    ///
    /// let plan = Plan::new(&Payload::named("substrait.Plan/0.53", b"..."))?;
    /// let common = plan.view().common()?;
    /// assert_eq!(common.bytes_named("substrait.Plan/0.53")?, b"...");
    /// assert!(common.bytes_named("substrait.Plan/0.60").is_err());
    /// # Ok::<(), plancast::Error>(())
    /// ```
    pub fn named(name: &str, bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            tag: Tag::named(name),
        }
    }

    /// The bytes, if they were [given this name](Self::named).
    ///
    /// # Errors
    /// `WrongType` if they have another name, or none.
    pub fn bytes_named(self, name: &str) -> Result<&'a [u8]> {
        if self.tag != Tag::named(name) {
            return Err(self.unexpected(&format!("bytes named {name}")));
        }
        Ok(self.bytes)
    }

    /// The bytes, whatever their type.
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Checks that the bytes are a well-formed `T`, and returns it without copying.
    ///
    /// # Errors
    /// `WrongType` if something else was stored, or a `T` of a build in which it differs; `TooLarge`
    /// past [`Schema::MAX_DEPTH`] or this thread's stack; `Damaged` if the archive is malformed.
    pub fn get<T: Schema>(self) -> Result<&'a Archived<T>> {
        self.expect::<T>()?;
        self.prefetch();
        schema::check::<T>(self.bytes)
    }

    /// Checks and walks jump about, and would wait for one cache line at a time.
    pub(crate) fn prefetch(self) {
        for line in self.bytes.chunks(64).take(PREFETCHED_LINES) {
            cache::will_read(line.as_ptr());
        }
    }

    /// Like [`get`](Self::get), but compares only the name and fingerprint, and does not walk the archive.
    ///
    /// # Safety
    /// The bytes must be an unaltered archive of this very `T`, and aligned as when it was built.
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
        if self.tag != Tag::of::<T>() {
            return Err(self.not_a(T::NAME, Tag::of::<T>()));
        }

        // A value that version 0.1 left in a store has no fingerprint, and is known by its name alone.
        match schema::stored_fingerprint(self.bytes) {
            Some(stored) if stored != Summary::of::<T>().fingerprint => Err(builds_differ(T::NAME)),
            _ => Ok(()),
        }
    }

    #[cold]
    fn not_a(self, name: &str, wanted: Tag) -> Error {
        if self.tag.is_archive() && self.tag.0 >> 8 == wanted.0 >> 8 {
            return error!(
                WrongType,
                "the {name} was archived with other rkyv format features (byte order, alignment \
                 or pointer width); build both programs with the same"
            );
        }
        self.unexpected(name)
    }

    #[cold]
    fn unexpected(self, wanted: &str) -> Error {
        let found = if self.tag == Tag::OPAQUE && self.bytes.is_empty() {
            "nothing; was it set?"
        } else if self.tag.is_archive() {
            "a value of another type; compare the names on both sides"
        } else if self.tag.is_named() {
            "other named bytes; compare the names on both sides, and read them with bytes_named"
        } else {
            "opaque bytes with no name; read them as bytes"
        };
        error!(WrongType, "expected {wanted}, but found {found}")
    }
}

#[cold]
fn builds_differ(name: &str) -> Error {
    error!(
        WrongType,
        "the two builds differ in the type {name}: in a field or variant of it, or of a type inside \
         it; build the program that wrote it and this one from the same definition"
    )
}

impl fmt::Debug for Payload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.bytes.len())
    }
}
