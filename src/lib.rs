//! Exact, lock-free rate limiters that cost about one clock read.
//!
//! ```
//! use tidegate::{Limiter, Rate, TokenBucket};
//!
//! let limiter = Limiter::new(TokenBucket::new(Rate::per_second(100)).burst(20))?;
//! match limiter.try_acquire(1) {
//!     Ok(granted) => println!("{} left", granted.remaining()),
//!     Err(denied) => println!("retry after {:?}", denied.retry_after()),
//! }
//! # Ok::<(), tidegate::ConfigError>(())
//! ```
//!
//! A policy says what the limit is: [`TokenBucket`], [`LeakyBucket`] and [`Funnel`], which are one
//! arithmetic seen three ways, [`FixedWindow`] or [`SlidingWindow`]. A limiter enforces it:
//! [`Limiter`] for one limit, `Keyed` for one per client, `Sharded` for one very hot bucket, and
//! `Combined` for several at once.
//!
//! | feature | adds |
//! |---|---|
//! | `std` (default) | the default clock, keys, waiting on any executor and live changes |
//! | `tokio` | tokio's timer and budget for async waits, and throttled async I/O and streams |
//! | `http` | the `http` module: the client's address and response headers, for any framework |
//! | `tower` | a layer for axum, hyper and tonic, in that module |
//! | `tonic` | the peer address of a tonic server, for that layer |
//! | `redis` | `Quotas::on_redis` and the `redis` module: quotas across machines |
//! | `redis-tls` | `rediss://` URLs, through rustls |
//! | `client` | the `client` module: calling an API within its limits, with any HTTP client |
//! | `reqwest` | that client as a reqwest-middleware |
//! | `serde` | policies in TOML, JSON or YAML |
//! | `time-zones` | fixed windows that turn at local midnight, through daylight saving |
//! | `metrics` | counts through the `metrics` facade |

#![cfg_attr(not(feature = "std"), no_std)]
#![cfg_attr(docsrs, feature(doc_cfg))]

extern crate alloc;

#[macro_use]
mod doc_example;

mod algorithm;
mod clock;
mod error;
mod limiter;
mod metrics;
mod name;
mod outcome;
mod policy;
mod state;
#[cfg(feature = "std")]
mod striped_arc;
#[cfg(feature = "std")]
mod stripes;
mod sync;
mod units;

#[cfg(feature = "std")]
mod address_key;
#[cfg(feature = "std")]
mod quotas;
#[cfg(feature = "std")]
mod throttle;
#[cfg(feature = "std")]
mod wait;

#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "redis")]
pub mod redis;

#[cfg(all(test, feature = "loom"))]
#[path = "../loom-tests/mod.rs"]
mod loom_tests;

#[cfg(feature = "metrics")]
pub use crate::metrics::publisher::flush_metrics;
#[cfg(feature = "std")]
pub use crate::{
    address_key::AddressKey,
    clock::{MonotonicClock, SystemClock},
    limiter::adaptive::{AdaptiveGuard, AdaptiveLimiter, Priority},
    limiter::in_flight::{InFlight, InFlightGuard, KeyedInFlight, OwnedInFlightGuard},
    limiter::{Claim, Combined, Keyed, Reservation, Sharded},
    policy::Changeable,
    policy::{Ban, Plan},
    quotas::{Cost, LimitUsage, Outage, Permit, Quotas, RefusedKey, Usage},
    state::{Occupancy, WhenFull},
    throttle::Throttled,
};
#[cfg(feature = "tokio")]
pub use crate::{clock::TokioClock, throttle::ThrottledStream};
pub use crate::{
    clock::{Clock, DefaultClock, ManualClock, Timestamp},
    error::ConfigError,
    limiter::Limiter,
    outcome::{Denied, Granted, Reason},
    policy::{
        AnyPolicy, FixedWindow, Funnel, LeakyBucket, ParseRateError, Rate, SlidingWindow,
        TokenBucket,
    },
    state::Policy,
};
