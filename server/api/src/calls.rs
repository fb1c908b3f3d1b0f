//! `RunService`. Its JSON actions call these same methods.

use std::collections::BTreeMap;
use std::sync::Arc;

use lakerun_proto::v1::run_service_server::RunService;
use lakerun_proto::v1::*;
use lakerun_runs::{RunView, Runs};
use lakerun_tables::{Error, Result};
use prost::Message;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status};

use crate::messages;
use crate::status::status;

/// Short names for tables, each with its default run options.
pub type SavedTables = BTreeMap<String, BeginRunRequest>;

#[derive(Clone)]
pub(crate) struct Calls {
    pub runs: Arc<Runs>,
    pub saved: Arc<SavedTables>,
    pub tasks: TaskTracker,
}

type Reply<T> = Result<Response<T>, Status>;

impl Calls {
    /// Runs a call on a task of its own, so that a caller who leaves cannot stop it half-way.
    async fn detached<T: Send + 'static>(&self, call: impl Future<Output = Result<T>> + Send + 'static) -> Reply<T> {
        self.tasks.spawn(call).await.map_err(Error::internal).flatten().map(Response::new).map_err(status)
    }

    async fn on_run<F>(&self, call: impl FnOnce(Arc<Runs>) -> F) -> Reply<Run>
    where
        F: Future<Output = Result<RunView>> + Send + 'static,
    {
        self.detached(call(self.runs.clone())).await.map(|view| view.map(messages::run))
    }

    fn saved(&self, table: Option<&TableRef>) -> Option<&BeginRunRequest> {
        self.saved.get(&table.filter(|table| table.path.is_empty())?.name)
    }

    /// Whatever the request sets wins over a saved table's defaults.
    fn with_defaults(&self, mut request: BeginRunRequest) -> Result<BeginRunRequest> {
        let Some(mut merged) = self.saved(request.table.as_ref()).cloned() else { return Ok(request) };
        request.table.iter_mut().for_each(|table| table.name.clear());
        if !request.partition_by.is_empty() {
            merged.partition_by.clear();
        }
        merged.merge(request.encode_to_vec().as_slice()).map_err(Error::internal)?;
        Ok(merged)
    }
}

#[tonic::async_trait]
impl RunService for Calls {
    async fn begin_run(&self, request: Request<BeginRunRequest>) -> Reply<Run> {
        let request = self.with_defaults(request.into_inner());
        self.on_run(|runs| async move { runs.begin(messages::new_run(request?)?).await }).await
    }

    async fn commit_run(&self, request: Request<CommitRunRequest>) -> Reply<Run> {
        let id = request.get_ref().run_id.clone();
        let request = messages::commit_request(request.into_inner());
        self.on_run(|runs| async move { runs.commit(&id, &request).await }).await
    }

    async fn abort_run(&self, request: Request<AbortRunRequest>) -> Reply<Run> {
        let AbortRunRequest { run_id, reason } = request.into_inner();
        self.on_run(|runs| async move { runs.abort(&run_id, &reason).await }).await
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<Run> {
        let GetRunRequest { run_id } = request.into_inner();
        self.on_run(|runs| async move { runs.get(&run_id).await }).await
    }

    async fn renew_run(&self, request: Request<RenewRunRequest>) -> Reply<Run> {
        let RenewRunRequest { run_id, lease_seconds } = request.into_inner();
        self.on_run(|runs| async move { runs.renew(&run_id, lease_seconds).await }).await
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        let (mut request, runs) = (request.into_inner(), self.runs.clone());
        if let Some(saved) = self.saved(request.table.as_ref()) {
            request.table.clone_from(&saved.table);
        }
        self.detached(async move {
            let (page, next) = runs.list(&messages::run_filter(request)?).await?;
            let runs = page.into_iter().map(messages::listed_run).collect();
            Ok(ListRunsResponse { runs, next_page_token: next.unwrap_or_default() })
        })
        .await
    }
}
