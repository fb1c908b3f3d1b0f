//! What a pipe's source remembers, and the calls that wait for it.

use lakerun_base::{Result, fail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::AnyRow;

use super::{Ledger, rows};
use crate::database::args;
use crate::records::Producer;

const MAX_ORDERS: i64 = 100;
/// An order whose caller has not asked for this long is given up.
const ORDER_PATIENCE_MS: i64 = 30_000;

impl Ledger {
    pub async fn source_state<T: DeserializeOwned + Send>(&self, pipe: &str) -> Result<Option<T>> {
        let sql = "SELECT state FROM source_states WHERE pipe = $1";
        Ok(self.session().await?.all(sql, args![pipe], |row| rows::json(row, "state")).await?.pop())
    }

    /// Fails unless `holder` still has the lease.
    pub async fn save_source_state(
        &self,
        pipe: &str,
        holder: &Producer,
        state: &(impl Serialize + Sync),
    ) -> Result<()> {
        let mut db = self.transaction().await?;
        let sql = "UPDATE producers SET seen_ms = {now} WHERE pipe = $1 AND name = $2 AND epoch = $3";
        if db.run(sql, args![pipe, &holder.name, holder.epoch]).await? != 1 {
            fail!(Fenced, "another replica has taken over the source of pipe {pipe}");
        }
        let sql = "INSERT INTO source_states (pipe, state) VALUES ($1, $2) ON CONFLICT (pipe) DO UPDATE SET state = $2";
        db.run(sql, args![pipe, serde_json::to_string(state)?]).await?;
        db.commit().await
    }

    pub async fn forget_source_state(&self, pipe: &str) -> Result<()> {
        self.session().await?.run("DELETE FROM source_states WHERE pipe = $1", args![pipe]).await.map(drop)
    }

    pub async fn place_order(&self, id: &str, pipe: &str, request: &(impl Serialize + Sync)) -> Result<()> {
        let mut db = self.transaction().await?;
        db.run("DELETE FROM source_orders WHERE wanted_ms < {now} - $1", args![ORDER_PATIENCE_MS]).await?;
        if db.number("SELECT COUNT(*) FROM source_orders WHERE pipe = $1", args![pipe]).await? >= MAX_ORDERS {
            fail!(LimitExceeded, "{MAX_ORDERS} calls wait for the source of pipe {pipe}, which is the limit");
        }
        let sql = "INSERT INTO source_orders (id, pipe, request, wanted_ms) VALUES ($1, $2, $3, {now})";
        db.run(sql, args![id, pipe, serde_json::to_string(request)?]).await?;
        db.commit().await
    }

    /// Those that have no answer and are still wanted, each with its id.
    pub async fn open_orders<T: DeserializeOwned + Send>(&self, pipe: &str) -> Result<Vec<(String, T)>> {
        let sql = "SELECT id, request FROM source_orders
            WHERE pipe = $1 AND answer IS NULL AND wanted_ms >= {now} - $2 ORDER BY id";
        let read = |row: &AnyRow| Ok((rows::column(row, "id")?, rows::json(row, "request")?));
        self.session().await?.all(sql, args![pipe, ORDER_PATIENCE_MS], read).await
    }

    pub async fn answer_order(&self, id: &str, answer: &(impl Serialize + Sync)) -> Result<()> {
        let sql = "UPDATE source_orders SET answer = $2 WHERE id = $1";
        self.session().await?.run(sql, args![id, serde_json::to_string(answer)?]).await.map(drop)
    }

    /// Takes the answer away, or notes that it is still wanted.
    pub async fn collect_answer<T: DeserializeOwned + Send>(&self, id: &str) -> Result<Option<T>> {
        let mut db = self.session().await?;
        let sql = "UPDATE source_orders SET wanted_ms = {now} WHERE id = $1 RETURNING answer";
        match db.all(sql, args![id], |row| rows::json::<Option<T>>(row, "answer")).await?.pop() {
            None => fail!(Unavailable, "the call was given up while the ledger was away; call again"),
            Some(None) => Ok(None),
            Some(answer) => db.run("DELETE FROM source_orders WHERE id = $1", args![id]).await.map(|_| answer),
        }
    }
}
