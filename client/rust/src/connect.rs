//! Reaching a server.

use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::{Client, Error, Retry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Has no `Debug`, since it holds secrets. Certificates and keys are in PEM form.
#[derive(Clone, Default)]
pub struct Credentials {
    token: Option<String>,
    authorities: Option<Certificate>,
    identity: Option<Identity>,
}

impl Credentials {
    pub fn with_token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Trusts these in place of the system's.
    pub fn with_authorities(self, certificates: &[u8]) -> Self {
        Self { authorities: Some(Certificate::from_pem(certificates)), ..self }
    }

    pub fn with_certificate(self, certificate: &[u8], key: &[u8]) -> Self {
        Self { identity: Some(Identity::from_pem(certificate, key)), ..self }
    }
}

#[derive(Clone)]
pub(crate) struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// A channel whose calls carry the token.
pub(crate) type Line = InterceptedService<Channel, Bearer>;

fn bearer(token: String) -> Result<AsciiMetadataValue, Error> {
    let header = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()));
    let mut header = header.map_err(|_| Error::Credentials("the token has a character that no header can hold"))?;
    header.set_sensitive(true);
    Ok(header)
}

impl Client {
    /// Takes `grpc://host:port`, `grpc+tls://host:port`, their `http` and `https` forms, or `host:port`.
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Self::connect_with(address, Credentials::default()).await
    }

    pub async fn connect_with(address: &str, credentials: Credentials) -> Result<Self, Error> {
        let Credentials { token, authorities, identity } = credentials;
        let url = match address.split_once("://") {
            None => format!("http://{address}"),
            Some(("grpc" | "grpc+tcp" | "http", rest)) => format!("http://{rest}"),
            Some(("grpc+tls" | "https", rest)) => format!("https://{rest}"),
            Some(_) => return Err(Error::Address(address.into())),
        };
        let unreachable = |source| Error::Connect { address: address.into(), source };
        let secure = url.starts_with("https");
        let mut endpoint = Endpoint::from_shared(url).map_err(|_| Error::Address(address.into()))?;
        if secure {
            let tls = match authorities {
                Some(authorities) => ClientTlsConfig::new().ca_certificate(authorities),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            endpoint =
                endpoint.tls_config(identity.into_iter().fold(tls, ClientTlsConfig::identity)).map_err(unreachable)?;
        } else if authorities.is_some() || identity.is_some() {
            return Err(Error::Credentials("certificates need an address that starts with grpc+tls://"));
        }
        let bearer = Bearer(token.map(bearer).transpose()?);
        let channel = endpoint.connect_timeout(CONNECT_TIMEOUT).connect().await.map_err(unreachable)?;
        Ok(Self { channel: Line::new(channel, bearer), retry: Retry::default() })
    }

    /// Uses a channel that the caller has set up.
    pub fn over(channel: Channel) -> Self {
        Self { channel: Line::new(channel, Bearer(None)), retry: Retry::default() }
    }
}
