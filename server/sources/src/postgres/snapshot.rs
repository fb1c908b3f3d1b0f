//! The database at one place in its WAL, and the rows of its tables there.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use lakerun_base::ambient::random;
use lakerun_base::budget::MIB;
use lakerun_base::cpu::compute;
use lakerun_base::{Reason, Result};
use lakerun_pipes::Mapping;
use serde::Deserialize;

use super::catalog::{BEGIN, Catalog, SourceTable, oid_list};
use super::connection::{Connection, identifier, lost, parse_lsn};
use super::source::PostgresSource;
use super::values::rows_of_copy;

const BATCH_BYTES: usize = 2 * MIB;
/// Each piece makes its own files, so a small table is one piece.
const LEAST_PIECE_BYTES: u64 = 64 << 20;
const MOST_PIECE_BYTES: u64 = 2 << 30;
/// Well below the streams that a run may have.
const MAX_PIECES: u64 = 2000;

/// It has exactly the transactions whose commit records start before `lsn`.
pub struct Snapshot {
    pub lsn: u64,
    pub catalog: Catalog,
    name: String,
    /// The snapshot lasts as long as this connection's transaction.
    _holder: Connection,
}

/// Some pages of a table, or of each of its partitions. The last piece has no end.
#[derive(Clone, Copy, Default)]
pub struct Piece {
    pub number: u64,
    first_page: u64,
    end_page: Option<u64>,
}

fn enter(name: &str) -> String {
    format!("{BEGIN}; SET TRANSACTION SNAPSHOT '{name}'")
}

/// Cuts a table into pieces for so many `readers`.
pub async fn pieces(connection: &mut Connection, table: &SourceTable, readers: u64) -> Result<Vec<Piece>> {
    #[derive(Deserialize)]
    struct Size {
        bytes: u64,
        most_pages: u64,
    }
    let sql = format!(
        "SELECT coalesce(sum(size), 0)::int8 AS bytes, coalesce(max(size), 0) / current_setting('block_size')::int AS most_pages
        FROM unnest({}) leaf, pg_relation_size(leaf) size",
        oid_list(table.shape.files.iter().map(|file| file.table))
    );
    let Size { bytes, most_pages } = connection.select(&sql).await?.pop().ok_or_else(|| lost("a query gave no row"))?;
    let count = (bytes / LEAST_PIECE_BYTES).min(readers).max(bytes / MOST_PIECE_BYTES).clamp(1, MAX_PIECES);
    let start = |number| most_pages * number / count;
    let piece =
        |number| Piece { number, first_page: start(number), end_page: (number + 1 < count).then(|| start(number + 1)) };
    Ok((0..count).map(piece).collect())
}

impl Snapshot {
    /// It waits for the transactions that are open.
    pub async fn take(source: &PostgresSource, mapping: &Mapping, slot: &str) -> Result<Self> {
        let mut replication = Connection::open_for_replication(&source.address).await?;
        replication.patience = Duration::MAX;
        let sql = format!(
            "CREATE_REPLICATION_SLOT {slot}_{:08x} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
            random() as u32
        );
        let [_, lsn, exported, ..] = &replication.query(&sql).await?.concat()[..] else {
            return Err(lost("it gave no snapshot"));
        };
        // Exported again, it outlives the temporary slot.
        let mut holder = Connection::open(&source.address).await?;
        let name = holder.value(&format!("{}; SELECT pg_export_snapshot()", enter(exported))).await?;
        drop(replication);
        let catalog = Catalog::read(&mut holder, source, mapping).await?;
        Ok(Self { lsn: parse_lsn(lsn)?, catalog, name, _holder: holder })
    }

    /// The rows in `schema`, which has the table's columns. After an error the connection is of no more use.
    ///
    /// A table that was truncated or rewritten since the snapshot seems empty, so its shape must be checked afterwards.
    pub async fn read<'a>(
        &self,
        connection: &'a mut Connection,
        table: &SourceTable,
        piece: Piece,
        schema: SchemaRef,
    ) -> Result<Rows<'a>> {
        connection.query(&enter(&self.name)).await.map_err(|error| error.with_reason(Reason::Unavailable))?;
        let columns = Vec::from_iter(table.shape.columns.iter().map(|column| identifier(&column.name))).join(", ");
        let from = (piece.first_page > 0).then(|| format!("ctid >= '({},0)'", piece.first_page));
        let to = piece.end_page.map(|end| format!("ctid < '({end},0)'"));
        let conditions = Vec::from_iter(from.into_iter().chain(to).chain(["true".into()])).join(" AND ");
        let relation = table.listed.relation();
        connection
            .send(&format!("COPY (SELECT {columns} FROM {relation} WHERE {conditions}) TO STDOUT; COMMIT"))
            .await?;
        Ok(Rows { connection, schema, has_ended: false })
    }
}

pub struct Rows<'a> {
    connection: &'a mut Connection,
    schema: SchemaRef,
    has_ended: bool,
}

impl Rows<'_> {
    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let mut lines = Vec::new();
        let mut count = 0;
        while !self.has_ended && lines.len() < BATCH_BYTES {
            let message = match self.connection.arrived()? {
                Some(message) => message,
                None => self.connection.next().await?,
            };
            self.has_ended = message.is_ready_for_query();
            if message.is_copy_data() {
                lines.extend_from_slice(&message.payload);
                count += 1;
            }
        }
        let schema = self.schema.clone();
        if count == 0 { Ok(None) } else { compute(move || rows_of_copy(&lines, count, &schema)).await.map(Some) }
    }
}
