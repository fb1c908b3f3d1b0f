//! Avro records as Kafka Connect's JSON, with their schemas, so that one decoder serves both.
//!
//! `apache-avro` reserves whatever length a record claims, so one bad record could end the server. This reads only what
//! is there.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

const MAX_DEPTH: usize = 32;
/// Named types can be used many times over, and items can take no bytes.
const MAX_JSON_BYTES: usize = 64 << 20;

enum Node {
    Null,
    Boolean,
    Integer,
    Float,
    Double,
    Bytes,
    Text,
    Fixed(usize),
    Enum(Vec<String>),
    Array(Arc<Node>),
    Map(Arc<Node>),
    Union(Vec<Arc<Node>>),
    Record(Vec<(String, Arc<Node>)>),
}

/// How a type is read, and what Kafka Connect would call it.
type Compiled = (Arc<Node>, Value);

/// The Connect name and parameters of a logical type.
fn add_meaning(connect: &mut Value, avro: &Value) {
    let name = match (avro["connect.name"].as_str(), avro["logicalType"].as_str().unwrap_or_default()) {
        (_, "decimal") => {
            let [precision, scale] = ["precision", "scale"].map(|key| avro[key].as_u64().unwrap_or(0).to_string());
            // Confluent's converter says 64 where Connect gives no precision.
            let is_unknown = avro["connect.name"].is_string() && precision == "64";
            let precision = if is_unknown { "38".into() } else { precision };
            connect["parameters"] = json!({"scale": scale, "connect.decimal.precision": precision});
            "org.apache.kafka.connect.data.Decimal"
        }
        (Some(name), _) => name,
        (_, "date") => "io.debezium.time.Date",
        (_, "time-millis") => "io.debezium.time.Time",
        (_, "time-micros") => "io.debezium.time.MicroTime",
        (_, "local-timestamp-millis") => "io.debezium.time.Timestamp",
        (_, "local-timestamp-micros") => "io.debezium.time.MicroTimestamp",
        (_, "local-timestamp-nanos") => "io.debezium.time.NanoTimestamp",
        (_, other) => &format!("avro.{other}"),
    };
    connect["name"] = name.into();
}

/// The named types so far, by their full names.
#[derive(Default)]
pub struct Types(HashMap<String, Compiled>);

fn full_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.into() } else { format!("{namespace}.{name}") }
}

impl Types {
    /// A schema may use the named types of those that were added before it.
    pub fn add(&mut self, text: &str) -> Result<Schema> {
        let (root, connect) = self.compile(&serde_json::from_str(text)?, "", 0)?;
        let has =
            |name: &&str| connect["fields"].as_array().is_some_and(|all| all.iter().any(|it| it["field"] == *name));
        let is_debezium = ["op", "source", "after"].iter().all(has) || ["source", "tableChanges"].iter().all(has);
        Ok(Schema { root, is_debezium, connect: connect.to_string() })
    }

    fn compile(&mut self, avro: &Value, namespace: &str, depth: usize) -> Result<Compiled> {
        ensure!(depth <= MAX_DEPTH, "the schema nests deeper than {MAX_DEPTH}");
        let (node, name) = match avro {
            Value::Object(_) => return self.compile_object(avro, namespace, depth),
            Value::Array(branches) => {
                let compiled = branches.iter().map(|branch| self.compile(branch, namespace, depth + 1));
                let (nodes, mut connect): (Vec<_>, Vec<_>) = compiled.collect::<Result<_>>()?;
                connect.retain(|branch| branch["type"] != "null");
                let only = connect.pop().filter(|_| connect.is_empty());
                return Ok((Node::Union(nodes).into(), only.unwrap_or(json!({"type": "string"}))));
            }
            _ => match avro.as_str().context("a type is no name, list or object")? {
                "null" => (Node::Null, "null"),
                "boolean" => (Node::Boolean, "boolean"),
                "int" => (Node::Integer, "int32"),
                "long" => (Node::Integer, "int64"),
                "float" => (Node::Float, "float"),
                "double" => (Node::Double, "double"),
                "bytes" => (Node::Bytes, "bytes"),
                "string" => (Node::Text, "string"),
                name => {
                    let known = self.0.get(&full_name(name, namespace)).or(self.0.get(name)).cloned();
                    return known.with_context(|| format!("the type {name:?} is unknown, or contains itself"));
                }
            },
        };
        Ok((node.into(), json!({"type": name})))
    }

    fn compile_object(&mut self, avro: &Value, namespace: &str, depth: usize) -> Result<Compiled> {
        let name = avro["name"].as_str().map(|name| full_name(name, avro["namespace"].as_str().unwrap_or(namespace)));
        let own_namespace = name.as_ref().map_or(namespace, |name| name.rsplit_once('.').map_or("", |(own, _)| own));
        let list = |key: &str| avro[key].as_array().with_context(|| format!("a type has no {key}"));
        let (node, mut connect): Compiled = match avro["type"].as_str() {
            Some("record") => {
                let mut nodes = Vec::new();
                let mut fields = Vec::new();
                for field in list("fields")? {
                    let name = field["name"].as_str().context("a field has no name")?;
                    let (node, mut connect) = self.compile(&field["type"], own_namespace, depth + 1)?;
                    connect["field"] = name.into();
                    nodes.push((Value::from(name).to_string(), node));
                    fields.push(connect);
                }
                (Node::Record(nodes).into(), json!({"type": "struct", "fields": fields}))
            }
            Some("enum") => {
                (Node::Enum(list("symbols")?.iter().map(Value::to_string).collect()).into(), json!({"type": "string"}))
            }
            Some("fixed") => {
                let size = avro["size"].as_u64().context("a fixed type has no size")?;
                (Node::Fixed(size.try_into()?).into(), json!({"type": "bytes"}))
            }
            Some("array") => {
                let (item, connect) = self.compile(&avro["items"], namespace, depth + 1)?;
                (Node::Array(item).into(), json!({"type": "array", "items": connect}))
            }
            Some("map") => {
                (Node::Map(self.compile(&avro["values"], namespace, depth + 1)?.0).into(), json!({"type": "map"}))
            }
            _ => self.compile(&avro["type"], namespace, depth + 1)?,
        };
        if avro["type"].is_string() {
            add_meaning(&mut connect, avro);
        }
        ensure!(connect.to_string().len() <= MAX_JSON_BYTES / 64, "the schema is too large");
        self.0.extend(name.map(|name| (name, (node.clone(), connect.clone()))));
        Ok((node, connect))
    }
}

pub struct Schema {
    root: Arc<Node>,
    connect: String,
    /// Its records are Debezium's change events.
    pub is_debezium: bool,
}

impl Schema {
    /// `{"schema": ..., "payload": ...}`.
    pub fn to_json(&self, record: &[u8]) -> Result<String> {
        let mut reader = Reader { rest: record, json: format!(r#"{{"schema":{},"payload":"#, self.connect) };
        reader.value(&self.root, 0)?;
        ensure!(reader.rest.is_empty(), "it is longer than its schema says");
        Ok(reader.json + "}")
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    json: String,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).context("it is shorter than its schema says")
    }

    fn integer(&mut self) -> Result<i64> {
        let mut zigzag = 0_u64;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
            }
        }
        bail!("a number is too long")
    }

    fn length(&mut self) -> Result<usize> {
        self.integer()?.try_into().context("a length or an index is negative")
    }

    fn text(&mut self) -> Result<String> {
        let length = self.length()?;
        Ok(serde_json::to_string(std::str::from_utf8(self.take(length)?)?)?)
    }

    fn binary(&mut self, length: usize) -> Result<String> {
        Ok(format!("\"{}\"", STANDARD.encode(self.take(length)?)))
    }

    /// The items of an array, or with `has_keys` the entries of a map.
    fn blocks(&mut self, item: &Node, has_keys: bool, depth: usize) -> Result<()> {
        let mut separator = "";
        loop {
            let count = self.integer()?;
            match count {
                0 => return Ok(()),
                // The block's size in bytes follows.
                ..0 => _ = self.integer()?,
                _ => {}
            }
            for _ in 0..count.unsigned_abs() {
                let key = if has_keys { self.text()? + ":" } else { String::new() };
                self.json.extend([std::mem::replace(&mut separator, ","), &key]);
                self.value(item, depth + 1)?;
            }
        }
    }

    fn value(&mut self, node: &Node, depth: usize) -> Result<()> {
        ensure!(self.json.len() <= MAX_JSON_BYTES && depth <= 2 * MAX_DEPTH, "it is too large, or nests too deep");
        let number = |text: String, is_finite| if is_finite { text } else { format!("\"{text}\"") };
        let text = match node {
            Node::Null => "null".into(),
            Node::Boolean => (self.take(1)?[0] != 0).to_string(),
            Node::Integer => self.integer()?.to_string(),
            Node::Float => {
                let value = f32::from_le_bytes(self.take(4)?.try_into()?);
                number(format!("{value:?}"), value.is_finite())
            }
            Node::Double => {
                let value = f64::from_le_bytes(self.take(8)?.try_into()?);
                number(format!("{value:?}"), value.is_finite())
            }
            Node::Bytes => self.length().and_then(|length| self.binary(length))?,
            Node::Fixed(size) => self.binary(*size)?,
            Node::Text => self.text()?,
            Node::Enum(symbols) => symbols.get(self.length()?).context("an enum has no such symbol")?.clone(),
            Node::Union(branches) => {
                let branch = branches.get(self.length()?).context("a union has no such branch")?;
                return self.value(branch, depth + 1);
            }
            Node::Array(item) => {
                self.json.push('[');
                self.blocks(item, false, depth).map(|()| "]".into())?
            }
            Node::Map(value) => {
                self.json.push('{');
                self.blocks(value, true, depth).map(|()| "}".into())?
            }
            Node::Record(fields) => {
                self.json.push('{');
                for (index, (name, field)) in fields.iter().enumerate() {
                    self.json.extend([if index > 0 { "," } else { "" }, name, ":"]);
                    self.value(field, depth + 1)?;
                }
                "}".into()
            }
        };
        self.json.push_str(&text);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{Types, Value};

    fn payload(schema: &str, record: &[u8]) -> anyhow::Result<String> {
        let json = Types::default().add(schema)?.to_json(record)?;
        Ok(serde_json::from_str::<Value>(&json)?["payload"].to_string())
    }

    #[test]
    fn the_examples_of_the_specification_are_read() {
        let record =
            r#"{"type":"record","name":"t","fields":[{"name":"a","type":"long"},{"name":"b","type":"string"}]}"#;
        assert_eq!(payload(record, b"\x36\x06foo").unwrap(), r#"{"a":27,"b":"foo"}"#);
        assert_eq!(payload(r#"{"type":"array","items":"long"}"#, b"\x04\x06\x36\x00").unwrap(), "[3,27]");
        assert_eq!(payload(r#"["null","string"]"#, b"\x02\x02a").unwrap(), r#""a""#);
        assert_eq!(payload(r#""long""#, b"\x7f").unwrap(), "-64");
    }

    #[test]
    fn a_length_that_the_record_only_claims_is_an_error() {
        let huge = b"\xfe\xff\xff\xff\x0f";
        assert!(payload(r#""bytes""#, huge).is_err());
        assert!(payload(r#"{"type":"array","items":"long"}"#, huge).is_err());
    }
}
