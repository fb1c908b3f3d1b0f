//! `lakerun check`.

use std::io::Write;

use anyhow::{Result, ensure};
use lakerun_api::pipe_definition;
use serde_json::json;

use crate::config::Config;

pub async fn check(config: &Config, as_json: bool) -> Result<()> {
    let mut findings = config.lake(true, None)?.check().await;
    let pipes = config.pipes.iter().cloned().map(pipe_definition).collect::<Result<Vec<_>, _>>()?;
    findings.extend(config.sources.check(&pipes).await);
    let mut out = std::io::stdout();
    let mut listed = Vec::new();
    for (name, finding) in &findings {
        let (word, detail) =
            finding.as_ref().map_or_else(|error| ("FAILED", error.to_string()), |seen| ("ok", seen.clone()));
        match as_json {
            true => listed.push(json!({"name": name, "ok": finding.is_ok(), "detail": detail})),
            false => writeln!(out, "{word} {name}: {detail}")?,
        }
    }
    if as_json {
        writeln!(out, "{}", json!({"checks": listed}))?;
    }
    let failed = findings.iter().filter(|(_, finding)| finding.is_err()).count();
    ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
    Ok(())
}
