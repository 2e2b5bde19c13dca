//! TLS for `rediss://`. redis-rs builds its own rustls configuration from the process-wide crypto
//! provider and cannot set a server name, so the handshake is done here.

use std::io;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::error::ConfigError;

/// Certificates and keys are in PEM.
#[derive(Clone, Default, PartialEq)]
pub(super) struct TlsOptions {
    pub root_certificate: Option<Vec<u8>>,
    /// The certificate chain, then its private key.
    pub client_certificate: Option<(Vec<u8>, Vec<u8>)>,
    pub server_name: Option<String>,
}

#[derive(Clone)]
pub(super) struct TlsClient {
    connector: TlsConnector,
    server_name: Option<ServerName<'static>>,
}

fn parse_certificates(
    setting: &str,
    pem: &[u8],
) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    certificates.ok().filter(|certificates| !certificates.is_empty()).ok_or_else(|| {
        ConfigError::new(format_args!(
            "{setting} has no valid PEM certificate; pass the file's contents, not its path"
        ))
    })
}

fn load_roots(pem: Option<&[u8]>) -> Result<RootCertStore, ConfigError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match pem {
        Some(pem) => parse_certificates("root_certificate", pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(ConfigError::new(
            "no usable root certificate for rediss://; install the system's, or set root_certificate",
        ));
    }
    Ok(roots)
}

impl TlsClient {
    pub fn new(options: &TlsOptions) -> Result<Self, ConfigError> {
        #[allow(deprecated, reason = "ring builds anywhere, and a program can install another")]
        let provider = CryptoProvider::get_default()
            .map_or_else(|| Arc::new(ring::default_provider()), Arc::clone);
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(ConfigError::new)?
            .with_root_certificates(load_roots(options.root_certificate.as_deref())?);
        let config = match &options.client_certificate {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                let chain = parse_certificates("client_certificate", chain)?;
                let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
                    ConfigError::new("client_certificate has no valid PEM private key")
                })?;
                let config = builder.with_client_auth_cert(chain, key);
                config.map_err(|error| {
                    ConfigError::new(format_args!("client_certificate: {error}"))
                })?
            }
        };
        let parse_name = |name: &String| {
            ServerName::try_from(name.clone()).map_err(|_| {
                ConfigError::new(format_args!(
                    "tls_server_name is {name:?}, but must be a DNS name or an IP address"
                ))
            })
        };
        let server_name = options.server_name.as_ref().map(parse_name).transpose()?;
        Ok(Self { connector: Arc::new(config).into(), server_name })
    }

    pub async fn connect(&self, host: &str, port: u16) -> io::Result<TlsStream<TcpStream>> {
        let server_name = match &self.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
        };
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        self.connector.connect(server_name, stream).await
    }
}
