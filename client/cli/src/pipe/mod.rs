//! `lakerun pipe`.

mod columns;
mod debezium;
mod feed;
pub mod fuzz;
mod lines;
mod names;
mod notes;
mod placeholder;
mod plain;

use anyhow::{Context, Result};
use lakerun_client::{Client, DeleteMode, Format, Pipe, PipeMode, PipeStatus, PipeTable, Producer, SchemaChanges};
use lakerun_proto::json::{self, enum_name};

use crate::maintain::{self, PolicyOptions};
use crate::options::pair;
use crate::print::{Printer, facts, titled, warn};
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
    /// Send JSON lines or Debezium JSON, from where the last feed left off
    Feed(Box<feed::Feed>),
}

#[derive(clap::Args)]
pub struct Definition {
    name: String,
    /// Sources and their targets, such as "src.emp,ns.emp KeyColumns(id); src.%,ns.%"
    #[arg(long)]
    mapping: Option<String>,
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

fn shown(position: Option<i64>) -> String {
    position.map_or("none".into(), |position| position.to_string())
}

fn producer(producer: &Producer) -> String {
    let count = |count: u64| if count == 0 { String::new() } else { count.to_string() };
    let head = facts(&[
        ("producer", producer.name.clone()),
        ("connected", if producer.connected { "yes".into() } else { format!("not since {}", producer.seen_at) }),
        ("position", shown(producer.position)),
        ("ignored events", count(producer.ignored_events)),
        ("replayed events", count(producer.replayed_events)),
        ("dead letters", count(producer.dead_letters)),
        ("last error", producer.error.clone()),
    ]);
    let row = |it: &PipeTable| {
        let [committed, waiting] = [it.committed_events, it.waiting_events].map(|count| count.to_string());
        [it.name.clone(), shown(it.position), committed, waiting, format!("{:.1}s", it.lag_seconds), it.error.clone()]
    };
    format!(
        "\n{head}{}",
        titled(["TABLE", "POSITION", "COMMITTED", "WAITING", "LAG", "ERROR"], producer.tables.iter().map(row))
    )
}

fn details(status: &PipeStatus) -> String {
    let pipe = status.pipe.clone().unwrap_or_default();
    let head = facts(&[
        ("pipe", pipe.name.clone()),
        ("state", enum_name(status.state())),
        ("error", status.error.clone()),
        ("mode", enum_name(pipe.mode())),
        ("mapping", pipe.mapping),
        ("upload policy", pipe.upload_policy),
        ("maintenance", pipe.maintenance.as_ref().map(maintain::policy).unwrap_or_default()),
    ]);
    head + &status.producers.iter().map(producer).collect::<String>()
}

impl PipeCommand {
    pub(crate) async fn execute(self, client: &Client, out: Printer) -> Result<()> {
        let status = match self {
            Self::Create(definition) => client.create_pipe(definition.over(Pipe::default())).await?,
            Self::Update(definition) => {
                let old = client.pipe_status(&definition.name).await?.pipe.context("the server sent no definition")?;
                client.update_pipe(definition.over(old)).await?
            }
            Self::Delete { name } => return out.show(&client.delete_pipe(&name).await?, |_| format!("deleted {name}")),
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
            Self::Feed(feed) => return feed.execute(client, out).await,
        };
        warn(&status.warnings);
        out.show(&status, details)
    }
}
