//! The database of runs, attempts, files, tries, pipes, policies and operations, on SQLite or PostgreSQL.
//!
//! It is all that replicas share, apart from the tables themselves.

pub mod database;
mod limits;
mod records;
pub mod selection;
mod store;

pub use self::limits::{Limits, check_name, check_properties};
pub use self::records::{
    Attempt, AttemptState, Claim, CommitRequest, Ending, ExpiryPlan, FailedEvent, Found, Frozen, Joint, MirrorState,
    Mode, NewTry, Obstacle, OperationKind, Pipe, PipeDefinition, PipeState, Plan, Policy, PolicyStatus, Producer,
    ProducerProgress, Receipt, Run, RunFilter, RunOptions, RunState, RunView, SOURCE_PRODUCER, SchemaChanges,
    SourceProgress, Spec, TableName, TableProgress, Task, Totals, TryRecord, TryState,
};
pub use self::store::{
    AttemptId, Census, Contender, FileSet, Inserted, KeyedPost, Lease, Ledger, Owner, PolicyRound, ProducerStanding,
    Recorded,
};
