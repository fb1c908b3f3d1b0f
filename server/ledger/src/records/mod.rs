//! What the ledger stores. The JSON of whatever derives `Serialize` here is a stored format, so its names never change.

mod attempt;
mod name;
mod operation;
mod options;
mod pipe;
mod policy;
mod run;
mod tries;

pub use self::attempt::{Attempt, AttemptState, CommitRequest, Receipt, Totals};
pub(crate) use self::name::StoredName;
pub use self::operation::{Claim, ExpiryPlan, OperationKind, Plan};
pub use self::options::{Mode, RunOptions, TableName, Task};
pub use self::pipe::{
    FailedEvent, MirrorState, Obstacle, Pipe, PipeDefinition, PipeState, Producer, ProducerProgress, SOURCE_PRODUCER,
    SchemaChanges, SourceProgress, TableProgress,
};
pub use self::policy::{Policy, PolicyStatus};
pub use self::run::{Found, Frozen, Joint, Run, RunFilter, RunState, RunView, Spec};
pub use self::tries::{Ending, NewTry, TryRecord, TryState};
