//! The calls to the brokers. Each blocks its thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use lakerun_base::cpu::blocking;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, error, fail};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

use super::source::{Brokers, FIXED_PROPERTIES, KafkaSource};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PARTITIONS: usize = 10_000;
/// They bound what the client holds in memory, and keep it fetching.
const DEFAULT_PROPERTIES: [(&str, &str); 4] = [
    ("client.id", "lakerun"),
    ("queued.max.messages.kbytes", "16384"),
    ("fetch.max.bytes", "16777216"),
    ("fetch.queue.backoff.ms", "10"),
];

/// A topic and one of its partitions.
pub type Partition = (String, i32);

/// Keeps the client's last complaint, which often says more than a call's timeout.
#[derive(Default)]
pub struct Complaints(Mutex<String>);

impl ClientContext for Complaints {
    fn log(&self, level: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!(message, "librdkafka");
        if level as i32 <= RDKafkaLogLevel::Error as i32 {
            *self.0.lock() = message.into();
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(rdkafka::error::RDKafkaErrorCode::AllBrokersDown) {
            *self.0.lock() = reason.into();
        }
    }
}

impl ConsumerContext for Complaints {}

pub struct Client {
    pub consumer: BaseConsumer<Complaints>,
    source: Arc<KafkaSource>,
}

impl Client {
    pub fn new(source: Arc<KafkaSource>, group: &str) -> Result<Self> {
        let mut config = ClientConfig::new();
        config.set("group.id", group).set(
            "bootstrap.servers",
            match &source.brokers {
                Brokers::Joined(brokers) => brokers.clone(),
                Brokers::List(brokers) => brokers.join(","),
            },
        );
        let given = source.properties.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        for (key, value) in DEFAULT_PROPERTIES.into_iter().chain(given).chain(FIXED_PROPERTIES) {
            config.set(key, value);
        }
        let consumer = config.create_with_context(Complaints::default()).map_err(|error| match error {
            // Its own message shows the value.
            KafkaError::ClientConfig(.., key, _) => {
                error!(InvalidRequest, "librdkafka refuses the property {}", quoted(&key))
            }
            other => error!(InvalidRequest, "{other}"),
        })?;
        Ok(Self { consumer, source })
    }

    /// The connection is of no more use afterwards.
    pub fn failure(&self, error: KafkaError) -> Error {
        // Complaints arrive only with a poll.
        for _ in 0..20 {
            self.consumer.poll(Duration::from_millis(1));
        }
        match self.consumer.context().0.lock().as_str() {
            "" => error!(Unavailable, "Kafka failed: {error}"),
            complaint => error!(Unavailable, "Kafka failed: {error}; {complaint}"),
        }
    }

    /// Those that the source takes, and a warning for each of its topics that is not there.
    pub fn partitions(&self) -> Result<(Vec<Partition>, Vec<String>)> {
        let metadata = self.consumer.fetch_metadata(None, TIMEOUT).map_err(|error| self.failure(error))?;
        let pattern = self.source.pattern()?;
        let mut partitions = Vec::new();
        for topic in metadata.topics() {
            let name = topic.name();
            let matches = pattern.as_ref().is_some_and(|pattern| pattern.is_match(name) && !name.starts_with("__"));
            if matches || self.source.topics.iter().any(|wanted| wanted == name) {
                partitions.extend(topic.partitions().iter().map(|partition| (name.to_owned(), partition.id())));
            }
        }
        if partitions.len() > MAX_PARTITIONS {
            fail!(
                LimitExceeded,
                "the topics have {} partitions, and a pipe at most {MAX_PARTITIONS}",
                partitions.len()
            );
        }
        let missing = self.source.topics.iter().filter(|wanted| partitions.iter().all(|(topic, _)| topic != *wanted));
        let mut warnings: Vec<_> =
            missing.map(|topic| format!("the topic {} is missing, or hidden", quoted(topic))).collect();
        if partitions.is_empty() && warnings.is_empty() {
            warnings.push("no topic matches topic_pattern".into());
        }
        Ok((partitions, warnings))
    }

    /// The first offset that each partition has, or with [`Offset::End`] the one after its last committed record.
    pub fn edges<'a>(
        &self,
        partitions: impl Iterator<Item = &'a Partition>,
        edge: Offset,
    ) -> Result<HashMap<Partition, i64>> {
        let asked = self.list(partitions.map(|partition| (partition, edge)))?;
        if asked.count() == 0 {
            return Ok(HashMap::new());
        }
        let found = self.consumer.offsets_for_times(asked, TIMEOUT).map_err(|error| self.failure(error))?;
        found.elements().iter().try_for_each(|it| it.error()).map_err(|error| self.failure(error))?;
        Ok(offsets_in(&found))
    }

    pub fn list<'a>(&self, offsets: impl Iterator<Item = (&'a Partition, Offset)>) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for ((topic, partition), offset) in offsets {
            list.add_partition_offset(topic, *partition, offset).map_err(|error| self.failure(error))?;
        }
        Ok(list)
    }
}

/// Only those that are numbers.
pub fn offsets_in(list: &TopicPartitionList) -> HashMap<Partition, i64> {
    let number =
        |(partition, offset)| if let Offset::Offset(number) = offset { Some((partition, number)) } else { None };
    list.to_topic_map().into_iter().filter_map(number).collect()
}

pub async fn check(source: Arc<KafkaSource>) -> Result<String> {
    source.check_options()?;
    let (partitions, warnings) = blocking(move || Client::new(source, "lakerun-check")?.partitions()).await?;
    if !warnings.is_empty() {
        fail!(RequestRefused, "{}", warnings.join("; "));
    }
    Ok(format!("its topics have {} partitions", partitions.len()))
}
