//! Operators' orders: to copy tables again, to verify them, and to catch up.

use std::collections::VecDeque;
use std::time::Duration;

use lakerun_base::error::quoted;
use lakerun_base::{Result, error};
use lakerun_ledger::{MirrorState, TableName};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Mirror;
use crate::orders::{Answer, Inbox, Order, answer_order};
use crate::postgres::connection::parse_lsn;
use crate::postgres::record::{Entry, Phase};
use crate::postgres::snapshot::Snapshot;
use crate::postgres::verify::Verification;

const ASK_EVERY: Duration = Duration::from_millis(250);

struct Sync {
    id: String,
    lsn: u64,
    /// The catalog has been read since the order, and the followers have committed up to `lsn`.
    is_committed: bool,
}

#[derive(Default)]
pub(super) struct Orders {
    asked: Option<Instant>,
    inbox: Inbox,
    syncs: Vec<Sync>,
    /// Each with its tables.
    verifications: VecDeque<(String, Vec<String>)>,
    verifying: Option<AbortOnDropHandle<()>>,
}

impl Orders {
    pub fn awaits_commit(&self, received: u64) -> bool {
        self.syncs.iter().any(|sync| !sync.is_committed && sync.lsn <= received)
    }

    pub fn awaits_copy_after(&self, lsn: u64) -> bool {
        self.syncs.iter().any(|sync| sync.lsn > lsn)
    }

    pub fn awaits_snapshot(&self) -> bool {
        !self.verifications.is_empty() && self.verifying.as_ref().is_none_or(AbortOnDropHandle::is_finished)
    }

    pub fn note_committed(&mut self, lsn: u64) {
        self.syncs.iter_mut().for_each(|sync| sync.is_committed |= sync.lsn <= lsn);
    }
}

impl Mirror {
    async fn answer(&mut self, id: &str, answer: Answer) -> Result<()> {
        answer_order(self.lease.writer.runs.ledger(), &self.lease.presence, id, answer).await
    }

    /// The names in the lake of tables that an operator has named either way. All, if there are none.
    fn tables_named(&self, names: &[String]) -> Result<Vec<String>> {
        let shown = self.lease.presence.note(|progress| {
            let present = progress.tables.iter().filter(|(_, table)| table.state != Some(MirrorState::Gone));
            Vec::from_iter(present.map(|(name, _)| name.clone()))
        });
        let find = |name: &String| {
            let by_source = self.record.tables.iter().find(|(_, entry)| entry.source == *name).map(|(own, _)| own);
            let found = shown.iter().find(|own| *own == name).or(by_source).cloned();
            found.ok_or_else(|| error!(TableNotFound, "pipe {} mirrors no table {}", self.pipe_name(), quoted(name)))
        };
        if names.is_empty() { Ok(shown) } else { names.iter().map(find).collect() }
    }

    pub(super) async fn take_orders(&mut self) -> Result<()> {
        if self.orders.asked.is_some_and(|asked| asked.elapsed() < ASK_EVERY) {
            return Ok(());
        }
        self.orders.asked = Some(Instant::now());
        let new = self.orders.inbox.take_new(self.lease.writer.runs.ledger(), &self.lease.pipe.definition.name).await?;
        self.orders.syncs.retain(|sync| self.orders.inbox.is_open(&sync.id));
        self.orders.verifications.retain(|(id, _)| self.orders.inbox.is_open(id));
        for (id, order) in new {
            self.next_look = Instant::now();
            match order {
                Order::Sync => {
                    // Its commit flushes the WAL, so the stream is sure to get this far.
                    let lsn =
                        parse_lsn(&self.control.value("SELECT pg_logical_emit_message(true, 'lakerun', '')").await?)?;
                    self.orders.syncs.push(Sync { id, lsn, is_committed: false });
                }
                Order::Recopy(names) | Order::Verify(names) if let Err(error) = self.tables_named(&names) => {
                    self.answer(&id, Err(error)).await?;
                }
                Order::Recopy(names) => {
                    self.recopy(&names).await?;
                    self.answer(&id, Ok(vec![])).await?;
                }
                Order::Verify(names) => self.orders.verifications.push_back((id, names)),
            }
        }
        Ok(())
    }

    /// Another writer's table is replaced only if it is named.
    async fn recopy(&mut self, names: &[String]) -> Result<()> {
        let why = "an operator has asked for it";
        for table in self.tables_named(names)? {
            if !names.is_empty() {
                let entry = Entry { source: String::new(), phase: Phase::Wanted(why.into()) };
                self.record.tables.entry(table.clone()).or_insert(entry);
            }
            self.want(&table, why).await?;
            if self.record.tables.contains_key(&table) {
                self.note_table(&table, |progress| progress.state = Some(MirrorState::Copying));
            }
        }
        self.save().await
    }

    pub(super) async fn answer_syncs(&mut self) -> Result<()> {
        if self.orders.syncs.iter().all(|sync| !sync.is_committed) || Instant::now() >= self.next_look {
            return Ok(());
        }
        let copied = |name: &String| self.copies.get(name).map_or(0, |(_, lsn)| *lsn);
        let oldest_copy = self.lease.presence.note(|progress| {
            let copying = progress.tables.iter().filter(|(_, table)| table.state == Some(MirrorState::Copying));
            copying.map(|(name, _)| copied(name)).min().unwrap_or(u64::MAX)
        });
        let done: Vec<_> =
            self.orders.syncs.extract_if(.., |sync| sync.is_committed && sync.lsn <= oldest_copy).collect();
        for sync in done {
            self.answer(&sync.id, Ok(vec![])).await?;
        }
        Ok(())
    }

    /// The followers have just committed at the snapshot. They go on while their versions are compared.
    pub(super) async fn verify(&mut self, snapshot: Snapshot) -> Result<()> {
        let Some((id, names)) = self.orders.verifications.pop_front() else { return Ok(()) };
        let names = match self.tables_named(&names) {
            Ok(names) => names,
            Err(error) => return self.answer(&id, Err(error)).await,
        };
        let runs = self.lease.writer.runs.clone();
        let mut tables = Vec::new();
        for name in names {
            let state = match self.record.followed(&name) {
                None => Err(error!(WrongState, "it is halted, or waits for a copy")),
                Some(_) => {
                    let place = runs.tables().locate(&TableName::Name(name.clone())).await?;
                    runs.lake().detect(&place, None).await?.ok_or_else(|| error!(TableNotFound, "it does not exist"))
                }
            };
            tables.push((name, state));
        }
        let verification = Verification { lease: self.lease.clone(), source: self.source.clone(), snapshot };
        self.orders.verifying = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let answer: Answer = Ok(verification.compare(tables).await);
            while let Err(error) = runs.ledger().answer_order(&id, &answer).await {
                tracing::warn!(%error, "a verification's result is not yet stored");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        })));
        Ok(())
    }
}
