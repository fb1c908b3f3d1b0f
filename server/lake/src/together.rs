//! Several tables at once: whether one commit can change them all, and reading them as of one moment.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use lakerun_base::Result;
use lakerun_iceberg::pointer::Pointer;
use lakerun_model::format::Format;
use lakerun_model::view::{At, View};

use crate::lake::Catalog;
use crate::{Lake, Place};

const TRANSACTIONS_ENDPOINT: &str = "POST /v1/{prefix}/transactions/commit";

/// Some tables of `ledger` catalogs, those of each catalog as of one moment. The default has none.
#[derive(Default)]
pub struct Moment(HashMap<Place, Option<Pointer>>);

impl Lake {
    /// Why one commit cannot change all these tables. Each comes with its format, and whether it exists.
    pub async fn why_not_atomic(&self, tables: &[(&Place, Format, bool)]) -> Result<Option<String>> {
        let [(first, ..), _, ..] = tables else { return Ok(None) };
        for (place, format, exists) in tables {
            let why = match (place, first) {
                _ if *format == Format::Delta => "is a Delta table, whose log commits alone",
                (Place::Folder(_), _) | (_, Place::Folder(_)) => "is a folder, which commits alone",
                (Place::Rest { catalog, .. }, Place::Rest { catalog: other, .. }) if catalog != other => {
                    "is in another catalog than the first table"
                }
                _ if self.pointer_of(place).is_some() => continue,
                (Place::Rest { catalog, .. }, _)
                    if !self.rest_client(catalog)?.has_endpoint(TRANSACTIONS_ENDPOINT).await? =>
                {
                    "is in a REST catalog that lists no transactions endpoint"
                }
                _ if !exists => "is new, and a REST catalog's transaction creates no table",
                _ => continue,
            };
            return Ok(Some(format!("{place} {why}")));
        }
        Ok(None)
    }

    pub fn has_ledger_catalog(&self) -> bool {
        self.catalogs.values().any(|catalog| matches!(catalog, Catalog::Ledger(_)))
    }

    pub async fn moment(&self, places: Vec<Place>) -> Result<Moment> {
        let mut by_catalog = BTreeMap::new();
        for place in places {
            let Some((catalog, name)) = self.pointer_of(&place) else { continue };
            let (_, places, names) = by_catalog.entry(&catalog.name).or_insert((catalog, vec![], vec![]));
            places.push(place);
            names.push(name);
        }
        let mut moment = Moment::default();
        for (catalog, places, names) in by_catalog.into_values() {
            moment.0.extend(places.into_iter().zip(catalog.pointers(&names).await?));
        }
        Ok(moment)
    }

    /// As [`Self::view`]. A table that `moment` has is seen as it was then.
    pub async fn view_in(
        &self,
        moment: &Moment,
        place: &Place,
        wanted: Option<Format>,
        at: &At,
    ) -> Result<Option<Arc<dyn View>>> {
        match moment.0.get(place) {
            Some(Some(pointer)) => self.iceberg_table(place)?.view_at(pointer, at).await.map(Some),
            Some(None) => Ok(None),
            None => self.view(place, wanted, at).await,
        }
    }
}
