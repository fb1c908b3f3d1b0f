//! A table's policy for compaction and expiry.

use lakerun_base::{Result, fail};
use lakerun_tables::maintain::{Packing, Report, SortKey};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub compacts: bool,
    pub target_file_bytes: Option<u64>,
    pub sort_by: Vec<SortKey>,
    pub min_files: usize,
    pub retain_seconds: Option<u64>,
    pub keep_versions: usize,
    pub interval_seconds: u32,
    /// Without it, the table's own properties can make the retention longer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overrides_table_retention: bool,
}

impl Policy {
    pub const INTERVAL_SECONDS: u32 = 300;

    /// It compacts, and deletes no version.
    pub fn compacting() -> Self {
        Self {
            compacts: true,
            target_file_bytes: None,
            sort_by: vec![],
            min_files: Packing::MIN_FILES,
            retain_seconds: None,
            keep_versions: 1,
            interval_seconds: Self::INTERVAL_SECONDS,
            overrides_table_retention: false,
        }
    }

    pub fn check(&self) -> Result<()> {
        if !self.compacts && self.retain_seconds.is_none() {
            fail!(InvalidRequest, "a policy that neither compacts nor has retain_seconds does nothing");
        }
        if self.retain_seconds.is_none() && self.keep_versions > 1 {
            fail!(InvalidRequest, "a policy's keep_versions needs retain_seconds");
        }
        Ok(())
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let packs =
            self.target_file_bytes.is_some() || !self.sort_by.is_empty() || self.min_files != Packing::MIN_FILES;
        if packs && !self.compacts {
            warnings.push(
                "target_file_bytes, sort_by and min_files have no effect in a policy that does not compact".into(),
            );
        }
        if self.overrides_table_retention && self.retain_seconds.is_none() {
            warnings.push("override_table_retention has no effect without retain_seconds".into());
        }
        warnings
    }

    pub fn packing(&self) -> Packing {
        Packing { sort_by: self.sort_by.clone(), z_order: false, min_files: Some(self.min_files) }
    }
}

#[derive(Clone, Debug)]
pub struct PolicyStatus {
    pub policy: Policy,
    /// The pipe that it comes from.
    pub pipe: Option<String>,
    /// Of the table that it was set for.
    pub uuid: String,
    pub ran_ms: Option<i64>,
    pub report: Option<Report>,
    pub error: String,
}
