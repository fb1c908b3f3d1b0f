//! The `ledger` catalogs. Whatever changes a name or a namespace first takes its catalog's turn.

use async_trait::async_trait;
use lakerun_base::{Properties, Result, fail};
use lakerun_lake::{Identifier, Place, Pointer, PointerStore, Swap, with_changes};
use serde::Serialize;
use sqlx::any::AnyRow;

use super::{Ledger, rows};
use crate::database::{Arg, Session, args};

const KEEP_DROPPED_MS: i64 = 30 * 24 * 3_600_000;
/// As many as the statement in [`Session::named`] has places for.
const NAMES_AT_ONCE: usize = 16;
/// How often more names than that are read, until two readings agree.
const READINGS: usize = 100;

fn json(value: &(impl Serialize + ?Sized)) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}

fn folder_key(folder: &str) -> String {
    Place::Folder(folder.into()).key()
}

fn pointer(row: &AnyRow) -> Result<Pointer> {
    rows::json(row, "pointer")
}

fn name_of(pointer: &Pointer) -> Option<&Identifier> {
    pointer.entry.as_ref().map(|entry| &entry.identifier)
}

/// Two spellings of one folder are one pointer.
fn is_same(a: &Pointer, b: &Pointer) -> bool {
    (a.number, &a.entry) == (b.number, &b.entry)
}

impl Session {
    async fn take_catalog(&mut self, catalog: &str) -> Result<()> {
        self.0.take_turn(&format!("names of catalog {catalog}")).await
    }

    /// One statement, and so one moment, for each few names.
    async fn named(&mut self, catalog: &str, names: &[Identifier]) -> Result<Vec<Option<Pointer>>> {
        let sql = "SELECT pointer FROM pointers WHERE catalog = $1
            AND name_key IN ($2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)";
        let mut all = Vec::new();
        for names in names.chunks(NAMES_AT_ONCE) {
            let mut values = args![catalog];
            for name in names.iter().cycle().take(NAMES_AT_ONCE) {
                values.push(Arg::from(json(name)?));
            }
            let found = self.all(sql, values, pointer).await?;
            all.extend(names.iter().map(|name| found.iter().find(|pointer| name_of(pointer) == Some(name)).cloned()));
        }
        Ok(all)
    }

    async fn add_namespace(&mut self, catalog: &str, namespace: &[String]) -> Result<()> {
        let sql = "INSERT INTO namespaces (catalog, namespace, parent, properties) VALUES ($1, $2, $3, '{}') ON CONFLICT DO NOTHING";
        for depth in 1..=namespace.len() {
            self.run(sql, args![catalog, json(&namespace[..depth])?, json(&namespace[..depth - 1])?]).await?;
        }
        Ok(())
    }

    async fn namespace_properties(&mut self, catalog: &str, namespace: &[String]) -> Result<Option<Properties>> {
        let sql = "SELECT properties FROM namespaces WHERE catalog = $1 AND namespace = $2";
        Ok(self.all(sql, args![catalog, json(namespace)?], |row| rows::json(row, "properties")).await?.pop())
    }

    async fn swap(&mut self, catalog: &str, Swap { from, to }: &Swap) -> Result<bool> {
        let key = folder_key(&to.folder);
        let now =
            self.all("SELECT pointer FROM pointers WHERE folder_key = $1 {lock}", args![&key], pointer).await?.pop();
        let statement = match (&now, from) {
            (None, None) => {
                "INSERT INTO pointers (folder_key, catalog, namespace, name_key, pointer, changed_ms)
                VALUES ($1, $2, $3, $4, $5, {now}) ON CONFLICT DO NOTHING"
            }
            (Some(now), Some(from)) if is_same(now, from) => {
                "UPDATE pointers
                SET catalog = $2, namespace = $3, name_key = $4, pointer = $5, changed_ms = {now} WHERE folder_key = $1"
            }
            _ => return Ok(false),
        };
        let name = name_of(to);
        match name {
            Some(name) if now.as_ref().and_then(name_of) == Some(name) => {}
            Some(name) if self.named(catalog, std::slice::from_ref(name)).await?.iter().any(Option::is_some) => {
                return Ok(false);
            }
            Some(name) => self.add_namespace(catalog, &name.namespace).await?,
            None => {
                let sql = "DELETE FROM pointers WHERE catalog = $1 AND name_key IS NULL AND changed_ms < {now} - $2 AND folder_key <> $3";
                self.run(sql, args![catalog, KEEP_DROPPED_MS, &key]).await?;
            }
        }
        let namespace = name.map(|name| json(&name.namespace)).transpose()?;
        Ok(self.run(statement, args![key, catalog, namespace, name.map(json).transpose()?, json(to)?]).await? == 1)
    }
}

#[async_trait]
impl PointerStore for Ledger {
    async fn pointers(&self, catalog: &str, names: &[Identifier]) -> Result<Vec<Option<Pointer>>> {
        let mut db = self.session().await?;
        let mut found = db.named(catalog, names).await?;
        // A pointer never comes back, so two equal readings both held in the moment between them.
        for _ in 0..READINGS {
            if names.len() <= NAMES_AT_ONCE || std::mem::replace(&mut found, db.named(catalog, names).await?) == found {
                return Ok(found);
            }
        }
        fail!(Unavailable, "{} tables of catalog {catalog} did not stand still for a moment", names.len())
    }

    async fn pointer_at(&self, folder: &str) -> Result<Option<Pointer>> {
        let sql = "SELECT pointer FROM pointers WHERE folder_key = $1";
        Ok(self.session().await?.all(sql, args![folder_key(folder)], pointer).await?.pop())
    }

    async fn swap(&self, catalog: &str, swaps: &[Swap]) -> Result<bool> {
        let mut db = self.transaction().await?;
        // Transactions that lock their rows in one order cannot deadlock.
        let mut in_order: Vec<_> = swaps.iter().collect();
        in_order.sort_by_cached_key(|swap| folder_key(&swap.to.folder));
        if swaps.iter().any(|swap| swap.from.as_ref().map(name_of) != Some(name_of(&swap.to))) {
            db.take_catalog(catalog).await?;
            // One table may take the name that another gives up.
            for swap in &in_order {
                let sql = "UPDATE pointers SET name_key = NULL, changed_ms = {now} WHERE folder_key = $1";
                db.run(sql, args![folder_key(&swap.to.folder)]).await?;
            }
        }
        for swap in in_order {
            if !db.swap(catalog, swap).await? {
                return Ok(false);
            }
        }
        db.commit().await.map(|()| true)
    }

    async fn table_names(&self, catalog: &str, namespace: &[String]) -> Result<Vec<String>> {
        let sql = "SELECT name_key FROM pointers WHERE catalog = $1 AND namespace = $2";
        let read = |row: &AnyRow| rows::json::<Identifier>(row, "name_key").map(|identifier| identifier.name);
        self.session().await?.all(sql, args![catalog, json(namespace)?], read).await
    }

    async fn namespaces(&self, catalog: &str, parent: &[String]) -> Result<Vec<Vec<String>>> {
        let sql = "SELECT namespace FROM namespaces WHERE catalog = $1 AND parent = $2";
        self.session().await?.all(sql, args![catalog, json(parent)?], |row| rows::json(row, "namespace")).await
    }

    async fn namespace_properties(&self, catalog: &str, namespace: &[String]) -> Result<Option<Properties>> {
        self.session().await?.namespace_properties(catalog, namespace).await
    }

    async fn change_namespace(
        &self,
        catalog: &str,
        namespace: &[String],
        changes: &[(String, Option<String>)],
    ) -> Result<()> {
        let mut db = self.transaction().await?;
        db.take_catalog(catalog).await?;
        db.add_namespace(catalog, namespace).await?;
        let properties = with_changes(db.namespace_properties(catalog, namespace).await?.unwrap_or_default(), changes);
        let sql = "UPDATE namespaces SET properties = $3 WHERE catalog = $1 AND namespace = $2";
        db.run(sql, args![catalog, json(namespace)?, json(&properties)?]).await?;
        db.commit().await
    }

    async fn drop_namespace(&self, catalog: &str, namespace: &[String]) -> Result<bool> {
        let mut db = self.transaction().await?;
        db.take_catalog(catalog).await?;
        let sql = "SELECT (SELECT COUNT(*) FROM pointers WHERE catalog = $1 AND namespace = $2)
            + (SELECT COUNT(*) FROM namespaces WHERE catalog = $1 AND parent = $2)";
        if db.number(sql, args![catalog, json(namespace)?]).await? > 0 {
            return Ok(false);
        }
        db.run("DELETE FROM namespaces WHERE catalog = $1 AND namespace = $2", args![catalog, json(namespace)?])
            .await?;
        db.commit().await.map(|()| true)
    }
}
