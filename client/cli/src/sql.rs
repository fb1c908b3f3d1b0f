//! `lakerun sql`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use lakerun_client::{Client, Error, Input, Parameter, Rows, SqlRequest, StreamRef};

use crate::exit::after_write;
use crate::input::{InputOptions, Inputs, Source};
use crate::options::pair;
use crate::output::OutputOptions;

#[derive(clap::Args)]
pub struct Sql {
    /// One statement, in Spark's dialect
    #[arg(required_unless_present = "file")]
    statement: Option<String>,
    /// Read the statement from a file
    #[arg(short, long, value_name = "FILE", conflicts_with = "statement")]
    file: Option<PathBuf>,
    /// A file, folder or pattern, as for `write`, as a view [default view: the file's name without its extension]
    #[arg(long, value_name = "[VIEW=]FILE")]
    input: Vec<String>,
    /// A value for $NAME [default type: string]
    #[arg(long, value_name = "NAME[:TYPE]=VALUE", value_parser = pair)]
    param: Vec<(String, String)>,
    /// Text to put in place of ${NAME}
    #[arg(long, value_name = "NAME=TEXT", value_parser = pair)]
    var: Vec<(String, String)>,
    /// Select, order and cast the result's columns, as `read --columns` does
    #[arg(long, value_name = "LIST")]
    fields: Vec<String>,
    /// [default: UTC]
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    /// Show this open run's rows as the view `run`, and its table as `current`
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Write the result into this open run, and do not commit
    #[arg(long, value_name = "ID", requires = "stream")]
    into_run: Option<String>,
    /// The stream's name. Sending a name again replaces its rows
    #[arg(long, value_name = "NAME", requires = "into_run")]
    stream: Option<String>,
    #[command(flatten)]
    input_options: InputOptions,
    #[command(flatten)]
    output: OutputOptions,
}

async fn open(argument: &str, options: InputOptions) -> Result<(Input, Rows)> {
    // A path may hold `=` too, as partition folders do.
    let (view, path) = argument.split_once('=').filter(|_| !Path::new(argument).exists()).unwrap_or(("", argument));
    let name = if path == "-" { "stdin" } else { path };
    let name = Path::new(name.trim_end_matches(".gz")).file_stem().unwrap_or_default().to_string_lossy().into();
    let source = Source::chain(Inputs::inspect(vec![path.into()], options).await?.sources(None)?)?;
    // The file is not read until its turn comes.
    let schema = source.schema.clone();
    let batches = futures::stream::once(async move { source.batches(ProgressBar::hidden()) }).flatten();
    Ok((
        Input { name, view: view.into() },
        Rows { schema, batches: batches.map_err(|cause| Error::Source(cause.into())).boxed() },
    ))
}

impl Sql {
    pub(crate) async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let from_file =
            self.file.map(|path| std::fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}")));
        let parameter = |(key, value): (String, String)| {
            let (name, ty) = key.split_once(':').unwrap_or((&key, ""));
            (name.to_owned(), Parameter { value: Some(value), r#type: ty.into() })
        };
        let mut request = SqlRequest {
            sql: from_file.transpose()?.or(self.statement).unwrap_or_default().trim_start_matches('\u{feff}').into(),
            inputs: vec![],
            fields: crate::read::columns(&self.fields)?,
            variables: self.var.into_iter().collect(),
            parameters: self.param.into_iter().map(parameter).collect(),
            time_zone: self.time_zone.unwrap_or_default(),
            run_id: self.run.unwrap_or_default(),
            into: self.into_run.zip(self.stream).map(|(run_id, stream)| StreamRef { run_id, stream }),
        };
        let mut inputs = Vec::new();
        for argument in &self.input {
            let (input, rows) = open(argument, self.input_options.clone()).await?;
            request.inputs.push(input);
            inputs.push(rows);
        }
        let word = request.sql.split(|letter: char| !letter.is_alphabetic()).find(|word| !word.is_empty());
        let only_reads = ["select", "with", "values", "explain"].contains(&&*word.unwrap_or_default().to_lowercase());
        let rows = async {
            client
                .sql(&request, inputs)
                .await
                .map_err(|error| if only_reads { error.into() } else { after_write(error) })
        };
        self.output.write(json, rows).await
    }
}
