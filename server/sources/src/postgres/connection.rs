//! One connection to a database, for queries, `COPY` or replication.
//!
//! `pgwire-replication` gives the messages and SCRAM. Its own client has no `COPY`, and reads ahead by a count of events
//! and not of bytes.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use lakerun_base::budget::KIB;
use lakerun_base::error::quoted;
use lakerun_base::{Error, Reason, Result, error, fail};
use md5::{Digest, Md5};
use pgwire_replication::Lsn;
use pgwire_replication::auth::ScramClient;
use pgwire_replication::protocol::{BackendMessage, ErrorFields, framing, parse_auth_request};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::address::{Address, SslMode};
use super::tls;

const PROTOCOL_VERSION: i32 = 3 << 16;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A database that says nothing for this long is taken to be gone.
pub const SILENCE: Duration = Duration::from_secs(300);
const READ_BYTES: usize = 256 * KIB;
/// A tag and a length.
const HEADER_BYTES: usize = 5;
/// Values are read as text, so their spelling must not depend on the database's settings.
const SETTINGS: [(&str, &str); 15] = [
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "iso_8601"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("standard_conforming_strings", "on"),
    ("search_path", "pg_catalog"),
    // A policy that would hide rows is then an error.
    ("row_security", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("jit", "off"),
];

trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Socket for T {}

pub struct Connection {
    socket: Box<dyn Socket>,
    buffer: BytesMut,
    /// How long an answer may take.
    pub patience: Duration,
}

/// A null is empty.
pub type Row = Vec<String>;

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn parse_lsn(text: &str) -> Result<u64> {
    Lsn::parse(text).map(Lsn::as_u64).map_err(lost)
}

pub fn lost(cause: impl std::fmt::Display) -> Error {
    error!(Unavailable, "the connection to PostgreSQL failed: {cause}")
}

/// `REQUEST_REFUSED` if the same statement would fail again.
fn refusal(payload: &[u8]) -> Error {
    let ErrorFields { code, message, .. } = ErrorFields::parse(payload);
    let code = code.unwrap_or_default();
    let passes = ["08", "40", "53", "55", "57", "58"].iter().any(|class| code.starts_with(class));
    let reason = if passes { Reason::Unavailable } else { Reason::RequestRefused };
    reason.because(format!("PostgreSQL says {} ({code})", quoted(&message.unwrap_or_default())))
}

fn row(mut payload: Bytes) -> Result<Row> {
    let count = payload.try_get_i16().map_err(lost)?;
    let mut value = |_| {
        let length = payload.try_get_i32().map_err(lost)?.max(0) as usize;
        Ok(String::from_utf8_lossy(&payload.split_to(length.min(payload.len()))).into())
    };
    (0..count).map(&mut value).collect()
}

async fn open_socket(address: &Address) -> Result<Box<dyn Socket>> {
    let Address { host, port, ssl_mode, .. } = address;
    if host.starts_with('/') {
        return Ok(Box::new(UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await.map_err(lost)?));
    }
    let mut socket = TcpStream::connect((host.as_str(), *port)).await.map_err(lost)?;
    socket.set_nodelay(true).map_err(lost)?;
    if *ssl_mode == SslMode::Disable {
        return Ok(Box::new(socket));
    }
    framing::write_ssl_request(&mut socket).await.map_err(lost)?;
    match socket.read_u8().await.map_err(lost)? {
        b'S' => Ok(Box::new(tls::encrypt(address, socket).await?)),
        b'N' if *ssl_mode == SslMode::Prefer => Ok(Box::new(socket)),
        _ => Err(lost("the server offers no TLS, and sslmode asks for it")),
    }
}

impl Connection {
    pub async fn open(address: &Address) -> Result<Self> {
        Self::open_with(address, "false").await
    }

    pub async fn open_for_replication(address: &Address) -> Result<Self> {
        Self::open_with(address, "database").await
    }

    async fn open_with(address: &Address, replication: &str) -> Result<Self> {
        let open = async {
            let mut connection =
                Self { socket: open_socket(address).await?, buffer: BytesMut::new(), patience: SILENCE };
            let own = [
                ("user", &*address.user),
                ("database", &address.database),
                ("replication", replication),
                ("application_name", &address.application),
            ];
            let parameters = [&own[..], &SETTINGS].concat();
            framing::write_startup_message(&mut connection.socket, PROTOCOL_VERSION, &parameters)
                .await
                .map_err(lost)?;
            connection.authenticate(address).await?;
            connection.await_tag(b'Z').await.map(|_| connection)
        };
        let opened = timeout(CONNECT_TIMEOUT, open).await.unwrap_or_else(|_| Err(lost("it does not answer")));
        opened.map_err(|error| error.with_reason(Reason::Unavailable))
    }

    /// The code of the server's next request for authentication, and its data.
    async fn challenge(&mut self) -> Result<(i32, Vec<u8>)> {
        let payload = self.await_tag(b'R').await?;
        parse_auth_request(&payload).map(|(code, data)| (code, data.to_vec())).map_err(lost)
    }

    async fn respond(&mut self, response: &[u8]) -> Result<(i32, Vec<u8>)> {
        framing::write_password_message(&mut self.socket, response).await.map_err(lost)?;
        self.challenge().await
    }

    async fn authenticate(&mut self, Address { user, password, .. }: &Address) -> Result<()> {
        let md5 = |first: &str, second: &[u8]| hex::encode(Md5::digest([first.as_bytes(), second].concat()));
        let (code, _) = match self.challenge().await? {
            (3, _) => self.respond(format!("{password}\0").as_bytes()).await?,
            (5, salt) => {
                self.respond(format!("md5{}\0", md5(&md5(password, user.as_bytes()), &salt)).as_bytes()).await?
            }
            (10, _) => {
                let scram = ScramClient::new("");
                let prepared = stringprep::saslprep(password).unwrap_or(password.into());
                let first = scram.client_first.as_bytes();
                let opening = [b"SCRAM-SHA-256\0", &(first.len() as i32).to_be_bytes()[..], first].concat();
                let server_first = String::from_utf8(self.respond(&opening).await?.1).map_err(lost)?;
                let (proof, transcript, salted) = scram.client_final(&prepared, &server_first).map_err(lost)?;
                let server_final = String::from_utf8(self.respond(proof.as_bytes()).await?.1).map_err(lost)?;
                ScramClient::verify_server_final(&server_final, &salted, &transcript).map_err(lost)?;
                self.challenge().await?
            }
            other => other,
        };
        if code != 0 {
            fail!(Unavailable, "PostgreSQL asks for an authentication other than a password or a certificate");
        }
        Ok(())
    }

    /// The length of the first message, once all of it has arrived.
    fn whole_length(&self) -> Option<usize> {
        let length = u32::from_be_bytes(self.buffer.get(1..HEADER_BYTES)?.try_into().ok()?) as usize + 1;
        (length <= self.buffer.len()).then_some(length.max(HEADER_BYTES))
    }

    pub fn has_message(&self) -> bool {
        self.whole_length().is_some()
    }

    /// The next message that has arrived. The server's error is returned as one.
    pub fn arrived(&mut self) -> Result<Option<BackendMessage>> {
        let Some(length) = self.whole_length() else { return Ok(None) };
        let tag = self.buffer[0];
        self.buffer.advance(HEADER_BYTES);
        let payload = self.buffer.split_to(length - HEADER_BYTES).freeze();
        if tag == b'E' { Err(refusal(&payload)) } else { Ok(Some(BackendMessage { tag, payload })) }
    }

    /// Waits for more bytes, and returns how many came. Nothing is lost if it is dropped.
    pub async fn fill(&mut self) -> Result<usize> {
        if self.buffer.capacity() - self.buffer.len() < READ_BYTES / 4 {
            self.buffer.reserve(READ_BYTES);
        }
        match self.socket.read_buf(&mut self.buffer).await.map_err(lost)? {
            0 => Err(lost("the server has closed it")),
            count => Ok(count),
        }
    }

    pub async fn next(&mut self) -> Result<BackendMessage> {
        loop {
            if let Some(message) = self.arrived()? {
                return Ok(message);
            }
            timeout(self.patience, self.fill()).await.map_err(|_| lost("it does not answer"))??;
        }
    }

    /// Passes over all other messages.
    pub async fn await_tag(&mut self, wanted: u8) -> Result<Bytes> {
        loop {
            let BackendMessage { tag, payload } = self.next().await?;
            if tag == wanted {
                return Ok(payload);
            }
        }
    }

    pub async fn send(&mut self, sql: &str) -> Result<()> {
        framing::write_query(&mut self.socket, sql).await.map_err(lost)
    }

    pub async fn send_copy_data(&mut self, data: &[u8]) -> Result<()> {
        framing::write_copy_data(&mut self.socket, data).await.map_err(lost)
    }

    /// The outer error ends the connection, and the inner one only the statement.
    pub async fn attempt(&mut self, sql: &str) -> Result<Result<Vec<Row>>> {
        self.send(sql).await?;
        let mut rows = Vec::new();
        loop {
            match self.next().await {
                Ok(BackendMessage { tag: b'D', payload }) => rows.push(row(payload)?),
                Ok(BackendMessage { tag: b'Z', .. }) => return Ok(Ok(rows)),
                Ok(_) => {}
                Err(error) => {
                    let goes_on = matches!(timeout(CONNECT_TIMEOUT, self.await_tag(b'Z')).await, Ok(Ok(_)));
                    return if goes_on { Ok(Err(error)) } else { Err(error.with_reason(Reason::Unavailable)) };
                }
            }
        }
    }

    pub async fn query(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.attempt(sql).await?
    }

    /// The first value of the last row.
    pub async fn value(&mut self, sql: &str) -> Result<String> {
        self.query(sql).await?.pop().and_then(|row| row.into_iter().next()).ok_or_else(|| lost("a query gave no row"))
    }

    /// Each row of a `SELECT`, by its columns' names.
    pub async fn select<T: DeserializeOwned>(&mut self, sql: &str) -> Result<Vec<T>> {
        let rows = self.query(&format!("SELECT row_to_json(found) FROM ({sql}) found")).await?;
        rows.iter().flatten().map(|json| Ok(serde_json::from_str(json)?)).collect()
    }
}
