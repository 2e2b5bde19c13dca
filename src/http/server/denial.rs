//! The responses that the layer makes itself. None of them repeats anything from the request.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, Response, StatusCode};

use super::grpc::{self, Code};
use super::request::RequestHead;
use super::settings::Settings;
use crate::http::description::DescriptionRef;
use crate::http::headers::{Report, get_retry_wait, write_retry_after};
use crate::outcome::{Denied, Reason};

const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");

pub(super) enum Denial {
    /// With all of the request's limits, among which its index counts.
    Denied(Denied, DescriptionRef),
    /// The request has no key, and no client address either.
    NoPeer,
    /// Too many requests are waiting in the layer.
    Overloaded,
}

/// A denial that the client did not cause. `detail` needs no escaping in JSON or for gRPC.
struct ServerError {
    status: StatusCode,
    grpc_code: Code,
    detail: &'static str,
}

impl ServerError {
    const NO_PEER: Self = Self::internal(
        "tidegate cannot see the client address. With axum, serve \
        app.into_make_service_with_connect_info::<SocketAddr>(). With tonic, enable tidegate's \
        `tonic` feature. With hyper, insert the peer's SocketAddr into the request extensions. On a \
        Unix socket, use trust_hops, and have the proxy send that header.",
    );
    const UNKNOWN_LIMIT: Self =
        Self::internal("unknown limit name in cost_of; expected a limit of this key's plan");
    const OUTAGE: Self = Self::unavailable("the rate limiter is unavailable");
    const OVERLOADED: Self = Self::unavailable("too many requests are waiting");

    const fn internal(detail: &'static str) -> Self {
        Self { status: StatusCode::INTERNAL_SERVER_ERROR, grpc_code: Code::Internal, detail }
    }

    const fn unavailable(detail: &'static str) -> Self {
        Self { status: StatusCode::SERVICE_UNAVAILABLE, grpc_code: Code::Unavailable, detail }
    }

    fn into_response(self, grpc: Option<&'static str>) -> Response<Bytes> {
        let Self { status, grpc_code, detail } = self;
        // The duration is unknown, but an immediate retry would add load.
        let retry_delay =
            (status == StatusCode::SERVICE_UNAVAILABLE).then_some(Duration::from_secs(1));
        if let Some(content_type) = grpc {
            return grpc::build_response(content_type, (grpc_code, detail), retry_delay);
        }
        let (code, title) = (status.as_u16(), status.canonical_reason().unwrap_or_default());
        let body = format!(r#"{{"title":"{title}","status":{code},"detail":"{detail}"}}"#);
        let mut response = build_http_response(status, PROBLEM_JSON, body.into());
        if let Some(delay) = retry_delay {
            response.headers_mut().insert(RETRY_AFTER, delay.as_secs().into());
        }
        response
    }
}

impl Denial {
    pub fn into_response(self, settings: &Settings, request: RequestHead) -> Box<Response<Bytes>> {
        let grpc = grpc::find_content_type(request.headers);
        let mut response = match self {
            Self::NoPeer => ServerError::NO_PEER.into_response(grpc),
            Self::Overloaded => ServerError::OVERLOADED.into_response(grpc),
            Self::Denied(denied, description) => {
                let mut response = match denied.reason {
                    Reason::Unavailable => ServerError::OUTAGE.into_response(grpc),
                    Reason::UnknownLimit => ServerError::UNKNOWN_LIMIT.into_response(grpc),
                    _ => build_limit_response(denied, description, settings, grpc),
                };
                response.extensions_mut().insert(denied);
                response
            }
        };
        // hyper would send the body over HTTP/2, and the client would see a protocol error.
        if request.method == Method::HEAD {
            response.body_mut().clear();
        }
        Box::new(response)
    }
}

/// The response to a request that an `AdaptiveLimiter` shed.
pub(super) fn build_overload_response(denied: Denied, request: RequestHead) -> Response<Bytes> {
    let error = ServerError::unavailable("the service is overloaded");
    let mut response = if let Some(content_type) = grpc::find_content_type(request.headers) {
        grpc::build_response(content_type, (error.grpc_code, error.detail), denied.retry_after())
    } else {
        let mut response = error.into_response(None);
        write_retry_after(denied, response.headers_mut());
        response
    };
    response.extensions_mut().insert(denied);
    if request.method == Method::HEAD {
        response.body_mut().clear();
    }
    response
}

fn build_limit_response(
    denied: Denied,
    description: DescriptionRef,
    settings: &Settings,
    grpc: Option<&'static str>,
) -> Response<Bytes> {
    let mut response = if let Some(content_type) = grpc {
        let status = (Code::ResourceExhausted, "rate limit exceeded");
        grpc::build_response(content_type, status, get_retry_wait(denied).finite())
    } else {
        let (content_type, body) = match &settings.refusal_body {
            Some((content_type, body)) => (content_type.clone(), body(&denied)),
            None => (PROBLEM_JSON, build_problem_body(denied, &description)),
        };
        let mut response = build_http_response(StatusCode::TOO_MANY_REQUESTS, content_type, body);
        write_retry_after(denied, response.headers_mut());
        response
    };
    Report::from_denial(description, denied).write(settings.headers, response.headers_mut());
    response
}

fn build_http_response(
    status: StatusCode,
    content_type: HeaderValue,
    body: Bytes,
) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

fn build_problem_body(denied: Denied, description: &DescriptionRef) -> Bytes {
    const START: &str = r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","title":"Too Many Requests","status":429,"violated-policies":["#;
    let format_body = |label: &str| [START, label, "]}"].concat();
    if let DescriptionRef::Interned(description) = *description
        && let Some(entry) = description.get(denied.index())
    {
        return entry.problem_body.get_or_init(|| format_body(&entry.label)).as_str().into();
    }
    let unnamed = if denied.reason == Reason::InFlight { r#""in_flight""# } else { "" };
    format_body(description.get(denied.index()).map_or(unnamed, |entry| &entry.label)).into()
}
