//! The tower layer.

/// An example with a table `users` of 2 a minute, and `send_request`, which sends a request through a layer.
macro_rules! layer_example {
    ($($line:literal),+) => {
        concat!(
            "```\n# #[allow(unused_imports)] use {std::{net::*, time::Duration}, tidegate::{*, http::*}};\n",
            "# async fn send_request(layer: &RateLimitLayer, headers: &[(&str, &str)]) -> axum::response::Response {\n",
            "#     let mut app = axum::Router::new().fallback(axum::routing::any(\"ok\")).layer(layer.clone());\n",
            "#     let request = axum::extract::Request::builder().extension(SocketAddr::from(([10, 0, 0, 1], 9)));\n",
            "#     let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));\n",
            "#     tower_service::Service::call(&mut app, request.body(String::new()).unwrap()).await.unwrap()\n",
            "# }\n",
            "# #[tokio::main(flavor = \"current_thread\", start_paused = true)]\n",
            "# async fn main() -> Result<(), Box<dyn std::error::Error>> {\n",
            "let users = Keyed::<IpAddr>::new(TokenBucket::new(Rate::per_minute(2)), 1_000)?;\n",
            $($line, "\n",)+
            "# Ok(()) }\n```"
        )
    };
}

mod adaptive;
mod admission;
mod body;
mod claims;
mod decision;
mod denial;
mod drain;
mod grpc;
mod key;
mod layer;
mod level;
mod limit;
mod peer;
mod policies;
mod request;
mod retained;
mod service;
mod settings;
mod settlement;
mod unsettled;
mod waiting;

pub use adaptive::{AdaptiveLimit, AdaptiveLimitLayer};
pub use body::ResponseBody;
pub use key::Key;
pub use layer::RateLimitLayer;
pub use limit::Limit;
pub use request::RequestHead;
pub use retained::InFlightSlots;
pub use service::{RateLimit, ResponseFuture};
