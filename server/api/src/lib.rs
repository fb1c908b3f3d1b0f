//! The gRPC and Flight surface: one port for our services, their JSON actions, Flight, Flight SQL, health and reflection.

mod access;
mod call;
mod calls;
mod exchange;
mod feed;
mod flight;
mod flight_sql;
mod get;
mod ipc;
mod messages;
mod pipes;
mod put;
mod requests;
mod server;
mod status;
mod streaming;
mod tables;

pub use access::{AccessConfig, AuthConfig, TlsConfig};
pub use calls::SavedTables;
pub use server::{Server, accept};
