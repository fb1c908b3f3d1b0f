//! Takes up a mirror where its record and its tables say that it stands.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use lakerun_base::tasks::side_by_side;
use lakerun_base::{Reason, Result};
use lakerun_pipes::{Lease, Target};
use tokio::time::Instant;

use super::Mirror;
use super::errands::Errand;
use super::ordering::Orders;
use crate::orders::{Answer, Order};
use crate::postgres::check::check_settings;
use crate::postgres::connection::Connection;
use crate::postgres::copy::is_trouble_of_table;
use crate::postgres::follower::Follower;
use crate::postgres::record::{Followed, Phase, Record};
use crate::postgres::slot;
use crate::postgres::source::PostgresSource;

/// Makes the slot of a new mirror. Its name is saved first, so that it can always be found and dropped.
async fn make_slot(
    lease: &Lease,
    control: &mut Connection,
    source: &PostgresSource,
    record: &mut Record,
) -> Result<()> {
    let ledger = lease.writer.runs.ledger();
    let pipe = &lease.pipe.definition.name;
    ledger.save_source_state(pipe, lease.presence.producer(), record).await?;
    record.acknowledged = slot::create(control, source, record).await?;
    record.has_made_slot = true;
    let saved = ledger.save_source_state(pipe, lease.presence.producer(), record).await;
    if saved.is_err() && lease.writer.fence.check().await.is_err_and(|error| error.reason == Reason::PipeNotFound) {
        slot::remove(control, record).await?;
    }
    saved
}

/// The record, with a slot that has every change since its `acknowledged`.
async fn record_with_slot(lease: &Lease, control: &mut Connection, source: &PostgresSource) -> Result<Record> {
    let ledger = lease.writer.runs.ledger();
    let pipe = &lease.pipe.definition.name;
    let mut record: Record = ledger.source_state(pipe).await?.unwrap_or_else(|| Record::new(pipe));
    let mut orders: Vec<(String, Order)> = vec![];
    if record.has_made_slot {
        if let Some(slot) = slot::find(control, &record).await? {
            if slot.confirmed > record.acknowledged {
                record.want_all("the slot was ahead of the ledger");
                record.acknowledged = slot.confirmed;
            }
            return Ok(record);
        }
        orders = ledger.open_orders(pipe).await?;
        orders.retain(|(_, order)| matches!(order, Order::Recopy(tables) if tables.is_empty()));
        if orders.is_empty() {
            let why = format!(
                "the replication slot {} or its publication is lost, and with it some changes; \
                 `lakerun pipe recopy {pipe}` copies every table again",
                record.slot
            );
            return Err(lease.halt(why).await);
        }
        slot::remove(control, &record).await?;
        record = Record { tables: record.tables, ..Record::new(pipe) };
        record.want_all("the slot was lost");
    }
    make_slot(lease, control, source, &mut record).await?;
    for (id, _) in orders {
        ledger.answer_order(&id, &Answer::Ok(vec![])).await?;
    }
    Ok(record)
}

/// `None` unless the table is as the mirror has left it.
async fn follower(lease: &Lease, slot: &str, name: &str, followed: &Followed) -> Result<Option<Follower>> {
    let mut target = match Target::find(&lease.writer, name.into(), false).await {
        Err(error) if is_trouble_of_table(&error) => return Ok(None),
        found => found?,
    };
    if followed.is_undone(&lease.writer.runs, &target.place).await? {
        return Ok(None);
    }
    let position = target.offsets_in(&lease.writer, vec![slot.into()]).await?.get(slot).copied().flatten();
    let position = position.map(i64::cast_unsigned).filter(|position| *position >= followed.position);
    Ok(position.map(|position| Follower::new(target, Followed { position, ..followed.clone() })))
}

impl Mirror {
    pub(super) async fn open(lease: Arc<Lease>, source: Arc<PostgresSource>) -> Result<Self> {
        lease.writer.end_earlier_runs(&lease.presence).await?;
        let mut control = Connection::open(&source.address).await?;
        check_settings(&mut control).await?;
        // No statement of this connection waits long for a table or a standby, since the stream waits with it.
        control.query("SET lock_timeout = '2s'; SET synchronous_commit = local").await?;
        let mut record = record_with_slot(&lease, &mut control, &source).await?;

        let source = slot::take_over(&mut control, &source, &record, lease.presence.producer().epoch).await?.into();

        let mut finds = Vec::new();
        for (name, followed) in record.tables.keys().filter_map(|name| Some((name, record.followed(name)?))) {
            finds.push(follower(&lease, &record.slot, name, followed));
        }
        let found = side_by_side(finds).await;
        let mut followers = HashMap::new();
        let following = record.tables.values_mut().filter(|entry| matches!(entry.phase, Phase::Following(_)));
        for (entry, found) in following.zip(found) {
            match found? {
                Some(follower) => _ = followers.insert(follower.followed.shape.oid, follower),
                None => entry.phase = Phase::Wanted("it was dropped or restored in the lake".into()),
            }
        }
        lease.presence.note_reading();
        let now = Instant::now();
        Ok(Self {
            saved: Record::new(""),
            received: record.acknowledged,
            committed: record.acknowledged,
            wanted: vec![],
            copies: HashMap::new(),
            foreign: HashMap::new(),
            stream: None,
            inbox: VecDeque::new(),
            transaction: None,
            described_root: None,
            gathered_bytes: 0,
            waiting_events: 0,
            waiting_since: None,
            errand: Errand::None,
            patience: None,
            orders: Orders::default(),
            next_attention: now,
            next_look: now,
            next_acknowledgement: now,
            lease,
            source,
            control,
            record,
            followers,
        })
    }
}
