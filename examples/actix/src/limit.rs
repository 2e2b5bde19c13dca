use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::{Error, HttpResponse, body::BoxBody, http::header, middleware::Next, web::Data};
use std::net::IpAddr;
use tidegate::Keyed;
use tidegate::http::{ClientAddress, Headers};

// App::new().app_data(Data::new(keyed)).wrap(middleware::from_fn(limit))
pub async fn limit(
    clients: Data<Keyed<IpAddr>>,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse, Error> {
    let peer = request.peer_addr().map(|peer| peer.ip());
    let client = ClientAddress::new().find(peer, |name| request.headers().get_all(name));
    let outcome = clients.try_acquire(&client.ok_or(std::io::Error::other("no peer"))?, 1);
    let mut response = match outcome {
        Ok(_) => next.call(request).await?,
        Err(_) => request.into_response(HttpResponse::TooManyRequests()),
    };
    if response.status().is_redirection() {
        return Ok(response);
    }
    for (name, value) in Headers::Ietf.fields([("default", clients.policy())], outcome) {
        response.headers_mut().append(header::HeaderName::from_static(name), value.try_into()?);
    }
    Ok(response)
}
