//! Changes tables and reads their changes: alterations, merges, deletes and compaction, written once for both formats.
//! This crate knows nothing of gRPC, the ledger or runs.

pub mod alter;
mod buckets;
pub mod edit;
pub mod feed;
pub mod import;
pub mod maintain;
pub mod merge;
pub mod rewrite;
mod small_batches;

pub use small_batches::join_small_batches;
