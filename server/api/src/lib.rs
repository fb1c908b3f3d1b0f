//! The gRPC and Flight surface: one port for our services, their JSON actions, Flight, Flight SQL, health and reflection,
//! and the HTTP port.

mod access;
mod call;
mod calls;
mod exchange;
mod feed;
mod flight;
mod flight_sql;
mod get;
mod http2;
mod ipc;
mod maintenance;
mod messages;
mod pipes;
mod put;
mod request_limits;
mod requests;
mod server;
mod session;
mod status;
mod streaming;
mod tables;
mod tickets;
mod upload;
mod web;

pub use access::{AccessConfig, AuthConfig, TlsConfig};
pub use calls::SavedTables;
pub use pipes::definition as pipe_definition;
pub use server::Server;
pub use web::Web;
