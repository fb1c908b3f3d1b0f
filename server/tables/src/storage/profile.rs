//! Connection profiles: how to reach the locations under one prefix.

use std::time::Duration;

use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::AzureConfigKey;
use object_store::gcp::GoogleConfigKey;

use super::{Scheme, Uri};
use crate::layout::Properties;
use crate::secret::{is_secret_key, remember};
use crate::{Result, error, fail};

/// Has no `Debug`, since its options hold secrets.
#[derive(Clone)]
pub struct Profile {
    pub name: String,
    pub prefix: Uri,
    /// Keys that mean nothing for this kind of store.
    pub ignored_keys: Vec<String>,
    pub(super) single_writer: bool,
    pub(super) max_retries: usize,
    pub(super) retry_timeout: Duration,
    /// Under `object_store`'s names, apart from `access_token` and `path_style`.
    pub(super) options: Properties,
}

impl Profile {
    /// What applies where no profile does: the environment alone.
    pub(super) fn from_environment(prefix: Uri) -> Self {
        Self {
            name: "environment".into(),
            prefix,
            ignored_keys: vec![],
            single_writer: false,
            max_retries: 5,
            retry_timeout: Duration::from_secs(60),
            options: [("timeout".into(), "60s".into())].into(),
        }
    }

    pub fn new(name: &str, mut keys: Properties) -> Result<Self> {
        let Some(prefix) = keys.remove("prefix") else { fail!(InvalidRequest, "profile {name} has no prefix") };
        let prefix = Uri::parse_given(&prefix).map_err(|error| error.about(format!("profile {name}")))?;
        let mut profile = Self { name: name.into(), ..Self::from_environment(prefix) };
        for (key, value) in &keys {
            let wrong = || error!(InvalidRequest, "profile {name}: {key} has a value of the wrong kind");
            let number = || value.parse::<u32>().map_err(|_| wrong());
            match key.as_str() {
                "single_writer" => profile.single_writer = value.parse().map_err(|_| wrong())?,
                "max_retries" | "fs.s3a.attempts.maximum" => profile.max_retries = number()? as usize,
                "retry_timeout_seconds" => profile.retry_timeout = Duration::from_secs(number()?.into()),
                "timeout_seconds" => drop(profile.options.insert("timeout".into(), format!("{}s", number()?))),
                _ if profile.set(key, value) => {}
                _ => profile.ignored_keys.push(key.clone()),
            }
        }
        // Hadoop's endpoints may have no scheme, and it takes plain HTTP without being told twice.
        if let Some(endpoint) = keys.get("fs.s3a.endpoint") {
            let plain = keys.get("fs.s3a.connection.ssl.enabled").is_some_and(|enabled| enabled == "false");
            let scheme = if endpoint.contains("://") { "" } else { ["https://", "http://"][usize::from(plain)] };
            profile.set_trusted_endpoint(&format!("{scheme}{endpoint}"));
        }
        Ok(profile)
    }

    pub(super) fn set_trusted_endpoint(&mut self, endpoint: &str) {
        self.set("endpoint", endpoint);
        if endpoint.starts_with("http://") {
            self.set("allow_http", "true");
        }
    }

    /// Returns whether the key means anything for this kind of store.
    pub(super) fn set(&mut self, key: &str, value: &str) -> bool {
        if is_secret_key(key) {
            remember(value);
        }
        let account = self.prefix.authority.split_once('@').map(|(_, host)| host.split('.').next().unwrap_or(host));
        // Hadoop ends an Azure key with the account that it is for.
        let for_account = |stem: &str| match key.strip_prefix(stem) {
            Some(rest) => rest.is_empty() || account.is_none_or(|account| rest.split('.').nth(1) == Some(account)),
            None => false,
        };
        let name = match (self.prefix.scheme, key) {
            (Scheme::S3, "fs.s3a.connection.ssl.enabled") => return true,
            (Scheme::S3, "fs.s3a.endpoint") => "endpoint",
            (Scheme::S3, "fs.s3a.endpoint.region") => "region",
            (Scheme::S3, "fs.s3a.access.key") => "access_key_id",
            (Scheme::S3, "fs.s3a.secret.key") => "secret_access_key",
            (Scheme::S3, "fs.s3a.session.token") => "session_token",
            (Scheme::S3, "fs.s3a.path.style.access") => "path_style",
            (Scheme::Gcs, "endpoint" | "fs.gs.storage.root.url") => "base_url",
            (Scheme::Gcs, "key_file" | "fs.gs.auth.service.account.json.keyfile") => "application_credentials",
            (Scheme::Gcs, "google.cloud.auth.service.account.json.keyfile") => "application_credentials",
            (Scheme::Azure, _) if for_account("fs.azure.account.key") => "account_key",
            (Scheme::Azure, _) if for_account("fs.azure.sas.fixed.token") => "sas_token",
            _ => key,
        };
        let known = match (self.prefix.scheme, name) {
            (Scheme::S3, "path_style") | (Scheme::Gcs, "access_token") => true,
            (Scheme::S3, _) => name.parse::<AmazonS3ConfigKey>().is_ok(),
            (Scheme::Gcs, _) => name.parse::<GoogleConfigKey>().is_ok(),
            (Scheme::Azure, _) => name.parse::<AzureConfigKey>().is_ok(),
            (Scheme::Hdfs, _) => ["dfs.", "hadoop.", "fs.defaultFS"].iter().any(|stem| name.starts_with(stem)),
            (Scheme::File, _) => false,
        };
        if known {
            self.options.insert(name.into(), value.into());
        }
        known
    }
}
