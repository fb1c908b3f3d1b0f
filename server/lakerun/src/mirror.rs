//! `lakerun mirror`: the service in this process, with one source that the command line gives.

use anyhow::{Result, bail};
use lakerun_api::pipe_definition;
use lakerun_cli::Mirror;
use lakerun_sources::{PostgresSource, Source, SourceConfigs};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::service::in_process;

pub async fn mirror(mut config: Config, command: Mirror, json: bool) -> Result<()> {
    let pipe = command.pipe();
    let source = Source::Postgres(PostgresSource::new(command.url.clone(), command.text_column.clone())?.into());
    // The configuration's own pipes and sources are its server's.
    config.pipes.clear();
    config.sources = SourceConfigs([(pipe.source.clone(), source)].into());
    if !command.forget
        && let Some((_, Err(obstacle))) = config.sources.check(&[pipe_definition(pipe)?]).await.into_iter().next()
    {
        bail!("the database cannot be mirrored: {}", obstacle.message);
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let is_bounded = command.once;
    in_process(config, async |client, server| {
        tokio::select! {
            ended = command.execute(client, json, || server.work_in_background()) => return ended,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        if is_bounded {
            bail!("it was interrupted before the tables had caught up");
        }
        eprintln!("stopping; the database keeps its WAL until the mirror runs again, or is ended with --forget");
        Ok(())
    })
    .await
}
