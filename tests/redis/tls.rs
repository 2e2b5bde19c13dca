//! `rediss://`.

use tempfile::TempDir;
use tidegate::Quotas;
use tidegate::redis::{Outage, Settings};

use crate::block_on;
use crate::rejections::assert_rejected;
use crate::server::{Server, free_port};
use crate::support::{
    count_admitted, count_admitted_concurrently, daily_plan, open_quotas, strict_settings,
};

/// A self-signed certificate, and the arguments that make a server use and require it.
struct Identity {
    certificate: String,
    key: String,
    arguments: String,
    _directory: TempDir,
}

fn generate_identity(name: &str) -> Identity {
    let generated = rcgen::generate_simple_self_signed([name.into()]).unwrap();
    let (certificate, key) = (generated.cert.pem(), generated.signing_key.serialize_pem());
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("both.pem").display().to_string();
    std::fs::write(&file, [&*certificate, &key].concat()).unwrap();
    let arguments =
        format!("--tls-cert-file {file} --tls-key-file {file} --tls-ca-cert-file {file}");
    Identity { certificate, key, arguments, _directory: directory }
}

#[test]
fn both_certificates_are_checked_and_no_provider_is_installed() {
    let (identity, mut port) = (generate_identity("127.0.0.1"), 0);
    let _server = Server::start_with(|| {
        port = free_port();
        format!("--tls-port {port} {}", identity.arguments)
    });
    let anonymous = Settings::new(format!("rediss://127.0.0.1:{port}"))
        .root_certificate(&*identity.certificate);
    let known = anonymous.clone().client_certificate(&*identity.certificate, &*identity.key);
    let quotas = open_quotas(strict_settings(known.clone()), daily_plan(2));
    assert_eq!(count_admitted(&quotas, "key", 3), 2);
    assert_rejected(anonymous, Outage::TlsRejected);
    assert_rejected(known.clone().tls_server_name("other.example"), Outage::TlsRejected);
    let other_root = generate_identity("127.0.0.1").certificate;
    assert_rejected(known.root_certificate(other_root), Outage::TlsRejected);
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

#[test]
fn a_cluster_that_announces_ip_addresses_is_verified_by_its_server_name() {
    let (identity, mut ports) = (generate_identity("cache.example"), Vec::new());
    let _nodes = Server::cluster_with(|| {
        let port = free_port();
        ports.push(port);
        format!("--tls-port {port} --tls-cluster yes --tls-auth-clients no {}", identity.arguments)
    });
    let settings = strict_settings(format!("rediss://127.0.0.1:{}", ports.last().unwrap()))
        .root_certificate(&*identity.certificate)
        .tls_server_name("cache.example");
    let quotas = open_quotas(settings, daily_plan(4));
    assert_eq!(block_on(count_admitted_concurrently(&quotas, 600, 60)), 240);
}

#[test]
fn invalid_tls_settings_are_named() {
    let Identity { certificate, key, .. } = generate_identity("127.0.0.1");
    let trusting = Settings::new("rediss://127.0.0.1:1").root_certificate(&*certificate);
    for (settings, expected) in [
        (trusting.clone().root_certificate("ca.pem"), "root_certificate has no valid PEM"),
        (trusting.clone().client_certificate("a.pem", key), "client_certificate has no valid PEM"),
        (trusting.clone().client_certificate(&*certificate, "a.key"), "private key"),
        (trusting.tls_server_name("a b"), "tls_server_name is \"a b\""),
        (Settings::new("redis://127.0.0.1:1").root_certificate(certificate), "rediss://"),
    ] {
        let message = Quotas::on_redis(daily_plan(1), settings, "").unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
