//! Starts and stops the service: on a port, or inside a client command.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::OptionFuture;
use hyper_util::rt::TokioIo;
use lakerun_api::{AccessConfig, Server, Web};
use lakerun_base::budget::{Budget, MIB};
use lakerun_client::Client;
use lakerun_ledger::Ledger;
use lakerun_runs::{Resources, Runs};
use lakerun_sql::Executor;
use prometheus::TextEncoder;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::Endpoint;

use crate::config::Config;
use crate::telemetry::Telemetry;

/// For a commit that a command leaves behind.
const IN_PROCESS_GRACE: Duration = Duration::from_secs(10);

/// `any_path` is for a user's own process, which can reach no more than the user can.
async fn start(config: &Config, access: AccessConfig, any_path: bool) -> Result<Server> {
    // Each stream has a socket, a spill file and open Parquet files.
    let most = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }) {
        tracing::warn!(%error, "the limit on open files stays as it was");
    }
    let ledger = config.ledger_url()?;
    let spill = config.spill_dir()?;
    let ledger = Ledger::open(&ledger).await?;
    let lake = config.lake(any_path, Some(&ledger))?;
    let resources =
        Resources { budget: Budget::new(config.memory), limits: config.limits.clone(), spill_folder: spill };
    let executor = Executor::new(resources.clone())?;
    let runs = Runs::new(ledger, lake, executor.as_sql(), resources);
    // A command that is run without the server's configuration must not take the server's pipes away from it.
    let pipes = Some(config.pipes.clone()).filter(|pipes| !any_path || !pipes.is_empty());
    Ok(Server::start(runs, executor, config.tables.clone(), pipes, config.sources.clone(), access).await?)
}

async fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

/// The access of a private server, whose token is the first line of standard input.
fn owner_only() -> Result<AccessConfig> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).context("cannot read the token from standard input")?;
    Ok(AccessConfig { owner_token: Some(line.trim().into()), ..AccessConfig::default() })
}

/// The system closes a private server's standard input when its owner ends, even by SIGKILL.
async fn owner_left(config: &Config) {
    if !config.private {
        return std::future::pending().await;
    }
    let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await;
}

pub async fn serve(config: Config) -> Result<()> {
    let access = if config.private { owner_only()? } else { config.access.clone() };
    let mut abandoned = std::pin::pin!(owner_left(&config));
    let telemetry = Telemetry::start(config.log_format)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut signalled = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let addresses = tokio::net::lookup_host(&config.listen).await;
    let mut addresses = addresses.with_context(|| format!("cannot listen on {}", config.listen))?;
    ensure!(
        access.authenticates() || config.allow_unauthenticated || addresses.all(|at| at.ip().is_loopback()),
        "{} is beyond loopback, and anyone there could write: set up [auth] or pass --allow-unauthenticated",
        config.listen
    );
    let listener = bind(&config.listen).await?;
    let http = OptionFuture::from(config.http_listen.as_deref().map(bind)).await.transpose()?;
    let server = tokio::select! {
        server = start(&config, access, config.private) => server?,
        () = &mut abandoned => return Ok(()),
        () = signalled() => return Ok(()),
    };
    server.work_in_background();
    println!("listening on {}", listener.local_addr()?);
    if let Some(http) = http {
        println!("http listening on {}", http.local_addr()?);
        let registry = telemetry.registry.clone();
        let allow_unauthenticated = config.allow_unauthenticated;
        let metrics =
            move || TextEncoder::new().encode_to_string(&registry.gather()).map_err(|error| error.to_string());
        tokio::spawn(Web { server: server.clone(), metrics: Arc::new(metrics), allow_unauthenticated }.listen(http));
    }
    tokio::select! {
        () = server.listen(listener) => {}
        () = &mut abandoned => {}
        () = signalled() => {}
    }
    tracing::info!("stopping");
    server.stop(async { drop(tokio::time::timeout(config.grace, signalled()).await) }).await;
    telemetry.flush().await;
    Ok(())
}

/// Opens no port, so no other user of the machine can reach the service.
pub async fn in_process(config: Config, command: impl AsyncFnOnce(&Client, &Server) -> Result<()>) -> Result<()> {
    let server = start(&config, AccessConfig::default(), true).await?;
    let serving = server.clone();
    let connect = tower::service_fn(move |_| {
        let (ours, theirs) = tokio::io::duplex(MIB);
        tokio::spawn(serving.clone().serve(theirs));
        std::future::ready(Ok::<_, std::io::Error>(TokioIo::new(ours)))
    });
    let client = Client::over(Endpoint::from_static("http://in-process").connect_with_connector(connect).await?);
    let outcome = command(&client, &server).await;
    drop(client);
    server.stop(tokio::time::sleep(IN_PROCESS_GRACE)).await;
    outcome
}
