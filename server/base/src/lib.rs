//! What every other crate of the server needs: errors, the memory budget, the clock and secrets.

pub mod ambient;
pub mod budget;
pub mod cache;
pub mod cpu;
pub mod envelope;
pub mod error;
mod name;
pub mod progress;
pub mod secret;
pub mod stand_in;
pub mod tasks;

pub use self::error::{Error, Reason, Result};
pub use self::name::join_name;

/// Keys and values, as tables, commits, catalogs and stores have them.
pub type Properties = std::collections::BTreeMap<String, String>;
