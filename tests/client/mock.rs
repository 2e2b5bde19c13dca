//! Upstreams that limit as real ones do, and report it in each family of headers. The benchmark
//! `upstream` uses them too.

use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use http::{Response, StatusCode};
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Draft6,
    Draft7,
    Draft10,
    Draft12,
    GitHub,
    GitLab,
    Discord,
    Reddit,
    OpenAi,
    Anthropic,
    Shopify,
    /// A token bucket that sends only 429.
    SilentBucket,
    /// A fixed window that sends only 429.
    SilentWindow,
    /// A token bucket that sends only 429 and `Retry-After`.
    RetryAfterBucket,
    /// A fixed window that sends only 429 and `Retry-After`.
    RetryAfterWindow,
    /// No limit and no headers.
    Unlimited,
}
use Family::*;

pub const REPORTING: [Family; 11] =
    [Draft6, Draft7, Draft10, Draft12, GitHub, GitLab, Discord, Reddit, OpenAi, Anthropic, Shopify];
pub const SILENT: [Family; 4] = [SilentBucket, SilentWindow, RetryAfterBucket, RetryAfterWindow];

impl Family {
    /// The seconds that a window lasts, or that a bucket takes to fill.
    fn period(self) -> f64 {
        match self {
            Shopify => 20.0,
            SilentBucket | SilentWindow | RetryAfterBucket | RetryAfterWindow => 1.0,
            _ => 5.0,
        }
    }

    /// What the upstream allows at the start, on top of its rate.
    pub fn burst(self) -> f64 {
        if self.is_bucket() { STAGES[0].rate * self.period() } else { 0.0 }
    }

    fn is_bucket(self) -> bool {
        matches!(self, OpenAi | Anthropic | Shopify | SilentBucket | RetryAfterBucket)
    }
}

/// The upstream allows `rate` a second until the second `end`, and is measured from the second `start`.
pub struct Stage {
    pub rate: f64,
    pub start: u64,
    pub end: u64,
}

/// A steady limit, then half of it, then all of it again. A client has 10 s to follow a change.
pub const STAGES: [Stage; 3] = [
    Stage { rate: 50.0, start: 0, end: 30 },
    Stage { rate: 25.0, start: 40, end: 50 },
    Stage { rate: 50.0, start: 60, end: 70 },
];

/// The second in which each response arrived, and whether it accepted the request.
#[derive(Default)]
pub struct Log(Vec<(u64, bool)>);

impl Log {
    pub fn record_response(&mut self, time: Duration, is_accepted: bool) {
        self.0.push((time.as_secs(), is_accepted));
    }

    /// The share of the allowance that was used, and the share of the requests that were denied.
    pub fn compute_ratios(&self, &Stage { rate, start, end }: &Stage, burst: f64) -> (f64, f64) {
        let allowance = rate * (end - start) as f64 + if start == 0 { burst } else { 0.0 };
        let responses = self.0.iter().filter(|(second, _)| (start..end).contains(second));
        let (total, accepted) =
            (responses.clone().count(), responses.filter(|(_, ok)| *ok).count());
        (accepted as f64 / allowance, (total - accepted) as f64 / total.max(1) as f64)
    }
}

/// Random errors from a proxy in front of the limit, which send no headers.
#[derive(Clone, Copy, Debug)]
pub struct Faults {
    pub ratio: f64,
    pub statuses: &'static [u16],
}

impl Faults {
    pub const NONE: Self = Self::new(0.0, &[]);

    pub const fn new(ratio: f64, statuses: &'static [u16]) -> Self {
        Self { ratio, statuses }
    }
}

pub struct Mock {
    family: Family,
    start: Instant,
    /// The upstream's Unix time at the start.
    epoch: Duration,
    /// The range of the latency in each direction.
    pub one_way_millis: RangeInclusive<u64>,
    pub faults: Faults,
    state: Mutex<State>,
}

struct State {
    /// Requests a second.
    rate: f64,
    used: f64,
    updated: f64,
    random: fastrand::Rng,
}

impl Mock {
    pub fn new(family: Family, epoch: Duration, seed: u64) -> Self {
        let rate = STAGES[0].rate;
        let state = State { rate, used: 0.0, updated: 0.0, random: fastrand::Rng::with_seed(seed) };
        let (one_way_millis, faults) = (25..=100, Faults::NONE);
        Self {
            family,
            start: Instant::now(),
            epoch,
            one_way_millis,
            faults,
            state: Mutex::new(state),
        }
    }

    pub fn set_rate(&self, rate: f64) {
        let mut state = self.state.lock().unwrap();
        state.rate = rate;
        state.used = state.used.min(rate * self.family.period());
    }

    /// Responds after 50-200 ms by default. A random part of that passes before the request is counted.
    pub async fn respond(&self) -> Response<String> {
        sleep(self.sample_latency()).await;
        let response = self.sample_fault().unwrap_or_else(|| self.apply_limit());
        sleep(self.sample_latency()).await;
        response
    }

    fn sample_latency(&self) -> Duration {
        Duration::from_millis(self.state.lock().unwrap().random.u64(self.one_way_millis.clone()))
    }

    fn sample_fault(&self) -> Option<Response<String>> {
        let random = &mut self.state.lock().unwrap().random;
        let status =
            random.choice(self.faults.statuses).filter(|_| random.f64() < self.faults.ratio)?;
        Some(Response::builder().status(*status).body(String::new()).unwrap())
    }

    fn apply_limit(&self) -> Response<String> {
        let (family, period) = (self.family, self.family.period());
        let (now, state) = (self.start.elapsed().as_secs_f64(), &mut *self.state.lock().unwrap());
        if family.is_bucket() {
            state.used = (state.used - (now - state.updated) * state.rate).max(0.0);
        } else if (now / period).floor() > (state.updated / period).floor() {
            state.used = 0.0;
        }
        state.updated = now;
        let limit = state.rate * period;
        let is_accepted = family == Unlimited || state.used + 1.0 <= limit;
        state.used += f64::from(is_accepted);
        let (reset, retry) = match family.is_bucket() {
            true => (state.used / state.rate, (state.used + 1.0 - limit) / state.rate),
            false => (period - now % period, period - now % period),
        };

        let unix_now = self.epoch.as_secs_f64() + now;
        let date = SystemTime::UNIX_EPOCH + Duration::from_secs_f64(unix_now);
        let mut response = Response::builder().header("date", httpdate::fmt_http_date(date));
        for line in
            format_headers(family, limit, (limit - state.used).floor(), reset, unix_now).lines()
        {
            let (name, value) = line.split_once(": ").unwrap();
            response = response.header(name.trim(), value);
        }
        if !is_accepted {
            let status = if family == GitHub {
                StatusCode::FORBIDDEN
            } else {
                StatusCode::TOO_MANY_REQUESTS
            };
            response = response.status(status);
            if !matches!(family, SilentBucket | SilentWindow | GitHub | OpenAi | Reddit) {
                response = response.header("retry-after", retry.ceil().to_string());
            }
        }
        response.body(String::new()).unwrap()
    }
}

fn format_headers(family: Family, limit: f64, remaining: f64, reset: f64, unix_now: f64) -> String {
    let (seconds, unix_reset) = (reset.ceil(), (unix_now + reset - 1e-4).ceil());
    let (used, period) = (limit - remaining, family.period());
    let triple = |prefix: &str, reset: f64| {
        format!("{prefix}-limit: {limit}\n{prefix}-remaining: {remaining}\n{prefix}-reset: {reset}")
    };
    let policy = format!("ratelimit-policy: \"main\";q={limit};w={period}");
    match family {
        Draft6 => triple("ratelimit", seconds),
        Draft7 => format!("ratelimit: limit={limit}, remaining={remaining}, reset={seconds}"),
        Draft10 => format!("{policy}\nratelimit: \"main\";r={remaining};t={seconds}"),
        Draft12 => format!("{policy}\nratelimit: \"main\";a={remaining};w={seconds}"),
        GitHub => triple("x-ratelimit", unix_reset) + "\nx-ratelimit-resource: core",
        GitLab => triple("ratelimit", unix_reset),
        Discord => {
            triple("x-ratelimit", unix_now + reset)
                + &format!("\nx-ratelimit-reset-after: {reset:.3}\nx-ratelimit-bucket: abcd")
        }
        Reddit => format!(
            "x-ratelimit-used: {used}\nx-ratelimit-remaining: {remaining:.1}\nx-ratelimit-reset: {seconds}"
        ),
        OpenAi => format!(
            "x-ratelimit-limit-requests: {limit}\nx-ratelimit-remaining-requests: {remaining}
             x-ratelimit-reset-requests: {reset:.3}s"
        ),
        Anthropic => format!(
            "anthropic-ratelimit-requests-limit: {limit}
             anthropic-ratelimit-requests-remaining: {remaining}
             anthropic-ratelimit-requests-reset: {}",
            jiff::Timestamp::from_second(unix_reset as i64).unwrap()
        ),
        Shopify => format!("x-shopify-shop-api-call-limit: {used}/{limit}"),
        SilentBucket | SilentWindow | RetryAfterBucket | RetryAfterWindow | Unlimited => {
            String::new()
        }
    }
}
