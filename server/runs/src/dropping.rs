//! Dropping a table. From the moment that the drop is in the ledger until it is finished, no run can begin there.

use std::collections::BTreeSet;

use lakerun_base::{Reason, Result, fail};
use lakerun_lake::{Dropped, Place, TableDrop};
use lakerun_ledger::{Lease, OperationKind, Plan, TableName};
use lakerun_model::table::State;
use lakerun_model::versions::ReferencedFiles;

use crate::access::{Caller, Grant};
use crate::service::Runs;

/// A caller's own conditions for a drop.
#[async_trait::async_trait]
pub trait DropCheck: Sync {
    /// Nothing that lakerun does can change `table` between this and the drop.
    async fn check(&self, table: &dyn State) -> Result<()>;
}

/// The table was created empty for the layout with this UUID, and is still as it was then.
struct Unused<'a>(&'a str);

#[async_trait::async_trait]
impl DropCheck for Unused<'_> {
    async fn check(&self, table: &dyn State) -> Result<()> {
        if !table.awaits_first_commit(self.0) {
            fail!(Conflict, "the table that the run created has been used since, and stays");
        }
        Ok(())
    }
}

impl Runs {
    /// Removes the table that was created for an aborted run's layout, unless anyone has changed it, or another
    /// run is writing to it.
    pub(crate) async fn drop_unused(&self, place: &Place, uuid: &str) -> Result<()> {
        if !self.lake().detect(place, None).await?.is_some_and(|table| table.awaits_first_commit(uuid)) {
            return Ok(());
        }
        let operation = match self.operations.start(place, OperationKind::Drop).await {
            Err(error) if error.reason == Reason::WrongState => return Ok(()),
            started => started?,
        };
        let check = Unused(uuid);
        let dropping = self.drop_under(&operation.lease, place, self.lake().must_purge(place), Some(&check));
        match self.operations.carry_out(&operation, dropping).await {
            Ok(_) => tracing::info!(table = %place, "removed a table that never got its first commit"),
            Err(error) if error.reason == Reason::Conflict => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Returns false if there is no such table.
    pub async fn drop_table(&self, caller: &Caller, table: &TableName, purge: bool) -> Result<bool> {
        self.drop_checked(caller, table, purge, None).await
    }

    /// Drops the table only if it passes `check`.
    pub async fn drop_checked(
        &self,
        caller: &Caller,
        table: &TableName,
        purge: bool,
        check: Option<&dyn DropCheck>,
    ) -> Result<bool> {
        let dropped = async { self.drop_at(caller, &self.tables.locate(table).await?, purge, check).await };
        dropped.await.map_err(|error| error.about_table(table.as_str()))
    }

    pub async fn drop_at(
        &self,
        caller: &Caller,
        place: &Place,
        purge: bool,
        check: Option<&dyn DropCheck>,
    ) -> Result<bool> {
        caller.check(&[Grant::Admin], place, self.lake(), "it")?;
        let operation = self.operations.start(place, OperationKind::Drop).await?;
        let dropped =
            self.operations.carry_out(&operation, self.drop_under(&operation.lease, place, purge, check)).await?;
        tracing::info!(table = %place, principal = &*caller.name, dropped, "dropping a table");
        Ok(dropped)
    }

    async fn drop_under(
        &self,
        lease: &Lease,
        place: &Place,
        purge: bool,
        check: Option<&dyn DropCheck>,
    ) -> Result<bool> {
        if let Some(Plan::Drop(earlier)) = &lease.unfinished {
            self.resume_drop(lease, earlier).await?;
        }
        let table = match self.lake().detect(place, None).await {
            Ok(table) => table,
            Err(error) => {
                let planned = TableDrop::of_unreadable(place, purge, &error).filter(|_| check.is_none());
                let planned = planned.ok_or(error)?;
                self.lake().check_catalog_drops(place, purge).await?;
                return self.begin_drop(lease, &planned).await.map(|()| true);
            }
        };
        let Some(table) = table else {
            return self.ledger.forget_table(lease).await.map(|()| lease.unfinished.is_some());
        };
        if let Some(check) = check {
            check.check(&*table).await?;
        }
        let (planned, unreferenced) = self.lake().plan_drop(place, &*table, purge).await?;
        if !unreferenced.is_empty() {
            let staged = self.unfinished_files().await?;
            if let Some(uri) = unreferenced.iter().find(|uri| staged.has(uri)) {
                fail!(WrongState, "its folder holds a file of another table's run, which has not ended: {uri}");
            }
            self.lake().check_no_neighbour(table.layout(), &unreferenced, self.ledger.outside_folders().await?).await?;
        }
        self.begin_drop(lease, &planned).await.map(|()| true)
    }

    /// The files of all runs that have not ended. One of another table may stage its files in this one's folder.
    pub async fn unfinished_files(&self) -> Result<ReferencedFiles> {
        let keys: BTreeSet<_> = self.ledger.unfinished(None).await?.iter().map(|run| run.spec.place.key()).collect();
        let mut staged = ReferencedFiles::default();
        for key in keys {
            self.ledger.unfinished_files(&key).await?.iter().try_for_each(|uri| staged.insert(uri).map(drop))?;
        }
        Ok(staged)
    }

    async fn begin_drop(&self, lease: &Lease, planned: &TableDrop) -> Result<()> {
        self.ledger.set_plan(lease, Some(&Plan::Drop(planned.clone()))).await?;
        self.note_outcome(lease, self.lake().finish_drop(planned).await).await
    }

    /// Finishes a drop that an earlier holder of the lease began.
    pub async fn resume_drop(&self, lease: &Lease, planned: &TableDrop) -> Result<()> {
        let dropped = match self.lake().finish_drop(planned).await {
            // Some of the folder may be gone already, so the table must not go back into use.
            Ok(Dropped::Refused(refusal))
                if refusal.reason == Reason::AccessDenied && matches!(planned.place, Place::Folder(_)) =>
            {
                Err(refusal)
            }
            dropped => dropped,
        };
        self.note_outcome(lease, dropped).await
    }

    async fn note_outcome(&self, lease: &Lease, dropped: Result<Dropped>) -> Result<()> {
        match dropped.map_err(|error| error.about("the drop has begun, and the server will go on with it"))? {
            Dropped::Yes => self.ledger.forget_table(lease).await,
            Dropped::Refused(refusal) => self.ledger.set_plan(lease, None).await.and(Err(refusal)),
        }
    }
}
