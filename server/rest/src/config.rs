//! A REST catalog's configuration, and the presets that fill it in for known services.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use lakerun_base::secret::{Secret, is_secret_key, remember};
use lakerun_base::{Properties, Result, error, fail};
use lakerun_storage::{AwsSigner, catalog_properties};
use serde::Deserialize;

use crate::auth::Auth;
use crate::google::{Google, Wanted};
use crate::path::escape;
use crate::service::Service;

const PRESETS: &str = "polaris, nessie, biglake, glue, s3tables and unity";
const UNITY_API: &str = "/api/2.1/unity-catalog";
const BIGLAKE_URI: &str = "https://biglake.googleapis.com/iceberg/v1/restcatalog";

/// Where Unity Catalog's own API is.
pub(crate) struct Unity {
    /// Ends with `unity-catalog`.
    pub api: String,
    pub catalog: String,
}

/// The keys of a `[catalogs.NAME]` table. Has no `Debug`, since headers and properties may hold secrets.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RestConfig {
    /// `rest`, one of [`PRESETS`], or `hadoop` or `ledger`, which read only `warehouse`.
    #[serde(rename = "type")]
    pub kind: String,
    pub uri: Option<String>,
    pub warehouse: Option<String>,
    pub token: Option<Secret>,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub oauth_uri: Option<String>,
    pub scope: Option<String>,
    pub resource: Option<String>,
    pub vended_credentials: Option<bool>,
    pub remote_signing: Option<bool>,
    pub stage_create: Option<bool>,
    pub table_location: Option<String>,
    pub timeout_seconds: Option<u64>,
    pub headers: BTreeMap<String, String>,
    pub properties: Properties,
    /// Polaris and Unity.
    pub catalog: Option<String>,
    /// Nessie.
    pub branch: Option<String>,
    pub auth: Option<String>,
    pub audience: Option<String>,
    /// Google.
    pub key_file: Option<PathBuf>,
    pub project: Option<String>,
    /// Google and AWS.
    pub region: Option<String>,
    /// AWS.
    pub signing_name: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<Secret>,
    pub session_token: Option<Secret>,
    pub role_arn: Option<String>,
}

pub(crate) struct Connection {
    pub uri: String,
    pub warehouse: Option<String>,
    pub auth: Auth,
    pub headers: BTreeMap<String, String>,
    pub properties: Properties,
    pub timeout: Duration,
    pub service: Service,
    pub unity: Option<Unity>,
    /// For a catalog that names none itself.
    pub prefix: String,
}

impl RestConfig {
    fn needs<'a>(&self, key: &str, value: &'a Option<String>) -> Result<&'a str> {
        value.as_deref().ok_or_else(|| error!(InvalidRequest, "a catalog of type {} needs `{key}`", self.kind))
    }

    /// Whether lakerun itself keeps the catalog, with no service to ask.
    pub fn is_own(&self) -> bool {
        matches!(self.kind.as_str(), "hadoop" | "ledger")
    }

    /// Names each key that has no effect. No warning shows a value.
    pub fn warnings(&self, name: &str) -> Vec<String> {
        let kind = self.kind.as_str();
        let is_rest = !self.is_own();
        let is_openid = is_rest && self.auth.as_deref() == Some("google_openid");
        let is_signed = is_rest && self.is_signed();
        let has_catalog_key = matches!(kind, "polaris" | "unity");
        let logs_in = is_rest && !is_signed && matches!(self.auth.as_deref(), None | Some("oauth"));
        let is_oauth = logs_in && self.client_id.is_some();
        let names_branch = self.uri.as_ref().is_some_and(|uri| uri.trim_end_matches('/').contains("/iceberg/"));
        let rest_only = &*format!("a {kind} catalog takes only `warehouse`");
        let login_only = "it is for a REST catalog whose `auth` is unset or oauth";
        let oauth_only = "it is for a login with `client_id` and `client_secret`";
        let sigv4_only = "it is for glue, s3tables and sigv4";
        // Each has a key, whether it is given, whether it has an effect, and why it may have none.
        let keys = [
            ("uri", self.uri.is_some(), is_rest, rest_only),
            ("auth", self.auth.is_some(), is_rest, rest_only),
            ("headers", !self.headers.is_empty(), is_rest, rest_only),
            ("properties", !self.properties.is_empty(), is_rest, rest_only),
            ("timeout_seconds", self.timeout_seconds.is_some(), is_rest, rest_only),
            ("vended_credentials", self.vended_credentials.is_some(), is_rest, rest_only),
            ("token", self.token.is_some(), logs_in, login_only),
            ("client_id", self.client_id.is_some(), logs_in, login_only),
            ("client_secret", self.client_secret.is_some(), logs_in, login_only),
            ("oauth_uri", self.oauth_uri.is_some(), is_oauth, oauth_only),
            ("scope", self.scope.is_some(), is_oauth, oauth_only),
            ("warehouse", self.warehouse.is_some(), !has_catalog_key, "polaris and unity take `catalog` for that"),
            ("catalog", self.catalog.is_some(), has_catalog_key, "it is for polaris and unity"),
            (
                "branch",
                self.branch.is_some(),
                kind == "nessie" && !names_branch,
                "it is for nessie, when `uri` has none",
            ),
            (
                "audience",
                self.audience.is_some(),
                is_openid || is_oauth,
                "it is for google_openid, and a login with `client_id`",
            ),
            ("resource", self.resource.is_some(), is_oauth, oauth_only),
            ("remote_signing", self.remote_signing.is_some(), is_rest, rest_only),
            ("stage_create", self.stage_create.is_some(), is_rest, rest_only),
            (
                "table_location",
                self.table_location.is_some(),
                is_rest && !self.service().keeps_files,
                "this catalog chooses each table's folder itself",
            ),
            ("signing_name", self.signing_name.is_some(), is_signed, sigv4_only),
            ("access_key_id", self.access_key_id.is_some(), is_signed, sigv4_only),
            ("secret_access_key", self.secret_access_key.is_some(), is_signed, sigv4_only),
            ("session_token", self.session_token.is_some(), is_signed, sigv4_only),
            ("role_arn", self.role_arn.is_some(), is_signed, sigv4_only),
            (
                "key_file",
                self.key_file.is_some(),
                is_openid || kind == "biglake",
                "it is for google_openid and biglake",
            ),
            ("project", self.project.is_some(), kind == "biglake", "it is for biglake"),
            (
                "region",
                self.region.is_some(),
                is_signed || (kind == "biglake" && self.warehouse.is_none()),
                "it is for glue, s3tables and sigv4, and for biglake with no `warehouse`",
            ),
        ];
        let ignored = keys.into_iter().filter(|(_, is_given, has_effect, _)| *is_given && !has_effect);
        let mut warnings: Vec<_> =
            ignored.map(|(key, _, _, why)| format!("catalog {name}: the key {key:?} is ignored: {why}")).collect();
        let unknown = self.properties.keys().filter(|key| is_rest && !is_honoured(key));
        warnings.extend(unknown.map(|key| format!("catalog {name}: the property {key:?} is ignored")));
        warnings
    }

    fn is_signed(&self) -> bool {
        self.auth.as_deref().map_or(matches!(self.kind.as_str(), "glue" | "s3tables"), |auth| auth == "sigv4")
    }

    fn service(&self) -> Service {
        let service = match self.kind.as_str() {
            "glue" if self.warehouse.as_ref().is_some_and(|id| id.contains("s3tablescatalog")) => {
                Service::S3_TABLES_IN_GLUE
            }
            "glue" => Service::GLUE,
            "s3tables" => Service::S3_TABLES,
            _ => Service::PLAIN,
        };
        service.staging(self.stage_create)
    }

    fn signer(&self) -> Result<AwsSigner> {
        let default_name = if self.kind == "rest" { "execute-api" } else { &self.kind };
        // An ARN has its region as its fourth part.
        let arn_region = self.warehouse.as_ref().and_then(|arn| arn.strip_prefix("arn:")?.split(':').nth(2));
        let keys = [
            ("region", self.region.as_deref().or(arn_region)),
            ("access_key_id", self.access_key_id.as_deref()),
            ("secret_access_key", self.secret_access_key.as_ref().map(Secret::expose)),
            ("session_token", self.session_token.as_ref().map(Secret::expose)),
            ("role_arn", self.role_arn.as_deref()),
        ];
        let given: Vec<_> = keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        AwsSigner::new(self.signing_name.as_deref().unwrap_or(default_name), &given)
    }

    pub(crate) fn connection(&self) -> Result<Connection> {
        let mut warehouse = self.warehouse.clone();
        let mut headers = self.headers.clone();
        let mut properties = self.properties.clone();
        let given = || self.needs("uri", &self.uri).map(|uri| uri.trim_end_matches('/'));
        let mut scope = "catalog";
        let mut oauth_uri = self.oauth_uri.clone();
        let mut prefix = String::new();
        let mut unity = None;
        let signer = self.is_signed().then(|| self.signer()).transpose()?;
        let at_aws = || match (&self.uri, &signer) {
            (None, Some(AwsSigner { region, .. })) => {
                let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
                Ok(format!("https://{}.{region}.{domain}/iceberg", self.kind))
            }
            _ => given().map(String::from),
        };
        let uri = match self.kind.as_str() {
            "rest" => given()?.to_owned(),
            "polaris" => {
                scope = "PRINCIPAL_ROLE:ALL";
                warehouse = Some(self.needs("catalog", &self.catalog)?.into());
                format!("{}/api/catalog", given()?.trim_end_matches("/api/catalog"))
            }
            "nessie" => {
                if self.client_id.is_some() {
                    self.needs("oauth_uri", &self.oauth_uri)?;
                }
                let root =
                    ["/api/v1", "/api/v2", "/iceberg"].iter().fold(given()?, |uri, end| uri.trim_end_matches(end));
                match &self.branch {
                    _ if root.contains("/iceberg/") => root.to_owned(),
                    Some(branch) => format!("{root}/iceberg/{}", escape(branch)),
                    None => format!("{root}/iceberg"),
                }
            }
            "biglake" => {
                let project = self.needs("project", &self.project)?;
                headers.entry("x-goog-user-project".into()).or_insert(project.into());
                let region = self.region.as_ref().map(|region| format!("/locations/{region}")).unwrap_or_default();
                warehouse.get_or_insert(format!("bq://projects/{project}{region}"));
                properties
                    .extend(self.key_file.as_ref().map(|file| ("gcs.key-file".into(), file.display().to_string())));
                given().unwrap_or(BIGLAKE_URI).to_owned()
            }
            "glue" => {
                // A colon alone is the caller's own default catalog.
                prefix = format!("catalogs/{}", escape(&self.warehouse.as_deref().unwrap_or(":").replace('/', ":")));
                at_aws()?
            }
            "s3tables" => {
                prefix = escape(self.needs("warehouse", &self.warehouse)?);
                if let Some(signer) = &signer {
                    properties.entry("s3.region".into()).or_insert(signer.region.clone());
                }
                at_aws()?
            }
            "unity" => {
                let (root, endpoint) = given()?.split_once(UNITY_API).unwrap_or((given()?, ""));
                let catalog = self.needs("catalog", &self.catalog)?;
                scope = "all-apis";
                oauth_uri.get_or_insert(format!("{root}/oidc/v1/token"));
                warehouse = Some(catalog.into());
                unity = Some(Unity { api: format!("{root}{UNITY_API}"), catalog: catalog.into() });
                format!("{root}{UNITY_API}{}", if endpoint.is_empty() { "/iceberg-rest" } else { endpoint })
            }
            other => fail!(InvalidRequest, "the type {other:?} is none of hadoop, rest, {PRESETS}"),
        };
        if !url::Url::parse(&uri).is_ok_and(|url| url.scheme().starts_with("http") && url.password().is_none()) {
            fail!(InvalidRequest, "uri must be an http or https URL without a password");
        }
        let delegations = [
            ("vended-credentials", self.vended_credentials != Some(false)),
            ("remote-signing", self.remote_signing == Some(true)),
        ];
        let wanted: Vec<_> =
            delegations.into_iter().filter_map(|(name, is_wanted)| is_wanted.then_some(name)).collect();
        if !wanted.is_empty() {
            headers.entry("X-Iceberg-Access-Delegation".into()).or_insert(wanted.join(","));
        }
        headers.iter().chain(&properties).filter(|(key, _)| is_secret_key(key)).for_each(|(_, value)| remember(value));

        let google = |wanted| Auth::Google(Google { key_file: self.key_file.clone(), wanted });
        let auth = match (self.auth.as_deref(), &self.token, &self.client_id, &self.client_secret) {
            _ if let Some(signer) = signer => Auth::SigV4(signer),
            (Some("google_openid"), ..) => google(Wanted::Identity(self.audience.clone().unwrap_or(origin(&uri)))),
            (Some("none"), ..) => Auth::None,
            (Some(other), ..) if other != "oauth" => {
                fail!(InvalidRequest, "auth is none, oauth, sigv4 or google_openid, not {other:?}")
            }
            (_, Some(token), None, None) => Auth::Token(token.clone()),
            (_, None, Some(id), Some(secret)) => Auth::ClientCredentials {
                uri: oauth_uri.unwrap_or(format!("{uri}/v1/oauth/tokens")),
                id: id.clone(),
                secret: secret.clone(),
                scope: self.scope.clone().unwrap_or(scope.into()),
                audience: self.audience.clone(),
                resource: self.resource.clone(),
            },
            (None, None, None, None) if self.kind == "biglake" => google(Wanted::Access),
            (None, None, None, None) => Auth::None,
            _ => fail!(InvalidRequest, "give either token, or both client_id and client_secret"),
        };
        let timeout = Duration::from_secs(self.timeout_seconds.unwrap_or(30));
        Ok(Connection { uri, warehouse, auth, headers, properties, timeout, service: self.service(), unity, prefix })
    }
}

fn is_honoured(property: &str) -> bool {
    matches!(property, "prefix" | "namespace-separator" | "signer.uri" | "signer.endpoint")
        || ["header.", "table-default.", "table-override."].iter().any(|stem| property.starts_with(stem))
        || catalog_properties::is_honoured(property)
}

fn origin(uri: &str) -> String {
    url::Url::parse(uri).map_or(uri.into(), |url| url.origin().ascii_serialization())
}
