//! TLS to a database, with libpq's meanings of `sslmode`.

use std::path::Path;
use std::sync::Arc;

use lakerun_base::{Error, Result, error};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsConnector, rustls};

use super::address::{Address, SslMode};

#[derive(Debug)]
struct Verifier {
    /// `None` takes any certificate.
    chain: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        match chain.verify_server_cert(own, intermediates, name, ocsp, now) {
            // The name is looked at last.
            Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.checks_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, own, signature, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, own, signature, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    error!(Unavailable, "TLS to PostgreSQL failed: {cause}")
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .map_err(|cause| failed(format!("{file:?}: {cause}")))
}

fn config(address: &Address) -> Result<ClientConfig> {
    #[expect(deprecated, reason = "every TLS user in the binary is on ring")]
    let provider = Arc::new(ring::default_provider());
    let mut chain = None;
    if address.root_certificates.is_some() || matches!(address.ssl_mode, SslMode::VerifyCa | SslMode::VerifyFull) {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &address.root_certificates {
            Some(file) => certificates(file)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        chain =
            Some(WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build().map_err(failed)?);
    }
    // Anyone can have a certificate from a public authority, so only its name proves something.
    let checks_name = address.ssl_mode == SslMode::VerifyFull || address.root_certificates.is_none();
    let verifier = Verifier { chain, checks_name, provider: provider.clone() };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(failed)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some((certificate, key)) = address.certificate.as_ref().zip(address.key.as_ref()) else {
        return Ok(builder.with_no_client_auth());
    };
    let key = PrivateKeyDer::from_pem_file(key).map_err(|cause| failed(format!("{key:?}: {cause}")))?;
    builder.with_client_auth_cert(certificates(certificate)?, key).map_err(failed)
}

pub async fn encrypt(address: &Address, socket: TcpStream) -> Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(address.host.clone()).map_err(failed)?;
    TlsConnector::from(Arc::new(config(address)?)).connect(name, socket).await.map_err(failed)
}
