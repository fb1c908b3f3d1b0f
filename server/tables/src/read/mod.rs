//! The one reader for both formats: a list of files in, the table's columns out, with deletes applied.

mod adapt;
pub(crate) mod bitmap;
mod bytes;
mod calendar;
mod deletes;
mod file;
mod group;
mod predicate;
mod scan;
mod split;
mod virtuals;

pub(crate) use deletes::{PATH_ID, POSITION_ID};
pub(crate) use predicate::Range;
pub use predicate::{Comparison, Predicate};
pub(crate) use scan::Pick;
pub use scan::{Batches, Scan};
pub use split::{Mark, Split};
pub(crate) use virtuals::Virtual;
