//! Replicas that share a ledger, each started again when it is killed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::join3;
use lakerun_base::budget::{Budget, MIB};
use lakerun_base::{Reason, Result, error};
use lakerun_catalog::Catalogs;
use lakerun_lake::{Lake, LakeConfig};
use lakerun_ledger::{Ledger, Limits};
use lakerun_maintenance::Maintenance;
use lakerun_pipes::Pipes;
use lakerun_rest::{Client, RestConfig};
use lakerun_runs::{Resources, Runs};
use lakerun_sources::Posts;
use lakerun_storage::Uri;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::filters::KeyFilters;
use crate::ledger::{Link, Sqlite};
use crate::network::Network;
use crate::truth::{BUCKET, Kind, Truth};
use crate::world::{Bug, LATEST_ARRIVAL_MS, Node, World};

/// The simulation's tables are small, and their expiries must still take several batches.
const EXPIRY_BATCH: usize = 3;
/// How often a caller makes a call that may succeed later.
pub const TRIES: usize = 6;
/// The name of the `ledger` catalog, and of its warehouse's folder.
pub const LEDGER_CATALOG: &str = "main";

/// One life of a replica's process, and its services.
#[derive(Clone)]
pub struct Replica {
    pub node: Arc<Node>,
    pub runs: Arc<Runs>,
    pub maintenance: Maintenance,
    pub pipes: Pipes,
    pub posts: Posts,
    pub catalogs: Catalogs,
}

pub struct Cluster {
    pub world: Arc<World>,
    pub truth: Arc<Truth>,
    pub sqlite: Arc<Sqlite>,
    pub ends_policies: CancellationToken,
    /// Held while no replica may start.
    stopped: tokio::sync::Mutex<()>,
    has_gone_back: AtomicBool,
    has_ledger_catalog: bool,
    nodes: Mutex<Vec<Arc<Node>>>,
    replicas: Mutex<Vec<Replica>>,
}

impl Cluster {
    pub fn start(truth: &Arc<Truth>, names: &[&'static str]) -> Arc<Self> {
        Self::start_as(truth, names, false)
    }

    /// The table of `truth` then has no name, and is reached by its path.
    pub fn with_ledger_catalog(truth: &Arc<Truth>, names: &[&'static str]) -> Arc<Self> {
        Self::start_as(truth, names, true)
    }

    fn start_as(truth: &Arc<Truth>, names: &[&'static str], has_ledger_catalog: bool) -> Arc<Self> {
        let world = truth.world.clone();
        let cluster = Arc::new(Self {
            sqlite: Sqlite::new(world.clone()),
            world,
            truth: truth.clone(),
            ends_policies: Default::default(),
            stopped: Default::default(),
            has_gone_back: false.into(),
            has_ledger_catalog,
            nodes: Default::default(),
            replicas: Default::default(),
        });
        for name in names {
            tokio::spawn(cluster.clone().supervise(name));
        }
        cluster
    }

    async fn supervise(self: Arc<Self>, name: &str) {
        for life in 1.. {
            drop(self.stopped.lock().await);
            let node = Node::new(format!("{name}{life}"), self.world.clone());
            self.nodes.lock().push(node.clone());
            node.dead.run_until_cancelled(self.serve(&node)).await;
            self.replicas.lock().retain(|other| other.node.name != node.name);
            self.world.wait(100..3_000).await;
        }
    }

    async fn serve(&self, node: &Arc<Node>) {
        let Ok(ledger) = Ledger::on(Arc::new(Link { node: node.clone(), sqlite: self.sqlite.clone() })).await else {
            return;
        };
        let rest = RestConfig { kind: "rest".into(), uri: Some("http://catalog".into()), ..RestConfig::default() };
        let default_catalog = (self.truth.kind == Kind::IcebergRest).then(|| "rest".to_owned());
        let mut config = LakeConfig {
            warehouse: Uri::parse(BUCKET).unwrap(),
            allow: None,
            profiles: vec![],
            catalogs: default_catalog.iter().map(|name| (name.clone(), rest.clone())).collect(),
            default_catalog,
            catalog_aliases: None,
            pointers: Some(Arc::new(ledger.clone())),
            cache_bytes: self.world.pick(&[0, 64 * MIB, 64 * MIB]),
        };
        if self.has_ledger_catalog {
            config.warehouse = Uri::parse(&format!("{BUCKET}/folders")).unwrap();
            let warehouse = Some(format!("{BUCKET}/{LEDGER_CATALOG}"));
            let catalog = RestConfig { kind: "ledger".into(), warehouse, ..RestConfig::default() };
            config.catalogs.insert(LEDGER_CATALOG.into(), catalog);
        }
        let network = Arc::new(Network { node: node.clone(), truth: self.truth.clone() });
        let lake = Lake::through(config, network.clone(), |name, rest| Client::through(name, rest, network.clone()));
        let budget = Budget::new(1024 * MIB);
        let sql = Arc::new(KeyFilters(budget.clone()));
        let resources = Resources { budget, limits: Limits::default(), spill_folder: std::env::temp_dir() };
        let runs = Runs::new(ledger, lake.unwrap(), sql, resources);
        let maintenance = Maintenance::new(runs.clone()).with_expiry_batch(EXPIRY_BATCH);
        let pipes = Pipes::new(runs.clone());
        self.replicas.lock().push(Replica {
            node: node.clone(),
            runs: runs.clone(),
            maintenance: maintenance.clone(),
            pipes,
            posts: Posts::new(runs.clone()),
            catalogs: Catalogs::new(runs.clone()),
        });
        let never = CancellationToken::new();
        let resuming = maintenance.clone().resume_operations(never.clone());
        join3(runs.reap(never), resuming, maintenance.follow_policies(self.ends_policies.clone())).await;
    }

    /// As the manual says: stops every replica, lets their last requests arrive, and puts the ledger's backup back.
    pub async fn go_back(&self) {
        let _stopped = self.stopped.lock().await;
        self.nodes.lock().drain(..).for_each(|node| node.dead.cancel());
        self.world.wait(LATEST_ARRIVAL_MS..LATEST_ARRIVAL_MS + 1).await;
        self.sqlite.put_back();
        self.has_gone_back.store(true, Relaxed);
        if self.world.bug == Some(Bug::TrustsLedger) {
            self.truth.hide_run_ids();
        }
        self.world.note("WENT BACK");
    }

    pub async fn retrying<T, F: Future<Output = Result<T>>>(&self, call: impl Fn() -> F) -> Option<T> {
        for _ in 0..TRIES {
            match call().await {
                Err(error)
                    if matches!(error.reason, Reason::Unavailable | Reason::OutcomeUnknown | Reason::MissingSeal) => {}
                answer => return answer.ok(),
            }
            self.world.wait(10..2_000).await;
        }
        None
    }

    /// Makes a call through any replica, as a load balancer would.
    pub async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        what: &str,
        call: impl FnOnce(Arc<Runs>) -> F,
    ) -> Result<T> {
        self.call_on(what, |replica| call(replica.runs)).await
    }

    pub async fn maintain<T, F: Future<Output = Result<T>>>(
        &self,
        what: &str,
        call: impl FnOnce(Maintenance) -> F,
    ) -> Result<T> {
        self.call_on(what, |replica| call(replica.maintenance)).await
    }

    pub async fn call_on<T, F: Future<Output = Result<T>>>(
        &self,
        what: &str,
        call: impl FnOnce(Replica) -> F,
    ) -> Result<T> {
        while self.replicas.lock().is_empty() {
            self.world.wait(100..500).await;
        }
        let replica = self.world.pick(&self.replicas.lock());
        let node = replica.node.clone();
        self.world.note(format_args!("{}: {what}", node.name));
        let answer = tokio::select! {
            biased;
            () = node.dead.cancelled() => Err(error!(Unavailable, "the replica died")),
            answer = call(replica) => answer,
        };
        let outcome = answer.as_ref().map_or_else(ToString::to_string, |_| "done".into());
        self.world.note(format_args!("{}: {what}: {outcome}", node.name));
        let misleads =
            answer.as_ref().is_err_and(|error| matches!(error.reason, Reason::Internal | Reason::CorruptTable));
        self.world.require(!misleads, format_args!("a fault is reported as a bug or as damage: {outcome}"));
        // Only an abort that the ledger has forgotten may have deleted a file of an unfinished run.
        let has_lost_a_file = outcome.contains("has staged is gone") && !self.has_gone_back.load(Relaxed);
        self.world.require(!has_lost_a_file, format_args!("a live file is missing: {outcome}"));
        answer
    }
}
