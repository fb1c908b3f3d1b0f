//! The token that ties a Flight SQL transaction to a connection.
//!
//! ADBC's ingest names no transaction, but its driver sends back whatever token a reply gives it. So a token is issued
//! that holds the transaction's id in front of the caller's own token, which alone decides who the caller is.
//!
//! The driver takes the token of an action's reply on another thread, and now and then makes its next call first. An
//! ingest would then commit by itself. So the connection gets an id from a reply that it does wait for, and a server
//! remembers what it has last told that connection, and prefers that to an older token.

use std::collections::HashMap;
use std::sync::Arc;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use lakerun_tables::{Result, error};
use parking_lot::Mutex;
use tonic::metadata::AsciiMetadataValue;
use uuid::Uuid;

const PREFIX: &str = "lakerun-c1.";
/// Past this, the older half is forgotten.
const MAX_REMEMBERED: usize = 20_000;

/// When a token was issued, in milliseconds and later than the one before it, and its transaction.
type Word = (i64, Option<Uuid>);

/// What this server has last told each connection.
#[derive(Clone, Default)]
pub(super) struct Told(Arc<Mutex<HashMap<Uuid, Word>>>);

#[derive(Clone, Default)]
pub(crate) struct Connection {
    pub id: Option<Uuid>,
    issued_ms: i64,
    pub transaction: Option<Uuid>,
    /// The caller's own. `Err` if the header has another form.
    pub(super) token: Option<Result<String, ()>>,
    told: Told,
}

fn parse(text: &str) -> Option<(Uuid, Word)> {
    let (id, rest) = text.split_once('_')?;
    let (issued_ms, transaction) = rest.split_once('_')?;
    let transaction = if transaction.is_empty() { None } else { Some(transaction.parse().ok()?) };
    Some((id.parse().ok()?, (issued_ms.parse().ok()?, transaction)))
}

impl Connection {
    /// Some drivers send the token that they were given beside their own.
    pub(super) fn of(headers: &HeaderMap, told: &Told) -> Result<Self> {
        let mut connection = Self { told: told.clone(), ..Self::default() };
        for header in headers.get_all(AUTHORIZATION) {
            let pair = header.to_str().ok().and_then(|header| header.split_once(' '));
            let token = pair.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
            let Some((ours, own)) = token.and_then(|token| token.strip_prefix(PREFIX)?.split_once('.')) else {
                connection.token = Some(token.map(Into::into).ok_or(()));
                continue;
            };
            let (id, word) = parse(ours).ok_or_else(|| error!(Unauthenticated, "the connection's token is damaged"))?;
            let last = told.0.lock().get(&id).copied().filter(|last| last.0 > word.0).unwrap_or(word);
            (connection.id, (connection.issued_ms, connection.transaction)) = (Some(id), last);
            connection.token = connection.token.or((!own.is_empty()).then(|| Ok(own.into())));
        }
        Ok(connection)
    }

    /// The `authorization` header for this connection in another transaction, or in none.
    pub fn header_for(&self, transaction: Option<Uuid>) -> Option<AsciiMetadataValue> {
        let id = self.id.unwrap_or_else(Uuid::new_v4);
        let issued_ms = chrono::Utc::now().timestamp_millis().max(self.issued_ms.saturating_add(1));
        if self.id.is_some() {
            let mut told = self.told.0.lock();
            if told.len() >= MAX_REMEMBERED {
                let mut times: Vec<_> = told.values().map(|word| word.0).collect();
                let middle_ms = *times.select_nth_unstable(MAX_REMEMBERED / 2).1;
                told.retain(|_, word| word.0 > middle_ms);
            }
            told.insert(id, (issued_ms, transaction));
        }
        let (transaction, own) = (transaction.map(|id| id.to_string()), self.token.clone().and_then(Result::ok));
        let (transaction, own) = (transaction.unwrap_or_default(), own.unwrap_or_default());
        let mut header: AsciiMetadataValue =
            format!("Bearer {PREFIX}{id}_{issued_ms}_{transaction}.{own}").parse().ok()?;
        header.set_sensitive(true);
        Some(header)
    }
}
