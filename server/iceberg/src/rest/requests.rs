//! The bodies of the requests that create a table and commit to it.

use iceberg::spec::DEFAULT_SCHEMA_ID;
use iceberg::{NamespaceIdent, TableIdent, TableRequirement, TableUpdate};
use iceberg_catalog_rest::{CommitTableRequest, CreateTableRequest};
use lakerun_base::Result;
use lakerun_model::layout::Layout;
use serde_json::Value;
use uuid::Uuid;

use crate::catalog::{Head, Proposal};
use lakerun_iceberg_metadata::schema::{SchemaJson, stand_in_schema, unbound_spec};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Creation {
    /// Nothing is visible until a commit creates the table.
    Staged,
    AtOnce,
}

pub(super) fn create(name: &str, layout: &Layout, creation: Creation) -> Result<Value> {
    let mut request = serde_json::to_value(CreateTableRequest {
        name: name.into(),
        location: Some(layout.location.clone()).filter(|location| !location.is_empty()),
        schema: stand_in_schema(&layout.fields, DEFAULT_SCHEMA_ID)?,
        partition_spec: Some(unbound_spec(&layout.partitioning, 0)?),
        write_order: None,
        stage_create: Some(creation == Creation::Staged),
        properties: layout.properties.clone().into_iter().collect(),
    })?;
    request["schema"] = serde_json::to_value(SchemaJson::new(&layout.fields, DEFAULT_SCHEMA_ID))?;
    Ok(request)
}

pub(super) fn commit(namespace: &[String], name: &str, proposal: &Proposal) -> Result<Value> {
    let namespace = NamespaceIdent::from_strs(namespace).ok();
    let mut request = serde_json::to_value(CommitTableRequest {
        identifier: namespace.map(|namespace| TableIdent::new(namespace, name.into())),
        requirements: match &proposal.base {
            Some(base) => requirements(base, proposal),
            None => vec![TableRequirement::NotExist],
        },
        updates: vec![],
    })?;
    if let Some(base) = &proposal.base {
        // A catalog may compare the UUID as text, so it goes back as the catalog spelled it.
        request["requirements"][0]["uuid"] = base.layout.uuid.as_str().into();
    }
    request["updates"] = updates(proposal)?.into();
    Ok(request)
}

fn updates(proposal: &Proposal) -> Result<Vec<Value>> {
    let base = proposal.base.as_ref().map(|base| &base.metadata);
    let mut updates = Vec::new();
    for update in proposal.updates.iter() {
        match update {
            // Catalogs on older Iceberg libraries take one snapshot in each removal.
            TableUpdate::RemoveSnapshots { snapshot_ids } => {
                for id in snapshot_ids {
                    updates.push(serde_json::to_value(TableUpdate::RemoveSnapshots { snapshot_ids: vec![*id] })?);
                }
            }
            update => updates.push(proposal.updates.to_json(update, base)?),
        }
    }
    Ok(updates)
}

/// A catalog cannot pin a base exactly. These are the parts of it that a commit depends on, with the UUID first.
fn requirements(base: &Head, proposal: &Proposal) -> Vec<TableRequirement> {
    let metadata = &base.metadata;
    let has_not_moved = |name: &str| TableRequirement::RefSnapshotIdMatch {
        r#ref: name.into(),
        snapshot_id: metadata.snapshot_id_of(name),
    };
    let mut requirements = vec![
        TableRequirement::UuidMatch { uuid: Uuid::try_parse(&base.layout.uuid).unwrap_or_default() },
        has_not_moved(&proposal.branch),
        TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() },
        TableRequirement::DefaultSpecIdMatch { default_spec_id: metadata.default_spec_id() },
    ];
    for update in proposal.updates.iter() {
        match update {
            TableUpdate::AddSchema { .. } => {
                let last_assigned_field_id = metadata.last_column_id();
                requirements.push(TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id });
            }
            TableUpdate::AddSpec { .. } => {
                let last_assigned_partition_id = metadata.last_partition_id();
                requirements.push(TableRequirement::LastAssignedPartitionIdMatch { last_assigned_partition_id });
            }
            TableUpdate::RemoveSnapshotRef { ref_name } => requirements.push(has_not_moved(ref_name)),
            TableUpdate::SetSnapshotRef { ref_name, .. } if *ref_name != proposal.branch => {
                requirements.push(has_not_moved(ref_name));
            }
            // No branch or tag may have moved to a snapshot that is to go.
            TableUpdate::RemoveSnapshots { .. } => {
                let others = metadata.references().map(|(name, _)| name).filter(|name| *name != proposal.branch);
                requirements.extend(others.map(has_not_moved));
            }
            _ => {}
        }
    }
    requirements
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use iceberg::TableUpdate;
    use iceberg::spec::TableMetadata;
    use iceberg_catalog_rest::CommitTableRequest;
    use lakerun_model::schema::{Field, Type};
    use serde_json::{Value, json};

    use crate::catalog::{Head, Proposal};
    use crate::evolution::change_schema;
    use crate::fixtures::{UUID, append, parse, table_json};
    use lakerun_iceberg_metadata::metadata::Updates;

    fn request(table: &Value, updates: impl Fn(&Head) -> Updates) -> Value {
        let head = Head::new(parse(table), 0, String::new()).unwrap();
        let updates = updates(&head);
        let base = Some(Arc::new(head));
        let proposal =
            Proposal { base, branch: "main".into(), updates, applied: None, snapshot_id: 0, tag: String::new() };
        super::commit(&["db".into()], "t", &proposal).unwrap()
    }

    #[test]
    fn the_requirements_hold_until_main_moves() {
        let request = request(&table_json(2), |head| append(&head.metadata, 3));
        let requirements = serde_json::from_value::<CommitTableRequest>(request).unwrap().requirements;
        let hold_for = |table: Value| {
            let metadata: TableMetadata = serde_json::from_value(table).unwrap();
            requirements.iter().all(|requirement| requirement.check(Some(&metadata)).is_ok())
        };
        assert!(hold_for(table_json(2)));
        assert!(!hold_for(table_json(3)));
    }

    #[test]
    fn what_the_catalog_said_goes_back_unchanged() {
        let mut table = table_json(2);
        table["table-uuid"] = UUID.to_uppercase().into();
        table["refs"]["main"]["max-ref-age-ms"] = 5.into();
        table["refs"]["main"]["x-ref"] = true.into();

        let request = request(&table, |head| append(&head.metadata, 3));

        assert_eq!(request["requirements"][0], json!({"type": "assert-table-uuid", "uuid": UUID.to_uppercase()}));
        let moved = json!({
            "action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": 3,
            "max-ref-age-ms": 5, "x-ref": true,
        });
        assert_eq!(request["updates"][1], moved);
    }

    #[test]
    fn a_new_schema_has_its_real_types_and_the_last_column_id() {
        let mut table = table_json(1);
        table["schemas"][0]["fields"][0]["type"] = "geography".into();
        let request = request(&table, |head| {
            let mut layout = head.layout.clone();
            layout.fields.push(Field::new(0, "note", Type::String, false));
            layout.number_new_fields();
            let mut updates = Updates::default();
            change_schema(&mut updates, &head.metadata, &layout).unwrap();
            updates
        });
        assert_eq!(request["updates"][0]["last-column-id"], 3);
        assert_eq!(request["updates"][0]["schema"]["fields"][0], table["schemas"][0]["fields"][0]);
        let requirement = json!({"type": "assert-last-assigned-field-id", "last-assigned-field-id": 2});
        assert_eq!(request["requirements"][4], requirement);
    }

    #[test]
    fn snapshots_are_removed_one_at_a_time_while_no_tag_moves() {
        let mut table = table_json(4);
        table["refs"]["release"] = json!({"snapshot-id": 3, "type": "tag"});
        let request = request(&table, |_| {
            let mut updates = Updates::default();
            updates.push(TableUpdate::RemoveSnapshots { snapshot_ids: vec![1, 2] });
            updates
        });
        let removal = |id: i64| json!({"action": "remove-snapshots", "snapshot-ids": [id]});
        assert_eq!(request["updates"], json!([removal(1), removal(2)]));
        let requirement = json!({"type": "assert-ref-snapshot-id", "ref": "release", "snapshot-id": 3});
        assert_eq!(request["requirements"][4], requirement);
    }
}
