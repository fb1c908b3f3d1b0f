//! `ImportFiles`: a run whose one stream is files that exist already.

use std::collections::HashSet;

use lakerun_base::{Error, Result, fail, join_name};
use lakerun_lake::{FoundFile, Place};
use lakerun_ledger::{CommitRequest, Run, RunState, RunView};
use lakerun_model::layout::Layout;
use lakerun_model::predicate::Predicate;
use lakerun_model::table::State;
use lakerun_model::view::Naming;
use lakerun_storage::Uri;
use lakerun_tables::import::{Import, already_in, folder_columns};

use crate::access::{Caller, Grant};
use crate::attempt::added_ids;
use crate::request::NewRun;
use crate::service::Runs;

const STREAM: &str = "import";

impl Runs {
    /// Each of `sources` is a Parquet file or a folder of them. Whatever happens, the run deletes none of them.
    pub async fn import(&self, caller: &Caller, mut request: NewRun, sources: &[String]) -> Result<RunView> {
        let table = request.table.clone();
        let about_table = |error: Error| error.about_table(table.as_str());
        let place = self.tables.locate(&table).await.map_err(about_table)?;
        caller.check(&[Grant::Commit], &place, self.lake(), "it").map_err(about_table)?;
        caller.check(&[Grant::Write], &place, self.lake(), "it").map_err(about_table)?;
        // A repeated call needs its sources no more.
        let earlier = self.run_with_key(&place, &request.options).await.map_err(about_table)?;
        if let Some(RunView { run, .. }) =
            earlier.filter(|it| it.run.state != RunState::Open && it.run.spec.options.imports)
        {
            return Ok(RunView { replayed: true, ..self.commit(caller, &run.id, &CommitRequest::default()).await? });
        }
        let found = self.lake().detect(&place, None).await.map_err(about_table)?;
        let files = self.find_files(caller, found.as_deref().map(State::layout), sources).await?;

        let options = &mut request.options;
        options.imports = true;
        let is_defined_here = options.overwrite_schema || found.is_none();
        if is_defined_here && options.partition_by.is_empty() {
            options.partition_by = folder_columns(&files).iter().map(|name| join_name([name.as_str()])).collect();
        }
        let view = self.begin(caller, request).await?;
        let run = &view.run;
        if !run.spec.options.imports {
            fail!(InvalidRequest, "{table}: the idempotency_key is that of run {}, which is no import", run.id);
        }
        let conversion = run.spec.options.conversion.clone();
        let import = Import { storage: self.lake().storage().clone(), files, budget: self.budget.clone(), conversion };
        if run.state == RunState::Open
            && !run.spec.drops_rows()
            && let Err(error) = self.renewing(run, self.stage_files(run, &import)).await
        {
            if let Err(cause) = self.abort(caller, &run.id, &error.to_string()).await {
                tracing::warn!(run_id = run.id, %cause, "a failed import is left to expire");
            }
            return Err(about_table(error));
        }
        let committed = self.commit(caller, &run.id, &CommitRequest::default()).await?;
        Ok(RunView { replayed: view.replayed && run.state != RunState::Open, ..committed })
    }

    async fn find_files(&self, caller: &Caller, table: Option<&Layout>, sources: &[String]) -> Result<Vec<FoundFile>> {
        let may_read =
            |uri: String| caller.check(&[Grant::Read], &Place::Folder(uri), self.lake(), "a source of the import");
        let mut files = Vec::new();
        let mut seen = HashSet::new();
        for source in sources {
            let source = Uri::parse_given(source)?;
            may_read(source.resolved()?.to_string())?;
            let room = (self.limits.files_per_run as usize).saturating_sub(files.len());
            let found = self.lake().files_at(&source, table, room).await?;
            if found.is_empty() {
                fail!(InvalidRequest, "{source} holds no files");
            }
            for found in found {
                // A link may have led elsewhere.
                may_read(found.file.uri.clone())?;
                if !seen.insert(Uri::parse(&found.file.uri)?.key()) {
                    fail!(InvalidRequest, "the sources name {} twice", found.file.uri);
                }
                files.push(found);
            }
        }
        if files.is_empty() {
            fail!(InvalidRequest, "sources is required");
        }
        for run in self.ledger.unfinished(None).await?.iter().filter(|run| !run.spec.options.imports) {
            // A file is named after the run that staged it.
            if let Some(found) = files.iter().find(|found| found.file.uri.contains(&run.id)) {
                fail!(
                    InvalidRequest,
                    "{} belongs to a run that has not ended, and may still be deleted",
                    found.file.uri
                );
            }
        }
        Ok(files)
    }

    async fn stage_files(&self, run: &Run, import: &Import) -> Result<()> {
        let (run, id) = self.ledger.start_attempt(&run.id, STREAM, &self.limits).await?;
        let uris: Vec<_> = import.files.iter().map(|found| found.file.uri.clone()).collect();
        self.ledger.name_imported_files(&id, &uris, self.limits.files_per_run).await?;
        let schema = import.schema(run.layout()).await?;
        self.limits.check_schema(&schema)?;
        let run = self.fit_layout(run, &schema).await?;
        let whole = run.layout().ok_or_else(|| Error::internal("the run has no layout"))?;
        let added_ids = added_ids(&run.spec, whole, &schema)?;
        let head = self.head_for(&run).await?;
        let naming = match &head {
            Some(head) => head.view()?.list(&Predicate::NOTHING).await?.naming,
            None => Naming::default(),
        };
        let files = import.describe(&run.spec.restrict(whole, &added_ids), &naming).await?;
        if let Some(head) = head
            && let Some(uri) = already_in(&*head, &files).await?
        {
            fail!(InvalidRequest, "{uri} is in the table already; name only the files or folders that are new");
        }
        self.ledger.seal(&id, files.iter().map(|file| file.rows as i64).sum(), &files, &added_ids).await
    }
}
