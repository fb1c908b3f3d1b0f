//! One history of a pipe that reads lanes into two tables, and of posts to two others. Each row must land exactly once.

mod lanes;
mod posts;

use std::ops::Range;
use std::sync::Arc;

use futures::future::join_all;

use self::lanes::Topic;
use self::posts::Poster;
use super::spawn_within;
use super::tables::Tables;
use crate::cluster::Cluster;
use crate::history::pass_hours;
use crate::truth::{Kind, Truth, Ways};
use crate::world::World;

pub const DEFAULT_SEEDS: Range<u64> = 0..40;
/// What the histories must have met between them, or they prove too little.
pub const COUNTED: [&str; 7] =
    ["LANDED together", "REPLAYED records", "REPLAYED post", "another body", "FENCED", "LosesReply", "Killed"];
const CLAIMS_UNDER_FAULTS: usize = 6;
const SPAN_MS: u64 = 20_000;

pub async fn play(world: Arc<World>) {
    let kind = world.pick(&[Kind::IcebergFolder, Kind::Delta]);
    world.note(format_args!("{kind:?} in the folder"));
    let truth = Truth::new(world.clone(), kind, Ways { is_alone: true, keep_versions: None }, None);
    let cluster = Cluster::with_ledger_catalog(&truth, &["x", "y", "z"]);
    let tables = Tables::watching(&cluster);
    let topic = Topic::with_pipe(&cluster, &tables).await;
    let posters: Vec<_> = (0..world.roll(3..6)).map(|number| Poster::new(&cluster, &tables, number)).collect();

    world.set_fault_rate(world.pick(&[0.002, 0.01, 0.02]));
    let mut tasks = Vec::new();
    for _ in 0..CLAIMS_UNDER_FAULTS {
        tasks.push(spawn_within(&world, SPAN_MS, topic.clone().read(true)));
    }
    // Posts that are close together share a run, and race to create their table.
    let posts_span_ms = world.pick(&[30, 2_000]);
    for poster in &posters {
        tasks.push(spawn_within(&world, posts_span_ms, poster.clone().run()));
    }
    join_all(tasks).await.into_iter().for_each(Result::unwrap);

    cluster.ends_policies.cancel();
    world.heal().await;
    for hours in [2, 1] {
        pass_hours(&cluster, hours).await;
    }
    topic.finish().await;
    for poster in &posters {
        poster.finish().await;
    }
    topic.check();
    posters.iter().for_each(|poster| poster.check());
    tables.check_files();
}
