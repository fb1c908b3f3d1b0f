//! Checks a pipe's definition, and parses its texts.

use std::time::Duration;

use lakerun_base::error::quoted;
use lakerun_base::{Result, error, fail};
use lakerun_ledger::{PipeDefinition, SchemaChanges, check_properties};

use crate::mapping::Mapping;

const DEFAULT_POLICY: &str = "eventcount:100000,interval:60s";
const MAX_NAME_BYTES: usize = 64;
const MAX_DEFINITION_BYTES: usize = 1 << 20;
/// Whatever the policy says, events are committed well before their run reaches its greatest age.
const LONGEST_INTERVAL: Duration = Duration::from_secs(6 * 3600);

/// When events are committed: after so many, or after so long.
#[derive(Debug, PartialEq)]
pub struct UploadPolicy {
    pub events: usize,
    /// From the first event that is not yet committed.
    pub interval: Duration,
}

fn duration(text: &str) -> Option<Duration> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let units = [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000)];
    let (_, ms) = units.into_iter().find(|(unit, _)| *unit == &text[digits.len()..])?;
    Some(Duration::from_millis(digits.trim().parse::<u64>().ok()?.checked_mul(ms)?))
}

impl UploadPolicy {
    fn parse(text: &str) -> Result<Self> {
        let mut policy = Self { events: usize::MAX, interval: LONGEST_INTERVAL };
        let mut read = |part: &str| {
            match part.split_once(':').map(|(key, value)| (key.trim(), value.trim()))? {
                ("eventcount", count) => policy.events = count.parse().ok().filter(|count| *count > 0)?,
                ("interval", time) => policy.interval = duration(time).filter(|time| *time <= LONGEST_INTERVAL)?,
                _ => return None,
            }
            Some(())
        };
        let refusal =
            || error!(InvalidRequest, "upload_policy {} is not like {DEFAULT_POLICY}, within 6h", quoted(text));
        text.to_lowercase().split(',').try_for_each(&mut read).ok_or_else(refusal)?;
        Ok(policy)
    }
}

pub(crate) fn check_pipe_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !is_plain {
        fail!(InvalidRequest, "the pipe name {} is not 1 to {MAX_NAME_BYTES} letters, digits, - and _", quoted(name));
    }
    Ok(())
}

/// Fills in the default policy, and refuses what could never work.
pub(crate) fn complete(mut pipe: PipeDefinition) -> Result<PipeDefinition> {
    check_pipe_name(&pipe.name)?;
    if serde_json::to_vec(&pipe)?.len() > MAX_DEFINITION_BYTES {
        fail!(LimitExceeded, "a pipe's definition has at most {MAX_DEFINITION_BYTES} bytes");
    }
    if pipe.upload_policy.is_empty() {
        pipe.upload_policy = DEFAULT_POLICY.into();
    }
    if pipe.partial_records && !pipe.merges {
        fail!(InvalidRequest, "partial_records needs the mode merge");
    }
    if pipe.order_column.is_some() && !pipe.merges {
        fail!(InvalidRequest, "order_column needs the mode merge");
    }
    check_properties("table_properties", &pipe.table_properties)?;
    pipe.conversion.check()?;
    if let Some(policy) = &pipe.maintenance {
        policy.check()?;
    }
    compile(&pipe)?;
    Ok(pipe)
}

/// Options that its other options leave with nothing to do.
pub(crate) fn warnings_about(pipe: &PipeDefinition) -> Vec<String> {
    let describes_new_tables = pipe.format.is_some() || !pipe.table_properties.is_empty();
    let creates_tables = !pipe.needs_existing_tables || pipe.dead_letter_table.is_some();
    let names_keys = compile(pipe).is_ok_and(|(mapping, _)| mapping.names_keys());
    let idle = [
        (pipe.delete_mode.is_some() && !pipe.merges, "delete_mode has no effect without the mode merge"),
        (pipe.staging_location.is_some() && !pipe.merges, "staging_location has no effect without the mode merge"),
        (names_keys && !pipe.merges, "KeyColumns has no effect without the mode merge"),
        (
            pipe.drop_tables && pipe.schema_changes != SchemaChanges::Process,
            "drop_tables has no effect unless schema_changes is process",
        ),
        (
            describes_new_tables && !creates_tables,
            "format and table_properties have no effect when create_tables is false",
        ),
    ];
    let own = idle.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.to_owned());
    own.chain(pipe.maintenance.iter().flat_map(|policy| policy.warnings())).collect()
}

pub(crate) fn compile(pipe: &PipeDefinition) -> Result<(Mapping, UploadPolicy)> {
    Ok((Mapping::parse(&pipe.mapping, &pipe.excluded_tables)?, UploadPolicy::parse(&pipe.upload_policy)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_has_a_count_an_interval_or_both() {
        assert_eq!(
            UploadPolicy::parse(DEFAULT_POLICY).unwrap(),
            UploadPolicy { events: 100_000, interval: Duration::from_secs(60) }
        );
        assert_eq!(
            UploadPolicy::parse("EventCount: 7").unwrap(),
            UploadPolicy { events: 7, interval: LONGEST_INTERVAL }
        );
        assert_eq!(UploadPolicy::parse("interval:250ms").unwrap().interval, Duration::from_millis(250));
        for text in ["", "eventcount:0", "interval:60", "interval:7h", "size:1", "eventcount:1,"] {
            assert!(UploadPolicy::parse(text).is_err(), "{text}");
        }
    }
}
