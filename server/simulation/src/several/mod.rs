//! One history of two tables in a `ledger` catalog and one in a folder. Joint commits, single runs, catalog clients and
//! maintenance race under faults, and the ledger may go back.

mod client;
mod publisher;
pub mod sources;
mod tables;

use std::ops::Range;
use std::sync::Arc;

use futures::future::join_all;
use lakerun_ledger::{Mode, RunOptions, Task};
use lakerun_runs::Caller;
use lakerun_tables::maintain::Packing;

use self::publisher::Publisher;
use self::tables::{IN_LEDGER, Tables, name_of};
use crate::cluster::{Cluster, LEDGER_CATALOG};
use crate::history::{ids, pass_hours};
use crate::job::maintenance_job;
use crate::keeper::COMPACTS;
use crate::truth::{Kind, Truth, Ways};
use crate::world::World;

pub const DEFAULT_SEEDS: Range<u64> = 0..40;
/// What the histories must have met between them, or they prove too little.
pub const COUNTED: [&str; 10] = [
    "LANDED together",
    "LANDED in a: [\"client",
    "allow_partial: done",
    "compact: done",
    "expire: done",
    "remove orphans: done",
    "LosesReply",
    "Killed",
    "CONFLICT",
    "WENT BACK",
];
/// The number of the job that creates the tables before any fault.
const FIRST_JOB: u64 = 99;

pub async fn play(world: Arc<World>) {
    let goes_back = world.chance(0.3);
    let has_clients = world.chance(0.5);
    let kind = world.pick(&[Kind::IcebergFolder, Kind::Delta]);
    world.note(format_args!("{kind:?} in the folder, clients: {has_clients}, the ledger goes back: {goes_back}"));
    let truth = Truth::new(world.clone(), kind, Ways { is_alone: true, keep_versions: None }, None);
    let cluster = Cluster::with_ledger_catalog(&truth, &["x", "y", "z"]);
    let tables = Tables::watching(&cluster);
    let publisher = |number: u64| Publisher { cluster: cluster.clone(), tables: tables.clone(), number };
    // A table that is younger than the backup must be registered before anyone writes to its name.
    if goes_back || world.chance(0.7) {
        publisher(FIRST_JOB).create_tables().await;
    }

    let span_ms: u64 = world.pick(&[1_000, 10_000, 40_000]);
    world.set_fault_rate(world.pick(&[0.002, 0.01, 0.02]));
    let mut tasks = Vec::new();
    for number in 0..world.roll(5..10) {
        tasks.push(spawn_within(&world, span_ms, publisher(number).run()));
    }
    if has_clients {
        for number in 0..world.roll(3..7) {
            tasks.push(spawn_within(&world, span_ms, client::commit(cluster.clone(), tables.clone(), number)));
        }
    }
    // A ledger that goes back forgets its clients, and its backup must be younger than the history that is kept.
    let mut chores = vec![Chore::Compact];
    chores.extend((!goes_back).then_some(Chore::Expire));
    chores.extend((!goes_back || !has_clients).then_some(Chore::RemoveOrphans));
    for _ in 0..world.roll(0..8) {
        let chore = maintain(cluster.clone(), world.pick(&IN_LEDGER), world.pick(&chores));
        tasks.push(spawn_within(&world, span_ms, chore));
    }
    if goes_back {
        tasks.push(spawn_within(&world, span_ms, lose_ledger(cluster.clone(), tables.clone(), span_ms)));
    }
    join_all(tasks).await.into_iter().for_each(Result::unwrap);

    cluster.ends_policies.cancel();
    world.heal().await;
    wind_down(&cluster, &tables).await;
    if !goes_back {
        tables.check_no_dead_data();
    }
    for table in IN_LEDGER {
        maintain(cluster.clone(), table, Chore::RemoveOrphans).await;
    }
    tables.check_files();
}

fn spawn_within(
    world: &Arc<World>,
    span_ms: u64,
    work: impl Future<Output = ()> + Send + 'static,
) -> tokio::task::JoinHandle<()> {
    let world = world.clone();
    let work = Box::pin(work);
    tokio::spawn(async move {
        world.wait(0..span_ms).await;
        work.await;
    })
}

#[derive(Clone, Copy)]
enum Chore {
    Compact,
    Expire,
    RemoveOrphans,
}

/// One operation, which is not tried again.
async fn maintain(cluster: Arc<Cluster>, table: &'static str, chore: Chore) {
    let job = &lakerun_maintenance::Job { table: name_of(table), ..maintenance_job() };
    match chore {
        Chore::Compact => {
            let mode = Mode::Task(Task::Compact { packing: Packing::default(), filter: None });
            let options = RunOptions { mode, pipeline: Some(COMPACTS.into()), ..Default::default() };
            let _ = cluster.maintain("compact", |service| async move { service.do_task(job, options).await }).await;
        }
        Chore::Expire => {
            let _ = cluster
                .maintain("expire", |service| async move { service.expire_versions(job, 0, 1, None).await })
                .await;
        }
        Chore::RemoveOrphans => {
            let _ = cluster
                .maintain("remove orphans", |service| async move { service.remove_orphans(job, 0, true).await })
                .await;
        }
    }
}

/// Takes a backup of the ledger, and some time later puts it back.
async fn lose_ledger(cluster: Arc<Cluster>, tables: Arc<Tables>, span_ms: u64) {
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
    tables.went_back();
}

/// With no caller's help, every run must end, and as its table says.
async fn wind_down(cluster: &Cluster, tables: &Tables) {
    for hours in [2, 1, 24] {
        pass_hours(cluster, hours).await;
    }
    let registered = cluster
        .call("register", |runs| async move { runs.lake().recover_catalog(LEDGER_CATALOG, false).await.map(drop) })
        .await;
    cluster.world.require(registered.is_ok(), format_args!("the catalog cannot be registered: {registered:?}"));
    tables.forget_lost_commits(&cluster.sqlite);
    let caller = &Caller::anyone();
    for id in &ids(cluster, "SELECT id FROM runs") {
        let view = cluster.call(&format!("get {id}"), |runs| async move { runs.get(caller, id).await }).await;
        tables.check_ended(&view.unwrap().run);
    }
    tables.check_answers();
    let operations = ids(cluster, "SELECT kind FROM operations");
    cluster.world.require(operations.is_empty(), format_args!("an operation is never finished: {operations:?}"));
}
