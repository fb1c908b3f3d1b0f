//! What Debezium sends in place of a large value that an update has left as it was.
//!
//! The forms are those of `UnchangedToastedPlaceholder` in its PostgreSQL connector, and of Oracle's large objects.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use arrow::datatypes::i256;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use md5::{Digest, Md5};
use serde_json::json;
use serde_json::value::RawValue;

use super::columns::decimal_text;
use crate::json::{entries, items, text_of};

const DEFAULT: &str = "__debezium_unavailable_value";
/// The hexadecimal form of a shorter placeholder could well be a real value.
const LEAST_BYTES_FOR_HEX: usize = 8;
/// No form takes more JSON than this for each byte of the placeholder, so longer values are not even parsed.
const MAX_JSON_PER_BYTE: usize = 128;

#[derive(Clone)]
pub struct Placeholder {
    bytes: Vec<u8>,
    text: String,
    /// Its forms as a JSON string: text, binary in each `binary.handling.mode`, and an hstore as JSON.
    strings: Vec<String>,
    /// The one element of an array of UUIDs.
    uuid: String,
}

impl Default for Placeholder {
    fn default() -> Self {
        Self::of(DEFAULT.into())
    }
}

impl Placeholder {
    /// Takes the connector's `unavailable.value.placeholder`: text, or `hex:` and bytes.
    pub fn parse(setting: &str) -> Result<Self> {
        let bytes = match setting.strip_prefix("hex:") {
            Some(digits) => hex::decode(digits).context("what follows hex: is not hexadecimal")?,
            None => setting.into(),
        };
        ensure!(!bytes.is_empty(), "an empty placeholder cannot be told from an empty value");
        Ok(Self::of(bytes))
    }

    fn of(bytes: Vec<u8>) -> Self {
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let hstore = json!({&text: &text}).to_string();
        let mut strings = vec![text.clone(), STANDARD.encode(&bytes), URL_SAFE.encode(&bytes), hstore];
        if bytes.len() >= LEAST_BYTES_FOR_HEX {
            strings.push(hex::encode(&bytes));
        }
        // As Java's `UUID.nameUUIDFromBytes`.
        let uuid = uuid::Builder::from_md5_bytes(Md5::digest(&bytes).into()).into_uuid().to_string();
        Self { bytes, text, strings, uuid }
    }

    /// Whether `value` is this placeholder, in the form of any type.
    pub fn matches(&self, value: &RawValue) -> bool {
        match value.get().as_bytes() {
            json if json.len() > MAX_JSON_PER_BYTE * self.bytes.len() => false,
            [b'"', ..] => self.is_string(value),
            [b'[', ..] => items(value).is_ok_and(|items| self.is_array(&items)),
            [b'{', ..] => entries(value).is_ok_and(|entries| self.is_map(&entries)),
            _ => false,
        }
    }

    fn is_string(&self, value: &RawValue) -> bool {
        string(value).is_some_and(|text| self.strings.iter().any(|form| *form == text))
    }

    fn is_map(&self, entries: &[(String, &RawValue)]) -> bool {
        matches!(entries, [(key, value)] if *key == self.text && string(value).is_some_and(|text| text == *key))
    }

    /// An array of text, binary or UUIDs has it as its one element. An array of numbers has one for each byte.
    fn is_array(&self, items: &[&RawValue]) -> bool {
        if let [only] = items
            && (self.is_string(only) || string(only).is_some_and(|text| text == self.uuid))
        {
            return true;
        }
        // Java's bytes are signed.
        let pairs = || items.iter().zip(self.bytes.iter().map(|byte| byte.cast_signed()));
        items.len() == self.bytes.len()
            && (pairs().all(|(item, byte)| number(item) == Some(byte.into())) || is_scaled(pairs()))
    }
}

/// Copies nothing unless the string has an escape.
fn string(value: &RawValue) -> Option<Cow<'_, str>> {
    let content = value.get().strip_prefix('"')?.strip_suffix('"')?;
    if content.contains('\\') { text_of(value).ok() } else { Some(content.into()) }
}

/// A JSON number, or a `VariableScaleDecimal`.
fn number(value: &RawValue) -> Option<f64> {
    if !value.get().starts_with('{') {
        return value.get().parse().ok();
    }
    let members = entries(value).ok()?;
    let member = |name: &str| members.iter().find(|(own, _)| own == name).map(|(_, value)| *value);
    decimal_text(member("value")?, member("scale")?.get().parse().ok()?).ok()?.parse().ok()
}

/// Whether each item is its byte as a decimal in base64. Only a schema has the scale, so any will do that all share.
fn is_scaled<'a>(pairs: impl Iterator<Item = (&'a &'a RawValue, i8)>) -> bool {
    let unscaled = |(item, byte): (&&RawValue, i8)| {
        let digits = item.get().starts_with('"').then(|| decimal_text(item, 0).ok())??;
        Some((i256::from_string(&digits)?, i256::from(byte)))
    };
    let Some(pairs) = pairs.map(unscaled).collect::<Option<Vec<_>>>() else { return false };
    let mut factors = std::iter::successors(Some(i256::ONE), |factor| factor.checked_mul(i256::from(10)));
    factors.any(|factor| pairs.iter().all(|(unscaled, byte)| byte.checked_mul(factor) == Some(*unscaled)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(setting: &str, json: &str) -> bool {
        Placeholder::parse(setting).unwrap().matches(serde_json::from_str(json).unwrap())
    }

    #[test]
    fn bytes_are_signed_and_keep_one_scale() {
        for json in ["[95, 0, -1]", "[95.0, 0.0, -1.0]", r#"["JRw=", "AA==", "nA=="]"#, r#""XwD/""#, r#"["XwD_"]"#] {
            assert!(matches("hex:5f00ff", json), "{json}");
        }
        for json in ["[95, 0, 255]", "[95, 0]", "[950, 0, -10]", r#"["JRw=", "AA==", "/w=="]"#, r#""5f00ff""#, "[]"] {
            assert!(!matches("hex:5f00ff", json), "{json}");
        }
    }

    #[test]
    fn a_setting_must_have_bytes() {
        assert!(["", "hex:", "hex:5", "hex:zz"].iter().all(|setting| Placeholder::parse(setting).is_err()));
    }
}
