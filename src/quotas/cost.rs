//! What a request costs on each limit.

use smallvec::SmallVec;

use crate::outcome::Denied;
use crate::units::Tokens;

/// What a request costs: a number for every limit, or `(name, cost)` pairs in an array, slice or
/// `Vec`. A limit that the pairs do not name costs 1, and one named twice costs the sum. It is sealed.
///
#[doc = quotas_example!(
    "quotas.try_acquire(\"acme\", [(\"tokens\", 800)]).await?;",
    "quotas.try_acquire(\"acme\", 2).await?;",
    "let left: Vec<_> = quotas.usage(\"acme\").await.limits.iter().map(|limit| limit.remaining).collect();",
    "assert_eq!(left, [57, 198]);"
)]
#[allow(private_bounds, reason = "a private supertrait can be neither implemented nor called")]
pub trait Cost: AsCosts + Send + Sync {}

pub(crate) trait AsCosts {
    fn as_costs(&self) -> Costs<'_>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Costs<'a> {
    pub named: &'a [(&'a str, u64)],
    /// The cost on every other limit.
    pub otherwise: Tokens,
}

impl<'a> Costs<'a> {
    #[inline]
    pub fn named(named: &'a [(&'a str, u64)]) -> Self {
        Self { named, otherwise: Tokens(1) }
    }

    /// The cost on the limit `name`, and how many of the pairs name it.
    #[inline(always)]
    pub fn on(&self, name: &str) -> (Tokens, usize) {
        // Most names have 4 to 8 bytes, which two words compare faster than a call to `memcmp`.
        let is_it = |named: &str| {
            let (named, name) = (named.as_bytes(), name.as_bytes());
            named.len() == name.len()
                && named.first_chunk::<4>() == name.first_chunk()
                && named.last_chunk::<4>() == name.last_chunk()
                && ((4..=8).contains(&name.len()) || named == name)
        };
        let costs = self.named.iter().filter(|(named, _)| is_it(named));
        match costs.fold((0, 0), |(sum, count), (_, cost)| (cost.saturating_add(sum), count + 1)) {
            (_, 0) => (self.otherwise, 0),
            (sum, count) => (Tokens(sum), count),
        }
    }

    /// The cost on each of a plan's limits, unless a pair names one that the plan does not have.
    #[inline]
    pub fn on_each<'n>(
        &self,
        names: impl Iterator<Item = &'n str>,
    ) -> Result<SmallVec<Tokens, 4>, Denied> {
        let (mut each, mut matched) = (SmallVec::new(), 0);
        for (cost, matches) in names.map(|name| self.on(name)) {
            each.push(cost);
            matched += matches;
        }
        (matched == self.named.len()).then_some(each).ok_or_else(Denied::unknown_limit)
    }
}

impl Cost for Costs<'_> {}

impl AsCosts for Costs<'_> {
    #[inline]
    fn as_costs(&self) -> Costs<'_> {
        *self
    }
}

impl Cost for u64 {}

impl AsCosts for u64 {
    #[inline]
    fn as_costs(&self) -> Costs<'_> {
        Costs { named: &[], otherwise: Tokens(*self) }
    }
}

macro_rules! pairs {
    ($([$($generics:tt)*] $pairs:ty;)*) => {$(
        impl<$($generics)*> Cost for $pairs {}

        impl<$($generics)*> AsCosts for $pairs {
            #[inline]
            fn as_costs(&self) -> Costs<'_> {
                Costs::named(&self[..])
            }
        }
    )*};
}

pairs! {
    [const N: usize] [(&str, u64); N];
    [const N: usize] &[(&str, u64); N];
    [] &[(&str, u64)];
    [] Vec<(&str, u64)>;
    [] &Vec<(&str, u64)>;
}
