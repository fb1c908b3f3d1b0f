//! Change events in JSON, as the batches that a pipe takes.

mod columns;
mod connect;
mod debezium;
mod fuzz;
mod placeholder;
mod records;

pub use self::columns::{Event, Spelling, Spellings, batches, batches_by_kind};
pub use self::debezium::Debezium;
pub use self::fuzz::debezium_batches;
pub use self::placeholder::Placeholder;
pub use self::records::{Record, Records};
