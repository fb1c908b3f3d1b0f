//! Who may do what. Grants are matched against the place that a call resolves to, never against its spelling.

use std::sync::Arc;

use lakerun_base::error::quoted;
use lakerun_base::{Error, Result, fail};
use lakerun_lake::{Lake, Place};
use lakerun_ledger::{Owner, PipeDefinition};
use lakerun_storage::Uri;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grant {
    Read,
    Write,
    Commit,
    Admin,
}

impl Grant {
    /// As the configuration spells it.
    fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Commit => "commit",
            Self::Admin => "admin",
        }
    }
}

/// Any of these shows a table's runs.
pub const SEE: &[Grant] = &[Grant::Read, Grant::Write, Grant::Commit];

/// A table's name or location, in which `*` stands for any text.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
enum Pattern {
    Everything,
    Name(String),
    /// In the form of [`Uri::key`].
    Location(String),
}

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Ok(match text.as_str() {
            "*" => Self::Everything,
            _ if text.contains('/') => Self::Location(Uri::pattern_key(&text)?),
            _ => Self::Name(text),
        })
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

/// The keys of `[principals.NAME]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grants {
    read: Vec<Pattern>,
    write: Vec<Pattern>,
    commit: Vec<Pattern>,
    admin: Vec<Pattern>,
    open_runs: Option<u32>,
    open_streams: Option<u32>,
}

/// The principal behind a call.
#[derive(Clone, Debug)]
pub struct Caller {
    /// Empty on a server with no authentication.
    pub name: Arc<str>,
    grants: Arc<Grants>,
}

impl Caller {
    pub fn new(name: &str, grants: Arc<Grants>) -> Self {
        Self { name: name.into(), grants }
    }

    /// May do everything.
    pub fn anyone() -> Self {
        Self::new("", Arc::new(Grants { admin: vec![Pattern::Everything], ..Grants::default() }))
    }

    /// The owner of a run that begins in `transaction`, or in none.
    pub(crate) fn as_owner(&self, transaction: Option<&str>) -> Owner<'_> {
        Owner {
            name: &self.name,
            open_runs: self.grants.open_runs.map(Into::into),
            transaction_key: transaction.map(|transaction| self.transaction_key(transaction)),
        }
    }

    pub(crate) fn open_streams(&self) -> Option<u32> {
        self.grants.open_streams
    }

    /// Ids are the caller's own, so no principal reaches another's.
    pub(crate) fn transaction_key(&self, transaction: &str) -> String {
        format!("{:?} {transaction}", self.name)
    }

    fn patterns<'a>(&'a self, any_of: &'a [Grant]) -> impl Iterator<Item = &'a Pattern> {
        any_of.iter().chain([&Grant::Admin]).flat_map(|grant| match grant {
            Grant::Read => &self.grants.read,
            Grant::Write => &self.grants.write,
            Grant::Commit => &self.grants.commit,
            Grant::Admin => &self.grants.admin,
        })
    }

    pub fn has_everywhere(&self, any_of: &[Grant]) -> bool {
        self.patterns(any_of).any(|pattern| matches!(pattern, Pattern::Everything))
    }

    pub fn has(&self, any_of: &[Grant], place: &Place, lake: &Lake) -> bool {
        let names = std::cell::LazyCell::new(|| lake.names_of(place));
        self.patterns(any_of).any(|pattern| match pattern {
            Pattern::Everything => true,
            Pattern::Name(pattern) => names.iter().any(|name| matches(pattern, name)),
            Pattern::Location(pattern) => matches!(place, Place::Folder(_)) && matches(pattern, &place.key()),
        })
    }

    /// A pipe goes by the name `pipe:NAME`.
    pub fn check_pipe(&self, any_of: &[Grant], pipe: &str) -> Result<()> {
        let name = format!("pipe:{pipe}");
        let names_it = |it: &Pattern| matches!(it, Pattern::Name(it) if it.starts_with("pipe:") && matches(it, &name));
        if self.has_everywhere(any_of) || self.patterns(any_of).any(names_it) {
            Ok(())
        } else {
            self.refuse(any_of, &name)
        }
    }

    /// A pipe's retention reaches whichever tables its producers write, so it takes an admin of them all.
    pub fn check_definition(&self, pipe: &PipeDefinition) -> Result<()> {
        self.check_pipe(&[Grant::Admin], &pipe.name)?;
        // A source shows whatever it has, and its pipe writes wherever the mapping says.
        if pipe.source.is_some() && !self.has_everywhere(&[Grant::Admin]) {
            return self.refuse(&[Grant::Admin], "*, which a pipe's source needs");
        }
        let expires = pipe.maintenance.as_ref().is_some_and(|policy| policy.retain_seconds.is_some());
        if expires && !self.has_everywhere(&[Grant::Admin]) {
            return self.refuse(&[Grant::Admin], "*, which a pipe's retain_seconds needs");
        }
        Ok(())
    }

    pub fn check_everywhere(&self, any_of: &[Grant]) -> Result<()> {
        if self.has_everywhere(any_of) { Ok(()) } else { self.refuse(any_of, "*") }
    }

    /// `what` names the table in a way that tells the caller nothing new.
    pub fn check(&self, any_of: &[Grant], place: &Place, lake: &Lake, what: &str) -> Result<()> {
        if self.has(any_of, place, lake) { Ok(()) } else { self.refuse(any_of, what) }
    }

    fn refuse(&self, any_of: &[Grant], what: &str) -> Result<()> {
        let wanted: Vec<_> = any_of.iter().map(|grant| grant.name()).collect();
        fail!(NotPermitted, "principal {} has no {} grant on {what}", quoted(&self.name), wanted.join(" or "))
    }
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, text) in [("a.*", "a.b.c"), ("*.b", "a.b"), ("a*b*c", "abc"), ("a*b*c", "acbbc"), ("a", "a")] {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("a.*", "ab.c"), ("a*a", "a"), ("a*b*b", "ab"), ("a", "ab"), ("*b*c*", "cb")] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }
}
