//! Defining and controlling pipes.

use lakerun_proto::v1::pipe_service_client::PipeServiceClient;
use lakerun_proto::v1::{
    DeletePipeResponse, ListPipesRequest, ListPipesResponse, Pipe, PipeRequest, PipeStatus, PipeTablesRequest,
    ResumePipeRequest, VerifyPipeResponse,
};

use crate::client::{Client, call};
use crate::error::Error;

impl Client {
    pub async fn create_pipe(&self, pipe: Pipe) -> Result<PipeStatus, Error> {
        call!(PipeServiceClient, self.create_pipe(pipe))
    }

    /// Replaces the whole definition.
    pub async fn update_pipe(&self, pipe: Pipe) -> Result<PipeStatus, Error> {
        call!(PipeServiceClient, self.update_pipe(pipe))
    }

    pub async fn delete_pipe(&self, name: &str) -> Result<DeletePipeResponse, Error> {
        call!(PipeServiceClient, self.delete_pipe(PipeRequest { name: name.into() }))
    }

    pub async fn list_pipes(&self) -> Result<ListPipesResponse, Error> {
        call!(PipeServiceClient, self.list_pipes(ListPipesRequest::default()))
    }

    pub async fn pipe_status(&self, name: &str) -> Result<PipeStatus, Error> {
        call!(PipeServiceClient, self.get_pipe(PipeRequest { name: name.into() }))
    }

    pub async fn quiesce_pipe(&self, name: &str) -> Result<PipeStatus, Error> {
        call!(PipeServiceClient, self.quiesce_pipe(PipeRequest { name: name.into() }))
    }

    pub async fn stop_pipe(&self, name: &str) -> Result<PipeStatus, Error> {
        call!(PipeServiceClient, self.stop_pipe(PipeRequest { name: name.into() }))
    }

    /// With `skip`, the event at which the pipe has halted is given up.
    pub async fn resume_pipe(&self, name: &str, skip: bool) -> Result<PipeStatus, Error> {
        call!(PipeServiceClient, self.resume_pipe(ResumePipeRequest { name: name.into(), skip }))
    }

    /// Returns once all that the pipe's source has now is committed.
    pub async fn sync_pipe(&self, name: &str) -> Result<PipeStatus, Error> {
        call!(PipeServiceClient, self.sync_pipe(PipeRequest { name: name.into() }))
    }

    /// No `tables` stands for all. It does not wait for the copy.
    pub async fn recopy_pipe(&self, name: &str, tables: Vec<String>) -> Result<PipeStatus, Error> {
        call!(PipeServiceClient, self.recopy_pipe(PipeTablesRequest { name: name.into(), tables }))
    }

    /// No `tables` stands for all.
    pub async fn verify_pipe(&self, name: &str, tables: Vec<String>) -> Result<VerifyPipeResponse, Error> {
        call!(PipeServiceClient, self.verify_pipe(PipeTablesRequest { name: name.into(), tables }))
    }
}
