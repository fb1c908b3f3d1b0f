//! Statements that run on either database. Values are always bound, never spliced into the text.

use lakerun_tables::{Error, Reason, Result};
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::pool::PoolConnection;
use sqlx::query::Query;
use sqlx::{Any, AnyConnection, AnyPool, AssertSqlSafe, Row, Transaction};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Sqlite,
    Postgres,
}

pub(super) enum Arg {
    Number(Option<i64>),
    Text(Option<String>),
}

macro_rules! arg_from {
    ($($source:ty => $variant:ident($convert:expr);)+) => {$(
        impl From<$source> for Arg {
            fn from(value: $source) -> Self {
                Self::$variant($convert(value))
            }
        }
    )+};
}
arg_from! {
    i64 => Number(Some);
    Option<i64> => Number(std::convert::identity);
    bool => Number(|flag| Some(i64::from(flag)));
    String => Text(Some);
    &String => Text(|text: &String| Some(text.clone()));
    &str => Text(|text: &str| Some(text.to_owned()));
    Option<String> => Text(std::convert::identity);
}

macro_rules! args {
    ($($value:expr),*) => { vec![$($crate::ledger::sql::Arg::from($value)),*] };
}
pub(super) use args;

pub(super) fn failure(cause: sqlx::Error) -> Error {
    // SQLite's and PostgreSQL's codes for a full disk.
    let is_full =
        cause.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == "13" || code == "53100");
    let reason = match cause {
        _ if is_full => Reason::StorageFull,
        sqlx::Error::ColumnDecode { .. } | sqlx::Error::ColumnNotFound(_) => Reason::Internal,
        _ => Reason::Unavailable,
    };
    reason.because(format!("the ledger: {cause}"))
}

enum Connection {
    Plain(PoolConnection<Any>),
    /// Rolled back unless committed.
    Transaction(Transaction<'static, Any>),
}

pub(super) struct Session {
    connection: Connection,
    dialect: Dialect,
}

impl Session {
    pub async fn plain(pool: &AnyPool, dialect: Dialect) -> Result<Self> {
        Ok(Self { connection: Connection::Plain(pool.acquire().await.map_err(failure)?), dialect })
    }

    pub async fn transaction(pool: &AnyPool, dialect: Dialect) -> Result<Self> {
        let begin = if dialect == Dialect::Sqlite { "BEGIN IMMEDIATE" } else { "BEGIN" };
        Ok(Self { connection: Connection::Transaction(pool.begin_with(begin).await.map_err(failure)?), dialect })
    }

    pub async fn commit(self) -> Result<()> {
        match self.connection {
            Connection::Transaction(transaction) => transaction.commit().await.map_err(failure),
            Connection::Plain(_) => Ok(()),
        }
    }

    fn connection(&mut self) -> &mut AnyConnection {
        match &mut self.connection {
            Connection::Plain(connection) => connection,
            Connection::Transaction(transaction) => transaction,
        }
    }

    /// `{now}` stands for the database's clock, and `{lock}` for locking the rows read.
    fn query(&self, sql: &'static str, args: Vec<Arg>) -> Query<'static, Any, AnyArguments> {
        let (now, lock) = match self.dialect {
            Dialect::Sqlite => ("CAST(unixepoch('subsec') * 1000 AS BIGINT)", ""),
            Dialect::Postgres => ("CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)", "FOR UPDATE"),
        };
        let query = sqlx::query(AssertSqlSafe(sql.replace("{now}", now).replace("{lock}", lock)));
        args.into_iter().fold(query, |query, arg| match arg {
            Arg::Number(number) => query.bind(number),
            // PostgreSQL's text cannot hold a NUL.
            Arg::Text(text) => {
                query.bind(text.map(|text| if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text }))
            }
        })
    }

    pub async fn script(&mut self, sql: &'static str) -> Result<()> {
        sqlx::raw_sql(sql).execute(self.connection()).await.map(drop).map_err(failure)
    }

    /// Returns the number of rows changed.
    pub async fn run(&mut self, sql: &'static str, args: Vec<Arg>) -> Result<u64> {
        Ok(self.query(sql, args).execute(self.connection()).await.map_err(failure)?.rows_affected())
    }

    pub async fn all<T>(
        &mut self,
        sql: &'static str,
        args: Vec<Arg>,
        read: fn(&AnyRow) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.query(sql, args).fetch_all(self.connection()).await.map_err(failure)?.iter().map(read).collect()
    }

    pub async fn number(&mut self, sql: &'static str, args: Vec<Arg>) -> Result<i64> {
        Ok(self.all(sql, args, |row| row.try_get(0).map_err(failure)).await?.pop().unwrap_or(0))
    }
}
