//! How a task ended, as the record that goes from the worker's inbox to the coordinator.
//!
//! ```text
//! 0  status: u32   4  kind: u32   8  code: i32   12  length of the middle part: u32
//! 16 what a success committed, or a failure's message; then the data, to the end
//! ```
//!
//! A failure's kind is its [`ErrorKind`], with the flags below. A success's is 0. Its code is 0, or 1
//! if the last 8 bytes of the data are the tag of their type.

use crate::error::{Unreadable, prefix};
use crate::plan::Tag;
use crate::store::INLINE_OUTCOME_BYTES;
use crate::{ErrorKind, Failure};

/// The most data that an inbox can be allowed to return.
pub(super) const MAX_DATA_BYTES: usize = 16 << 20;
/// Leaves room for a message, or for over a hundred thousand partitions.
#[cfg(feature = "dispatch")]
pub(crate) const MAX_RECORD_BYTES: usize = MAX_DATA_BYTES + (4 << 20);

const HEADER_BYTES: usize = 16;

const SUCCEEDED: u32 = 0;
const FAILED: u32 = 1;
const CONSEQUENCE: u32 = 2;
const SKIPPED: u32 = 3;

/// The failure is worth retrying.
const RETRY: u32 = 1 << 31;
/// The data ends with an [`Unreadable`].
const UNREADABLE: u32 = 1 << 30;
const UNREADABLE_BYTES: usize = 24;

#[derive(Clone, Debug)]
pub(crate) enum Ending {
    Succeeded(Success),
    Failed(Failure),
    /// The task never ran.
    Skipped,
}

#[derive(Clone, Debug)]
pub(crate) struct Success {
    pub(crate) data: Vec<u8>,
    pub(crate) tag: Tag,
    /// An encoded `Commits`.
    pub(crate) committed: Vec<u8>,
}

impl Success {
    /// Opaque data, and no mailboxes.
    pub(crate) fn new(data: &[u8]) -> Self {
        Self {
            data: data.into(),
            tag: Tag::OPAQUE,
            committed: Vec::new(),
        }
    }
}

#[inline]
fn header(status: u32, kind: u32, code: i32, middle_len: usize) -> [[u8; 4]; 4] {
    [status, kind, code as u32, middle_len as u32].map(u32::to_le_bytes)
}

impl Ending {
    /// The ending of a task that the engine has failed. `Finished` counts as a success, so it keeps
    /// that kind only if this very task `is_finishing`, and has not met some other key's end.
    pub(crate) fn failed(mut failure: Failure, is_finishing: bool) -> Self {
        if failure.kind == ErrorKind::Finished && !is_finishing {
            failure.kind = ErrorKind::Failed;
            failure.is_consequence = true;
        }
        Self::Failed(failure)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        match self {
            Self::Succeeded(success) => {
                let is_typed = success.tag != Tag::OPAQUE;
                let header = header(SUCCEEDED, 0, is_typed.into(), success.committed.len());

                let mut record =
                    [header.as_flattened(), &success.committed, &success.data].concat();
                if is_typed {
                    record.extend(success.tag.0.to_le_bytes());
                }
                record
            }
            Self::Failed(failure) => {
                let status = if failure.is_consequence {
                    CONSEQUENCE
                } else {
                    FAILED
                };
                let retry = if failure.is_retryable { RETRY } else { 0 };
                let blames = failure.unreadable.map_or(0, |_| UNREADABLE);
                let kind = failure.kind as u32 | retry | blames;
                let message = failure.message.as_bytes();
                let header = header(status, kind, failure.code, message.len());

                let mut record = [header.as_flattened(), message, &failure.data].concat();
                record.extend(failure.unreadable.iter().flat_map(encode_unreadable));
                record
            }
            Self::Skipped => header(SKIPPED, 0, 0, 0).concat(),
        }
    }

    /// The record of `failure` without its data, and with as much of its message as an inbox holds.
    pub(super) fn encode_briefly(mut failure: Failure) -> Vec<u8> {
        let room = INLINE_OUTCOME_BYTES - HEADER_BYTES - UNREADABLE_BYTES;
        failure.message = prefix(&failure.message, room).into();
        failure.data.clear();
        Self::Failed(failure).encode()
    }

    /// The record of [`Success::new`], if `room` holds it. Most tasks end so, and then need no
    /// allocation.
    #[inline]
    pub(super) fn encode_success<'a>(data: &[u8], room: &'a mut [u8]) -> Option<&'a [u8]> {
        let record = room.get_mut(..HEADER_BYTES + data.len())?;
        record[..HEADER_BYTES].copy_from_slice(header(SUCCEEDED, 0, 0, 0).as_flattened());
        record[HEADER_BYTES..].copy_from_slice(data);
        Some(record)
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn is_failure(record: &[u8]) -> bool {
        let status = record.first_chunk().copied().map(u32::from_le_bytes);
        !matches!(status, Some(SUCCEEDED | SKIPPED))
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn decode(record: &[u8]) -> Option<Self> {
        let (header, rest) = record.split_first_chunk::<HEADER_BYTES>()?;
        let [status, kind, code, middle_len] =
            std::array::from_fn(|i| u32::from_le_bytes(header.as_chunks().0[i]));
        let (middle, data) = rest.split_at_checked(middle_len as usize)?;

        match status {
            SUCCEEDED => {
                let (data, tag) = match code {
                    0 => (data, Tag::OPAQUE),
                    _ => {
                        let (data, tag) = data.split_last_chunk()?;
                        (data, Tag(u64::from_le_bytes(*tag)))
                    }
                };
                Some(Self::Succeeded(Success {
                    data: data.into(),
                    tag,
                    committed: middle.into(),
                }))
            }
            FAILED | CONSEQUENCE => {
                let (data, unreadable) = match kind & UNREADABLE {
                    0 => (data, None),
                    _ => {
                        let (data, unreadable) = data.split_last_chunk()?;
                        (data, Some(decode_unreadable(unreadable)))
                    }
                };
                Some(Self::Failed(Failure {
                    kind: ErrorKind::from_number(kind & !(RETRY | UNREADABLE)),
                    is_consequence: status == CONSEQUENCE,
                    is_retryable: kind & RETRY != 0,
                    unreadable,
                    ..Failure::new(code as i32, String::from_utf8_lossy(middle)).with_data(data)
                }))
            }
            SKIPPED => Some(Self::Skipped),
            _ => None,
        }
    }
}

fn encode_unreadable(it: &Unreadable) -> Vec<u8> {
    let numbers = [it.stage, it.producer, it.attempt, it.is_whole_host.into()];
    let numbers = numbers.map(u32::to_le_bytes);
    [numbers.as_flattened(), &it.ticket.to_le_bytes()].concat()
}

#[cfg(feature = "dispatch")]
fn decode_unreadable(bytes: &[u8; UNREADABLE_BYTES]) -> Unreadable {
    use bytes::Buf;
    let mut bytes = &bytes[..];
    Unreadable {
        stage: bytes.get_u32_le(),
        producer: bytes.get_u32_le(),
        attempt: bytes.get_u32_le(),
        is_whole_host: bytes.get_u32_le() != 0,
        ticket: bytes.get_u64_le(),
    }
}
