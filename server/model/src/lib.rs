//! A table in terms that both formats share, and the seam behind which each format lives.
//!
//! Rows never enter a format. It loads metadata, lists files and tries commits, through the traits in [`table`],
//! [`view`] and [`versions`]. What else differs between formats is a [`format::Capabilities`].

pub mod arrays;
pub mod change;
pub mod conform;
mod conform_error;
pub mod datum;
pub mod evolve;
pub mod extension;
pub mod format;
pub mod history;
pub mod layout;
pub mod nan;
pub mod order;
pub mod partition;
pub mod predicate;
pub mod recent;
pub mod redefinition;
pub mod schema;
pub mod size;
pub mod spelling;
pub mod table;
pub mod totals;
pub mod transform;
pub mod variant;
pub mod vectors;
pub mod versions;
pub mod view;
