//! Another engine, which has lakerun for its catalog. Its snapshot has the rows of the version that it has loaded, so a
//! commit that lands on any other version loses rows.

use std::sync::Arc;

use lakerun_base::ambient::now_ms;
use lakerun_base::{Error, Reason, Result, error};
use lakerun_catalog::{ClientCommit, Head, Refusal, TableId};
use lakerun_lake::Namespace;
use lakerun_runs::Caller;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use serde_json::json;

use super::tables::{IN_LEDGER, SIGNATURE, Tables, key_in_bucket};
use crate::cluster::{Cluster, LEDGER_CATALOG, Replica};
use crate::truth::Truth;
use crate::world::at_once;

fn id_of(table: &str) -> TableId {
    TableId { namespace: Namespace { catalog: LEDGER_CATALOG.into(), levels: vec!["db".into()] }, name: table.into() }
}

fn as_error(refusal: Refusal) -> Error {
    match refusal {
        Refusal::Other(error) => error,
        other => error!(Internal, "{other:?}"),
    }
}

async fn load(cluster: &Cluster, table: &str) -> Result<Arc<Head>> {
    let id = id_of(table);
    let load = |replica: Replica| async move { replica.catalogs.load(&Caller::anyone(), &id).await.map_err(as_error) };
    cluster.call_on(&format!("load {table}"), load).await
}

/// Writes the snapshot's manifest list. `None` if the version has expired meanwhile.
fn prepare(truth: &Truth, head: &Head, snapshot_id: u64, signature: &str) -> Option<ClientCommit> {
    let table = serde_json::to_value(head.metadata()).unwrap();
    let parent_id = table["current-snapshot-id"].as_i64()?;
    let parent = table["snapshots"].as_array()?.iter().find(|it| it["snapshot-id"] == parent_id)?;
    let content = truth.get(key_in_bucket(parent["manifest-list"].as_str()?))?;
    let list = format!("{}/metadata/snap-{snapshot_id}-client.avro", table["location"].as_str()?);
    at_once(truth.bucket.put(&Path::parse(key_in_bucket(&list)).unwrap(), content.into())).unwrap();
    truth.note_time(key_in_bucket(&list));
    let sequence_number = table["last-sequence-number"].as_i64()? + 1;
    let mut snapshot = json!({
        "snapshot-id": snapshot_id,
        "parent-snapshot-id": parent_id,
        "sequence-number": sequence_number,
        "timestamp-ms": now_ms(),
        "manifest-list": list,
        "schema-id": table["current-schema-id"],
        "summary": {"operation": "append"},
    });
    snapshot["summary"][SIGNATURE] = signature.into();
    let request = json!({
        "requirements": [
            {"type": "assert-table-uuid", "uuid": table["table-uuid"]},
            {"type": "assert-ref-snapshot-id", "ref": "main", "snapshot-id": parent_id},
        ],
        "updates": [
            {"action": "add-snapshot", "snapshot": snapshot},
            {"action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": snapshot_id},
        ],
    });
    Some(ClientCommit::parse(request).unwrap())
}

/// One commit to one table or to both, which is not tried again.
pub async fn commit(cluster: Arc<Cluster>, tables: Arc<Tables>, number: u64) {
    let [a, b] = IN_LEDGER;
    let names = cluster.world.pick(&[vec![a], vec![b], vec![b, a]]);
    let mut commits = Vec::new();
    let mut signatures = Vec::new();
    for table in names {
        let Ok(head) = load(&cluster, table).await else { return };
        let signature = format!("client {number} of {table}");
        let Some(commit) = prepare(&tables.truth, &head, number + 1, &signature) else { return };
        commits.push((id_of(table), commit));
        signatures.push(signature);
    }
    cluster.world.wait(0..500).await;
    tables.journal.lock().together.push(signatures.clone());
    let send = |replica: Replica| async move {
        let outcome = replica.catalogs.commit(&Caller::anyone(), commits).await;
        outcome.map(drop).map_err(as_error)
    };
    let answer = cluster.call_on(&format!("commit {signatures:?}"), send).await;
    let mut journal = tables.journal.lock();
    match answer {
        Ok(()) => journal.acknowledged.extend(signatures),
        // Its status is 5xx, or the connection is gone, so a client keeps its files.
        Err(error) if matches!(error.reason, Reason::OutcomeUnknown | Reason::Unavailable) => {}
        Err(_) => journal.refused.extend(signatures),
    }
}
