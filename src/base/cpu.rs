//! Copying and cache hints, tuned for memory that another core reads next.
#![allow(unsafe_code)]

pub const CACHE_LINE: usize = 64;

/// Copies `len` bytes.
///
/// # Safety
/// As for `std::ptr::copy`. If the two overlap, the bytes that arrive are unspecified.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Two moves of `T`, which may overlap, cover any length from one `T` to two.
    #[inline(always)]
    unsafe fn both_ends<T>(from: *const u8, to: *mut u8, len: usize) {
        use std::mem::MaybeUninit;
        let last = len - size_of::<T>();
        // SAFETY: both moves lie within `len`; `MaybeUninit` because the host's padding may be undefined.
        unsafe {
            let head = from.cast::<MaybeUninit<T>>().read_unaligned();
            let tail = from.add(last).cast::<MaybeUninit<T>>().read_unaligned();
            to.cast::<MaybeUninit<T>>().write_unaligned(head);
            to.add(last).cast::<MaybeUninit<T>>().write_unaligned(tail);
        }
    }

    // SAFETY: the caller's promise, and each arm gets a length that it covers.
    unsafe {
        if len < 16 {
            match len {
                0 => {}
                8.. => both_ends::<u64>(from, to, len),
                4.. => both_ends::<u32>(from, to, len),
                2.. => both_ends::<u16>(from, to, len),
                1 => both_ends::<u8>(from, to, len),
            }
        } else if len <= 32 {
            both_ends::<[u64; 2]>(from, to, len);
        } else if len <= 64 {
            both_ends::<[u64; 4]>(from, to, len);
        } else if len > PIECE && to.addr().wrapping_sub(from.addr() + 1) % 4096 < 31 {
            copy_in_pieces(from, to, len);
        } else {
            std::ptr::copy(from, to, len);
        }
    }
}

/// Returns the word unchanged, but stops the compiler from merging its load with its neighbour's. One wide load of two
/// recent stores stalls until both have reached the cache.
#[inline(always)]
pub fn apart(mut word: std::mem::MaybeUninit<u64>) -> std::mem::MaybeUninit<u64> {
    // SAFETY: there are no instructions.
    unsafe { std::arch::asm!("/* {} */", inout(reg) word, options(pure, nomem, nostack, preserves_flags)) };
    word
}

/// glibc copies anything longer than this with `rep movsb`.
const PIECE: usize = 2048;

/// On AMD's Zen 3, `rep movsb` is 20 times slower when the target lies 1 to 31 bytes further into its page than the
/// source, as a payload behind a short header often does.
///
/// # Safety
/// As for `copy`.
#[cold]
unsafe fn copy_in_pieces(from: *const u8, to: *mut u8, len: usize) {
    for at in (0..len).step_by(PIECE) {
        // SAFETY: the caller's promise, and the piece lies within `len`.
        unsafe { std::ptr::copy(from.add(at), to.add(at), PIECE.min(len - at)) };
    }
}

/// The bytes of two words.
pub const BLOCK: usize = 16;

#[inline(always)]
pub fn sum_of_bytes(blocks: impl Iterator<Item = [u64; 2]>) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        use std::arch::x86_64::*;
        let zero = _mm_setzero_si128();
        let halves = blocks.fold(zero, |sum, [low, high]| {
            _mm_add_epi64(sum, _mm_sad_epu8(_mm_set_epi64x(high as i64, low as i64), zero))
        });
        _mm_cvtsi128_si32(_mm_add_epi64(halves, _mm_unpackhi_epi64(halves, halves))) as u32
    }
    #[cfg(not(target_arch = "x86_64"))]
    blocks.flatten().flat_map(u64::to_le_bytes).map(u32::from).sum()
}

/// As `sum_of_bytes`, for many bytes.
///
/// # Safety
/// So many cache lines must be readable there.
#[inline(always)]
pub unsafe fn sum_of_lines(start: *const u8, lines: usize) -> u32 {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn with_avx2(start: *const u8, lines: usize) -> u32 {
        use std::arch::x86_64::*;
        let zero = _mm256_setzero_si256();
        // SAFETY: the caller's promise.
        let half = |at: usize| _mm256_sad_epu8(unsafe { start.cast::<__m256i>().add(at).read_unaligned() }, zero);
        let sums =
            (0..lines).fold(zero, |sums, at| _mm256_add_epi64(_mm256_add_epi64(sums, half(2 * at)), half(2 * at + 1)));
        let sums = _mm_add_epi64(_mm256_castsi256_si128(sums), _mm256_extracti128_si256::<1>(sums));
        _mm_cvtsi128_si32(_mm_add_epi64(sums, _mm_unpackhi_epi64(sums, sums))) as u32
    }
    #[inline(never)]
    unsafe fn portably(start: *const u8, lines: usize) -> u32 {
        // SAFETY: the caller's promise.
        sum_of_bytes(
            (0..lines * CACHE_LINE / BLOCK).map(|at| unsafe { start.cast::<[u64; 2]>().add(at).read_unaligned() }),
        )
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the processor has AVX2.
        return unsafe { with_avx2(start, lines) };
    }
    // SAFETY: the caller's promise.
    unsafe { portably(start, lines) }
}

/// Starts fetching a line that is about to be read.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults and changes no memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
    }
}

/// Starts taking a line away from other cores, so that a later store does not wait for it.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch never faults and changes no memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
    }
}

/// Returns the first four letters of the vendor's name, the family and the model. Only x86-64 has them.
fn processor() -> Option<([u8; 4], u32, u32)> {
    #[cfg(target_arch = "x86_64")]
    {
        #[allow(unused_unsafe)]
        // SAFETY: every x86-64 processor has these leaves.
        let [vendor, version] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
        let field = |shift: u32, bits: u32| version.eax >> shift & ((1 << bits) - 1);
        Some((vendor.ebx.to_le_bytes(), field(8, 4) + field(20, 8), field(4, 4) | field(16, 4) << 4))
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}

/// Whether it pays to prefetch many cache lines for writing before a long copy into them. It does on Intel's servers.
/// On AMD's Zen the copy is slower afterwards, and other processors have not been measured.
pub fn gains_from_long_claims() -> bool {
    processor().is_some_and(|(vendor, ..)| vendor == *b"Genu")
}

/// Whether an adapter needs PCIe's relaxed ordering for its full bandwidth, as is reported of AMD's Zen.
pub fn gains_from_relaxed_ordering() -> bool {
    matches!(processor(), Some(([b'A', b'u', b't', b'h'], 0x17.., _)))
}

/// A receiver can store to each cache line that it has read, which removes the line from the sender's cache. This says
/// for which fragments it does so.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LineTaking {
    None,
    /// Short messages, and one-sided fragments of any length, because their receiver has time to spare.
    Short,
    All,
    /// As `All`, and the receiver prefetches the next message's first line while it waits, so its sender claims none.
    AllWithPrefetch,
}

impl LineTaking {
    /// AMD's Zen 3 and Zen 4 refill a buffer up to four times more slowly while they share its lines with another core
    /// than when they lack them. On Zen 3 the prefetch slows short messages, and on Zen 5 the stores cost more than they
    /// save from about 16 KiB. Others have not been measured.
    pub fn for_this_processor() -> Self {
        match processor() {
            Some(([b'A', b'u', b't', b'h'], 0x19, 0x10..=0x1f | 0x60..=0xaf)) => Self::AllWithPrefetch,
            Some(([b'A', b'u', b't', b'h'], 0x19, _)) => Self::All,
            Some(([b'A', b'u', b't', b'h'], 0x1a, _)) => Self::Short,
            _ => Self::None,
        }
    }
}
