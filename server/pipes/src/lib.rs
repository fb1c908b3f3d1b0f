//! Pipes: never-ending inputs that the server cuts into runs.
//!
//! Each table's own commits hold the position of its last event, and that alone decides what is a replay. The ledger
//! only tells a producer where it may resume, and carries operators' orders to whichever server has the connection.

mod convert;
mod dead_letters;
mod definition;
mod envelope;
mod feed;
mod lanes;
mod lease;
mod mapper;
mod mapping;
mod positions;
mod presence;
mod schedule;
mod schema_changes;
mod service;
mod sharing;
mod target;
mod writer;

pub use self::definition::UploadPolicy;
pub use self::feed::{Feed, is_permanent};
pub use self::lanes::{Gap, Offset};
pub use self::lease::Lease;
pub use self::mapping::{Destination, Mapping, target_under};
pub use self::presence::{Presence, Shutdown};
pub use self::service::{PipeStatus, Pipes};
pub use self::target::{Opening, Sealed, Target};
pub use self::writer::{MAX_TABLES, Writer};
