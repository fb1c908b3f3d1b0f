//! Calls that only the replica which runs a source can answer. They and their answers go through the ledger.

use std::collections::HashSet;

use lakerun_base::Error;
use lakerun_ledger::Ledger;
use lakerun_pipes::Presence;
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

/// Hands each open order of a pipe to the holder of its lease once.
#[derive(Default)]
pub(crate) struct Inbox {
    /// The ids of the orders that were open when it last asked.
    open: HashSet<String>,
}

impl Inbox {
    /// The orders that have come since the last call, each with its id.
    pub async fn take_new(&mut self, ledger: &Ledger, pipe: &str) -> Result<Vec<(String, Order)>, Error> {
        let mut orders = ledger.open_orders(pipe).await?;
        let known = std::mem::replace(&mut self.open, orders.iter().map(|(id, _)| id.clone()).collect());
        orders.retain(|(id, _)| !known.contains(id));
        Ok(orders)
    }

    pub fn is_open(&self, id: &str) -> bool {
        self.open.contains(id)
    }
}

/// The progress is stored first, since the caller reads the pipe's status once it has its answer.
pub(crate) async fn answer_order(ledger: &Ledger, presence: &Presence, id: &str, answer: Answer) -> Result<(), Error> {
    presence.report().await?;
    ledger.answer_order(id, &answer).await
}
