//! One suite for both databases. `tests/run` starts a PostgreSQL, and names it in `LAKERUN_TEST_POSTGRES`.

use std::time::Duration;

use futures::future::{join, join_all};
use lakerun_base::{Reason, Result};
use lakerun_lake::Place;
use lakerun_model::format::Format;
use lakerun_model::layout::{Layout, StagedFile};
use lakerun_model::table::TryFiles;
use serde_json::json;

use super::*;
use crate::database::{Access, args};
use crate::limits::Limits;
use crate::records::{
    AttemptState, CommitRequest, Ending, Frozen, Joint, NewTry, RunFilter, RunOptions, RunState, Spec, TableName,
    Totals,
};

const HOUR_MS: i64 = 3_600_000;

/// Two replicas' connections to one empty ledger.
struct Pair {
    a: Ledger,
    b: Ledger,
    url: String,
}

impl Pair {
    async fn open(url: String) -> Self {
        let (a, b) = join(Ledger::open(&url), Ledger::open(&url)).await;
        Self { a: a.unwrap(), b: b.unwrap(), url }
    }

    async fn on_postgres() -> Option<Self> {
        let server = std::env::var("LAKERUN_TEST_POSTGRES").inspect_err(|_| println!("skipped: no PostgreSQL")).ok()?;
        let name = format!("ledger_{}", uuid::Uuid::new_v4().simple());
        let mut db = pool::open(&server).await.unwrap().connect(Access::Statements).await.unwrap();
        db.script(format!("CREATE DATABASE {name}").leak()).await.unwrap();
        Some(Self::open(format!("{}/{name}", server.rsplit_once('/').unwrap().0)).await)
    }

    fn either(&self, turn: usize) -> &Ledger {
        [&self.a, &self.b][turn % 2]
    }
}

macro_rules! on_both {
    ($(async fn $name:ident($pair:ident) $body:block)+) => {$(
        mod $name {
            use super::*;

            async fn test($pair: Pair) $body

            #[tokio::test]
            async fn sqlite() {
                let folder = tempfile::tempdir().unwrap();
                test(Pair::open(format!("sqlite://{}/ledger.db", folder.path().display())).await).await;
            }

            #[tokio::test]
            async fn postgres() {
                if let Some(pair) = Pair::on_postgres().await {
                    test(pair).await;
                }
            }
        }
    )+};
}

fn layout(last_field_id: i32) -> Layout {
    let layout = json!({
        "format": "iceberg", "uuid": "u", "location": "/t", "data_location": "/t/data", "fields": [], "mapped": true,
        "last_field_id": last_field_id, "widening": true, "spec_id": 0, "partitioning": [], "rules": [], "properties": {},
    });
    serde_json::from_value(layout).unwrap()
}

async fn insert(ledger: &Ledger, key: Option<&str>, lease_ms: i64) -> Option<String> {
    let spec = Spec {
        table: TableName::Path("/t".into()),
        place: Place::Folder("/t".into()),
        format: Format::Iceberg,
        options: RunOptions { idempotency_key: key.map(Into::into), ..RunOptions::default() },
        found: None,
        last_fixed_id: None,
        warnings: vec![],
        recovered: false,
        joint: None,
    };
    let id = uuid::Uuid::now_v7().to_string();
    let inserted = ledger.insert(&id, &spec, Some(&layout(1)), lease_ms, &Limits::default(), Owner::default()).await;
    matches!(inserted.unwrap(), super::Inserted::Yes).then_some(id)
}

async fn begin(ledger: &Ledger) -> String {
    insert(ledger, None, HOUR_MS).await.unwrap()
}

const REPLICA: Contender = Contender { table_key: "t", replica: "a" };

fn first_try(run: &Frozen) -> NewTry {
    NewTry { run: run.clone(), number: 1, files: TryFiles::default() }
}

async fn record_try(ledger: &Ledger, run: &Frozen) -> Result<bool> {
    Ok(ledger.record_tries(REPLICA, None, &[first_try(run)]).await? == Recorded::Yes)
}

fn file_of(id: &AttemptId) -> String {
    format!("/t/{}-{}", id.stream, id.number)
}

async fn start(ledger: &Ledger, run_id: &str, stream: &str) -> AttemptId {
    let (_, id) = ledger.start_attempt(run_id, stream, &Limits::default()).await.unwrap();
    ledger.name_files(&id, &[file_of(&id)], 1000).await.map(|()| id).unwrap()
}

async fn seal(ledger: &Ledger, id: &AttemptId, rows: u64) -> Result<()> {
    let file = StagedFile { uri: file_of(id), bytes: 7, rows, partition: vec![], ..StagedFile::default() };
    ledger.seal(id, rows as i64, &[file], &Default::default()).await
}

async fn frozen_run(ledger: &Ledger) -> Frozen {
    Frozen::of(&ledger.freeze(&begin(ledger).await, &CommitRequest::default()).await.unwrap())
}

async fn abort(ledger: &Ledger, id: &str) -> bool {
    ledger.end(id, None, 0, &Ending::Aborted("why".into())).await.unwrap().is_some()
}

on_both! {
    async fn a_newer_ledger_is_refused(pair) {
        pair.a.session().await.unwrap().run("INSERT INTO migrations VALUES (999)", args![]).await.unwrap();
        let error = Ledger::open(&pair.url).await.err().unwrap();
        assert!(error.message.contains("version 999"), "{error}");
    }

    async fn a_joint_try_cannot_leave_out_a_run_whose_try_it_has_not_seen(pair) {
        let ids = [begin(&pair.a).await, begin(&pair.a).await];
        let joint = Joint { id: "joint".into(), is_atomic: true, is_bound: true };
        pair.a.freeze_together(&ids.clone().map(|id| (id, CommitRequest::default())), &joint).await.unwrap();
        let one = Frozen::of(&pair.a.run(&ids[0]).await.unwrap());
        let other = Frozen::of(&pair.a.run(&ids[1]).await.unwrap());
        let both = [(REPLICA, None, first_try(&one)), (REPLICA, None, first_try(&other))];
        assert!(pair.a.record_joint_try("joint", &both, &[]).await.unwrap() == Recorded::Yes);

        let second = [(REPLICA, None, NewTry { number: 2, ..first_try(&other) })];
        let torn = pair.b.record_joint_try("joint", &second, &[(&one.id, 0)]).await.unwrap();
        assert!(torn == Recorded::Outdated { run_id: one.id.clone() });
        assert!(pair.b.record_joint_try("joint", &second, &[(&one.id, 1)]).await.unwrap() == Recorded::Yes);
    }

    async fn a_key_has_one_run_until_it_is_aborted(pair) {
        let racing = join_all((0..8).map(|turn| insert(pair.either(turn), Some("key"), HOUR_MS))).await;
        let [winner] = &racing.into_iter().flatten().collect::<Vec<_>>()[..] else { panic!("not one winner") };
        let table = Place::Folder("/t".into()).key();
        assert_eq!(pair.b.find_by_key(&table, "key").await.unwrap().unwrap().id, *winner);
        assert!(abort(&pair.a, winner).await);
        assert!(insert(&pair.b, Some("key"), HOUR_MS).await.is_some());
    }

    async fn of_racing_attempts_the_one_started_last_counts(pair) {
        let id = begin(&pair.a).await;
        let attempts = join_all((0..8).map(|turn| start(pair.either(turn), &id, "s"))).await;
        let seals = attempts.iter().enumerate().rev().map(|(turn, id)| seal(pair.either(turn), id, id.number as u64));
        join_all(seals).await.into_iter().for_each(Result::unwrap);
        let run = pair.b.freeze(&id, &CommitRequest::default()).await.unwrap();
        assert_eq!(run.totals, Totals { rows: 8, files: 1, bytes: 7 });
        assert_eq!(pair.a.staged_files(&run).await.unwrap()[0].uri, "/t/s-8");
        assert_eq!(pair.a.named_files(FileSet::Dead(&run)).await.unwrap().len(), 7);
    }

    async fn a_seal_falls_wholly_before_or_after_a_freeze(pair) {
        for _ in 0..20 {
            let id = begin(&pair.a).await;
            seal(&pair.a, &start(&pair.a, &id, "s").await, 1).await.unwrap();
            let late = start(&pair.a, &id, "s").await;
            let (sealed, run) = join(seal(&pair.a, &late, 2), pair.b.freeze(&id, &CommitRequest::default())).await;
            let run = run.unwrap();
            let rows = if sealed.is_ok() { 2 } else { 1 };
            assert_eq!((run.totals.rows, pair.a.staged_files(&run).await.unwrap()[0].rows), (rows, rows as u64));
        }
    }

    async fn a_sealed_attempt_cannot_fail_nor_a_failed_one_seal(pair) {
        let id = begin(&pair.a).await;
        let sealed = start(&pair.a, &id, "s").await;
        let failed = start(&pair.a, &id, "s").await;
        seal(&pair.a, &sealed, 1).await.unwrap();
        assert!(!pair.b.fail_attempt(&sealed, "why").await.unwrap());
        assert!(pair.b.fail_attempt(&failed, "it's \0 text").await.unwrap());
        assert_eq!(seal(&pair.a, &failed, 2).await.unwrap_err().reason, Reason::WrongState);
        let view = pair.a.view(&id).await.unwrap();
        assert_eq!((view.run.totals.rows, &*view.attempts[1].error), (1, "it's \u{fffd} text"));
    }

    async fn a_try_and_an_abort_exclude_each_other(pair) {
        for _ in 0..20 {
            let run = frozen_run(&pair.a).await;
            let (tried, aborted) = join(record_try(&pair.a, &run), abort(&pair.b, &run.id)).await;
            assert_ne!(tried.unwrap(), aborted);
            pair.a.mark_dead(&[(&run.id, 1)]).await.unwrap();
            // A dead try holds up an abort until its caller has looked for it in the table.
            assert!(!abort(&pair.b, &run.id).await);
            assert_ne!(pair.b.end(&run.id, None, 1, &Ending::Aborted("why".into())).await.unwrap().is_some(), aborted);
        }
    }

    async fn a_try_number_has_one_taker(pair) {
        let run = frozen_run(&pair.a).await;
        let taken = join_all((0..8).map(|turn| record_try(pair.either(turn), &run))).await;
        assert_eq!(taken.into_iter().filter(|taken| *taken.as_ref().unwrap()).count(), 1);
    }

    async fn a_try_is_recorded_for_all_its_runs_or_for_none(pair) {
        let runs = [frozen_run(&pair.a).await, frozen_run(&pair.a).await];
        assert!(abort(&pair.b, &runs[1].id).await);
        let recorded = pair.a.record_tries(REPLICA, None, &runs.each_ref().map(first_try)).await.unwrap();
        assert_eq!(recorded, Recorded::Outdated { run_id: runs[1].id.clone() });
        assert!(pair.b.with_tries(&runs[0].id).await.unwrap().1.is_empty());
    }

    async fn a_turn_keeps_other_replicas_out_until_it_ends(pair) {
        let other = Contender { replica: "b", ..REPLICA };
        let run = frozen_run(&pair.a).await;
        assert!(pair.b.claim_turn(other, HOUR_MS).await.unwrap());
        assert!(!pair.a.claim_turn(REPLICA, HOUR_MS).await.unwrap());
        pair.a.release_turn(REPLICA).await.unwrap();
        assert_eq!(pair.a.record_tries(REPLICA, None, &[first_try(&run)]).await.unwrap(), Recorded::AnothersTurn);

        // Its holder makes it end at once.
        assert!(pair.b.claim_turn(other, 0).await.unwrap());
        assert!(record_try(&pair.a, &run).await.unwrap());
        assert!(pair.a.claim_turn(REPLICA, HOUR_MS).await.unwrap());
        pair.a.release_turn(REPLICA).await.unwrap();
        assert!(pair.b.claim_turn(other, HOUR_MS).await.unwrap());
    }

    async fn a_reopened_run_takes_no_try_of_its_earlier_freezing(pair) {
        let earlier = frozen_run(&pair.a).await;
        pair.b.reopen(&earlier.id, "why").await.unwrap();
        let later = Frozen::of(&pair.b.freeze(&earlier.id, &CommitRequest::default()).await.unwrap());
        assert!(!record_try(&pair.a, &earlier).await.unwrap());
        assert!(record_try(&pair.b, &later).await.unwrap());
        pair.b.reopen(&later.id, "why").await.unwrap();
        assert_eq!(pair.a.run(&later.id).await.unwrap().state, RunState::Committing);
    }

    async fn a_layout_is_replaced_only_by_who_has_seen_it(pair) {
        let seen = pair.a.run(&begin(&pair.a).await).await.unwrap();
        assert!(pair.a.replace_layout(&seen, &layout(2)).await.unwrap());
        assert!(!pair.b.replace_layout(&seen, &layout(3)).await.unwrap());
        assert_eq!(pair.b.run(&seen.id).await.unwrap().layout(), Some(&layout(2)));
    }

    async fn an_expired_run_is_claimed_once_and_cannot_be_renewed(pair) {
        let brief = insert(&pair.a, None, 1).await.unwrap();
        let lasting = begin(&pair.a).await;
        tokio::time::sleep(Duration::from_millis(10)).await;
        let claims = join_all((0..8).map(|turn| pair.either(turn).claim_due(16, HOUR_MS))).await;
        assert_eq!(claims.into_iter().flat_map(Result::unwrap).collect::<Vec<_>>(), [&*brief]);
        assert_eq!(pair.b.renew(&brief, None).await.unwrap_err().reason, Reason::WrongState);
        assert!(pair.b.end(&brief, None, 0, &Ending::Expired).await.unwrap().is_some());
        assert!(pair.b.end(&lasting, None, 0, &Ending::Expired).await.unwrap().is_none());
    }

    async fn runs_are_listed_counted_and_forgotten(pair) {
        let old = begin(&pair.a).await;
        let new = frozen_run(&pair.b).await.id;
        let list = async |state, before: Option<&String>| {
            let filter = RunFilter { table: None, state, pipeline: None, before: before.cloned(), page_size: 9 };
            pair.a.list(&filter, None).await.unwrap().into_iter().map(|run| run.id).collect::<Vec<_>>()
        };
        assert_eq!(list(None, None).await, [&*new, &old]);
        assert_eq!(list(None, Some(&new)).await, [&*old]);
        assert_eq!(list(Some(RunState::Committing), None).await, [&*new]);
        assert_eq!(pair.b.census().await.unwrap().open_runs, 2);
        pair.b.forget(&old, None).await.unwrap();
        assert_eq!(pair.a.run(&old).await.unwrap_err().reason, Reason::RunNotFound);
    }
}

#[test]
fn stored_names_stay_as_released() {
    use crate::records::{OperationKind, PipeState, StoredName, TryState};
    fn names<T: StoredName>() -> String {
        T::ALL.iter().map(|value| value.name()).collect::<Vec<_>>().join(" ")
    }
    assert_eq!(names::<RunState>(), "open committing committed aborted");
    assert_eq!(names::<AttemptState>(), "open sealed failed");
    assert_eq!(names::<TryState>(), "live dead landed refused");
    assert_eq!(names::<PipeState>(), "running quiesced stopped halted");
    assert_eq!(names::<OperationKind>(), "drop expiry orphans shift");
}
