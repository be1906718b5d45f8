//! What tells a task where its mailboxes are, and the bytes in which that travels.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::id::PartitionId;

/// A committed mailbox of format 1. It travels as five `u32` and a `u64`, little-endian, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle {
    pub(crate) id: PartitionId,
    /// Where the producer's host is in [`Locations::addresses`].
    pub(crate) host: u32,
    /// The length of the file.
    pub(crate) len: u64,
}

impl Handle {
    pub(crate) const BYTES: usize = 5 * 4 + 8;

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let PartitionId {
            from,
            producer,
            to,
            partition,
        } = self.id;
        let words = [from, producer, to, partition, self.host];
        out.extend(words.map(u32::to_le_bytes).as_flattened());
        out.extend(self.len.to_le_bytes());
    }

    pub(crate) fn encode_all(handles: &[Self]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(handles.len() * Self::BYTES);
        for handle in handles {
            handle.encode(&mut bytes);
        }
        bytes
    }

    pub(crate) fn decode_all(bytes: &[u8]) -> Option<Vec<Self>> {
        let (records, []) = bytes.as_chunks::<{ Self::BYTES }>() else {
            return None;
        };

        let decode = |record: &[u8; Self::BYTES]| {
            let [from, producer, to, partition, host, low, high] =
                std::array::from_fn(|i| u32::from_le_bytes(record.as_chunks().0[i]));
            let len = u64::from(high) << 32 | u64::from(low);
            Self {
                id: PartitionId {
                    from,
                    producer,
                    to,
                    partition,
                },
                host,
                len,
            }
        };
        Some(records.iter().map(decode).collect())
    }
}

/// Where a query's mailboxes are, as seen from one host. It is stored as three `u64`, then the
/// directory and each address, separated by NULs.
#[derive(Clone, Debug)]
pub(crate) struct Locations {
    /// Random, and known only to the query's own processes. It names their directory, and lets them fetch.
    pub(crate) ticket: u64,
    /// The most that one task may write.
    pub(crate) quota: u64,
    /// This host's position in `addresses`; out of range in the coordinator.
    pub(crate) host: u32,
    pub(crate) dir: PathBuf,
    pub(crate) addresses: Vec<String>,
}

impl Locations {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = [self.ticket, self.quota, self.host.into()]
            .map(u64::to_le_bytes)
            .concat();
        bytes.extend(self.dir.as_os_str().as_bytes());
        for address in &self.addresses {
            bytes.push(0);
            bytes.extend(address.as_bytes());
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (numbers, rest) = bytes.split_first_chunk::<24>()?;
        let [ticket, quota, host] =
            std::array::from_fn(|i| u64::from_le_bytes(numbers.as_chunks().0[i]));

        let mut names = rest.split(|byte| *byte == 0);
        let dir = OsStr::from_bytes(names.next()?).into();
        let addresses = names
            .map(|name| String::from_utf8_lossy(name).into_owned())
            .collect();

        Some(Self {
            ticket,
            quota,
            host: host as u32,
            dir,
            addresses,
        })
    }
}
