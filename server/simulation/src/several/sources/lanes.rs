//! A topic, and the replicas that claim its pipe. Each connection gets the lanes in another interleaving.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::compute::concat_batches;
use lakerun_base::{Reason, Result};
use lakerun_ledger::PipeDefinition;
use lakerun_pipes::{Feed, Offset};
use lakerun_runs::Caller;

use crate::cluster::{Cluster, LEDGER_CATALOG, Replica, TRIES};
use crate::several::tables::{IN_LEDGER, Tables};
use crate::world::Node;

const PIPE: &str = "p";
const LANES: [&str; 3] = ["topic/0", "topic/1", "topic/2"];
const OFFSETS_PER_LANE: i64 = 4;

struct Record {
    lane: &'static str,
    offset: i64,
    /// `None` for an offset that has no row, such as the mark that ends a transaction.
    table: Option<&'static str>,
}

impl Record {
    fn row(&self) -> String {
        format!("{} at {}", self.lane, self.offset)
    }

    fn batch(&self, position: i64) -> Option<RecordBatch> {
        let text = |text: &str| Arc::new(StringArray::from(vec![text])) as ArrayRef;
        let columns = [
            ("_table", text(&format!("src.{}", self.table?))),
            ("_position", Arc::new(Int64Array::from(vec![position])) as ArrayRef),
            ("_op", text("insert")),
            ("row", text(&self.row())),
        ];
        Some(RecordBatch::try_from_iter(columns).unwrap())
    }

    /// `lanes` has the last offset of each lane that has been passed.
    fn is_passed(&self, lanes: &BTreeMap<String, i64>) -> bool {
        lanes.get(self.lane).is_some_and(|last| self.offset <= *last)
    }
}

fn committed_lanes(feed: &Feed) -> BTreeMap<String, i64> {
    feed.presence().note(|progress| progress.source.clone().unwrap_or_default().lanes)
}

pub struct Topic {
    cluster: Arc<Cluster>,
    tables: Arc<Tables>,
    /// Those of each lane are in order.
    records: Vec<Record>,
}

impl Topic {
    /// For a time with no faults.
    pub async fn with_pipe(cluster: &Arc<Cluster>, tables: &Arc<Tables>) -> Arc<Self> {
        let world = &cluster.world;
        let [a, b] = IN_LEDGER.map(Some);
        let mut records = Vec::new();
        for lane in LANES {
            for offset in 0..OFFSETS_PER_LANE {
                let record = Record { lane, offset, table: world.pick(&[a, a, b, b, None]) };
                tables.journal.lock().offered.extend(record.table.map(|table| (record.row(), table)));
                records.push(record);
            }
        }
        let definition = PipeDefinition {
            name: PIPE.into(),
            source: Some("topic".into()),
            mapping: format!("src.%,{LEDGER_CATALOG}.db.%"),
            upload_policy: format!("eventcount:{}", world.pick(&[3, 100])),
            commits_together: world.chance(0.5),
            ..PipeDefinition::default()
        };
        let create = |replica: Replica| async move { replica.pipes.create(&Caller::anyone(), definition).await };
        cluster.call_on("create the pipe", create).await.unwrap();
        Arc::new(Self { cluster: cluster.clone(), tables: tables.clone(), records })
    }

    fn is_missing(&self, record: &Record) -> bool {
        record.table.is_some_and(|table| !self.tables.has_row(table, &record.row()))
    }

    /// What the next connection will not read must be in its table.
    fn check_passed(&self, lanes: &BTreeMap<String, i64>) {
        for record in self.records.iter().filter(|record| record.is_passed(lanes)) {
            let row = record.row();
            self.cluster.world.require(!self.is_missing(record), format_args!("a record is lost: {row}"));
        }
    }

    /// The next record of any lane that has one.
    fn next_after(&self, sent: &BTreeMap<String, i64>) -> Option<&Record> {
        let next_in = |lane: &str| self.records.iter().find(|record| record.lane == lane && !record.is_passed(sent));
        let heads: Vec<&Record> = LANES.into_iter().filter_map(next_in).collect();
        (!heads.is_empty()).then(|| self.cluster.world.pick(&heads))
    }

    async fn send(&self, feed: &mut Feed, node: &Node, is_troubled: bool) -> Result<()> {
        let world = &self.cluster.world;
        let mut sent = committed_lanes(feed);
        for lane in LANES.into_iter().filter(|lane| !sent.contains_key(*lane)) {
            feed.begin_lane(lane.into(), 0..OFFSETS_PER_LANE);
        }
        loop {
            self.check_passed(&committed_lanes(feed));
            let mut offsets = Vec::new();
            let mut batches = Vec::new();
            for _ in 0..world.roll(1..5) {
                let Some(record) = self.next_after(&sent) else { break };
                batches.extend(record.batch(feed.next_position() + offsets.len() as i64));
                offsets.push(Offset { lane: record.lane.into(), offset: record.offset });
                sent.insert(record.lane.into(), record.offset);
            }
            if offsets.is_empty() {
                return Ok(());
            }
            // One batch, so that a table's replays and its new records come mixed.
            let joined = batches.first().map(|first| concat_batches(first.schema_ref(), &batches).unwrap());
            feed.take_from_lanes(offsets, joined.into_iter().collect()).await?;
            if is_troubled && world.chance(0.1) {
                world.note(format_args!("{}: Paused with records in hand", node.name));
                node.pause();
                node.awake().await;
            }
            match world.chance(0.3) {
                true => feed.commit().await?,
                false => feed.tick().await?,
            }
        }
    }

    /// Reads to the end of each lane, unless another connection has the lease.
    pub async fn read(self: Arc<Self>, is_troubled: bool) {
        let topic = &*self;
        let world = &topic.cluster.world;
        let read = |replica: Replica| async move {
            let Some((pipe, producer)) = replica.runs.ledger().claim_source(PIPE).await? else { return Ok(()) };
            let mut feed = Feed::open(replica.runs.clone(), Caller::anyone(), pipe, producer).await?;
            let sent = topic.send(&mut feed, &replica.node, is_troubled).await;
            if feed.presence().note(|progress| progress.replayed_events) > 0 {
                world.note("REPLAYED records");
            }
            feed.close(sent).await
        };
        let outcome: Result<()> = topic.cluster.call_on("read the lanes", read).await;
        let has_halted = outcome.as_ref().is_err_and(|error| error.reason == Reason::PipeHalted);
        world.require(!has_halted, format_args!("a fault has halted the pipe: {outcome:?}"));
    }

    /// For a time with no faults. It connects at least once, since that is when a row could land again.
    pub async fn finish(self: &Arc<Self>) {
        for _ in 0..TRIES {
            self.clone().read(false).await;
            if !self.records.iter().any(|record| self.is_missing(record)) {
                break;
            }
            self.cluster.world.wait(5_000..5_001).await;
        }
    }

    pub fn check(&self) {
        self.check_passed(&LANES.into_iter().map(|lane| (lane.to_owned(), OFFSETS_PER_LANE - 1)).collect());
    }
}
