//! The messages of `pgoutput`, in version 1 of its protocol. Those that describe types are not needed.

use bytes::Buf;
use lakerun_base::{Error, Result, error};
use pgwire_replication::protocol::pg_to_unix_timestamp;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    /// A large value that an update has left as it was.
    Unchanged,
    Text(&'a [u8]),
}

pub type Tuple<'a> = Vec<Value<'a>>;

/// An insert has only `new`, and a delete only `old`. An update has `old` if its key has changed, or the table's
/// replica identity is full.
#[derive(Debug, PartialEq)]
pub struct Change<'a> {
    pub is_insert: bool,
    pub old: Option<Tuple<'a>>,
    pub new: Option<Tuple<'a>>,
}

/// It comes before a table's first change, and again after DDL. A partition's comes right after its root's.
#[derive(Debug, PartialEq)]
pub struct Relation {
    pub oid: u32,
    pub identity: char,
    /// For each column.
    pub is_in_key: Vec<bool>,
}

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    /// With where its commit record starts.
    Begin {
        lsn: u64,
        time_ms: i64,
    },
    /// With where its commit record ends.
    Commit {
        lsn: u64,
    },
    Change {
        oid: u32,
        change: Change<'a>,
    },
    Truncate {
        oids: Vec<u32>,
    },
    Relation(Relation),
    Other,
}

fn malformed() -> Error {
    error!(Unavailable, "PostgreSQL has sent a change that cannot be read")
}

fn tuple<'a>(rest: &mut &'a [u8]) -> Option<Tuple<'a>> {
    let width = rest.try_get_u16().ok()?;
    let mut values = Vec::with_capacity(width.into());
    for _ in 0..width {
        values.push(match rest.try_get_u8().ok()? {
            b'n' => Value::Null,
            b'u' => Value::Unchanged,
            b't' => {
                let length = rest.try_get_u32().ok()? as usize;
                Value::Text(rest.split_off(..length)?)
            }
            _ => return None,
        });
    }
    Some(values)
}

fn skip_name(rest: &mut &[u8]) -> Option<()> {
    rest.split_off(..=memchr::memchr(0, rest)?).map(drop)
}

fn relation(mut rest: &[u8]) -> Option<Relation> {
    let oid = rest.try_get_u32().ok()?;
    skip_name(&mut rest)?;
    skip_name(&mut rest)?;
    let identity = rest.try_get_u8().ok()?.into();
    let mut is_in_key = Vec::new();
    for _ in 0..rest.try_get_u16().ok()? {
        is_in_key.push(rest.try_get_u8().ok()? & 1 == 1);
        skip_name(&mut rest)?;
        // Its type, and the type's modifier.
        rest.split_off(..8)?;
    }
    Some(Relation { oid, identity, is_in_key })
}

fn read(mut rest: &[u8]) -> Option<Message<'_>> {
    Some(match rest.try_get_u8().ok()? {
        b'B' => Message::Begin {
            lsn: rest.try_get_u64().ok()?,
            time_ms: pg_to_unix_timestamp(rest.try_get_i64().ok()?) / 1000,
        },
        b'C' => Message::Commit { lsn: rest.get(9..)?.try_get_u64().ok()? },
        tag @ (b'I' | b'U' | b'D') => {
            let oid = rest.try_get_u32().ok()?;
            let mut change = Change { is_insert: tag == b'I', old: None, new: None };
            while let Ok(part) = rest.try_get_u8() {
                *(if part == b'N' { &mut change.new } else { &mut change.old }) = Some(tuple(&mut rest)?);
            }
            Message::Change { oid, change }
        }
        b'T' => {
            let count = rest.try_get_u32().ok()?;
            let mut oids = rest.get(1..)?;
            Message::Truncate { oids: (0..count).map(|_| oids.try_get_u32().ok()).collect::<Option<_>>()? }
        }
        b'R' => Message::Relation(relation(rest)?),
        _ => Message::Other,
    })
}

impl<'a> Message<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        read(data).ok_or_else(malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::{Change, Message, Value};

    const UPDATE: &[u8] = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u";

    #[test]
    fn an_update_has_its_old_key_and_leaves_large_values_out() {
        let old = Some(vec![Value::Text(b"1"), Value::Null]);
        let new = Some(vec![Value::Text(b"2"), Value::Unchanged]);
        assert_eq!(
            Message::parse(UPDATE).unwrap(),
            Message::Change { oid: 7, change: Change { is_insert: false, old, new } }
        );
        assert!(Message::parse(&UPDATE[..UPDATE.len() - 1]).is_err());
    }
}
