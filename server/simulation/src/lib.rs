//! A seeded simulation of the real run, commit, pipe and maintenance code: three replicas, a rival with a ledger of its own, and a tool
//! that expires history. One thread and a simulated clock make each history follow from its seed alone.
//! `several` has the histories of more than one table: a `ledger` catalog, joint commits and catalog clients.
//! `several::sources` has those of a source with lanes, and of posted rows.
//!
//! `LAKERUN_SEEDS=0..10000` chooses the seeds. With one seed, such as `LAKERUN_SEEDS=7`, its events are printed.

#![recursion_limit = "256"]
#![cfg(test)]

mod analyst;
mod catalog;
mod cluster;
mod contents;
mod filters;
mod history;
mod importer;
mod janitor;
mod job;
mod keeper;
mod ledger;
mod network;
mod producer;
mod promises;
mod reports;
mod several;
mod source;
mod truth;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use futures::FutureExt;
use futures::future::BoxFuture;
use lakerun_base::budget::MIB;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use self::truth::Kind;
use self::world::{Bug, World};

const DEFAULT_SEEDS: Range<u64> = 0..300;
/// As much as the server's threads have. A debug build of a commit outgrows a test thread's default.
const STACK_BYTES: usize = 16 * MIB;
/// What the histories must have met between them, or they prove too little.
const COUNTED: [&str; 36] = [
    "LANDED: Append",
    "LANDED: Merge",
    "LANDED: Overwrite",
    "LANDED: maintenance",
    "LANDED: deletes",
    "LANDED: restore",
    "LANDED: imports",
    "LANDED: updates",
    "LANDED: replaces",
    "ALTERED",
    "MANIFESTS rewritten",
    "CREATED empty",
    "REMOVED unused",
    "SHARED",
    "CHAINED",
    "TURN claimed",
    "TURN expired",
    "FORGOTTEN",
    "CHECKPOINTS are old",
    "remove orphans: done",
    "EXPIRED",
    "Fails",
    "LosesReply",
    "ArrivesLate",
    "Slow",
    "Paused",
    "Killed",
    "CONFLICT",
    "OUTCOME_UNKNOWN",
    "resolve",
    "abort",
    "REFUSED though applied",
    "WENT BACK",
    "DROPPED",
    "FENCED",
    "Paused with Truncate",
];

fn kind_of(seed: u64) -> Kind {
    [Kind::IcebergFolder, Kind::IcebergRest, Kind::Delta][seed as usize % 3]
}

fn has_pipe(seed: u64) -> bool {
    seed % 5 == 4
}

/// Plays the history of a seed in that seed's world.
type Scenario = fn(Arc<World>, u64) -> BoxFuture<'static, ()>;

fn one_table(world: Arc<World>, seed: u64) -> BoxFuture<'static, ()> {
    match has_pipe(seed) {
        true => producer::play(world, kind_of(seed)).boxed(),
        false => history::play(world, kind_of(seed)).boxed(),
    }
}

fn several_tables(world: Arc<World>, _: u64) -> BoxFuture<'static, ()> {
    several::play(world).boxed()
}

fn lanes_and_posts(world: Arc<World>, _: u64) -> BoxFuture<'static, ()> {
    several::sources::play(world).boxed()
}

fn play(scenario: Scenario, seed: u64, bug: Option<Bug>) -> Arc<World> {
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(move || play_on_this_thread(scenario, seed, bug)).unwrap().join().unwrap()
}

fn play_on_this_thread(scenario: Scenario, seed: u64, bug: Option<Bug>) -> Arc<World> {
    static HELPER: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(async {
        let world = World::new(seed, bug);
        lakerun_base::stand_in::work_in_step(HELPER.handle().clone(), world.clone());
        let played = tokio::spawn(scenario(world.clone(), seed)).await;
        world.require(played.is_ok(), "the history panicked");
        world
    })
}

fn chosen_seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("LAKERUN_SEEDS") else { return default };
    let number = |text: &str| text.parse::<u64>().expect("LAKERUN_SEEDS is N or N..M");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(start, end)| number(start)..number(end))
}

#[test]
fn every_history_keeps_the_promises() {
    check_histories(one_table, DEFAULT_SEEDS, &COUNTED);
}

#[test]
fn every_history_of_several_tables_keeps_the_promises() {
    check_histories(several_tables, several::DEFAULT_SEEDS, &several::COUNTED);
}

#[test]
fn every_history_of_lanes_and_posts_keeps_the_promises() {
    check_histories(lanes_and_posts, several::sources::DEFAULT_SEEDS, &several::sources::COUNTED);
}

fn check_histories(scenario: Scenario, default_seeds: Range<u64>, counted: &[&str]) {
    let seeds = chosen_seeds(default_seeds.clone());
    let waiting = Mutex::new(seeds.clone());
    let broken = Mutex::new(BTreeMap::new());
    let met = Mutex::new(vec![0; counted.len()]);
    let next = || waiting.lock().next();
    let work = || {
        while let Some(seed) = next() {
            let world = play(scenario, seed, None);
            let events = world.events.lock();
            if seeds.end - seeds.start == 1 {
                println!("{}", events.join("\n"));
            }
            for (count, word) in met.lock().iter_mut().zip(counted.iter().copied()) {
                *count += events.iter().filter(|event| event.contains(word)).count();
            }
            broken.lock().extend(world.broken.lock().first().map(|first| (seed, first.clone())));
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(scope.spawn(work)))
    });
    let broken = broken.into_inner();
    let met = counted.iter().zip(met.into_inner()).collect::<Vec<_>>();
    println!("seeds {seeds:?} met {met:?}");
    assert!(broken.is_empty(), "replay with LAKERUN_SEEDS=N: {broken:#?}");
    assert!(seeds != default_seeds || met.iter().all(|(_, count)| *count > 0), "{met:?}");
}

#[test]
fn a_seed_always_plays_the_same() {
    let scenarios: [(Scenario, Range<u64>); 3] = [(one_table, 0..10), (several_tables, 0..3), (lanes_and_posts, 0..3)];
    for (scenario, seeds) in scenarios {
        for seed in seeds {
            let [first, second] = [(); 2].map(|()| play(scenario, seed, None).events.lock().clone());
            let difference = first.iter().zip(&second).find(|(first, second)| first != second);
            assert!(first == second, "seed {seed}: {difference:#?}");
        }
    }
}

#[test]
fn planted_bugs_are_caught() {
    // The seed that last caught each is tried first, to save the search.
    for (bug, symptom, likely) in [
        (Bug::FailsSealedAttempts, "a live file is missing", 43),
        (Bug::ForgetsTries, "a live file is deleted", 0),
        (Bug::SweepsSealedAttemptsOnly, "a dead file is left", 12),
        (Bug::TakesStagedFilesForOrphans, "a live file is missing", 71),
        (Bug::CommitsUnconditionally, "an acknowledged run is not in the table", 23),
        (Bug::TrustsLedger, "a live file is deleted", 53),
        (Bug::DropsUnconditionally, "a live file is deleted", 19),
    ] {
        let shows = |seed: &u64| {
            play(one_table, *seed, Some(bug)).broken.lock().iter().any(|broken| broken.starts_with(symptom))
        };
        let others = (0..1000).filter(|seed| has_pipe(*seed) == has_pipe(likely) && kind_of(*seed) == kind_of(likely));
        let seed = [likely].into_iter().chain(others).find(shows).unwrap_or_else(|| panic!("no seed catches {bug:?}"));
        println!("seed {seed} catches {bug:?}: {symptom}");
    }
}
