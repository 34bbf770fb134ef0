//! Finds files that ranks have made in the job directory, which is deleted when the job ends.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};

/// The most entries that one search reads. A file beyond them gets no warning.
const MAX_ENTRIES: usize = 20_000;

/// What the job directory held before any rank started: the names in each directory that was read whole.
pub struct Listing(BTreeMap<PathBuf, BTreeSet<OsString>>);

impl Listing {
    /// Returns the listing of a job directory that has no inputs.
    pub fn empty(job_dir: &Path) -> Self {
        Self([(job_dir.to_owned(), BTreeSet::new())].into())
    }

    /// Reads a job directory, from the top down.
    pub fn read(job_dir: &Path) -> Self {
        let (mut listing, mut left) = (BTreeMap::new(), MAX_ENTRIES);
        let mut unread = VecDeque::from([job_dir.to_owned()]);
        while let Some(dir) = unread.pop_front() {
            let found: Vec<_> = entries(&dir).take(left + 1).collect();
            let Some(rest) = left.checked_sub(found.len()) else { break };
            left = rest;
            unread.extend(found.iter().filter(|entry| is_dir(entry)).map(DirEntry::path));
            listing.insert(dir, found.iter().map(DirEntry::file_name).collect());
        }
        Self(listing)
    }

    /// Returns a file that has been made since, by its path within the job directory.
    pub fn find_new_file(&self, job_dir: &Path) -> Option<String> {
        let new = self.0.iter().flat_map(|(dir, names)| {
            entries(dir).filter(|entry| !names.contains(&entry.file_name()))
        });
        let mut open: Vec<Box<dyn Iterator<Item = DirEntry> + '_>> = vec![Box::new(new)];
        for _ in 0..MAX_ENTRIES {
            let Some(entry) = open.last_mut()?.next() else {
                open.pop();
                continue;
            };
            if is_dir(&entry) {
                open.push(Box::new(entries(&entry.path())));
            } else if entry.file_type().is_ok_and(|kind| kind.is_file()) {
                return Some(entry.path().strip_prefix(job_dir).ok()?.display().to_string());
            }
        }
        None
    }
}

/// Lists the entries of a directory that could be a user's results.
fn entries(dir: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    let all = fs::read_dir(dir).into_iter().flatten().flatten();
    all.filter(|entry| !is_housekeeping(&entry.file_name()))
}

/// Whether a name is mpictl's own, such as that of the staged outputs, or Python's cache.
fn is_housekeeping(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".mpictl") || name == ".pmix" || name == "__pycache__"
}

fn is_dir(entry: &DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir())
}
