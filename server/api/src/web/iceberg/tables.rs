//! The requests about tables. No reply has storage credentials.

use axum::response::IntoResponse;
use http::{HeaderValue, StatusCode, header};
use iceberg::TableIdent;
use iceberg_catalog_rest::{RegisterTableRequest, RenameTableRequest};
use lakerun_base::{Error, Properties, error, fail};
use lakerun_catalog::{ClientCommit, Created, Head, Metadata, TableId};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::call::{Answer, Call, json_reply};
use super::failure::Failure;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct TableReply<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    metadata_location: Option<&'a str>,
    metadata: &'a Metadata,
    config: Properties,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Transaction {
    table_changes: Vec<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Snapshots {
    All,
    Referenced,
}

/// A table that is made again in a folder has the same file names, and another UUID.
fn tag_of(head: &Head, snapshots: Snapshots) -> Result<HeaderValue, Failure> {
    let version = format!("{} {} {snapshots:?}", head.layout().uuid, head.uri());
    let hash = digest(&SHA256, version.as_bytes());
    Ok(format!("\"{}\"", hex::encode(&hash.as_ref()[..16])).parse().map_err(Error::internal)?)
}

fn table_reply(head: &Head, snapshots: Snapshots) -> Answer {
    let referenced = (snapshots == Snapshots::Referenced).then(|| head.metadata().with_referenced_snapshots());
    let metadata = referenced.as_ref().unwrap_or(head.metadata());
    let mut reply =
        json_reply(&TableReply { metadata_location: Some(head.uri()), metadata, config: Properties::new() })?;
    reply.headers_mut().insert(header::ETAG, tag_of(head, snapshots)?);
    Ok(reply)
}

fn no_content() -> Answer {
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn table_named(call: &Call, TableIdent { namespace, name }: TableIdent) -> Result<TableId, Failure> {
    Ok(TableId { namespace: call.namespace_of(namespace.inner())?, name })
}

pub(super) async fn list(call: Call) -> Answer {
    let namespace = call.namespace()?;
    let (names, next) = call.page(call.catalogs.list_tables(&call.caller, &namespace).await?)?;
    let identifiers: Vec<_> = names.iter().map(|name| json!({"namespace": namespace.levels, "name": name})).collect();
    json_reply(&json!({"identifiers": identifiers, "next-page-token": next}))
}

pub(super) async fn create(call: Call) -> Answer {
    match call.catalogs.create(&call.caller, call.namespace()?, &call.body()?).await? {
        Created::Table(head) => table_reply(&head, Snapshots::All),
        Created::Staged(metadata) => {
            json_reply(&TableReply { metadata_location: None, metadata: &metadata, config: Properties::new() })
        }
    }
}

pub(super) async fn load(call: Call) -> Answer {
    let snapshots = match call.parameter("snapshots") {
        None | Some("all") => Snapshots::All,
        Some("refs") => Snapshots::Referenced,
        Some(_) => fail!(InvalidRequest, "snapshots is neither all nor refs"),
    };
    let head = call.catalogs.load(&call.caller, &call.table()?).await?;
    let tag = tag_of(&head, snapshots)?;
    let known = call.headers.get_all(header::IF_NONE_MATCH).iter().filter_map(|line| line.to_str().ok());
    if known.flat_map(|line| line.split(',')).any(|known| tag == known.trim().trim_start_matches("W/")) {
        return Ok((StatusCode::NOT_MODIFIED, [(header::ETAG, tag)]).into_response());
    }
    table_reply(&head, snapshots)
}

pub(super) async fn exists(call: Call) -> Answer {
    call.catalogs.check_table_exists(&call.caller, &call.table()?).await?;
    no_content()
}

pub(super) async fn commit(call: Call) -> Answer {
    let commit = ClientCommit::parse(call.body()?)?;
    let heads = call.catalogs.commit(&call.caller, vec![(call.table()?, commit)]).await?;
    table_reply(heads.first().ok_or_else(|| Error::internal("a commit has no table"))?, Snapshots::All)
}

pub(super) async fn commit_several(call: Call) -> Answer {
    let mut commits = Vec::new();
    for change in call.body::<Transaction>()?.table_changes {
        let identifier = TableIdent::deserialize(&change["identifier"])
            .map_err(|_| error!(InvalidRequest, "a change has no identifier"))?;
        commits.push((table_named(&call, identifier)?, ClientCommit::parse(change)?));
    }
    call.catalogs.commit(&call.caller, commits).await?;
    no_content()
}

pub(super) async fn remove(call: Call) -> Answer {
    let purge = call.parameter("purgeRequested").is_some_and(|word| word.eq_ignore_ascii_case("true"));
    call.catalogs.drop_table(&call.caller, &call.table()?, purge).await?;
    no_content()
}

pub(super) async fn rename(call: Call) -> Answer {
    let RenameTableRequest { source, destination } = call.body()?;
    call.catalogs.rename(&call.caller, &table_named(&call, source)?, &table_named(&call, destination)?).await?;
    no_content()
}

pub(super) async fn register(call: Call) -> Answer {
    let RegisterTableRequest { name, metadata_location, overwrite } = call.body()?;
    if overwrite == Some(true) {
        return Err(Failure::unsupported("a registration replaces no table; drop that one first"));
    }
    let table = TableId { namespace: call.namespace()?, name };
    table_reply(&*call.catalogs.register(&call.caller, &table, &metadata_location).await?, Snapshots::All)
}
