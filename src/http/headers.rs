//! The response headers that report a limit's state.

use std::num::NonZeroU64;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::description::{Description, DescriptionRef, Entry, MAX_INTEGER, NamedRate};
use crate::outcome::{Denied, Granted, Status};
use crate::policy::AnyPolicy;
use crate::units::Nanos;

// Constants, since a header map would have to clone a static.
const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
static X_RATELIMIT: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];

/// Which headers report the limit. A denial has `Retry-After` whatever this says.
///
/// ```
/// use tidegate::{Limiter, ManualClock, Rate, TokenBucket, http::Headers};
///
/// let logins = Limiter::with_clock(TokenBucket::new(Rate::per_minute(2)), ManualClock::new())?;
/// let fields = Headers::Ietf.fields([("login", logins.policy())], logins.try_acquire(1));
/// assert_eq!(fields[0], ("ratelimit", r#""login";r=1;t=30;a=1;w=30"#.into()));
/// assert_eq!(fields[1], ("ratelimit-policy", r#""login";q=2;w=60"#.into()));
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Headers {
    /// `RateLimit` and `RateLimit-Policy`, for drafts 08 to 12 of
    /// draft-ietf-httpapi-ratelimit-headers.
    #[default]
    Ietf,
    /// `X-RateLimit-Limit`, `-Remaining`, and `-Reset` in seconds from now.
    XRateLimit,
    /// Both sets.
    Both,
    /// Neither set.
    None,
}

impl Headers {
    /// The lower-case names and the values of the headers that report `outcome`, for any framework.
    /// `limits` are those that decided, each with its name, in the order of the outcome's `index`.
    /// Do not add them to a 3xx response.
    pub fn fields<'a>(
        self,
        limits: impl IntoIterator<Item = (&'a str, AnyPolicy)>,
        outcome: Result<Granted, Denied>,
    ) -> Vec<(&'static str, String)> {
        static OTHERS: [HeaderName; 3] = [RATELIMIT, RATELIMIT_POLICY, RETRY_AFTER];
        let limits: SmallVec<_, 4> = limits.into_iter().collect();
        let rates = limits.iter().map(|(name, policy)| NamedRate {
            name,
            level_index: 0,
            rate: policy.rate(),
        });
        let description = DescriptionRef::intern(&rates.collect::<SmallVec<_, 4>>());
        let report = match outcome {
            Ok(Granted { status }) => {
                Report::from_grant(description, status, || limits[status.index].1.is_window())
            }
            Err(denied) => Some(Report::from_denial(description, denied)),
        };
        let mut headers = HeaderMap::new();
        report.inspect(|report| report.write(self, &mut headers));
        if let Err(denied) = outcome {
            write_retry_after(denied, &mut headers);
        }
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let names = OTHERS.iter().chain(&X_RATELIMIT);
        names.filter_map(|name| Some((name.as_str(), text(headers.get(name)?)))).collect()
    }
}

/// Never zero, which would invite a retry at once. An in-flight denial has a `wait` of zero,
/// because the time of the next release is unknown.
pub(super) fn get_retry_wait(denied: Denied) -> Nanos {
    if denied.wait.is_zero() { Duration::from_secs(1).into() } else { denied.wait }
}

pub(super) fn write_retry_after(denied: Denied, headers: &mut HeaderMap) {
    if let Some(seconds) = get_retry_wait(denied).seconds() {
        headers.insert(RETRY_AFTER, seconds.into());
    }
}

/// An outcome, with the limits that it is about.
pub(super) struct Report {
    description: DescriptionRef,
    status: Status,
    /// The draft's `a` and `w`: the client may use `available` in the next `window_seconds`. Clients
    /// may read their ratio as a rate, so it is never above the policy's.
    available: u64,
    window_seconds: Option<NonZeroU64>,
}

impl Report {
    /// `None` if `description` has no limit at the index of `status`. `is_window` tells whether that
    /// limit is a window or a bucket, and is called only if the result depends on it.
    #[inline(always)]
    pub fn from_grant(
        description: DescriptionRef,
        status: Status,
        is_window: impl FnOnce() -> bool,
    ) -> Option<Self> {
        let (entry, available) =
            (description.get(status.index)?, status.remaining.0.min(MAX_INTEGER));
        let window_seconds = status.full_after.seconds().and_then(|full_after| {
            let sustained = get_sustained_seconds(entry, available);
            let seconds = match available {
                _ if full_after <= sustained => sustained,
                _ if is_window() => full_after,
                0 => get_next_token_seconds(entry, status),
                _ => sustained,
            };
            NonZeroU64::new(seconds.max(1))
        });
        Some(Self { description, status, available, window_seconds })
    }

    /// The window is the wait, so that `Retry-After` is never before it ends.
    pub fn from_denial(description: DescriptionRef, denied: Denied) -> Self {
        let window_seconds = get_retry_wait(denied).seconds().and_then(NonZeroU64::new);
        let mut available = denied.remaining().min(MAX_INTEGER);
        if let (Some(entry), Some(seconds), 1..) =
            (description.get(denied.index()), window_seconds, available)
        {
            available =
                available.min(entry.quota.saturating_mul(seconds.get()) / entry.window_seconds);
        }
        Self { description, status: denied.status, available, window_seconds }
    }

    /// Adds to what inner layers have reported.
    pub fn write(&self, set: Headers, headers: &mut HeaderMap) {
        if matches!(set, Headers::Ietf | Headers::Both) {
            self.write_ietf(headers);
        }
        if matches!(set, Headers::XRateLimit | Headers::Both) {
            self.write_x_ratelimit(headers);
        }
    }

    fn write_ietf(&self, headers: &mut HeaderMap) {
        let Some(Entry { label, .. }) = self.description.get(self.status.index) else { return };
        // Appending fails only if the response has as many headers as a map can hold.
        match headers.try_append(RATELIMIT, self.format_state(label)) {
            Ok(false) => _ = headers.try_append(RATELIMIT_POLICY, self.description.policy.clone()),
            Ok(true) => self.merge_ietf(headers),
            Err(_) => {}
        }
    }

    /// Replaces the line that was just added to another layer's. Names in these lists have to
    /// differ, and since many clients read only the first item, the most restrictive is first.
    #[cold]
    fn merge_ietf(&self, headers: &mut HeaderMap) {
        let [mut states, policies] = [RATELIMIT, RATELIMIT_POLICY]
            .map(|name| headers.get_all(name).iter().cloned().collect::<Vec<_>>());
        states.pop();
        let is_taken = |label: &str| {
            let mut windows = policies.iter().flat_map(|line| line.as_bytes().windows(label.len()));
            windows.any(|window| window.eq_ignore_ascii_case(label.as_bytes()))
        };
        let description = Description::new(self.description.limits(), is_taken);
        let Some(Entry { label, .. }) = description.get(self.status.index) else { return };
        let goes_first =
            self.is_more_restrictive_than(states.first().and_then(parse_first_remaining));
        let fields = [
            (RATELIMIT, states, self.format_state(label)),
            (RATELIMIT_POLICY, policies, description.policy),
        ];
        for (name, mut lines, own) in fields {
            lines.insert(if goes_first { 0 } else { lines.len() }, own);
            headers.remove(&name);
            lines.into_iter().for_each(|line| _ = headers.try_append(&name, line));
        }
    }

    /// These hold one limit, so they keep the most restrictive.
    fn write_x_ratelimit(&self, headers: &mut HeaderMap) {
        let number = |value: &HeaderValue| value.to_str().ok()?.parse().ok();
        if headers
            .get(&X_RATELIMIT[1])
            .is_some_and(|inner| !self.is_more_restrictive_than(number(inner)))
        {
            return;
        }
        let Status { limit, remaining, full_after, .. } = self.status;
        let values = [Some(limit.0), Some(remaining.0), full_after.seconds()];
        for (name, value) in X_RATELIMIT.iter().zip(values) {
            match value {
                Some(value) => _ = headers.try_insert(name, value.into()),
                None => _ = headers.remove(name),
            }
        }
    }

    fn is_more_restrictive_than(&self, remaining: Option<u64>) -> bool {
        remaining.is_some_and(|remaining| self.status.remaining.0 < remaining)
    }

    /// The `RateLimit` item. Draft 12 renamed `r` and `t` to `a` and `w`. Deployed parsers know only
    /// the old names, and some need them first.
    #[inline(always)]
    fn format_state(&self, label: &str) -> HeaderValue {
        let (remaining, window) = (self.available, self.window_seconds.map(NonZeroU64::get));
        let mut parameters = Parameters::new();
        let window_at = window.map(|seconds| parameters.prepend(b'w', seconds));
        let remaining_at = parameters.prepend(b'a', remaining);
        let parameters = parameters.as_bytes();
        let mut text = Vec::with_capacity(label.len() + 2 * parameters.len());
        text.extend_from_slice(label.as_bytes());
        text.extend_from_slice(parameters);
        let end = text.len();
        text[end - remaining_at] = b'r';
        window_at.inspect(|at| text[end - at] = b't');
        text.extend_from_slice(parameters);
        text.try_into().expect("labels and digits are printable ASCII")
    }
}

/// The time in which the policy's rate yields `token_count` tokens, rounded up.
#[inline(always)]
fn get_sustained_seconds(entry: &Entry, token_count: u64) -> u64 {
    if entry.quota == 0 {
        return 0;
    }
    let seconds = match token_count.checked_mul(entry.window_seconds) {
        Some(product) => product.div_ceil(entry.quota).into(),
        None => (u128::from(token_count) * u128::from(entry.window_seconds))
            .div_ceil(entry.quota.into()),
    };
    seconds.min(MAX_INTEGER.into()) as u64
}

/// The time until an empty bucket has one token: `full_after` minus the refill time of the others.
fn get_next_token_seconds(entry: &Entry, status: Status) -> u64 {
    let other_count = u128::from(status.limit.0.saturating_sub(1));
    let refill_nanos = other_count.saturating_mul(entry.rate.period().as_nanos());
    let refill_nanos = refill_nanos / u128::from(entry.rate.amount().max(1));
    u128::from(status.full_after.0).saturating_sub(refill_nanos).div_ceil(1_000_000_000) as u64
}

/// Up to two `;k=number` parameters, written from the right as digits come. Joining formatted
/// pieces took a third of the layer's time.
struct Parameters {
    bytes: [u8; Self::CAPACITY],
    start: usize,
}

impl Parameters {
    const CAPACITY: usize = 2 * ";k=18446744073709551615".len();

    #[inline(always)]
    fn new() -> Self {
        Self { bytes: [0; Self::CAPACITY], start: Self::CAPACITY }
    }

    /// Returns the offset of `key` from the end.
    #[inline(always)]
    fn prepend(&mut self, key: u8, mut number: u64) -> usize {
        // Two digits in each iteration halve the chain of divisions.
        let last_pair = loop {
            let pair = (number % 100) as u8;
            number /= 100;
            self.start -= 2;
            self.bytes[self.start..][..2].copy_from_slice(&[b'0' + pair / 10, b'0' + pair % 10]);
            if number == 0 {
                break pair;
            }
        };
        self.start += usize::from(last_pair < 10);
        self.start -= 3;
        self.bytes[self.start..][..3].copy_from_slice(&[b';', key, b'=']);
        Self::CAPACITY - self.start - 1
    }

    #[inline(always)]
    fn as_bytes(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

/// The `r` of the first item of a `RateLimit` line.
fn parse_first_remaining(line: &HeaderValue) -> Option<u64> {
    line.to_str().ok()?.split_once("\";r=")?.1.split([';', ',']).next()?.parse().ok()
}
