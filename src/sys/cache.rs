//! Hints to the processor's cache.
//!
//! A line that another core wrote last takes 30 to 300 ns to fetch, and each atomic operation waits
//! for its own line before the next begins. Asking for all of them at the start overlaps the waits.

macro_rules! prefetch {
    ($address:expr, $x86_64:literal, $aarch64:literal) => {
        let _address = $address.addr();
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and changes no register or memory.
        unsafe {
            std::arch::asm!($x86_64, in(reg) _address, options(nomem, nostack, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: likewise.
        unsafe {
            std::arch::asm!($aarch64, in(reg) _address, options(nomem, nostack, preserves_flags));
        }
    };
}

/// Starts to fetch the line at `address`. Any address will do, as nothing is accessed.
#[inline(always)]
pub(crate) fn will_read<T>(address: *const T) {
    prefetch!(address, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}

/// Like [`will_read`], but also takes the line away from other cores.
#[inline(always)]
pub(crate) fn will_write<T>(address: *const T) {
    prefetch!(address, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}
