//! The catalogs and stores of a server, and a handle for each table in them.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use lakerun_base::cache::Cache;
use lakerun_base::{Error, Result, error, fail};
use lakerun_delta::DeltaTable;
use lakerun_iceberg::pointer::{Identifier, PointerCatalog, PointerStore, PointerTable};
use lakerun_iceberg::rest::RestTable;
use lakerun_iceberg::{Folder, IcebergTable};
use lakerun_model::format::Format;
use lakerun_model::table::{State, TableHandle};
use lakerun_model::view::{At, View};
use lakerun_rest::{Client, RestConfig};
use lakerun_storage::provider::{NetworkStores, StoreProvider};
use lakerun_storage::{Fence, Profile, Storage, Stores, Uri, is_local};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::place::Place;
use crate::unity::UnityDelta;

/// The name under which the warehouse is listed when no catalog is the default.
pub(crate) const WAREHOUSE_CATALOG: &str = "lakerun";

/// Tables whose state is cached. Past this, those not in use are dropped.
const MAX_CACHED_TABLES: usize = 256;

/// For so long, a remote folder that still has the same Iceberg table is not searched again for a Delta log.
const ICEBERG_ONLY_FOR: Duration = Duration::from_secs(10);

/// When a folder had an Iceberg table and no Delta log.
struct IcebergOnly {
    uuid: String,
    at: Instant,
}

pub struct LakeConfig {
    /// Holds named tables when there is no default catalog.
    pub warehouse: Uri,
    /// `None` allows every path.
    pub allow: Option<Vec<Uri>>,
    pub profiles: Vec<Profile>,
    pub catalogs: BTreeMap<String, RestConfig>,
    pub default_catalog: Option<String>,
    /// If set, the only names of other engines' catalogs that are dropped from a table's name.
    pub catalog_aliases: Option<Vec<String>>,
    /// Of the `ledger` catalogs. Without it they count as plain folders, which will do for trying out their stores.
    pub pointers: Option<Arc<dyn PointerStore>>,
    /// For manifests, log entries, footers and small files.
    pub cache_bytes: usize,
}

#[derive(Clone)]
pub(crate) enum Catalog {
    /// A warehouse folder, with a folder for each namespace and table under it.
    Hadoop(Uri),
    /// With its name in the configuration.
    Rest(String, Arc<Client>),
    Ledger(Arc<PointerCatalog>),
}

impl Catalog {
    pub fn warehouse(&self) -> Option<&Uri> {
        match self {
            Self::Hadoop(warehouse) => Some(warehouse),
            Self::Ledger(catalog) => Some(&catalog.warehouse),
            Self::Rest(..) => None,
        }
    }
}

/// A folder of a `ledger` catalog must have no second name, under which other grants would reach it.
fn check_apart(catalogs: &BTreeMap<String, Catalog>, default: &Catalog) -> Result<()> {
    for (name, catalog) in catalogs {
        let Catalog::Ledger(own) = catalog else { continue };
        let others = catalogs
            .values()
            .chain([default])
            .filter(|other| !matches!(other, Catalog::Ledger(it) if it.name == *name));
        if let Some(other) =
            others.filter_map(Catalog::warehouse).find(|it| it.contains(&own.warehouse) || own.warehouse.contains(it))
        {
            fail!(InvalidRequest, "catalog {name} needs a warehouse apart from {other}");
        }
    }
    Ok(())
}

/// All the tables that a server can reach.
pub struct Lake {
    pub(crate) stores: Arc<Stores>,
    pub(crate) storage: Storage,
    pub(crate) profiles: Vec<Profile>,
    pub(crate) catalogs: BTreeMap<String, Catalog>,
    pub(crate) default: Catalog,
    pub(crate) default_name: String,
    pub(crate) aliases: Option<Vec<String>>,
    tables: Mutex<HashMap<(Place, Format), TableHandle>>,
    /// By place.
    iceberg_only: Cache,
}

impl Lake {
    /// Makes no request.
    pub fn new(config: LakeConfig) -> Result<Self> {
        Self::through(config, Arc::new(NetworkStores), Client::new)
    }

    /// Reaches stores through `provider`, and each REST catalog through the client that `rest_client` makes for it.
    pub fn through(
        config: LakeConfig,
        provider: Arc<dyn StoreProvider>,
        rest_client: impl Fn(&str, &RestConfig) -> Result<Client>,
    ) -> Result<Self> {
        let stores = Arc::new(Stores::new(config.profiles.clone(), provider, Cache::new(config.cache_bytes)));
        let mut warehouses = BTreeMap::new();
        for (name, keys) in config.catalogs.iter().filter(|(_, keys)| keys.is_own()) {
            let missing = || error!(InvalidRequest, "a catalog of type {} needs `warehouse`", keys.kind);
            let warehouse = keys.warehouse.as_deref().ok_or_else(missing).and_then(Uri::parse_given);
            warehouses.insert(name, warehouse.map_err(|error| error.about(format!("catalog {name}")))?);
        }
        let own_folders = [&config.warehouse].into_iter().chain(warehouses.values()).cloned();
        let fence = config.allow.map_or(Fence::Open, |allowed| Fence::Within(own_folders.chain(allowed).collect()));
        let storage = Storage::new(stores.clone(), fence);
        let mut catalogs = BTreeMap::new();
        for (name, keys) in &config.catalogs {
            let catalog = match (warehouses.remove(name), &config.pointers) {
                (Some(warehouse), Some(store)) if keys.kind == "ledger" => Catalog::Ledger(
                    PointerCatalog { name: name.clone(), warehouse, store: store.clone(), storage: storage.clone() }
                        .into(),
                ),
                (Some(warehouse), _) => Catalog::Hadoop(warehouse),
                (None, _) => {
                    let client = rest_client(name, keys).map_err(|error| error.about(format!("catalog {name}")))?;
                    Catalog::Rest(name.clone(), client.into())
                }
            };
            catalogs.insert(name.clone(), catalog);
        }
        let default = match &config.default_catalog {
            Some(name) => catalogs
                .get(name)
                .cloned()
                .ok_or_else(|| error!(InvalidRequest, "default_catalog {name:?} is not a catalog"))?,
            None => Catalog::Hadoop(config.warehouse),
        };
        check_apart(&catalogs, &default)?;
        let default_name = config.default_catalog.unwrap_or(WAREHOUSE_CATALOG.into());
        Ok(Self {
            iceberg_only: storage.new_cache(),
            stores,
            storage,
            profiles: config.profiles,
            catalogs,
            default,
            default_name,
            aliases: config.catalog_aliases,
            tables: Mutex::default(),
        })
    }

    /// A new scope of the server's cache.
    pub fn new_cache(&self) -> Cache {
        self.storage.new_cache()
    }

    pub(crate) fn rest_client(&self, catalog: &str) -> Result<&Arc<Client>> {
        match self.catalogs.get(catalog) {
            Some(Catalog::Rest(_, client)) => Ok(client),
            _ => fail!(Unavailable, "this server has no REST catalog named {catalog}"),
        }
    }

    pub(crate) fn may_hold_delta(&self, place: &Place) -> bool {
        match place {
            Place::Folder(_) => true,
            Place::Rest { catalog, .. } => self.rest_client(catalog).is_ok_and(|client| client.is_unity()),
        }
    }

    /// A handle for the table of `format` at `place`, whether or not it exists. Makes no request.
    pub fn table(&self, place: &Place, format: Format) -> Result<TableHandle> {
        let mut tables = self.tables.lock();
        let key = (place.clone(), format);
        if let Some(table) = tables.get(&key) {
            return Ok(table.clone());
        }
        let table: TableHandle = match (place, format) {
            (Place::Folder(uri), Format::Delta) => Arc::new(DeltaTable::new(uri.clone(), self.storage.clone())),
            (Place::Folder(uri), Format::Iceberg) => {
                Arc::new(IcebergTable::new(Folder::new(uri.clone(), self.storage.clone()), self.storage.new_cache()))
            }
            (Place::Rest { catalog, namespace, name }, Format::Delta) if self.may_hold_delta(place) => {
                let client = self.rest_client(catalog)?.clone();
                let fence = self.storage.fence().clone();
                Arc::new(UnityDelta::new(client, namespace.clone(), name.clone(), self.stores.clone(), fence))
            }
            (Place::Rest { .. }, Format::Delta) if self.pointer_of(place).is_some() => {
                fail!(InvalidRequest, "a ledger catalog holds Iceberg tables only")
            }
            (Place::Rest { .. }, Format::Delta) => fail!(InvalidRequest, "a REST catalog holds Iceberg tables only"),
            (_, Format::Iceberg) if let Some((catalog, identifier)) = self.pointer_of(place) => {
                Arc::new(IcebergTable::new(PointerTable::new(catalog.clone(), identifier), self.storage.new_cache()))
            }
            (Place::Rest { catalog, namespace, name }, Format::Iceberg) => {
                let client = self.rest_client(catalog)?;
                let stores = self.stores.clone();
                let fence = self.storage.fence().clone();
                let table = RestTable::new(client.clone(), namespace.clone(), name.clone(), stores, fence);
                Arc::new(IcebergTable::new(table, self.storage.new_cache()))
            }
        };
        if tables.len() >= MAX_CACHED_TABLES {
            tables.retain(|_, table| Arc::strong_count(table) > 1);
        }
        Ok(tables.entry(key).or_insert(table).clone())
    }

    /// The catalog of a place and its name there, if that is a `ledger` catalog.
    pub fn pointer_of(&self, place: &Place) -> Option<(&Arc<PointerCatalog>, Identifier)> {
        let Place::Rest { catalog, namespace, name } = place else { return None };
        let Catalog::Ledger(catalog) = self.catalogs.get(catalog)? else { return None };
        Some((catalog, Identifier { namespace: namespace.clone(), name: name.clone() }))
    }

    /// As [`Self::table`], for those who speak Iceberg's own protocol.
    pub fn iceberg_table(&self, place: &Place) -> Result<Arc<IcebergTable>> {
        let table: Arc<dyn Any + Send + Sync> = self.table(place, Format::Iceberg)?;
        table.downcast().map_err(|_| Error::internal("an Iceberg table has another type"))
    }

    /// The table at a place, in whichever format it has. Delta goes first: it may keep Iceberg metadata as a copy.
    pub async fn detect(&self, place: &Place, branch: Option<&str>) -> Result<Option<Box<dyn State>>> {
        let iceberg = async || self.table(place, Format::Iceberg)?.load(branch).await;
        if !self.may_hold_delta(place) {
            return iceberg().await;
        }
        let key = &place.to_string();
        if let Some(seen) =
            self.iceberg_only.get::<IcebergOnly>(key).filter(|seen| seen.at.elapsed() < ICEBERG_ONLY_FOR)
            && let Ok(Some(state)) = iceberg().await
            && state.layout().uuid == seen.uuid
        {
            return Ok(Some(state));
        }
        let at = Instant::now();
        if let Some(state) = self.table(place, Format::Delta)?.load(None).await? {
            return Ok(Some(state));
        }
        let state = iceberg().await?;
        if let Some(state) = state.as_ref().filter(|_| !is_local(key)) {
            self.iceberg_only.insert(key, Arc::new(IcebergOnly { uuid: state.layout().uuid.clone(), at }), 0);
        }
        Ok(state)
    }

    /// One version of the table at a place, in the format `wanted`, or else as [`Self::detect`] chooses.
    pub async fn view(&self, place: &Place, wanted: Option<Format>, at: &At) -> Result<Option<Arc<dyn View>>> {
        let formats = match wanted {
            _ if !self.may_hold_delta(place) => &[Format::Iceberg][..],
            Some(Format::Iceberg) => &[Format::Iceberg, Format::Delta],
            _ => &[Format::Delta, Format::Iceberg],
        };
        for format in formats {
            let Some(view) = self.table(place, *format)?.view(at).await? else { continue };
            if let Some(wanted) = wanted.filter(|wanted| wanted != format) {
                fail!(InvalidRequest, "its format is {format}, not {wanted}");
            }
            if matches!(at, At::Pinned(pin) if pin.uuid != view.layout().uuid) {
                fail!(VersionNotFound, "it has been replaced by another table");
            }
            return Ok(Some(view));
        }
        Ok(None)
    }
}
