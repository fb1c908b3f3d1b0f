//! From a post's body to rows that its table is sure to take.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use lakerun_base::{Error, Reason, Result, error};
use lakerun_decoders::body::Body;
use lakerun_ledger::RunOptions;
use lakerun_model::evolve;
use lakerun_model::layout::Layout;
use lakerun_rows::write::Trial;

pub enum Content {
    Json(String),
    /// With its delimiter.
    Csv(String, u8),
    Arrow(RecordBatch),
}

fn unreadable(cause: anyhow::Error) -> Error {
    error!(BadValue, "{cause:#}")
}

/// In the table's own schema, which all its posts then share. Rows that add columns stay as they are.
fn fitted(rows: RecordBatch, layout: Option<&Layout>, options: &RunOptions) -> Result<RecordBatch> {
    let Some(layout) = layout.filter(|_| rows.num_rows() > 0) else { return Ok(rows) };
    let grown = if options.schema_evolution { evolve::grow(layout, rows.schema_ref())? } else { layout.clone() };
    let is_grown = grown.fields != layout.fields;
    let layout = grown.before_numbering();
    let columns =
        Trial::new(rows.schema_ref(), &layout, &options.conversion)?.convert(rows.columns(), rows.num_rows())?;
    let fields: Vec<_> = layout.fields.iter().map(|field| field.to_arrow().with_nullable(true)).collect();
    if is_grown { Ok(rows) } else { Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?) }
}

fn rows_of_text(body: &Body, layout: Option<&Layout>, options: &RunOptions) -> Result<RecordBatch> {
    let schema = layout.map(Layout::to_arrow);
    let first =
        |count| fitted(body.batch(count, schema.as_ref().map(Schema::fields)).map_err(unreadable)?, layout, options);
    let mut error = match first(body.row_count()) {
        Ok(rows) => return Ok(rows),
        Err(error) => error,
    };
    let row = match error.details().row {
        Some(row) => row as usize,
        None if error.reason == Reason::BadValue => return Err(error),
        // A whole column is refused. The row at fault is the first that makes it so.
        None => {
            let mut good = 0;
            let mut bad = body.row_count();
            while bad - good > 1 {
                let middle = good.midpoint(bad);
                match first(middle) {
                    Ok(_) => good = middle,
                    Err(earlier) => {
                        bad = middle;
                        error = earlier;
                    }
                }
            }
            good
        }
    };
    Err(error.without_row().about(format!("line {}", body.line_of(row))))
}

impl Content {
    pub(super) fn row_count(&self) -> Result<usize> {
        match self {
            Self::Json(text) => Body::of_json(text).map(|body| body.row_count()).map_err(unreadable),
            Self::Csv(text, delimiter) => {
                Body::of_csv(text, *delimiter).map(|body| body.row_count()).map_err(unreadable)
            }
            Self::Arrow(rows) => Ok(rows.num_rows()),
        }
    }

    /// With no `layout`, the rows define the table.
    pub(super) fn rows_for(&self, layout: Option<&Layout>, options: &RunOptions) -> Result<RecordBatch> {
        match self {
            Self::Json(text) => rows_of_text(&Body::of_json(text).map_err(unreadable)?, layout, options),
            Self::Csv(text, delimiter) => {
                rows_of_text(&Body::of_csv(text, *delimiter).map_err(unreadable)?, layout, options)
            }
            Self::Arrow(rows) => fitted(rows.clone(), layout, options),
        }
    }
}
