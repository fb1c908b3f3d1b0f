//! The catalogs that lakerun keeps, as other engines use them: namespaces, tables by name, and their commits.
//!
//! It follows the Iceberg REST protocol's meanings, and knows nothing of HTTP.

mod commit;
mod namespaces;
mod service;
mod tables;

pub use lakerun_iceberg::Head;
pub use lakerun_iceberg::client::{ClientCommit, Metadata, NewTable};

pub use self::namespaces::PropertyOutcome;
pub use self::service::{Catalogs, Outcome, Refusal, TableId};
pub use self::tables::Created;
