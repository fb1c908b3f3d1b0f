//! The TOML file. Any of its values may be a secret, so no error quotes a line or a string.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lakerun_api::{AuthConfig, TlsConfig};
use lakerun_base::Properties;
use lakerun_client::{BeginRunRequest, Pipe};
use lakerun_ledger::Limits;
use lakerun_rest::RestConfig;
use lakerun_runs::Grants;
use lakerun_sources::SourceConfigs;
use serde::Deserialize;
use toml::{Table, Value};

use crate::telemetry::LogFormat;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub listen: Option<String>,
    pub data_dir: Option<PathBuf>,
    pub warehouse: Option<String>,
    pub allow: Vec<String>,
    pub ledger: Option<String>,
    pub memory: Option<usize>,
    pub spill_dir: Option<PathBuf>,
    pub default_catalog: Option<String>,
    pub catalog_aliases: Option<Vec<String>>,
    pub http_listen: Option<String>,
    pub log_format: Option<LogFormat>,
    pub grace_seconds: Option<u32>,
    pub allow_unauthenticated: bool,
    pub tls: Option<TlsConfig>,
    pub auth: Option<AuthConfig>,
    pub principals: BTreeMap<String, Arc<Grants>>,
    pub limits: Limits,
    pub profiles: BTreeMap<String, Table>,
    pub catalogs: BTreeMap<String, RestConfig>,
    pub tables: BTreeMap<String, SavedTable>,
    pub pipes: BTreeMap<String, Table>,
    pub sources: SourceConfigs,
}

/// Any field of `CreatePipe` but the name.
pub fn pipe((name, keys): (String, Table)) -> Result<Pipe> {
    ensure!(!keys.contains_key("name"), "pipes.{name}: a pipe's name is the one in its heading");
    let pipe = lakerun_proto::json::from_value(serde_json::to_value(keys)?).with_context(|| format!("pipes.{name}"))?;
    Ok(Pipe { name, ..pipe })
}

/// `path` or `name`, `format`, and any other field of `BeginRun`.
#[derive(Deserialize)]
#[serde(try_from = "Table")]
pub struct SavedTable(pub BeginRunRequest);

impl TryFrom<Table> for SavedTable {
    type Error = anyhow::Error;

    fn try_from(mut keys: Table) -> Result<Self> {
        ensure!(
            keys.contains_key("path") != keys.contains_key("name"),
            "a saved table needs exactly one of path and name"
        );
        ensure!(!keys.contains_key("idempotency_key"), "an idempotency_key belongs to one run, not to a saved table");
        let table: Table = ["path", "name", "format"].iter().filter_map(|key| keys.remove_entry(*key)).collect();
        keys.insert("table".into(), table.into());
        Ok(Self(lakerun_proto::json::from_value(serde_json::to_value(keys)?)?))
    }
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)?;
        let table = text.parse::<Table>().map_err(|error| {
            let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
            anyhow!("line {}: {}", before.filter(|byte| **byte == b'\n').count() + 1, error.message())
        })?;
        let mut root = Value::Table(table);
        resolve(&mut root, "")?;
        root.try_into().map_err(|error| anyhow!(without_strings(&error.to_string())))
    }
}

/// serde shows a string that stands where another type should.
fn without_strings(message: &str) -> String {
    let message = match (message.split_once("string \""), message.rsplit_once("\", expected")) {
        (Some((before, _)), Some((_, after))) => format!("{before}string, expected{after}"),
        _ => message.into(),
    };
    message.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Fills in variables and secret files, and turns sizes into numbers and properties into text.
fn resolve(value: &mut Value, path: &str) -> Result<()> {
    let key = path.rsplit('.').next().unwrap_or_default();
    match value {
        Value::String(text) => *text = substitute(text).context(path.to_owned())?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| resolve(item, path))?,
        Value::Table(table) => match table.get("file").and_then(Value::as_str).filter(|_| table.len() == 1) {
            Some(file) => {
                let file = substitute(file).context(path.to_owned())?;
                let content =
                    std::fs::read_to_string(&file).with_context(|| format!("{path}: cannot read {file:?}"))?;
                *value = content.trim_end_matches(['\r', '\n']).into();
            }
            None => {
                for (name, item) in table.iter_mut() {
                    resolve(item, format!("{path}.{name}").trim_start_matches('.'))?;
                }
                if path.contains('.') && matches!(key, "properties" | "table_properties" | "headers") {
                    *table = flatten(table).into_iter().map(|(name, text)| (name, text.into())).collect();
                }
            }
        },
        _ => {}
    }
    if let Some(text) = value.as_str().filter(|_| path == "memory" || key.ends_with("_bytes")) {
        *value = i64::try_from(parse_size(text).context(path.to_owned())?)?.into();
    }
    Ok(())
}

/// Replaces each `${NAME}`. `$${` stands for a literal `${`.
fn substitute(mut rest: &str) -> Result<String> {
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        text.push_str(before);
        if before.ends_with('$') {
            text.push('{');
            rest = after;
            continue;
        }
        let (name, after) = after.split_once('}').context("a ${ is not closed; $${ stands for a literal one")?;
        text.push_str(&std::env::var(name).ok().with_context(|| format!("the variable {name} is not set"))?);
        rest = after;
    }
    Ok(text + rest)
}

/// TOML reads a Hadoop key without quotes as nested tables.
pub fn flatten(table: &Table) -> Properties {
    let mut flat = Properties::new();
    for (key, value) in table {
        match value {
            Value::Table(inner) => {
                flat.extend(flatten(inner).into_iter().map(|(rest, text)| (format!("{key}.{rest}"), text)))
            }
            Value::String(text) => drop(flat.insert(key.clone(), text.clone())),
            other => drop(flat.insert(key.clone(), other.to_string())),
        }
    }
    flat
}

/// Reads bytes, or a size such as `512MiB`, `512Mi`, `1.5GiB` or `2GB`.
pub fn parse_size(text: &str) -> Result<usize> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let unit = text.trim()[number.len()..].to_lowercase();
    let (prefix, base) = unit
        .trim_end_matches('b')
        .strip_suffix('i')
        .map_or((unit.trim_end_matches('b'), 1000_f64), |prefix| (prefix, 1024.0));
    match (number.trim().parse::<f64>(), ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)) {
        (Ok(number), Some(power)) if number >= 0.0 => Ok((number * base.powi(power as i32)) as usize),
        _ => bail!("{text:?} is not a size, such as 512MiB"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_binary_and_decimal_units() {
        let sizes = ["7", "512MiB", "512Mi", "1.5 gib", "2GB"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [7, 512 << 20, 512 << 20, 3 << 29, 2_000_000_000]);
        assert!(["", "lots", "-1", "5XB"].iter().all(|text| parse_size(text).is_err()));
    }

    #[test]
    fn a_doubled_dollar_is_literal() {
        assert_eq!(substitute("a$${b}$c").unwrap(), "a${b}$c");
    }

    #[test]
    fn a_string_in_the_wrong_place_is_not_shown() {
        let root = Value::Table("[catalogs.c]\nheaders = 'Bearer hunter2'".parse().unwrap());
        let message = without_strings(&root.try_into::<File>().err().unwrap().to_string());
        assert!(message.contains("headers") && !message.contains("hunter2"), "{message}");
    }
}
