//! Finds tables, by path or by name in a catalog. This is the only crate that detects or constructs a format.

mod browse;
mod detect;
mod foreign_files;
mod lake;
mod locate;
mod name;
mod namespaces;
mod neighbours;
mod own_folders;
mod place;
mod probe;
mod properties;
mod recovery;
mod remove;
mod together;
mod unity;

pub use self::browse::Listed;
pub use self::detect::check_one_history;
pub use self::detect::is_metadata_folder;
pub use self::foreign_files::FoundFile;
pub use self::lake::{Lake, LakeConfig};
pub use self::name::split_namespace;
pub use self::namespaces::{Namespace, with_changes};
pub use self::neighbours::OutsideFolder;
pub use self::own_folders::OwnFolders;
pub use self::place::Place;
pub use self::properties::{warning_for_existing_table, warnings_for_new_columns, warnings_for_new_table};
pub use self::recovery::Recovered;
pub use self::remove::{Dropped, TableDrop};
pub use self::together::Moment;
pub use lakerun_iceberg::pointer::{Identifier, Pointer, PointerStore, Swap};
