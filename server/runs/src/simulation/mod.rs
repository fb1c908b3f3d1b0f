//! A seeded simulation of the real run, commit and maintenance code: three replicas, a rival with a ledger of its own, and a tool
//! that expires history. One thread and a simulated clock make each history follow from its seed alone.
//!
//! `LAKERUN_SEEDS=0..10000` chooses the seeds. With one seed, such as `LAKERUN_SEEDS=7`, its events are printed.

mod catalog;
mod cluster;
mod contents;
mod history;
mod janitor;
mod job;
mod keeper;
mod ledger;
mod network;
mod promises;
mod truth;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use self::truth::Kind;
use self::world::{Bug, World};

const DEFAULT_SEEDS: Range<u64> = 0..300;
/// What the histories must have met between them, or they prove too little.
const COUNTED: [&str; 19] = [
    "LANDED: Append",
    "LANDED: Merge",
    "LANDED: Overwrite",
    "LANDED: maintenance",
    "LANDED: deletes",
    "LANDED: restore",
    "FORGOTTEN",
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
];

fn play(seed: u64, bug: Option<Bug>) -> Arc<World> {
    static HELPER: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    lakerun_tables::stand_in::work_in_step(HELPER.handle().clone());
    let kind = [Kind::IcebergFolder, Kind::IcebergRest, Kind::Delta][seed as usize % 3];
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(async {
        let world = World::new(seed, bug);
        let played = tokio::spawn(history::play(world.clone(), kind)).await;
        world.require(played.is_ok(), "the history panicked");
        world
    })
}

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("LAKERUN_SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("LAKERUN_SEEDS is N or N..M");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(start, end)| number(start)..number(end))
}

#[test]
fn every_history_keeps_the_promises() {
    let seeds = chosen_seeds();
    let (waiting, broken, met) =
        (Mutex::new(seeds.clone()), Mutex::new(BTreeMap::new()), Mutex::new([0; COUNTED.len()]));
    let next = || waiting.lock().next();
    let work = || {
        while let Some(seed) = next() {
            let world = play(seed, None);
            let events = world.events.lock();
            if seeds.end - seeds.start == 1 {
                println!("{}", events.join("\n"));
            }
            for (count, word) in met.lock().iter_mut().zip(COUNTED) {
                *count += events.iter().filter(|event| event.contains(word)).count();
            }
            broken.lock().extend(world.broken.lock().first().map(|first| (seed, first.clone())));
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(scope.spawn(work)))
    });
    let (broken, met) = (broken.into_inner(), COUNTED.into_iter().zip(met.into_inner()).collect::<Vec<_>>());
    println!("seeds {seeds:?} met {met:?}");
    assert!(broken.is_empty(), "replay with LAKERUN_SEEDS=N: {broken:#?}");
    assert!(seeds != DEFAULT_SEEDS || met.iter().all(|(_, count)| *count > 0), "{met:?}");
}

#[test]
fn a_seed_always_plays_the_same() {
    // Run ids and file names differ, and every other thing shows in the times and the dice.
    let outline = |seed| {
        let world = play(seed, None);
        let times: Vec<_> = world.events.lock().iter().map(|event| event[..8].to_owned()).collect();
        (times, world.roll(0..u64::MAX))
    };
    (0..6).for_each(|seed| assert_eq!(outline(seed), outline(seed), "seed {seed}"));
}

#[test]
fn planted_bugs_are_caught() {
    for (bug, symptom) in [
        (Bug::FailsSealedAttempts, "a live file is missing"),
        (Bug::ForgetsTries, "a file is in the table twice"),
        (Bug::SweepsSealedAttemptsOnly, "a dead file is left"),
        (Bug::TakesStagedFilesForOrphans, "a live file is missing"),
        (Bug::CommitsUnconditionally, "an acknowledged run is not in the table"),
    ] {
        let shows = |seed: &u64| play(*seed, Some(bug)).broken.lock().iter().any(|broken| broken.starts_with(symptom));
        let seed = DEFAULT_SEEDS.clone().find(shows).unwrap_or_else(|| panic!("no seed catches {bug:?}"));
        println!("seed {seed} catches {bug:?}: {symptom}");
    }
}
