//! Which rule and which holder each policy type gets.

use crate::algorithm::{AnyRule, Bucket, Epoch, Fixed, Rule, Sliding};
use crate::error::ConfigError;
use crate::policy::{AnyPolicy, FixedWindow, Funnel, LeakyBucket, SlidingWindow, TokenBucket};
use crate::state::{Constant, Holder, Store};

/// One of the five policies, an [`AnyPolicy`], or a `Changeable` of either. It is sealed.
///
/// ```
/// use tidegate::{FixedWindow, Limiter, Policy, Rate, TokenBucket};
///
/// fn is_open(limiter: &Limiter<impl Policy>) -> bool {
///     limiter.available() > 0
/// }
/// assert!(is_open(&Limiter::new(TokenBucket::new(Rate::per_second(1)))?));
/// assert!(is_open(&Limiter::new(FixedWindow::new(Rate::per_second(1)))?));
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
///
/// ```compile_fail
/// fn internals<P: tidegate::Policy>(_: P::Rule) {}
/// ```
#[allow(private_bounds, reason = "a private supertrait can be neither implemented nor called")]
pub trait Policy: Compile + Into<AnyPolicy> + Copy + Send + Sync + 'static {}

pub(crate) trait Compile {
    type Rule: Rule;
    type Holder<S: Store>: Holder<Store = S>;

    fn compile(self, epoch: Epoch) -> Result<Self::Rule, ConfigError>;
}

macro_rules! compile {
    ($($policy:ty => $rule:ty,)*) => {$(
        impl Policy for $policy {}

        impl Compile for $policy {
            type Rule = $rule;
            type Holder<S: Store> = Constant<S>;

            fn compile(self, epoch: Epoch) -> Result<$rule, ConfigError> {
                <$rule>::new(self.into(), epoch)
            }
        }
    )*};
}

compile! {
    TokenBucket => Bucket,
    LeakyBucket => Bucket,
    Funnel => Bucket,
    FixedWindow => Fixed,
    SlidingWindow => Sliding,
    AnyPolicy => AnyRule,
}

#[cfg(feature = "std")]
impl<P: Policy> Policy for crate::policy::Changeable<P> {}

#[cfg(feature = "std")]
impl<P: Policy> Compile for crate::policy::Changeable<P> {
    type Rule = P::Rule;
    type Holder<S: Store> = crate::state::Changing<S>;

    fn compile(self, epoch: Epoch) -> Result<P::Rule, ConfigError> {
        self.0.compile(epoch)
    }
}
