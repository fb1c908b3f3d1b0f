//! What an expiry and the removal of orphans share: they alone delete files of a table that are not a run's own.

use async_trait::async_trait;
use lakerun_base::Result;
use lakerun_base::ambient::now_ms;
use lakerun_lake::Place;
use lakerun_lake::check_one_history;
use lakerun_model::layout::Layout;
use lakerun_model::table::State;
use lakerun_model::versions::Deleter;
use lakerun_storage::{Storage, is_inside};
use lakerun_tables::maintain::Report;

use crate::service::Maintenance;

const SHOWN_PATHS: usize = 1000;
pub(crate) const DELETED_AT_ONCE: usize = 256;

/// With no retention, no clock is asked, so that none can be behind another.
pub(crate) fn since_ms(retain_seconds: u64) -> i64 {
    match i64::try_from(retain_seconds.saturating_mul(1000)).unwrap_or(i64::MAX) {
        0 => i64::MAX,
        retain_ms => now_ms().saturating_sub(retain_ms),
    }
}

/// One for each property of the table that asks for more than `retain_seconds`.
pub(crate) fn retention_warnings(head: &dyn State, retain_seconds: u64) -> Vec<String> {
    let longer = head.retentions().into_iter().filter(|own| own.is_longer_than(retain_seconds));
    longer
        .map(|own| format!("a retention of {retain_seconds} seconds keeps less than the table's {}", own.setting))
        .collect()
}

/// Deletes the dead files that are in the table's folder, and counts them all.
pub(crate) struct Cleaner<'a> {
    pub storage: Storage,
    pub location: &'a str,
    pub dry_run: bool,
    pub report: &'a mut Report,
}

#[derive(Clone, Copy)]
enum Order {
    Any,
    AsGiven,
}

impl Cleaner<'_> {
    async fn clean(&mut self, mut uris: Vec<String>, order: Order) -> Result<()> {
        let stays = |uri: &mut String| !self.storage.deletes() || !is_inside(uri, self.location);
        self.report.outside_files += uris.extract_if(.., stays).count() as u64;
        for some in uris.chunks(DELETED_AT_ONCE) {
            match order {
                _ if self.dry_run => {}
                Order::Any => self.storage.delete(some.into(), self.location).await?,
                Order::AsGiven => self.storage.delete_in_order(some.into(), self.location).await?,
            }
            let room = SHOWN_PATHS.saturating_sub(self.report.deleted_paths.len());
            self.report.deleted_paths.extend(some.iter().take(room).cloned());
            self.report.deleted_files += some.len() as u64;
        }
        Ok(())
    }
}

#[async_trait]
impl Deleter for Cleaner<'_> {
    async fn delete(&mut self, uris: Vec<String>) -> Result<()> {
        self.clean(uris, Order::Any).await
    }

    async fn delete_in_order(&mut self, uris: Vec<String>) -> Result<()> {
        self.clean(uris, Order::AsGiven).await
    }
}

impl Maintenance {
    /// A catalog client writes its files, and relies on the version that it has loaded, long before it commits. So if one
    /// that may write has loaded the table within `spared_seconds`, the retention is at least that, with a warning.
    pub(crate) async fn sparing_clients(
        &self,
        place: &Place,
        retain_seconds: u64,
        spared_seconds: u64,
    ) -> Result<(u64, Option<String>)> {
        let is_recent = |age_ms: i64| age_ms < spared_seconds as i64 * 1000;
        if retain_seconds >= spared_seconds
            || !self.ledger().ms_since_client(&place.key()).await?.is_some_and(is_recent)
        {
            return Ok((retain_seconds, None));
        }
        let warning = format!(
            "the retention is raised to {spared_seconds} seconds, since a client of the REST catalog may be writing"
        );
        Ok((spared_seconds, Some(warning)))
    }

    /// The table's storage, if nothing else lays claim to its files.
    pub(crate) async fn own_storage(&self, place: &Place, layout: &Layout) -> Result<Storage> {
        let storage = self.lake().table(place, layout.format)?.storage(layout).await?;
        check_one_history(&storage, layout, place).await.map(|()| storage)
    }
}
