//! What a column's type means for its table in the lake.

use std::collections::{BTreeSet, HashMap};

use arrow::datatypes::{DataType, Field, TimeUnit};
use lakerun_model::format::Format;
use serde::{Deserialize, Serialize};

/// Stored in the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Decimal(u8, i8),
    Date,
    Time,
    Timestamp,
    Instant,
    Uuid,
    Bytes,
    /// As PostgreSQL prints it, which loses nothing.
    Text,
    List(Box<Kind>),
}

impl Kind {
    pub fn field(&self, name: &str, format: Format) -> Field {
        let has = &format.capabilities().types;
        let ty = match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal(precision, scale) => DataType::Decimal128(*precision, *scale),
            Self::Date => DataType::Date32,
            Self::Time if has.time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Instant => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Uuid if has.uuid => {
                let extension = [("ARROW:extension:name".into(), "arrow.uuid".into())];
                return Field::new(name, DataType::FixedSizeBinary(16), true).with_metadata(extension.into());
            }
            Self::Bytes => DataType::Binary,
            Self::Time | Self::Uuid | Self::Text => DataType::Utf8,
            Self::List(element) => DataType::List(element.field("element", format).into()),
        };
        Field::new(name, ty, true)
    }
}

/// A row of `pg_type`.
#[derive(Deserialize)]
pub struct Type {
    pub oid: u32,
    /// Of a domain, as is the next.
    base: Option<u32>,
    modifier: i32,
    element: Option<u32>,
    delimiter: String,
    /// The types inside a composite or a range.
    parts: Vec<u32>,
    /// How it is printed, and an enum's labels or a composite's members.
    /// Stored values read otherwise once one of these is gone.
    facts: Vec<String>,
}

pub struct Types(pub HashMap<u32, Type>);

/// A `numeric` that has no precision, or too many digits for a table, is text.
fn numeric(modifier: i32) -> Kind {
    let precision = (modifier - 4) >> 16;
    let scale = (((modifier - 4) & 0x7ff) ^ 1024) - 1024;
    let fits = (1..=38).contains(&precision) && (0..=precision).contains(&scale);
    if fits { Kind::Decimal(precision as u8, scale as i8) } else { Kind::Text }
}

impl Types {
    pub fn kind(&self, oid: u32, modifier: i32) -> Kind {
        match (oid, self.0.get(&oid)) {
            (_, Some(Type { base: Some(base), modifier, .. })) => self.kind(*base, *modifier),
            (_, Some(Type { element: Some(element), delimiter, .. })) if delimiter == "," => {
                match self.kind(*element, modifier) {
                    Kind::List(_) => Kind::Text,
                    element => Kind::List(element.into()),
                }
            }
            (16, _) => Kind::Boolean,
            (17, _) => Kind::Bytes,
            (21 | 23, _) => Kind::Int,
            (20 | 26, _) => Kind::Long,
            (700, _) => Kind::Float,
            (701, _) => Kind::Double,
            (1082, _) => Kind::Date,
            (1083, _) => Kind::Time,
            (1114, _) => Kind::Timestamp,
            (1184, _) => Kind::Instant,
            (1700, _) => numeric(modifier),
            (2950, _) => Kind::Uuid,
            _ => Kind::Text,
        }
    }

    pub fn facts(&self, oid: u32) -> Vec<String> {
        let Some(ty) = self.0.get(&oid) else { return vec![] };
        if let Some(inner) = ty.base.or(ty.element) {
            return self.facts(inner);
        }
        let of_parts = ty.parts.iter().flat_map(|part| self.facts(*part));
        BTreeSet::from_iter(ty.facts.iter().cloned().chain(of_parts)).into_iter().collect()
    }
}
