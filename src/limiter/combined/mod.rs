//! Several limits, all or nothing.

mod inline;
mod take;

pub(crate) use self::inline::InlineClaims;
pub(crate) use self::take::{take_all, take_rest};
use crate::limiter::Claim;
use crate::outcome::{Denied, Granted, Outcome, Status};
use crate::state::RawReservation;
use crate::units::{Nanos, Tokens};

/// A grant's reservations, each with the index of its claim, for a caller that may refund some.
pub(crate) type Reservations = Vec<(usize, RawReservation)>;

/// Several limits taken together: every claim is granted, or nothing is spent.
///
/// The claims, in an array, slice or `Vec`, can be on any mix of limiters and policies. An
/// outcome's `index` says which claim it describes. Claims on the same limit add up.
///
/// ```
/// use tidegate::{Combined, FixedWindow, Keyed, Limiter, Rate, TokenBucket};
///
/// let users = Keyed::<str>::new(TokenBucket::new(Rate::per_hour(10)), 1_000)?;
/// let global = Limiter::new(FixedWindow::new(Rate::per_day(500)))?;
/// let upload = Combined::new([users.claim("alice", 1), global.claim(300)]);
/// assert!(upload.try_acquire().is_ok());
/// assert_eq!(upload.try_acquire().unwrap_err().index(), 1);
/// assert_eq!(upload.peek().unwrap_err().remaining(), 200);
/// assert_eq!(users.available("alice"), 9);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is spent until the claims are acquired"]
pub struct Combined<T> {
    pub(crate) claims: T,
}

impl<'a, T: AsRef<[Claim<'a>]>> Combined<T> {
    /// Groups the claims.
    pub fn new(claims: T) -> Self {
        Self { claims }
    }

    /// Spends every claim if all of them fit now. Lock-free, and up to four never allocate.
    ///
    /// The limits are separate words, so a racing caller may briefly see some of them spent by a
    /// call that is then denied.
    #[inline(always)]
    pub fn try_acquire(&self) -> Result<Granted, Denied> {
        self.try_acquire_with_reservations(None)
    }

    #[inline(always)]
    pub(crate) fn try_acquire_with_reservations(&self, keep: Option<&mut Reservations>) -> Outcome {
        let claims = self.claims.as_ref();
        record(claims, take_all(InlineClaims::new(claims), false, keep), Nanos::ZERO)
    }

    /// What [`try_acquire`](Self::try_acquire) would return, spending nothing.
    pub fn peek(&self) -> Result<Granted, Denied> {
        peek_all(distinct(self.claims.as_ref()))
    }
}

/// Each limit once, at its first claim's index, with the costs added up.
pub(crate) fn distinct<'s, 'a>(
    claims: &'s [Claim<'a>],
) -> impl Iterator<Item = (usize, Claim<'a>)> + Clone + 's {
    let first =
        move |index| Some((index, Claim { cost: total_cost(claims, index)?, ..claims[index] }));
    (0..claims.len()).filter_map(first)
}

/// The total cost of all claims on the limit of claim `index`, or `None` if an earlier claim is on
/// that limit.
#[inline(always)]
fn total_cost(claims: &[Claim], index: usize) -> Option<Tokens> {
    let mut total_cost = Tokens::ZERO;
    for (other_index, other) in claims.iter().enumerate() {
        if claims[index].is_on_same_limit(other) {
            total_cost = (other_index >= index).then(|| total_cost.saturating_add(other.cost))?;
        }
    }
    Some(total_cost)
}

/// The denial with the longest wait, or else the grant with the minimum `remaining`.
fn peek_all<'a>(claims: impl Iterator<Item = (usize, Claim<'a>)>) -> Outcome {
    let slack = |outcome: &Outcome| match outcome {
        Err(denied) => (false, !denied.wait.0),
        Ok(granted) => (true, granted.remaining()),
    };
    let mut tightest = None;
    for (index, Claim { limiter, key, cost }) in claims {
        let outcome = match limiter.peek(key, cost) {
            Ok(Granted { status }) => Ok(Granted { status: Status { index, ..status } }),
            Err(denied) => Err(denied.at_index(index)),
        };
        if tightest.as_ref().is_none_or(|tightest| slack(&outcome) < slack(tightest)) {
            tightest = Some(outcome);
        }
    }
    tightest.unwrap_or(Ok(Granted { status: Status::UNLIMITED }))
}

/// Records an outcome in the metrics: a grant on every limit, or a denial on the limit that denied.
#[inline(always)]
pub(crate) fn record(claims: &[Claim], outcome: Outcome, waited: Nanos) -> Outcome {
    if cfg!(feature = "metrics") {
        for (index, claim) in claims.iter().enumerate() {
            match &outcome {
                Ok(_) => claim.limiter.metrics().waited(waited),
                Err(denied) if denied.index() == index => claim.limiter.metrics().decided(false),
                Err(_) => {}
            }
        }
    }
    outcome
}
