//! Messages as JSON: proto field names, short lower-case enum values, and 64-bit integers as strings.

use std::sync::LazyLock;

use prost::Name;
use prost_reflect::{
    DescriptorPool, DynamicMessage, EnumDescriptor, EnumValueDescriptor, FieldDescriptor, Kind, MessageDescriptor,
    ReflectMessage, SerializeOptions,
};
use serde_json::{Map, Value, json};

pub(crate) static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(crate::DESCRIPTORS).expect("the build script wrote valid descriptors"));

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct JsonError(String);

fn descriptor<M: Name>() -> MessageDescriptor {
    POOL.get_message_by_name(&M::full_name()).expect("every message is in its own descriptors")
}

/// `MODE_APPEND` is `append`. The zero value, `..._UNSPECIFIED`, shows where the prefix ends.
fn short_name(kind: &EnumDescriptor, value: &EnumValueDescriptor) -> String {
    value.name()[kind.default_value().name().len() - "UNSPECIFIED".len()..].to_lowercase()
}

/// One of the protocol's enums.
pub trait Enum: Copy + Into<i32> + TryFrom<i32> {
    const NAME: &str;
}

macro_rules! enums {
    ($($name:ident),+) => {$(
        impl Enum for crate::v1::$name {
            const NAME: &str = concat!("lakerun.v1.", stringify!($name));
        }
    )+};
}
enums!(Action, AttemptState, DeleteMode, Format, MirrorState, Mode, PipeMode, PipeState, RunState, SchemaChanges);

fn enum_descriptor<E: Enum>() -> EnumDescriptor {
    POOL.get_enum_by_name(E::NAME).expect("every enum is in its own descriptors")
}

pub fn enum_name<E: Enum>(value: E) -> String {
    let kind = enum_descriptor::<E>();
    kind.get_value(value.into()).map(|value| short_name(&kind, &value)).unwrap_or_default()
}

pub fn parse_enum<E: Enum>(name: &str) -> Result<E, JsonError> {
    let kind = enum_descriptor::<E>();
    let found = kind.values().find(|value| short_name(&kind, value) == name.replace('-', "_"));
    found.and_then(|value| value.number().try_into().ok()).ok_or_else(|| JsonError(format!("it {}", choices(&kind))))
}

fn choices(kind: &EnumDescriptor) -> String {
    format!(
        "must be one of {}",
        kind.values().skip(1).map(|value| short_name(kind, &value)).collect::<Vec<_>>().join(", ")
    )
}

pub fn to_value<M: Name>(message: &M) -> Value {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).expect("a message fits its own descriptor");
    let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
    let mut json =
        dynamic.serialize_with_options(serde_json::value::Serializer, &options).expect("messages are plain data");
    shorten(&mut json, &dynamic.descriptor());
    json
}

pub fn to_bytes<M: Name>(message: &M) -> Vec<u8> {
    to_value(message).to_string().into_bytes()
}

fn items<'a>(field: &FieldDescriptor, value: &'a mut Value) -> Vec<&'a mut Value> {
    if value.is_null() || field.is_map() {
        vec![]
    } else if value.is_array() && field.is_list() {
        value.as_array_mut().into_iter().flatten().collect()
    } else {
        vec![value]
    }
}

/// Also writes `null` for each unset field.
fn shorten(json: &mut Value, message: &MessageDescriptor) {
    for field in message.fields() {
        for item in items(&field, &mut json[field.name()]) {
            match field.kind() {
                Kind::Message(inner) => shorten(item, &inner),
                Kind::Enum(kind) => {
                    if let Some(value) = item.as_str().and_then(|name| kind.get_value_by_name(name)) {
                        *item = short_name(&kind, &value).into();
                    }
                }
                _ => {}
            }
        }
    }
}

/// An empty body is an empty message.
pub fn from_bytes<M: Name + Default>(body: &[u8]) -> Result<M, JsonError> {
    let body = if body.is_empty() { b"{}" } else { body };
    from_value(serde_json::from_slice(body).map_err(|cause| JsonError(format!("the body is not JSON: {cause}")))?)
}

/// Ignores unknown keys, which a newer server may add to a reply.
pub fn from_reply<M: Name + Default>(body: &[u8]) -> Result<M, JsonError> {
    let mut object: Map<String, Value> = serde_json::from_slice(body).map_err(|cause| JsonError(cause.to_string()))?;
    object.retain(|key, _| descriptor::<M>().get_field_by_name(key).is_some());
    from_value(object.into())
}

pub fn from_value<M: Name + Default>(mut json: Value) -> Result<M, JsonError> {
    check(&mut json, &descriptor::<M>(), "")?;
    let dynamic = DynamicMessage::deserialize(descriptor::<M>(), json).map_err(|cause| JsonError(cause.to_string()))?;
    dynamic.transcode_to().map_err(|cause| JsonError(cause.to_string()))
}

fn shown(text: impl ToString) -> String {
    text.to_string().chars().take(200).collect()
}

/// Writes out the short forms that the protocol allows.
fn expand(field: &FieldDescriptor, value: &mut Value) {
    let parameter = |value: &Value| match value {
        Value::String(text) => json!({"value": text}),
        Value::Bool(flag) => json!({"value": flag.to_string(), "type": "boolean"}),
        Value::Number(number) => {
            json!({"value": number.to_string(), "type": if number.is_f64() { "double" } else { "bigint" }})
        }
        Value::Null => json!({}),
        other => other.clone(),
    };
    match (field.name(), value) {
        ("timestamp" | "after_timestamp", value @ Value::Number(_)) => *value = value.to_string().into(),
        ("parameters", Value::Object(all)) => all.values_mut().for_each(|value| *value = parameter(value)),
        ("columns" | "fields" | "inputs", Value::Array(all)) => {
            all.iter_mut().filter(|item| item.is_string()).for_each(|name| *name = json!({"name": name.take()}));
        }
        _ => {}
    }
}

/// Gives enum values their long names, and finds mistakes while it is known which key they are under.
fn check(json: &mut Value, message: &MessageDescriptor, path: &str) -> Result<(), JsonError> {
    let Value::Object(object) = json else {
        return Err(JsonError(format!("{} must be a JSON object", path.strip_suffix('.').unwrap_or("the body"))));
    };
    for (key, value) in object {
        let Some(field) = message.get_field_by_name(key) else {
            let known: Vec<_> = message.fields().map(|field| field.name().to_owned()).collect();
            return Err(JsonError(format!(
                "unknown key {:?}; the keys are {}",
                shown(format!("{path}{key}")),
                known.join(", ")
            )));
        };
        expand(&field, value);
        for item in items(&field, value) {
            match field.kind() {
                Kind::Message(inner) => check(item, &inner, &format!("{path}{key}."))?,
                Kind::Enum(kind) => {
                    let Some(value) = kind.values().find(|value| *item == short_name(&kind, value)) else {
                        return Err(JsonError(format!("{path}{key} is {}, and {}", shown(item), choices(&kind))));
                    };
                    *item = value.name().into();
                }
                _ => {}
            }
        }
        let mut alone = Value::Object(Map::from_iter([(key.clone(), value.take())]));
        if let Err(cause) = DynamicMessage::deserialize(message.clone(), &alone) {
            return Err(JsonError(format!("{path}{key}: {}", shown(cause))));
        }
        *value = alone[key.as_str()].take();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::{BeginRunRequest, Mode, Receipt, Run, RunState};

    #[test]
    fn zero_values_are_written_and_enums_are_short() {
        let json = to_value(&Run { state: RunState::Open.into(), mode: Mode::ErrorIfExists.into(), ..Run::default() });
        assert_eq!([&json["state"], &json["mode"], &json["rows"]], ["open", "error_if_exists", "0"]);
        assert_eq!((json.get("version"), &json["skipped"]), (Some(&Value::Null), &Value::Bool(false)));
        assert_eq!(from_value::<Run>(json).unwrap().mode(), Mode::ErrorIfExists);
    }

    #[test]
    fn large_integers_are_read_from_strings_and_numbers() {
        let receipt: Receipt = from_bytes(br#"{"attempt": "18446744073709551615", "rows": 9007199254740993}"#).unwrap();
        assert_eq!((receipt.attempt, receipt.rows), (u64::MAX, 9007199254740993));
    }

    #[test]
    fn mistakes_name_their_key() {
        let error = |body: &str| from_bytes::<BeginRunRequest>(body.as_bytes()).unwrap_err().to_string();
        assert!(error(r#"{"table": {"nmae": "x"}}"#).contains("table.nmae"));
        assert!(error(r#"{"partitionBy": []}"#).contains("partitionBy"));
        assert!(error(r#"{"mode": "upsert"}"#).contains("append, overwrite"));
        assert!(error(r#"{"lease_seconds": -1}"#).starts_with("lease_seconds"));
    }
}
