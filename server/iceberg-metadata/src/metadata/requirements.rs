//! The conditions that a catalog's client puts on its commit.

use iceberg::TableRequirement;
use lakerun_base::{Result, fail};

use super::document::Metadata;

fn check_same<T: PartialEq + std::fmt::Debug>(what: &str, expected: T, found: T) -> Result<()> {
    if expected != found {
        fail!(Conflict, "Requirement failed: {what} has changed: expected {expected:?}, found {found:?}");
    }
    Ok(())
}

/// A `CONFLICT` unless `table` meets the requirement. It is `None` if there is no table.
pub fn check_requirement(requirement: &TableRequirement, table: Option<&Metadata>) -> Result<()> {
    let Some(table) = table else {
        return match requirement {
            TableRequirement::NotExist => Ok(()),
            _ => fail!(InvalidRequest, "a commit that creates a table takes no requirement but assert-create"),
        };
    };
    match requirement {
        TableRequirement::NotExist => fail!(Conflict, "Requirement failed: table already exists"),
        TableRequirement::UuidMatch { uuid } => {
            check_same("the UUID", Some(*uuid), table.uuid().and_then(|own| own.parse().ok()))
        }
        TableRequirement::RefSnapshotIdMatch { r#ref, snapshot_id } => {
            check_same(&format!("branch or tag {ref:?}"), *snapshot_id, table.snapshot_id_of(r#ref))
        }
        TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id } => {
            check_same("the last assigned field id", *last_assigned_field_id, table.last_column_id())
        }
        TableRequirement::CurrentSchemaIdMatch { current_schema_id } => {
            check_same("the current schema", *current_schema_id, table.current_schema_id())
        }
        TableRequirement::LastAssignedPartitionIdMatch { last_assigned_partition_id } => {
            check_same("the last assigned partition id", *last_assigned_partition_id, table.last_partition_id())
        }
        TableRequirement::DefaultSpecIdMatch { default_spec_id } => {
            check_same("the default partition spec", *default_spec_id, table.default_spec_id())
        }
        TableRequirement::DefaultSortOrderIdMatch { default_sort_order_id } => {
            check_same("the default sort order", *default_sort_order_id, table.default_sort_order_id())
        }
    }
}
