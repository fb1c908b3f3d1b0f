//! A table's metadata file, and the updates that make its next version.
//!
//! The `iceberg` crate's `TableMetadata` cannot stand for the file: it drops the keys that it does not know, and
//! refuses tables that Iceberg's Java library writes. So [`Metadata`] holds the file, and a commit has three steps:
//!
//! 1. `outline` makes a `TableMetadata` of the ids, counters and snapshots that bear on the commit.
//! 2. The crate's `TableMetadataBuilder` applies the commit's `TableUpdate`s to that, or refuses them.
//! 3. `apply` copies the result into the file, in which everything else stays as it was.

mod apply;
mod client_updates;
mod definitions;
mod document;
mod entries;
mod outline;
mod requirements;
mod updates;

pub use self::client_updates::ClientUpdate;
pub use self::document::{Metadata, uuid_in};
pub use self::entries::Snapshot;
pub use self::requirements::check_requirement;
pub use self::updates::Updates;
