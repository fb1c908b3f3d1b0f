//! The thread that reads the partitions. It joins no group: the lease already says who reads.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use lakerun_base::budget::MIB;
use lakerun_base::{Error, Result};
use lakerun_decoders::events::{Event, Record, batches_by_kind};
use lakerun_ledger::Obstacle;
use lakerun_pipes::{Gap, Offset};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Message, Offset as Place};
use tokio::sync::mpsc;

use super::client::{Client, Partition, offsets_in};
use super::decoding::Decoder;

const REFRESH_EVERY: Duration = Duration::from_secs(5);
const GATHER: Duration = Duration::from_millis(100);
const DELIVERY_BYTES: usize = 4 * MIB;
const DELIVERY_RECORDS: usize = 20_000;

pub enum Request {
    /// The id of an order.
    Sync(String),
    /// The lanes that the tables have, for the group to show.
    Committed(BTreeMap<String, i64>),
}

pub enum News {
    /// With an offset for each position.
    Records(Vec<Offset>, Vec<RecordBatch>),
    Standing {
        backlog: u64,
        warnings: Vec<String>,
    },
    /// A lane that the ledger does not know, with the offsets that it has.
    Began(String, std::ops::Range<i64>),
    /// All records from before this order have been sent.
    Synced(String),
    Gap(Gap),
}

struct Lane {
    name: Arc<str>,
    /// The next offset to send. `None` until the first record of a partition that has never been read.
    next: Option<i64>,
    /// How many its topic has.
    partitions: usize,
}

pub struct Reader {
    pub client: Client,
    pub decoder: Decoder,
    /// The last committed offset in each lane, when the lease began.
    pub resume: BTreeMap<String, i64>,
    /// Where lanes began when they were first seen, so that retention cannot pass one unnoticed before its first commit.
    pub first_offsets: BTreeMap<String, i64>,
    /// What an operator has given up.
    pub skipped: Option<Obstacle>,
    pub next_position: i64,
    pub requests: mpsc::UnboundedReceiver<Request>,
    pub news: mpsc::Sender<Result<News>>,
}

#[derive(Default)]
struct Reading {
    lanes: HashMap<Partition, Lane>,
    /// Each with the offsets that it waits for.
    syncs: Vec<(String, HashMap<Partition, i64>)>,
    offsets: Vec<Offset>,
    events: Vec<Event>,
}

impl Reading {
    /// Notes that a lane has nothing more to send before `next`.
    fn pass(&mut self, partition: &Partition, next: i64) {
        if let Some(lane) = self.lanes.get_mut(partition).filter(|lane| lane.next.unwrap_or(0) < next) {
            lane.next = Some(next);
            self.offsets.push(Offset { lane: lane.name.clone(), offset: next - 1 });
        }
    }

    fn behind(&self, partition: &Partition, end: i64) -> u64 {
        (end - self.lanes.get(partition).and_then(|lane| lane.next).unwrap_or(0)).max(0) as u64
    }
}

impl Reader {
    fn tell(&self, news: News) -> Result<()> {
        self.news.blocking_send(Ok(news)).map_err(|_| Error::internal("the source's pipe has ended"))
    }

    fn is_skipped(&self, lane: &str, offset: i64) -> bool {
        self.skipped.as_ref().is_some_and(|skipped| skipped.lane == lane && skipped.offsets.contains(&offset))
    }

    /// Starts on new partitions, and returns where each partition ends.
    fn refresh(&mut self, reading: &mut Reading) -> Result<HashMap<Partition, i64>> {
        let (mut partitions, warnings) = self.client.partitions()?;
        let ends = self.client.edges(partitions.iter(), Place::End)?;
        partitions.retain(|partition| !reading.lanes.contains_key(partition));
        let firsts = self.client.edges(partitions.iter(), Place::Beginning)?;
        let mut starts = Vec::new();
        for partition in &partitions {
            let name = format!("{}/{}", partition.0, partition.1);
            let next = self.resume.get(&name).map(|last| last + 1);
            let first = self.first_offsets.get(&name).or(firsts.get(partition));
            let mut start = next.or(first.copied()).unwrap_or(0);
            if let Some(skipped) = self.skipped.as_ref().filter(|_| self.is_skipped(&name, start)) {
                start = skipped.offsets.end() + 1;
            }
            let is_known = next.is_some() || self.skipped.as_ref().is_some_and(|skipped| skipped.lane == name);
            if !is_known {
                self.tell(News::Began(name.clone(), start..ends.get(partition).copied().unwrap_or(start)))?;
            }
            let next = if is_known { next } else { Some(start) };
            reading.lanes.insert(partition.clone(), Lane { name: name.into(), next, partitions: 1 });
            reading.pass(partition, start);
            starts.push((partition, Place::Offset(start)));
        }
        if !starts.is_empty() {
            let mut counts = HashMap::<_, usize>::new();
            reading.lanes.keys().for_each(|(topic, _)| *counts.entry(topic.clone()).or_default() += 1);
            reading.lanes.iter_mut().for_each(|((topic, _), lane)| lane.partitions = counts[topic]);
            let list = self.client.list(starts.into_iter())?;
            self.client.consumer.incremental_assign(&list).map_err(|error| self.client.failure(error))?;
        }
        let backlog = ends.iter().map(|(partition, end)| reading.behind(partition, *end)).sum();
        self.tell(News::Standing { backlog, warnings }).map(|()| ends)
    }

    /// For a fetch that was out of range.
    fn find_gap(&self, reading: &Reading) -> Result<Option<News>> {
        let firsts = self.client.edges(reading.lanes.keys(), Place::Beginning)?;
        let ends = self.client.edges(reading.lanes.keys(), Place::End)?;
        let gap = |(partition, lane): (&Partition, &Lane)| {
            Gap::between(&lane.name, lane.next.unwrap_or(0), &(*firsts.get(partition)?..*ends.get(partition)?))
        };
        Ok(reading.lanes.iter().find_map(gap).map(News::Gap))
    }

    /// Polls for a moment. Returns the error of a fetch that was out of range.
    fn gather(&mut self, reading: &mut Reading) -> Result<Option<KafkaError>> {
        use RDKafkaErrorCode::{AllBrokersDown, AutoOffsetReset, BrokerTransportFailure, OffsetOutOfRange, Resolve};
        let deadline = Instant::now() + GATHER;
        let mut bytes = 0;
        let mut partition = Partition::default();
        while bytes < DELIVERY_BYTES && reading.offsets.len() < DELIVERY_RECORDS && Instant::now() < deadline {
            let message = match self.client.consumer.poll(deadline.saturating_duration_since(Instant::now())) {
                None => break,
                Some(Ok(message)) => message,
                Some(Err(error)) => match error.rdkafka_error_code() {
                    Some(AutoOffsetReset | OffsetOutOfRange) => return Ok(Some(error)),
                    // The client connects again by itself. If it cannot, the next refresh fails.
                    Some(AllBrokersDown | BrokerTransportFailure | Resolve) => continue,
                    _ => return Err(self.client.failure(error)),
                },
            };
            message.topic().clone_into(&mut partition.0);
            partition.1 = message.partition();
            let offset = message.offset();
            let position = self.next_position + reading.offsets.len() as i64;
            let is_new = |lane: &&Lane| lane.next.unwrap_or(0) <= offset;
            let Some(lane) = reading.lanes.get(&partition).filter(is_new) else { continue };
            let is_skipped = self.is_skipped(&lane.name, offset);
            if !is_skipped {
                let key = message.key().unwrap_or_default();
                let value = message.payload().unwrap_or_default();
                let time_ms = message.timestamp().to_millis();
                let record =
                    Record { topic: &partition.0, partition: partition.1, offset, time_ms, key: "", value: "" };
                reading.events.extend(self.decoder.event(record, key, value, position, lane.partitions)?);
                bytes += key.len() + value.len();
            }
            reading.pass(&partition, offset + 1);
            if is_skipped {
                // It must be passed before a later record can halt the pipe, and take its place as the obstacle.
                break;
            }
        }
        // The marks that end transactions have offsets too, and are never delivered.
        let positions = self.client.consumer.position().map_err(|error| self.client.failure(error))?;
        offsets_in(&positions).iter().for_each(|(partition, next)| reading.pass(partition, *next));
        Ok(None)
    }

    fn deliver(&mut self, reading: &mut Reading) -> Result<()> {
        if !reading.offsets.is_empty() {
            let batches = batches_by_kind(&std::mem::take(&mut reading.events)).map_err(Error::internal)?;
            self.next_position += reading.offsets.len() as i64;
            self.tell(News::Records(std::mem::take(&mut reading.offsets), batches))?;
        }
        for (id, ends) in std::mem::take(&mut reading.syncs) {
            match ends.iter().all(|(partition, end)| reading.behind(partition, *end) == 0) {
                true => self.tell(News::Synced(id))?,
                false => reading.syncs.push((id, ends)),
            }
        }
        Ok(())
    }

    fn inform_group(&self, reading: &Reading, committed: &BTreeMap<String, i64>) -> Result<()> {
        let next = |(partition, lane): (_, &Lane)| Some((partition, Place::Offset(committed.get(&*lane.name)? + 1)));
        let list = self.client.list(reading.lanes.iter().filter_map(next))?;
        if let Err(error) = self.client.consumer.commit(&list, CommitMode::Async) {
            tracing::debug!(%error, "the group's offsets are behind");
        }
        Ok(())
    }

    fn read(&mut self) -> Result<()> {
        let mut reading = Reading::default();
        let mut next_refresh = Instant::now();
        while !self.news.is_closed() {
            if Instant::now() >= next_refresh {
                self.refresh(&mut reading)?;
                self.deliver(&mut reading)?;
                next_refresh = Instant::now() + REFRESH_EVERY;
            }
            while let Ok(request) = self.requests.try_recv() {
                match request {
                    Request::Committed(lanes) => self.inform_group(&reading, &lanes)?,
                    Request::Sync(id) => {
                        let ends = self.refresh(&mut reading)?;
                        reading.syncs.push((id, ends));
                    }
                }
            }
            let out_of_range = self.gather(&mut reading)?;
            self.deliver(&mut reading)?;
            if let Some(error) = out_of_range {
                return self.tell(self.find_gap(&reading)?.ok_or_else(|| self.client.failure(error))?);
            }
        }
        Ok(())
    }

    /// Returns once nobody takes its news, or it has sent an error or a gap.
    pub fn run(mut self) {
        if let Err(error) = self.read() {
            let _ = self.news.blocking_send(Err(error));
        }
    }
}
