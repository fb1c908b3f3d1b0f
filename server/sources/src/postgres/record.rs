//! What a mirror keeps in the ledger. How far each table has come is in the table itself.

use std::collections::BTreeMap;

use lakerun_base::Result;
use lakerun_base::ambient::random;
use lakerun_lake::Place;
use lakerun_runs::Runs;
use serde::{Deserialize, Serialize};

use super::shape::{Earlier, Publication, Shape};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Also the lane of the tables' positions, which mean nothing under another slot.
    pub slot: String,
    pub has_made_slot: bool,
    /// Every table that follows has all transactions before this. The slot is told only once this is saved.
    pub acknowledged: u64,
    /// By their names in the lake.
    pub tables: BTreeMap<String, Entry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub source: String,
    pub phase: Phase,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// It needs a copy, for this reason.
    Wanted(String),
    Following(Followed),
    /// Its copy has failed. It is tried again once its shape changes, or an operator asks.
    Halted {
        why: String,
        shape: Shape,
    },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Followed {
    pub shape: Shape,
    pub earlier: Vec<Earlier>,
    /// As [`super::catalog::Listed::membership_of`] gave it for the copy.
    pub membership: u32,
    /// As counted before the copy.
    pub unsent_changes: i64,
    /// The table has come at least this far, unless someone has taken it back.
    pub position: u64,
    /// Of the mirror's last two commits. A restore may have come between the last and the look before it.
    pub versions: Vec<i64>,
}

impl Followed {
    pub fn note_version(&mut self, version: Option<i64>) {
        self.versions = self.versions.last().copied().into_iter().chain(version).collect();
    }

    /// Whether a restore has taken one of those commits back.
    pub async fn is_undone(&self, runs: &Runs, place: &Place) -> Result<bool> {
        let Some(first) = self.versions.first() else { return Ok(false) };
        let Some(table) = runs.lake().detect(place, None).await? else { return Ok(true) };
        let undone = table.undone_since(*first).await?;
        Ok(self.versions.iter().any(|version| undone.get(version) == Some(&true)))
    }
}

impl Record {
    pub fn new(pipe: &str) -> Self {
        let stem: String = pipe.to_lowercase().replace('-', "_").chars().take(24).collect();
        let slot = format!("lakerun_{stem}_{:08x}", random() as u32);
        Self { slot, has_made_slot: false, acknowledged: 0, tables: BTreeMap::new() }
    }

    pub fn publication(&self, publication: Publication) -> String {
        match publication {
            Publication::Changes => self.slot.clone(),
            Publication::Inserts => format!("{}_inserts", self.slot),
        }
    }

    pub fn publications(&self) -> [String; 2] {
        [Publication::Changes, Publication::Inserts].map(|publication| self.publication(publication))
    }

    pub fn followed(&self, table: &str) -> Option<&Followed> {
        match &self.tables.get(table)?.phase {
            Phase::Following(followed) => Some(followed),
            _ => None,
        }
    }

    pub fn want_all(&mut self, why: &str) {
        self.tables.values_mut().for_each(|entry| entry.phase = Phase::Wanted(why.into()));
    }
}
