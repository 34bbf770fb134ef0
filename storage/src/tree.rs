//! Lists a file, or a directory with all that it holds, on this host or in HDFS. Links are followed.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mpictl_common::files::entry_uri;

use super::hdfs::Hdfs;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Found {
    /// Within what was listed, which itself has an empty path.
    pub path: PathBuf,
    pub directory: bool,
    pub size: u64,
    pub mode: u32,
}

/// The entry that could not be listed, and why.
pub type Unlisted = (PathBuf, io::Error);

#[derive(Clone, Copy)]
pub enum Root<'a> {
    Local(&'a Path),
    Hdfs(&'a Hdfs, &'a str),
}

/// `path` within `root`, with no slash added if it is empty.
pub fn within(root: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { root.to_owned() } else { root.join(path) }
}

impl Root<'_> {
    /// In order of path, so a directory comes before what it holds. Listing stops once there are
    /// more than `limit`. `only_data` leaves out Hadoop's `_` and `.` names.
    pub fn list(self, limit: usize, only_data: bool) -> Result<Vec<Found>, Unlisted> {
        let top = match self {
            Self::Local(root) => fs::metadata(root).and_then(|it| local(PathBuf::new(), &it)),
            Self::Hdfs(hdfs, uri) => hdfs.stat(uri).map_err(io::Error::from).and_then(|found| {
                found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "it does not exist"))
            }),
        };
        let (mut all, mut next) = (vec![top.map_err(|error| (PathBuf::new(), error))?], 0);
        let wanted = |name: &[u8]| !(only_data && matches!(name.first(), Some(b'_' | b'.')));
        while next < all.len() && all.len() <= limit {
            if all[next].directory {
                all.extend(self.children(&all[next].path.clone(), limit, wanted)?);
            }
            next += 1;
        }
        all.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(all)
    }

    fn children(
        self,
        dir: &Path,
        limit: usize,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<Found>, Unlisted> {
        let unlisted = |error| (dir.to_owned(), error);
        match self {
            Self::Local(root) => {
                let names = fs::read_dir(root.join(dir)).map_err(unlisted)?;
                let names = names.map(|entry| entry.map(|entry| entry.file_name()));
                let names = names.filter(|it| it.as_ref().map_or(true, |it| wanted(it.as_bytes())));
                let describe = |name: io::Result<_>| {
                    let path = dir.join(name.map_err(unlisted)?);
                    let found = fs::metadata(root.join(&path));
                    found.and_then(|it| local(path.clone(), &it)).map_err(|error| (path, error))
                };
                names.take(limit).map(describe).collect()
            }
            Self::Hdfs(hdfs, uri) => {
                let listed = hdfs.list(&entry_uri(uri, dir.as_os_str().as_bytes()), limit);
                let listed = listed.map_err(|trouble| unlisted(trouble.into()))?;
                // A listing that was cut short must stay over the limit.
                let cut = listed.len() == limit;
                let kept =
                    listed.into_iter().filter(|it| cut || wanted(it.path.as_os_str().as_bytes()));
                Ok(kept.map(|found| Found { path: dir.join(&found.path), ..found }).collect())
            }
        }
    }
}

fn local(path: PathBuf, metadata: &Metadata) -> io::Result<Found> {
    let (directory, mode) = (metadata.is_dir(), metadata.mode() & 0o777);
    if !directory && !metadata.is_file() {
        return Err(io::Error::other("it is neither a regular file nor a directory"));
    }
    Ok(Found { path, directory, size: if directory { 0 } else { metadata.len() }, mode })
}
