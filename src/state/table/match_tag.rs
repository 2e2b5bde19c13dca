//! A fast, approximate search of a group's tags.
//!
//! No result depends on it. A matched slot is validated like any other, and a key that is missed
//! finds its own slot as a duplicate when it is inserted.

use super::geometry::GROUP;
use crate::sync::AtomicU64;
use crate::units::KeyHash;

/// The first position whose tag looks like `key`. `None` means that no tag was `key` throughout.
#[inline(always)]
#[allow(unreachable_code, reason = "models return early")]
pub(super) fn position(tags: &[AtomicU64; GROUP], key: KeyHash) -> Option<usize> {
    #[cfg(all(test, feature = "loom"))]
    return crate::loom_tests::shim::MATCHED_POSITION.get().or(match_scalar(tags, key));
    #[cfg(all(target_arch = "x86_64", target_pointer_width = "64", target_feature = "sse2"))]
    if !cfg!(miri) {
        return match_sse2(tags, key);
    }
    match_scalar(tags, key)
}

#[cfg(all(target_arch = "x86_64", target_pointer_width = "64", target_feature = "sse2"))]
#[inline(always)]
#[allow(unsafe_code, reason = "a call on a small table takes an eighth less time")]
fn match_sse2(tags: &[AtomicU64; GROUP], key: KeyHash) -> Option<usize> {
    assert!(size_of_val(tags) == 64);
    let matches: u32;
    // SAFETY: the target has SSE2, as checked above. The block writes only the registers that it
    // names, and reads only the 64 bytes of `tags`, with loads that need no alignment. Other threads
    // may be writing those, which is why this is not done with intrinsics: the compiler sees no
    // access that could race, only a block that returns some number.
    unsafe {
        // Gathers the low half of each tag, compares all eight, and keeps a bit for each. The high
        // halves of a group's tags are alike, since they chose the group.
        core::arch::asm!(
            "movd {expected}, {key:e}",
            "pshufd {expected}, {expected}, 0",
            "movups {front}, [{tags}]",
            "movups {next}, [{tags} + 16]",
            "shufps {front}, {next}, 0x88",
            "movups {back}, [{tags} + 32]",
            "movups {next}, [{tags} + 48]",
            "shufps {back}, {next}, 0x88",
            "pcmpeqd {front}, {expected}",
            "pcmpeqd {back}, {expected}",
            "packssdw {front}, {back}",
            "packsswb {front}, {front}",
            "pmovmskb {matches:e}, {front}",
            tags = in(reg) tags,
            key = in(reg) key.0,
            matches = lateout(reg) matches,
            expected = out(xmm_reg) _,
            front = out(xmm_reg) _,
            back = out(xmm_reg) _,
            next = out(xmm_reg) _,
            options(nostack, preserves_flags, readonly),
        );
    }
    core::num::NonZero::new(matches as u8).map(|matches| matches.trailing_zeros() as usize)
}

#[inline(always)]
fn match_scalar(tags: &[AtomicU64; GROUP], key: KeyHash) -> Option<usize> {
    let earlier = |found, position: usize| {
        // Relaxed: it is only a hint.
        let is_match = tags[position].load(crate::sync::Ordering::Relaxed) == key.0;
        core::hint::select_unpredictable(is_match, position, found)
    };
    Some((0..GROUP).rev().fold(GROUP, earlier)).filter(|found| *found < GROUP)
}

// loom's atomics work only inside a model.
#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_the_slots_with_a_tag_is_matched() {
        let key = KeyHash(0x8765_4321_8000_00ff);
        for tagged in 0..=u8::MAX {
            let tag = |at: usize| if tagged >> at & 1 == 1 { key.0 } else { key.0 ^ 1 << (4 * at) };
            let tags = core::array::from_fn(|at| AtomicU64::new(tag(at)));
            let first = (0..GROUP).find(|at| tag(*at) == key.0);
            assert_eq!([position(&tags, key), match_scalar(&tags, key)], [first; 2]);
        }
    }
}
