//! Calls that only the replica which runs a source can answer. They and their answers go through the ledger.

use lakerun_base::Error;
use serde::{Deserialize, Serialize};

/// No tables stands for all.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Commit everything that the source has now.
    Sync,
    Recopy(Vec<String>),
    Verify(Vec<String>),
}

/// The checksum does not depend on the order of the rows, and is only for comparing within one call.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub rows: u64,
    pub checksum: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub table: String,
    /// Of the source and of the lake, or why they were not compared.
    pub digests: Result<[Digest; 2], String>,
}

pub(crate) type Answer = Result<Vec<Comparison>, Error>;
