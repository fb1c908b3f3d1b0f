//! The one writer for both formats: conform, check, partition, encode, stage.

mod conform;
mod encode;
mod file;
mod part;
mod route;
mod rules;
mod settings;
mod size;
mod spill;
mod writer;

use async_trait::async_trait;

pub use conform::Conversion;
pub(crate) use conform::{convert, parse_datum};
pub(crate) use rules::check_rules;
pub use settings::{FileOptions, Settings};
pub use size::pieces;
pub use writer::{Destination, Limits, RowWriter};

use crate::Result;
use crate::layout::Layout;

/// Refuses a schema whose streams could never fit the table.
pub fn check_fits(sent: &arrow::datatypes::Schema, layout: &Layout, conversion: &Conversion) -> Result<()> {
    let (planner, rules) = (conform::Planner { format: layout.format, conversion }, rules::Rules::compile(layout)?);
    planner.members(sent.fields(), &layout.fields, "", &rules.generated_columns()).map(drop)
}

/// Learns of each file before its first byte is written, so that clean-up knows every leftover.
#[async_trait]
pub trait FileRegister: Send + Sync {
    async fn record(&self, uris: Vec<String>) -> Result<()>;
}
