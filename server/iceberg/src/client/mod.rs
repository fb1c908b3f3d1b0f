//! Commits that other engines have prepared, and send to lakerun as their catalog.

mod creation;
mod named_files;

use std::sync::Arc;

use iceberg::TableRequirement;
use iceberg::spec::MAIN_BRANCH;
use lakerun_base::ambient::random_uuid;
use lakerun_base::{Error, Reason, Result, error, fail};
pub use lakerun_iceberg_metadata::metadata::{ClientUpdate, Metadata};
use lakerun_iceberg_metadata::metadata::{Updates, check_requirement};
use lakerun_model::layout::Layout;
use lakerun_model::table::Sent;
use serde::Deserialize;
use serde_json::Value;

pub use self::creation::NewTable;
pub use self::named_files::{FileCheck, check_all_files};
use crate::catalog::{Head, Proposal, commit_together};
use crate::evolution::check_partition_names;
use crate::properties::CommitSettings;
use crate::state::Context;
use crate::table::IcebergTable;

const MAX_UPDATES: usize = 20_000;
/// Each costs a pass over the table's snapshots.
const MAX_SNAPSHOT_UPDATES: usize = 1000;

pub struct ClientCommit {
    requirements: Vec<TableRequirement>,
    updates: Vec<ClientUpdate>,
}

#[derive(Deserialize)]
struct Request {
    #[serde(default)]
    requirements: Vec<TableRequirement>,
    #[serde(default)]
    updates: Vec<Value>,
}

impl ClientCommit {
    /// Reads the REST protocol's `CommitTableRequest`.
    pub fn parse(json: Value) -> Result<Self> {
        let request =
            Request::deserialize(json).map_err(|cause| error!(InvalidRequest, "the commit cannot be read: {cause}"))?;
        let updates = request.updates.into_iter().map(ClientUpdate::parse).collect::<Result<Vec<_>>>()?;
        let of_snapshots = updates.iter().filter(|it| it.added_snapshot().is_some() || it.set_reference().is_some());
        if updates.len() > MAX_UPDATES || of_snapshots.count() > MAX_SNAPSHOT_UPDATES {
            fail!(
                LimitExceeded,
                "a commit has at most {MAX_UPDATES} updates, and {MAX_SNAPSHOT_UPDATES} that add or choose a snapshot"
            );
        }
        Ok(Self { requirements: request.requirements, updates })
    }

    pub fn creates(&self) -> bool {
        self.requirements.contains(&TableRequirement::NotExist)
    }

    pub fn adds_snapshots(&self) -> bool {
        self.updates.iter().any(|update| update.added_snapshot().is_some())
    }

    /// Whether it does no more than a run can: add snapshots, move branches to those, and create branches and tags.
    pub fn only_writes(&self, table: &Metadata) -> bool {
        let added: Vec<_> = self.updates.iter().filter_map(ClientUpdate::added_snapshot).collect();
        self.updates.iter().all(|update| match update.set_reference() {
            Some((name, new)) => table.reference(name).is_none_or(|old| {
                old.is_branch() && old.retention == new.retention && added.contains(&new.snapshot_id)
            }),
            None => update.added_snapshot().is_some(),
        })
    }
}

/// A client's commit, applied to one exact base. Nothing is written yet.
pub struct PlannedCommit {
    context: Arc<Context>,
    proposal: Proposal,
    /// Has no file yet.
    result: Head,
    is_empty: bool,
}

impl IcebergTable {
    /// A `CONFLICT` if the commit's requirements do not hold for `base`.
    pub async fn plan(&self, base: Option<Arc<Head>>, commit: &ClientCommit) -> Result<PlannedCommit> {
        let before = base.as_ref().map(|base| &base.metadata);
        if before.is_none() && !commit.creates() {
            fail!(TableNotFound, "it does not exist");
        }
        commit.requirements.iter().try_for_each(|requirement| check_requirement(requirement, before))?;
        let metadata = Metadata::after_client_updates(before, &commit.updates)?;
        CommitSettings::read(&metadata.properties())?;
        let result =
            Head::new(metadata.clone(), 0, String::new()).map_err(|error| error.with_reason(Reason::InvalidRequest))?;
        let layout = &result.layout;
        if base
            .as_ref()
            .is_none_or(|base| (&base.layout.fields, base.layout.spec_id) != (&layout.fields, layout.spec_id))
        {
            check_partition_names(&metadata, &layout.fields)?;
        }
        if base.is_none() {
            let own = self.context.catalog.stage(layout.clone()).await?.location;
            if own != layout.location {
                fail!(PathNotAllowed, "the catalog chooses a new table's location, and this one's is {own}");
            }
        }
        let tag = random_uuid().to_string();
        let proposal = Proposal {
            base,
            branch: MAIN_BRANCH.into(),
            updates: Updates::default(),
            applied: Some(metadata),
            snapshot_id: 0,
            tag,
        };
        Ok(PlannedCommit { context: self.context.clone(), proposal, result, is_empty: commit.updates.is_empty() })
    }
}

fn outcome_unknown(cause: Error) -> Error {
    error!(OutcomeUnknown, "the commit may have landed: {cause}")
}

impl PlannedCommit {
    pub fn layout(&self) -> &Layout {
        &self.result.layout
    }

    pub fn metadata(&self) -> &Metadata {
        &self.result.metadata
    }

    pub fn base_layout(&self) -> Option<&Layout> {
        self.proposal.base.as_ref().map(|base| &base.layout)
    }

    /// Passes `check` each file that the table will name, and does not name yet.
    pub async fn check_files(&self, check: &dyn FileCheck) -> Result<()> {
        let storage = self.context.catalog.storage(self.layout()).await?;
        let base = self.proposal.base.as_ref().map(|base| &base.metadata);
        named_files::check_new_files(&storage, base, self.metadata(), check).await
    }

    /// Makes one conditional request for all of them. Returns each table's head afterwards, or `None` if another commit
    /// came first. Any error but `OUTCOME_UNKNOWN` says that nothing has landed.
    pub async fn send(commits: &[Self]) -> Result<Option<Vec<Arc<Head>>>> {
        let parts: Vec<_> = commits.iter().map(|it| (&*it.context.catalog, &it.proposal)).collect();
        let sent = match (commits, &parts[..]) {
            ([only], _)
                if only.is_empty
                    && let Some(base) = &only.proposal.base =>
            {
                return Ok(Some(vec![base.clone()]));
            }
            (_, [(catalog, proposal)]) => catalog.commit(proposal).await,
            _ => commit_together(&parts).await,
        };
        if let Sent::Overtaken = sent {
            for commit in commits {
                commit.discard().await;
            }
            return Ok(None);
        }
        let mut heads = Vec::new();
        for commit in commits {
            match (commit.find(matches!(sent, Sent::Accepted)).await, &sent) {
                (Ok(Some(head)), _) => heads.push(head),
                // A gateway may refuse what it has passed on, and the client would then delete the commit's files.
                (Ok(None), Sent::Refused(refusal)) if heads.is_empty() => return Err(refusal.clone()),
                (Err(cause), _) => return Err(outcome_unknown(cause)),
                (Ok(None), Sent::Unknown(cause)) => return Err(outcome_unknown(cause.clone())),
                (Ok(None), _) => {
                    return Err(outcome_unknown(error!(Unavailable, "the table's history no longer shows it")));
                }
            }
        }
        Ok(Some(heads))
    }

    async fn discard(&self) {
        let catalog = &self.context.catalog;
        let deleted = async {
            let files = Vec::from_iter(catalog.file_ahead(&self.proposal)?);
            catalog.storage(self.layout()).await?.delete(files, &self.layout().location).await
        };
        if let Err(error) = deleted.await {
            tracing::warn!(%error, "an unused metadata file is left to the removal of orphans");
        }
    }

    /// The table's head, if this commit is in its history. Readers are then told of it.
    async fn find(&self, was_accepted: bool) -> Result<Option<Arc<Head>>> {
        let catalog = &self.context.catalog;
        let Some(head) = catalog.head().await?.filter(|head| head.layout.uuid == self.layout().uuid) else {
            return Ok(None);
        };
        let base = self.proposal.base.as_ref();
        let has_snapshot = self.metadata().snapshots_since(base.map(|base| &base.metadata)).iter().any(|added| {
            head.metadata.snapshot(added.id).is_some_and(|found| found.manifest_list == added.manifest_list)
        });
        let is_landed = has_snapshot
            || match catalog.file_ahead(&self.proposal)? {
                Some(own) => was_accepted || head.uri == own || head.metadata.previous_files().contains(&own),
                // The store accepts a number that clean-up has freed, but none that the log still names.
                None => {
                    was_accepted
                        && head.number - base.map_or(0, |base| base.number) - 1
                            <= head.metadata.previous_files().len() as i64
                }
            };
        if is_landed && let Err(error) = catalog.announce(&head, &self.proposal.tag).await {
            tracing::warn!(%error, "the commit stands, but the table's version hint is behind");
        }
        Ok(is_landed.then_some(head))
    }
}
