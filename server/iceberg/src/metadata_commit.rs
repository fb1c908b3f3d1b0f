//! A commit that adds no snapshot, such as a rollback or an expiry.

use std::sync::Arc;

use async_trait::async_trait;
use iceberg::spec::MAIN_BRANCH;
use lakerun_base::ambient::random_uuid;
use lakerun_base::{Error, Result, error};
use lakerun_model::table::Sent;
use lakerun_model::versions::MetadataCommit;

use crate::catalog::{Head, Proposal};
use crate::state::{Context, IcebergState};
use lakerun_iceberg_metadata::metadata::{Metadata, Updates};

/// What a later version of the metadata shows of a commit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Evidence {
    Applied,
    NotApplied,
    /// The history that would tell has expired.
    Expired,
}

struct IcebergMetadataCommit {
    context: Arc<Context>,
    proposal: Proposal,
    evidence_in: Box<dyn Fn(&Metadata) -> Evidence + Send + Sync>,
}

/// Such a commit has no snapshot to carry a run's id, so `evidence_in` must recognise it by its effect.
pub(crate) fn metadata_commit(
    state: &IcebergState,
    updates: Updates,
    evidence_in: impl Fn(&Metadata) -> Evidence + Send + Sync + 'static,
) -> Box<dyn MetadataCommit> {
    let proposal = Proposal {
        base: Some(state.head.clone()),
        branch: MAIN_BRANCH.into(),
        updates,
        applied: None,
        snapshot_id: 0,
        tag: random_uuid().to_string(),
    };
    Box::new(IcebergMetadataCommit { context: state.context.clone(), proposal, evidence_in: Box::new(evidence_in) })
}

impl IcebergMetadataCommit {
    /// Reads the table again, and tells readers of the commit if it is there.
    async fn look_for_commit(&self) -> Result<Evidence> {
        let Some(head) = self.context.catalog.head().await? else { return Ok(Evidence::NotApplied) };
        let evidence = (self.evidence_in)(&head.metadata);
        if evidence == Evidence::Applied {
            self.announce(&head).await;
        }
        Ok(evidence)
    }

    async fn announce(&self, head: &Head) {
        if let Err(error) = self.context.catalog.announce(head, &self.proposal.tag).await {
            tracing::warn!(%error, "the change stands, but the table's version hint is behind");
        }
    }
}

fn outcome_unknown(cause: Error) -> Error {
    error!(OutcomeUnknown, "the change may have landed; see the table's history: {cause}")
}

#[async_trait]
impl MetadataCommit for IcebergMetadataCommit {
    async fn commit(&self) -> Result<bool> {
        match self.context.catalog.commit(&self.proposal).await {
            Sent::Landed(_) => Ok(true),
            Sent::Overtaken => Ok(false),
            // A gateway may refuse a commit that it has passed on.
            Sent::Refused(refusal) => match self.look_for_commit().await {
                Ok(Evidence::Applied) => Ok(true),
                _ => Err(refusal),
            },
            Sent::Unknown(error) => match self.look_for_commit().await.map_err(outcome_unknown)? {
                Evidence::Applied => Ok(true),
                Evidence::NotApplied | Evidence::Expired => Err(outcome_unknown(error)),
            },
            Sent::Accepted => match self.look_for_commit().await.map_err(outcome_unknown)? {
                Evidence::Applied => Ok(true),
                Evidence::Expired => {
                    Err(outcome_unknown(error!(Unavailable, "the versions that would show it have expired")))
                }
                // It was written under a number that clean-up had freed.
                Evidence::NotApplied => {
                    self.context.catalog.retract(&self.proposal).await?;
                    Ok(false)
                }
            },
        }
    }
}
