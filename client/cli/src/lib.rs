//! The client commands. They speak only the public protocol, whether the service is remote or in this process.

mod catalog;
mod connection;
mod exit;
mod input;
mod maintain;
mod options;
mod output;
mod pipe;
mod print;
mod read;
mod run;
mod sql;
mod table;
mod unused;
mod variants;
mod write;

use lakerun_client::Client;

pub use crate::connection::Connection;
pub use crate::exit::exit_status;
pub use crate::options::absolute;
pub use crate::pipe::Mirror;
use crate::print::Printer;
pub use crate::unused::warn_of_unused_flags;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Load files into a table in one commit, or into one stream of an open run
    Write(Box<write::Write>),
    /// Begin, commit, abort and inspect runs
    #[command(subcommand)]
    Run(run::RunCommand),
    /// Print a table's rows, or save them to a file
    Read(Box<read::Read>),
    /// Run one SQL statement over tables and files
    Sql(Box<sql::Sql>),
    /// List, describe, import into, compact, clean up and restore tables
    #[command(subcommand)]
    Table(Box<table::TableCommand>),
    /// Define, watch and feed pipes, which keep tables in step with a stream of events
    #[command(subcommand)]
    Pipe(pipe::PipeCommand),
    /// Look after a catalog that lakerun keeps
    #[command(subcommand)]
    Catalog(catalog::CatalogCommand),
}

impl Command {
    pub async fn execute(self, client: &Client, json: bool) -> anyhow::Result<()> {
        match self {
            Self::Write(write) => write.execute(client, Printer { json }).await,
            Self::Read(read) => read.execute(client, json).await,
            Self::Sql(sql) => sql.execute(client, json).await,
            Self::Table(table) => table.execute(client, Printer { json }).await,
            Self::Pipe(pipe) => pipe.execute(client, Printer { json }).await,
            Self::Catalog(catalog) => catalog.execute(client, Printer { json }).await,
            Self::Run(run) => run.execute(client, Printer { json }).await,
        }
    }
}
