//! Pipes and their producers. A change to either first locks the pipe's row.

use lakerun_base::error::quoted;
use lakerun_base::{Result, error, fail};
use sqlx::any::AnyRow;

use super::{Ledger, rows};
use crate::database::{Session, args};
use crate::records::{
    FailedEvent, MirrorState, Pipe, PipeDefinition, PipeState, Producer, ProducerProgress, SOURCE_PRODUCER, StoredName,
};

const MAX_PIPES: i64 = 1000;
const MAX_PRODUCERS: usize = 1000;
/// Enough to tell whether a producer has sent more than one source table to a target, beside an unknown past.
const SOURCES_KEPT: i64 = 3;
/// A producer that has not been seen for this long has lost its server.
const SILENCE_MS: i64 = 10_000;
/// Starts an error that a resume has left behind. The console knows these words.
const PAST: &str = "before the last resume: ";

/// What a connection must know in order to tell whether it may go on.
#[derive(Clone, Copy, Debug)]
pub struct ProducerStanding {
    pub state: PipeState,
    /// Of the pipe's definition.
    pub revision: i64,
    /// Of the producer's newest connection.
    pub epoch: i64,
}

fn pipe(row: &AnyRow) -> Result<Pipe> {
    Ok(Pipe {
        definition: rows::json(row, "definition")?,
        configured: rows::column::<i64>(row, "configured")? != 0,
        revision: rows::column(row, "revision")?,
        state: rows::named(row, "state")?,
        error: rows::column(row, "error")?,
        failed_event: rows::json(row, "culprit")?,
    })
}

fn producer(row: &AnyRow) -> Result<Producer> {
    let (seen_ms, now_ms): (i64, i64) = (rows::column(row, "seen_ms")?, rows::column(row, "now_ms")?);
    Ok(Producer {
        name: rows::column(row, "name")?,
        connected: rows::column::<i64>(row, "connected")? != 0 && now_ms - seen_ms < SILENCE_MS,
        progress: rows::json(row, "progress")?,
        epoch: rows::column(row, "epoch")?,
        skip: rows::column(row, "skip")?,
        seen_ms,
        now_ms,
    })
}

fn mark_as_past(error: &mut String) {
    if !error.is_empty() && !error.starts_with(PAST) {
        error.insert_str(0, PAST);
    }
}

impl Session {
    async fn find_pipe(&mut self, sql: &'static str, name: &str) -> Result<Pipe> {
        let found = self.all(sql, args![name], pipe).await?.pop();
        found.ok_or_else(|| error!(PipeNotFound, "there is no pipe {}", quoted(name)))
    }

    async fn lock_pipe(&mut self, name: &str) -> Result<Pipe> {
        self.find_pipe("SELECT * FROM pipes WHERE name = $1 {lock}", name).await
    }

    async fn lock_own_pipe(&mut self, name: &str) -> Result<Pipe> {
        let pipe = self.lock_pipe(name).await?;
        if pipe.configured {
            fail!(WrongState, "pipe {name} is defined in the server's configuration; change it there");
        }
        Ok(pipe)
    }

    async fn producers(&mut self, pipe: &str) -> Result<Vec<Producer>> {
        self.all("SELECT *, {now} AS now_ms FROM producers WHERE pipe = $1 ORDER BY name", args![pipe], producer).await
    }

    async fn connect(&mut self, pipe: &str, name: &str) -> Result<Producer> {
        let sql = "INSERT INTO producers (pipe, name, epoch, connected, seen_ms, progress) VALUES ($1, $2, {now}, 1, {now}, '{}')
                   ON CONFLICT (pipe, name) DO UPDATE SET epoch = producers.epoch + 1, connected = 1, seen_ms = {now}
                   RETURNING *, {now} AS now_ms";
        let connected = self.all(sql, args![pipe, name], producer).await?.pop();
        connected.ok_or_else(|| lakerun_base::Error::internal("a producer was not stored"))
    }

    /// A connected producer is left alone, because it writes its own progress. So is a table that stays halted.
    async fn mark_errors_as_past(&mut self, pipe: &str) -> Result<()> {
        let sql = "SELECT *, {now} AS now_ms FROM producers WHERE pipe = $1 AND connected = 0 {lock}";
        for Producer { name, mut progress, .. } in self.all(sql, args![pipe], producer).await? {
            mark_as_past(&mut progress.error);
            for table in progress.tables.values_mut() {
                if table.state != Some(MirrorState::Halted) {
                    mark_as_past(&mut table.error);
                }
            }
            let sql = "UPDATE producers SET progress = $3 WHERE pipe = $1 AND name = $2";
            self.run(sql, args![pipe, &name, serde_json::to_string(&progress)?]).await?;
        }
        Ok(())
    }

    async fn insert_pipe(&mut self, definition: &PipeDefinition) -> Result<bool> {
        let sql =
            "INSERT INTO pipes (name, definition, configured, revision, state) VALUES ($1, $2, 0, {now}, 'running')
                   ON CONFLICT DO NOTHING";
        Ok(self.run(sql, args![&definition.name, serde_json::to_string(definition)?]).await? == 1)
    }

    async fn redefine(&mut self, definition: &PipeDefinition) -> Result<()> {
        let sql = "UPDATE pipes SET definition = $2, revision = revision + 1 WHERE name = $1 AND definition <> $2";
        self.run(sql, args![&definition.name, serde_json::to_string(definition)?]).await.map(drop)
    }
}

impl Ledger {
    pub async fn create_pipe(&self, definition: &PipeDefinition) -> Result<()> {
        let mut db = self.transaction().await?;
        if db.number("SELECT COUNT(*) FROM pipes", args![]).await? >= MAX_PIPES {
            fail!(LimitExceeded, "there are {MAX_PIPES} pipes, which is the limit");
        }
        // The same definition again is a repeated call.
        if !db.insert_pipe(definition).await? && db.lock_pipe(&definition.name).await?.definition != *definition {
            fail!(PipeExists, "pipe {} exists, with another definition", definition.name);
        }
        db.commit().await
    }

    pub async fn update_pipe(&self, definition: &PipeDefinition) -> Result<()> {
        let mut db = self.transaction().await?;
        if db.lock_own_pipe(&definition.name).await?.definition.source != definition.source {
            fail!(InvalidRequest, "a pipe's source cannot change; delete the pipe, or make another");
        }
        db.redefine(definition).await?;
        db.commit().await
    }

    /// A pipe that has left the configuration stays, as one that calls can change.
    pub async fn configure_pipes(&self, definitions: &[PipeDefinition]) -> Result<()> {
        let mut db = self.transaction().await?;
        db.0.take_turn("configured pipes").await?;
        db.run("UPDATE pipes SET configured = 0 WHERE configured = 1", args![]).await?;
        for definition in definitions {
            db.insert_pipe(definition).await?;
            db.redefine(definition).await?;
            db.run("UPDATE pipes SET configured = 1 WHERE name = $1", args![&definition.name]).await?;
        }
        db.commit().await
    }

    pub async fn delete_pipe(&self, name: &str) -> Result<()> {
        let mut db = self.transaction().await?;
        let pipe = db.lock_own_pipe(name).await?;
        db.run("DELETE FROM pipes WHERE name = $1", args![name]).await?;
        db.run("DELETE FROM policies WHERE pipe = $1", args![name]).await?;
        // The lease of its source ends with it.
        let sql = "DELETE FROM producers WHERE pipe = $1 AND name = $2 AND $3 = 1";
        db.run(sql, args![name, SOURCE_PRODUCER, pipe.definition.source.is_some()]).await?;
        db.commit().await
    }

    pub async fn pipes(&self) -> Result<Vec<Pipe>> {
        self.session().await?.all("SELECT * FROM pipes ORDER BY name", args![], pipe).await
    }

    /// Every pipe, with its producers.
    pub async fn pipes_in_full(&self) -> Result<Vec<(Pipe, Vec<Producer>)>> {
        let mut db = self.session().await?;
        let pipes = db.all("SELECT * FROM pipes ORDER BY name", args![], pipe).await?;
        let sql = "SELECT *, {now} AS now_ms FROM producers WHERE pipe IN (SELECT name FROM pipes) ORDER BY name";
        let read = |row: &AnyRow| Ok((rows::column::<String>(row, "pipe")?, producer(row)?));
        let mut by_pipe = std::collections::HashMap::<_, Vec<_>>::new();
        for (pipe, producer) in db.all(sql, args![], read).await? {
            by_pipe.entry(pipe).or_default().push(producer);
        }
        let with_producers = |pipe: Pipe| {
            let producers = by_pipe.remove(&pipe.definition.name).unwrap_or_default();
            (pipe, producers)
        };
        Ok(pipes.into_iter().map(with_producers).collect())
    }

    pub async fn pipe(&self, name: &str) -> Result<(Pipe, Vec<Producer>)> {
        let mut db = self.session().await?;
        Ok((db.find_pipe("SELECT * FROM pipes WHERE name = $1", name).await?, db.producers(name).await?))
    }

    /// Only a resume ends a halt. With `skip`, its producer then passes over the event that caused it.
    pub async fn steer_pipe(&self, name: &str, state: PipeState, skip: bool) -> Result<()> {
        let mut db = self.transaction().await?;
        let pipe = db.lock_pipe(name).await?;
        match pipe.failed_event.filter(|_| skip) {
            Some(FailedEvent { producer, position }) => {
                let sql = "UPDATE producers SET skip = $3 WHERE pipe = $1 AND name = $2";
                db.run(sql, args![name, producer, position]).await?;
            }
            None if skip => fail!(WrongState, "pipe {name} has not halted at an event, so there is none to skip"),
            None => {}
        }
        if state == PipeState::Running && pipe.state != PipeState::Running {
            db.mark_errors_as_past(name).await?;
        }
        if state == PipeState::Running || pipe.state != PipeState::Halted {
            let sql = "UPDATE pipes SET state = $2, error = '', culprit = NULL WHERE name = $1";
            db.run(sql, args![name, state.name()]).await?;
        }
        db.commit().await
    }

    pub async fn halt_pipe(&self, pipe: &Pipe, why: &str, failed_event: Option<FailedEvent>) -> Result<()> {
        let sql = "UPDATE pipes SET state = 'halted', error = $3, culprit = $4 WHERE name = $1 AND revision = $2";
        let values = args![&pipe.definition.name, pipe.revision, why, serde_json::to_string(&failed_event)?];
        self.session().await?.run(sql, values).await.map(drop)
    }

    /// Fences the producer's earlier connection, on any server.
    pub async fn connect_producer(&self, pipe_name: &str, name: &str) -> Result<(Pipe, Producer)> {
        let mut db = self.transaction().await?;
        let pipe = db.lock_pipe(pipe_name).await?;
        let mut others = db.producers(pipe_name).await?;
        pipe.check_running()?;
        if let Some(source) = &pipe.definition.source {
            fail!(WrongState, "pipe {pipe_name} reads the source {}, and takes no producer", quoted(source));
        }
        others.retain(|other| other.name != name);
        if let Some(other) = others.iter().find(|other| other.connected && pipe.definition.merges) {
            let other = quoted(&other.name);
            fail!(WrongState, "pipe {pipe_name} merges, so it takes one producer at a time, and {other} is connected");
        }
        if others.len() >= MAX_PRODUCERS {
            // Its positions stay in its tables, which drop whatever it sends again.
            let oldest = others.iter().filter(|other| !other.connected).min_by_key(|other| other.seen_ms);
            let oldest = oldest.ok_or_else(|| error!(LimitExceeded, "a pipe has at most {MAX_PRODUCERS} producers"))?;
            db.run("DELETE FROM producers WHERE pipe = $1 AND name = $2", args![pipe_name, &oldest.name]).await?;
        }
        let connected = db.connect(pipe_name, name).await?;
        db.commit().await.map(|()| (pipe, connected))
    }

    /// Takes the lease of a pipe's source. `None` if the pipe does not run, or another replica has the lease.
    pub async fn claim_source(&self, pipe_name: &str) -> Result<Option<(Pipe, Producer)>> {
        let mut db = self.transaction().await?;
        let pipe = db.lock_pipe(pipe_name).await?;
        let is_taken = db.producers(pipe_name).await?.iter().any(|producer| producer.connected);
        if is_taken || pipe.state != PipeState::Running || pipe.definition.source.is_none() {
            return Ok(None);
        }
        let connected = db.connect(pipe_name, SOURCE_PRODUCER).await?;
        db.commit().await.map(|()| Some((pipe, connected)))
    }

    /// `None` if the pipe or its producer has been deleted.
    pub async fn producer_standing(&self, pipe: &str, name: &str) -> Result<Option<ProducerStanding>> {
        let sql = "SELECT state, revision, epoch FROM pipes JOIN producers ON pipe = pipes.name
                   WHERE pipe = $1 AND producers.name = $2";
        let read = |row: &_| {
            Ok(ProducerStanding {
                state: rows::named(row, "state")?,
                revision: rows::column(row, "revision")?,
                epoch: rows::column(row, "epoch")?,
            })
        };
        Ok(self.session().await?.all(sql, args![pipe, name], read).await?.pop())
    }

    /// Notes that a `writer` sends the rows of `source` to a table. If it `has_committed` there and has no source yet,
    /// an empty one stands for those that it has sent before.
    pub async fn note_source(&self, table_key: &str, writer: &str, source: &str, has_committed: bool) -> Result<()> {
        let mut db = self.transaction().await?;
        let sql = "SELECT COUNT(*) FROM pipe_sources WHERE table_key = $1 AND writer = $2";
        let known = db.number(sql, args![table_key, writer]).await?;
        let unknown_past = (known == 0 && has_committed).then_some("");
        for source in unknown_past.into_iter().chain((known < SOURCES_KEPT).then_some(source)) {
            let sql = "INSERT INTO pipe_sources (table_key, writer, source) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
            db.run(sql, args![table_key, writer, source]).await?;
        }
        db.commit().await
    }

    /// Each writer that has sent rows to a table, with a source table that they came from.
    pub async fn sources(&self, table_key: &str) -> Result<Vec<(String, String)>> {
        let sql = "SELECT writer, source FROM pipe_sources WHERE table_key = $1 ORDER BY writer, source";
        let read = |row: &AnyRow| Ok((rows::column(row, "writer")?, rows::column(row, "source")?));
        self.session().await?.all(sql, args![table_key], read).await
    }

    /// Returns false if the connection is fenced. With no `progress`, it is only a sign of life.
    pub async fn report(
        &self,
        pipe: &str,
        of: &Producer,
        progress: Option<&ProducerProgress>,
        connected: bool,
    ) -> Result<bool> {
        let sql = "UPDATE producers SET seen_ms = {now}, connected = $4, progress = COALESCE($5, progress)
                   WHERE pipe = $1 AND name = $2 AND epoch = $3";
        let progress = progress.map(serde_json::to_string).transpose()?;
        // A lone statement that got no answer may arrive after a later one, and would take the position back.
        // A transaction holds the row from before its commit is sent, so a later one waits for it.
        let mut db = self.transaction().await?;
        let updated = db.run(sql, args![pipe, &of.name, of.epoch, connected, progress]).await?;
        db.commit().await?;
        Ok(updated == 1)
    }
}
