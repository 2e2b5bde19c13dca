//! A request as closures see it.

use std::fmt;

use http::request::Parts;
use http::{Extensions, HeaderMap, Method, Request, Uri};

/// A request without its body, for choosing a limit, a key or a cost.
///
#[doc = layer_example!(
    "fn cost(request: RequestHead) -> u64 {",
    "    if request.method == \"POST\" || request.uri.path() == \"/\" { 2 } else { 1 }",
    "}",
    "let layer = RateLimitLayer::new(Limit::from(users).cost(cost));",
    "assert_eq!(send_request(&layer, &[]).await.headers()[\"ratelimit\"], r#\"\"default\";r=0;t=30;a=0;w=30\"#);"
)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RequestHead<'a> {
    /// The method.
    pub method: &'a Method,
    /// The target. For gRPC its path is `/package.Service/Method`.
    pub uri: &'a Uri,
    /// The headers.
    pub headers: &'a HeaderMap,
    /// What the server and earlier layers have added, such as the authenticated user.
    pub extensions: &'a Extensions,
}

impl<'a> From<&'a Parts> for RequestHead<'a> {
    fn from(Parts { method, uri, headers, extensions, .. }: &'a Parts) -> Self {
        Self { method, uri, headers, extensions }
    }
}

impl<'a, B> From<&'a Request<B>> for RequestHead<'a> {
    #[inline]
    fn from(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }
}

impl fmt::Debug for RequestHead<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestHead").field("method", self.method).finish_non_exhaustive()
    }
}
