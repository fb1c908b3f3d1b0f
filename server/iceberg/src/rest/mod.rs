//! Tables in an Iceberg REST catalog.

mod requests;
mod table_client;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use lakerun_base::secret::is_secret_key;
use lakerun_base::{Properties, Result, error, fail};
use lakerun_model::evolve::restrict;
use lakerun_model::layout::Layout;
use lakerun_model::table::Sent;
use lakerun_rest::{Client, Failure, Reply};
use lakerun_storage::vended::{Keyring, VendedStores};
use lakerun_storage::{Fence, Storage, Stores, Uri};
use reqwest::{Method, StatusCode};

use self::requests::Creation;
use self::table_client::{TableClient, TableReply};
use crate::catalog::{Catalog, Head, Proposal, Share};
use crate::layout::with_location;
use crate::properties::{CREATED_FOR, FORMAT_VERSION};

pub struct RestTable {
    table: Arc<TableClient>,
    keyring: Arc<Keyring>,
    stores: Arc<VendedStores>,
    fence: Fence,
    /// The size of the metadata that was last loaded.
    metadata_bytes: AtomicUsize,
}

impl RestTable {
    pub fn new(client: Arc<Client>, namespace: Vec<String>, name: String, stores: Arc<Stores>, fence: Fence) -> Self {
        let table = Arc::new(TableClient::new(client, namespace, name));
        let keyring = Keyring::new(table.clone());
        Self { stores: VendedStores::new(stores, keyring.clone()), table, keyring, fence, metadata_bytes: 0.into() }
    }

    async fn send(&self, proposal: &Proposal) -> Result<Reply, Failure> {
        let table = &self.table;
        if proposal.snapshot_id != 0 {
            table.client.service().check_has_room(self.metadata_bytes.load(Relaxed)).map_err(Failure::NotSent)?;
        }
        let request = requests::commit(&table.namespace, &table.name, proposal).map_err(Failure::NotSent)?;
        let path = table.path("").await.map_err(Failure::NotSent)?;
        table.client.send_once(table.token(), Method::POST, &path, Some(&request)).await
    }

    /// For a catalog that stages nothing. It will number the columns as the draft has.
    async fn plan_creation(&self, draft: Layout) -> Result<Layout> {
        let table = &self.table;
        let layout = Layout { created_empty_with: Some(draft.last_field_id), ..draft };
        let Some(location) = table.client.location_for(&table.namespace, &table.name).await? else { return Ok(layout) };
        let placed = with_location(layout.clone(), &location);
        // Credentials are vended only for a table that exists, so without our own it must be created first.
        let look = async { self.storage(&placed).await?.entries(&placed.data_location).await };
        Ok(if look.await.is_ok() { placed } else { layout })
    }

    /// Whether the table is known to have changed since the proposal's base.
    async fn has_moved_on(&self, proposal: &Proposal) -> bool {
        let base_uri = proposal.base.as_ref().map(|base| &base.uri);
        self.head().await.is_ok_and(|head| head.as_ref().map(|head| &head.uri) != base_uri)
    }
}

async fn not_accepted(reply: Reply) -> Sent {
    match reply.status {
        StatusCode::CONFLICT => Sent::Overtaken,
        status if status.is_client_error() && status != StatusCode::REQUEST_TIMEOUT => {
            reply.wait_as_asked().await;
            Sent::Refused(reply.error())
        }
        _ => Sent::Unknown(reply.error()),
    }
}

#[async_trait]
impl Catalog for RestTable {
    async fn head(&self) -> Result<Option<Arc<Head>>> {
        let Some(loaded) = self.table.load().await? else { return Ok(None) };
        let head = loaded.head()?;
        self.metadata_bytes.store(loaded.metadata_bytes(), Relaxed);
        self.keyring.accept(self.table.grant(loaded).await?);
        Ok(Some(Arc::new(head)))
    }

    async fn storage(&self, layout: &Layout) -> Result<Storage> {
        *self.table.planned.lock() = Some(layout.clone());
        self.keyring.refresh().await?;
        // The catalog chose the table's own folder. Its properties, which clients can set, get no such trust.
        let fence =
            if layout.is_placed() { self.fence.with(Uri::parse(&layout.location)?) } else { self.fence.clone() };
        let storage = Storage::new(self.stores.clone(), fence);
        Ok(if self.table.client.service().keeps_files { storage.without_deletes() } else { storage })
    }

    fn check_may_plan(&self) -> Result<()> {
        let mode =
            self.table.setting("scan-planning-mode").or_else(|| self.table.client.known_property("scan-planning-mode"));
        if mode.is_some_and(|mode| mode.eq_ignore_ascii_case("server")) {
            fail!(
                UnsupportedTable,
                "its catalog must plan each scan (scan-planning-mode is server), so lakerun can only append to it"
            );
        }
        Ok(())
    }

    async fn new_table_properties(&self, own: &Properties) -> Result<Properties> {
        self.table.client.new_table_properties(own).await
    }

    async fn create_empty(&self, layout: &Layout) -> Result<Layout> {
        let mut empty = restrict(layout, |id| Some(id) <= layout.created_empty_with);
        empty.properties.insert(CREATED_FOR.into(), layout.uuid.clone());
        if self.table.client.service().keeps_files {
            empty.location.clear();
        } else if !empty.is_placed() {
            let table = &self.table;
            empty.location = table.client.location_for(&table.namespace, &table.name).await?.unwrap_or_default();
        }
        let reply = self.table.create(&empty, Creation::AtOnce).await?;
        if !reply.status.is_success() && reply.status != StatusCode::CONFLICT {
            return Err(reply.error());
        }
        let head =
            self.head().await?.ok_or_else(|| error!(Unavailable, "the catalog does not show the new table yet"))?;
        Ok(head.layout.clone())
    }

    async fn check_commits(&self) -> Result<()> {
        Ok(())
    }

    async fn stage(&self, draft: Layout) -> Result<Layout> {
        // Not every catalog notices a missing namespace before the commit.
        self.table.client.ensure_namespace(&self.table.namespace).await?;
        if !self.table.client.stages() {
            return self.plan_creation(draft).await;
        }
        let reply = self.table.create(&draft, Creation::Staged).await?;
        if self.table.client.refuses_staging(&reply) {
            return self.plan_creation(draft).await;
        }
        if reply.status == StatusCode::CONFLICT {
            return Err(error!(TableExists, "the table was created meanwhile"));
        }
        let loaded: TableReply = reply.json()?;
        let Head { metadata, mut layout, .. } = loaded.head()?;
        let added = metadata
            .properties()
            .into_iter()
            .filter(|(key, _)| !is_secret_key(key) || draft.properties.contains_key(key));
        layout.properties.extend(added.filter(|(key, _)| key != FORMAT_VERSION));
        self.keyring.accept(self.table.grant(loaded).await?);
        Ok(layout)
    }

    fn scratch_files(&self, _: &str) -> Vec<String> {
        vec![]
    }

    async fn commit(&self, proposal: &Proposal) -> Sent {
        let reply = match self.send(proposal).await {
            Ok(reply) => reply,
            Err(Failure::NotSent(error)) => return Sent::Refused(error),
            Err(Failure::Lost(error)) => return Sent::Unknown(error),
        };
        match reply.status {
            status if status.is_success() => Sent::Landed(proposal.snapshot_id),
            // A commit to another branch takes our sequence number without failing any requirement.
            StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND => {
                if self.has_moved_on(proposal).await {
                    Sent::Overtaken
                } else {
                    Sent::Refused(reply.error())
                }
            }
            _ => not_accepted(reply).await,
        }
    }

    async fn share(&self, proposal: &Proposal) -> Result<Share> {
        requests::commit(&self.table.namespace, &self.table.name, proposal).map(Share::Request)
    }

    async fn commit_shares(&self, shares: Vec<Share>) -> Sent {
        let request_of = |share| if let Share::Request(request) = share { Some(request) } else { None };
        let request = serde_json::json!({"table-changes": Vec::from_iter(shares.into_iter().filter_map(request_of))});
        match self.table.client.send_once(None, Method::POST, "transactions/commit", Some(&request)).await {
            Ok(reply) if reply.status.is_success() => Sent::Accepted,
            Ok(reply) => not_accepted(reply).await,
            Err(Failure::NotSent(error)) => Sent::Refused(error),
            Err(Failure::Lost(error)) => Sent::Unknown(error),
        }
    }

    async fn retract(&self, _: &Proposal) -> Result<()> {
        // What a catalog accepts has landed.
        Ok(())
    }

    async fn announce(&self, _: &Head, _: &str) -> Result<()> {
        Ok(())
    }
}
