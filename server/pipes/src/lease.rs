//! The right to run a pipe's source, which one replica has at a time.

use std::sync::Arc;

use lakerun_base::{Error, Result};
use lakerun_ledger::{Pipe, Producer};
use lakerun_runs::{Caller, Runs};

use crate::definition::{UploadPolicy, compile};
use crate::mapping::Mapping;
use crate::presence::Presence;
use crate::writer::Writer;

/// For a source that cuts its own runs. One that only has events uses a [`crate::Feed`].
pub struct Lease {
    pub pipe: Pipe,
    pub policy: UploadPolicy,
    pub presence: Presence,
    pub writer: Writer,
    pub mapping: Mapping,
}

impl Lease {
    /// `producer` has just claimed the source in the ledger.
    pub fn new(runs: Arc<Runs>, pipe: Pipe, producer: Producer) -> Result<Self> {
        let (mapping, policy) = compile(&pipe.definition)?;
        let presence = Presence::start(runs.ledger().clone(), &pipe, producer);
        let writer = Writer::new(runs, Caller::anyone(), &pipe, &presence);
        Ok(Self { pipe, policy, presence, writer, mapping })
    }

    /// Returns the error that ends the lease.
    pub async fn halt(&self, why: String) -> Error {
        self.presence.halt(&self.pipe, why, None).await
    }

    /// Aborts the runs that are left, and lets any replica claim the source.
    pub async fn give_up(&self, why: Error) -> Error {
        self.writer.leave_after(&self.presence, why).await
    }
}
