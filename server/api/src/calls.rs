//! `RunService`. Its JSON actions call these same methods.

use std::collections::BTreeMap;
use std::sync::Arc;

use lakerun_base::{Error, Result};
use lakerun_ledger::RunView;
use lakerun_maintenance::Maintenance;
use lakerun_pipes::Pipes;
use lakerun_proto::v1::run_service_server::RunService;
use lakerun_proto::v1::{
    AbortRunRequest, BeginRunRequest, CommitRunRequest, CommitRunsRequest, CommitRunsResponse, GetRunRequest,
    ImportFilesRequest, ListRunsRequest, ListRunsResponse, RenewRunRequest, ResolveRunRequest, Run, TableRef,
};
use lakerun_runs::{Caller, Runs};
use lakerun_sources::{Posts, Sources};
use lakerun_sql::{CheckedCommit, Engine, JointOptions};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use crate::call::{Call, refusal};
use crate::messages;

/// Short names for tables, each with its default run options.
pub type SavedTables = BTreeMap<String, BeginRunRequest>;

#[derive(Clone)]
pub(crate) struct Calls {
    pub runs: Arc<Runs>,
    pub maintenance: Maintenance,
    pub pipes: Pipes,
    pub sources: Sources,
    pub posts: Posts,
    pub sql: Arc<Engine>,
    pub saved: Arc<SavedTables>,
    pub tasks: TaskTracker,
    /// The server takes nothing new.
    pub draining: CancellationToken,
    /// The grace period is over: attempts, reads and statements in progress fail.
    pub stop: CancellationToken,
}

pub(crate) type Reply<T> = Result<Response<T>, Status>;

impl Calls {
    /// Runs a call on a task of its own, so that a caller who leaves cannot stop it half-way.
    pub async fn detached<M, T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &'static str,
        request: Request<M>,
        work: impl FnOnce(Arc<Runs>, Caller, M) -> F,
    ) -> Reply<T> {
        let (Call { caller, span, .. }, message) = Call::open(name, request)?;
        let task = self.tasks.spawn(work(self.runs.clone(), caller, message).instrument(span.clone()));
        task.await.map_err(Error::internal).flatten().map(Response::new).map_err(|error| refusal(&span, error))
    }

    /// Runs a call that changes nothing, and so may end when its caller leaves.
    pub async fn attached<M, T, F: Future<Output = Result<T>>>(
        &self,
        name: &'static str,
        request: Request<M>,
        work: impl FnOnce(Call, M) -> F,
    ) -> Reply<T> {
        let (call, message) = Call::open(name, request)?;
        let _tracked = self.tasks.token();
        match work(call.clone(), message).instrument(call.span.clone()).await {
            Ok(message) => Ok(Response::from_parts(call.take_reply_metadata(), message, Default::default())),
            Err(error) => Err(call.refusal(error)),
        }
    }

    async fn on_run<M, F: Future<Output = Result<RunView>> + Send + 'static>(
        &self,
        name: &'static str,
        request: Request<M>,
        work: impl FnOnce(Arc<Runs>, Caller, M) -> F,
    ) -> Reply<Run> {
        self.detached(name, request, work).await.map(|view| view.map(messages::run))
    }

    fn saved(&self, table: Option<&TableRef>) -> Option<&BeginRunRequest> {
        self.saved.get(&table.filter(|table| table.path.is_empty())?.name)
    }

    /// Fills in the defaults of a saved table, if the request names one.
    pub fn with_defaults(&self, request: BeginRunRequest) -> Result<BeginRunRequest> {
        match self.saved(request.table.as_ref()) {
            Some(defaults) => messages::over_defaults(request, defaults.clone()),
            None => Ok(request),
        }
    }
}

#[tonic::async_trait]
impl RunService for Calls {
    async fn begin_run(&self, request: Request<BeginRunRequest>) -> Reply<Run> {
        let request = request.map(|request| self.with_defaults(request));
        self.on_run("BeginRun", request, async |runs, caller, request| {
            runs.begin(&caller, messages::run_to_begin(request?)?).await
        })
        .await
    }

    async fn import_files(&self, request: Request<ImportFilesRequest>) -> Reply<Run> {
        let request = request.map(|request| (self.with_defaults(request.run.unwrap_or_default()), request.sources));
        self.on_run("ImportFiles", request, async |runs, caller, (run, sources)| {
            let _slot = runs.streams().take_slot(&caller)?;
            runs.import(&caller, messages::run_to_begin(run?)?, &sources).await
        })
        .await
    }

    async fn commit_run(&self, request: Request<CommitRunRequest>) -> Reply<Run> {
        let sql = self.sql.clone();
        self.on_run("CommitRun", request, async move |_, caller, request| {
            let id = request.run_id.clone();
            let checks = request.checks.clone();
            sql.commit_checked(&caller, &id, messages::commit_request(request), &checks).await
        })
        .await
    }

    async fn commit_runs(&self, request: Request<CommitRunsRequest>) -> Reply<CommitRunsResponse> {
        let sql = self.sql.clone();
        self.detached(
            "CommitRuns",
            request,
            async move |_, caller, CommitRunsRequest { runs, allow_partial, dry_run }| {
                let commit = |run: CommitRunRequest| CheckedCommit {
                    run_id: run.run_id.clone(),
                    checks: run.checks.clone(),
                    request: messages::commit_request(run),
                };
                let options = JointOptions { allow_partial, dry_run };
                let committed =
                    sql.commit_all_checked(&caller, runs.into_iter().map(commit).collect(), options).await?;
                Ok(CommitRunsResponse {
                    runs: committed.runs.into_iter().map(messages::run).collect(),
                    atomic: committed.is_atomic,
                })
            },
        )
        .await
    }

    async fn abort_run(&self, request: Request<AbortRunRequest>) -> Reply<Run> {
        self.on_run("AbortRun", request, async |runs, caller, request| {
            runs.abort(&caller, &request.run_id, &request.reason).await
        })
        .await
    }

    async fn resolve_run(&self, request: Request<ResolveRunRequest>) -> Reply<Run> {
        self.on_run("ResolveRun", request, async |runs, caller, request| {
            runs.resolve(&caller, &request.run_id, messages::resolution(&request)?).await
        })
        .await
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<Run> {
        self.on_run("GetRun", request, async |runs, caller, request| runs.get(&caller, &request.run_id).await).await
    }

    async fn renew_run(&self, request: Request<RenewRunRequest>) -> Reply<Run> {
        self.on_run("RenewRun", request, async |runs, caller, request| {
            runs.renew(&caller, &request.run_id, request.lease_seconds).await
        })
        .await
    }

    async fn list_runs(&self, mut request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        if let Some(saved) = self.saved(request.get_ref().table.as_ref()) {
            request.get_mut().table.clone_from(&saved.table);
        }
        self.detached("ListRuns", request, async |runs, caller, request| {
            let (page, next) = runs.list(&caller, &messages::run_filter(request)?).await?;
            let runs = page.into_iter().map(messages::listed_run).collect();
            Ok(ListRunsResponse { runs, next_page_token: next.unwrap_or_default() })
        })
        .await
    }
}
