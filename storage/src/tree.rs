//! Lists a file, or a directory with all that it holds, in any storage.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::{Error, Storage, Uri};

/// Describes a file or a directory.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Entry {
    /// The path within what was listed, which itself has an empty path.
    pub path: PathBuf,
    pub directory: bool,
    /// The size in bytes, which is zero for a directory.
    pub size: u64,
    /// The nine permission bits.
    pub mode: u32,
    /// A text that is different after the file's content has been replaced.
    pub version: String,
}

/// Says which entry could not be listed, and why.
#[derive(Debug)]
pub struct ListError {
    /// The path within what was listed, which itself has an empty path.
    pub path: PathBuf,
    pub cause: Error,
}

impl From<Error> for ListError {
    fn from(cause: Error) -> Self {
        Self { path: PathBuf::new(), cause }
    }
}

/// Chooses the names that a listing holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Names {
    All,
    /// Leaves out names that start with `_` or `.`, and all beneath them, as Hadoop does.
    Data,
}

impl Names {
    pub fn hold(self, name: &OsStr) -> bool {
        self == Self::All || !matches!(name.as_bytes().first(), Some(b'_' | b'.'))
    }
}

/// Joins `path` to `root`. Unlike [`Path::join`], it adds no slash if `path` is empty.
pub fn within(root: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { root.to_owned() } else { root.join(path) }
}

/// Lists `root` and all that is beneath it, following links.
///
/// The entries are in order of path, so a directory comes before what it holds. Listing stops once
/// there are more than `limit`, so a longer list than that is not complete.
pub fn list(
    storage: &dyn Storage,
    root: &Uri,
    limit: usize,
    names: Names,
) -> Result<Vec<Entry>, ListError> {
    let wanted = |name: &OsStr| names.hold(name);
    let (mut all, mut next) = (vec![storage.stat(root)?], 0);
    while next < all.len() && all.len() <= limit {
        if all[next].directory {
            let dir = all[next].path.clone();
            let children = storage
                .list(&root.join(&dir), limit, &wanted)
                .map_err(|error| ListError { path: within(&dir, &error.path), ..error })?;
            all.extend(children.into_iter().map(|it| Entry { path: dir.join(&it.path), ..it }));
        }
        next += 1;
    }
    all.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(all)
}
