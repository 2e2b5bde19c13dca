//! tonic over TLS, which records the peer in a different extension for each way of setting it up.

use std::net::IpAddr;
use std::sync::Arc;

use futures_util::StreamExt;
use rcgen::{CertifiedKey, KeyPair};
use tidegate::http::RateLimitLayer;
use tidegate::{Keyed, Rate, TokenBucket};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_health::server::health_reporter;

/// Checks the server that `serve` starts with a layer, a socket and a certificate.
async fn assert_limits_by_peer(
    serve: impl FnOnce(RateLimitLayer, TcpIncoming, CertifiedKey<KeyPair>),
) {
    let clients = Arc::new(Keyed::<IpAddr>::new(TokenBucket::new(Rate::per_hour(1)), 10).unwrap());
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let authority = Certificate::from_pem(identity.cert.pem());
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = incoming.local_addr().unwrap();
    serve(RateLimitLayer::new(clients.clone()), incoming, identity);

    let tls = ClientTlsConfig::new().ca_certificate(authority).domain_name("localhost");
    let endpoint = Endpoint::from_shared(format!("https://{address}")).unwrap();
    let mut client = HealthClient::new(endpoint.tls_config(tls).unwrap().connect().await.unwrap());
    client.check(HealthCheckRequest::default()).await.unwrap();
    let denial = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(denial.code(), Code::ResourceExhausted);
    assert_eq!(clients.available(&address.ip()), 0);
}

#[tokio::test]
async fn with_tonics_tls() {
    assert_limits_by_peer(|layer, incoming, CertifiedKey { cert, signing_key }| {
        let identity = Identity::from_pem(cert.pem(), signing_key.serialize_pem());
        let server = Server::builder().tls_config(ServerTlsConfig::new().identity(identity));
        let server = server.unwrap().layer(layer).add_service(health_reporter().1);
        tokio::spawn(server.serve_with_incoming(incoming));
    })
    .await;
}

#[tokio::test]
async fn with_the_servers_own_acceptor() {
    assert_limits_by_peer(|layer, incoming, CertifiedKey { cert, signing_key }| {
        let key = PrivatePkcs8KeyDer::from(signing_key.serialize_der());
        let config = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()));
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = config.with_single_cert(vec![cert.into()], key.into()).unwrap();
        config.alpn_protocols = vec![b"h2".into()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let streams = incoming.then(move |stream| acceptor.accept(stream.unwrap()));
        let server = Server::builder().layer(layer).add_service(health_reporter().1);
        tokio::spawn(server.serve_with_incoming(streams));
    })
    .await;
}
