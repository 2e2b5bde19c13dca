//! A policy as a table of settings.

use serde::{Deserialize, Serialize};

use super::count;
use crate::policy::zone::Zone;
use crate::policy::{
    AnyPolicy, FixedWindow, Funnel, LeakyBucket, Rate, SlidingWindow, TokenBucket,
};

/// Every policy's fields side by side. A tagged enum would lose the line numbers of errors.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    algorithm: Option<String>,
    rate: Rate,
    #[serde(default, deserialize_with = "count::burst", skip_serializing_if = "Option::is_none")]
    burst: Option<u64>,
    #[serde(default, deserialize_with = "count::initial", skip_serializing_if = "Option::is_none")]
    initial: Option<u64>,
    #[serde(
        default,
        deserialize_with = "count::capacity",
        skip_serializing_if = "Option::is_none"
    )]
    capacity: Option<u64>,
    #[serde(
        default,
        deserialize_with = "count::segments",
        skip_serializing_if = "Option::is_none"
    )]
    segments: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time_zone: Option<String>,
}

impl Fields {
    pub fn from_rate(rate: Rate) -> Self {
        Self {
            algorithm: None,
            rate,
            burst: None,
            initial: None,
            capacity: None,
            segments: None,
            time_zone: None,
        }
    }

    pub fn into_policy(mut self, default: &str) -> Result<AnyPolicy, String> {
        let (rate, algorithm) = (self.rate, self.algorithm.as_deref().unwrap_or(default));
        let letters = algorithm.replace(['_', '-', ' '], "").to_ascii_lowercase();
        let mut capacity = || self.capacity.take().unwrap_or(rate.default_burst());
        let (policy, takes) = match letters.as_str() {
            "tokenbucket" => {
                let burst = self.burst.take().unwrap_or(rate.default_burst());
                (
                    TokenBucket { rate, burst, initial: self.initial.take() }.into(),
                    "`rate`, `burst` and `initial`",
                )
            }
            "leakybucket" => {
                (LeakyBucket { rate, capacity: capacity() }.into(), "`rate` and `capacity`")
            }
            "funnel" => (Funnel { rate, capacity: capacity() }.into(), "`rate` and `capacity`"),
            "fixedwindow" => {
                let window = FixedWindow::new(rate);
                let zoned = self.time_zone.take().map(|name| in_time_zone(window, &name));
                (zoned.unwrap_or(Ok(window))?.into(), "`rate` and `time_zone`")
            }
            "slidingwindow" => {
                let window = SlidingWindow::new(rate);
                (
                    self.segments.take().map_or(window, |n| window.segments(n)).into(),
                    "`rate` and `segments`",
                )
            }
            _ => {
                return Err(format!(
                    "unknown algorithm {algorithm:?}; write token_bucket, leaky_bucket, funnel, \
                     fixed_window or sliding_window"
                ));
            }
        };
        if AnyPolicy::is_window(policy) {
            rate.check_whole().map_err(|error| error.to_string())?;
        }
        let unused = [
            self.burst.and(Some("burst")),
            self.initial.and(Some("initial")),
            self.capacity.and(Some("capacity")),
            self.segments.and(Some("segments")),
            self.time_zone.and(Some("time_zone")),
        ];
        match unused.into_iter().flatten().next() {
            Some("time_zone") => {
                Err(format!("{algorithm} has no time zone; write algorithm = \"fixed_window\""))
            }
            Some(field) => Err(format!("unknown field `{field}`: {algorithm} takes {takes}")),
            None => Ok(policy),
        }
    }

    pub fn from_policy(policy: AnyPolicy) -> Self {
        let named = |algorithm: &str| Self {
            algorithm: Some(algorithm.into()),
            ..Self::from_rate(policy.rate())
        };
        let limit = Some(policy.limit());
        match policy {
            AnyPolicy::TokenBucket(TokenBucket { initial, .. }) => {
                Self { burst: limit, initial, ..named("token_bucket") }
            }
            AnyPolicy::LeakyBucket(_) => Self { capacity: limit, ..named("leaky_bucket") },
            AnyPolicy::Funnel(_) => Self { capacity: limit, ..named("funnel") },
            AnyPolicy::FixedWindow(FixedWindow { zone, .. }) => {
                let time_zone = (zone != Zone::UTC).then(|| zone.name.into());
                Self { time_zone, ..named("fixed_window") }
            }
            AnyPolicy::SlidingWindow(window) => {
                Self { segments: Some(window.segments), ..named("sliding_window") }
            }
        }
    }
}

#[cfg(feature = "time-zones")]
fn in_time_zone(window: FixedWindow, name: &str) -> Result<FixedWindow, String> {
    window.time_zone(name).map_err(|error| format!("invalid `time_zone`: {error}"))
}

#[cfg(not(feature = "time-zones"))]
fn in_time_zone(_: FixedWindow, _: &str) -> Result<FixedWindow, String> {
    Err("`time_zone` needs a program built with tidegate's feature `time-zones`; without the \
         setting, windows are aligned to UTC"
        .into())
}
