//! A connection's row in the ledger: its progress goes out through it, and operators' orders come in.

use std::sync::Arc;
use std::time::Duration;

use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, error};
use lakerun_ledger::{FailedEvent, Ledger, Pipe, PipeState, Producer, ProducerProgress, ProducerStanding};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Of that many looks, one also writes.
const LOOKS_PER_REPORT: u32 = 4;

/// Why a connection must end, by the word of an operator or of a newer connection.
#[derive(Clone, Debug)]
pub enum Shutdown {
    /// What it has received is committed first.
    AfterCommit(Error),
    AtOnce(Error),
}

fn fenced(producer: &str) -> Error {
    error!(Fenced, "a newer connection has taken the producer name {}", quoted(producer))
}

fn deleted(pipe: &str) -> Error {
    error!(PipeNotFound, "pipe {pipe} was deleted")
}

/// `began` is how the producer stood when it connected, and `now` is `None` if its pipe is gone.
fn shutdown_for(
    pipe: &str,
    producer: &str,
    began: ProducerStanding,
    now: Option<ProducerStanding>,
) -> Option<Shutdown> {
    let Some(now) = now else { return Some(Shutdown::AtOnce(deleted(pipe))) };
    if now.epoch != began.epoch {
        return Some(Shutdown::AtOnce(fenced(producer)));
    }
    match now.state {
        PipeState::Stopped => Some(Shutdown::AtOnce(error!(PipeStopped, "pipe {pipe} is stopped"))),
        PipeState::Quiesced => Some(Shutdown::AfterCommit(error!(PipeStopped, "pipe {pipe} is quiesced"))),
        PipeState::Halted => Some(Shutdown::AfterCommit(error!(PipeHalted, "another producer has halted pipe {pipe}"))),
        PipeState::Running if now.revision != began.revision => {
            Some(Shutdown::AfterCommit(error!(Unavailable, "pipe {pipe} has changed; connect again")))
        }
        PipeState::Running => None,
    }
}

struct Shared {
    ledger: Ledger,
    pipe: String,
    producer: Producer,
    progress: Mutex<ProducerProgress>,
    shutdown: Mutex<Option<Shutdown>>,
    /// What the ledger has. Writes take turns, so that an older one never lands last.
    /// `None` means that the final report was already sent.
    reported: tokio::sync::Mutex<Option<ProducerProgress>>,
}

pub struct Presence {
    shared: Arc<Shared>,
    _watching: AbortOnDropHandle<()>,
}

/// Tells whether a connection is still its producer's newest.
pub struct Fence(Arc<Shared>);

impl Fence {
    pub async fn check(&self) -> Result<()> {
        let Shared { pipe, producer, .. } = &*self.0;
        match self.0.standing().await? {
            None => Err(deleted(pipe)),
            Some(now) if now.epoch != producer.epoch => Err(fenced(&producer.name)),
            Some(_) => Ok(()),
        }
    }
}

impl Shared {
    async fn standing(&self) -> Result<Option<ProducerStanding>> {
        self.ledger.producer_standing(&self.pipe, &self.producer.name).await
    }

    async fn report(&self, connected: bool) -> Result<()> {
        let mut reported = self.reported.lock().await;
        let Some(known) = &*reported else { return Ok(()) };
        let progress = self.progress.lock().clone();
        let changed = (progress != *known).then_some(&progress);
        if !self.ledger.report(&self.pipe, &self.producer, changed, connected).await? {
            return Err(fenced(&self.producer.name));
        }
        *reported = connected.then_some(progress);
        Ok(())
    }

    /// It goes on during a long commit. An outage of the ledger shows when the next commit needs it.
    async fn watch(self: Arc<Self>, began: ProducerStanding) {
        for round in 1_u32.. {
            tokio::time::sleep(LOOK_EVERY).await;
            if let Ok(now) = self.standing().await
                && let Some(shutdown) = shutdown_for(&self.pipe, &self.producer.name, began, now)
            {
                *self.shutdown.lock() = Some(shutdown);
            }
            if round % LOOKS_PER_REPORT == 0 {
                let _ = self.report(true).await;
            }
        }
    }
}

impl Presence {
    pub(crate) fn start(ledger: Ledger, pipe: &Pipe, producer: Producer) -> Self {
        let mut progress = ProducerProgress { error: String::new(), ..producer.progress.clone() };
        progress.received_position = progress.position;
        if pipe.definition.source.is_some() {
            // The last failure stands until the source is read again.
            progress.error.clone_from(&producer.progress.error);
            progress.source.get_or_insert_default().is_reading = false;
        }
        progress.tables.values_mut().for_each(|table| table.waiting_events = 0);
        let shared = Arc::new(Shared {
            pipe: pipe.definition.name.clone(),
            progress: progress.into(),
            reported: Some(producer.progress.clone()).into(),
            shutdown: Mutex::default(),
            producer,
            ledger,
        });
        let began = ProducerStanding { state: pipe.state, revision: pipe.revision, epoch: shared.producer.epoch };
        let watching = tokio::spawn(shared.clone().watch(began));
        Self { shared, _watching: AbortOnDropHandle::new(watching) }
    }

    pub fn fence(&self) -> Fence {
        Fence(self.shared.clone())
    }

    pub fn producer(&self) -> &Producer {
        &self.shared.producer
    }

    pub fn note<T>(&self, change: impl FnOnce(&mut ProducerProgress) -> T) -> T {
        change(&mut self.shared.progress.lock())
    }

    /// For a source that has answered.
    pub fn note_reading(&self) {
        self.note(|progress| {
            progress.error.clear();
            progress.source.get_or_insert_default().is_reading = true;
        });
    }

    /// Returns what to tell the producer. A fenced connection has no say.
    pub(crate) async fn halt(&self, pipe: &Pipe, why: String, position: Option<i64>) -> Error {
        let name = &pipe.definition.name;
        tracing::error!(pipe = name, why, "a pipe has halted");
        let failed_event = position.map(|position| FailedEvent { producer: self.producer().name.clone(), position });
        let halted = async {
            self.report().await?;
            self.shared.ledger.halt_pipe(pipe, &why, failed_event).await
        };
        halted.await.err().unwrap_or_else(|| error!(PipeHalted, "pipe {name} has halted: {why}"))
    }

    pub fn shutdown(&self) -> Option<Shutdown> {
        self.shared.shutdown.lock().clone()
    }

    /// Makes the progress durable. Fails if the connection is fenced.
    pub async fn report(&self) -> Result<()> {
        self.shared.report(true).await
    }

    pub async fn leave(&self) -> Result<()> {
        self.shared.report(false).await
    }
}

#[cfg(test)]
mod tests {
    use lakerun_base::Reason;

    use super::{PipeState, ProducerStanding, Shutdown, shutdown_for};

    const BEGAN: ProducerStanding = ProducerStanding { state: PipeState::Running, revision: 1, epoch: 1 };

    /// The reason, and whether the connection commits first.
    fn shutdown(now: Option<ProducerStanding>) -> Option<(Reason, bool)> {
        shutdown_for("p", "only", BEGAN, now).map(|shutdown| match shutdown {
            Shutdown::AfterCommit(why) => (why.reason, true),
            Shutdown::AtOnce(why) => (why.reason, false),
        })
    }

    #[test]
    fn a_fenced_connection_commits_nothing_whatever_the_pipes_state() {
        let quiesced = ProducerStanding { state: PipeState::Quiesced, ..BEGAN };
        assert_eq!(shutdown(Some(BEGAN)), None);
        assert_eq!(shutdown(Some(quiesced)), Some((Reason::PipeStopped, true)));
        assert_eq!(shutdown(Some(ProducerStanding { epoch: 2, ..quiesced })), Some((Reason::Fenced, false)));
        assert_eq!(shutdown(Some(ProducerStanding { revision: 2, ..BEGAN })), Some((Reason::Unavailable, true)));
        assert_eq!(shutdown(None), Some((Reason::PipeNotFound, false)));
    }
}
