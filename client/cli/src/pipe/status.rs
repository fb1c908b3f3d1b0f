//! A pipe's status, for people.

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use lakerun_client::{MirrorState, PipeState, PipeStatus, PipeTable, Producer, VerifiedTable, VerifyPipeResponse};
use lakerun_proto::json::enum_name;

use crate::maintain;
use crate::print::{Printer, facts, titled, warn};

pub fn shown(position: Option<i64>) -> String {
    position.map_or("none".into(), |position| position.to_string())
}

fn mirrored_tables(tables: &[PipeTable]) -> String {
    let row = |it: &PipeTable| {
        let note = if it.error.is_empty() && it.state() == MirrorState::Copying { &it.copy_reason } else { &it.error };
        let [copied, committed, waiting] =
            [it.copied_rows, it.committed_events, it.waiting_events].map(|it| it.to_string());
        [
            it.name.clone(),
            enum_name(it.state()),
            copied,
            committed,
            waiting,
            format!("{:.1}s", it.lag_seconds),
            note.clone(),
        ]
    };
    titled(["TABLE", "STATE", "COPIED", "COMMITTED", "WAITING", "LAG", "NOTE"], tables.iter().map(row))
}

fn fed_tables(tables: &[PipeTable]) -> String {
    let row = |it: &PipeTable| {
        let [committed, waiting] = [it.committed_events, it.waiting_events].map(|count| count.to_string());
        [it.name.clone(), shown(it.position), committed, waiting, format!("{:.1}s", it.lag_seconds), it.error.clone()]
    };
    titled(["TABLE", "POSITION", "COMMITTED", "WAITING", "LAG", "ERROR"], tables.iter().map(row))
}

fn producer(producer: &Producer) -> String {
    let count = |count: u64| if count == 0 { String::new() } else { count.to_string() };
    let is_mirror = producer.retained_wal_bytes.is_some();
    let lanes = producer.lanes.iter().map(|(lane, offset)| format!("{lane} at {offset}"));
    let head = facts(&[
        ("producer", producer.name.clone()),
        ("connected", if producer.connected { "yes".into() } else { format!("not since {}", producer.seen_at) }),
        (
            "position",
            if producer.lanes.is_empty() { shown(producer.position) } else { Vec::from_iter(lanes).join(", ") },
        ),
        ("backlog", if is_mirror { HumanBytes(producer.backlog).to_string() } else { count(producer.backlog) }),
        ("retained WAL", producer.retained_wal_bytes.map(|bytes| HumanBytes(bytes).to_string()).unwrap_or_default()),
        ("ignored events", count(producer.ignored_events)),
        ("replayed events", count(producer.replayed_events)),
        ("dead letters", count(producer.dead_letters)),
        ("last error", producer.error.clone()),
    ]);
    format!("\n{head}{}", if is_mirror { mirrored_tables(&producer.tables) } else { fed_tables(&producer.tables) })
}

pub fn details(status: &PipeStatus) -> String {
    let pipe = status.pipe.clone().unwrap_or_default();
    let name = &pipe.name;
    let is_mirror = status.producers.iter().any(|producer| producer.retained_wal_bytes.is_some());
    let next_step = match status.state() {
        PipeState::Halted if is_mirror => format!("lakerun pipe recopy {name}"),
        PipeState::Halted => {
            format!("mend the cause, and run `lakerun pipe resume {name}`; with --skip, it gives the event up")
        }
        PipeState::Quiesced | PipeState::Stopped => format!("lakerun pipe resume {name}"),
        _ => String::new(),
    };
    let head = facts(&[
        ("pipe", name.clone()),
        ("state", enum_name(status.state())),
        ("error", status.error.clone()),
        ("to go on", next_step),
        ("source", pipe.source.clone()),
        ("mode", enum_name(pipe.mode())),
        ("mapping", pipe.mapping),
        ("upload policy", pipe.upload_policy),
        ("maintenance", pipe.maintenance.as_ref().map(maintain::policy).unwrap_or_default()),
    ]);
    head + &status.producers.iter().map(producer).collect::<String>()
}

/// Fails if a table has not caught up, because it has halted.
pub fn show_synced(status: &PipeStatus, out: Printer) -> Result<()> {
    warn(&status.warnings);
    out.show(status, details)?;
    let tables = status.producers.iter().flat_map(|producer| &producer.tables);
    let halted = tables.filter(|table| table.state() == MirrorState::Halted).count();
    ensure!(halted == 0, "{halted} of the tables have halted");
    Ok(())
}

/// Fails unless all are equal.
pub fn show_verified(verified: &VerifyPipeResponse, out: Printer) -> Result<()> {
    let row = |it: &VerifiedTable| {
        let verdict = match (it.equal, it.error.as_str()) {
            (true, _) => "equal".into(),
            (false, "") => "DIFFERENT".into(),
            (false, error) => format!("not compared: {error}"),
        };
        [it.name.clone(), it.source_rows.to_string(), it.rows.to_string(), verdict]
    };
    out.show(verified, |it| titled(["TABLE", "SOURCE ROWS", "ROWS", "RESULT"], it.tables.iter().map(row)))?;
    let others = verified.tables.iter().filter(|table| !table.equal).count();
    ensure!(others == 0, "{others} of the tables differ or were not compared; `lakerun pipe recopy` copies one again");
    Ok(())
}
