//! The files that a command's arguments name: files, folders, patterns, pipes and standard input.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

pub struct Found {
    /// As the user knows it.
    pub name: PathBuf,
    /// The columns that the folders between the argument and the file give, as `region=north` does.
    pub folder_columns: Vec<String>,
    /// What can be read only once is kept here, because types come from all rows and a stream may be repeated.
    pub copy: Option<NamedTempFile>,
}

impl Found {
    pub fn path(&self) -> &Path {
        self.copy.as_ref().map_or(&self.name, NamedTempFile::path)
    }

    fn copied(name: &Path, mut source: impl std::io::Read) -> Result<Self> {
        let mut copy = NamedTempFile::with_prefix("lakerun-input-")?;
        std::io::copy(&mut source, &mut copy).context("it cannot be copied to the temporary folder")?;
        Ok(Self { name: name.into(), folder_columns: vec![], copy: Some(copy) })
    }
}

/// Names that start with `.` or `_` are markers and checksums, not data.
fn in_folder(folder: &Path) -> Result<Vec<Found>> {
    let is_data =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with(['.', '_']);
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_data)
    {
        let path = entry?.into_path();
        // A table's folder also holds rows that were deleted or never committed.
        let is_table = path.join("_delta_log").is_dir() || path.to_string_lossy().ends_with(".metadata.json");
        ensure!(!is_table, "it holds a table, whose rows `lakerun read` or `lakerun sql` can copy");
        if !path.is_dir() {
            let steps = path.strip_prefix(folder)?.parent().into_iter().flatten();
            let folder_columns = steps.filter_map(|step| Some(step.to_str()?.split_once('=')?.0.to_owned())).collect();
            files.push(Found { name: path, folder_columns, copy: None });
        }
    }
    Ok(files)
}

fn at(path: &Path) -> Result<Vec<Found>> {
    Ok(match path.metadata()? {
        about if about.is_dir() => in_folder(path)?,
        about if about.is_file() => vec![Found { name: path.into(), folder_columns: vec![], copy: None }],
        _ => vec![Found::copied(path, File::open(path)?)?],
    })
}

fn named_by(argument: &Path) -> Result<Vec<Found>> {
    let files = match argument.to_str() {
        Some("-") => vec![Found::copied("standard input".as_ref(), std::io::stdin().lock())?],
        Some(pattern) if pattern.contains(['*', '?', '[']) && !argument.exists() => {
            let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
            let all = glob::glob_with(pattern, options)?.map(|path| at(&path?)).collect::<Result<Vec<_>>>()?;
            // `**` matches both a folder and the files in it.
            let mut seen = HashSet::new();
            all.into_iter().flatten().filter(|file| seen.insert(file.name.clone())).collect()
        }
        _ => at(argument)?,
    };
    ensure!(!files.is_empty(), "no file was found");
    Ok(files)
}

pub fn files(arguments: &[PathBuf]) -> Result<Vec<Found>> {
    let each = arguments.iter().map(|argument| named_by(argument).with_context(|| format!("{argument:?}")));
    Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}
