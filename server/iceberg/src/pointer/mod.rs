//! A catalog that is a list of pointers in a database. Each names the newest metadata file of one table.
//!
//! A commit writes its metadata file, and then swaps the pointer. Once that has landed, the table's folder gets a copy of
//! the pointer, its *receipt*. A database that has gone back, or is lost, is brought up to date from the receipts.
//! No caller is shown a version that has no receipt.

mod catalog;
mod receipts;
mod table;

pub use self::catalog::PointerCatalog;
pub(crate) use self::receipts::Receipts;
pub use self::receipts::is_receipt;
pub use self::table::PointerTable;
pub use crate::pointer_store::{Entry, Identifier, Pointer, PointerStore, Swap};

/// The version whose metadata file has this name. As in other catalogs, the names count from zero.
pub(crate) fn number_in_name(name: &str) -> Option<i64> {
    name.split_once('-')?.0.parse::<u32>().ok().map(|count| i64::from(count) + 1)
}
