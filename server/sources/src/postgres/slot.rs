//! A mirror's replication slot and publications. Their names are ours, and need no quotes.

use std::time::Duration;

use lakerun_base::Result;
use lakerun_ledger::Ledger;
use serde::Deserialize;

use super::connection::{Connection, parse_lsn};
use super::record::Record;
use super::shape::Publication;
use super::source::PostgresSource;

const EVICT_TRIES: u32 = 50;
const EVICT_EVERY: Duration = Duration::from_millis(100);

pub struct Slot {
    pub confirmed: u64,
    pub retained_bytes: u64,
    /// Where the WAL ends.
    pub current: u64,
}

/// `None` if the slot or a publication is gone or spoiled, the database has dropped WAL that the slot needs, or it has
/// been put back to an earlier state.
pub async fn find(control: &mut Connection, record: &Record) -> Result<Option<Slot>> {
    #[derive(Deserialize)]
    struct Found {
        confirmed: String,
        restart: String,
        current: String,
    }
    let [changes, inserts] = record.publications();
    let sql = format!(
        "SELECT confirmed_flush_lsn AS confirmed, restart_lsn AS restart, pg_current_wal_lsn() AS current
        FROM pg_replication_slots
        WHERE slot_name = '{}' AND database = current_database() AND wal_status <> 'lost'
            AND restart_lsn IS NOT NULL AND confirmed_flush_lsn IS NOT NULL
            AND (SELECT count(*) FROM pg_publication WHERE pubname IN ('{changes}', '{inserts}')
                AND pubinsert AND pubtruncate AND pubviaroot AND (pubname = '{inserts}' OR pubupdate AND pubdelete)) = 2",
        record.slot
    );
    let Some(found) = control.select::<Found>(&sql).await?.pop() else { return Ok(None) };
    let current = parse_lsn(&found.current)?;
    if current < record.acknowledged {
        return Ok(None);
    }
    let retained_bytes = current.saturating_sub(parse_lsn(&found.restart)?);
    Ok(Some(Slot { confirmed: parse_lsn(&found.confirmed)?, retained_bytes, current }))
}

/// Ends the connection that holds the slot, such as a paused replica's.
pub async fn evict(control: &mut Connection, record: &Record) -> Result<()> {
    let sql = format!(
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = '{}' AND active",
        record.slot
    );
    for _ in 0..EVICT_TRIES {
        if control.query(&sql).await?.is_empty() {
            break;
        }
        tokio::time::sleep(EVICT_EVERY).await;
    }
    Ok(())
}

/// Returns the source whose connections carry the lease's `epoch`. Those of earlier holders are ended, since a paused
/// replica's copy would keep its locks and its snapshot for ever.
pub async fn take_over(
    control: &mut Connection,
    source: &PostgresSource,
    record: &Record,
    epoch: i64,
) -> Result<PostgresSource> {
    let mut source = source.clone();
    source.address.application = format!("{} {epoch:020}", record.slot);
    let sql = format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE usename = current_user AND starts_with(application_name, '{} ') AND application_name COLLATE \"C\" < '{}'",
        record.slot, source.address.application
    );
    control.query(&sql).await.map(|_| source)
}

fn removal(record: &Record) -> [String; 2] {
    let slot = &record.slot;
    [
        format!("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = '{slot}'"),
        format!("DROP PUBLICATION IF EXISTS {}", record.publications().join(", ")),
    ]
}

pub async fn remove(control: &mut Connection, record: &Record) -> Result<()> {
    evict(control, record).await?;
    for sql in removal(record) {
        control.query(&sql).await?;
    }
    Ok(())
}

/// Returns where the slot begins. It waits for the transactions that are open.
pub async fn create(control: &mut Connection, source: &PostgresSource, record: &Record) -> Result<u64> {
    remove(control, record).await?;
    // The stream looks for its publications as of each transaction, so they come first.
    for (publication, sends) in [(Publication::Changes, "insert, update, delete"), (Publication::Inserts, "insert")] {
        let name = record.publication(publication);
        let options = format!("publish = '{sends}, truncate', publish_via_partition_root = true");
        control.query(&format!("CREATE PUBLICATION {name} WITH ({options})")).await?;
    }
    let mut replication = Connection::open_for_replication(&source.address).await?;
    replication.patience = Duration::MAX;
    let sql = format!("CREATE_REPLICATION_SLOT {} LOGICAL pgoutput NOEXPORT_SNAPSHOT", record.slot);
    parse_lsn(replication.query(&sql).await?.concat().get(1).map_or("", String::as_str))
}

/// For a pipe that was deleted. Returns a warning if its slot is still there.
pub async fn release(ledger: &Ledger, pipe: &str, source: Option<&PostgresSource>) -> Result<Option<String>> {
    let Some(record) = ledger.source_state::<Record>(pipe).await? else { return Ok(None) };
    let removed = match source {
        None => Err("its source is not in this configuration".into()),
        Some(source) => {
            let removed = async { remove(&mut Connection::open(&source.address).await?, &record).await };
            removed.await.map_err(|error| error.to_string())
        }
    };
    match removed {
        Ok(()) => ledger.forget_source_state(pipe).await.map(|()| None),
        Err(why) => {
            let sql = removal(&record).join("; ");
            Ok(Some(format!("the database still keeps WAL for the pipe, since {why}. Run there: {sql}")))
        }
    }
}
