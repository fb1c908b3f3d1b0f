//! `lakerun read`.

use anyhow::Result;
use lakerun_client::{Changes, Client, Column, DescribeTableRequest, ReadRequest, TableRef};
use lakerun_proto::json;

use crate::options::{self, split_list};
use crate::output::OutputOptions;

/// A table at one version.
#[derive(clap::Args)]
pub struct Version {
    /// [catalog.]namespace.table, a saved table, or a path (anything with a /)
    #[arg(value_parser = options::table)]
    table: TableRef,
    /// An Iceberg snapshot id or a Delta version [default: the newest]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    version: Option<i64>,
    /// The version at this time: "2024-01-15 10:30:00", ISO 8601 with an offset, or milliseconds since 1970
    #[arg(long, value_name = "TIME")]
    timestamp: Option<String>,
    /// An Iceberg branch or tag
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
    /// The zone of --timestamp [default: the server's], and of filters and formats [default: UTC]
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
}

impl Version {
    pub fn request(self) -> DescribeTableRequest {
        DescribeTableRequest {
            table: Some(self.table),
            version: self.version,
            timestamp: self.timestamp.unwrap_or_default(),
            time_zone: self.time_zone.unwrap_or_default(),
            branch: self.branch.unwrap_or_default(),
            measure: false,
        }
    }
}

/// A list of `NAME[:TYPE]`, or one column as the protocol's JSON.
pub fn columns(lists: &[String]) -> Result<Vec<Column>> {
    let column = |item: String| {
        let (name, ty) = match item.strip_prefix('`').and_then(|rest| rest.rsplit_once('`')) {
            Some((name, rest)) => (name.replace("``", "`"), rest.trim_start_matches(':')),
            None => item.split_once(':').map_or((item.clone(), ""), |(name, ty)| (name.into(), ty)),
        };
        Column { name, r#type: ty.into(), ..Column::default() }
    };
    let list = |list: &String| match list.starts_with('{') {
        true => Ok(vec![json::from_bytes(list.as_bytes())?]),
        false => Ok(split_list(list).map(column).collect()),
    };
    Ok(lists.iter().map(list).collect::<Result<Vec<Vec<_>>>>()?.concat())
}

#[derive(clap::Args)]
pub struct Read {
    #[command(flatten)]
    version: Version,
    /// NAME or NAME:TYPE, separated by commas, or one column as JSON: {"name": "at", "format": "dd.MM.yyyy"}
    #[arg(long, value_name = "LIST")]
    columns: Vec<String>,
    /// A SQL condition
    #[arg(long, value_name = "SQL")]
    filter: Option<String>,
    /// Read the changes after this version, up to --version or the newest. -1 gives all since the table was created
    #[arg(long, value_name = "N", allow_negative_numbers = true, group = "changes")]
    after_version: Option<i64>,
    /// Read the changes after this time
    #[arg(long, value_name = "TIME", group = "changes")]
    after_timestamp: Option<String>,
    /// Among changes, pair the rows that are equal in these columns as updates
    #[arg(long, value_name = "LIST", requires = "changes")]
    keys: Option<String>,
    #[command(flatten)]
    output: OutputOptions,
}

impl Read {
    pub(crate) async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let DescribeTableRequest { table, version, timestamp, time_zone, branch, .. } = self.version.request();
        let columns = columns(&self.columns)?;
        let filter = self.filter.unwrap_or_default();
        let changes = (self.after_version.is_some() || self.after_timestamp.is_some()).then(|| Changes {
            after_version: self.after_version,
            after_timestamp: self.after_timestamp.unwrap_or_default(),
            keys: options::column_names(self.keys.as_deref()),
        });
        let request = ReadRequest { changes, table, columns, filter, version, timestamp, time_zone, branch, splits: 1 };
        self.output.write(json, async { Ok(client.read(&request).await?) }).await
    }
}
