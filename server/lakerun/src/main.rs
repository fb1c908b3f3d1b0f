//! The one binary: configuration and wiring.

mod check;
mod config;
mod service;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lakerun_client::Client;
use tracing_subscriber::EnvFilter;

use crate::config::{Config, Flags, ServeFlags};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// Writes Apache Iceberg and Delta Lake tables: many writers, one snapshot, exactly once.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The server to call, such as grpc://127.0.0.1:50051 [default: run the service in this process]
    #[arg(long, global = true, env = "LAKERUN_SERVER", value_name = "URL", help_heading = "Client options")]
    server: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Client options")]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the service
    Serve(ServeFlags),
    #[command(flatten)]
    Client(lakerun_cli::Command),
    /// Try every profile and catalog of the configuration, and say what is wrong
    Check,
}

async fn execute(Arguments { command, server, json, flags }: Arguments) -> Result<()> {
    let level = if matches!(command, Command::Serve(_)) { "warn,lakerun=info" } else { "error,lakerun::config=warn" };
    let filter = EnvFilter::try_from_env("LAKERUN_LOG").unwrap_or_else(|_| level.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    match (command, server.filter(|address| !address.is_empty())) {
        (Command::Serve(serve), _) => service::serve(Config::load(flags, serve)?).await,
        (Command::Check, _) => check::check(&Config::load(flags, <_>::default())?, json).await,
        (Command::Client(command), Some(address)) => command.execute(&Client::connect(&address).await?, json).await,
        (Command::Client(command), None) => {
            let config = Config::load(flags, <_>::default())?;
            service::in_process(config, async |client| command.execute(client, json).await).await
        }
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(execute(arguments));
        // A thread that is stuck in a dead disk must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<std::io::Error>().is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe) {
        eprintln!("error: {error:#}");
    }
    if error.is::<lakerun_cli::Interrupted>() { INTERRUPTED.into() } else { ExitCode::FAILURE }
}
