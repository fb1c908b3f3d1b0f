//! Tries out the configured stores and catalogs.

use lakerun_base::{Result, error};
use lakerun_storage::{Fence, Scheme, Storage, Uri};

use crate::lake::{Catalog, Lake};

impl Lake {
    /// Tries every profile and catalog. Each gives what was seen, or what is wrong.
    pub async fn check(&self) -> Vec<(String, Result<String>)> {
        let mut findings = Vec::new();
        for profile in &self.profiles {
            findings.push((format!("profile {}", profile.name), self.check_folder(&profile.prefix).await));
        }
        for (name, catalog) in &self.catalogs {
            findings.push((format!("catalog {name}"), self.check_catalog(catalog).await));
        }
        if let Some(warehouse) = self.default.warehouse()
            && !self.catalogs.values().filter_map(Catalog::warehouse).any(|named| named.key() == warehouse.key())
        {
            findings.push(("warehouse".to_owned(), self.check_folder(warehouse).await));
        }
        findings
    }

    async fn check_catalog(&self, catalog: &Catalog) -> Result<String> {
        match catalog {
            Catalog::Hadoop(warehouse) => self.check_folder(warehouse).await,
            Catalog::Ledger(catalog) => self.check_folder(&catalog.warehouse).await,
            Catalog::Rest(_, client) => Ok(format!("has {} namespaces", client.namespaces(&[]).await?.len())),
        }
    }

    async fn check_folder(&self, folder: &Uri) -> Result<String> {
        if folder.authority.is_empty() && !matches!(folder.scheme, Scheme::File | Scheme::Hdfs) {
            return Ok(format!("{folder} names no bucket, so nothing was tried"));
        }
        let storage = Storage::new(self.stores.clone(), Fence::Open);
        let probe = format!("{folder}/_lakerun-probe-{}", lakerun_base::ambient::random_uuid());
        storage.put(&probe, vec!["probe".into()]).await?;
        // The probe is deleted even if it cannot be read. `Storage::read` would find it in the cache.
        let read = storage.get(&probe).await;
        storage.delete(vec![probe.clone()], &probe).await?;
        read?.ok_or_else(|| error!(Unavailable, "{probe} was written, but the store does not have it"))?;
        storage.has_folder(&folder.to_string()).await?;
        storage.check_create(&folder.to_string()).await?;
        Ok(format!("{folder} can be written, read, listed and committed to"))
    }
}
