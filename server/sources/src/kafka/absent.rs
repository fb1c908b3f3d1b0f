//! What a build without Kafka answers.

use std::sync::Arc;

use lakerun_base::{Error, Result};
use lakerun_ledger::{Pipe, Producer};
use lakerun_runs::Runs;
use tokio_util::sync::CancellationToken;

use super::source::{KafkaSource, not_built};

pub async fn check(_: Arc<KafkaSource>) -> Result<String> {
    Err(not_built())
}

pub async fn consume(_: Arc<Runs>, _: Arc<KafkaSource>, _: Pipe, _: Producer, _: CancellationToken) -> Error {
    not_built()
}
