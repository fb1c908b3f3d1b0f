//! Loads the deletes of data files. Those that several files share are read once, while memory allows.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, BooleanBufferBuilder};
use arrow::datatypes::Int64Type;
use arrow::row::{RowConverter, SortField};
use lakerun_base::budget::{Budget, Loan, MAX_BATCH_BYTES};
use lakerun_base::cpu::{blocking, compute};
use lakerun_base::error::quoted;
use lakerun_base::{Reason, Result, fail};
use lakerun_model::change::{PATH_ID, POSITION_ID};
use lakerun_model::schema::{Field, Type};
use lakerun_model::view::{DataFile, Equalities, Listing, Positions};
use roaring::RoaringTreemap;
use tokio::sync::Mutex;

use super::bitmap;
use super::bytes::Origin;
use super::file::OpenFile;
use super::group::{RowGroupRead, Wanted};

/// What a key takes beside its own bytes, in a hash table that may be half empty.
const KEY_OVERHEAD_BYTES: usize = 56;
const MAX_VECTOR_BYTES: u64 = 256 << 20;
/// Skipping to a row costs about as much as decoding this many.
const SPARSE_ONE_IN: u64 = 32;

struct PositionFile {
    by_path: HashMap<String, RoaringTreemap>,
    _loan: Loan,
}

/// The keys of one [`Equalities`], from all its files.
struct DeletedKeys {
    converter: RowConverter,
    /// For each key, the `order` of the newest file that deletes it.
    newest: foldhash::HashMap<Box<[u8]>, i64>,
    parts: usize,
    loan: Loan,
}

/// The deletes of one data file.
pub(super) struct Deletes {
    pub positions: RoaringTreemap,
    keys: Vec<Arc<DeletedKeys>>,
    order: i64,
}

impl Deletes {
    /// Whether every one of these positions is deleted.
    pub fn cover(&self, rows: &std::ops::Range<u64>) -> bool {
        self.count_in(rows) == rows.end - rows.start
    }

    /// The positions that are left of these, if they are so few that the others are better skipped than decoded.
    pub fn few_left(&self, rows: &std::ops::Range<u64>) -> Option<Vec<u64>> {
        let count = rows.end - rows.start;
        if !self.keys.is_empty() || (count - self.count_in(rows)) * SPARSE_ONE_IN > count {
            return None;
        }
        let mut left = RoaringTreemap::new();
        left.insert_range(rows.clone());
        Some((left - &self.positions).into_iter().collect())
    }

    fn count_in(&self, rows: &std::ops::Range<u64>) -> u64 {
        let below = |end: u64| end.checked_sub(1).map_or(0, |last| self.positions.rank(last));
        below(rows.end) - below(rows.start)
    }

    /// Which rows from position `first` on are left, given the key columns of all the file's [`Equalities`].
    pub fn live_rows(&self, first: u64, rows: usize, mut columns: &[ArrayRef]) -> Result<Option<BooleanArray>> {
        if self.positions.is_empty() && self.keys.is_empty() {
            return Ok(None);
        }
        let mut is_live = BooleanBufferBuilder::new(rows);
        is_live.append_n(rows, true);
        let mut positions = self.positions.iter();
        positions.advance_to(first);
        for position in positions.take_while(|position| *position < first + rows as u64) {
            is_live.set_bit((position - first) as usize, false);
        }
        for keys in &self.keys {
            let (key_columns, rest) = columns.split_at(keys.parts);
            columns = rest;
            for (row, key) in keys.converter.convert_columns(&innermost(key_columns))?.iter().enumerate() {
                if keys.newest.get(key.as_ref()).is_some_and(|newest| *newest > self.order) {
                    is_live.set_bit(row, false);
                }
            }
        }
        Ok(Some(BooleanArray::new(is_live.finish(), None)))
    }
}

/// Each part of a key, out of the structs around it.
fn innermost(columns: &[ArrayRef]) -> Vec<ArrayRef> {
    let inner = |column: &ArrayRef| column.as_struct_opt()?.columns().first().cloned();
    columns.iter().filter_map(|column| std::iter::successors(Some(column.clone()), inner).last()).collect()
}

#[derive(Default)]
struct Cache {
    positions: HashMap<String, Arc<PositionFile>>,
    /// By the address of their [`Equalities`], which the listing keeps alive.
    keys: HashMap<usize, Arc<DeletedKeys>>,
}

pub(super) struct DeleteLoader {
    budget: Arc<Budget>,
    cache: Mutex<Cache>,
}

impl DeleteLoader {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, cache: Mutex::default() }
    }

    /// If memory is short, it empties the cache and tries once more.
    pub async fn load(&self, listing: &Listing, file: &DataFile) -> Result<Deletes> {
        match self.try_load(listing, file).await {
            Err(error) if error.reason == Reason::LimitExceeded => {
                *self.cache.lock().await = Cache::default();
                self.try_load(listing, file).await
            }
            loaded => loaded,
        }
    }

    async fn try_load(&self, listing: &Listing, file: &DataFile) -> Result<Deletes> {
        let mut deletes = Deletes { positions: RoaringTreemap::new(), keys: vec![], order: file.order };
        for positions in &file.positions {
            match positions {
                Positions::Inline(content) => deletes.positions |= bitmap::parse(content)?,
                Positions::Vector { uri, offset, bytes } => {
                    let read = async {
                        if *bytes > MAX_VECTOR_BYTES {
                            fail!(CorruptTable, "a deletion vector claims {bytes} bytes");
                        }
                        let origin = Origin::open(&listing.storage, uri).await?;
                        let range = *offset..offset.saturating_add(*bytes);
                        bitmap::parse(bitmap::unframe(&blocking(move || origin.read_through_cache(range)).await?)?)
                    };
                    deletes.positions |= read.await.map_err(|error| error.about(uri))?;
                }
                Positions::File(stored) | Positions::OwnFile(stored) => {
                    let owner = matches!(positions, Positions::OwnFile(_)).then_some(file.uri.as_str());
                    let cache = &mut self.cache.lock().await.positions;
                    if !cache.contains_key(&stored.uri) {
                        cache.insert(stored.uri.clone(), Arc::new(self.read_positions(listing, stored, owner).await?));
                    }
                    if let Some(positions) = cache[&stored.uri].by_path.get(&file.uri) {
                        deletes.positions |= positions;
                    }
                }
            }
        }
        for equalities in &file.equalities {
            let cache = &mut self.cache.lock().await.keys;
            let address = Arc::as_ptr(equalities) as usize;
            let keys = match cache.get(&address) {
                Some(keys) => keys.clone(),
                None => Arc::new(self.read_keys(listing, equalities).await?),
            };
            cache.insert(address, keys.clone());
            deletes.keys.push(keys);
        }
        Ok(deletes)
    }

    /// If all positions are those of `owner`, the paths beside them are not read.
    async fn read_positions(&self, listing: &Listing, file: &DataFile, owner: Option<&str>) -> Result<PositionFile> {
        let position = Field::new(POSITION_ID, "pos", Type::Long, true);
        let fields = vec![Field::new(PATH_ID, "file_path", Type::String, true), position.clone()];
        let add_own = |all: &mut RoaringTreemap, columns: &[ArrayRef]| {
            let positions = columns[0].as_primitive::<Int64Type>();
            if positions.null_count() > 0 || positions.values().iter().any(|position| *position < 0) {
                fail!(CorruptTable, "a delete has no position");
            }
            let each = || positions.values().iter().map(|position| *position as u64);
            *all |= RoaringTreemap::from_sorted_iter(each()).unwrap_or_else(|_| each().collect());
            Ok(())
        };
        let add = |by_path: &mut HashMap<String, RoaringTreemap>, columns: &[ArrayRef]| {
            for pair in columns[0].as_string::<i32>().iter().zip(columns[1].as_primitive::<Int64Type>()) {
                let (Some(path), Some(position @ 0..)) = pair else { fail!(CorruptTable, "a delete has no position") };
                match by_path.get_mut(path) {
                    Some(positions) => positions.insert(position as u64),
                    None => by_path.entry(path.into()).or_default().insert(position as u64),
                };
            }
            Ok(())
        };
        let by_path = match owner {
            Some(owner) => {
                let positions = fold_batches(listing, file, vec![position], RoaringTreemap::new(), add_own).await?;
                HashMap::from([(owner.into(), positions)])
            }
            None => fold_batches(listing, file, fields, HashMap::new(), add).await?,
        };
        let mut loan = Loan::new(self.budget.clone());
        borrow(&mut loan, by_path.iter().map(|(path, positions)| path.len() + positions.serialized_size()).sum())?;
        Ok(PositionFile { by_path, _loan: loan })
    }

    async fn read_keys(&self, listing: &Listing, equalities: &Equalities) -> Result<DeletedKeys> {
        let empty: Vec<_> =
            equalities.key.iter().map(|field| arrow::array::new_empty_array(&field.ty.to_arrow())).collect();
        let types = innermost(&empty).into_iter().map(|part| SortField::new(part.data_type().clone()));
        let mut keys = DeletedKeys {
            converter: RowConverter::new(types.collect())?,
            newest: foldhash::HashMap::default(),
            parts: equalities.key.len(),
            loan: Loan::new(self.budget.clone()),
        };
        for file in &equalities.files {
            let order = file.order;
            let add = move |keys: &mut DeletedKeys, columns: &[ArrayRef]| {
                let mut added_bytes = 0;
                for key in &keys.converter.convert_columns(&innermost(columns))? {
                    if let Some(newest) = keys.newest.get_mut(key.as_ref()) {
                        *newest = order.max(*newest);
                    } else {
                        keys.newest.insert(key.as_ref().into(), order);
                        added_bytes += key.as_ref().len() + KEY_OVERHEAD_BYTES;
                    }
                }
                borrow(&mut keys.loan, added_bytes)
            };
            keys = fold_batches(listing, file, equalities.key.clone(), keys, add).await?;
        }
        Ok(keys)
    }
}

fn borrow(loan: &mut Loan, bytes: usize) -> Result<()> {
    if !loan.try_grow(bytes) {
        fail!(LimitExceeded, "the deletes do not fit in memory; raise --memory, or compact the table");
    }
    Ok(())
}

/// Passes every batch of a delete file to `add`.
async fn fold_batches<T: Send + 'static>(
    listing: &Listing,
    file: &DataFile,
    fields: Vec<Field>,
    mut total: T,
    add: impl Fn(&mut T, &[ArrayRef]) -> Result<()> + Copy + Send + Sync + 'static,
) -> Result<T> {
    let read = async {
        let open = Arc::new(OpenFile::open(&listing.storage, &listing.naming, file, fields).await?);
        // Read as null, a missing key would delete the wrong rows.
        if let Some((field, _)) = open.fields.iter().zip(&open.sources).find(|(_, source)| !source.is_stored()) {
            fail!(CorruptTable, "the delete file lacks the column {}", quoted(&field.name));
        }
        for number in 0..open.footer.groups().len() {
            let mut cursor = RowGroupRead::new(open.clone(), number).open(Wanted::From(0), MAX_BATCH_BYTES).await?;
            while let Some(decoded) = cursor.next().await? {
                let open = open.clone();
                total = compute(move || add(&mut total, &decoded.adapt(&open)?).map(|()| total)).await?;
            }
        }
        Ok(total)
    };
    read.await.map_err(|error: lakerun_base::Error| error.about(&file.uri))
}
