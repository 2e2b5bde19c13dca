//! The error for an invalid setting.

use alloc::boxed::Box;
use alloc::string::ToString;
use core::fmt;

/// An invalid setting. The message names the error and the values that are valid.
///
/// ```
/// use tidegate::{Limiter, Rate, TokenBucket};
///
/// let policy = TokenBucket::new(Rate::per_second(10)).burst(5).initial(6);
/// let error = Limiter::new(policy).unwrap_err();
/// assert_eq!(error.to_string(), "initial is 6, but must be at most 5 (the burst)");
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    message: Box<str>,
}

impl ConfigError {
    /// An error with a `message` that says how to fix it.
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string().into() }
    }

    /// This error, prefixed with the `name` of a plan's limit.
    #[cfg(feature = "std")]
    pub(crate) fn in_limit(self, name: &str) -> Self {
        Self::new(format_args!("the limit {name:?}: {self}"))
    }

    /// `setting` is `value`, which is above `bound` for `reason`.
    pub(crate) fn above(
        setting: &str,
        value: impl Into<u128>,
        bound: impl Into<u128>,
        reason: &str,
    ) -> Self {
        let (value, bound) = (value.into(), bound.into());
        Self::new(format_args!("{setting} is {value}, but must be at most {bound} ({reason})"))
    }

    /// `setting` is `value`, which is below `bound` for `reason`.
    pub(crate) fn below(
        setting: &str,
        value: impl Into<u128>,
        bound: impl Into<u128>,
        reason: &str,
    ) -> Self {
        let (value, bound) = (value.into(), bound.into());
        Self::new(format_args!("{setting} is {value}, but must be at least {bound} ({reason})"))
    }

    /// Reports `value` as too large, with the largest smaller value that `fits`.
    pub(crate) fn beyond(
        setting: &str,
        value: u64,
        fits: impl Fn(u64) -> bool,
        reason: &str,
    ) -> Self {
        let (mut valid, mut invalid) = (0, value);
        while invalid - valid > 1 {
            let middle = valid + (invalid - valid) / 2;
            *(if fits(middle) { &mut valid } else { &mut invalid }) = middle;
        }
        Self::above(setting, value, valid, reason)
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Shows the message, since this is what `unwrap` and a `main` that returns the error print.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConfigError").field(&format_args!("{self}")).finish()
    }
}

impl core::error::Error for ConfigError {}
