//! `lakerun pipe`.

mod feed;
mod lines;
mod mirror;
mod notes;
mod plain;
mod status;

use anyhow::{Context, Result};
use lakerun_client::{Client, DeleteMode, Format, Pipe, PipeMode, PipeStatus, SchemaChanges};
use lakerun_proto::json::{self, enum_name};

pub use self::mirror::Mirror;
use self::status::{details, show_synced, show_verified, shown};
use crate::maintain::PolicyOptions;
use crate::options::pair;
use crate::print::{Printer, titled, warn};
use crate::unused::no_effect;

#[derive(clap::Subcommand)]
pub enum PipeCommand {
    /// Define a pipe
    Create(Box<Definition>),
    /// Change the options that are given, and keep the others
    Update(Box<Definition>),
    /// Forget a pipe. Its tables stay
    Delete { name: String },
    /// List pipes
    List,
    /// Show each producer's position, and each table's position, lag and last error
    Status { name: String },
    /// Commit what has arrived, and take no more
    Quiesce { name: String },
    /// Discard what is not committed, and take no more
    Stop { name: String },
    /// Take events again, after a quiesce, a stop or a halt
    Resume {
        name: String,
        /// Give up the event at which the pipe has halted
        #[arg(long)]
        skip: bool,
    },
    /// Wait until all that the pipe's source has now is committed
    Sync { name: String },
    /// Copy tables again from PostgreSQL. Each keeps its rows until its copy is whole
    Recopy {
        name: String,
        /// By their names in the lake [default: all, which also ends a halt]
        tables: Vec<String>,
    },
    /// Compare the tables' counts and checksums with PostgreSQL's
    Verify {
        name: String,
        /// By their names in the lake [default: all]
        tables: Vec<String>,
    },
    /// Send JSON lines or Debezium JSON, from where the last feed left off
    Feed(Box<feed::Feed>),
}

#[derive(clap::Args)]
pub struct Definition {
    name: String,
    /// Sources and their targets, such as "src.emp,ns.emp KeyColumns(id); src.%,ns.%"
    #[arg(long)]
    mapping: Option<String>,
    /// Read the events from this [sources.NAME] of the server's configuration
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Source tables to leave out, such as "src.tmp%; src.audit"
    #[arg(long, value_name = "TABLES")]
    excluded_tables: Option<String>,
    /// When to commit [default: eventcount:100000,interval:60s]
    #[arg(long, value_name = "POLICY")]
    upload_policy: Option<String>,
    /// append_only (the default) or merge
    #[arg(long, value_parser = json::parse_enum::<PipeMode>)]
    mode: Option<PipeMode>,
    /// In a merge, a column that an event lacks keeps its value
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    partial_records: Option<bool>,
    /// Gets each event's operation
    #[arg(long, value_name = "NAME")]
    operation_column: Option<String>,
    /// Gets each event's time
    #[arg(long, value_name = "NAME")]
    time_column: Option<String>,
    /// process (the default), ignore or halt
    #[arg(long, value_name = "POLICY", value_parser = json::parse_enum::<SchemaChanges>)]
    schema_changes: Option<SchemaChanges>,
    /// Let the source drop tables
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    drop_tables: Option<bool>,
    /// Takes bad events, which otherwise halt the pipe
    #[arg(long, value_name = "TABLE")]
    dead_letter_table: Option<String>,
    /// With false, a missing table halts the pipe
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    create_tables: Option<bool>,
    /// The format of new tables: iceberg (the default) or delta
    #[arg(long, value_parser = json::parse_enum::<Format>)]
    format: Option<Format>,
    /// Set on new tables
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    table_property: Vec<(String, String)>,
    /// The zone of timestamps that have none, where the column has one [default: UTC]
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    /// Drop nanoseconds where the column holds microseconds
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    truncate_timestamps: Option<bool>,
    /// Where a merge's changes wait [default: in each table's folder]
    #[arg(long, value_name = "URI")]
    staging_location: Option<String>,
    /// How a merge takes rows out of their files: copy_on_write or merge_on_read [default: each table's own]
    #[arg(long, value_name = "MODE", value_parser = lakerun_proto::json::parse_enum::<DeleteMode>)]
    delete_mode: Option<DeleteMode>,
    /// With --mode merge, ignore an insert or update that is not newer in this column than the table's row
    #[arg(long, value_name = "NAME")]
    order_column: Option<String>,
    /// Publish the rows of all tables in one commit. They must be in one ledger catalog
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    commit_together: Option<bool>,
    /// Maintain the pipe's tables in the background. Any policy option implies it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    maintenance: Option<bool>,
    #[command(flatten)]
    policy: PolicyOptions,
}

impl Definition {
    fn over(self, old: Pipe) -> Pipe {
        if self.maintenance == Some(false) && self.policy != Default::default() {
            no_effect("a policy option", "--maintenance=false is given");
        }
        let maintains = self.maintenance.unwrap_or(old.maintenance.is_some() || self.policy != Default::default());
        Pipe {
            maintenance: maintains.then(|| self.policy.over(old.maintenance.unwrap_or_default())),
            name: self.name,
            source: self.source.unwrap_or(old.source),
            mapping: self.mapping.unwrap_or(old.mapping),
            excluded_tables: self.excluded_tables.unwrap_or(old.excluded_tables),
            upload_policy: self.upload_policy.unwrap_or(old.upload_policy),
            mode: self.mode.map_or(old.mode, Into::into),
            partial_records: self.partial_records.unwrap_or(old.partial_records),
            operation_column: self.operation_column.unwrap_or(old.operation_column),
            time_column: self.time_column.unwrap_or(old.time_column),
            schema_changes: self.schema_changes.map_or(old.schema_changes, Into::into),
            drop_tables: self.drop_tables.unwrap_or(old.drop_tables),
            dead_letter_table: self.dead_letter_table.unwrap_or(old.dead_letter_table),
            create_tables: self.create_tables.or(old.create_tables),
            format: self.format.map_or(old.format, Into::into),
            table_properties: old.table_properties.into_iter().chain(self.table_property).collect(),
            time_zone: self.time_zone.unwrap_or(old.time_zone),
            truncate_timestamps: self.truncate_timestamps.unwrap_or(old.truncate_timestamps),
            commit_together: self.commit_together.unwrap_or(old.commit_together),
            order_column: self.order_column.unwrap_or(old.order_column),
            delete_mode: self.delete_mode.map_or(old.delete_mode, Into::into),
            staging_location: self.staging_location.unwrap_or(old.staging_location),
        }
    }
}

async fn delete(client: &Client, name: &str, out: Printer) -> Result<()> {
    let deleted = client.delete_pipe(name).await?;
    if deleted.slot_remains {
        eprintln!("warning: PostgreSQL still keeps WAL for the pipe; the server's log says how to drop its slot");
    }
    out.show(&deleted, |_| format!("deleted {name}"))
}

impl PipeCommand {
    pub(crate) async fn execute(self, client: &Client, out: Printer) -> Result<()> {
        let status = match self {
            Self::Create(definition) => client.create_pipe(definition.over(Pipe::default())).await?,
            Self::Update(definition) => {
                let old = client.pipe_status(&definition.name).await?.pipe.context("the server sent no definition")?;
                client.update_pipe(definition.over(old)).await?
            }
            Self::Delete { name } => return delete(client, &name, out).await,
            Self::List => {
                let row = |it: &PipeStatus| {
                    let pipe = it.pipe.clone().unwrap_or_default();
                    [pipe.name.clone(), enum_name(it.state()), enum_name(pipe.mode()), pipe.mapping]
                };
                let listed = client.list_pipes().await?;
                return out.show(&listed, |it| titled(["PIPE", "STATE", "MODE", "MAPPING"], it.pipes.iter().map(row)));
            }
            Self::Status { name } => client.pipe_status(&name).await?,
            Self::Quiesce { name } => client.quiesce_pipe(&name).await?,
            Self::Stop { name } => client.stop_pipe(&name).await?,
            Self::Resume { name, skip } => client.resume_pipe(&name, skip).await?,
            Self::Recopy { name, tables } => client.recopy_pipe(&name, tables).await?,
            Self::Sync { name } => return show_synced(&client.sync_pipe(&name).await?, out),
            Self::Verify { name, tables } => return show_verified(&client.verify_pipe(&name, tables).await?, out),
            Self::Feed(feed) => return feed.execute(client, out).await,
        };
        warn(&status.warnings);
        out.show(&status, details)
    }
}
