//! Apache Iceberg: metadata only. A table's newest metadata is found in its folder, through a REST catalog, or by a pointer.

mod alter;
mod base;
mod catalog;
pub mod client;
mod commit;
mod deletes;
mod evolution;
mod expiry;
#[cfg(test)]
mod fixtures;
mod folder;
mod folder_files;
mod history;
mod layout;
mod manifest_rewrite;
mod metadata_commit;
mod name_mapping;
mod old_files;
pub mod pointer;
mod pointer_store;
mod properties;
mod puffin;
mod reachable;
mod references;
pub mod rest;
mod retention;
mod rollback;
mod snapshot;
mod state;
mod summary;
mod table;
#[cfg(test)]
mod tests;
mod versions;
mod view;

pub use self::catalog::Head;
pub use self::folder::Folder;
pub use self::folder_files::{MARKER, is_metadata_file, is_of_catalog};
pub use self::properties::{owns_property, property_problem};
pub use self::table::IcebergTable;
pub use crate::layout::column_problem;
