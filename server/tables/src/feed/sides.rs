//! The rows that a commit has taken from its files, and those that it has put there.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use futures::{StreamExt, TryStreamExt};
use lakerun_base::budget::Budget;
use lakerun_base::{Error, Result};
use lakerun_model::predicate::Predicate;
use lakerun_model::schema::Field;
use lakerun_model::view::Listing;
use lakerun_rows::read::{Batches, Pick, Scan, Split, Virtual};
use lakerun_storage::CONCURRENT_REQUESTS;
use roaring::RoaringTreemap;

const FILES_AT_ONCE: usize = 4;

/// The rows that only one of two versions has.
pub(super) struct Side {
    /// The files that the other version lacks.
    whole: Listing,
    /// The files that both have, and for each the positions that only this version has. None of those is empty.
    shared: Listing,
    positions: HashMap<String, RoaringTreemap>,
}

/// The positions of a file's deleted rows. For equality deletes, that takes reading their key's columns.
async fn deleted(scan: &Arc<Scan>, file: usize) -> Result<RoaringTreemap> {
    let (mut positions, rows) = scan.deleted(file).await?;
    if !scan.listing().files[file].equalities.is_empty() {
        positions.insert_range(0..rows);
        let mut live = scan.clone().read_file(file, Pick::All);
        while let Some(batch) = live.try_next().await? {
            positions -= batch
                .column(0)
                .as_primitive::<Int64Type>()
                .values()
                .iter()
                .map(|it| *it as u64)
                .collect::<RoaringTreemap>();
        }
    }
    Ok(positions)
}

impl Side {
    /// What only `before` has, and what only `after` has.
    pub async fn both(before: Listing, after: Listing, budget: &Arc<Budget>) -> Result<[Self; 2]> {
        let scan = |listing| Scan::new(listing, vec![Virtual::Position.field()], Predicate::Anything, budget.clone());
        let [before, after] = [&scan(before)?, &scan(after)?];
        let later: HashMap<_, _> =
            after.listing().files.iter().enumerate().map(|(index, file)| (&file.uri, index)).collect();
        let earlier = before.listing().files.iter().enumerate();
        let shared: Vec<_> =
            earlier.filter_map(|(index, file)| Some((file.uri.clone(), index, *later.get(&file.uri)?))).collect();
        let compare = |(uri, earlier, later): (String, usize, usize)| async move {
            let (was_deleted, is_deleted) = futures::try_join!(deleted(before, earlier), deleted(after, later))?;
            Ok::<_, Error>(((uri.clone(), &is_deleted - &was_deleted), (uri, was_deleted - is_deleted)))
        };
        let (gone, come) =
            futures::stream::iter(shared).map(compare).buffered(CONCURRENT_REQUESTS).try_collect().await?;
        Ok([Self::new(before.listing(), gone), Self::new(after.listing(), come)])
    }

    fn new(listing: &Listing, mut positions: HashMap<String, RoaringTreemap>) -> Self {
        let mut whole = listing.clone();
        whole.files.retain(|file| !positions.contains_key(&file.uri));
        positions.retain(|_, positions| !positions.is_empty());
        let mut shared = listing.clone();
        shared.files.retain(|file| positions.contains_key(&file.uri));
        Self { whole, shared, positions }
    }

    pub fn has_whole_files(&self) -> bool {
        !self.whole.files.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.whole.files.is_empty() && self.shared.files.is_empty()
    }

    pub fn read(mut self, fields: Vec<Field>, predicate: Predicate, budget: &Arc<Budget>) -> Result<Batches> {
        let whole = Scan::new(self.whole, fields.clone(), predicate.clone(), budget.clone())?;
        let shared = Scan::new(self.shared, fields, predicate, budget.clone())?;
        let pick = |file: usize| {
            let positions = self.positions.remove(&shared.listing().files[file].uri).unwrap_or_default();
            shared.clone().read_file(file, Pick::Only(positions))
        };
        let picked: Vec<_> = (0..shared.listing().files.len()).map(pick).collect();
        Ok(whole.read(Split::default()).chain(futures::stream::iter(picked).flatten_unordered(FILES_AT_ONCE)).boxed())
    }
}
