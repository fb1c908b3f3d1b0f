//! Makes the store for a location, from its profile and the environment.

use std::collections::HashMap;
use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::{ObjectStore, RetryConfig, StaticCredentialProvider};
use parking_lot::Mutex;

use super::local::Local;
use super::object::Remote;
use super::vended::Vended;
use super::{Profile, Resolver, Scheme, Store, Uri};
use crate::secret::{is_secret_key, redact, remember};
use crate::stand_in::StandIn;
use crate::{Error, Result, error};

/// Buckets whose clients are kept. Past this, all are made anew.
const MAX_CACHED: usize = 1024;

pub struct Stores {
    profiles: Vec<Profile>,
    stand_in: Option<Arc<dyn StandIn>>,
    made: Mutex<HashMap<String, Arc<dyn Store>>>,
}

impl Stores {
    pub fn new(profiles: Vec<Profile>, stand_in: Option<Arc<dyn StandIn>>) -> Self {
        let cloud = |key: &str| ["AWS_", "AZURE_", "GOOGLE_"].iter().any(|stem| key.starts_with(stem));
        let is_path = |value: &str| std::path::Path::new(value).is_file();
        environment().filter(|(k, v)| cloud(k) && is_secret_key(k) && !is_path(v)).for_each(|(_, v)| remember(&v));
        Self { profiles, stand_in, made: Mutex::default() }
    }

    /// The profile with the longest prefix that holds `uri`.
    pub(crate) fn profile_for(&self, uri: &Uri) -> Profile {
        let matching = self.profiles.iter().filter(|profile| profile.prefix.contains(uri));
        let best = matching.max_by_key(|profile| (profile.prefix.path.len(), profile.prefix.authority.len()));
        best.cloned().unwrap_or_else(|| Profile::from_environment(uri.clone()))
    }
}

impl Resolver for Stores {
    fn store(&self, uri: &Uri) -> Result<Arc<dyn Store>> {
        if uri.scheme == Scheme::File {
            return Ok(Arc::new(Local));
        }
        let profile = self.profile_for(uri);
        let key = format!("{:?} {} {}", uri.scheme, uri.authority, profile.name);
        let mut made = self.made.lock();
        if let Some(store) = made.get(&key) {
            return Ok(store.clone());
        }
        if made.len() >= MAX_CACHED {
            made.clear();
        }
        Ok(made.entry(key).or_insert(self.connect(uri, &profile, None)?).clone())
    }
}

impl Stores {
    pub(super) fn connect(&self, uri: &Uri, profile: &Profile, vended: Option<Vended>) -> Result<Arc<dyn Store>> {
        let client = |max_retries| {
            if let Some(stand_in) = &self.stand_in {
                return Ok(stand_in.bucket());
            }
            let retry = RetryConfig { max_retries, retry_timeout: profile.retry_timeout, ..RetryConfig::default() };
            let made = match uri.scheme {
                Scheme::S3 => s3(uri, profile, retry, vended.clone()),
                Scheme::Gcs => gcs(uri, profile, retry, vended.clone()),
                Scheme::Azure => azure(uri, profile, retry, vended.clone()),
                Scheme::Hdfs => hdfs(uri, profile),
                Scheme::File => return Err(Error::internal("local disk needs no client")),
            };
            made.map_err(|cause| {
                error!(RequestRefused, "{uri} cannot be reached with profile {}: {}", profile.name, redact(cause))
            })
        };
        let retrying = client(profile.max_retries)?;
        let once = if uri.scheme == Scheme::Hdfs { retrying.clone() } else { client(0)? };
        Ok(Arc::new(Remote {
            retrying,
            once,
            single_writer: profile.single_writer,
            honours_conditions: <_>::default(),
        }))
    }
}

type Made = object_store::Result<Arc<dyn ObjectStore>>;

fn environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(key, value)| Some((key.into_string().ok()?, value.into_string().ok()?)))
}

/// The environment's settings, then the profile's. Credentials come from only one of the two.
fn settings<K: std::str::FromStr>(profile: &Profile, stem: &str, is_credential: fn(&K) -> bool) -> Vec<(K, String)> {
    let own: Vec<(K, _)> =
        profile.options.iter().filter_map(|(key, value)| Some((key.parse().ok()?, value.clone()))).collect();
    let has_credentials = own.iter().any(|(key, _)| is_credential(key));
    let inherited = environment().filter(|(key, _)| key.starts_with(stem));
    let inherited = inherited.filter_map(|(key, value)| Some((key.to_lowercase().parse().ok()?, value)));
    inherited.filter(|(key, _)| !(has_credentials && is_credential(key))).chain(own).collect()
}

fn s3(uri: &Uri, profile: &Profile, retry: RetryConfig, vended: Option<Vended>) -> Made {
    use AmazonS3ConfigKey::*;
    let mut builder = AmazonS3Builder::new();
    for (key, value) in settings(profile, "AWS_", |key| matches!(key, AccessKeyId | SecretAccessKey | Token)) {
        builder = builder.with_config(key, value);
    }
    if let Some(path_style) = profile.options.get("path_style") {
        let endpoint = builder.get_config_value(&Endpoint).filter(|_| path_style == "false");
        // `object_store` wants the bucket in a virtual-hosted endpoint.
        if let Some((scheme, host)) = endpoint.as_ref().and_then(|endpoint| endpoint.split_once("://")) {
            builder = builder.with_endpoint(format!("{scheme}://{}.{host}", uri.authority));
        }
        builder = builder.with_virtual_hosted_style_request(path_style == "false");
    }
    if let Some(vended) = vended {
        builder = builder.with_credentials(vended.aws());
    }
    Ok(Arc::new(builder.with_bucket_name(&uri.authority).with_retry(retry).build()?))
}

fn gcs(uri: &Uri, profile: &Profile, retry: RetryConfig, vended: Option<Vended>) -> Made {
    use object_store::gcp::GoogleConfigKey::*;
    let mut builder = GoogleCloudStorageBuilder::new();
    let is_credential = |key: &_| matches!(key, ServiceAccount | ServiceAccountKey | ApplicationCredentials);
    for (key, value) in settings(profile, "GOOGLE_", is_credential) {
        builder = match key {
            BaseUrl => builder.with_base_url(value.trim_end_matches('/')),
            key => builder.with_config(key, value),
        };
    }
    if let Some(vended) = vended {
        builder = builder.with_credentials(vended.gcp());
    } else if let Some(token) = profile.options.get("access_token") {
        let credential = GcpCredential { bearer: token.clone() };
        builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)));
    }
    Ok(Arc::new(builder.with_bucket_name(&uri.authority).with_retry(retry).build()?))
}

fn azure(uri: &Uri, profile: &Profile, retry: RetryConfig, vended: Option<Vended>) -> Made {
    use AzureConfigKey::*;
    let mut builder = MicrosoftAzureBuilder::new();
    let is_credential = |key: &_| matches!(key, AccessKey | SasKey | Token | ClientSecret | FederatedTokenFile);
    for (key, value) in settings(profile, "AZURE_", is_credential) {
        builder = builder.with_config(key, value);
    }
    if let Some(vended) = vended {
        builder = builder.with_credentials(vended.azure());
    }
    // This takes only Microsoft's own hosts, so a client's URL cannot send our credentials elsewhere.
    Ok(Arc::new(builder.with_url(format!("abfss://{}", uri.authority)).with_retry(retry).build()?))
}

fn hdfs(uri: &Uri, profile: &Profile) -> Made {
    let builder = hdfs_native_object_store::HdfsObjectStoreBuilder::new();
    let builder =
        if uri.authority.is_empty() { builder } else { builder.with_url(format!("hdfs://{}", uri.authority)) };
    Ok(Arc::new(builder.with_config(profile.options.clone()).build()?))
}
