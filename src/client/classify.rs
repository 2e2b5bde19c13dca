//! Classifies a response as accepted, throttled or failed.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::headers::Report;

/// What GitHub's documentation requires after a secondary limit's denial that gives no time.
const GITHUB_PAUSE: Duration = Duration::from_mins(1);
const GITHUB_MAX_BODY_BYTES: usize = 1_024;

/// AWS gives no time with a throttling error.
const AWS_PAUSE: Duration = Duration::from_secs(1);
const AWS_THROTTLING_CODES: [&str; 9] = [
    "EC2ThrottledException",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
];

/// What a response means for the rate and for retries; see
/// [`Upstream::classify_response`](super::Upstream::classify_response) for an example.
///
/// A request is *idempotent* if its method is, or if it has an `Idempotency-Key` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResponseClass {
    /// The upstream admitted the request, whatever the result. The response is returned.
    Accepted,
    /// The upstream denied the request without processing it. It counts as a denial, and is retried.
    Throttled,
    /// As `Throttled`, and the key pauses for this duration in place of any `Retry-After`.
    ThrottledFor(Duration),
    /// The upstream is overloaded, and may have processed the request. It counts as a denial, and
    /// is retried if the request is idempotent.
    Unavailable,
    /// A fault that is unrelated to the rate. It is retried if the request is idempotent.
    Transient,
    /// A failure that no retry can fix. The response is returned, and affects no other request.
    Permanent,
    /// The class depends on the body. The classifier is called again with up to this many bytes.
    ReadBody(usize),
}

/// The parts of a response that a classifier receives; see
/// [`Upstream::classify_response`](super::Upstream::classify_response) for an example.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ResponseInfo<'a> {
    /// The status code.
    pub status: StatusCode,
    /// The response headers.
    pub headers: &'a HeaderMap,
    /// The start of the body. It is `None` until [`ResponseClass::ReadBody`] requests it.
    pub body: Option<&'a [u8]>,
}

impl ResponseInfo<'_> {
    /// Whether [`body`](Self::body) is present and contains `pattern`.
    pub fn body_contains(&self, pattern: &str) -> bool {
        self.body.is_some_and(|body| String::from_utf8_lossy(body).contains(pattern))
    }

    fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }

    /// Whether the upstream forbids a retry, as OpenAI and Anthropic can.
    pub(super) fn forbids_retry(&self) -> bool {
        self.get_header("x-should-retry").is_some_and(|value| value.eq_ignore_ascii_case("false"))
    }

    /// The header's value may be `namespace#Code:detail`.
    fn is_aws_throttling(&self) -> bool {
        let error_type = self.get_header("x-amzn-errortype");
        let code = error_type.and_then(|value| value.split(':').next()?.rsplit('#').next());
        code.is_some_and(|code| AWS_THROTTLING_CODES.contains(&code))
    }

    /// `RESOURCE_EXHAUSTED` without a pushback can also mean that a message is too large, and a
    /// negative pushback forbids a retry.
    fn is_grpc_throttling(&self) -> bool {
        let pushback = self.get_header("grpc-retry-pushback-ms");
        self.get_header("grpc-status") == Some("8")
            && pushback.is_some_and(|value| value.parse::<u32>().is_ok())
    }
}

pub(super) fn classify_by_default(response: &ResponseInfo, report: &Report) -> ResponseClass {
    let is_github = response.headers.contains_key("x-github-request-id");
    let has_delay = report.retry_after.is_some() || report.is_exhausted();
    match response.status.as_u16() {
        403 | 429 if has_delay => ResponseClass::Throttled,
        429 if is_github => ResponseClass::ThrottledFor(GITHUB_PAUSE),
        // Only the message distinguishes GitHub's secondary limit from a missing permission.
        403 if is_github && response.body.is_none() => {
            ResponseClass::ReadBody(GITHUB_MAX_BODY_BYTES)
        }
        403 if is_github && response.body_contains("secondary rate limit") => {
            ResponseClass::ThrottledFor(GITHUB_PAUSE)
        }
        // 529 is Anthropic's rejection of a request under overload.
        429 | 529 => ResponseClass::Throttled,
        400.. if response.is_aws_throttling() && has_delay => ResponseClass::Throttled,
        400.. if response.is_aws_throttling() => ResponseClass::ThrottledFor(AWS_PAUSE),
        // nginx denies with 503, but a proxy also sends it after the origin has processed a request.
        503 => ResponseClass::Unavailable,
        200 if response.is_grpc_throttling() => ResponseClass::Throttled,
        _ => ResponseClass::Accepted,
    }
}
