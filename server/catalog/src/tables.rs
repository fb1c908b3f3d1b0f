//! Listing, loading, creating, dropping, renaming and registering tables.

use std::sync::Arc;
use std::time::Duration;

use lakerun_base::cpu::blocking;
use lakerun_base::{Error, Reason, Result, error, fail};
use lakerun_iceberg::Head;
use lakerun_iceberg::client::{Metadata, NewTable, check_all_files};
use lakerun_lake::{Namespace, Place};
use lakerun_ledger::{OperationKind, TableName};
use lakerun_maintenance::Job;
use lakerun_model::format::Format;
use lakerun_model::table::State;
use lakerun_runs::{Caller, DropCheck, Grant, SEE};
use lakerun_storage::{Uri, is_local};
use tokio::time::Instant;

use crate::service::{Catalogs, Outcome, Refusal, TableId};

const NOTE_CLIENT_EVERY: Duration = Duration::from_secs(60);

pub enum Created {
    Table(Arc<Head>),
    /// Nothing is visible until the client commits it.
    Staged(Box<Metadata>),
}

fn missing() -> Error {
    error!(TableNotFound, "it does not exist")
}

/// DuckDB writes a staged table's manifests without making their folder.
async fn make_metadata_folder(location: &str) -> Result<()> {
    if !is_local(location) {
        return Ok(());
    }
    let folder = Uri::parse(location)?.local_path().join("metadata");
    blocking(move || Ok(std::fs::create_dir_all(folder)?)).await
}

/// A Delta table is not in the catalog, for all that an Iceberg client knows.
struct IsIceberg;

#[async_trait::async_trait]
impl DropCheck for IsIceberg {
    async fn check(&self, table: &dyn State) -> Result<()> {
        if table.layout().format == Format::Iceberg { Ok(()) } else { Err(missing()) }
    }
}

impl Catalogs {
    /// The names of the Iceberg tables on which the caller has a grant, sorted.
    pub async fn list_tables(&self, caller: &Caller, namespace: &Namespace) -> Outcome<Vec<String>> {
        self.check_visible(caller, namespace).await?;
        let mut names = self.lake().iceberg_tables_in(namespace).await?;
        names.retain(|name| {
            self.lake().place_of(namespace, name).is_ok_and(|place| caller.has(SEE, &place, self.lake()))
        });
        Ok(names)
    }

    pub(crate) async fn head(&self, place: &Place) -> Result<Option<Arc<Head>>> {
        if matches!(place, Place::Folder(_)) && self.lake().table(place, Format::Delta)?.load(None).await?.is_some() {
            return Ok(None);
        }
        self.lake().iceberg_table(place)?.head().await
    }

    /// Tells clean-ups that the caller may be about to write files. It comes before the caller learns of the table.
    pub(crate) async fn note_client(&self, caller: &Caller, place: &Place) -> Result<()> {
        let key = place.key();
        let is_noted = self.visits.get::<Instant>(&key).is_some_and(|at| at.elapsed() < NOTE_CLIENT_EVERY);
        if !is_noted && caller.has(&[Grant::Commit], place, self.lake()) {
            self.runs.ledger().note_client(&key).await?;
            self.visits.insert(&key, Arc::new(Instant::now()), key.len());
        }
        Ok(())
    }

    pub async fn check_table_exists(&self, caller: &Caller, table: &TableId) -> Outcome<()> {
        let place = self.place(caller, table, &[])?;
        caller.check(SEE, &place, self.lake(), "it").map_err(table.about())?;
        Ok(self.head(&place).await.and_then(|head| head.map(drop).ok_or_else(missing)).map_err(table.about())?)
    }

    pub async fn load(&self, caller: &Caller, table: &TableId) -> Outcome<Arc<Head>> {
        let place = self.place(caller, table, &[Grant::Read])?;
        let loaded = async {
            let head = self.head(&place).await?.ok_or_else(missing)?;
            self.note_client(caller, &place).await.map(|()| head)
        };
        Ok(loaded.await.map_err(table.about())?)
    }

    pub async fn create(&self, caller: &Caller, namespace: Namespace, request: &NewTable) -> Outcome<Created> {
        let table = TableId { namespace, name: request.name.clone() };
        let place = self.place(caller, &table, &[Grant::Commit])?;
        self.check_exists(&table.namespace).await?;
        let creation = async {
            self.check_free(&place).await?;
            self.visits.remove(&place.key());
            self.note_client(caller, &place).await?;
            self.lake().iceberg_table(&place)?.creation(request).await
        };
        let creation = creation.await.map_err(table.about())?;
        if request.stage_create == Some(true) {
            let planned = self.plan(caller, &place, &creation).await.map_err(table.about())?;
            make_metadata_folder(&planned.layout().location).await.map_err(table.about())?;
            return Ok(Created::Staged(planned.metadata().clone().into()));
        }
        match self.commit(caller, vec![(table.clone(), creation)]).await {
            Ok(mut heads) => Ok(Created::Table(heads.pop().ok_or_else(missing)?)),
            Err(Refusal::Other(error)) if error.reason == Reason::Conflict => {
                Err(error.with_reason(Reason::TableExists).into())
            }
            Err(refusal) => Err(refusal),
        }
    }

    async fn check_free(&self, place: &Place) -> Result<()> {
        if self.lake().detect(place, None).await?.is_some() {
            fail!(TableExists, "it exists");
        }
        Ok(())
    }

    /// A table in a folder has nothing but its files, so they go whatever `purge` says.
    pub async fn drop_table(&self, caller: &Caller, table: &TableId, purge: bool) -> Outcome<()> {
        let place = self.place(caller, table, &[Grant::Admin])?;
        let check = matches!(place, Place::Folder(_)).then_some(&IsIceberg as &dyn DropCheck);
        let dropped = self.runs.drop_at(caller, &place, purge, check).await;
        self.visits.remove(&place.key());
        Ok(dropped.and_then(|existed| existed.then_some(()).ok_or_else(missing)).map_err(table.about())?)
    }

    fn needs_ledger(&self, place: &Place, what: &str) -> Outcome<()> {
        let unsupported = || {
            Refusal::Unsupported(format!("a table's name is its folder here, so only a ledger catalog can {what} one"))
        };
        self.lake().pointer_of(place).map(drop).ok_or_else(unsupported)
    }

    pub async fn rename(&self, caller: &Caller, from: &TableId, to: &TableId) -> Outcome<()> {
        self.needs_ledger(&self.place(caller, from, &[Grant::Admin])?, "rename")?;
        let new_place = self.place(caller, to, &[Grant::Admin])?;
        self.check_exists(&to.namespace).await?;
        let table = TableName::Name(from.full_name());
        let job = Job {
            caller: caller.clone(),
            table,
            format: None,
            uuid: None,
            dry_run: false,
            progress: Default::default(),
        };
        self.maintenance.rename(&job, &TableName::Name(to.full_name())).await?;
        Ok(self.note_client(caller, &new_place).await?)
    }

    /// The caller must be an admin of the new name, and of the table's folder.
    pub async fn register(&self, caller: &Caller, table: &TableId, metadata_file: &str) -> Outcome<Arc<Head>> {
        let place = self.place(caller, table, &[Grant::Admin])?;
        self.needs_ledger(&place, "register")?;
        self.check_exists(&table.namespace).await?;
        let operations = self.runs.operations();
        let registered = async {
            let operation = operations.start(&place, OperationKind::BranchUpdate).await?;
            operations.carry_out(&operation, self.register_at(caller, &place, metadata_file)).await?;
            self.head(&place).await?.ok_or_else(missing)
        };
        Ok(registered.await.map_err(table.about())?)
    }

    async fn register_at(&self, caller: &Caller, place: &Place, metadata_file: &str) -> Result<()> {
        let lake = self.lake();
        let (catalog, identifier) =
            lake.pointer_of(place).ok_or_else(|| Error::internal("a table has no ledger catalog"))?;
        let file = Uri::parse(metadata_file)?.resolved()?.to_string();
        let Some(folder) = file.rsplit_once('/').and_then(|(parent, _)| parent.strip_suffix("/metadata")) else {
            fail!(PathNotAllowed, "{file} is not in a table's metadata folder");
        };
        let own_place = Place::Folder(folder.into());
        caller.check(&[Grant::Admin], &own_place, lake, "the table's folder")?;
        self.check_free(place).await?;
        lake.check_vacant(&own_place).await?;
        lake.check_holds_no_table(folder).await?;
        if lake.table(&own_place, Format::Delta)?.load(None).await?.is_some() {
            fail!(UnsupportedTable, "{folder} is a Delta table");
        }
        if !self.runs.ledger().unfinished(Some(own_place.key())).await?.is_empty() {
            fail!(WrongState, "a run is writing to {folder}; commit or abort that first");
        }
        let head = catalog.read_to_register(folder, &file).await?;
        if !caller.has_everywhere(&[Grant::Admin]) {
            self.check_folders(caller, None, head.layout())?;
            check_all_files(lake.storage(), &head, &lake.own_folders(head.layout())?).await?;
        }
        catalog.register(&identifier, &head).await?;
        tracing::info!(table = %place, principal = &*caller.name, folder, "registered");
        self.note_client(caller, place).await
    }
}
