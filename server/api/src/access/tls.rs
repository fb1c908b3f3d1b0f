//! TLS for the gRPC port, and the names in clients' certificates.

use std::path::PathBuf;
use std::sync::Arc;

use lakerun_base::{Error, Reason, Result, error};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};
use tokio_rustls::server::TlsStream;
use x509_parser::extensions::GeneralName;

use super::watched::Watched;

/// The keys of `[tls]`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    certificate: PathBuf,
    key: PathBuf,
    pub(super) client_ca: Option<PathBuf>,
    #[serde(default)]
    client_certificate_optional: bool,
}

/// The name in a connection's verified client certificate.
#[derive(Clone)]
pub(crate) struct Certified(pub String);

pub(crate) struct Tls(Arc<Watched<ServerConfig>>);

fn invalid(cause: impl std::fmt::Display) -> Error {
    Reason::InvalidRequest.because(cause)
}

fn certificates(key: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| error!(InvalidRequest, "{key} holds no certificate in PEM form"))
}

/// `files` are the certificate, the key and perhaps the clients' authorities.
fn server_config(files: &[Vec<u8>], optional: bool) -> Result<ServerConfig> {
    #[expect(deprecated, reason = "every other TLS user in the binary is on ring")]
    let provider = Arc::new(crypto::ring::default_provider());
    let mut verifier = WebPkiClientVerifier::no_client_auth();
    if let Some(authorities) = files.get(2) {
        let mut roots = RootCertStore::empty();
        certificates("client_ca", authorities)?.into_iter().try_for_each(|root| roots.add(root)).map_err(invalid)?;
        let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        verifier = if optional { builder.allow_unauthenticated() } else { builder }.build().map_err(invalid)?;
    }
    let key = PrivateKeyDer::from_pem_slice(&files[1]).map_err(|_| invalid("key holds no private key in PEM form"))?;
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(invalid)?.with_client_cert_verifier(verifier);
    let config = builder.with_single_cert(certificates("certificate", &files[0])?, key);
    config.map_err(|cause| invalid(cause).about("the certificate and key do not match"))
}

fn name_in(certificate: &CertificateDer) -> Option<Certified> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let alternatives = certificate.subject_alternative_name().ok()?;
    let alternatives = || alternatives.iter().flat_map(|extension| &extension.value.general_names);
    let uri = alternatives().find_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None });
    let host = alternatives().find_map(|name| if let GeneralName::DNSName(host) = name { Some(*host) } else { None });
    let common = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
    uri.or(common).or(host).map(|name| Certified(name.into()))
}

impl Tls {
    pub(super) fn start(config: TlsConfig) -> Result<Self> {
        let paths = [config.certificate, config.key].into_iter().chain(config.client_ca).collect();
        Watched::start("tls", paths, move |files| server_config(files, config.client_certificate_optional)).map(Self)
    }

    /// `protocols` are those that the port speaks, the preferred one first.
    pub async fn accept(
        &self,
        socket: TcpStream,
        protocols: &[&str],
    ) -> std::io::Result<(TlsStream<TcpStream>, Option<Certified>)> {
        let mut config = ServerConfig::clone(&self.0.get());
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
        let stream = TlsAcceptor::from(Arc::new(config)).accept(socket).await?;
        let name = stream.get_ref().1.peer_certificates().and_then(|chain| name_in(chain.first()?));
        Ok((stream, name))
    }
}
