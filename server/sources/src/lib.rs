//! Rows that the server fetches or is posted: PostgreSQL, Kafka and HTTP.
//!
//! A source is a section of the configuration, and a pipe names it. So its secrets never reach the ledger.

mod config;
mod gauges;
mod kafka;
mod orders;
mod postgres;
mod posts;
mod service;

pub use self::config::{Source, SourceConfigs};
pub use self::orders::{Comparison, Digest, Order};
pub use self::postgres::PostgresSource;
pub use self::posts::{Content, Post, Posted, Posts, join_batches};
pub use self::service::Sources;
