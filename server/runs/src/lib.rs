//! The life of a run: beginning it, staging its streams, committing or aborting it, and deleting what it leaves.
//!
//! Everything that matters is in the ledger or in the table's storage, so any server that shares those can serve any call.

mod access;
mod attempt;
mod begin;
mod commit;
mod dropping;
mod edit;
mod gauges;
mod heartbeat;
mod import;
mod in_use;
mod keys;
mod lookup;
mod metrics;
mod operations;
mod queue;
mod quota;
mod reading;
mod reaper;
mod replacing;
mod request;
mod retry;
mod service;
mod sessions;
mod staged;
mod sweep;
mod tables;
mod warnings;

pub use self::access::{Caller, Grant, Grants, SEE};
pub use self::attempt::OpenAttempt;
pub use self::begin::FOLDER_PROPERTIES;
pub use self::commit::{Committed, MAX_JOINT_RUNS, OUTDATES, may_have_landed};
pub use self::dropping::DropCheck;
pub use self::heartbeat::with_heartbeat;
pub use self::metrics::METRICS;
pub use self::operations::{Operation, Operations};
pub use self::quota::{StreamQuota, StreamSlot};
pub use self::request::{NewRun, Resolution};
pub use self::retry::{back_off, overtaken};
pub use self::service::{Resources, Runs};
pub use self::sessions::transaction_part;
pub use self::staged::Staged;
pub use self::tables::Tables;
