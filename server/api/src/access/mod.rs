//! Finds the principal behind each call, as a layer over every service on the port.

mod connection;
mod jwt;
mod tls;
mod tokens;
mod watched;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use lakerun_base::{Result, error, fail};
use lakerun_runs::{Caller, Grants};
use serde::Deserialize;
use tower::{Service, ServiceExt};

pub(crate) use self::connection::Connection;
use self::jwt::{Jwt, JwtConfig};
pub use self::tls::TlsConfig;
pub(crate) use self::tls::{Certified, Tls};
use self::tokens::Tokens;
use self::watched::Watched;
use crate::status::status;

/// The keys of `[auth]`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    tokens_file: Option<PathBuf>,
    jwt: Option<JwtConfig>,
}

/// The default lets everyone do everything.
#[derive(Clone, Default)]
pub struct AccessConfig {
    pub tls: Option<TlsConfig>,
    pub auth: Option<AuthConfig>,
    pub principals: BTreeMap<String, Arc<Grants>>,
    /// If set, it is the only token, and whoever has it may do everything.
    pub owner_token: Option<String>,
}

impl AccessConfig {
    pub fn authenticates(&self) -> bool {
        self.owner_token.is_some()
            || self.auth.is_some()
            || self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some())
    }
}

pub(crate) struct Access {
    pub tls: Option<Tls>,
    tokens: Option<Arc<Watched<Tokens>>>,
    jwt: Option<Jwt>,
    owner: Option<Tokens>,
    principals: BTreeMap<String, Arc<Grants>>,
    /// Set if there is no authentication.
    anyone: Option<Caller>,
}

impl Access {
    pub fn new(config: AccessConfig) -> Result<Self> {
        let anyone = (!config.authenticates()).then(Caller::anyone);
        if anyone.is_some() && !config.principals.is_empty() {
            fail!(InvalidRequest, "[principals] would have no effect without [auth] or tls.client_ca");
        }
        if config.auth.as_ref().is_some_and(|auth| auth.tokens_file.is_none() && auth.jwt.is_none()) {
            fail!(InvalidRequest, "[auth] needs tokens_file or jwt");
        }
        let AuthConfig { tokens_file, jwt } = config.auth.unwrap_or_default();
        let tokens = |file| Watched::start("auth.tokens_file", vec![file], |files| Tokens::parse(&files[0]));
        let owner = config.owner_token.map(|token| Tokens::parse(format!("owner {token}").as_bytes()));
        let owner = owner
            .transpose()
            .map_err(|_| error!(InvalidRequest, "the token must be one word of at least 16 ASCII characters"))?;
        Ok(Self {
            owner,
            tls: config.tls.map(Tls::start).transpose()?,
            tokens: tokens_file.map(tokens).transpose()?,
            jwt: jwt.map(Jwt::new).transpose()?,
            principals: config.principals,
            anyone,
        })
    }

    pub fn authenticates(&self) -> bool {
        self.anyone.is_none()
    }

    async fn bearer(&self, token: &Result<String, ()>) -> Result<String> {
        let Ok(token) = token else {
            fail!(Unauthenticated, "the authorization header is not of the form \"Bearer TOKEN\"");
        };
        if let Some(owner) = &self.owner {
            return owner.principal(token).ok_or_else(|| error!(Unauthenticated, "the token is not known"));
        }
        match (self.tokens.as_ref().and_then(|tokens| tokens.get().principal(token)), &self.jwt) {
            (Some(name), _) => Ok(name),
            (None, Some(jwt)) => jwt.principal(token).await,
            (None, None) => fail!(Unauthenticated, "the token is not known"),
        }
    }

    /// Refuses a token that is not `name`'s. An empty name stands for any.
    pub async fn check_login(&self, name: &str, token: &str) -> Result<()> {
        if self.authenticates() && ![self.bearer(&Ok(token.into())).await?.as_str(), ""].contains(&name) {
            fail!(Unauthenticated, "the token is not known");
        }
        Ok(())
    }

    pub async fn identify(&self, request: &http::request::Parts) -> Result<(Caller, Connection)> {
        let connection = Connection::of(&request.headers)?;
        if let Some(anyone) = &self.anyone {
            return Ok((anyone.clone(), connection));
        }
        let name = match (&connection.token, request.extensions.get()) {
            (Some(token), _) => self.bearer(token).await?,
            (None, Some(Certified(name))) => name.clone(),
            (None, None) => return Err(error!(Unauthenticated, "the call has no token or client certificate")),
        };
        if self.owner.is_some() {
            return Ok((Caller::anyone(), connection));
        }
        let grants = self.principals.get(&name).or(self.principals.get("*"));
        Ok((Caller::new(&name, grants.cloned().unwrap_or_default()), connection))
    }
}

/// Passes a request on with its [`Caller`] and [`Connection`] among its extensions, or refuses it unread.
#[derive(Clone)]
pub(crate) struct Authenticate<S> {
    pub access: Arc<Access>,
    pub inner: S,
}

impl<S, B> Service<http::Request<B>> for Authenticate<S>
where
    S: Service<http::Request<B>, Response = http::Response<tonic::body::Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = S::Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<S::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let Self { access, inner } = self.clone();
        let (mut head, body) = request.into_parts();
        Box::pin(async move {
            match access.identify(&head).await {
                Ok(identity) => drop(head.extensions.insert(identity)),
                Err(error) => return Ok(status(error).into_http()),
            }
            inner.oneshot(http::Request::from_parts(head, body)).await
        })
    }
}
