//! The clients that are compared. Each makes one attempt a call, so that every denial is counted.

use std::time::{Duration, SystemTime};

use reqwest::Response;
use reqwest_leaky_bucket::leaky_bucket::RateLimiter;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware};
use throttle_net::provider::HeaderProfile;
use throttle_net::{AdaptiveLimiter, Aimd, Throttle};
use tidegate::client::Upstream;

use crate::RATE;

#[derive(Clone, Copy, Debug)]
pub enum ClientKind {
    Tidegate,
    /// throttle-net's `Throttle`, which needs a rate, synchronized with the headers.
    ThrottleNet {
        rate: u32,
    },
    /// throttle-net's limiter that needs no rate: it adapts the number in flight.
    ThrottleNetAdaptive,
    LeakyBucket {
        rate: u32,
    },
}

/// The peers that need a rate are run with a guess of twice the limit, and with the limit itself.
pub const CLIENT_KINDS: [(&str, ClientKind); 6] = [
    ("tidegate", ClientKind::Tidegate),
    ("throttle-net, guessing 2×", ClientKind::ThrottleNet { rate: 2 * RATE }),
    ("throttle-net, adaptive", ClientKind::ThrottleNetAdaptive),
    ("leaky-bucket, guessing 2×", ClientKind::LeakyBucket { rate: 2 * RATE }),
    ("throttle-net, given the limit", ClientKind::ThrottleNet { rate: RATE }),
    ("leaky-bucket, given the limit", ClientKind::LeakyBucket { rate: RATE }),
];

pub struct Client {
    http: ClientWithMiddleware,
    throttle: Option<Throttle>,
    adaptive: Option<AdaptiveLimiter<Aimd>>,
}

impl Client {
    pub fn new(kind: ClientKind) -> Self {
        let mut http = ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap());
        let (mut throttle, mut adaptive) = (None, None);
        match kind {
            ClientKind::Tidegate => http = http.with(Upstream::new().retries(0)),
            ClientKind::ThrottleNet { rate } => {
                throttle = Some(build_throttle(rate));
            }
            ClientKind::ThrottleNetAdaptive => {
                let limiter = AdaptiveLimiter::builder().floor(1).initial(4).ceiling(200);
                adaptive = Some(limiter.build(Aimd::new(1, 0.5)));
            }
            ClientKind::LeakyBucket { rate } => {
                http = http.with(build_leaky_bucket(rate));
            }
        }
        Self { http: http.build(), throttle, adaptive }
    }

    pub fn from_parts(http: ClientWithMiddleware, throttle: Option<Throttle>) -> Self {
        Self { http, throttle, adaptive: None }
    }

    /// Whether the upstream accepted the request.
    pub async fn send_request(&self, url: &str) -> bool {
        if let Some(throttle) = &self.throttle {
            throttle.acquire().await.unwrap();
        }
        let permit = match &self.adaptive {
            Some(limiter) => Some(limiter.acquire().await),
            None => None,
        };
        let response = self.http.get(url).send().await.unwrap();
        let is_accepted = response.status().is_success();
        self.throttle.iter().for_each(|throttle| apply_headers(throttle, &response));
        match permit {
            Some(permit) if is_accepted => permit.success(),
            Some(permit) => permit.failure(),
            None => {}
        }
        response.bytes().await.unwrap();
        is_accepted
    }
}

pub fn build_throttle(rate: u32) -> Throttle {
    Throttle::builder().per_second(rate).burst(rate / 5).build()
}

pub fn build_leaky_bucket(rate: u32) -> impl Middleware {
    let interval = Duration::from_secs(1) / rate;
    let bucket = RateLimiter::builder().max(rate as usize / 5).interval(interval).refill(1).build();
    reqwest_leaky_bucket::rate_limit_all(bucket)
}

/// Applies the first of throttle-net's profiles that fits the response.
fn apply_headers(throttle: &Throttle, response: &Response) {
    let headers = response.headers().iter();
    let headers: Vec<_> =
        headers.map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let profiles = [
        HeaderProfile::RFC,
        HeaderProfile::GITHUB,
        HeaderProfile::OPENAI,
        HeaderProfile::ANTHROPIC,
    ];
    let reports = profiles.map(|profile| profile.parse_at(&headers, now));
    let report = reports.iter().find(|report| report.requests.is_some()).unwrap_or(&reports[0]);
    report.sync_requests(throttle);
}
