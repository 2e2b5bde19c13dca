//! Calling other people's APIs within their limits.
//!
//! An [`Upstream`] makes requests wait in turn, follows the limits that responses report, and finds
//! the rate by itself where they report none. [`Upstream::send`] works with any HTTP client, and
//! with the feature `reqwest` an `Upstream` is a reqwest-middleware.
//!
//! ```
//! # #[cfg(feature = "reqwest")] {
//! use tidegate::client::Upstream;
//!
//! let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
//!     .with(Upstream::new())
//!     .build();
//! # }
//! ```

/// An example in which `transport` stands for an HTTP client, and responds with `status` and `headers`.
macro_rules! client_example {
    ($status:literal $headers:literal; $($line:literal),+) => {
        concat!(
            "```\n# #[allow(unused_imports)] use {std::time::Duration, tidegate::{client::*, Denied, Permit, Quotas}};\n",
            "# futures_executor::block_on(async {\n",
            "let request = http::Request::get(\"https://api.example/items\");\n",
            "let transport = |_request| async {\n",
            "    Ok::<_, Denied>(http::Response::builder().status(", $status, ")", $headers,
            ".body(()).unwrap())\n};\n",
            $($line, "\n",)+
            "# Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();\n```"
        )
    };
}

mod allowance;
mod backoff;
mod breaker;
mod call;
mod classify;
mod detector;
mod headers;
mod keys;
mod options;
mod pacer;
#[cfg(feature = "reqwest")]
mod reqwest;
mod scope;
mod state;
mod unread;
mod upstream;

pub use self::classify::{ResponseClass, ResponseInfo};
pub use self::options::RequestOptions;
pub use self::state::KeyStatus;
pub use self::upstream::{Redirected, Upstream};
