//! The gRPC and Flight surface: one port for `RunService`, its JSON actions, `DoPut`, health and reflection.

mod access;
mod call;
mod calls;
mod flight;
mod ipc;
mod messages;
mod put;
mod server;
mod status;

pub use access::{AccessConfig, AuthConfig, TlsConfig};
pub use calls::SavedTables;
pub use server::{Server, accept};
