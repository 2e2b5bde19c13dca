//! The rule of a policy that is chosen at run time.

use super::{
    Ahead, Bucket, Epoch, Fixed, Position, Receipt, ReserveRequest, Rule, Scheduled, Sliding,
    State, Step, Usage,
};
use crate::error::ConfigError;
use crate::outcome::{Denied, Outcome};
use crate::policy::AnyPolicy;
use crate::sync::AtomicU64;
use crate::units::{Nanos, Timestamp, Tokens};

#[derive(Clone, Debug)]
pub(crate) enum AnyRule {
    Bucket(Bucket),
    Fixed(Fixed),
    Sliding(Sliding),
}

impl AnyRule {
    pub(crate) fn new(policy: AnyPolicy, epoch: Epoch) -> Result<Self, ConfigError> {
        match policy {
            AnyPolicy::FixedWindow(policy) => Fixed::new(policy, epoch).map(Self::Fixed),
            AnyPolicy::SlidingWindow(policy) => Sliding::new(policy, epoch).map(Self::Sliding),
            bucket => Bucket::new(bucket, epoch).map(Self::Bucket),
        }
    }
}

macro_rules! dispatch {
    ($(fn $method:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[inline(always)]
        fn $method(&self, $($argument: $type),*) -> $output {
            match self {
                Self::Bucket(rule) => rule.$method($($argument),*),
                Self::Fixed(rule) => rule.$method($($argument),*),
                Self::Sliding(rule) => rule.$method($($argument),*),
            }
        }
    )*};
}

impl Rule for AnyRule {
    dispatch! {
        fn mask() -> u64;
        fn ring_len() -> usize;
        fn shapes() -> bool;
        fn position(state: State, now: Timestamp) -> Position;
        fn check(state: State, now: Timestamp, cost: Tokens) -> Outcome;
        fn admit(state: State, now: Timestamp, cost: Tokens) -> Step<Outcome>;
        fn spend(state: State, now: Timestamp, cost: Tokens) -> Step<()>;
        fn refund(state: State, now: Timestamp, amount: Tokens) -> Step<()>;
        fn undo(state: State, now: Timestamp, receipt: &mut Receipt, amount: Tokens) -> Step<Tokens>;
        fn locate(now: Timestamp) -> Position;
        fn recovered(state: State, at: Position) -> bool;
        fn until_recovered(state: State, now: Timestamp) -> Nanos;
        fn has_timestamp_after(state: State, at: Position) -> bool;
        fn has_future_timestamp(state: State, now: Timestamp) -> bool;
        fn until_debt_free(state: State, now: Timestamp) -> Nanos;
        fn spent(state: State, at: Position) -> u64;
        fn usage(state: State, now: Timestamp, report: &mut dyn FnMut(Usage)) -> ();
        fn start(now: Timestamp, ring: &[AtomicU64]) -> u64;
        fn clear_ring(state: State, horizon: Timestamp) -> ();
        fn window(now: Timestamp) -> Option<(Timestamp, Timestamp)>;
        fn date(usage: Usage, now: Timestamp) -> Timestamp;
        fn import_usage(state: State, now: Timestamp, usage: Usage) -> Step<()>;
        fn until_renewed(at: Position, times: u64, now: Timestamp) -> Nanos;
        fn estimate_wait(state: State, now: Timestamp, cost: Tokens, ahead: Ahead) -> Result<Nanos, Denied>;
        fn reserve_now(state: State, now: Timestamp, cost: Tokens) -> Step<Result<Scheduled, Denied>>;
        fn reserve(state: State, now: Timestamp, request: ReserveRequest) -> Step<Result<Scheduled, Denied>>;
        fn backlog(state: State, now: Timestamp, cost: Tokens) -> Nanos;
    }
}
