//! Limits for HTTP servers: a tower layer for axum, hyper and tonic (feature `tower`), and its parts
//! for any other framework, [`ClientAddress`] and [`Headers`].

mod address;
mod description;
mod forwarded;
mod headers;
#[cfg(feature = "tower")]
mod server;

pub use address::{ClientAddress, ProxyHeader};
pub use headers::Headers;
#[doc(no_inline)]
pub use ipnetwork::IpNetwork;
#[cfg(feature = "tower")]
pub use server::{
    AdaptiveLimit, AdaptiveLimitLayer, InFlightSlots, Key, Limit, RateLimit, RateLimitLayer,
    RequestHead, ResponseBody, ResponseFuture,
};
