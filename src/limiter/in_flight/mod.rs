//! Concurrency limits.

/// An example with a limit of 4 `jobs`, or with `keyed` 4 for each key.
macro_rules! in_flight_example {
    (keyed $($line:literal),+) => {
        in_flight_example!(@frame "KeyedInFlight::<str>::new(4, 1_000)", $($line),+)
    };
    ($($line:literal),+) => {
        in_flight_example!(@frame "InFlight::new(4)", $($line),+)
    };
    (@frame $jobs:literal, $($line:literal),+) => {
        concat!(
            "```\n# #[allow(unused_imports)] use {std::time::Duration, tidegate::*};\n",
            "# futures_executor::block_on(async {\nlet jobs = ", $jobs, "?;\n",
            $($line, "\n",)+
            "# Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();\n```"
        )
    };
}

pub(crate) mod counter;
mod guard;
mod keyed;
mod single;

pub use guard::{InFlightGuard, OwnedInFlightGuard};
pub use keyed::KeyedInFlight;
pub use single::InFlight;
