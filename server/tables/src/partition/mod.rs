//! Partition fields: their expressions, values and folders.

mod expression;
mod folder;
mod transform;

use serde::{Deserialize, Serialize};

pub(crate) use expression::bind;
pub use expression::{check_agrees, check_syntax, describe};
pub(crate) use folder::folder_of;
pub use transform::Transform;

use crate::layout::Layout;
use crate::schema::Type;
use crate::{Result, fail};

/// Iceberg numbers partition fields from here.
pub(crate) const FIRST_FIELD_ID: i32 = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionField {
    pub source_id: i32,
    pub field_id: i32,
    pub name: String,
    pub transform: Transform,
}

impl PartitionField {
    /// The type of this field's values.
    pub(crate) fn value_type(&self, layout: &Layout) -> Result<Type> {
        match layout.source_of(self) {
            // A void field may outlive its column.
            Err(_) if self.transform == Transform::Void => Ok(Type::Int),
            source => Ok(self.transform.result_type(&source?.ty)),
        }
    }

    pub(crate) fn check_writable(&self, layout: &Layout) -> Result<()> {
        if self.transform != Transform::Void && !self.transform.applies_to(&layout.source_of(self)?.ty) {
            fail!(UnsupportedTable, "partition field {:?} uses the transform {}", self.name, self.transform);
        }
        Ok(())
    }
}
