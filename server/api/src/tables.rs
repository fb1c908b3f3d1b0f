//! `TableService`. Its JSON actions call these same methods.

use std::sync::Arc;

use futures::TryStreamExt;
use lakerun_base::budget::Budget;
use lakerun_base::{Result, fail};
use lakerun_lake::Recovered;
use lakerun_maintenance::{Altered, MAX_CLAUSES};
use lakerun_model::history::RUN_ID_KEY;
use lakerun_model::partition;
use lakerun_model::predicate::Predicate;
use lakerun_model::schema::{Field, Type};
use lakerun_model::view::{At, Listing, Reference};
use lakerun_proto::v1::table_service_server::TableService;
use lakerun_proto::v1::{
    AlterTableRequest, AlterTableResponse, Commit, DescribeTableRequest, GetTableHistoryRequest, ListTablesRequest,
    ListTablesResponse, RegisterTablesRequest, RegisterTablesResponse, Table, TableColumn, TableHistory,
};
use lakerun_proto::v1::{TableReference, TableSize};
use lakerun_rows::read::{Scan, Split};
use lakerun_runs::Grant;
use lakerun_tables::alter::Clause;
use tonic::Request;

use crate::calls::{Calls, Reply};
use crate::ipc::frame_schema;
use crate::messages::{given, table_ref, time};
use crate::status::not_to_repeat;

/// The default and the most.
const PAGE_TABLES: (u32, u32) = (1000, 10_000);
const COMMITS: (u32, u32) = (100, 1000);

fn count(asked: u32, (default, most): (u32, u32)) -> usize {
    given(asked).unwrap_or(default).min(most) as usize
}

fn type_text(ty: &Type) -> String {
    match ty {
        Type::Struct(members) => {
            let members: Vec<_> =
                members.iter().map(|member| format!("{}:{}", member.name, type_text(&member.ty))).collect();
            format!("struct<{}>", members.join(","))
        }
        Type::List(element) => format!("list<{}>", type_text(&element.ty)),
        Type::Map(key, value) => format!("map<{},{}>", type_text(&key.ty), type_text(&value.ty)),
        simple => simple.to_string(),
    }
}

fn column(field: &Field) -> TableColumn {
    TableColumn { name: field.name.clone(), r#type: type_text(&field.ty), nullable: !field.required }
}

/// Where the table's metadata does not tell how many rows are left, they are counted.
async fn size_of(listing: Listing, budget: &Arc<Budget>) -> Result<TableSize> {
    let files = &listing.files;
    let stated = files.iter().map(|file| file.rows.filter(|_| !file.has_deletes())).sum::<Option<u64>>();
    let size = TableSize {
        files: files.len() as u64,
        bytes: files.iter().map(|file| file.bytes).sum(),
        rows: stated,
        files_with_deletes: files.iter().filter(|file| file.has_deletes()).count() as u64,
    };
    if stated.is_some() {
        return Ok(size);
    }
    let batches = Scan::new(listing, vec![], Predicate::Anything, budget.clone())?.read(Split::default());
    let counted = batches.try_fold(0, |rows, batch| std::future::ready(Ok(rows + batch.num_rows() as u64))).await;
    Ok(TableSize { rows: counted.ok(), ..size })
}

fn commit(mut commit: lakerun_model::view::Commit, undone: bool) -> Commit {
    Commit {
        version: commit.version,
        committed_at: time(Some(commit.time_ms)),
        operation: commit.operation,
        run_id: commit.properties.remove(RUN_ID_KEY).unwrap_or_default(),
        properties: commit.properties,
        undone,
    }
}

#[tonic::async_trait]
impl TableService for Calls {
    async fn list_tables(&self, request: Request<ListTablesRequest>) -> Reply<ListTablesResponse> {
        self.attached("ListTables", request, async |call, request| {
            let namespace = given(request.namespace).map(|name| lakerun_lake::split_namespace(&name)).transpose()?;
            let catalogs =
                if request.catalog.is_empty() { self.runs.lake().catalog_names() } else { vec![&*request.catalog] };
            let mut found = Vec::new();
            for catalog in catalogs {
                found.extend(
                    self.runs.tables().list(&call.caller, catalog, namespace.clone().unwrap_or_default()).await?,
                );
            }
            found.retain(|table| table.full_name > request.page_token);
            found.sort_by(|a, b| a.full_name.cmp(&b.full_name));
            let size = count(request.page_size, PAGE_TABLES);
            let next_page_token = if found.len() > size { found[size - 1].full_name.clone() } else { String::new() };
            let tables = found
                .into_iter()
                .take(size)
                .map(|it| table_ref(lakerun_ledger::TableName::Name(it.full_name), it.format));
            Ok(ListTablesResponse { tables: tables.collect(), next_page_token })
        })
        .await
    }

    async fn alter_table(&self, request: Request<AlterTableRequest>) -> Reply<AlterTableResponse> {
        let calls = self.clone();
        let altered = self.detached("AlterTable", request, async move |runs, caller, request| {
            let _slot = runs.streams().take_slot(&caller)?;
            let AlterTableRequest { table, clauses: texts, set_properties, unset_properties, dry_run } = request;
            let (job, _) = calls.job(&caller, table, dry_run)?;
            let set = set_properties.into_iter().map(|(key, value)| Clause::SetProperty { key, value });
            let mut clauses: Vec<_> = unset_properties.into_iter().map(Clause::UnsetProperty).chain(set).collect();
            if texts.len() > MAX_CLAUSES {
                fail!(LimitExceeded, "an alteration has at most {MAX_CLAUSES} clauses");
            }
            for text in texts {
                clauses.extend(calls.sql.parse_alteration(text).await?);
            }
            let Altered { changed, version, warnings } = calls.maintenance.alter(&job, &clauses).await?;
            Ok(AlterTableResponse { changed, version, warnings, dry_run })
        });
        altered.await.map_err(not_to_repeat)
    }

    async fn register_tables(&self, request: Request<RegisterTablesRequest>) -> Reply<RegisterTablesResponse> {
        self.detached("RegisterTables", request, async |runs, caller, request| {
            caller.check_everywhere(&[Grant::Admin])?;
            let Recovered { tables, warnings } = runs.lake().recover_catalog(&request.catalog, request.dry_run).await?;
            Ok(RegisterTablesResponse { tables, warnings })
        })
        .await
    }

    async fn describe_table(&self, request: Request<DescribeTableRequest>) -> Reply<Table> {
        self.attached("DescribeTable", request, async |call, request| {
            let measures = request.measure;
            let (table, format, at) = self.version_of(request)?;
            let view = self.runs.tables().view(&call.caller, &table, format, &at).await?;
            let size = if measures {
                Some(size_of(view.list(&Predicate::Anything).await?, self.runs.budget()).await?)
            } else {
                None
            };
            let reference = |Reference { name, is_tag, version }| TableReference { name, tag: is_tag, version };
            let layout = view.layout();
            Ok(Table {
                table: Some(table_ref(table, layout.format)),
                location: layout.location.clone(),
                version: view.pin().version,
                columns: layout.fields.iter().map(column).collect(),
                schema: frame_schema(&layout.to_arrow())?,
                partition_by: partition::describe(layout),
                properties: view.properties(),
                uuid: layout.uuid.clone(),
                format_version: view.format_version(),
                references: view.references().into_iter().map(reference).collect(),
                size,
            })
        })
        .await
    }

    async fn get_table_history(&self, request: Request<GetTableHistoryRequest>) -> Reply<TableHistory> {
        self.attached(
            "GetTableHistory",
            request,
            async |call, GetTableHistoryRequest { table, version, branch, limit, include_undone }| {
                let (table, format, at) =
                    self.version_of(DescribeTableRequest { table, version, branch, ..Default::default() })?;
                let view = self.runs.tables().view(&call.caller, &table, format, &at).await?;
                let most = count(limit, COMMITS);
                let history = view.history(most).await.map_err(|error| error.about_table(table.as_str()))?;
                let undone = if include_undone && matches!(at, At::Newest) { view.undone() } else { vec![] };
                let mut undone = undone.into_iter().peekable();
                let mut commits = Vec::new();
                for kept in history {
                    let later = std::iter::from_fn(|| undone.next_if(|it| it.time_ms >= kept.time_ms));
                    commits.extend(later.map(|it| commit(it, true)));
                    commits.push(commit(kept, false));
                }
                commits.truncate(most);
                Ok(TableHistory { commits })
            },
        )
        .await
    }
}
