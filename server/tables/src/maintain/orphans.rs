//! The files in a table's folder that could be orphans.

use futures::{StreamExt, TryStreamExt};

use super::Progress;
use crate::layout::{Format, Layout};
use crate::storage::{CONCURRENT_REQUESTS, Storage};
use crate::{Result, fail};

const MAX_FILES: usize = 5_000_000;
const METADATA_FOLDERS: [&str; 2] = ["metadata", "_delta_log"];
/// Of the hidden folders, those that hold a table's own files.
const OWN_FOLDERS: [&str; 2] = ["_change_data", "_staging"];

/// Tools keep their own state in a table's folder under such names.
fn is_hidden(name: &str) -> bool {
    name.starts_with(['_', '.'])
}

/// Files last written before `before_ms`, each with that time. Links, hidden names and other tables are left out.
pub async fn old_files(
    storage: &Storage,
    layout: &Layout,
    before_ms: i64,
    progress: &Progress,
) -> Result<Vec<(String, i64)>> {
    progress.begin("listing files", 0);
    let (mut folders, mut files) = (vec![layout.location.clone()], Vec::new());
    while !folders.is_empty() {
        let list = |folder: String| async move { storage.entries(&folder).await.map(|entries| (folder, entries)) };
        let mut listed = futures::stream::iter(std::mem::take(&mut folders)).map(list).buffered(CONCURRENT_REQUESTS);
        while let Some((folder, mut entries)) = listed.try_next().await? {
            let is_metadata = |name: &String| METADATA_FOLDERS.contains(&name.as_str());
            if folder != layout.location && entries.folders.iter().any(is_metadata) {
                continue;
            }
            // Beside a Delta log, that is a copy for Iceberg's readers.
            entries.folders.retain(|name| layout.format == Format::Iceberg || !is_metadata(name));
            entries.folders.retain(|name| !is_hidden(name) || name.contains('=') || OWN_FOLDERS.contains(&&**name));
            progress.advance(entries.files.len());
            let old =
                entries.files.into_iter().filter(|(name, written_ms)| !is_hidden(name) && *written_ms < before_ms);
            files.extend(old.map(|(name, written_ms)| (format!("{folder}/{name}"), written_ms)));
            folders.extend(entries.folders.iter().map(|name| format!("{folder}/{name}")));
            if files.len() + folders.len() > MAX_FILES {
                fail!(LimitExceeded, "its folder has more than {MAX_FILES} files of that age; retain for longer first");
            }
        }
    }
    Ok(files)
}
