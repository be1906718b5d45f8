//! Python's buffer protocol, in both directions.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, Write};
use std::slice;

use plancast::{ErrorKind, OwnedBatch, SharedBytes};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::forks::ForkSafe;

enum Owner {
    Entry(SharedBytes),
    Batch(#[expect(dead_code, reason = "it keeps the bytes")] OwnedBatch),
    Outcome(#[expect(dead_code, reason = "it keeps the bytes")] Vec<u8>),
}

/// Read-only bytes in place. Whatever Python makes of them refers to this, and so keeps them.
#[pyclass(frozen, weakref, module = "plancast._native")]
pub struct Buffer {
    owner: Owner,
    /// Taken once, since `SharedBytes` would not give it in a forked child.
    address: usize,
    len: usize,
}

impl Buffer {
    pub fn of_entry(bytes: SharedBytes) -> Self {
        Self {
            address: bytes.as_ptr().expose_provenance(),
            len: bytes.len(),
            owner: Owner::Entry(bytes),
        }
    }

    pub fn of_batch(batch: OwnedBatch) -> Self {
        Self {
            address: batch.as_ptr().expose_provenance(),
            len: batch.len(),
            owner: Owner::Batch(batch),
        }
    }

    pub fn of_outcome(data: Vec<u8>) -> Self {
        Self {
            address: data.as_ptr().expose_provenance(),
            len: data.len(),
            owner: Owner::Outcome(data),
        }
    }
}

#[pymethods]
impl Buffer {
    /// Whether its publisher still keeps it for further readers.
    fn is_kept(&self) -> bool {
        matches!(&self.owner, Owner::Entry(bytes) if bytes.view().is_kept())
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { address, len, .. } = *this.get();
        // SAFETY: Python passes a `view` to fill. The owner keeps the bytes, outside itself.
        unsafe { export(this.as_any(), address, len, view, flags) }
    }
}

/// The bytes of a `Buffer` in a store, at addresses that stay valid in a forked child.
#[pyclass(frozen, module = "plancast._native")]
pub struct AliasBuffer {
    alias: ForkSafe,
    /// A worker tells from this one's life whether a task has kept an array.
    original: Py<Buffer>,
}

#[pymethods]
impl AliasBuffer {
    #[new]
    fn new(original: Py<Buffer>, py: Python<'_>) -> PyResult<Self> {
        let Owner::Entry(bytes) = &original.get().owner else {
            return Err(PyBufferError::new_err("the buffer is not in a store"));
        };
        Ok(Self {
            alias: ForkSafe::new(bytes.clone(), py)?,
            original,
        })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (address, len) = (this.get().alias.address(), this.get().original.get().len);
        // SAFETY: Python passes a `view` to fill. The alias keeps the bytes at that address.
        unsafe { export(this.as_any(), address, len, view, flags) }
    }
}

/// Gives `view` read-only bytes, and a reference to their owner. A request to write is refused.
///
/// # Safety
/// `view` is one that Python has asked to have filled, and the bytes last as long as `owner`.
unsafe fn export(
    owner: &Bound<'_, PyAny>,
    address: usize,
    len: usize,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let start = std::ptr::with_exposed_provenance_mut(address);
    // SAFETY: the caller's.
    match unsafe {
        ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len.cast_signed(), 1, flags)
    } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(owner.py())),
    }
}

/// Python's buffers that make one value, end to end. They can be read without the GIL.
pub struct Pieces(Vec<PyUntypedBuffer>);

impl<'py> FromPyObject<'_, 'py> for Pieces {
    type Error = PyErr;

    fn extract(pieces: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let buffers = pieces.try_iter()?.map(|piece| {
            let buffer = PyUntypedBuffer::get(&piece?)?;
            if !buffer.is_c_contiguous() {
                return Err(PyBufferError::new_err("a piece is not contiguous"));
            }
            Ok(buffer)
        });
        buffers.collect::<PyResult<_>>().map(Self)
    }
}

impl Pieces {
    pub fn len(&self) -> usize {
        self.0.iter().map(PyUntypedBuffer::len_bytes).sum()
    }

    pub fn write_to(&self, sink: &mut impl Write) -> plancast::Result<()> {
        for buffer in self.0.iter().filter(|buffer| buffer.len_bytes() > 0) {
            // SAFETY: the exporter keeps so many contiguous bytes there until `buffer` is dropped.
            // As for a file's `write`, it is the caller's duty not to change them meanwhile.
            let bytes =
                unsafe { slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.len_bytes()) };
            sink.write_all(bytes).map_err(library_error)?;
        }
        Ok(())
    }

    pub fn to_vec(&self) -> plancast::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.len());
        self.write_to(&mut bytes)?;
        Ok(bytes)
    }
}

/// A reservation's `write` wraps the library's error.
fn library_error(error: io::Error) -> plancast::Error {
    error
        .downcast()
        .unwrap_or_else(|error| plancast::Error::new(ErrorKind::Io, error.to_string()))
}
