//! The client as a reqwest-middleware.

mod body;
mod redirect;

use std::sync::Arc;
use std::time::Duration;

use http::Extensions;
use reqwest::{Body, Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{Error, Middleware, Next, Result};

use self::body::ResponseBody;
use self::redirect::RedirectDetector;
use super::call::RequestHead;
use super::upstream::{Upstream, format_authority};

const DEFAULT_UNREAD_TIMEOUT: Duration = Duration::from_secs(5);

/// A request that cannot wait for its turn fails with [`Error::Middleware`], which downcasts to
/// [`Denied`](crate::Denied). One with a streamed body is never retried.
#[async_trait::async_trait]
impl Middleware for Upstream {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let mut url = request.url().clone();
        // reqwest strips the fragment from a response's URL.
        url.set_fragment(None);
        let mut call = self.start_call(RequestHead {
            method: request.method(),
            authority: get_authority(&url),
            path_and_query: (url.path(), url.query()),
            headers: request.headers(),
            options: extensions.get(),
        });
        loop {
            let mut in_flight = call.wait_for_admission().await.map_err(Error::middleware)?;
            let copy = call.may_retry().then(|| request.try_clone()).flatten();
            let detector = match call.is_idempotent {
                true => RedirectDetector::default(),
                false => RedirectDetector::attach(&mut request),
            };
            let (response, was_redirected) =
                detector.observe(next.clone().run(request, extensions)).await;
            let response = response.inspect_err(|_| in_flight.record_transport_error())?;
            let was_redirected = was_redirected || *response.url() != url;
            let redirect = was_redirected.then(|| get_authority(response.url()));

            let (mut head, body) = into_http_response(response).into_parts();
            let mut body = ResponseBody::new(body, Arc::clone(&in_flight.permit));
            let mut classified = call.classify_response(head.status, &head.headers, None);
            if let Some(max_bytes) = classified.requested_body_bytes() {
                let prefix = body.peek_prefix(max_bytes).await;
                classified = call.classify_response(head.status, &head.headers, Some(&prefix));
            }
            let retries =
                call.handle_response(&mut in_flight, &classified, redirect.as_deref()).await;
            let Some(copy) = copy.filter(|_| retries) else {
                body.read_tracker = call.track_response(&in_flight.permit, DEFAULT_UNREAD_TIMEOUT);
                head.extensions.insert(Arc::clone(&in_flight.permit));
                return Ok(http::Response::from_parts(head, Body::wrap(body)).into());
            };
            request = copy;
        }
    }
}

fn get_authority(url: &Url) -> String {
    format_authority(url.host_str(), url.port())
}

/// The conversion drops a response's URL, unless that is among the extensions.
fn into_http_response(response: Response) -> http::Response<Body> {
    let mut builder = http::Response::builder().url(response.url().clone());
    let url_extension = builder.extensions_mut().map(std::mem::take).unwrap_or_default();
    let mut response = http::Response::from(response);
    response.extensions_mut().extend(url_extension);
    response
}
