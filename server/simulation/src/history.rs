//! One history: jobs and maintenance under faults, then calm, in which the service must settle and clean up by itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use lakerun_base::Reason;
use lakerun_runs::{Caller, Resolution};
use sqlx::Row;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use crate::cluster::Cluster;
use crate::job::{Job, Journal};
use crate::keeper::Keeper;
use crate::truth::{Kind, Truth, Ways};
use crate::world::{Bug, World};

const HOUR_MS: i64 = 3_600_000;
/// The numbers of the appends that may come all at once, and so go out together.
const BURST_JOBS: std::ops::Range<u64> = 40..54;
/// The number of a job that leaves an empty table behind, in a catalog that stages no creation.
const ABORTED_JOB: u64 = 19;
/// The numbers of the jobs that may run once the faults have ended.
const LATE_JOBS: std::ops::Range<u64> = 20..40;
/// The numbers of the jobs that may give a Delta table many checkpoints, and of those that come when these are old.
const CHECKPOINT_JOBS: [std::ops::Range<u64>; 2] = [60..100, 100..108];
const CHECKPOINT_AGE_MS: u64 = 610_000;

pub async fn play(world: Arc<World>, kind: Kind) {
    let goes_back = world.chance(0.25) || world.bug == Some(Bug::TrustsLedger);
    // A backup must be younger than the history that the table keeps, so nothing expires where one is used.
    let keep_versions = world.pick(&[None, Some(1), Some(1), Some(3)]).filter(|_| !goes_back);
    let ways = Ways { is_alone: world.chance(0.35), keep_versions };
    world.note(format_args!("{kind:?}, {ways:?}, the ledger goes back: {goes_back}"));
    let truth = Truth::new(world.clone(), kind, ways, None);
    let journal = Arc::new(Journal::default());
    let clusters = [Cluster::start(&truth, &["a", "b", "c"]), Cluster::start(&truth, &["rival"])];
    let properties = match kind {
        Kind::Delta => vec![
            ("delta.checkpointInterval", world.pick(&["2", "3"])),
            ("delta.enableDeletionVectors", world.pick(&["true", "false"])),
            ("delta.enableRowTracking", if world.is_hosted { "true" } else { "false" }),
        ],
        _ => vec![
            ("commit.manifest.min-count-to-merge", "3"),
            ("write.merge.mode", world.pick(&["merge-on-read", "copy-on-write"])),
            ("write.metadata.previous-versions-max", "1"),
            ("write.metadata.delete-after-commit.enabled", world.pick(&["true", "false"])),
        ],
    };
    let partition_by = world.pick(&[vec![], vec!["part".to_owned()]]);
    let span_ms = world.pick(&[1_000, 10_000, 40_000]);

    let any_cluster = || clusters[usize::from(!ways.is_alone && world.chance(0.3))].clone();
    let job = |number| Job {
        cluster: any_cluster(),
        journal: journal.clone(),
        number,
        burst_at: None,
        partition_by: partition_by.clone(),
        table_properties: properties.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
    };
    if kind == Kind::IcebergRest && truth.refuses_staging() {
        job(ABORTED_JOB).give_up().await;
    }
    let burst = if world.chance(0.35) { prepare_burst(&truth, job).await } else { vec![] };
    world.set_fault_rate(world.pick(&[0.002, 0.01, 0.02, 0.04]));
    let jobs = (0..world.roll(5..11)).map(|number| {
        let job = job(number);
        tokio::spawn(async move {
            job.cluster.world.wait(0..span_ms).await;
            job.run().await;
        })
    });
    let operations = (0..world.pick(&[0, 4, 8, 12])).map(|_| {
        let keeper = Keeper(any_cluster());
        tokio::spawn(async move {
            // The first jobs need some time to make the table.
            keeper.0.world.wait(span_ms / 4..span_ms + 2_000).await;
            keeper.act().await;
        })
    });
    let setback = goes_back.then(|| tokio::spawn(lose_ledger(clusters[0].clone(), journal.clone(), span_ms)));
    let jobs = join_all(jobs.chain(burst).chain(operations).chain(setback));
    let janitor = truth.clone();
    let period_ms = world.pick(&[span_ms / 4, span_ms, 1 << 40]);
    let janitor = tokio::spawn(async move {
        for _ in 0..if ways.is_alone || goes_back { 0 } else { 30 } {
            janitor.world.wait(0..period_ms).await;
            janitor.expire_history();
        }
    });
    jobs.await.into_iter().for_each(Result::unwrap);
    janitor.abort();
    clusters.iter().for_each(|cluster| cluster.ends_policies.cancel());
    world.heal().await;
    // Only a table has orphans, so the files that a ledger has forgotten need one before they can be removed.
    for number in LATE_JOBS {
        if goes_back && truth.commits().is_empty() {
            job(number).run().await;
        }
    }
    if kind == Kind::Delta && world.chance(0.05) {
        let [early, late] = CHECKPOINT_JOBS;
        for number in early {
            job(number).run().await;
        }
        world.wait(CHECKPOINT_AGE_MS..CHECKPOINT_AGE_MS + 1).await;
        world.note("CHECKPOINTS are old");
        for number in late {
            job(number).run().await;
        }
    }

    let undecided = join_all(clusters.iter().map(|cluster| wind_down(cluster))).await.concat();
    let compacted = Keeper(clusters[0].clone()).compact().await;
    world.require(compacted.is_ok() || truth.commits().is_empty(), format_args!("the table is spoilt: {compacted:?}"));
    if goes_back {
        // The files that the ledger has forgotten are orphans.
        Keeper(clusters[0].clone()).remove_orphans().await;
    }
    let is_unused = truth.commits().is_empty() && truth.head().1.is_some();
    world.require(!is_unused || goes_back, "a table that never got its first commit is left");
    truth.check_log();
    truth.check_history(&journal.lock());
    truth.check_no_litter(&undecided);
    truth.check_expiries_finished();
}

/// Makes the table and stages many appends, with no faults. Returns as they are all about to be committed.
async fn prepare_burst(truth: &Truth, job: impl Fn(u64) -> Job) -> Vec<JoinHandle<()>> {
    let mut numbers = BURST_JOBS;
    while truth.commits().is_empty()
        && let Some(number) = numbers.next()
    {
        job(number).run().await;
    }
    let burst_at = Instant::now() + Duration::from_secs(3);
    let jobs = numbers.map(|number| tokio::spawn(Job { burst_at: Some(burst_at), ..job(number) }.run())).collect();
    sleep_until(burst_at).await;
    jobs
}

/// Takes a backup of the ledger, and some time later puts it back.
async fn lose_ledger(cluster: Arc<Cluster>, journal: Arc<Journal>, span_ms: u64) {
    cluster.world.wait(0..span_ms + 500).await;
    while !cluster.sqlite.has_schema() {
        cluster.world.wait(20..200).await;
    }
    // The backups that matter most have a run that is under way.
    let sql = "SELECT id FROM runs JOIN files ON run_id = id WHERE state IN ('open', 'committing')";
    for _ in 0..100 {
        if ids(&cluster, sql).is_empty() {
            cluster.world.wait(20..200).await;
        }
    }
    cluster.sqlite.back_up();
    cluster.world.wait(0..span_ms).await;
    cluster.go_back().await;
    for id in ids(&cluster, "SELECT id FROM runs WHERE state IN ('open', 'committing')") {
        // What its callers were told since the backup, of seals and of an abort, no longer binds the run.
        let has_landed = cluster.truth.commits().iter().any(|commit| commit.is_of(&id));
        journal.lock().entry(id).and_modify(|told| {
            told.landed_unrecorded = has_landed;
            told.receipts.clear();
            told.request.receipts.clear();
            told.left_no_trace = false;
        });
    }
}

pub fn ids(cluster: &Cluster, sql: &str) -> Vec<String> {
    cluster.sqlite.fetch(sql, vec![]).unwrap().iter().map(|row| row.get(0)).collect()
}

pub async fn pass_hours(cluster: &Cluster, hours: i64) {
    cluster.sqlite.skipped_ms.fetch_add(hours * HOUR_MS, Relaxed);
    cluster.world.wait(8_000..8_001).await;
}

/// Returns the files of all tries of the runs that have landed by an unknown one.
async fn wind_down(cluster: &Cluster) -> Vec<String> {
    let caller = &Caller::anyone();
    let truth = &cluster.truth;
    pass_hours(cluster, 2).await;
    let unknown =
        format!("SELECT id FROM runs WHERE state = 'committing' AND error LIKE '{}%'", Reason::OutcomeUnknown.name());
    for id in &ids(cluster, &unknown) {
        let landed = truth.commits().into_iter().find(|commit| commit.is_of(id));
        let word = landed.map_or(Resolution::NotLanded, |commit| Resolution::Landed { version: Some(commit.version) });
        let resolved =
            cluster.call(&format!("resolve {id}"), |runs| async move { runs.resolve(caller, id, word).await }).await;
        let is_excused = !truth.ways.is_alone || resolved.is_err();
        cluster.world.require(is_excused, format_args!("our own maintenance has hidden the outcome of {id}"));
    }
    pass_hours(cluster, 1).await;
    let unfinished = cluster.call("list", |runs| async move { runs.ledger().unfinished(None).await }).await.unwrap();
    let stuck = unfinished.iter().find(|run| run.spec.options.task().is_some()).map(|run| (&run.id, &run.error));
    cluster.world.require(stuck.is_none(), format_args!("a task waits for a caller that is gone: {stuck:?}"));
    pass_hours(cluster, 24).await;
    for id in &ids(cluster, "SELECT id FROM runs") {
        let view = cluster.call(&format!("get {id}"), |runs| async move { runs.get(caller, id).await }).await;
        truth.check_ended(&view.unwrap().run);
    }
    let undecided =
        ids(cluster, "SELECT files FROM tries WHERE run_id IN (SELECT run_id FROM tries WHERE state = 'live')");
    let operations = ids(cluster, "SELECT kind FROM operations");
    cluster.world.require(operations.is_empty(), format_args!("an operation is never finished: {operations:?}"));
    pass_hours(cluster, 8 * 24).await;
    let kept = ids(
        cluster,
        "SELECT id FROM runs UNION SELECT run_id FROM attempts UNION SELECT run_id FROM files UNION SELECT run_id FROM tries",
    );
    cluster.world.require(kept.is_empty(), format_args!("the ledger is not pruned: {kept:?}"));
    undecided
}
