//! Reads the tables that a pipe mirrors from the database's catalog. No query here waits for a table's lock.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use lakerun_base::{Result, fail, join_name};
use lakerun_pipes::{Destination, MAX_TABLES, Mapping};
use serde::Deserialize;

use super::connection::{Connection, identifier, parse_lsn};
use super::shape::{Column, File, Publication, Shape};
use super::source::PostgresSource;
use super::types::{Kind, Type, Types};

pub const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";

const TABLES: &str = "
    SELECT c.oid::int8, current_database() AS database, n.nspname AS schema, c.relname AS name,
        c.relkind = 'p' AS is_partitioned,
        ARRAY(SELECT json_build_array(pubname, (r.oid::int8 + p.xmin::text::int8) % 4294967296) FROM pg_publication_rel r
            JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = c.oid) AS memberships
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't'
        AND n.nspname NOT IN ('pg_catalog', 'information_schema')
    ORDER BY c.oid";

const DETAILS: &str = "
    WITH RECURSIVE tree (root, oid, attachment) AS (
        SELECT oid, oid, 0::int8 FROM pg_class WHERE oid = ANY ($OIDS)
        UNION ALL SELECT root, inhrelid, attachment + i.xmin::text::int8 FROM tree JOIN pg_inherits i ON inhparent = tree.oid
            JOIN pg_class c ON c.oid = inhrelid WHERE c.relispartition
    ), leaves AS (
        SELECT root, json_agg(json_build_object(
            'oid', c.oid::int8, 'file', relfilenode::int8, 'attachment', attachment, 'identity', relreplident,
            'is_logged', relkind = 'r' AND relpersistence = 'p', 'rows', greatest(reltuples, 0)::int8,
            'changes', pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid),
            'identity_columns', ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
                AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]) WHERE indrelid = c.oid AND indisreplident),
            'initial_values', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND atthasmissing)
        ) ORDER BY c.oid) AS leaves
        FROM tree JOIN pg_class c USING (oid) WHERE relkind <> 'p' GROUP BY root
    )
    SELECT c.oid::int8, relnatts AS last_number, relreplident AS identity, coalesce(leaves, '[]') AS leaves,
        has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE') AS may_read,
        pg_has_role(relowner, 'USAGE') AS is_owned, row_security_active(c.oid) AS hides_rows,
        current_setting('server_version_num')::int AS version, current_setting('track_counts')::bool AS counts_changes,
        (extract(epoch FROM greatest(pg_stat_get_bgwriter_stat_reset_time(), 'epoch', pg_stat_get_db_stat_reset_time(
            (SELECT oid FROM pg_database WHERE datname = current_database())))) * 1000)::int8 AS counts_reset_ms,
        ARRAY(SELECT json_build_object('number', attnum, 'name', attname, 'oid', atttypid::int8, 'modifier', atttypmod,
                'dimensions', attndims, 'is_generated', attgenerated <> '')
            FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS columns,
        ARRAY(SELECT json_build_object('is_primary', indisprimary, 'is_identity', indisreplident,
                'constraint', (SELECT min(k.oid::int8) FROM pg_constraint k WHERE conrelid = c.oid AND conindid = indexrelid AND contype <> 'f'),
                'is_immediate', indimmediate, 'columns', (indkey::int2[])[0:indnkeyatts - 1])
            FROM pg_index WHERE indrelid = c.oid AND indisvalid AND (indisprimary OR indisreplident)) AS indexes
    FROM pg_class c LEFT JOIN leaves ON root = c.oid WHERE c.oid = ANY ($OIDS)";

/// A composite's dropped members count too, since one may have been added and dropped between two looks.
const TYPES: &str = "
    WITH RECURSIVE parts (oid, part) AS NOT MATERIALIZED (
        SELECT t.oid, atttypid FROM pg_type t JOIN pg_attribute ON attrelid = typrelid WHERE attnum > 0
        UNION ALL SELECT rngtypid, rngsubtype FROM pg_range
        UNION ALL SELECT rngmultitypid, rngsubtype FROM pg_range
    ), used (oid) AS (
        SELECT unnest($OIDS)
        UNION SELECT part FROM used JOIN pg_type t USING (oid), LATERAL (
            VALUES (typbasetype), (typelem) UNION ALL SELECT part FROM parts WHERE parts.oid = t.oid) inside (part)
    )
    SELECT t.oid::int8, nullif(typbasetype, 0)::int8 AS base, typtypmod AS modifier, typdelim AS delimiter,
        CASE WHEN typoutput = 'array_out'::regproc THEN nullif(typelem, 0)::int8 END AS element,
        ARRAY(SELECT part::int8 FROM parts WHERE parts.oid = t.oid) AS parts,
        ARRAY(SELECT replace(typoutput::text, 'varcharout', 'textout')
            UNION ALL SELECT concat(e.oid, ' ', e.xmin) FROM pg_enum e WHERE enumtypid = t.oid
            UNION ALL SELECT string_agg(concat(attnum, ' ', atttypid), ',' ORDER BY attnum) FROM pg_attribute
                WHERE attrelid = t.typrelid AND attnum > 0 HAVING count(*) > 0) AS facts
    FROM used JOIN pg_type t USING (oid)";

pub fn oid_list(oids: impl IntoIterator<Item = u32>) -> String {
    format!("'{{{}}}'::oid[]", Vec::from_iter(oids.into_iter().map(|oid| oid.to_string())).join(","))
}

/// Any table of the database, but no partition.
#[derive(Clone, Deserialize)]
pub struct Listed {
    oid: u32,
    database: String,
    pub schema: String,
    name: String,
    is_partitioned: bool,
    /// Each publication that has it, and the oid of that fact.
    memberships: Vec<(String, u32)>,
}

impl Listed {
    pub fn full_name(&self) -> String {
        join_name([&*self.schema, &self.name])
    }

    /// For SQL. The tables that inherit from it are mirrored on their own.
    pub fn relation(&self) -> String {
        let only = if self.is_partitioned { "" } else { "ONLY " };
        format!("{only}{}.{}", identifier(&self.schema), identifier(&self.name))
    }

    /// It is another number once the table has left the publication, or that was altered, even for a moment.
    pub fn membership_of(&self, publication: &str) -> Option<u32> {
        self.memberships.iter().find(|(name, _)| name == publication).map(|(_, oid)| *oid)
    }
}

/// A table that has a file: the table itself, or one of its partitions.
#[derive(Deserialize)]
struct Leaf {
    oid: u32,
    file: u32,
    attachment: i64,
    identity: char,
    /// Those of the index that `REPLICA IDENTITY USING INDEX` names.
    identity_columns: BTreeSet<String>,
    is_logged: bool,
    rows: u64,
    changes: i64,
    initial_values: Vec<String>,
}

#[derive(Deserialize)]
struct Attribute {
    number: i16,
    name: String,
    oid: u32,
    modifier: i32,
    dimensions: i32,
    is_generated: bool,
}

#[derive(Deserialize)]
struct Index {
    is_primary: bool,
    is_identity: bool,
    is_immediate: bool,
    constraint: Option<u32>,
    columns: Vec<i16>,
}

/// The privileges are null for a table that has just been dropped.
#[derive(Deserialize)]
struct Details {
    oid: u32,
    last_number: i16,
    identity: char,
    leaves: Vec<Leaf>,
    may_read: Option<bool>,
    is_owned: Option<bool>,
    hides_rows: Option<bool>,
    version: i32,
    counts_changes: bool,
    /// A crash resets them too.
    counts_reset_ms: i64,
    columns: Vec<Attribute>,
    indexes: Vec<Index>,
}

impl Details {
    /// The index that tells the rows apart, by the table's replica identity.
    fn key_index(&self) -> Option<&Index> {
        self.indexes.iter().find(|index| match self.identity {
            'd' => index.is_primary,
            'f' => index.is_primary && index.is_immediate,
            'i' => index.is_identity,
            _ => false,
        })
    }

    fn refusal(&self) -> Option<&'static str> {
        let key = self.key_index();
        let is_in_key = |column: &Attribute| key.is_some_and(|key| key.columns.contains(&column.number));
        let key_columns = BTreeSet::from_iter(self.columns.iter().filter(|it| is_in_key(it)).map(|it| it.name.clone()));
        let sends_key = |leaf: &Leaf| match (self.identity, leaf.identity) {
            (_, 'f') => true,
            ('f', 'd') => key.is_some(),
            ('i', 'i') => leaf.identity_columns == key_columns,
            (of_table, of_leaf) => of_table == of_leaf,
        };
        let has_generated = self.columns.iter().any(|column| column.is_generated);
        let is_full = self.identity == 'f' || self.leaves.iter().any(|leaf| leaf.identity == 'f');
        let has_identity = key.is_some() || self.identity == 'f';
        let reasons = [
            (self.may_read == Some(false), "the user may not read it; grant SELECT on it, and USAGE on its schema"),
            (self.is_owned == Some(false), "only its owner can publish it; grant the owner's role to the user"),
            (self.hides_rows == Some(true), "row security would hide its rows; give the user BYPASSRLS"),
            (self.leaves.iter().any(|leaf| !leaf.is_logged), "it is unlogged, or has an unlogged or foreign partition"),
            (self.columns.iter().all(|column| column.is_generated), "it has no columns"),
            (
                key.is_some_and(|key| !key.is_immediate),
                "its primary key is deferrable; set REPLICA IDENTITY USING INDEX, or FULL",
            ),
            (
                self.columns.iter().any(|column| column.is_generated && is_in_key(column)),
                "its key has a generated column, which the stream does not send",
            ),
            (
                self.version >= 180_000 && has_generated && is_full,
                "PostgreSQL would refuse its updates, since it has a generated column and REPLICA IDENTITY FULL",
            ),
            (
                !has_identity && !self.counts_changes,
                "it has no key, and with track_counts off nothing tells of its updates",
            ),
            (
                has_identity && !self.leaves.iter().all(sends_key),
                "a partition has another REPLICA IDENTITY than the table",
            ),
        ];
        reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason)
    }

    fn shape(&self, types: &Types, is_text: impl Fn(&str) -> bool) -> Shape {
        let key = self.key_index().map(|index| index.columns.clone()).unwrap_or_default();
        let column = |attribute: &Attribute| Column {
            number: attribute.number,
            name: attribute.name.clone(),
            kind: match types.kind(attribute.oid, attribute.modifier) {
                _ if is_text(&attribute.name) => Kind::Text,
                Kind::List(_) if attribute.dimensions > 1 || key.contains(&attribute.number) => Kind::Text,
                kind => kind,
            },
            has_initial_value: self.leaves.iter().any(|leaf| leaf.initial_values.contains(&attribute.name)),
            facts: types.facts(attribute.oid),
        };
        Shape {
            oid: self.oid,
            columns: self.columns.iter().filter(|attribute| !attribute.is_generated).map(column).collect(),
            last_number: self.last_number,
            publication: if key.is_empty() && self.identity != 'f' {
                Publication::Inserts
            } else {
                Publication::Changes
            },
            identity: self.identity,
            key_constraint: self.key_index().and_then(|index| index.constraint),
            files: self
                .leaves
                .iter()
                .map(|leaf| File { table: leaf.oid, number: leaf.file, attachment: leaf.attachment })
                .collect(),
            key,
        }
    }

    fn warnings(&self) -> Vec<String> {
        let generated = self.columns.iter().filter(|column| column.is_generated);
        let left_out = generated.map(|column| format!("the generated column {:?} is left out", column.name));
        let has_no_key = self.key_index().is_none();
        left_out
            .chain(has_no_key.then(|| "it has no key, so an update or a delete has it copied again".into()))
            .collect()
    }
}

/// A table that the pipe's mapping takes.
pub struct SourceTable {
    pub listed: Listed,
    pub destination: Destination,
    pub shape: Shape,
    /// Why it cannot be mirrored.
    pub refusal: Option<&'static str>,
    /// Where the stream sends no updates and deletes, a number that changes with each, or when their count is lost.
    pub unsent_changes: i64,
    pub estimated_rows: u64,
    pub warnings: Vec<String>,
}

#[derive(Default)]
pub struct Catalog {
    pub tables: Vec<Arc<SourceTable>>,
    /// Those that the mapping leaves out.
    pub others: Vec<Listed>,
    /// Every change that it shows is in the WAL before this.
    pub lsn: u64,
}

impl Catalog {
    pub async fn read_now(connection: &mut Connection, source: &PostgresSource, mapping: &Mapping) -> Result<Self> {
        connection.query(BEGIN).await?;
        let catalog = Self::read(connection, source, mapping).await?;
        connection.query("COMMIT").await.map(|_| catalog)
    }

    /// As the connection's transaction sees it.
    pub async fn read(connection: &mut Connection, source: &PostgresSource, mapping: &Mapping) -> Result<Self> {
        let mut catalog = Self::default();
        let mut mapped = Vec::new();
        for listed in connection.select::<Listed>(TABLES).await? {
            match mapping.destination_of(&join_name([&*listed.database, &listed.schema, &listed.name])) {
                Some(destination) => mapped.push((listed, destination)),
                None => catalog.others.push(listed),
            }
        }
        if mapped.len() > MAX_TABLES {
            fail!(LimitExceeded, "the mapping takes {} tables, and a pipe has at most {MAX_TABLES}", mapped.len());
        }
        let oids = oid_list(mapped.iter().map(|(listed, _)| listed.oid));
        let details: Vec<Details> = connection.select(&DETAILS.replace("$OIDS", &oids)).await?;
        let used: BTreeSet<_> = details.iter().flat_map(|table| &table.columns).map(|column| column.oid).collect();
        let types: Vec<Type> = connection.select(&TYPES.replace("$OIDS", &oid_list(used))).await?;
        let types = Types(types.into_iter().map(|ty| (ty.oid, ty)).collect());
        catalog.lsn = parse_lsn(&connection.value("SELECT pg_current_wal_insert_lsn()").await?)?;

        let details: HashMap<_, _> = details.into_iter().map(|table| (table.oid, table)).collect();
        let mut claims = HashMap::<_, usize>::new();
        mapped.iter().for_each(|(_, destination)| *claims.entry(destination.table.clone()).or_default() += 1);
        for (listed, destination) in mapped {
            let Some(details) = details.get(&listed.oid) else { continue };
            let Some(claims) = claims.remove(&destination.table) else {
                catalog.others.push(listed);
                continue;
            };
            let is_text =
                |column: &str| source.text_columns.contains(&format!("{}.{}.{column}", listed.schema, listed.name));
            let shape = details.shape(&types, is_text);
            let counted = details.leaves.iter().map(|leaf| leaf.changes).sum::<i64>() + details.counts_reset_ms;
            catalog.tables.push(Arc::new(SourceTable {
                refusal: details
                    .refusal()
                    .or((claims > 1).then_some("the mapping also sends another table to it; exclude one")),
                unsent_changes: if shape.publication == Publication::Inserts { counted } else { 0 },
                estimated_rows: details.leaves.iter().map(|leaf| leaf.rows).sum(),
                warnings: details.warnings(),
                listed,
                destination,
                shape,
            }));
        }
        Ok(catalog)
    }

    /// By its name in the lake.
    pub fn table(&self, name: &str) -> Option<&Arc<SourceTable>> {
        self.tables.iter().find(|table| table.destination.table == name)
    }
}
