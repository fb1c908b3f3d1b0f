//! Mirrors a PostgreSQL database by logical replication.
//!
//! A table is *copied* from a snapshot, and then *follows* the stream from that snapshot's place in the WAL. The stream
//! tells nothing reliable about DDL, so the catalog is read before every commit. Whatever cannot be followed for certain
//! leads to another copy.

mod address;
mod catalog;
mod check;
mod connection;
mod copy;
mod follower;
mod mirror;
mod pgoutput;
mod record;
mod shape;
mod slot;
mod snapshot;
mod source;
mod stream;
mod tls;
mod types;
mod values;
mod verify;

pub(crate) use self::check::{check, check_definition};
pub(crate) use self::mirror::mirror;
pub(crate) use self::slot::release;
pub use self::source::PostgresSource;
