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
mod trial;
mod writer;

use async_trait::async_trait;

pub use conform::Conversion;
pub(crate) use conform::{convert, parse_datum};
pub(crate) use rules::check_rules;
pub use settings::{FileOptions, Settings};
pub(crate) use size::of_batch as bytes_of;
pub use size::pieces;
pub(crate) use spill::{Segment, Spill};
pub use trial::Trial;
pub use writer::{Destination, Limits, RowWriter};

use crate::Result;

/// Learns of each file before its first byte is written, so that clean-up knows every leftover.
#[async_trait]
pub trait FileRegister: Send + Sync {
    async fn record(&self, uris: Vec<String>) -> Result<()>;
}
