//! The first claims of a call, iterated without a loop.
//!
//! A claim holds its limiter as a trait object. Where claims are written out as an array, this lets
//! the compiler see which limiter each one is, and call it directly.

use crate::limiter::Claim;

/// Up to this many claims are acquired without allocating, and with one clock reading.
pub(super) const INLINE_CLAIMS: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct InlineClaims<'s, 'a> {
    pub slice: &'s [Claim<'a>],
    /// Copies, since the compiler cannot track an array's contents once it has escaped to a
    /// function.
    first: [Option<Claim<'a>>; INLINE_CLAIMS],
}

impl<'s, 'a> InlineClaims<'s, 'a> {
    #[inline(always)]
    pub fn new(slice: &'s [Claim<'a>]) -> Self {
        let claim = |index| slice.get(index).copied();
        Self { slice, first: [claim(0), claim(1), claim(2), claim(3)] }
    }

    /// Whether every claim of the call is inline.
    #[inline(always)]
    pub fn covers_all_claims(self) -> bool {
        self.slice.len() <= INLINE_CLAIMS
    }

    /// As [`Iterator::all`], with each claim's index.
    #[inline(always)]
    pub fn all(self, mut test: impl FnMut(usize, Claim<'a>) -> bool) -> bool {
        macro_rules! test_each {
            ($($index:literal),*) => {$(
                let Some(claim) = self.first[$index] else { return true };
                if !test($index, claim) {
                    return false;
                }
            )*};
        }
        test_each!(0, 1, 2, 3);
        true
    }

    /// Whether a claim before `index` is on the same limit as `claim`.
    #[inline(always)]
    pub fn has_earlier(self, index: usize, claim: Claim) -> bool {
        !self.all(
            #[inline(always)]
            |earlier, other| earlier >= index || !claim.is_on_same_limit(&other),
        )
    }
}
