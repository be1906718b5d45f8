//! A plan as a zstd frame that refers back to another plan, its base.
//!
//! With an empty base, this is plain compression.

use std::io;

use zstd::zstd_safe::{self, CCtx, CParameter, DCtx};

const LEVEL: i32 = 3;

/// Protobuf's own limit on a message.
const MAX_PLAN_BYTES: u64 = i32::MAX as u64;

/// Past this, the level's match tables no longer cover the whole base.
const LONG_BASE_BYTES: usize = 256 << 10;

pub(crate) fn encode(base: &[u8], plan: &[u8]) -> io::Result<Vec<u8>> {
    // The end of the plan must still reach the start of the base.
    let window_log = (base.len() + plan.len())
        .next_power_of_two()
        .ilog2()
        .clamp(10, 30);

    let mut context = CCtx::create();
    for parameter in [
        CParameter::CompressionLevel(LEVEL),
        CParameter::WindowLog(window_log),
        CParameter::EnableLongDistanceMatching(base.len() > LONG_BASE_BYTES),
        // Turns a wrong base into an error instead of a wrong plan.
        CParameter::ChecksumFlag(true),
    ] {
        context.set_parameter(parameter).map_err(zstd_error)?;
    }
    context.ref_prefix(base).map_err(zstd_error)?;

    let mut frame = Vec::with_capacity(zstd_safe::compress_bound(plan.len()));
    context.compress2(&mut frame, plan).map_err(zstd_error)?;
    Ok(frame)
}

pub(crate) fn decode(base: &[u8], frame: &[u8]) -> io::Result<Vec<u8>> {
    let Ok(Some(length)) = zstd_safe::get_frame_content_size(frame) else {
        return Err(io::Error::other("not a zstd frame of known length"));
    };
    if length > MAX_PLAN_BYTES {
        return Err(io::Error::other(format!(
            "it expands to {length} bytes, and a plan has at most {MAX_PLAN_BYTES}"
        )));
    }

    let mut plan = Vec::new();
    plan.try_reserve_exact(length as usize)?;

    let mut context = DCtx::create();
    context.ref_prefix(base).map_err(zstd_error)?;
    context.decompress(&mut plan, frame).map_err(zstd_error)?;
    Ok(plan)
}

fn zstd_error(code: usize) -> io::Error {
    io::Error::other(zstd_safe::get_error_name(code))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(seed: &str, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        blake3::Hasher::new()
            .update(seed.as_bytes())
            .finalize_xof()
            .fill(&mut bytes);
        bytes
    }

    #[test]
    fn a_small_change_makes_a_small_delta_at_any_size() {
        for length in [2 << 10, LONG_BASE_BYTES, 44 << 20] {
            let base = noise("base", length);
            let mut plan = base.clone();
            plan.splice(length / 2..length / 2 + 10, *b"another partition");
            let delta = encode(&base, &plan).unwrap();
            assert!(
                delta.len() < 100 + length / 100,
                "{} bytes for {length}",
                delta.len()
            );
            assert!(decode(&base, &delta).unwrap() == plan);
        }
    }

    #[test]
    fn a_wrong_base_or_a_cut_frame_is_an_error() {
        let base = noise("base", 4096);
        let delta = encode(&base, &noise("base", 4000)).unwrap();
        assert!(decode(&noise("other", 4096), &delta).is_err());
        for length in 0..delta.len() {
            assert!(decode(&base, &delta[..length]).is_err(), "cut at {length}");
        }
    }

    #[test]
    fn a_frame_that_claims_more_than_a_plan_can_hold_is_refused() {
        let mut header = vec![0x28, 0xb5, 0x2f, 0xfd, 0xc0, 0x00];
        header.extend((1u64 << 40).to_le_bytes());
        assert!(
            decode(&[], &header)
                .unwrap_err()
                .to_string()
                .contains("at most")
        );
    }
}
