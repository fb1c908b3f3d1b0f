//! The promises, checked against what really happened.

use std::collections::{BTreeMap, BTreeSet};

use super::job::{Told, rows_of};
use super::truth::Truth;
use crate::{Mode, Run, RunState};

impl Truth {
    pub fn check_landed(&self, id: &str, version: Option<i64>) {
        let landed = self.commits().iter().any(|commit| commit.run_id == id && Some(commit.version) == version);
        self.world.require(landed, format_args!("an acknowledged run is not in the table: {id} as {version:?}"));
    }

    /// Each commit is one whole run, which changed the table just as its mode says.
    pub fn check_history(&self, journal: &BTreeMap<String, Told>) {
        let (mut rows, mut seen, mut sequence) = (BTreeSet::new(), BTreeSet::new(), None);
        for (index, commit) in self.commits().into_iter().enumerate() {
            let (id, told) = (&commit.run_id, &journal[&commit.run_id]);
            let require = |holds, what: &str| self.world.require(holds, format_args!("{what}: {id}"));
            require(seen.insert(id.clone()), "a run has landed twice");
            require(!told.left_no_trace, "an aborted or skipped run is in the table");
            match told.mode {
                Mode::Append => {}
                Mode::Overwrite => {
                    require(told.began_after == index, "an overwrite has replaced rows that came after it began");
                    rows.clear();
                }
                _ => require(index == 0, "a run that may only create the table has changed it"),
            }
            if let Some(number) = told.request.sequence.as_ref().map(|sequence| sequence.number) {
                require(
                    sequence.replace(number) < Some(number),
                    "a sequence number has landed after itself or a later one",
                );
            }
            for stream in (0..told.streams).map(|stream| stream.to_string()) {
                let listed = told.request.receipts.iter().find(|receipt| receipt.stream == stream);
                // A later attempt may have been sealed without its writer hearing of it.
                let latest = told.receipts.iter().filter(|receipt| receipt.stream == stream).map(|r| r.attempt).max();
                let mut allowed = listed.map_or(latest.unwrap_or(1)..=99, |receipt| receipt.attempt..=receipt.attempt);
                let counted = allowed.find(|attempt| commit.rows.contains(&rows_of(id, &stream, *attempt)[0]));
                rows.extend(rows_of(id, &stream, counted.unwrap_or(0)));
            }
            require(rows == commit.rows, "a commit has lost rows, or has those of the wrong attempt");
            rows = commit.rows;
        }
    }

    pub fn check_ended(&self, run: &Run) {
        let landed = self.commits().iter().any(|commit| commit.run_id == run.id);
        match run.state {
            RunState::Committed if !run.skipped => self.check_landed(&run.id, run.version),
            RunState::Committed | RunState::Aborted => {
                self.world.require(!landed, format_args!("an aborted or skipped run is in the table: {}", run.id));
            }
            state => self.world.require(false, format_args!("a run stays {state:?}: {}: {}", run.id, run.error)),
        }
    }

    /// `undecided` are the runs that landed by a try that can no longer be told, whose manifests are all kept.
    pub fn check_no_litter(&self, undecided: &[String]) {
        let committed: BTreeSet<_> = self.commits().into_iter().flat_map(|commit| commit.files).collect();
        for key in self.keys().into_iter().filter(|key| !committed.contains(key)) {
            let is_log = key.contains("/_delta_log/") || key.contains("/metadata/v") || key.contains("_lakerun-probe-");
            let is_in_doubt = key.ends_with(".avro") && undecided.iter().any(|id| key.contains(id));
            self.world.require(is_log || is_in_doubt, format_args!("a dead file is left: {key}"));
        }
    }
}
