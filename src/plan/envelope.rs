//! The container of plans and rounds: sections, found through an offset table.
//!
//! ```text
//! 0   magic "PCEN"   4  version: u32   8  sections: u64   16  table offset: u64
//! …   the sections, each at a multiple of 64
//! …   the table: offset, length and tag of each section, as three u64
//! ```
//!
//! Numbers are little-endian. Finding a section touches the header and one row, whatever the size.

use rkyv::util::AlignedVec;

use super::{Content, Payload, Private, Tag};
use crate::Result;
use crate::error::error;

const MAGIC: &[u8; 4] = b"PCEN";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 24;
const ROW_BYTES: usize = 24;
const ALIGNMENT: usize = 64;
/// Enough for most rounds.
const MIN_CAPACITY: usize = 1024;

/// What an envelope takes at most beside its sections.
#[cfg(feature = "dispatch")]
pub(super) const EMPTY_LEN: usize = HEADER_BYTES.next_multiple_of(ALIGNMENT);

/// What a section of `len` bytes adds at most.
#[cfg(feature = "dispatch")]
pub(super) fn section_len(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT) + ROW_BYTES
}

pub(crate) type Buffer = AlignedVec<ALIGNMENT>;

pub(super) struct EnvelopeBuilder {
    bytes: Buffer,
    table: Vec<[u64; 3]>,
}

impl EnvelopeBuilder {
    /// Starts with `sections` empty sections. Growing an aligned buffer always copies it, which a
    /// good guess at its length avoids.
    pub(super) fn new(sections: usize, expected_len: usize) -> Self {
        let mut bytes = Buffer::with_capacity(expected_len.next_power_of_two().max(MIN_CAPACITY));
        bytes.resize(HEADER_BYTES, 0);
        Self {
            bytes,
            table: vec![[0; 3]; sections],
        }
    }

    pub(super) fn sections(&self) -> usize {
        self.table.len()
    }

    pub(super) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn push(&mut self, content: &(impl Content + ?Sized)) -> Result<()> {
        let row = self.append(content)?;
        self.table.push(row);
        Ok(())
    }

    pub(super) fn set(&mut self, section: usize, content: &(impl Content + ?Sized)) -> Result<()> {
        self.table[section] = self.append(content)?;
        Ok(())
    }

    /// Serializes in place. An error, or an empty section, leaves the bytes as they were.
    fn append(&mut self, content: &(impl Content + ?Sized)) -> Result<[u64; 3]> {
        let end = self.bytes.len();
        let offset = self.bytes.len().next_multiple_of(ALIGNMENT);
        self.bytes.resize(offset, 0);

        match content.append_payload(Private, &mut self.bytes) {
            Ok(tag) if self.bytes.len() > offset => {
                Ok([offset as u64, (self.bytes.len() - offset) as u64, tag.0])
            }
            empty_or_failed => {
                self.bytes.resize(end, 0);
                empty_or_failed.map(|tag| [0, 0, tag.0])
            }
        }
    }

    pub(super) fn finish(mut self) -> Buffer {
        let table_offset = self.bytes.len() as u64;
        for number in self.table.as_flattened() {
            self.bytes.extend_from_slice(&number.to_le_bytes());
        }

        // The header comes last, because it says where the table is.
        self.bytes[..4].copy_from_slice(MAGIC);
        self.bytes[4..8].copy_from_slice(&VERSION.to_le_bytes());
        self.bytes[8..16].copy_from_slice(&(self.table.len() as u64).to_le_bytes());
        self.bytes[16..24].copy_from_slice(&table_offset.to_le_bytes());

        // A prepared plan lives long, and must not keep the room of a guess that was too high.
        if self.bytes.capacity() > MIN_CAPACITY.max(2 * self.bytes.len()) {
            self.bytes.shrink_to_fit();
        }
        self.bytes
    }
}

#[derive(Clone, Copy)]
pub(super) struct Envelope<'a> {
    bytes: &'a [u8],
    table: &'a [[u8; ROW_BYTES]],
}

impl<'a> Envelope<'a> {
    #[inline]
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self> {
        let header = bytes
            .first_chunk::<HEADER_BYTES>()
            .filter(|header| header.starts_with(MAGIC));
        let [magic_and_version, sections, table_offset] = numbers(header.ok_or_else(damaged)?);

        let version = (magic_and_version >> 32) as u32;
        if version != VERSION {
            return Err(error!(
                WrongVersion,
                "the plan has format version {version}, but this build reads {VERSION}; upgrade \
                 the readers before the coordinator"
            ));
        }

        let (table, _) = bytes
            .get(table_offset as usize..)
            .ok_or_else(damaged)?
            .as_chunks();
        Ok(Self {
            bytes,
            table: table.get(..sections as usize).ok_or_else(damaged)?,
        })
    }

    pub(super) fn sections(self) -> usize {
        self.table.len()
    }

    #[inline]
    pub(super) fn section(self, section: usize) -> Result<Payload<'a>> {
        let [offset, len, tag] = numbers(self.table.get(section).ok_or_else(damaged)?);
        let bytes = self
            .bytes
            .get(offset as usize..)
            .and_then(|rest| rest.get(..len as usize));
        Ok(Payload {
            bytes: bytes.ok_or_else(damaged)?,
            tag: Tag(tag),
        })
    }

    /// A section that is a list of rows of `N` numbers.
    #[inline]
    pub(super) fn rows<const N: usize>(
        self,
        section: usize,
    ) -> Result<impl ExactSizeIterator<Item = [u32; N]> + use<'a, N>> {
        let (numbers, _) = self.section(section)?.bytes.as_chunks::<4>();
        let (rows, _) = numbers.as_chunks::<N>();
        Ok(rows.iter().map(|row| row.map(u32::from_le_bytes)))
    }
}

/// The inverse of [`Envelope::rows`].
pub(super) fn encode_rows<const N: usize>(rows: impl IntoIterator<Item = [u32; N]>) -> Vec<u8> {
    rows.into_iter()
        .flatten()
        .flat_map(u32::to_le_bytes)
        .collect()
}

#[inline]
fn numbers(row: &[u8; 24]) -> [u64; 3] {
    let (words, _) = row.as_chunks();
    std::array::from_fn(|i| u64::from_le_bytes(words[i]))
}

#[cold]
pub(super) fn damaged() -> crate::Error {
    error!(
        Damaged,
        "the plan's offset table is damaged; publish the plan again"
    )
}
