//! The idempotency keys of posted rows. Many posts share a run, and their keys last as long as the ledger keeps it.

use lakerun_base::Result;
use sqlx::any::AnyRow;

use super::{Ledger, rows};
use crate::database::args;

pub struct KeyedPost {
    pub run_id: String,
    /// Of its body.
    pub digest: String,
}

impl Ledger {
    pub async fn keyed_post(&self, table_key: &str, key: &str) -> Result<Option<KeyedPost>> {
        let sql = "SELECT run_id, digest FROM post_keys WHERE table_key = $1 AND post_key = $2";
        let read =
            |row: &AnyRow| Ok(KeyedPost { run_id: rows::column(row, "run_id")?, digest: rows::column(row, "digest")? });
        Ok(self.session().await?.all(sql, args![table_key, key], read).await?.pop())
    }

    /// Gives a run each key that is free, with its body's digest. Returns for each whether it was.
    pub async fn claim_post_keys(&self, table_key: &str, run_id: &str, keys: &[(String, String)]) -> Result<Vec<bool>> {
        let mut were_free = vec![false; keys.len()];
        let mut db = self.transaction().await?;
        for index in super::tries::in_lock_order(keys, |(key, _)| key) {
            let (key, digest) = &keys[index];
            let sql = "INSERT INTO post_keys (table_key, post_key, digest, run_id) VALUES ($1, $2, $3, $4)
                ON CONFLICT DO NOTHING";
            were_free[index] = db.run(sql, args![table_key, key, digest, run_id]).await? == 1;
        }
        db.commit().await.map(|()| were_free)
    }

    /// For a run whose rows are not in the table.
    pub async fn release_post_keys(&self, run_id: &str) -> Result<()> {
        self.session().await?.run("DELETE FROM post_keys WHERE run_id = $1", args![run_id]).await.map(drop)
    }
}
