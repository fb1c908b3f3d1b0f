//! JWTs, checked against a key set.

use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use lakerun_tables::secret::redact;
use lakerun_tables::{Error, Reason, Result, error, fail};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

const FETCH_AT_MOST_EVERY: Duration = Duration::from_secs(5);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_KEY_SET_BYTES: usize = 1 << 20;
const CLOCK_SKEW_SECONDS: u64 = 60;

/// The keys of `[auth.jwt]`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct JwtConfig {
    jwks: String,
    issuer: String,
    audience: String,
    principal_claim: Option<String>,
    refresh_seconds: Option<u64>,
}

struct Key {
    id: Option<String>,
    key: DecodingKey,
}

pub(super) struct Jwt {
    config: JwtConfig,
    /// `None` if the key set is a file.
    http: Option<reqwest::Client>,
    /// The last good key set, or why there has been none.
    keys: parking_lot::Mutex<Result<Arc<Vec<Key>>>>,
    /// When a fetch last ended. Held during a fetch.
    fetched: tokio::sync::Mutex<Option<Instant>>,
}

fn is_loopback(url: &reqwest::Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Keys of other kinds are passed over, so that a provider's new kind of key locks nobody out.
fn parse_keys(content: &[u8]) -> Result<Vec<Key>> {
    let set: Value = serde_json::from_slice(content).unwrap_or_default();
    let Some(listed) = set["keys"].as_array() else { fail!(Unavailable, "it is not a JSON key set") };
    let usable = |json: &Value| {
        let jwk = Jwk::deserialize(json).ok()?;
        let signs = jwk.common.public_key_use.as_ref().is_none_or(|usage| *usage == PublicKeyUse::Signature);
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        (signs && !matches!(jwk.algorithm, AlgorithmParameters::OctetKey(_)))
            .then_some(Key { id: jwk.common.key_id, key })
    };
    Ok(listed.iter().filter_map(usable).collect())
}

impl Jwt {
    /// Makes no request.
    pub fn new(config: JwtConfig) -> Result<Self> {
        let mut http = None;
        if config.jwks.contains("://") {
            let is_safe = |url: reqwest::Url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(&url));
            if !config.jwks.parse().is_ok_and(is_safe) {
                fail!(InvalidRequest, "auth.jwt.jwks must be an https URL, an http URL on loopback, or a file");
            }
            let builder =
                reqwest::Client::builder().timeout(FETCH_TIMEOUT).https_only(config.jwks.starts_with("https"));
            let redirects = reqwest::redirect::Policy::limited(if config.jwks.starts_with("https") { 5 } else { 0 });
            http = Some(builder.redirect(redirects).build().map_err(Error::internal)?);
        }
        let keys = Err(error!(Unavailable, "the key set has not been fetched"));
        Ok(Self { config, http, keys: keys.into(), fetched: <_>::default() })
    }

    async fn fetch(&self) -> Result<Vec<Key>> {
        let unavailable = |cause: &dyn std::fmt::Display| Reason::Unavailable.because(redact(cause));
        let Some(http) = &self.http else {
            return parse_keys(&tokio::fs::read(&self.config.jwks).await.map_err(|cause| unavailable(&cause))?);
        };
        let reply = http.get(&self.config.jwks).send().await.and_then(reqwest::Response::error_for_status);
        let (mut reply, mut content) = (reply.map_err(|cause| unavailable(&cause.without_url()))?, Vec::new());
        while let Some(chunk) = reply.chunk().await.map_err(|cause| unavailable(&cause.without_url()))? {
            content.extend_from_slice(&chunk);
            if content.len() > MAX_KEY_SET_BYTES {
                fail!(Unavailable, "it is over {MAX_KEY_SET_BYTES} bytes");
            }
        }
        parse_keys(&content)
    }

    /// A caller whose key is known does not wait for another's fetch.
    async fn keys(&self, wanted: Option<&String>) -> Result<Arc<Vec<Key>>> {
        let has_key = |keys: &Arc<Vec<Key>>| keys.iter().any(|key| wanted.is_none() || key.id.as_ref() == wanted);
        let known = self.keys.lock().as_ref().is_ok_and(has_key);
        let usual = Duration::from_secs(self.config.refresh_seconds.unwrap_or(300));
        let (turn, period) = match known {
            true => (self.fetched.try_lock().ok(), usual),
            false => (Some(self.fetched.lock().await), usual.min(FETCH_AT_MOST_EVERY)),
        };
        if let Some(mut fetched) = turn.filter(|fetched| fetched.is_none_or(|moment| moment.elapsed() >= period)) {
            // Noted before too, so that callers who leave cannot cause a flood of fetches.
            *fetched = Some(Instant::now());
            let fresh = self.fetch().await.map(Arc::new).map_err(|error| error.about("auth.jwt.jwks"));
            *fetched = Some(Instant::now());
            let mut keys = self.keys.lock();
            if let Err(error) = &fresh {
                tracing::warn!(%error, "the key set was not fetched");
            }
            if fresh.is_ok() || keys.is_err() {
                *keys = fresh;
            }
        }
        self.keys.lock().clone()
    }

    pub async fn principal(&self, token: &str) -> Result<String> {
        let Ok(header) = jsonwebtoken::decode_header(token) else {
            fail!(Unauthenticated, "the token is not known, and is not a signed JWT");
        };
        if matches!(header.alg, Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512) {
            fail!(Unauthenticated, "a JWT signed with a shared secret is not accepted");
        }
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&self.config.issuer]);
        validation.set_audience(&[&self.config.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        (validation.leeway, validation.validate_nbf) = (CLOCK_SKEW_SECONDS, true);

        let mut refusal = error!(Unauthenticated, "the JWT's key is not in the key set");
        let keys = self.keys(header.kid.as_ref()).await?;
        for Key { key, .. } in keys.iter().filter(|key| header.kid.is_none() || key.id == header.kid) {
            match jsonwebtoken::decode::<Value>(token, key, &validation) {
                Ok(verified) => {
                    let claim = self.config.principal_claim.as_deref().unwrap_or("sub");
                    let name = verified.claims[claim].as_str().filter(|name| !name.is_empty());
                    return name.map(Into::into).ok_or_else(|| error!(Unauthenticated, "the JWT has no claim {claim}"));
                }
                Err(cause) => refusal = error!(Unauthenticated, "the JWT is not valid: {cause}"),
            }
        }
        Err(refusal)
    }
}
