//! The tables, staged runs and inputs that a query reads.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use futures::StreamExt;
use lakerun_base::budget::{Budget, MIB};
use lakerun_base::{Error, Result};
use lakerun_model::predicate::Predicate;
use lakerun_model::schema::Field;
use lakerun_model::view::{Listing, View};
use lakerun_rows::read::{Batches, Scan, Split};
use lakerun_tables::feed::{Feed, Part as FeedPart};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::bundle::Bundle;
use crate::input::Input;
use crate::job::{ScanRequest, Table};
use crate::key_filter::KeyFilter;
use crate::retype::in_zone;
use lakerun_syntax::exact_name;
use lakerun_syntax::ipc::IpcBatch;

/// Less than this is not worth a partition of its own.
const PARTITION_BYTES: u64 = 4 * MIB as u64;
/// About what Parquet's bytes grow by in memory.
const EXPANSION: u64 = 4;

/// The rows of a version, then those that a run has staged. Either may be absent.
#[derive(Clone, Default)]
pub(crate) struct Stored {
    pub fields: Vec<Field>,
    pub view: Option<Arc<dyn View>>,
    pub staged: Option<Arc<Listing>>,
    /// Reads only this part of the version.
    pub split: Option<Split>,
    /// It is the last of `fields`.
    pub bundle: Option<Arc<Bundle>>,
    /// Holds for every row that the query can use, beyond what its filters show.
    pub only: Predicate,
    /// Passes every row that the query can use.
    pub keys: Option<Arc<KeyFilter>>,
    /// Whether the rows may be written to the table again.
    pub is_copied: bool,
    /// A join is to hold its other side in memory, however small these rows seem.
    pub is_streamed: bool,
}

impl Stored {
    pub fn of(view: Arc<dyn View>) -> Self {
        Self { fields: view.layout().fields.clone(), view: Some(view), ..Self::default() }
    }
}

#[derive(Clone)]
pub(crate) enum Origin {
    Stored(Stored),
    Input(Input),
    /// All of it, unless one part is given.
    Changes(Arc<Feed>, Option<FeedPart>),
}

/// Starts a read of some of a source's rows.
pub(crate) type Part = Box<dyn Fn() -> Batches + Send + Sync>;

pub(crate) struct Source {
    origin: Origin,
    /// Names are in lower case, and instants in the statement's zone.
    schema: SchemaRef,
    /// Each column's own name, in the order of `schema`.
    spellings: Vec<String>,
    budget: Arc<Budget>,
    /// Storage is reached from the server's own threads.
    server: Handle,
    /// The scan of the version, once a plan has made one.
    pub planned: Mutex<Option<Arc<Scan>>>,
    /// What that plan skips files by.
    pub pruned_by: Mutex<Option<Predicate>>,
}

impl Source {
    pub fn new(origin: Origin, zone: &str, budget: Arc<Budget>) -> Arc<Self> {
        let fields: Vec<FieldRef> = match &origin {
            Origin::Stored(stored) => stored.fields.iter().map(|field| field.to_arrow().into()).collect(),
            Origin::Input(input) => input.schema.fields().to_vec(),
            Origin::Changes(feed, _) => feed.fields().iter().map(|field| field.to_arrow().into()).collect(),
        };
        let mut counts = HashMap::<_, usize>::new();
        for field in &fields {
            *counts.entry(field.name().to_ascii_lowercase()).or_default() += 1;
        }
        let renamed = |(at, field): (usize, &FieldRef)| {
            let name = match field.name().to_ascii_lowercase() {
                name if counts[&name] == 1 => name,
                // A name that occurs twice is ambiguous, so neither column can be referred to.
                name if fields.iter().filter(|other| other.name() == field.name()).count() > 1 => {
                    format!("{name} ({at})")
                }
                _ => exact_name(field.name()),
            };
            Arc::unwrap_or_clone(in_zone(field, zone)).with_name(name)
        };
        Arc::new(Self {
            schema: Arc::new(Schema::new(fields.iter().enumerate().map(renamed).collect::<Vec<_>>())),
            spellings: fields.iter().map(|field| field.name().clone()).collect(),
            server: Handle::current(),
            planned: Mutex::default(),
            pruned_by: Mutex::default(),
            origin,
            budget,
        })
    }

    pub fn table(&self) -> Result<Table> {
        let fields = match &self.origin {
            Origin::Stored(stored) => stored.fields.clone(),
            Origin::Input(_) => vec![],
            Origin::Changes(feed, _) => feed.table_fields().into(),
        };
        Ok(Table {
            schema: IpcBatch::of_schema(self.schema.clone())?,
            spellings: self.spellings.clone(),
            fields,
            is_streamed: matches!(&self.origin, Origin::Stored(stored) if stored.is_streamed),
        })
    }

    /// The parts of a scan, and a guess at the size of all columns in memory.
    pub async fn parts(&self, request: ScanRequest) -> Result<(Vec<Part>, u64)> {
        match &self.origin {
            Origin::Stored(stored) => self.stored_parts(stored, request).await,
            Origin::Changes(feed, part) => {
                let count = feed.bytes().div_ceil(PARTITION_BYTES).clamp(1, request.most_parts) as u32;
                let start = |part| {
                    let feed = feed.clone();
                    let columns = request.columns.clone();
                    let predicate = request.predicate.clone();
                    Box::new(move || feed.clone().read(part, columns.clone(), predicate.clone())) as Part
                };
                let parts = part.map_or_else(|| feed.parts(count), |part| vec![part]);
                Ok((parts.into_iter().map(start).collect(), feed.bytes().saturating_mul(EXPANSION)))
            }
            Origin::Input(input) => {
                let own = input.clone();
                Ok((vec![Box::new(move || own.read(request.columns.clone())) as Part], input.file.bytes()))
            }
        }
    }

    async fn stored_parts(&self, stored: &Stored, request: ScanRequest) -> Result<(Vec<Part>, u64)> {
        let ScanRequest { columns, predicate, most_parts, .. } = request;
        *self.pruned_by.lock() = Some(predicate.clone());
        let mut fields: Vec<_> = columns.iter().map(|at| stored.fields[*at].clone()).collect();
        let bundle = stored.bundle.clone().zip(columns.iter().position(|at| at + 1 == stored.fields.len()));
        if let Some((bundle, index)) = &bundle {
            fields.remove(*index);
            fields.extend(bundle.fields.iter().cloned());
        }
        let Stored { view, staged, split, only, is_copied, .. } = stored.clone();
        let predicate = if only == Predicate::Anything { predicate } else { Predicate::And(vec![predicate, only]) };
        let new_scan = if is_copied { Scan::to_copy } else { Scan::new };
        let budget = self.budget.clone();
        let plan = async move {
            let listed = if let Some(view) = view { Some(view.list(&predicate).await?) } else { None };
            let mut parts = Vec::new();
            let mut total_bytes = 0;
            for listing in listed.into_iter().chain(staged.map(Arc::unwrap_or_clone)) {
                let bytes: u64 = listing.files.iter().map(|file| file.bytes).sum();
                let scan = new_scan(listing, fields.clone(), predicate.clone(), budget.clone())?;
                let splits = match &split {
                    Some(split) => vec![split.clone()],
                    None => scan.splits(bytes.div_ceil(PARTITION_BYTES).clamp(1, most_parts) as usize).await?,
                };
                parts.extend(splits.into_iter().map(|split| (scan.clone(), split)));
                total_bytes += bytes;
            }
            Ok::<_, Error>((parts, total_bytes))
        };
        let (parts, bytes) = AbortOnDropHandle::new(self.server.spawn(plan)).await??;
        *self.planned.lock() = parts.first().map(|(scan, _)| scan.clone());
        let part = |(scan, split): (Arc<Scan>, Split)| {
            let bundle = bundle.clone();
            let keys = stored.keys.clone();
            let columns = columns.clone();
            Box::new(move || {
                let mut batches = scan.clone().read(split.clone());
                if let Some(keys) = keys.clone() {
                    batches = keys.apply(batches, &columns);
                }
                let Some((bundle, index)) = bundle.clone() else { return batches };
                batches.map(move |batch| bundle.pack(&batch?, index)).boxed()
            }) as Part
        };
        Ok((parts.into_iter().map(part).collect(), bytes.saturating_mul(EXPANSION)))
    }
}
