//! The state of Flight SQL connections, which any replica can take up.

use lakerun_base::Result;
use lakerun_ledger::Run;
use uuid::Uuid;

use crate::access::Caller;
use crate::service::Runs;

fn session_key(caller: &Caller, id: Uuid) -> String {
    caller.transaction_key(&id.to_string())
}

impl Runs {
    pub async fn session(&self, caller: &Caller, id: Uuid) -> Result<Option<String>> {
        self.ledger.saved_session(&session_key(caller, id)).await
    }

    pub async fn save_session(&self, caller: &Caller, id: Uuid, state: String) -> Result<()> {
        self.ledger.save_session(&session_key(caller, id), state).await
    }

    pub async fn forget_session(&self, caller: &Caller, id: Uuid) -> Result<()> {
        self.ledger.forget_session(&session_key(caller, id)).await
    }

    /// A run for each table that the transaction has written to, in the order in which they began.
    pub async fn runs_of_transaction(&self, caller: &Caller, transaction: &str) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        while let Some(run) =
            self.ledger.find_by_transaction(&caller.transaction_key(&transaction_part(transaction, runs.len()))).await?
        {
            runs.push(run);
        }
        Ok(runs)
    }
}

/// What the run at this index of a transaction has as its `transaction`. No two runs have the same.
pub fn transaction_part(transaction: &str, index: usize) -> String {
    if index == 0 { transaction.into() } else { format!("{transaction} {index}") }
}
