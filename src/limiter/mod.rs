//! The public limiter types. Each is a thin wrapper around the engine.

#[cfg(feature = "std")]
pub(crate) mod adaptive;
#[cfg(feature = "std")]
mod claim;
#[cfg(feature = "std")]
pub(crate) mod combined;
pub(crate) mod engine;
#[cfg(feature = "std")]
pub(crate) mod in_flight;
#[cfg(feature = "std")]
mod keyed;
#[cfg(feature = "std")]
mod reservation;
#[cfg(feature = "std")]
pub(crate) mod sharded;
mod single;
#[cfg(feature = "std")]
pub(crate) mod waiting;

pub use single::Limiter;
#[cfg(feature = "std")]
pub use {
    claim::Claim, combined::Combined, keyed::Keyed, reservation::Reservation, sharded::Sharded,
};
