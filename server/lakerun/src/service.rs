//! Starts and stops the service: on a port, or inside a client command.

use std::time::Duration;

use anyhow::{Context, Result};
use hyper_util::rt::TokioIo;
use lakerun_api::Server;
use lakerun_client::Client;
use lakerun_runs::{Ledger, Runs};
use lakerun_tables::budget::{Budget, MIB};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Endpoint;

use crate::config::Config;

const GRACE: Duration = Duration::from_secs(10);

/// `any_path` is for a user's own process, which can reach no more than the user can.
async fn start(config: &Config, any_path: bool) -> Result<Server> {
    // Each stream has a socket, a spill file and open Parquet files.
    let most = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }) {
        tracing::warn!(%error, "the limit on open files stays as it was");
    }
    let (lake, ledger) = (config.lake(any_path)?, config.ledger_url()?);
    let spill = config.spill_dir()?;
    let runs = Runs::new(Ledger::open(&ledger).await?, lake, Budget::new(config.memory), config.limits.clone(), spill);
    Ok(Server::start(runs, config.tables.clone()).await?)
}

pub async fn serve(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener =
        TcpListener::bind(&config.listen).await.with_context(|| format!("cannot listen on {}", config.listen))?;
    let server = start(&config, false).await?;
    println!("listening on {}", listener.local_addr()?);
    tokio::select! {
        () = server.listen(listener) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    server.stop(GRACE).await;
    Ok(())
}

/// Opens no port, so no other user of the machine can reach the service.
pub async fn in_process(config: Config, command: impl AsyncFnOnce(&Client) -> Result<()>) -> Result<()> {
    let server = start(&config, true).await?;
    let serving = server.clone();
    let connect = tower::service_fn(move |_| {
        let (ours, theirs) = tokio::io::duplex(MIB);
        tokio::spawn(serving.clone().serve(theirs));
        std::future::ready(Ok::<_, std::io::Error>(TokioIo::new(ours)))
    });
    let client = Client::over(Endpoint::from_static("http://in-process").connect_with_connector(connect).await?);
    let outcome = command(&client).await;
    drop(client);
    server.stop(GRACE).await;
    outcome
}
