//! A server on loopback, and a reqwest client.

use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tidegate::client::Upstream;

/// Serves `app` until the runtime ends, and returns its `host:port`.
pub async fn start_server(app: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

pub fn build_client(upstream: Upstream) -> ClientWithMiddleware {
    ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap())
        .with(upstream)
        .build()
}
