//! A caller that posts one row with a key, and posts it again through any replica.

use std::sync::Arc;
use std::time::Duration;

use lakerun_base::Reason;
use lakerun_ledger::{Mode, RunOptions};
use lakerun_model::format::Format;
use lakerun_runs::{Caller, NewRun};
use lakerun_sources::{Content, Post};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::timeout;

use crate::cluster::{Cluster, Replica, TRIES};
use crate::several::tables::{IN_FOLDER, Tables, name_of};
use crate::truth::Kind;

/// In the `ledger` catalog, beside the pipe's tables.
const POSTED_TO: &str = "c";
/// The row of a post whose key was used for another body.
const IMPOSTOR: &str = "impostor";

/// What the caller knows of its row. A later answer never lowers it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Refused,
    Unknown,
    Acknowledged,
}

pub struct Poster {
    cluster: Arc<Cluster>,
    tables: Arc<Tables>,
    table: &'static str,
    /// It is also the key.
    row: String,
    /// It tries once, and takes a refusal for an answer.
    gives_up: bool,
    outcome: Mutex<Outcome>,
}

impl Poster {
    pub fn new(cluster: &Arc<Cluster>, tables: &Arc<Tables>, number: u64) -> Arc<Self> {
        let table = cluster.world.pick(&[POSTED_TO, IN_FOLDER]);
        let row = format!("post{number}");
        tables.journal.lock().offered.insert(row.clone(), table);
        Arc::new(Self {
            cluster: cluster.clone(),
            tables: tables.clone(),
            table,
            row,
            gives_up: cluster.world.chance(0.3),
            outcome: Mutex::new(Outcome::Refused),
        })
    }

    fn request(&self, row: &str) -> Post {
        let is_delta = self.table == IN_FOLDER && self.cluster.truth.kind == Kind::Delta;
        let tracks_rows = is_delta && self.cluster.world.is_hosted;
        let properties = tracks_rows.then(|| ("delta.enableRowTracking".into(), "true".into()));
        let options = RunOptions {
            mode: Mode::Append,
            table_properties: properties.into_iter().collect(),
            ..RunOptions::default()
        };
        let format = is_delta.then_some(Format::Delta);
        Post {
            run: NewRun { table: name_of(self.table), format, options, schema: None, lease_seconds: 0 },
            content: Content::Json(json!({"row": row}).to_string()),
            key: Some((self.row.clone(), format!("digest of {row}"))),
        }
    }

    /// A caller that runs out of patience hangs up, and its replica goes on with what it has taken.
    async fn send(&self, row: &str, patience_ms: u64) -> Outcome {
        let world = &self.cluster.world;
        let post = self.request(row);
        let mut outcome = Outcome::Unknown;
        let told = &mut outcome;
        let send = |replica: Replica| async move {
            let caller = &Caller::anyone();
            let admitted = replica.posts.admit(caller, &post.run).await;
            let answer = match admitted {
                Ok(place) => replica.posts.post(caller, &place, post).await,
                Err(error) => Err(error),
            };
            *told = match &answer {
                Ok(_) => Outcome::Acknowledged,
                Err(error) if error.reason == Reason::OutcomeUnknown => Outcome::Unknown,
                Err(_) => Outcome::Refused,
            };
            answer
        };
        let what = format!("post {row} to {}", self.table);
        let answer = timeout(Duration::from_millis(patience_ms), self.cluster.call_on(&what, send)).await;
        if matches!(answer, Ok(Ok(posted)) if posted.replayed) {
            world.note("REPLAYED post");
        }
        outcome
    }

    /// Posts until the row is acknowledged, and at least once.
    async fn insist(&self, tries: usize, patience_ms: u64) {
        for _ in 0..tries {
            let outcome = self.send(&self.row, patience_ms).await;
            let known = outcome.max(*self.outcome.lock());
            *self.outcome.lock() = known;
            if known == Outcome::Acknowledged {
                return self.check();
            }
            self.cluster.world.wait(10..2_000).await;
        }
    }

    pub async fn run(self: Arc<Self>) {
        let world = &self.cluster.world;
        let patience_ms = world.pick(&[300, 5_000, 60_000]);
        self.insist(if self.gives_up { 1 } else { TRIES }, patience_ms).await;
        let is_acknowledged = *self.outcome.lock() == Outcome::Acknowledged;
        if is_acknowledged && world.chance(0.5) {
            let outcome = self.send(IMPOSTOR, patience_ms).await;
            world.require(outcome != Outcome::Acknowledged, format_args!("a key serves two bodies: {}", self.row));
        }
    }

    /// For a time with no faults. It also repeats a post that was acknowledged, as if that reply had been lost.
    pub async fn finish(&self) {
        if !self.gives_up {
            self.insist(TRIES, 60_000).await;
            let is_acknowledged = *self.outcome.lock() == Outcome::Acknowledged;
            self.cluster.world.require(is_acknowledged, format_args!("a post is never acknowledged: {}", self.row));
        }
    }

    /// A row that lands twice is noticed when its commit is read.
    pub fn check(&self) {
        let world = &self.cluster.world;
        let row = &self.row;
        let has_landed = self.tables.has_row(self.table, row);
        let outcome = *self.outcome.lock();
        match outcome {
            Outcome::Acknowledged => world.require(has_landed, format_args!("an acknowledged post is lost: {row}")),
            Outcome::Refused => world.require(!has_landed, format_args!("a refused post is in its table: {row}")),
            Outcome::Unknown => {}
        }
        world.require(!self.tables.has_row(self.table, IMPOSTOR), "a post with another's key is in the table");
    }
}
