//! When catalog clients that may write last loaded a table. They write their files without telling the server.

use lakerun_base::Result;

use super::{Ledger, rows};
use crate::database::args;

impl Ledger {
    pub async fn note_client(&self, table_key: &str) -> Result<()> {
        let sql = "INSERT INTO client_visits (table_key, seen_ms) VALUES ($1, {now}) ON CONFLICT (table_key) DO UPDATE SET seen_ms = {now}";
        self.session().await?.run(sql, args![table_key]).await.map(drop)
    }

    /// `None` if no client has come.
    pub async fn ms_since_client(&self, table_key: &str) -> Result<Option<i64>> {
        let sql = "SELECT {now} - seen_ms AS age_ms FROM client_visits WHERE table_key = $1";
        Ok(self.session().await?.all(sql, args![table_key], |row| rows::column(row, "age_ms")).await?.pop())
    }
}
