//! How a task ended, as the record that goes from the worker's inbox to the coordinator.
//!
//! ```text
//! 0  status: u32   4  error kind: u32   8  code: i32   12  length of the middle part: u32
//! 16 a success's mailbox handles, or a failure's message; then the data, to the end
//! ```

use crate::Failure;

/// The most data that an inbox can be allowed to return.
pub(super) const MAX_DATA_BYTES: usize = 16 << 20;
/// Leaves room for a message, or for over a hundred thousand mailbox handles.
#[cfg(feature = "dispatch")]
pub(crate) const MAX_RECORD_BYTES: usize = MAX_DATA_BYTES + (4 << 20);

const SUCCEEDED: u32 = 0;
const FAILED: u32 = 1;
const CONSEQUENCE: u32 = 2;
const SKIPPED: u32 = 3;

#[derive(Clone, Debug)]
pub(crate) enum Ending {
    Succeeded {
        data: Vec<u8>,
        handles: Vec<u8>,
    },
    Failed(Failure),
    /// The task never ran.
    Skipped,
}

#[inline]
fn header(status: u32, kind: u32, code: i32, middle_len: usize) -> [[u8; 4]; 4] {
    [status, kind, code as u32, middle_len as u32].map(u32::to_le_bytes)
}

impl Ending {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (status, kind, code, middle, data): (_, _, _, &[u8], &[u8]) = match self {
            Self::Succeeded { data, handles } => (SUCCEEDED, 0, 0, handles, data),
            Self::Failed(failure) => {
                let status = if failure.is_consequence {
                    CONSEQUENCE
                } else {
                    FAILED
                };
                (
                    status,
                    failure.kind as u32,
                    failure.code,
                    failure.message.as_bytes(),
                    &failure.data,
                )
            }
            Self::Skipped => (SKIPPED, 0, 0, &[], &[]),
        };
        [
            header(status, kind, code, middle.len()).as_flattened(),
            middle,
            data,
        ]
        .concat()
    }

    /// The record of a success with no handles, if `room` holds it. Most tasks end so, and then
    /// need no allocation.
    #[inline]
    pub(super) fn encode_success<'a>(data: &[u8], room: &'a mut [u8]) -> Option<&'a [u8]> {
        let record = room.get_mut(..16 + data.len())?;
        record[..16].copy_from_slice(header(SUCCEEDED, 0, 0, 0).as_flattened());
        record[16..].copy_from_slice(data);
        Some(record)
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn is_failure(record: &[u8]) -> bool {
        record
            .first_chunk()
            .is_none_or(|status| ![SUCCEEDED, SKIPPED].contains(&u32::from_le_bytes(*status)))
    }

    #[cfg(feature = "dispatch")]
    pub(crate) fn decode(record: &[u8]) -> Option<Self> {
        let (header, rest) = record.split_first_chunk::<16>()?;
        let [status, kind, code, len] =
            std::array::from_fn(|i| u32::from_le_bytes(header.as_chunks().0[i]));
        let (middle, data) = rest.split_at_checked(len as usize)?;
        match status {
            SUCCEEDED => Some(Self::Succeeded {
                data: data.into(),
                handles: middle.into(),
            }),
            FAILED | CONSEQUENCE => Some(Self::Failed(Failure {
                kind: crate::ErrorKind::from_number(kind),
                is_consequence: status == CONSEQUENCE,
                ..Failure::new(code as i32, String::from_utf8_lossy(middle)).with_data(data)
            })),
            SKIPPED => Some(Self::Skipped),
            _ => None,
        }
    }
}
