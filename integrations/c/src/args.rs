//! What C passes in, and where results go: all the code that follows a caller's pointers.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use plancast::{Deadline, Error, ErrorKind, Key, Result};

/// A timeout without a limit.
pub const PLANCAST_FOREVER: i64 = 9223372036854775807;

/// No struct will grow past this, so a greater `struct_size` was left uninitialized.
const MAX_STRUCT_BYTES: usize = 1024;

/// What names an entry. A key is used once.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_key {
    /// One life of a coordinator, from plancast_coordinator_origin(), or 0.
    origin: u64,
    session: u64,
    query: u64,
    round: u32,
}

impl From<plancast_key> for Key {
    fn from(key: plancast_key) -> Self {
        Key::new(key.session, key.query, key.round).with_origin(key.origin)
    }
}

impl From<Key> for plancast_key {
    fn from(key: Key) -> Self {
        let session = key.session().unwrap_or(plancast::Session::new(0));
        Self {
            origin: session.origin(),
            session: session.number(),
            query: key.query().unwrap_or(0),
            round: key.round().unwrap_or(0),
        }
    }
}

/// A run of bytes. `data` may be NULL if `size` is 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct plancast_bytes {
    data: *const c_void,
    size: usize,
}

impl plancast_bytes {
    /// For C to read, for as long as the function that returns it says.
    pub(crate) fn lend(bytes: &[u8]) -> Self {
        Self {
            data: bytes.as_ptr().cast(),
            size: bytes.len(),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Result<&[u8]> {
        // SAFETY: only values from C are read, and C vouches for them during the call.
        unsafe { array(self.data.cast(), self.size, name) }
    }
}

/// A C string, or NULL.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    /// As [`plancast_bytes::lend`].
    pub(crate) fn lend(text: &CStr) -> Self {
        Self(text.as_ptr())
    }

    /// As [`lend`](Self::lend), with NULL for `None`.
    pub(crate) fn lend_optional(text: Option<&CStr>) -> Self {
        Self(text.map_or(std::ptr::null(), CStr::as_ptr))
    }

    fn bytes(&self) -> Option<&[u8]> {
        if self.0.is_null() {
            return None;
        }
        // SAFETY: as in `plancast_bytes::get`.
        Some(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        Some(Path::new(OsStr::from_bytes(self.bytes()?)))
    }

    /// Something that must be exact, such as an address.
    pub(crate) fn exact(&self, name: &str) -> Result<&str> {
        str::from_utf8(required(self.bytes(), name)?)
            .map_err(|_| invalid(format!("`{name}` is not UTF-8")))
    }

    /// As [`exact`](Self::exact), for what may be left out.
    pub(crate) fn optional(&self, name: &str) -> Result<Option<&str>> {
        if self.0.is_null() {
            return Ok(None);
        }
        self.exact(name).map(Some)
    }

    /// Something for people to read. An error report is never refused for its encoding.
    pub(crate) fn lossy(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes().unwrap_or_default())
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format!("`{name}` is NULL")))
}

/// Checks that there is somewhere to put the result before `work` has any effect.
pub(crate) fn give<T>(
    out: Option<&mut MaybeUninit<T>>,
    work: impl FnOnce() -> Result<T>,
) -> Result<()> {
    let out = out.ok_or_else(|| invalid("the pointer for the result is NULL"))?;
    out.write(work()?);
    Ok(())
}

pub(crate) fn check_flags(flags: u32, known: u32) -> Result<()> {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(invalid(format!(
            "`flags` has bits that do not belong there: {unknown:#x}"
        ))),
    }
}

pub(crate) fn deadline(timeout_ms: i64) -> Deadline {
    match timeout_ms {
        PLANCAST_FOREVER => Deadline::NEVER,
        _ => Duration::from_millis(timeout_ms.max(0).unsigned_abs()).into(),
    }
}

/// For `poll(2)`. It is rounded up, or the caller would spin through the last millisecond.
pub(crate) fn poll_timeout_ms(timeout: Duration) -> i32 {
    let ms = timeout.as_micros().div_ceil(1000);
    ms.try_into().unwrap_or(i32::MAX)
}

/// Writes as much of the list from `work` as there is room for, and its whole length to `count`.
///
/// # Safety
/// Unless it is null, `first` points to room for `capacity` values.
pub(crate) unsafe fn give_list<T: Copy>(
    first: *mut T,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
    work: impl FnOnce() -> Result<Vec<T>>,
) -> Result<()> {
    if capacity > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format!(
            "`capacity` is {capacity}; was it negative?"
        )));
    }
    if first.is_null() && capacity != 0 {
        return Err(invalid(format!(
            "the pointer for the list is NULL, but `capacity` is {capacity}"
        )));
    }

    give(count, || {
        let list = work()?;
        let fitting = list.len().min(capacity);
        if fitting != 0 {
            // SAFETY: the caller's promise, and the checks above.
            unsafe { first.copy_from_nonoverlapping(list.as_ptr(), fitting) };
        }
        Ok(list.len())
    })
}

/// # Safety
/// Unless it is null, `first` points to `count` values that last for `'a`.
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if first.is_null() {
        return Err(invalid(format!(
            "`{name}` is NULL, but its size is {count}"
        )));
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format!(
            "the size of `{name}` is {count}; was it negative?"
        )));
    }

    // SAFETY: the caller's promise, and the checks above.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// The strings of a list that ends with NULL, of which a NULL list has none.
///
/// # Safety
/// Unless it is null, `first` points to such a list, which lasts for `'a`.
pub(crate) unsafe fn texts<'a>(first: *const *const c_char) -> Vec<&'a OsStr> {
    if first.is_null() {
        return Vec::new();
    }
    let first = first.cast::<Text>();
    // SAFETY: the caller's promise, as nothing past the NULL is read. A `Text` is such a pointer.
    let found = (0..).map_while(|position| unsafe { &*first.add(position) }.bytes());
    found.map(OsStr::from_bytes).collect()
}

/// A struct to which later versions may add fields.
///
/// # Safety
/// It starts with `struct_size: usize`, has no padding at its end, and may be all zeroes.
pub(crate) unsafe trait Growable: Copy {
    /// Reads as much as the caller's version has. The rest, or with null all of it, is zero.
    ///
    /// # Safety
    /// Unless it is null, `from` points to `struct_size` bytes.
    unsafe fn read(from: *const Self) -> Result<Self> {
        let mut value = MaybeUninit::<Self>::zeroed();

        if !from.is_null() {
            // SAFETY: it is not null, and the caller vouches for the rest.
            let size = unsafe { struct_size(from) }?;
            let known = size.min(size_of::<Self>());
            let from = from.cast::<u8>();

            // SAFETY: only the caller's `size` bytes are read.
            if (known..size).any(|offset| unsafe { *from.add(offset) } != 0) {
                let why = "a field is set that this version of libplancast lacks; upgrade it";
                return Err(Error::new(ErrorKind::WrongVersion, why));
            }

            // SAFETY: `known` bytes are within both structs.
            unsafe { from.copy_to_nonoverlapping(value.as_mut_ptr().cast(), known) };
        }

        // SAFETY: zeroes are valid for the fields that were not copied.
        Ok(unsafe { value.assume_init() })
    }

    /// Fails if [`write`](Self::write) would, for a call whose result could not be had again.
    ///
    /// # Safety
    /// As for `write`.
    unsafe fn check_writable(to: *mut Self) -> Result<()> {
        if to.is_null() {
            return Err(invalid("the pointer for the result is NULL"));
        }
        // SAFETY: it is not null, and the caller vouches for the rest.
        unsafe { struct_size(to) }.map(drop)
    }

    /// Writes the fields that both versions have, and leaves `struct_size` as it is.
    ///
    /// # Safety
    /// Unless it is null, `to` points to `struct_size` writable bytes.
    unsafe fn write(self, to: *mut Self) -> Result<()> {
        // SAFETY: the words copied are within both structs.
        unsafe {
            Self::check_writable(to)?;
            let words = struct_size(to)?.min(size_of::<Self>()) / size_of::<usize>();
            let from = (&raw const self).cast::<usize>();
            from.add(1)
                .copy_to_nonoverlapping(to.cast::<usize>().add(1), words - 1);
        }
        Ok(())
    }
}

/// # Safety
/// `of` points to at least a `usize`.
unsafe fn struct_size<T: Growable>(of: *const T) -> Result<usize> {
    // SAFETY: callers have checked for null, and a `Growable` starts with its size.
    let size = unsafe { of.cast::<usize>().read() };
    if size <= size_of::<usize>() || size > MAX_STRUCT_BYTES || size % size_of::<usize>() != 0 {
        let name = std::any::type_name::<T>()
            .rsplit(':')
            .next()
            .unwrap_or_default();
        return Err(invalid(format!(
            "struct_size is {size}; set it to sizeof({name})"
        )));
    }
    Ok(size)
}
