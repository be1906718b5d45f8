//! The file's fixed header, and the offsets that follow from it.

use crate::Result;
use crate::error::error;

pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"plancast");
const VERSION: u64 = 1;
pub(crate) const HEADER_BYTES: usize = 64;

/// Regions that are mapped or punched on their own start and end at multiples of the largest page
/// size that Linux uses, so the format does not depend on the kernel's.
pub(crate) const REGION_ALIGNMENT: u64 = 64 << 10;
/// In a store of this size the arena starts on a huge page, so that a plan spans as few as can be.
const LARGE_STORE_BYTES: u64 = 32 << 20;
/// A huge page where pages have 4 KiB. It is part of the format, so it is the same everywhere.
const LARGE_ARENA_ALIGNMENT: u64 = 2 << 20;
/// The arena's unit of allocation.
pub(crate) const BLOCK_BYTES: u64 = 512;

/// A slot's number must fit the 16 bits that the packed words give it.
const MAX_SLOTS: u64 = 1 << 16;
/// A sweep reads every entry, and must stay within milliseconds.
const MAX_ENTRIES: u64 = 1 << 20;
/// Far beyond any machine, and small enough that no sum of sizes can overflow.
const MAX_BYTES: u64 = 1 << 46;

/// What a store's creator chose.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) size: u64,
    pub(crate) entries: u64,
    pub(crate) slots: u64,
    pub(crate) max_plan: u64,
    pub(crate) max_overflow: u64,
}

/// Where an array of records starts in the file, and how many it has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Array {
    pub(crate) offset: usize,
    pub(crate) count: usize,
}

/// Where everything is in one store's file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    /// The arena runs from here to `tail`, where the sparse part of the file begins.
    pub(crate) arena: u64,
    pub(crate) tail: u64,
    pub(crate) limits: Limits,
    /// Random, so that a store is not mistaken for an earlier one of the same name.
    pub(crate) id: u64,
    /// The length of a bitmap with a bit per slot.
    pub(crate) slot_words: usize,
    pub(crate) status: Array,
    pub(crate) allocator: Array,
    pub(crate) totals: Array,
    pub(crate) slots: Array,
    pub(crate) inboxes: Array,
    pub(crate) buckets: Array,
    pub(crate) entries: Array,
    pub(crate) ledgers: Array,
    pub(crate) plans: Array,
    pub(crate) queue: Array,
    pub(crate) freed: Array,
    pub(crate) blocks: Array,
    pub(crate) reasons: Array,
}

impl Geometry {
    /// The geometry of a new store. Its other limits may depend on its size.
    pub(crate) fn new(size: u64, limits_at: impl Fn(u64) -> Limits, id: u64) -> Result<Self> {
        let asked = Self::lay_out(limits_at(size), id)?;
        if asked.arena_bytes() != 0 {
            return Ok(asked);
        }

        // Find a size to suggest. The tables grow with it too, but more slowly.
        let mut enough = asked;
        while enough.arena_bytes() == 0 {
            enough = Self::lay_out(limits_at(enough.arena + 2 * REGION_ALIGNMENT), id)?;
        }
        let Limits { entries, slots, .. } = asked.limits;
        Err(error!(
            InvalidInput,
            "a store of {size} bytes is too small for {entries} entries and {slots} slots; give it \
             {} bytes, or fewer of those",
            enough.limits.size
        ))
    }

    /// If the tables leave no room, the arena is empty.
    fn lay_out(limits: Limits, id: u64) -> Result<Self> {
        for (name, value, most) in [
            ("size", limits.size, MAX_BYTES),
            ("entries", limits.entries, MAX_ENTRIES),
            ("slots", limits.slots, MAX_SLOTS),
            ("plan limit", limits.max_plan, MAX_BYTES),
            ("overflow limit", limits.max_overflow.max(1), MAX_BYTES),
        ] {
            if !(1..=most).contains(&value) {
                return Err(error!(
                    InvalidInput,
                    "a store's {name} must be 1 to {most}, not {value}"
                ));
            }
        }

        let entries = limits.entries as usize;
        let slots = limits.slots as usize;
        let slot_words = slots.div_ceil(64);
        let tail = limits.size - limits.size % REGION_ALIGNMENT;

        // Each array starts on the cache line after the one before.
        let mut end = HEADER_BYTES;
        let mut array = |count: usize, record_bytes: usize| {
            let offset = end;
            end = (end + count * record_bytes).next_multiple_of(64);
            Array { offset, count }
        };
        let mut geometry = Self {
            limits,
            id,
            slot_words,
            status: array(1, 64),
            allocator: array(1, 64),
            totals: array(1, 64),
            slots: array(slots, 128),
            inboxes: array(slots, 512),
            buckets: array(entries.next_power_of_two(), 16),
            entries: array(entries, (96 + 16 * slot_words).next_multiple_of(64)),
            ledgers: array(entries, 24),
            plans: array(entries, 4),
            queue: array(entries, 4),
            freed: array(entries.div_ceil(64), 8),
            blocks: array((tail / BLOCK_BYTES / 64) as usize, 8),
            reasons: array(entries, 256),
            arena: 0,
            tail,
        };

        let alignment = if tail >= LARGE_STORE_BYTES {
            LARGE_ARENA_ALIGNMENT
        } else {
            REGION_ALIGNMENT
        };
        geometry.arena = (end as u64).next_multiple_of(alignment);
        // The bitmap was given room for the whole size, before the arena's share was known.
        geometry.blocks.count = (geometry.arena_bytes() / BLOCK_BYTES / 64) as usize;
        Ok(geometry)
    }

    pub(crate) fn arena_bytes(&self) -> u64 {
        self.tail.saturating_sub(self.arena)
    }

    /// Magic, version with entries, slots, size, plan limit, overflow limit, id, and a checksum.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let Limits {
            size,
            entries,
            slots,
            max_plan,
            max_overflow,
        } = self.limits;
        let fields = [
            MAGIC,
            VERSION | entries << 32,
            slots,
            size,
            max_plan,
            max_overflow,
            self.id,
        ];
        fields
            .into_iter()
            .chain([checksum(fields)])
            .flat_map(u64::to_le_bytes)
            .collect()
    }

    pub(crate) fn decode(
        header: &[u8; HEADER_BYTES],
        store: impl std::fmt::Display,
    ) -> Result<Self> {
        let (words, _) = header.as_chunks();
        let [fields @ .., sum]: [u64; 8] = std::array::from_fn(|i| u64::from_le_bytes(words[i]));
        let [magic, packed, slots, size, max_plan, max_overflow, id] = fields;
        let version = packed & 0xffff_ffff;
        let entries = packed >> 32;

        if magic != MAGIC {
            return Err(error!(
                Damaged,
                "{store} is not a plancast store; choose another name"
            ));
        }
        if version != VERSION {
            return Err(error!(
                WrongVersion,
                "{store} has format version {version}, but this build reads version {VERSION}; use \
                 the release that made it, or a store of another name"
            ));
        }

        let limits = Limits {
            size,
            entries,
            slots,
            max_plan,
            max_overflow,
        };
        // A fuzzer would never get past the checksum, to the checks behind it.
        let is_intact = sum == checksum(fields) || cfg!(fuzzing);
        match Self::lay_out(limits, id) {
            Ok(geometry) if is_intact && geometry.arena_bytes() != 0 => Ok(geometry),
            _ => Err(error!(
                Damaged,
                "{store} has a damaged header; remove it and create it again"
            )),
        }
    }
}

fn checksum(fields: [u64; 7]) -> u64 {
    fields.iter().fold(0, |sum, field| {
        (sum ^ field).wrapping_mul(0x100_0000_01b3).rotate_left(29)
    })
}

#[test]
fn the_size_that_a_refusal_suggests_is_enough() {
    for (size, entries, slots) in [
        (1 << 20, Some(4864), None),
        (64 << 10, None, Some(1152)),
        (1 << 20, Some(100_000), None),
        (32 << 20, Some(1 << 20), Some(1 << 16)),
    ] {
        let limits_at = |size: u64| Limits {
            size,
            entries: entries.unwrap_or(size / 3072),
            slots: slots.unwrap_or((size / 8192).min(1152)),
            max_plan: 1,
            max_overflow: 0,
        };
        let refusal = Geometry::new(size, limits_at, 0).unwrap_err().to_string();
        let suggested = refusal
            .split("give it ")
            .nth(1)
            .unwrap()
            .split(' ')
            .next()
            .unwrap();
        Geometry::new(suggested.parse().unwrap(), limits_at, 0).unwrap();
    }
}
