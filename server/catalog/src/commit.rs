//! A client's commit, to one table or to several at once.
//!
//! Like an alteration, it is an operation in the ledger, waits for the table's turn, and is one conditional write.

use std::sync::Arc;

use futures::future::BoxFuture;
use lakerun_base::{Reason, Result, fail};
use lakerun_iceberg::Head;
use lakerun_iceberg::client::{ClientCommit, PlannedCommit};
use lakerun_lake::Place;
use lakerun_ledger::OperationKind;
use lakerun_model::format::Format;
use lakerun_model::layout::Layout;
use lakerun_runs::{Caller, FOLDER_PROPERTIES, Grant, back_off, overtaken};
use lakerun_storage::{Uri, check_exact};

use crate::service::{Catalogs, Outcome, Refusal, TableId};

const MAX_TABLES: usize = 100;

struct Change {
    table: TableId,
    place: Place,
    commit: ClientCommit,
    /// The table whose folders the commit's files were found to be in.
    checked: Layout,
}

impl Catalogs {
    /// All the commits land, or none does. Returns each table afterwards, in the order of their places.
    /// The caller must not drop this half-way.
    pub async fn commit(&self, caller: &Caller, commits: Vec<(TableId, ClientCommit)>) -> Outcome<Vec<Arc<Head>>> {
        if commits.len() > MAX_TABLES {
            fail!(LimitExceeded, "a transaction changes at most {MAX_TABLES} tables");
        }
        let is_joint = commits.len() > 1;
        let mut changes = Vec::<Change>::new();
        for (table, commit) in commits {
            let place = self.place(caller, &table, &[Grant::Commit])?;
            if is_joint && self.lake().pointer_of(&place).is_none() {
                return Err(Refusal::Unsupported("only a ledger catalog can commit to several tables at once".into()));
            }
            if changes.iter().any(|other| other.place == place) {
                fail!(InvalidRequest, "the transaction has two changes for {}", table.full_name());
            }
            if commit.creates() {
                self.check_exists(&table.namespace).await?;
            }
            // PyIceberg goes on from the reply, and never loads the table again.
            self.note_client(caller, &place).await?;
            // Manifests are read before the table's turn is taken, so that other writers need not wait for that.
            let checked = self.check_files(caller, &place, &commit).await.map_err(table.about())?;
            changes.push(Change { table, place, commit, checked });
        }
        changes.sort_by_cached_key(|change| change.place.key());
        Ok(self.under_operations(&changes, Box::pin(self.send(caller, &changes))).await?)
    }

    /// Keeps drops and renames away from each table until `work` is done.
    fn under_operations<'a, T: Send + 'a>(
        &'a self,
        changes: &'a [Change],
        work: BoxFuture<'a, Result<T>>,
    ) -> BoxFuture<'a, Result<T>> {
        let Some((first, others)) = changes.split_first() else { return work };
        Box::pin(async move {
            let operations = self.runs.operations();
            let operation = operations.start(&first.place, OperationKind::BranchUpdate).await?;
            operations.carry_out(&operation, self.under_operations(others, work)).await
        })
    }

    async fn check_files(&self, caller: &Caller, place: &Place, commit: &ClientCommit) -> Result<Layout> {
        let planned = self.plan(caller, place, commit).await?;
        let layout = planned.layout();
        self.lake().table(place, Format::Iceberg)?.check_run(&Default::default(), None).await?;
        planned.check_files(&self.lake().own_folders(layout)?).await?;
        Ok(layout.clone())
    }

    /// Applies the commit to the table as it is now, if the caller may do all that it does.
    pub(crate) async fn plan(&self, caller: &Caller, place: &Place, commit: &ClientCommit) -> Result<PlannedCommit> {
        let lake = self.lake();
        let needs = |grant| caller.check(&[grant], place, lake, "it");
        if !commit.creates() {
            // The reply, and a failed requirement, tell of the table.
            needs(Grant::Read)?;
        }
        if commit.adds_snapshots() {
            needs(Grant::Write)?;
        }
        let base = self.head(place).await?;
        match (&base, place) {
            (Some(base), _) if !commit.creates() && !commit.only_writes(base.metadata()) => needs(Grant::Admin)?,
            (None, Place::Folder(folder)) if commit.creates() => {
                if lake.detect(place, None).await?.is_some() {
                    fail!(Conflict, "Requirement failed: table already exists");
                }
                lake.check_vacant(place).await?;
                lake.check_holds_no_table(folder).await?;
            }
            _ => {}
        }
        let planned = lake.iceberg_table(place)?.plan(base, commit).await?;
        if let Some((catalog, _)) = lake.pointer_of(place).filter(|_| planned.base_layout().is_none())
            && catalog.has_had(&planned.layout().location).await?
        {
            match self.head(place).await? {
                Some(_) => fail!(Conflict, "Requirement failed: table already exists"),
                None => fail!(InvalidRequest, "its UUID is that of a table which was renamed or dropped"),
            }
        }
        if planned.base_layout().is_none_or(|base| base.fields != planned.layout().fields) {
            self.runs.limits().check_schema(&planned.layout().to_arrow())?;
        }
        self.check_folders(caller, planned.base_layout(), planned.layout())?;
        Ok(planned)
    }

    /// A table may name any file in a folder that its properties give. So only an admin of that folder can give it.
    pub(crate) fn check_folders(&self, caller: &Caller, before: Option<&Layout>, after: &Layout) -> Result<()> {
        let location = Uri::parse(&after.location)?.resolved()?;
        for key in FOLDER_PROPERTIES {
            let is_new = |folder: &&String| before.is_none_or(|before| before.properties.get(key) != Some(folder));
            let Some(folder) = after.properties.get(key).filter(is_new) else { continue };
            let real = Uri::parse(folder)?.resolved()?;
            if !location.contains(&real) {
                caller.check(
                    &[Grant::Admin],
                    &Place::Folder(real.to_string()),
                    self.lake(),
                    &format!("the folder of {key}"),
                )?;
            }
            check_exact(folder, true).and(self.lake().storage().open(folder))?;
        }
        Ok(())
    }

    async fn send(&self, caller: &Caller, changes: &[Change]) -> Result<Vec<Arc<Head>>> {
        for round in 1..=self.runs.limits().commit_tries {
            let mut turns = Vec::new();
            let mut plans = Vec::new();
            for Change { table, place, commit, checked } in changes {
                turns.push(self.runs.take_turn(place).await);
                let planned = self.plan(caller, place, commit).await.map_err(table.about())?;
                let layout = planned.layout();
                if (&layout.uuid, layout.outside_folders()) != (&checked.uuid, checked.outside_folders()) {
                    fail!(Conflict, "{} was replaced meanwhile, or has other folders now", table.full_name());
                }
                self.runs.ledger().note_outside_folders(place, layout).await?;
                plans.push(planned);
            }
            if let Some(heads) = PlannedCommit::send(&plans).await? {
                for change in changes {
                    tracing::info!(table = %change.place, principal = &*caller.name, "a client committed");
                }
                return Ok(heads);
            }
            drop(turns);
            back_off(5, round).await;
        }
        Err(overtaken(self.runs.limits()).with_reason(Reason::Conflict))
    }
}
