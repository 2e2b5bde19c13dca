//! gRPC's content types and status fields.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const NATIVE_CONTENT_TYPE: &str = "application/grpc";

#[derive(Clone, Copy)]
pub(super) enum Code {
    ResourceExhausted = 8,
    Internal = 13,
    Unavailable = 14,
}

/// The content type of gRPC or gRPC-Web in `headers`, without its suffix.
pub(super) fn find_content_type(headers: &HeaderMap) -> Option<&'static str> {
    let content_type = headers.get(CONTENT_TYPE)?.as_bytes();
    let is_prefix = |prefix: &&str| {
        let start = content_type.get(..prefix.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    };
    ["application/grpc-web-text", "application/grpc-web", NATIVE_CONTENT_TYPE]
        .into_iter()
        .find(is_prefix)
}

/// gRPC-Web encodes its trailers in the body instead.
pub(super) fn has_status_in_trailers(headers: &HeaderMap) -> bool {
    find_content_type(headers) == Some(NATIVE_CONTENT_TYPE)
}

/// The HTTP status that `google.rpc.Code` assigns to the `grpc-status` in `fields`.
pub(super) fn find_http_status(fields: &HeaderMap) -> Option<StatusCode> {
    const STATUS_BY_CODE: [u16; 17] =
        [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
    let code = fields.get(GRPC_STATUS)?.to_str().ok().and_then(|code| code.parse::<usize>().ok());
    StatusCode::from_u16(*code.and_then(|code| STATUS_BY_CODE.get(code)).unwrap_or(&500)).ok()
}

/// A trailers-only response. A 429 would reach a gRPC client as UNAVAILABLE. `message` must need no
/// percent-encoding.
pub(super) fn build_response(
    content_type: &'static str,
    (code, message): (Code, &'static str),
    retry_delay: Option<Duration>,
) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(GRPC_STATUS, (code as u16).into());
    headers.insert("grpc-message", HeaderValue::from_static(message));
    // A signed 32-bit number. A negative one means "do not retry".
    let pushback = retry_delay.map_or(-1, |delay| {
        i32::try_from(delay.as_nanos().div_ceil(1_000_000)).unwrap_or(i32::MAX)
    });
    if retry_delay.is_some() || matches!(code, Code::ResourceExhausted) {
        headers.insert("grpc-retry-pushback-ms", pushback.into());
    }
    if let Some(delay) = retry_delay {
        let details = STANDARD_NO_PAD.encode(encode_status(code, message, delay));
        headers.insert("grpc-status-details-bin", details.try_into().expect("base64 is ASCII"));
    }
    response
}

/// A `google.rpc.Status` whose one detail is a `google.rpc.RetryInfo`.
fn encode_status(code: Code, message: &str, retry_delay: Duration) -> Vec<u8> {
    let duration = Message::default()
        .add_integer(1, retry_delay.as_secs())
        .add_integer(2, retry_delay.subsec_nanos().into());
    let retry_info = Message::default().add_bytes(1, &duration.0);
    let detail = Message::default()
        .add_bytes(1, b"type.googleapis.com/google.rpc.RetryInfo")
        .add_bytes(2, &retry_info.0);
    let status = Message::default().add_integer(1, code as u64).add_bytes(2, message.as_bytes());
    status.add_bytes(3, &detail.0).0
}

/// An encoded protobuf message. Each `field_number` is below 16, so its tag is one byte.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn add_integer(mut self, field_number: u8, value: u64) -> Self {
        self.0.push(field_number << 3);
        self.push_varint(value);
        self
    }

    fn add_bytes(mut self, field_number: u8, value: &[u8]) -> Self {
        const LENGTH_DELIMITED: u8 = 2;
        self.0.push(field_number << 3 | LENGTH_DELIMITED);
        self.push_varint(value.len() as u64);
        self.0.extend_from_slice(value);
        self
    }

    fn push_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}
