//! The manual's recipe for a browser app.

use axum::http::header::{HeaderName, HeaderValue, RETRY_AFTER};
use axum::{Router, routing::get};
use tidegate::http::RateLimitLayer;
use tower::ServiceExt;
use tower_http::cors::CorsLayer;

use crate::{client_request, collect_statuses, create_hourly};

const ORIGIN: &str = "https://app.example";

#[tokio::test]
async fn preflights_are_not_charged_and_denial_has_cors_headers() {
    let cors = CorsLayer::new().allow_origin(HeaderValue::from_static(ORIGIN)).expose_headers([
        RETRY_AFTER,
        HeaderName::from_static("ratelimit"),
        HeaderName::from_static("ratelimit-policy"),
    ]);
    let app = Router::new()
        .route("/", get("hello"))
        .layer(RateLimitLayer::new(create_hourly(1)))
        .layer(cors);
    let call_service = async |method| {
        let request = client_request().method(method).header("origin", ORIGIN);
        let request = request.header("access-control-request-method", "GET").body(String::new());
        app.clone().oneshot(request.unwrap()).await.unwrap()
    };
    for method in ["OPTIONS", "OPTIONS", "GET", "OPTIONS"] {
        assert_eq!(call_service(method).await.status(), 200);
    }
    let denial = call_service("GET").await;
    assert_eq!(denial.status(), 429);
    assert_eq!(denial.headers()["access-control-allow-origin"], ORIGIN);
    let exposed = &denial.headers()["access-control-expose-headers"];
    assert_eq!(exposed, "retry-after,ratelimit,ratelimit-policy");
}

#[tokio::test]
async fn the_layer_itself_exempts_no_method() {
    let preflight =
        || client_request().method("OPTIONS").header("access-control-request-method", "GET");
    let layer = RateLimitLayer::new(create_hourly(1));
    assert_eq!(collect_statuses(&layer, [preflight(), preflight()]).await, [200, 429]);
}
