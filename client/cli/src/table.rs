//! `lakerun table`.

use anyhow::Result;
use lakerun_client::{
    AlterTableRequest, Client, Commit, DescribeTableRequest, GetTableHistoryRequest, ListTablesRequest, Table,
    TableColumn, TableRef,
};
use lakerun_proto::json::enum_name;

use crate::exit::after_write;
use crate::maintain::MaintainCommand;
use crate::options::{self, RunOptions};
use crate::print::{self, Printer, facts, titled};
use crate::read::Version;

#[derive(clap::Subcommand)]
pub enum TableCommand {
    /// List tables by name
    List {
        /// Only this namespace and those in it
        namespace: Option<String>,
        /// Only this catalog
        #[arg(long, value_name = "NAME")]
        catalog: Option<String>,
    },
    /// Show a table's columns, partitioning and properties
    Describe(Version),
    /// List a table's commits, newest first
    History {
        /// [catalog.]namespace.table, a saved table, or a path (anything with a /)
        #[arg(value_parser = options::table)]
        table: TableRef,
        /// Start from this version [default: the newest]
        #[arg(long, value_name = "N", allow_negative_numbers = true)]
        version: Option<i64>,
        /// An Iceberg branch or tag
        #[arg(long, value_name = "NAME")]
        branch: Option<String>,
        /// At most this many, up to 1000
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: u32,
    },
    /// Change a table's columns, properties, partitioning, order, tags or branches, in one commit
    Alter {
        /// [catalog.]namespace.table, a saved table, or a path (anything with a /)
        #[arg(value_parser = options::table)]
        table: TableRef,
        /// What follows the table's name in ALTER TABLE, such as "RENAME COLUMN a TO b"
        #[arg(value_name = "CLAUSE", required_unless_present_any = ["set", "unset"])]
        clauses: Vec<String>,
        /// Set a table property
        #[arg(long, value_name = "KEY=VALUE", value_parser = options::pair)]
        set: Vec<(String, String)>,
        /// Remove a table property
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
        /// Check the changes, and make none
        #[arg(long)]
        dry_run: bool,
    },
    /// Add Parquet files to a table where they are, without copying them
    Import {
        /// [catalog.]namespace.table, a saved table, or a path (anything with a /)
        #[arg(value_parser = options::table)]
        table: TableRef,
        /// A Parquet file or a folder of them, which the server can read. Folders such as region=north give columns
        #[arg(required = true, value_name = "SOURCE", value_parser = options::location)]
        sources: Vec<String>,
        #[command(flatten)]
        options: Box<RunOptions>,
    },
    #[command(flatten)]
    Maintain(MaintainCommand),
}

fn description(table: &Table) -> String {
    let references = |is_tag| {
        let own = table.references.iter().filter(|it| it.tag == is_tag && it.name != "main");
        Vec::from_iter(own.map(|it| format!("{} at {}", it.name, it.version))).join(", ")
    };
    let size = table.size.unwrap_or_default();
    let head = facts(&[
        ("format", table.table.as_ref().map(|table| enum_name(table.format())).unwrap_or_default()),
        ("format version", table.format_version.clone()),
        ("location", table.location.clone()),
        ("version", table.version.map(|version| version.to_string()).unwrap_or_default()),
        ("rows", size.rows.map(|rows| rows.to_string()).unwrap_or_default()),
        ("size", format!("{} in {} files", indicatif::HumanBytes(size.bytes), size.files)),
        ("partitioned by", table.partition_by.join(", ")),
        ("branches", references(false)),
        ("tags", references(true)),
    ]);
    let column = |it: &TableColumn| [it.name.clone(), it.r#type.clone(), if it.nullable { "yes" } else { "no" }.into()];
    let columns = titled(["COLUMN", "TYPE", "NULLABLE"], table.columns.iter().map(column));
    let properties =
        titled(["PROPERTY", "VALUE"], table.properties.iter().map(|(key, value)| [key.clone(), value.clone()]));
    format!("{head}\n{columns}\n{}", if table.properties.is_empty() { "" } else { &properties })
}

impl TableCommand {
    pub(crate) async fn execute(self, client: &Client, out: Printer) -> Result<()> {
        match self {
            Self::List { namespace, catalog } => {
                let namespace = namespace.unwrap_or_default();
                let catalog = catalog.unwrap_or_default();
                let request = ListTablesRequest { namespace, catalog, page_size: u32::MAX, page_token: String::new() };
                let mut found = client.list_tables(request.clone()).await?;
                while !found.next_page_token.is_empty() {
                    let page = client
                        .list_tables(ListTablesRequest { page_token: found.next_page_token, ..request.clone() })
                        .await?;
                    found.tables.extend(page.tables);
                    found.next_page_token = page.next_page_token;
                }
                out.show(&found, |found| {
                    titled(["TABLE", "FORMAT"], found.tables.iter().map(|it| [it.name.clone(), enum_name(it.format())]))
                })
            }
            Self::Alter { table, clauses, set, unset, dry_run } => {
                let request = AlterTableRequest {
                    table: Some(table),
                    clauses,
                    set_properties: set.into_iter().collect(),
                    unset_properties: unset,
                    dry_run,
                };
                let altered = client.alter_table(request).await.map_err(after_write)?;
                print::warn(&altered.warnings);
                out.show(&altered, |altered| match altered.version {
                    _ if !altered.changed => "nothing to change\n".into(),
                    _ if altered.dry_run => "would alter the table\n".into(),
                    Some(version) => format!("altered as version {version}\n"),
                    None => "altered\n".into(),
                })
            }
            Self::Import { table, sources, options } => {
                let request = options.request(table);
                let has_key = !request.idempotency_key.is_empty();
                let imported = client.import_files(request, sources).await;
                let run = imported.map_err(|error| if has_key { error.into() } else { after_write(error) })?;
                print::warn(&run.warnings);
                out.show(&run, print::outcome)
            }
            Self::Maintain(command) => command.execute(client, out).await,
            Self::Describe(version) => {
                let request = DescribeTableRequest { measure: !out.json, ..version.request() };
                out.show(&client.describe_table(request).await?, description)
            }
            Self::History { table, version, branch, limit } => {
                let request = GetTableHistoryRequest {
                    table: Some(table),
                    version,
                    branch: branch.unwrap_or_default(),
                    limit,
                    include_undone: !out.json,
                };
                let row = |it: &Commit| {
                    let operation = if it.undone { format!("{} (undone)", it.operation) } else { it.operation.clone() };
                    [it.version.to_string(), it.committed_at.clone(), operation, it.run_id.clone()]
                };
                let history = client.table_history(request).await?;
                out.show(&history, |history| {
                    titled(["VERSION", "COMMITTED", "OPERATION", "RUN"], history.commits.iter().map(row))
                })
            }
        }
    }
}
