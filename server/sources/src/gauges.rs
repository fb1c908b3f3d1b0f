//! The pipes' metrics. They come from the ledger, so every replica shows the same.

use std::sync::Arc;
use std::time::Duration;

use lakerun_ledger::{Ledger, MirrorState, Pipe, PipeState, Producer, TableProgress};
use opentelemetry::KeyValue;
use parking_lot::Mutex;

const READ_EVERY: Duration = Duration::from_secs(2);
const STATES: [(PipeState, &str); 4] = [
    (PipeState::Running, "running"),
    (PipeState::Quiesced, "quiesced"),
    (PipeState::Stopped, "stopped"),
    (PipeState::Halted, "halted"),
];

type Census = Arc<Mutex<Vec<(Pipe, Vec<Producer>)>>>;
type Measure<T> = fn(&Pipe, &[Producer]) -> Option<T>;

fn tables(producers: &[Producer]) -> impl Iterator<Item = (&Producer, &TableProgress)> {
    producers.iter().flat_map(|producer| producer.progress.tables.values().map(move |table| (producer, table)))
}

fn label(pipe: &Pipe) -> KeyValue {
    KeyValue::new("pipe", pipe.definition.name.clone())
}

/// Each with its name, unit and description.
const GAUGES: [(&str, &str, &str, Measure<f64>); 6] = [
    ("lakerun.pipe.lag", "s", "The age of the oldest event that has arrived and is not committed", |_, all| {
        Some(tables(all).map(|(producer, table)| table.lag_seconds(producer.now_ms)).fold(0.0, f64::max))
    }),
    ("lakerun.pipe.halted_tables", "", "Tables of a mirror that have halted", |pipe, all| {
        let halted = tables(all).filter(|(_, table)| table.state == Some(MirrorState::Halted));
        pipe.definition.source.as_ref().map(|_| halted.count() as f64)
    }),
    ("lakerun.pipe.source_connected", "", "1 while a replica reads the pipe's source", |pipe, all| {
        pipe.definition.source.as_ref().map(|_| all.iter().any(Producer::is_reading).into())
    }),
    ("lakerun.pipe.backlog", "", "What the source has not yet sent: bytes of WAL, or records", |_, all| {
        all.iter().find_map(|producer| Some(producer.progress.source.as_ref()?.backlog as f64))
    }),
    ("lakerun.pipe.retained_wal", "By", "The WAL that the database keeps for the pipe, as last seen", |_, all| {
        all.iter().find_map(|producer| Some(producer.progress.source.as_ref()?.retained_bytes? as f64))
    }),
    ("lakerun.pipe.producers", "", "Producers that are connected", |_, all| {
        Some(all.iter().filter(|producer| producer.is_reading()).count() as f64)
    }),
];

const COUNTERS: [(&str, &str, Measure<u64>); 2] = [
    ("lakerun.pipe.events", "Events that were committed, with dead letters", |_, all| {
        Some(tables(all).map(|(_, table)| table.committed_events).sum())
    }),
    ("lakerun.pipe.dead_letters", "Bad events that went to the dead-letter table", |_, all| {
        Some(all.iter().map(|producer| producer.progress.dead_letters).sum())
    }),
];

fn each<T>(census: &Census, measure: Measure<T>, observe: impl Fn(T, &[KeyValue])) {
    for (pipe, producers) in census.lock().iter() {
        measure(pipe, producers).into_iter().for_each(|value| observe(value, &[label(pipe)]));
    }
}

fn publish(census: &Census) {
    let meter = opentelemetry::global::meter("lakerun");
    for (name, unit, help, measure) in GAUGES {
        let census = census.clone();
        let gauge = meter.f64_observable_gauge(name).with_unit(unit).with_description(help);
        gauge.with_callback(move |to| each(&census, measure, |value, labels| to.observe(value, labels))).build();
    }
    for (name, help, measure) in COUNTERS {
        let census = census.clone();
        let counter = meter.u64_observable_counter(name).with_description(help);
        counter.with_callback(move |to| each(&census, measure, |value, labels| to.observe(value, labels))).build();
    }
    let census = census.clone();
    let states = meter.u64_observable_gauge("lakerun.pipe.state").with_description("1 for the state that a pipe is in");
    let states = states.with_callback(move |to| {
        for (pipe, _) in census.lock().iter() {
            for (state, name) in STATES {
                to.observe((pipe.state == state).into(), &[label(pipe), KeyValue::new("state", name)]);
            }
        }
    });
    states.build();
}

/// Keeps them fresh for as long as it is polled. There are none while the ledger is away.
pub async fn observe(ledger: Ledger) {
    let census = Census::default();
    publish(&census);
    loop {
        let pipes = ledger.pipes_in_full().await.unwrap_or_default();
        *census.lock() = pipes;
        tokio::time::sleep(READ_EVERY).await;
    }
}
