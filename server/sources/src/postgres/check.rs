//! What would stand in the way of a mirror.

use lakerun_base::{Result, error, fail};
use lakerun_ledger::{PipeDefinition, SchemaChanges};
use lakerun_pipes::Mapping;
use serde::Deserialize;

use super::catalog::Catalog;
use super::connection::Connection;
use super::source::PostgresSource;

const SETTINGS: &str = "
    SELECT current_setting('server_version_num')::int AS version, current_setting('wal_level') AS wal_level,
        pg_is_in_recovery() AS is_standby, has_database_privilege(current_database(), 'CREATE') AS may_publish,
        current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) AS free_slots,
        ARRAY(SELECT slot_name FROM pg_replication_slots WHERE starts_with(slot_name, 'lakerun_')) AS own_slots";

#[derive(Deserialize)]
struct Settings {
    version: i32,
    wal_level: String,
    is_standby: bool,
    may_publish: bool,
    free_slots: i64,
    own_slots: Vec<String>,
}

/// Refuses the options that a mirror, which equals its source, cannot have.
pub fn check_definition(pipe: &PipeDefinition) -> Result<()> {
    let mapping = Mapping::parse(&pipe.mapping, &pipe.excluded_tables)?;
    let options = [
        (mapping.names_keys(), "KeyColumns"),
        (mapping.maps_columns(), "ColumnMap"),
        (pipe.partial_records, "partial_records"),
        (pipe.operation_column.is_some(), "operation_column"),
        (pipe.time_column.is_some(), "time_column"),
        (pipe.order_column.is_some(), "order_column"),
        (pipe.dead_letter_table.is_some(), "dead_letter_table"),
        (pipe.needs_existing_tables, "create_tables = false"),
        (pipe.schema_changes != SchemaChanges::Process, "schema_changes other than process"),
    ];
    match options.into_iter().find(|(is_set, _)| *is_set) {
        Some((_, option)) => fail!(InvalidRequest, "a PostgreSQL source is mirrored as it is, so it takes no {option}"),
        None => Ok(()),
    }
}

/// Returns the names of lakerun's slots in the cluster.
pub(super) async fn check_settings(control: &mut Connection) -> Result<Vec<String>> {
    let settings: Settings = control.select(SETTINGS).await?.pop().ok_or_else(|| error!(Internal, "no settings"))?;
    // A mirror has one slot, and takes another for a moment when it copies a table.
    let needed_slots = if settings.own_slots.is_empty() { 2 } else { 0 };
    let obstacles = [
        (settings.version < 140_000, "it is older than PostgreSQL 14"),
        (settings.is_standby, "it is a standby, where no publication can be made; use the primary"),
        (settings.wal_level != "logical", "wal_level is not logical; set it, and restart the database"),
        (settings.free_slots < needed_slots, "max_replication_slots leaves fewer than two slots free"),
        (!settings.may_publish, "the user may not create a publication; grant CREATE on the database"),
    ];
    let found: Vec<_> = obstacles.into_iter().filter(|(applies, _)| *applies).map(|(_, obstacle)| obstacle).collect();
    if !found.is_empty() {
        fail!(RequestRefused, "{}", found.join("; also, "));
    }
    Ok(settings.own_slots)
}

/// A finding for the database, and one for each table of these pipes that has an obstacle or a warning.
pub async fn check(name: &str, source: &PostgresSource, pipes: &[&PipeDefinition]) -> Vec<(String, Result<String>)> {
    let mut findings = Vec::new();
    let whole = async {
        let mut control = Connection::open(&source.address).await?;
        let slots = check_settings(&mut control).await?;
        let replication = Connection::open_for_replication(&source.address).await;
        replication.map_err(|error| error.about("the user needs REPLICATION, and a free max_wal_senders"))?;
        let mut count = 0;
        for pipe in pipes {
            let mapping = Mapping::parse(&pipe.mapping, &pipe.excluded_tables)?;
            let catalog = Catalog::read_now(&mut control, source, &mapping).await?;
            count += catalog.tables.len();
            for table in catalog.tables.iter().filter(|table| table.refusal.is_some() || !table.warnings.is_empty()) {
                let finding =
                    table.refusal.map_or(Ok(table.warnings.join("; ")), |why| Err(error!(UnsupportedTable, "{why}")));
                findings.push((format!("source {name}, table {}", table.listed.full_name()), finding));
            }
        }
        let slots = if slots.is_empty() { "none".into() } else { slots.join(", ") };
        Ok(format!("logical replication is ready; {count} tables are mapped; lakerun's slots: {slots}"))
    };
    let whole = whole.await;
    findings.insert(0, (format!("source {name}"), whole));
    findings
}
