//! The copies of a table's pointer in its own folder. Each has its number for a name, so a slow writer cannot hide a newer one.

use lakerun_base::ambient::random_uuid;
use lakerun_base::{Error, Result, error};
use lakerun_storage::Storage;

use crate::pointer_store::Pointer;

/// How often the newest is looked for again, because a newer one has just taken its place.
const READS: usize = 8;

/// Clean-ups of orphans pass over a folder whose name starts like this one's.
const RECEIPTS: &str = "/metadata/_lakerun_pointer/";

pub fn is_receipt(uri: &str) -> bool {
    uri.contains(RECEIPTS)
}

pub(crate) struct Receipts<'a> {
    pub storage: &'a Storage,
    /// The table's.
    pub folder: &'a str,
}

impl Receipts<'_> {
    fn uri(&self, name: &str) -> String {
        format!("{}{RECEIPTS}{name}", self.folder)
    }

    fn uri_of(&self, number: i64) -> String {
        self.uri(&format!("{number:020}.json"))
    }

    async fn numbers(&self) -> Result<Vec<i64>> {
        let names = self.storage.list(&self.uri(""), "").await?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).collect())
    }

    pub async fn newest_number(&self) -> Result<Option<i64>> {
        Ok(self.numbers().await?.into_iter().max())
    }

    /// The newest, if its number is above this.
    pub async fn newer_than(&self, number: i64) -> Result<Option<Pointer>> {
        for _ in 0..READS {
            let Some(newest) = self.newest_number().await?.filter(|newest| *newest > number) else {
                return Ok(None);
            };
            let uri = self.uri_of(newest);
            if let Some(content) = self.storage.get(&uri).await? {
                let pointer: Pointer =
                    serde_json::from_slice(&content).map_err(|cause| Error::corrupt(cause).about(&uri))?;
                return Ok(Some(Pointer { number: newest, ..pointer }));
            }
        }
        Err(error!(Unavailable, "the pointer of {} keeps moving", self.folder))
    }

    /// For a pointer that the database has had. The older receipts then go.
    pub async fn write(&self, pointer: &Pointer) -> Result<()> {
        let scratch = self.uri(&format!(".lakerun-{}.tmp", random_uuid()));
        let content = serde_json::to_vec(pointer)?.into();
        let uri = self.uri_of(pointer.number);
        let ((), numbers) = futures::try_join!(self.storage.replace(&uri, content, &scratch), self.numbers())?;
        let older = numbers.into_iter().filter(|number| *number < pointer.number);
        self.storage.delete(older.map(|number| self.uri_of(number)).collect(), self.folder).await
    }
}
