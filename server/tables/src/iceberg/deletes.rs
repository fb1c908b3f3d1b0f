//! Which delete files apply to which data files.

use std::collections::HashMap;
use std::sync::Arc;

use super::entry::{Entry, POSITION_DELETES};
use super::manifest::Spec;
use super::metadata::Metadata;
use super::schema::parse_schema;
use super::view::file_of;
use crate::layout::Partition;
use crate::partition::Transform;
use crate::schema::{Field, Type, lineage};
use crate::view::{DataFile, Equalities, Positions};
use crate::{Result, fail};

const EQUALITY_DELETES: i64 = 2;

/// A spec's id, and a partition under it.
type Scope = (i32, Partition);

/// Position deletes, each with its sequence number.
#[derive(Default)]
pub(super) struct DeleteIndex {
    by_path: HashMap<String, Vec<(i64, Positions)>>,
    by_partition: HashMap<Scope, Vec<(i64, Positions)>>,
    /// By scope, which is `None` for the whole table, and by the ids of the key.
    equalities: HashMap<(Option<Scope>, Vec<i64>), Vec<DataFile>>,
}

impl DeleteIndex {
    pub fn add(&mut self, spec: &Spec, mut entry: Entry) -> Result<()> {
        let file = file_of(&entry)?;
        let (path, order, scope) = (entry.only_target(), file.order, (spec.id, entry.partition));
        if entry.content == EQUALITY_DELETES && !entry.equality_ids.is_empty() {
            let partitioned = spec.fields.iter().any(|(field, _)| field.transform != Transform::Void);
            entry.equality_ids.sort_unstable();
            self.equalities.entry((partitioned.then_some(scope), entry.equality_ids)).or_default().push(file);
            return Ok(());
        }
        let positions = match (entry.content, entry.content_offset, entry.content_bytes) {
            (POSITION_DELETES, ..) if entry.format.eq_ignore_ascii_case("parquet") => {
                if path.is_some() {
                    Positions::OwnFile(file.into())
                } else {
                    Positions::File(file.into())
                }
            }
            (POSITION_DELETES, Some(offset @ 0..), Some(bytes @ 0..)) if path.is_some() => {
                Positions::Vector { uri: file.uri, offset: offset as u64, bytes: bytes as u64 }
            }
            _ => fail!(CorruptTable, "the manifest does not say what the delete file {} deletes", file.uri),
        };
        match path {
            Some(path) => self.by_path.entry(path).or_default().push((order, positions)),
            None => self.by_partition.entry(scope).or_default().push((order, positions)),
        }
        Ok(())
    }

    pub fn attach(self, data: Vec<(DataFile, Scope)>, fields: &[Field], metadata: &Metadata) -> Result<Vec<DataFile>> {
        let mut equalities = HashMap::<_, Vec<_>>::new();
        for ((scope, ids), files) in self.equalities {
            let key = ids.iter().map(|id| key_column(*id as i32, fields, metadata)).collect::<Result<_>>()?;
            let newest = files.iter().map(|file| file.order).max();
            equalities.entry(scope).or_default().push((newest, Arc::new(Equalities { key, files })));
        }
        let attach = |(mut file, scope): (DataFile, Scope)| {
            let near = self.by_path.get(&file.uri).into_iter().chain(self.by_partition.get(&scope)).flatten();
            file.positions = near.filter(|(order, _)| *order >= file.order).map(|(_, own)| own.clone()).collect();
            // A vector holds all the earlier position deletes of its file.
            if file.positions.iter().any(|positions| matches!(positions, Positions::Vector { .. })) {
                file.positions.retain(|positions| matches!(positions, Positions::Vector { .. }));
            }
            let near = [None, Some(scope)].into_iter().filter_map(|scope| equalities.get(&scope)).flatten();
            file.equalities =
                near.filter(|(newest, _)| *newest > Some(file.order)).map(|(_, own)| own.clone()).collect();
            file
        };
        Ok(data.into_iter().map(attach).collect())
    }
}

/// A key's column still deletes rows after it has been dropped from the table.
fn key_column(id: i32, fields: &[Field], metadata: &Metadata) -> Result<Field> {
    let narrowed = |fields: &[Field]| {
        let steps = lineage(fields, id)?.into_iter().rev().map(|field| Field { required: false, ..field.clone() });
        steps.reduce(|inner, outer| Field { ty: Type::Struct(vec![inner]), ..outer })
    };
    let earlier = || metadata.list("schemas").iter().rev().find_map(|schema| narrowed(&parse_schema(schema).ok()?));
    match narrowed(fields).or_else(earlier) {
        Some(column) => Ok(column),
        None => fail!(CorruptTable, "an equality delete names the field {id}, which no schema has"),
    }
}
