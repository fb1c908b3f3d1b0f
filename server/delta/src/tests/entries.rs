//! What we write in a commit file, and what we can read in one.

use deltalake::kernel::Action;
use deltalake::logstore::get_actions;
use lakerun_base::Properties;
use lakerun_model::change::{Change, Deletes, Edit, Removal, Sequence};
use lakerun_model::layout::{Layout, StagedFile};
use lakerun_model::schema::{Field, Type};
use lakerun_model::table::{Sent, State};
use lakerun_model::versions::Versions;
use lakerun_model::view::Positions;
use serde_json::{Value, json};

use super::{TestTable, add, change, legacy_protocol, lines, metadata, remove};
use crate::entry::LogEntry;
use crate::stamps::{CommitKind, Stamp};

async fn send(table: &TestTable, change: &Change<'_>) -> Vec<Value> {
    let state = table.state().await;
    let sent = state.prepare(std::slice::from_ref(change)).await.unwrap().send().await;
    assert!(matches!(sent, Sent::Accepted), "{sent:?}");
    table.read(state.head.version + 1)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_append_has_exactly_these_actions() {
    let table = TestTable::with_file("a");
    let layout = table.state().await.head.layout.clone();
    let uri = format!("{}/x y%.parquet", layout.location);
    let files = [StagedFile { uri, bytes: 7, rows: 3, partition: vec![], ..StagedFile::default() }];
    let properties = Properties::from([("userName".into(), "ann".into())]);
    let sequence = Sequence { writer: "pipe".into(), number: 5, follows: None, lanes: [].into() };
    let append = Change {
        files: &files,
        properties: &properties,
        sequence: Some(&sequence),
        ..change(&layout, Removal::Nothing)
    };

    let actions = send(&table, &append).await;

    let now = &actions[0]["commitInfo"]["timestamp"];
    let expected = [
        json!({"commitInfo": {
            "engineInfo": concat!("lakerun/", env!("CARGO_PKG_VERSION")),
            "isBlindAppend": true,
            "isolationLevel": "Serializable",
            "operation": "WRITE",
            "operationMetrics": {"numFiles": "1", "numOutputBytes": "7", "numOutputRows": "3", "numRemovedFiles": "0"},
            "operationParameters": {"mode": "Append", "partitionBy": "[]"},
            "readVersion": 0,
            "timestamp": now,
            "txnId": "tag",
            "userName": "ann",
        }}),
        json!({"txn": {"appId": "pipe", "version": 5, "lastUpdated": now}}),
        json!({"add": {
            "dataChange": true,
            "modificationTime": now,
            "partitionValues": {},
            "path": "x%20y%25.parquet",
            "size": 7,
            "stats": r#"{"maxValues":{},"minValues":{},"nullCount":{},"numRecords":3}"#,
        }}),
    ];
    assert_eq!(actions, expected);
    assert_eq!(table.state().await.sequence("pipe").await.unwrap(), Some(5));
}

#[tokio::test(flavor = "multi_thread")]
async fn deltalake_would_spell_a_remove_differently_from_its_add() {
    let path = "k=a%3Ab/%c3%a9 x.parquet";
    let table = TestTable::with_file(path);
    let layout = table.state().await.head.layout.clone();

    let actions = send(&table, &change(&layout, Removal::Everything)).await;

    assert_eq!(actions[1]["remove"]["path"], path);
    assert!(table.live_paths().await.is_empty());
    let theirs: Action = serde_json::from_value(remove(path)).unwrap();
    assert_ne!(serde_json::to_value(theirs).unwrap()["remove"]["path"], path);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_with_a_new_deletion_vector_keeps_its_tags_and_bounds() {
    let mut file = add("a");
    file["add"]["tags"] = json!({"owner": "spark"});
    file["add"]["stats"] = r#"{"numRecords":4,"maxValues":{"id":1.10}}"#.into();
    let table = TestTable::empty();
    table.write(0, &[legacy_protocol(1, 2), metadata("first"), file]);
    let layout = table.state().await.head.layout.clone();
    let uri = format!("{}/deletion_vector_{}.bin", layout.location, uuid::Uuid::from_u128(7));
    let deletes = Deletes { uri: uri.clone(), bytes: 43, span: Some((1, 42)), deleted_rows: 1, of_rows: 4 };
    let edits = [Edit { uri: format!("{}/a", layout.location), scope: (0, vec![]), deletes: Some(deletes) }];

    let actions = send(&table, &Change { edits: &edits, ..change(&layout, Removal::Rows) }).await;

    let added = &actions[2]["add"];
    assert_eq!(added["stats"], r#"{"maxValues":{"id":1.10},"numRecords":4,"tightBounds":false}"#);
    assert_eq!(added["tags"], json!({"owner": "spark"}));
    assert!(actions[1]["remove"].is_object(), "the removal comes first");
    assert_eq!(actions[1]["remove"].get("deletionVector"), None);
    let descriptor = serde_json::from_value(added["deletionVector"].clone()).unwrap();
    let positions = crate::vectors::positions(&descriptor, &layout.location).unwrap();
    assert!(matches!(positions, Positions::Vector { uri: found, offset: 1, bytes: 42 } if found == uri));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_names_its_version() {
    let table = TestTable::with_file("a");
    table.write(1, &[add("b")]);

    let update = table.state().await.restore(0).await.unwrap().unwrap();
    assert!(update.metadata_commit.commit().await.unwrap());

    assert_eq!(table.read(2)[0]["commitInfo"]["operationParameters"], json!({"version": "0"}));
    let entry = table.log.folder.read(2).await.unwrap().unwrap();
    assert_eq!(Stamp::of(&entry).kind, CommitKind::Restore { to: Some(0) });
    assert_eq!(table.live_paths().await, ["a"]);
}

#[test]
fn deltalake_would_refuse_commits_that_we_read() {
    let odd_lines = [
        json!({"someFutureAction": {}}),
        json!({"commitInfo": {"timestamp": "noon"}}),
        json!({"commitInfo": {"isolationLevel": "ReadCommitted"}}),
    ];
    for odd in odd_lines {
        let content = lines(&[odd, add("a")]);
        assert_eq!(LogEntry::parse(content.as_bytes()).unwrap().files.len(), 1);
        assert!(get_actions(0, &content.into()).is_err());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deltalake_would_drop_unknown_fields_of_metadata() {
    let mut theirs = metadata("first");
    theirs["metaData"]["future"] = json!({"kept": true});
    let table = TestTable::empty();
    table.write(0, &[legacy_protocol(1, 2), theirs.clone()]);
    let mut layout = Layout::clone(&table.state().await.head.layout);
    layout.fields.push(Field::new(2, "note", Type::String, false));

    let actions = send(&table, &change(&layout, Removal::Nothing)).await;

    assert_eq!(actions[1]["metaData"]["future"], json!({"kept": true}));
    assert_eq!(table.state().await.head.layout.fields, layout.fields);
    let typed: Action = serde_json::from_value(theirs).unwrap();
    assert_eq!(serde_json::to_value(typed).unwrap()["metaData"].get("future"), None);
}
