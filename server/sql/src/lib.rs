//! Reads and SQL, over lake tables, staged runs and input views. This is the part of DataFusion that users reach.
//!
//! A statement sees only the tables that it names, each resolved under its caller's grants before planning. It has
//! no catalog, file format or object store of DataFusion's own through which to reach anything else.

// The compiler needs this to see that a syntax tree can go from thread to thread.
#![recursion_limit = "256"]

mod bundle;
mod changes;
mod checks;
mod columns;
mod context;
mod define;
mod describe;
mod edit;
mod engine;
mod errors;
mod execute;
mod executor;
#[doc(hidden)]
pub mod fuzz;
mod host;
mod input;
mod job;
mod key_filter;
mod lease;
mod maintain;
mod memory;
mod outbox;
mod plan;
mod provider;
mod prune;
mod query;
mod read;
mod retype;
mod rows;
mod runtime;
mod scope;
mod session;
mod shared_listing;
mod show;
mod source;
mod spill;
mod statement;
mod streaming;
mod worker;
mod write;
mod zone;

pub use crate::changes::{Changes, Since};
pub use crate::checks::{CheckedCommit, JointOptions};
pub use crate::columns::Column;
pub use crate::engine::Engine;
pub use crate::executor::Executor;
pub use crate::input::{Input, Spool, view_names};
pub use crate::read::{Read, Ticket};
pub use crate::rows::Rows;
pub use crate::scope::{DEFAULT_NAMESPACE, Scope};
pub use crate::statement::{Bindings, Description, Outcome, Parameter, Statement};
pub use crate::worker::{WORKER_ARGUMENT, serve_as_worker};
pub use crate::write::Load;
pub use crate::zone::parse_time;
