use lakerun_base::Reason;
use lakerun_lake::Place;
use lakerun_ledger::{
    Ending, Found, Frozen, Limits, Mode, Run, RunOptions, RunState, Spec, TableName, Task, Totals, TryRecord, TryState,
};
use lakerun_model::change::{Follows, Removal, Sequence};
use lakerun_model::datum::Datum;
use lakerun_model::format::Format;
use lakerun_model::history::{Base, Touched, Trace};
use lakerun_model::layout::{Layout, StagedFile};
use lakerun_model::table::{Sent, TryFiles};
use lakerun_tables::maintain::Packing;
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::Span;

use super::conflict::{Verdict, by_mode, check_same_shape, is_replay, would_replace};
use super::decide::{
    AfterFailure, AfterLedger, AfterReview, Purpose, RetryBudget, TryOutcome, after_failure, after_ledger,
    after_review, is_plain_append, is_too_old, try_outcome, waits_for_caller,
};
use crate::queue::{Append, Queue, TryLimits, Waiting};
use crate::reading::{LastTry, Reading};

const NOW_MS: i64 = 100_000;

fn layout(last_field_id: i32) -> Layout {
    let layout = json!({
        "format": "iceberg", "uuid": "u", "location": "/t", "data_location": "/t/data", "fields": [], "mapped": true,
        "last_field_id": last_field_id, "widening": true, "spec_id": 0, "partitioning": [], "rules": [], "properties": {},
    });
    serde_json::from_value(layout).unwrap()
}

fn frozen_run(mode: Mode) -> Run {
    let spec = Spec {
        table: TableName::Path("/t".into()),
        place: Place::Folder("/t".into()),
        format: Format::Iceberg,
        options: RunOptions { mode, ..RunOptions::default() },
        found: Some(Found { base: Base::new("", &json!({})), layout: layout(1) }),
        last_fixed_id: None,
        warnings: vec![],
        recovered: false,
        joint: None,
    };
    Run {
        id: "r".into(),
        state: RunState::Committing,
        spec,
        own_layout: None,
        sequence: None,
        version: None,
        skipped: false,
        error: String::new(),
        totals: Totals::default(),
        merged: None,
        report: None,
        reopenings: 0,
        stream_count: 0,
        named_files: 0,
        created_ms: 0,
        lease_ms: 1,
        expires_ms: 1,
        deadline_ms: NOW_MS + 1,
        finished_ms: None,
        now_ms: NOW_MS,
    }
}

fn append_with(tries: &[TryState]) -> Reading {
    let record =
        |(number, state): (i64, &TryState)| TryRecord { number, state: *state, base: None, files: TryFiles::default() };
    Reading { run: frozen_run(Mode::Append), tries: (1..).zip(tries).map(record).collect() }
}

fn last(sent: Sent) -> LastTry {
    LastTry { number: 1, tag: Some("tag".into()), sent }
}

fn file_in(partition: i64) -> StagedFile {
    let partition = vec![Some(Datum::Int(partition))];
    StagedFile { uri: "f".into(), bytes: 1, rows: 1, partition, ..StagedFile::default() }
}

#[test]
fn only_a_catalogs_word_ends_a_run_without_a_look_at_the_table() {
    let reading = append_with(&[TryState::Live]);
    let next = |sent| after_ledger(&reading, &Frozen::of(&reading.run), Purpose::Commit, Some(&last(sent)));
    assert_eq!(next(Sent::Landed(7)), AfterLedger::End(Ending::Landed { version: Some(7), mark: Some("tag".into()) }));
    assert_eq!(next(Sent::Accepted), AfterLedger::ReadTable);
    assert_eq!(next(Sent::Refused(Reason::AccessDenied.because("no"))), AfterLedger::ReadTable);
}

#[test]
fn a_run_that_was_reopened_and_frozen_again_is_left_alone() {
    let mut reading = append_with(&[]);
    let frozen = Frozen::of(&reading.run);
    reading.run.reopenings += 1;
    assert_eq!(after_ledger(&reading, &frozen, Purpose::Commit, None), AfterLedger::Leave);
}

#[test]
fn the_reaper_leaves_a_refused_run_to_its_caller_and_aborts_a_refused_task() {
    let mut reading = append_with(&[TryState::Dead]);
    reading.run.error = "refused".into();
    let next = |reading: &Reading, purpose| after_review(purpose, waits_for_caller(reading, purpose));
    assert_eq!(next(&reading, Purpose::Recover), AfterReview::WaitForCaller);
    assert_eq!(next(&reading, Purpose::Commit), AfterReview::TryAgain);
    assert_eq!(next(&reading, Purpose::Inspect), AfterReview::Leave);

    reading.run.spec.options.mode = Mode::Task(Task::Compact { packing: Packing::default(), filter: None });
    let frozen = Frozen::of(&reading.run);
    assert_eq!(after_ledger(&reading, &frozen, Purpose::Recover, None), AfterLedger::AbortTask);
    reading.tries[0].state = TryState::Live;
    assert_eq!(after_ledger(&reading, &frozen, Purpose::Recover, None), AfterLedger::ReadTable);
}

#[test]
fn age_never_aborts_a_run_that_may_land() {
    for (state, expected) in [(TryState::Live, false), (TryState::Dead, true)] {
        let mut reading = append_with(&[state]);
        assert!(!is_too_old(&reading));
        reading.run.deadline_ms = NOW_MS;
        assert_eq!(is_too_old(&reading), expected);
    }
}

#[test]
fn the_table_outranks_the_answer_to_a_try() {
    let landed = TryOutcome::Landed(Ending::Landed { version: Some(3), mark: None });
    for sent in [Sent::Overtaken, Sent::Refused(Reason::AccessDenied.because("no"))] {
        assert_eq!(try_outcome(Trace::Landed { version: 3, mark: None }, Some(&sent)), landed);
    }
    assert_eq!(try_outcome(Trace::Pending, Some(&Sent::Overtaken)), TryOutcome::Dead);
    assert_eq!(try_outcome(Trace::Pending, None), TryOutcome::Pending);
}

#[test]
fn a_stranded_entry_is_dead_only_to_the_server_that_has_just_written_it() {
    assert_eq!(try_outcome(Trace::Stranded, Some(&Sent::Accepted)), TryOutcome::Dead);
    assert_eq!(try_outcome(Trace::Stranded, None), TryOutcome::Unknown);
    assert_eq!(try_outcome(Trace::Unknown, Some(&Sent::Accepted)), TryOutcome::Unknown);
}

#[test]
fn a_lasting_refusal_ends_the_tries_at_once_and_an_outage_after_some() {
    let limits = &Limits { commit_tries: 3, ..Limits::default() };
    let refused = |reason: Reason| Some(Sent::Refused(reason.because("no")));
    let mut budget = RetryBudget::default();
    assert_eq!(budget.spend(refused(Reason::AccessDenied), limits).unwrap_err().reason, Reason::AccessDenied);
    assert!(budget.spend(refused(Reason::Unavailable), limits).is_ok());
    budget.transient_failures = 4;
    assert_eq!(budget.spend(refused(Reason::Unavailable), limits).unwrap_err().message, "no");
    assert!(budget.spend(Some(Sent::Overtaken), limits).unwrap_err().message.contains("limits.commit_tries"));
}

#[test]
fn a_failure_says_unknown_whenever_a_try_may_land() {
    let fail = |tries: &[TryState], reason: Reason, purpose| {
        let (error, next) = after_failure(reason.because("why"), &append_with(tries), purpose, None);
        (error.reason, next)
    };
    let soon_ms = NOW_MS + NOW_MS / 10;
    let noted = || AfterFailure::NoteError(soon_ms);
    assert_eq!(fail(&[TryState::Live], Reason::BadValue, Purpose::Commit), (Reason::OutcomeUnknown, noted()));
    assert_eq!(fail(&[TryState::Live], Reason::Unavailable, Purpose::Recover), (Reason::OutcomeUnknown, noted()));
    assert_eq!(fail(&[TryState::Dead], Reason::BadValue, Purpose::Commit), (Reason::BadValue, noted()));
    assert_eq!(fail(&[], Reason::BadValue, Purpose::Commit), (Reason::BadValue, AfterFailure::Reopen));
    assert_eq!(fail(&[], Reason::Unavailable, Purpose::Recover), (Reason::Unavailable, AfterFailure::RetryAt(soon_ms)));
}

#[test]
fn a_sequence_number_lands_once_and_only_after_the_one_that_it_follows() {
    let mut sequence = Sequence { writer: "w".into(), number: 5, follows: None, lanes: [].into() };
    assert_eq!(
        [None, Some(4), Some(5), Some(6)].map(|last| is_replay(&sequence, last).unwrap()),
        [false, false, true, true]
    );
    sequence.follows = Some(Follows { number: Some(3) });
    assert!(!is_replay(&sequence, Some(3)).unwrap());
    assert_eq!(is_replay(&sequence, Some(4)).unwrap_err().reason, Reason::Conflict);
}

#[test]
fn the_mode_decides_for_a_table_that_exists() {
    let verdict = |mode, files: &[StagedFile]| by_mode(&frozen_run(mode), &layout(1), files, &layout(1));
    assert_eq!(verdict(Mode::Ignore, &[file_in(1)]).unwrap(), Some(Verdict::Skipped));
    assert_eq!(verdict(Mode::ErrorIfExists, &[file_in(1)]).unwrap_err().reason, Reason::Conflict);
    assert_eq!(verdict(Mode::Append, &[]).unwrap(), Some(Verdict::Unchanged));
    assert_eq!(verdict(Mode::Append, &[file_in(1)]).unwrap(), None);
    assert_eq!(verdict(Mode::Overwrite, &[]).unwrap(), None);
}

#[test]
fn an_overwrite_conflicts_only_with_changes_to_what_it_replaces() {
    let touched =
        |partitions: &[i64]| Touched::Partitions(partitions.iter().map(|it| file_in(*it).partition).collect());
    let ours = &[file_in(1)];
    assert!(!would_replace(touched(&[]), Removal::Everything, ours));
    assert!(would_replace(touched(&[2]), Removal::Everything, ours));
    assert!(!would_replace(touched(&[2]), Removal::Partitions, ours));
    assert!(would_replace(touched(&[1, 2]), Removal::Partitions, ours));
    assert!(would_replace(Touched::Anything, Removal::Partitions, ours));

    assert!(check_same_shape(&frozen_run(Mode::Overwrite), &layout(2)).is_err());
    assert!(check_same_shape(&frozen_run(Mode::OverwritePartitions), &layout(2)).is_ok());
    assert!(check_same_shape(&frozen_run(Mode::OverwritePartitions), &Layout { spec_id: 1, ..layout(1) }).is_err());
}

#[test]
fn only_an_append_that_needs_no_closer_look_goes_out_with_others() {
    let own = [StagedFile { uri: "r-0.parquet".into(), ..file_in(1) }];
    let lost = append_with(&[TryState::Dead]);
    assert!(is_plain_append(&append_with(&[]), &own, None));
    assert!(is_plain_append(&lost, &own, Some(&last(Sent::Overtaken))));

    let refused = last(Sent::Refused(Reason::AccessDenied.because("no")));
    assert!(!is_plain_append(&lost, &own, Some(&refused)));
    assert!(!is_plain_append(&append_with(&[TryState::Live]), &own, None));
    assert!(!is_plain_append(&append_with(&[TryState::Refused]), &own, None));
    assert!(!is_plain_append(&append_with(&[]), &[], None));
    assert!(!is_plain_append(&append_with(&[]), &[file_in(1)], None), "its file was staged by another run");
    assert!(!is_plain_append(&Reading { run: frozen_run(Mode::Overwrite), tries: vec![] }, &own, None));
    let mut in_sequence = append_with(&[]);
    in_sequence.run.sequence = Some(Sequence { writer: "w".into(), number: 1, follows: None, lanes: [].into() });
    assert!(!is_plain_append(&in_sequence, &own, None));
}

/// The ids of each version's runs in the first try. A run's id is a letter, and a capital one allows sharing.
fn first_try_of(ids: &str, versions: usize, files: usize) -> Vec<String> {
    let queue = Queue::default();
    for id in ids.chars() {
        let mut reading = append_with(&[]);
        reading.run.id = id.into();
        reading.run.spec.options.share_commit = id.is_uppercase();
        reading.run.spec.options.pipeline = (id == 'P').then(|| "another".into());
        reading.run.spec.options.branch = (id == 'X').then(|| "another".into());
        let files = vec![file_in(1)].into();
        let append = Append {
            reading,
            read_at: Instant::now(),
            since: Instant::now(),
            staged: layout(1),
            files,
            losses: 0,
            span: Span::none(),
        };
        queue.push(Waiting { append, reply: oneshot::channel().0 });
    }
    let taken = queue.take_with(queue.remove(0).unwrap(), TryLimits { versions, files }, |_| true);
    taken.iter().map(|runs| runs.iter().map(|waiting| waiting.append.reading.run.id.as_str()).collect()).collect()
}

#[test]
fn runs_share_a_version_only_if_all_allow_it_and_agree() {
    assert_eq!(first_try_of("AbCdP", 64, 100), ["AC", "b", "d", "P"]);
    assert_eq!(first_try_of("AbCdP", 1, 100), ["AC"]);
    assert_eq!(first_try_of("aBC", 1, 100), ["a"]);
}

#[test]
fn a_try_has_one_branch_each_run_once_and_a_limited_number_of_files() {
    assert_eq!(first_try_of("AXAB", 64, 100), ["AB"]);
    assert_eq!(first_try_of("ABC", 64, 2), ["AB"]);
}
