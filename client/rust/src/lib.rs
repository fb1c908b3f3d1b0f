//! An async client for lakerun.
//!
//! ```no_run
//! # async fn load(batch: arrow::array::RecordBatch) -> Result<(), lakerun_client::Error> {
//! use lakerun_client::{BeginRunRequest, Client, Mode, table_named};
//!
//! let client = Client::connect("grpc://127.0.0.1:50051").await?;
//! let request = BeginRunRequest { table: table_named("db.orders"), mode: Mode::Append.into(), ..Default::default() };
//! let run = client.begin(request).await?;
//!
//! let mut stream = client.open_stream(&run.run_id, "part-0", batch.schema()).await?;
//! stream.write(&batch).await?;
//! let receipt = stream.seal().await?;
//!
//! let run = client.commit_receipts(&run.run_id, vec![receipt]).await?;
//! println!("{} rows in version {:?}", run.rows, run.version);
//! # Ok(()) }
//! ```

mod client;
mod connect;
mod encode;
mod error;
mod maintenance;
mod pipes;
mod producer;
mod read;
mod retry;
mod runs;
mod schema;
mod split;
mod stream;
mod tables;
mod token;

pub use lakerun_proto::v1::{
    AbortRunRequest, Acknowledgement, Action, AlterTableRequest, AlterTableResponse, Attempt, AttemptState,
    BeginRunRequest, Changes, Column, Commit, CommitRunRequest, CommitRunsRequest, CommitRunsResponse,
    CompactTableRequest, DeleteMode, DeletePipeResponse, DeleteRowsRequest, DescribeTableRequest,
    ExpireVersionsRequest, FastForwardRequest, Format, GetRunRequest, GetTableHealthRequest, GetTableHistoryRequest,
    ImportFilesRequest, Input, ListPipesRequest, ListPipesResponse, ListRunsRequest, ListRunsResponse,
    ListTablesRequest, ListTablesResponse, Merge, Merged, MirrorState, Mode, Parameter, Pipe, PipeMode, PipeRequest,
    PipeState, PipeStatus, PipeTable, PipeTablesRequest, Policy, PolicyStatus, Producer, ReadRequest, Receipt,
    RegisterTablesRequest, RegisterTablesResponse, RemoveOrphansRequest, RenewRunRequest, Report, ResolveRunRequest,
    RestoreTableRequest, ResumePipeRequest, RewriteManifestsRequest, Run, RunState, SchemaChanges, Sequence,
    SetTablePolicyRequest, SizeClass, SqlRequest, Stream, StreamRef, Table, TableColumn, TableHealth, TableHistory,
    TableRef, TableReference, TableSize, VerifiedTable, VerifyPipeResponse,
};

pub use crate::client::Client;
pub use crate::connect::Credentials;
pub use crate::error::{DetailedError, Error, with_metadata};
pub use crate::producer::PipeWriter;
pub use crate::read::{ReadPlan, Rows};
pub use crate::retry::Retry;
pub use crate::schema::{decode_schema, encode_schema};
pub use crate::stream::StreamWriter;
pub use crate::tables::{table_at, table_named};
