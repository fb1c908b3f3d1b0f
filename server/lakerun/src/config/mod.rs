//! Settings. A flag beats the environment, which beats the file.

mod file;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lakerun_api::{AccessConfig, SavedTables};
use lakerun_base::budget::MIB;
use lakerun_lake::{Lake, LakeConfig};
use lakerun_ledger::{Ledger, Limits};
use lakerun_rest::RestConfig;
use lakerun_sources::SourceConfigs;
use lakerun_storage::{Profile, Uri};

use self::file::{File, parse_size};
use crate::telemetry::LogFormat;

const LEAST_MEMORY: usize = 64 * MIB;

/// What `serve` shares with commands that run the service in their own process.
#[derive(clap::Args)]
#[command(next_help_heading = "Service options")]
pub struct Flags {
    /// A TOML file of settings, profiles, catalogs and saved tables
    #[arg(long, global = true, env = "LAKERUN_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Holds the default ledger, warehouse and spill folder [default: lakerun-data]
    #[arg(long, global = true, env = "LAKERUN_DATA_DIR", value_name = "FOLDER")]
    data_dir: Option<PathBuf>,
    /// Holds named tables [default: DATA_DIR/warehouse]
    #[arg(long, global = true, env = "LAKERUN_WAREHOUSE", value_name = "URI")]
    warehouse: Option<String>,
    /// sqlite://FILE or postgres://... [default: sqlite://DATA_DIR/ledger.db]
    #[arg(long, global = true, env = "LAKERUN_LEDGER", hide_env_values = true, value_name = "URL")]
    ledger: Option<String>,
    /// The memory budget for rows [default: 1GiB]
    #[arg(long, global = true, env = "LAKERUN_MEMORY", value_name = "SIZE")]
    memory: Option<String>,
    /// Takes what does not fit in memory [default: DATA_DIR/spill]
    #[arg(long, global = true, env = "LAKERUN_SPILL_DIR", value_name = "FOLDER")]
    spill_dir: Option<PathBuf>,
}

#[derive(clap::Args, Default)]
pub struct ServeFlags {
    /// The address for gRPC and Flight [default: 127.0.0.1:50051]
    #[arg(long, env = "LAKERUN_LISTEN", value_name = "HOST:PORT")]
    listen: Option<String>,
    /// A prefix, beside the warehouse, under which clients may name paths
    #[arg(long, env = "LAKERUN_ALLOW", value_name = "PREFIX", value_delimiter = ',')]
    allow: Vec<String>,
    /// The address for the Iceberg REST catalog, the console, /metrics, /healthz and /readyz [default: none]
    #[arg(long, env = "LAKERUN_HTTP_LISTEN", value_name = "HOST:PORT")]
    http_listen: Option<String>,
    /// How log lines are written [default: text]
    #[arg(long, env = "LAKERUN_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// How long attempts and commits get to finish on SIGTERM [default: 25]
    #[arg(long, env = "LAKERUN_GRACE_SECONDS", value_name = "N")]
    grace_seconds: Option<u32>,
    /// Listen beyond loopback with no authentication
    #[arg(long, env = "LAKERUN_ALLOW_UNAUTHENTICATED", value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = clap::builder::BoolishValueParser::new())]
    allow_unauthenticated: Option<bool>,
    /// Serve only the program that starts this one: take a token from the first line of standard input, admit nobody else, allow any path, and stop when standard input closes
    #[arg(long)]
    private: bool,
}

/// Has no `Debug`, since it holds secrets.
pub struct Config {
    pub listen: String,
    pub http_listen: Option<String>,
    pub log_format: LogFormat,
    pub grace: Duration,
    pub allow_unauthenticated: bool,
    pub private: bool,
    pub access: AccessConfig,
    pub memory: usize,
    pub limits: Limits,
    pub tables: SavedTables,
    pub pipes: Vec<lakerun_client::Pipe>,
    pub sources: SourceConfigs,
    data_dir: PathBuf,
    spill_dir: Option<PathBuf>,
    ledger: Option<String>,
    warehouse: Uri,
    allow: Vec<Uri>,
    profiles: Vec<Profile>,
    catalogs: BTreeMap<String, RestConfig>,
    default_catalog: Option<String>,
    catalog_aliases: Option<Vec<String>>,
}

/// The operator, unlike a client, may give a relative path.
fn location(text: &str) -> Result<Uri> {
    let is_uri = text.split_once('/').is_some_and(|(scheme, _)| scheme.ends_with(':'));
    Ok(if is_uri { Uri::parse_given(text)? } else { Uri::from_path(&lakerun_cli::absolute(Path::new(text))?)? })
}

fn made(folder: PathBuf) -> Result<PathBuf> {
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make the folder {folder:?}"))?;
    Ok(folder)
}

impl Config {
    pub fn load(flags: Flags, serve: ServeFlags) -> Result<Self> {
        let file = flags.config.as_deref().map(|path| File::read(path).with_context(|| format!("{path:?}")));
        let file = file.transpose()?.unwrap_or_default();
        let memory = flags.memory.map(|text| parse_size(&text)).transpose().context("memory")?;
        let memory = memory.or(file.memory).unwrap_or(1024 * MIB);
        ensure!(memory >= LEAST_MEMORY, "memory must be at least 64MiB");
        file.limits.check()?;

        let data_dir = lakerun_cli::absolute(&flags.data_dir.or(file.data_dir).unwrap_or("lakerun-data".into()))?;
        let warehouse =
            flags.warehouse.or(file.warehouse).unwrap_or_else(|| data_dir.join("warehouse").to_string_lossy().into());
        let tables: SavedTables = file.tables.into_iter().map(|(name, table)| (name, table.0)).collect();
        let saved_paths = tables.values().filter_map(|saved| saved.table.as_ref()).map(|table| &table.path);
        let allow = if serve.allow.is_empty() { &file.allow } else { &serve.allow };
        let allow = allow.iter().chain(saved_paths).filter(|prefix| !prefix.is_empty());
        let profile = |(name, keys): (&String, &toml::Table)| Ok(Profile::new(name, file::flatten(keys))?);
        Ok(Self {
            listen: serve.listen.or(file.listen).unwrap_or("127.0.0.1:50051".into()),
            http_listen: serve.http_listen.or(file.http_listen).filter(|address| !address.is_empty()),
            log_format: serve.log_format.or(file.log_format).unwrap_or_default(),
            grace: Duration::from_secs(serve.grace_seconds.or(file.grace_seconds).unwrap_or(25).into()),
            allow_unauthenticated: serve.allow_unauthenticated.unwrap_or(file.allow_unauthenticated),
            private: serve.private,
            access: AccessConfig { tls: file.tls, auth: file.auth, principals: file.principals, owner_token: None },
            spill_dir: flags.spill_dir.or(file.spill_dir),
            ledger: flags.ledger.or(file.ledger),
            warehouse: location(&warehouse).context("warehouse")?,
            allow: allow.map(|prefix| location(prefix)).collect::<Result<_>>().context("allow")?,
            profiles: file.profiles.iter().map(profile).collect::<Result<_>>()?,
            catalogs: file.catalogs,
            default_catalog: file.default_catalog,
            catalog_aliases: file.catalog_aliases,
            limits: file.limits,
            sources: file.sources,
            pipes: file.pipes.into_iter().map(file::pipe).collect::<Result<_>>()?,
            memory,
            tables,
            data_dir,
        })
    }

    pub fn lake(&self, any_path: bool, ledger: Option<&Ledger>) -> Result<Lake> {
        let catalog_warnings = self.catalogs.iter().flat_map(|(name, catalog)| catalog.warnings(name));
        for warning in Profile::warnings(&self.profiles).into_iter().chain(catalog_warnings) {
            tracing::warn!("{warning}");
        }
        Ok(Lake::new(LakeConfig {
            warehouse: self.warehouse.clone(),
            allow: (!any_path).then(|| self.allow.clone()),
            profiles: self.profiles.clone(),
            catalogs: self.catalogs.clone(),
            default_catalog: self.default_catalog.clone(),
            catalog_aliases: self.catalog_aliases.clone(),
            pointers: ledger.map(|ledger| Arc::new(ledger.clone()) as _),
            cache_bytes: self.memory / 8,
        })?)
    }

    pub fn ledger_url(&self) -> Result<String> {
        self.ledger
            .clone()
            .map_or_else(|| Ok(format!("sqlite://{}/ledger.db", made(self.data_dir.clone())?.display())), Ok)
    }

    pub fn spill_dir(&self) -> Result<PathBuf> {
        made(self.spill_dir.clone().unwrap_or(self.data_dir.join("spill")))
    }
}
