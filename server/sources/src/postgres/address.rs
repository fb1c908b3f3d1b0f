//! A database's URL, as libpq reads it. No error shows any of it.

use std::path::PathBuf;

use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, error, fail};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

#[derive(Clone, Copy, PartialEq)]
pub enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    /// Or the folder of a Unix socket.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub database: String,
    /// What the database shows as the name of each connection.
    pub application: String,
    pub ssl_mode: SslMode,
    pub root_certificates: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

fn ssl_mode(name: &str) -> Result<SslMode> {
    Ok(match name {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" => SslMode::Require,
        "verify-ca" => SslMode::VerifyCa,
        "verify-full" => SslMode::VerifyFull,
        _ => fail!(InvalidRequest, "sslmode is disable, prefer, require, verify-ca or verify-full"),
    })
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let malformed = || error!(InvalidRequest, "the URL is not like postgres://USER:PASSWORD@HOST:PORT/DATABASE");
        // libpq allows a user with no host.
        let url = Url::parse(&text).or_else(|_| Url::parse(&text.replacen("@/", "@localhost/", 1)));
        let url = url.ok().filter(|url| ["postgres", "postgresql"].contains(&url.scheme())).ok_or_else(malformed)?;
        let mut address = Self {
            host: decoded(url.host_str().unwrap_or("localhost").trim_matches(['[', ']'])),
            port: url.port().unwrap_or(5432),
            user: decoded(url.username()),
            password: url.password().map(decoded).unwrap_or_default(),
            database: decoded(url.path().trim_start_matches('/')),
            application: "lakerun".into(),
            ssl_mode: SslMode::Prefer,
            root_certificates: None,
            certificate: None,
            key: None,
        };
        for (key, value) in url.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('=')) {
            let value = decoded(value);
            match key {
                "host" => address.host = value,
                "port" => address.port = value.parse().map_err(|_| malformed())?,
                "user" => address.user = value,
                "password" => address.password = value,
                "dbname" => address.database = value,
                "sslmode" => address.ssl_mode = ssl_mode(&value)?,
                "sslrootcert" => address.root_certificates = (value != "system").then(|| value.into()),
                "sslcert" => address.certificate = Some(value.into()),
                "sslkey" => address.key = Some(value.into()),
                "application_name" | "connect_timeout" => {}
                other => fail!(InvalidRequest, "the URL's parameter {} is not supported", quoted(other)),
            }
        }
        if address.user.is_empty() || [&address.user, &address.database].iter().any(|name| name.contains('\0')) {
            return Err(malformed());
        } else if address.certificate.is_some() != address.key.is_some() {
            fail!(InvalidRequest, "sslcert and sslkey go together");
        }
        Ok(address)
    }
}
