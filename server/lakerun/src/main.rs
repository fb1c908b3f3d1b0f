//! The one binary: configuration and wiring.

mod allocator;
mod check;
mod config;
mod mirror;
mod service;
mod telemetry;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use lakerun_base::budget::MIB;
use lakerun_cli::Connection;

use crate::config::{Config, Flags, ServeFlags};

/// Types and a table's rules are walked by recursion, to the depths that their limits allow.
const STACK_BYTES: usize = 16 * MIB;

/// Writes Apache Iceberg and Delta Lake tables: many writers, one snapshot, exactly once.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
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
    /// Keep a PostgreSQL database's tables in the lake: copy them, and then follow their changes
    Mirror(Box<lakerun_cli::Mirror>),
    /// Try every profile, catalog and source of the configuration, and say what is wrong
    Check,
    /// Print a script that makes a shell complete commands and flags
    Completions { shell: clap_complete::Shell },
}

async fn execute(Arguments { command, connection, json, flags }: Arguments) -> Result<()> {
    if !matches!(command, Command::Serve(_)) {
        telemetry::log_for_command();
    }
    match (command, connection.server()) {
        (Command::Serve(serve), _) => service::serve(Config::load(flags, serve)?).await,
        (Command::Completions { shell }, _) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lakerun", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        (Command::Mirror(command), _) => mirror::mirror(Config::load(flags, Default::default())?, *command, json).await,
        (Command::Check, _) => check::check(&Config::load(flags, Default::default())?, json).await,
        (Command::Client(command), Some(address)) => command.execute(&connection.open(address).await?, json).await,
        (Command::Client(command), None) => {
            let config = Config::load(flags, Default::default())?;
            service::in_process(config, async |client, _| command.execute(client, json).await).await
        }
    }
}

fn run() -> Result<()> {
    if let [_, first, spill_folder] = &std::env::args_os().collect::<Vec<_>>()[..]
        && first == lakerun_sql::WORKER_ARGUMENT
    {
        return Ok(lakerun_sql::serve_as_worker(spill_folder.into())?);
    }
    let matches = Arguments::command().get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if matches!(arguments.command, Command::Serve(_) | Command::Mirror(_))
        && let Err(error) = allocator::limit_arenas()
    {
        eprintln!("warning: set MALLOC_ARENA_MAX=2, or the server may hold much more than --memory: {error}");
    }
    lakerun_cli::warn_of_unused_flags(&matches, arguments.connection.server().is_some());
    rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build_global()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(STACK_BYTES).build()?;
    let outcome = runtime.block_on(execute(arguments));
    // A thread that is stuck in a dead disk must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

fn main() -> ExitCode {
    // `deltalake` links a second provider, and with two rustls picks neither. This fails only if one is already set.
    #[expect(deprecated, reason = "every TLS user in the binary is on ring")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    let Err(error) = run() else { return ExitCode::SUCCESS };
    if error.downcast_ref::<std::io::Error>().is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe) {
        eprintln!("error: {error:#}");
    }
    lakerun_cli::exit_status(&error).into()
}
