//! Table names: parts between dots, with backticks around a part that holds one.

use lakerun_base::error::quoted;
use lakerun_base::{Result, fail};

const MAX_PARTS: usize = 16;
const MAX_PART_BYTES: usize = 255;
/// What Spark calls its default catalog.
const SPARK_CATALOG: &str = "spark_catalog";

/// The levels of a namespace, by the rules for a table's name.
pub fn split_namespace(namespace: &str) -> Result<Vec<String>> {
    let mut levels = split(&format!("{namespace}.table"))?;
    levels.pop();
    Ok(levels)
}

/// The inverse of [`lakerun_base::join_name`]. No part can lead out of its folder.
pub(crate) fn split(name: &str) -> Result<Vec<String>> {
    let mut parts = Vec::new();
    let mut part = String::new();
    let mut in_quotes = false;
    let mut letters = name.chars().peekable();
    while let Some(letter) = letters.next() {
        match letter {
            '`' if in_quotes && letters.next_if_eq(&'`').is_some() => part.push('`'),
            '`' => in_quotes = !in_quotes,
            '.' if !in_quotes && parts.len() == MAX_PARTS => break,
            '.' if !in_quotes => parts.push(std::mem::take(&mut part)),
            _ => part.push(letter),
        }
    }
    parts.push(part);
    let is_unfit = |part: &String| {
        matches!(part.as_str(), "" | "." | "..")
            || part.len() > MAX_PART_BYTES
            || part.contains(|letter: char| letter.is_control() || letter == '/' || letter == '\\')
    };
    if in_quotes || parts.iter().any(is_unfit) {
        fail!(
            InvalidRequest,
            "the table name {} has a part that is empty, too long, or holds a slash or control character",
            quoted(name)
        );
    }
    if !(2..=MAX_PARTS).contains(&parts.len()) {
        fail!(InvalidRequest, "the table name {} is not [catalog.]namespace.table, nor a saved table", quoted(name));
    }
    Ok(parts)
}

/// Whether `given` looks like a typo for the catalog name `known`. Case, `-` and `_` do not count, and a longer name
/// allows more edits.
pub(crate) fn is_near_miss(given: &str, known: &str) -> bool {
    let plain = |name: &str| name.to_lowercase().replace(['-', '_'], "");
    let max_edits = match known.chars().count() {
        0..3 => 0,
        3..8 => 1,
        _ => 2,
    };
    given != SPARK_CATALOG && strsim::osa_distance(&plain(given), &plain(known)) <= max_edits
}

#[cfg(test)]
mod tests {
    use super::is_near_miss;

    #[test]
    fn a_typo_is_a_near_miss_and_another_word_is_not() {
        for given in ["stagin", "Staging", "stagnig", "stagingg", "sta-ging"] {
            assert!(is_near_miss(given, "staging"), "{given}");
        }
        for (given, known) in [("spark_catalog", "spark-catalog"), ("hive", "staging"), ("a", "b"), ("dev", "prod")] {
            assert!(!is_near_miss(given, known), "{given}");
        }
    }
}
