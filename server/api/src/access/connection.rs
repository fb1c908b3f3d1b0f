//! The token that ties a Flight SQL transaction to a connection.
//!
//! ADBC's ingest names no transaction, but its driver sends back whatever token a reply gives it. So a token is issued
//! that holds the transaction's id in front of the caller's own token, which alone decides who the caller is.

use http::HeaderMap;
use http::header::AUTHORIZATION;
use lakerun_tables::{Result, error};
use tonic::metadata::AsciiMetadataValue;
use uuid::Uuid;

const PREFIX: &str = "lakerun-c1.";

#[derive(Clone, Default)]
pub(crate) struct Connection {
    pub transaction: Option<Uuid>,
    /// The caller's own. `Err` if the header has another form.
    pub(super) token: Option<Result<String, ()>>,
}

impl Connection {
    /// Some drivers send the token that they were given beside their own.
    pub fn of(headers: &HeaderMap) -> Result<Self> {
        let mut connection = Self::default();
        for header in headers.get_all(AUTHORIZATION) {
            let pair = header.to_str().ok().and_then(|header| header.split_once(' '));
            let token = pair.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
            let Some((id, own)) = token.and_then(|token| token.strip_prefix(PREFIX)?.split_once('.')) else {
                connection.token = Some(token.map(Into::into).ok_or(()));
                continue;
            };
            let id = (!id.is_empty())
                .then(|| id.parse().map_err(|_| error!(Unauthenticated, "the connection's token is damaged")));
            connection.transaction = id.transpose()?;
            connection.token = connection.token.or((!own.is_empty()).then(|| Ok(own.into())));
        }
        Ok(connection)
    }

    /// The `authorization` header for this connection in another transaction, or in none.
    pub fn header_for(&self, transaction: Option<Uuid>) -> Option<AsciiMetadataValue> {
        let (id, own) = (transaction.map(|id| id.to_string()), self.token.clone().and_then(Result::ok));
        let mut header: AsciiMetadataValue =
            format!("Bearer {PREFIX}{}.{}", id.unwrap_or_default(), own.unwrap_or_default()).parse().ok()?;
        header.set_sensitive(true);
        Some(header)
    }
}
