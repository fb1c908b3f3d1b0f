//! A run's life: begin, send streams, commit or abort.

use arrow::datatypes::SchemaRef;
use lakerun_proto::v1::run_service_client::RunServiceClient;
use lakerun_proto::v1::{
    AbortRunRequest, BeginRunRequest, CommitRunRequest, CommitRunsRequest, CommitRunsResponse, GetRunRequest,
    ImportFilesRequest, ListRunsRequest, ListRunsResponse, Receipt, RenewRunRequest, ResolveRunRequest, Run,
};

use crate::client::{Client, call};
use crate::error::Error;
use crate::stream::StreamWriter;

impl Client {
    /// A request without an idempotency key is given one, so that a repeated call opens no second run.
    pub async fn begin(&self, mut request: BeginRunRequest) -> Result<Run, Error> {
        if request.idempotency_key.is_empty() {
            request.idempotency_key = uuid::Uuid::new_v4().to_string();
        }
        call!(RunServiceClient, self.begin_run(request))
    }

    /// Adds Parquet files to a table where they are. As in [`Self::begin`], a repeated call opens no second run.
    pub async fn import_files(&self, mut run: BeginRunRequest, sources: Vec<String>) -> Result<Run, Error> {
        if run.idempotency_key.is_empty() {
            run.idempotency_key = uuid::Uuid::new_v4().to_string();
        }
        let request = ImportFilesRequest { run: Some(run), sources };
        call!(RunServiceClient, self.import_files(request))
    }

    pub async fn commit(&self, request: CommitRunRequest) -> Result<Run, Error> {
        call!(RunServiceClient, self.commit_run(request))
    }

    /// Unless the reply is `atomic`, look at the state of each run.
    pub async fn commit_runs(&self, request: CommitRunsRequest) -> Result<CommitRunsResponse, Error> {
        call!(RunServiceClient, self.commit_runs(request))
    }

    /// Commits exactly these attempts. With none, the run must have no streams, and an overwrite empties the table.
    pub async fn commit_receipts(&self, run_id: &str, receipts: Vec<Receipt>) -> Result<Run, Error> {
        let expected_streams = Some(receipts.len() as u32);
        self.commit(CommitRunRequest { run_id: run_id.into(), expected_streams, receipts, ..Default::default() }).await
    }

    pub async fn abort(&self, run_id: &str, reason: &str) -> Result<Run, Error> {
        call!(RunServiceClient, self.abort_run(AbortRunRequest { run_id: run_id.into(), reason: reason.into() }))
    }

    pub async fn resolve(&self, request: ResolveRunRequest) -> Result<Run, Error> {
        call!(RunServiceClient, self.resolve_run(request))
    }

    pub async fn get(&self, run_id: &str) -> Result<Run, Error> {
        call!(RunServiceClient, self.get_run(GetRunRequest { run_id: run_id.into() }))
    }

    /// A `lease_seconds` of zero keeps the lease's length.
    pub async fn renew(&self, run_id: &str, lease_seconds: u32) -> Result<Run, Error> {
        call!(RunServiceClient, self.renew_run(RenewRunRequest { run_id: run_id.into(), lease_seconds }))
    }

    pub async fn list(&self, request: ListRunsRequest) -> Result<ListRunsResponse, Error> {
        call!(RunServiceClient, self.list_runs(request))
    }

    /// Starts one attempt. It cannot be repeated from here, since the rows are not kept: see [`Self::send_stream`].
    pub async fn open_stream(&self, run_id: &str, stream: &str, schema: SchemaRef) -> Result<StreamWriter, Error> {
        StreamWriter::open(self.channel.clone(), run_id, stream, schema).await
    }

    /// Sends and seals a stream, with a new attempt after each passing failure. `batches` must start from the
    /// first row every time that it is called.
    pub async fn send_stream<S, E>(
        &self,
        run_id: &str,
        stream: &str,
        schema: SchemaRef,
        batches: impl Fn() -> S,
    ) -> Result<Receipt, Error>
    where
        S: futures::Stream<Item = Result<arrow::array::RecordBatch, E>>,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let once = || async {
            let mut writer = self.open_stream(run_id, stream, schema.clone()).await?;
            let mut batches = std::pin::pin!(batches());
            while let Some(batch) = futures::StreamExt::next(&mut batches).await {
                let batch = batch.map_err(|cause| Error::Source(cause.into()))?;
                writer.write(&batch).await?;
            }
            writer.seal().await
        };
        self.retry.run(once).await
    }
}
