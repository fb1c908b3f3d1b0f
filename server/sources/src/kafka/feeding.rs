//! Feeds a pipe with what the reading thread sends, and answers operators' orders.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use lakerun_base::{Error, Result, error, fail};
use lakerun_ledger::{Pipe, Producer, SourceProgress};
use lakerun_pipes::Feed;
use lakerun_runs::{Caller, Runs};
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::decoding::Decoder;
use super::reader::{News, Reader, Request};
use super::source::KafkaSource;
use crate::orders::{Answer, Inbox, Order, answer_order};

const TICK_EVERY: Duration = Duration::from_millis(200);

struct Feeding<'a> {
    runs: &'a Runs,
    pipe: &'a str,
    feed: &'a mut Feed,
    requests: mpsc::UnboundedSender<Request>,
    inbox: Inbox,
    /// As the group was last told.
    acknowledged: Option<i64>,
}

impl Feeding<'_> {
    fn note<T>(&self, change: impl FnOnce(&mut SourceProgress) -> T) -> T {
        self.feed.presence().note(|progress| change(progress.source.get_or_insert_default()))
    }

    async fn answer(&mut self, id: &str, answer: Answer) -> Result<()> {
        answer_order(self.runs.ledger(), self.feed.presence(), id, answer).await
    }

    async fn tick(&mut self) -> Result<()> {
        self.feed.tick().await?;
        if std::mem::replace(&mut self.acknowledged, self.feed.acknowledged()) != self.acknowledged {
            let _ = self.requests.send(Request::Committed(self.note(|source| source.lanes.clone())));
        }
        for (id, order) in self.inbox.take_new(self.runs.ledger(), self.pipe).await? {
            match order {
                Order::Sync => _ = self.requests.send(Request::Sync(id)),
                _ => {
                    self.answer(&id, Err(error!(InvalidRequest, "a topic has no table to copy or compare with")))
                        .await?
                }
            }
        }
        Ok(())
    }

    async fn take(&mut self, news: News) -> Result<()> {
        match news {
            News::Records(offsets, batches) => self.feed.take_from_lanes(offsets, batches).await,
            News::Standing { backlog, warnings } => {
                self.feed.presence().note_reading();
                self.note(|source| (source.backlog, source.warnings) = (backlog, warnings));
                Ok(())
            }
            News::Synced(id) => {
                self.feed.commit().await?;
                self.answer(&id, Ok(vec![])).await
            }
            News::Began(lane, offsets) => {
                self.note(|source| source.first_offsets.insert(lane.clone(), offsets.start));
                self.feed.begin_lane(lane, offsets);
                Ok(())
            }
            News::Gap(gap) => Err(self.feed.halt_at_gap(gap).await),
        }
    }
}

async fn pump(
    runs: &Runs,
    source: Arc<KafkaSource>,
    pipe: &str,
    feed: &mut Feed,
    stop: CancellationToken,
) -> Result<Infallible> {
    let producer = feed.presence().producer();
    let SourceProgress { lanes, first_offsets, obstacle, .. } = producer.progress.source.clone().unwrap_or_default();
    let (requests, requested) = mpsc::unbounded_channel();
    let (to, mut news) = mpsc::channel(1);
    let reader = Reader {
        client: Client::new(source.clone(), &format!("lakerun-{pipe}"))?,
        decoder: Decoder::new(source, tokio::runtime::Handle::current())?,
        resume: lanes,
        first_offsets,
        skipped: obstacle.filter(|obstacle| Some(obstacle.position) == producer.skip),
        next_position: feed.next_position(),
        requests: requested,
        news: to,
    };
    tokio::task::spawn_blocking(|| reader.run());
    let mut feeding =
        Feeding { runs, pipe, acknowledged: feed.acknowledged(), feed, requests, inbox: Inbox::default() };
    let mut ticks = tokio::time::interval(TICK_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            () = stop.cancelled() => fail!(Unavailable, "its server has stopped"),
            _ = ticks.tick() => feeding.tick().await?,
            news = news.recv() => feeding.take(news.ok_or_else(|| Error::internal("Kafka's reader has ended"))??).await?,
        }
    }
}

/// Returns why it has ended.
pub async fn consume(
    runs: Arc<Runs>,
    source: Arc<KafkaSource>,
    pipe: Pipe,
    producer: Producer,
    stop: CancellationToken,
) -> Error {
    let name = pipe.definition.name.clone();
    let mut feed = match Feed::open(runs.clone(), Caller::anyone(), pipe, producer).await {
        Ok(feed) => feed,
        Err(error) => return error,
    };
    let Err(why) = pump(&runs, source, &name, &mut feed, stop).await;
    feed.close(Err(why.clone())).await.err().unwrap_or(why)
}
