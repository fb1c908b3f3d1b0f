//! JSON, CSV and Avro as Arrow, for the command line and the server alike. Nothing here reads a file or a socket.

pub mod avro;
pub mod body;
pub mod events;
pub mod json;
pub mod shape;
pub mod variants;
