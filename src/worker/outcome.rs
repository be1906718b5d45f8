//! How a task ended, as the record that goes from the worker's inbox to the coordinator.
//!
//! ```text
//! the data | what a success committed, or a failure's message | a tag, or an `Unreadable` | footer
//!
//! footer:  0  status: u32   4  kind: u32   8  code: i32   12  length of the second part: u32
//! ```
//!
//! The data comes first, so that however large it is, neither end copies it to add or remove the rest.
//!
//! A failure's kind is its [`ErrorKind`], with the flags below. A success's is 0. Its code is 0, or 1
//! if it has the tag of its data's type.

use crate::error::{Unreadable, prefix};
use crate::plan::Tag;
use crate::store::INLINE_OUTCOME_BYTES;
use crate::{ErrorKind, Failure};

const FOOTER_BYTES: usize = 16;
/// The trailer of a success that has opaque data and no mailboxes, as most do.
pub(super) const PLAIN_TRAILER: [u8; FOOTER_BYTES] = [0; FOOTER_BYTES];

const SUCCEEDED: u32 = 0;
const FAILED: u32 = 1;
const CONSEQUENCE: u32 = 2;
const SKIPPED: u32 = 3;

/// The failure is worth retrying.
const RETRY: u32 = 1 << 31;
/// The record has an [`Unreadable`].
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

fn footer(status: u32, kind: u32, code: i32, middle_len: usize) -> [[u8; 4]; 4] {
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

    #[cfg(feature = "dispatch")]
    pub(crate) fn encode(&self) -> Vec<u8> {
        [self.data(), &self.trailer()].concat()
    }

    pub(super) fn data(&self) -> &[u8] {
        match self {
            Self::Succeeded(success) => &success.data,
            Self::Failed(failure) => &failure.data,
            Self::Skipped => &[],
        }
    }

    /// All of its record that follows the data.
    pub(super) fn trailer(&self) -> Vec<u8> {
        match self {
            Self::Succeeded(success) => {
                let is_typed = success.tag != Tag::OPAQUE;
                let tag = success.tag.0.to_le_bytes();
                let tag = if is_typed { &tag[..] } else { &[] };
                let footer = footer(SUCCEEDED, 0, is_typed.into(), success.committed.len());
                [&success.committed, tag, footer.as_flattened()].concat()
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
                let unreadable = failure.unreadable.as_ref().map(encode_unreadable);
                let footer = footer(status, kind, failure.code, message.len());
                [
                    message,
                    &unreadable.unwrap_or_default(),
                    footer.as_flattened(),
                ]
                .concat()
            }
            Self::Skipped => footer(SKIPPED, 0, 0, 0).concat(),
        }
    }

    /// `failure` without its data, and with as much of its message as an inbox holds.
    pub(super) fn brief(mut failure: Failure) -> Self {
        let room = INLINE_OUTCOME_BYTES - FOOTER_BYTES - UNREADABLE_BYTES;
        failure.message = prefix(&failure.message, room).into();
        failure.data.clear();
        Self::Failed(failure)
    }

    /// `end` is a record, or the end of one. If it is too short to tell, it counts as a failure.
    #[cfg(feature = "dispatch")]
    pub(crate) fn is_failure(end: &[u8]) -> bool {
        let footer = end.last_chunk::<FOOTER_BYTES>();
        let status = footer.map(|footer| u32::from_le_bytes(footer.as_chunks().0[0]));
        !matches!(status, Some(SUCCEEDED | SKIPPED))
    }

    /// Takes the parts off the end of the record, until only the data is left.
    #[cfg(feature = "dispatch")]
    pub(crate) fn decode(mut record: Vec<u8>) -> Option<Self> {
        let footer = pop_array::<FOOTER_BYTES>(&mut record)?;
        let [status, kind, code, middle_len] =
            std::array::from_fn(|i| u32::from_le_bytes(footer.as_chunks().0[i]));

        match status {
            SUCCEEDED => {
                let tag = match code {
                    0 => Tag::OPAQUE,
                    _ => Tag(u64::from_le_bytes(pop_array(&mut record)?)),
                };
                Some(Self::Succeeded(Success {
                    committed: pop_bytes(&mut record, middle_len as usize)?,
                    data: record,
                    tag,
                }))
            }
            FAILED | CONSEQUENCE => {
                let unreadable = match kind & UNREADABLE {
                    0 => None,
                    _ => Some(decode_unreadable(&pop_array(&mut record)?)),
                };
                let message = pop_bytes(&mut record, middle_len as usize)?;
                Some(Self::Failed(Failure {
                    kind: ErrorKind::from_number(kind & !(RETRY | UNREADABLE)),
                    is_consequence: status == CONSEQUENCE,
                    is_retryable: kind & RETRY != 0,
                    unreadable,
                    data: record,
                    ..Failure::new(code as i32, String::from_utf8_lossy(&message))
                }))
            }
            SKIPPED => Some(Self::Skipped),
            _ => None,
        }
    }
}

#[cfg(feature = "dispatch")]
fn pop_array<const N: usize>(record: &mut Vec<u8>) -> Option<[u8; N]> {
    let last = *record.last_chunk()?;
    record.truncate(record.len() - N);
    Some(last)
}

#[cfg(feature = "dispatch")]
fn pop_bytes(record: &mut Vec<u8>, len: usize) -> Option<Vec<u8>> {
    let start = record.len().checked_sub(len)?;
    Some(record.split_off(start))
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
