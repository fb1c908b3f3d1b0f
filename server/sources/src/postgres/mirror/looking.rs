//! Reads the database's catalog, and brings the record, the tables' columns and the publications into line with it.

use std::sync::Arc;
use std::time::Duration;

use lakerun_base::ambient::now_ms;
use lakerun_base::{Error, Reason, Result, error, fail};
use lakerun_ledger::{MirrorState, TableName};
use lakerun_pipes::Target;
use tokio::time::Instant;

use super::{CHANGED_WITHOUT_KEY, Mirror};
use crate::postgres::catalog::{Catalog, Listed, SourceTable, oid_list};
use crate::postgres::copy::is_trouble_of_table;
use crate::postgres::follower::Follower;
use crate::postgres::record::{Entry, Followed, Phase};
use crate::postgres::shape::{Difference, Publication, Shape};
use crate::postgres::slot;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Looks take at most this fraction of the time, however many tables there are.
const LOOK_DIVISOR: u32 = 20;
const ASK_OWNER_EVERY: Duration = Duration::from_secs(10);
const SHOWN_GONE_TABLES: usize = 100;

impl Mirror {
    /// The table no longer follows, and keeps its last version until a copy replaces that.
    pub(super) async fn demote(&mut self, oid: u32, why: &str) -> Result<()> {
        let Some(mut follower) = self.followers.remove(&oid) else { return Ok(()) };
        let table = &follower.target.name;
        tracing::info!(pipe = self.pipe_name(), table, why, "a table needs a copy");
        if let Some(entry) = self.record.tables.get_mut(table) {
            entry.phase = Phase::Wanted(why.into());
        }
        self.next_look = Instant::now();
        follower.discard(&self.lease.writer, why).await
    }

    pub(super) async fn want(&mut self, table: &str, why: &str) -> Result<()> {
        if let Some(oid) = self.record.followed(table).map(|followed| followed.shape.oid) {
            self.demote(oid, why).await?;
        }
        if let Some(entry) = self.record.tables.get_mut(table) {
            entry.phase = Phase::Wanted(why.into());
        }
        Ok(())
    }

    /// Returns whether the stream must be read again from the last commit.
    pub(super) async fn look(&mut self) -> Result<bool> {
        let began = Instant::now();
        let Some(slot) = slot::find(&mut self.control, &self.record).await? else {
            fail!(Unavailable, "the replication slot or its publication is gone");
        };
        self.lease.presence.note(|progress| {
            let source = progress.source.get_or_insert_default();
            source.retained_bytes = Some(slot.retained_bytes);
            source.backlog = slot.current.saturating_sub(self.received);
            progress.received_position = Some(self.received as i64);
        });
        let catalog = Catalog::read_now(&mut self.control, &self.source, &self.lease.mapping).await?;
        let pause = LOOK_EVERY.max(began.elapsed() * LOOK_DIVISOR);
        self.forget_missing(&catalog).await?;
        self.wanted.clear();
        let mut must_rewind = false;
        for table in &catalog.tables {
            let refusal = match table.refusal {
                Some(refusal) => Some(refusal.to_owned()),
                None => self.admit(table).await?,
            };
            match &refusal {
                Some(refusal) => self.want(&table.destination.table, refusal).await?,
                None => must_rewind |= self.follow_shape(table, catalog.lsn).await?,
            }
            self.settle(table, refusal).await?;
        }
        for listed in &catalog.others {
            self.publish(listed, None).await?;
        }
        for follower in self.followers.values_mut() {
            follower.target.rest().await?;
        }
        self.save().await?;
        self.next_look = Instant::now() + pause;
        Ok(must_rewind)
    }

    /// A table that the pipe no longer takes stays in the lake, unless its source is gone and the pipe drops tables.
    async fn forget_missing(&mut self, catalog: &Catalog) -> Result<()> {
        let mut missing = self.record.tables.clone();
        catalog.tables.iter().for_each(|table| _ = missing.remove(&table.destination.table));
        for (name, Entry { source, .. }) in missing {
            self.want(&name, "its source is gone").await?;
            let listed = catalog.others.iter().chain(catalog.tables.iter().map(|table| &table.listed));
            let is_gone = !listed.map(Listed::full_name).any(|own| own == source);
            let writer = &self.lease.writer;
            if is_gone && writer.definition.drop_tables {
                let table = TableName::Name(name.clone());
                let purge = writer.runs.lake().must_purge(&writer.runs.tables().locate(&table).await?);
                writer.fence.check().await?;
                if let Err(error) = writer.runs.drop_table(&writer.caller, &table, purge).await {
                    tracing::warn!(table = name, %error, "the table is not yet dropped");
                    continue;
                }
            }
            self.record.tables.remove(&name);
            self.copies.remove(&name);
            if is_gone && !writer.definition.drop_tables {
                self.note_table(&name, |table| {
                    table.state = Some(MirrorState::Gone);
                    table.warnings = vec![format!("{source} is gone, and the table keeps its last rows")];
                    (table.error, table.waiting_events, table.waiting_since_ms) = (String::new(), 0, None);
                });
            }
        }
        self.foreign.retain(|name, _| catalog.table(name).is_some());
        self.lease.presence.note(|progress| {
            let mut gone = 0;
            progress.tables.retain(|name, table| {
                gone += usize::from(table.state == Some(MirrorState::Gone));
                catalog.table(name).is_some() || (table.state == Some(MirrorState::Gone) && gone <= SHOWN_GONE_TABLES)
            });
        });
        Ok(())
    }

    /// Gives a new table its entry. Returns why not, if a copy would replace another writer's table.
    async fn admit(&mut self, table: &SourceTable) -> Result<Option<String>> {
        let name = &table.destination.table;
        let source = table.listed.full_name();
        if let Some(entry) = self.record.tables.get_mut(name) {
            entry.source = source;
            return Ok(None);
        }
        let is_foreign = self.foreign.get(name).is_some_and(|asked| asked.elapsed() < ASK_OWNER_EVERY) || {
            let target = match Target::find(&self.lease.writer, name.clone(), false).await {
                Err(error) if is_trouble_of_table(&error) => return Ok(Some(error.to_string())),
                found => found?,
            };
            self.foreign.insert(name.clone(), Instant::now());
            target.layout.is_some() && target.committed.is_none()
        };
        if is_foreign {
            let pipe = self.pipe_name();
            return Ok(Some(format!(
                "it exists, and is not this pipe's; `lakerun pipe recopy {pipe} {name}` replaces it"
            )));
        }
        self.foreign.remove(name);
        self.record.tables.insert(name.clone(), Entry { source, phase: Phase::Wanted("it is new".into()) });
        Ok(None)
    }

    /// The shape with those of its new partitions that have never had a row.
    async fn with_empty_partitions(&mut self, shape: &Shape, now: &Shape) -> Result<Shape> {
        let mut shape = shape.clone();
        let new = shape.new_partitions(now);
        if shape.oid == now.oid && !new.is_empty() && new.iter().all(|file| file.table == file.number) {
            let oids = oid_list(new.iter().map(|file| file.table));
            let sql = format!("SELECT sum(pg_relation_size(leaf)) FROM unnest({oids}) leaf");
            if self.control.attempt(&sql).await?.is_ok_and(|rows| rows.concat() == ["0"]) {
                shape.files.extend(new);
                shape.files.sort();
            }
        }
        Ok(shape)
    }

    /// Returns whether the table has given up changes that it must be sent again.
    async fn follow_shape(&mut self, table: &SourceTable, lsn: u64) -> Result<bool> {
        let name = &table.destination.table;
        let mut followed = match self.record.tables.get(name).map(|entry| &entry.phase) {
            Some(Phase::Following(followed)) => followed.clone(),
            Some(Phase::Halted { shape, .. }) if *shape != table.shape => {
                return self.want(name, "it has changed since it halted").await.map(|()| false);
            }
            _ => return Ok(false),
        };
        let before = self.with_empty_partitions(&followed.shape, &table.shape).await?;
        followed.earlier.retain(|earlier| earlier.until >= self.saved.acknowledged);
        let membership = table.listed.membership_of(&self.record.publication(before.publication));
        let oid = before.oid;
        let follower = self.followers.get(&oid).ok_or_else(|| error!(Internal, "{name} has no follower"))?;
        let is_as_left = follower.target.layout.as_ref().is_some_and(|layout| before.is_shape_of(layout));
        let why = match before.difference_to(&table.shape, &followed.earlier) {
            Difference::NeedsCopy(why) => why,
            _ if membership != Some(followed.membership) => "it had left the publication",
            _ if table.unsent_changes != followed.unsent_changes => CHANGED_WITHOUT_KEY,
            _ if follower.has_met_other_partition(&table.shape) => "it has had a partition that it no longer has",
            Difference::InPlace => return self.alter(table, followed, lsn).await,
            Difference::None if follower.is_lost => "the stream has rows of columns that it no longer has",
            Difference::None if !is_as_left => "its columns were changed in the lake",
            Difference::None => {
                followed.shape = table.shape.clone();
                self.followers.get_mut(&oid).into_iter().for_each(|follower| follower.refresh(&followed));
                self.set_followed(name, followed);
                return Ok(false);
            }
        };
        self.demote(oid, why).await.map(|()| false)
    }

    pub(super) fn set_followed(&mut self, table: &str, followed: Followed) {
        if let Some(entry) = self.record.tables.get_mut(table) {
            entry.phase = Phase::Following(followed);
        }
    }

    async fn alter(&mut self, table: &SourceTable, mut followed: Followed, lsn: u64) -> Result<bool> {
        let oid = table.shape.oid;
        let writer = &self.lease.writer;
        let Some(follower) = self.followers.get_mut(&oid) else { return Ok(false) };
        let had_changes = follower.waiting_events > 0 || follower.is_lost;
        follower.discard(writer, "its source has other columns now").await?;
        let Some(format) = follower.target.layout.as_ref().map(|layout| layout.format) else { return Ok(false) };
        if let Err(error) = follower.target.alter(writer, followed.shape.alterations_to(&table.shape, format)).await {
            // A Delta table with no column mapping can neither rename a column nor drop one.
            let error =
                if error.reason == Reason::Conflict { error.with_reason(Reason::SchemaMismatch) } else { error };
            return self.contain(oid, error).await.map(|()| false);
        } else if !follower.target.layout.as_ref().is_some_and(|layout| table.shape.is_shape_of(layout)) {
            return self.demote(oid, "its columns were changed in the lake").await.map(|()| false);
        }
        followed.earlier.extend(followed.shape.steps_to(&table.shape, lsn));
        followed.shape = table.shape.clone();
        followed.position = follower.followed.position;
        self.set_followed(&table.destination.table, followed.clone());
        if let Some(follower) = self.followers.remove(&oid) {
            self.followers.insert(oid, Follower::new(follower.target, followed));
        }
        Ok(had_changes)
    }

    /// Makes `wanted` the only one of the mirror's publications that has the table. Returns why not, if that fails.
    async fn publish(&mut self, listed: &Listed, wanted: Option<Publication>) -> Result<Option<Error>> {
        let mut statements = Vec::new();
        for publication in [Publication::Changes, Publication::Inserts] {
            let name = self.record.publication(publication);
            let verb = match (listed.membership_of(&name), wanted == Some(publication)) {
                (None, true) => "ADD",
                (Some(_), false) => "DROP",
                _ => continue,
            };
            statements.push(format!("ALTER PUBLICATION {name} {verb} TABLE {}", listed.relation()));
        }
        if statements.is_empty() { Ok(None) } else { Ok(self.control.attempt(&statements.join("; ")).await?.err()) }
    }

    /// Publishes the table or not, as its phase needs, and shows where it stands.
    async fn settle(&mut self, table: &Arc<SourceTable>, refusal: Option<String>) -> Result<()> {
        let name = &table.destination.table;
        let phase = self.record.tables.get(name).map(|entry| &entry.phase);
        let (state, why) = match (refusal, phase) {
            (Some(refusal), _) => (MirrorState::Halted, refusal),
            (None, Some(Phase::Halted { why, .. })) => (MirrorState::Halted, why.clone()),
            (None, Some(Phase::Wanted(why))) => (MirrorState::Copying, why.clone()),
            (None, _) => (MirrorState::Following, String::new()),
        };
        let publication = (state != MirrorState::Halted).then_some(table.shape.publication);
        let failure = self.publish(&table.listed, publication).await?;
        if state == MirrorState::Copying && failure.is_none() {
            self.wanted.push(table.clone());
        }
        let waiting_events = self.followers.get(&table.shape.oid).map_or(0, |follower| follower.waiting_events);
        self.note_table(name, |progress| {
            progress.state = Some(state);
            progress.warnings.clone_from(&table.warnings);
            progress.waiting_events = waiting_events;
            progress.estimated_rows = table.estimated_rows;
            progress.error = failure.map(|error| format!("it is not yet published: {error}")).unwrap_or_default();
            match state {
                MirrorState::Halted => (progress.error, progress.waiting_since_ms) = (why, None),
                MirrorState::Copying => {
                    progress.copy_reason = why;
                    progress.waiting_since_ms.get_or_insert_with(now_ms);
                }
                _ if waiting_events == 0 => progress.waiting_since_ms = None,
                _ => {}
            }
        });
        Ok(())
    }
}
