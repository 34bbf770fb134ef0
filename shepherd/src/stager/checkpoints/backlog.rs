//! Keeps the changes that a checkpoint directory has had and its storage has not. It does no I/O.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

/// The least that a file counts for, since each takes a request.
const SMALLEST_CHARGE: u64 = 4096;
/// Old versions are dropped once they take this many times the room of the directory itself.
const MAX_OUTDATED: u64 = 2;

/// Tells one version of a file from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Version {
    pub inode: u64,
    pub size: u64,
    pub modified: (i64, i64),
}

/// A file that is to be saved with this content, or removed if there is none.
#[derive(Debug)]
pub struct Change<T> {
    pub path: PathBuf,
    pub content: Option<T>,
}

#[derive(Debug)]
pub struct Backlog<T> {
    /// What the storage holds once every change is made, as far as this node knows.
    known: BTreeMap<PathBuf, Version>,
    changes: Vec<Change<T>>,
    /// Removals that wait for a sign that the program made them. YARN empties the directory of a
    /// lost container in the same way, while this process may still run.
    unconfirmed: Vec<PathBuf>,
}

impl<T: AsRef<Version>> Backlog<T> {
    pub fn new(saved: BTreeMap<PathBuf, Version>) -> Self {
        Self { known: saved, changes: Vec::new(), unconfirmed: Vec::new() }
    }

    pub fn files(&self) -> impl ExactSizeIterator<Item = &PathBuf> {
        self.known.keys()
    }

    pub fn has_any(&self, path: &Path) -> bool {
        self.known.contains_key(path)
    }

    pub fn has(&self, path: &Path, version: Version) -> bool {
        self.known.get(path) == Some(&version)
    }

    /// Adds a file that has been put in place, which confirms the removals before it.
    pub fn place(&mut self, path: PathBuf, content: T) {
        self.confirm_removals();
        let version = *content.as_ref();
        // An earlier rename was looked at so late that it found this content, which belongs here.
        if self.known.insert(path.clone(), version) == Some(version) {
            let is_same = |it: &Change<T>| {
                it.path == path && it.content.as_ref().is_some_and(|it| *it.as_ref() == version)
            };
            self.changes.retain(|change| !is_same(change));
        }
        self.changes.push(Change { path, content: Some(content) });
    }

    /// Adds the removal of a file, or of all the files in a directory.
    pub fn remove(&mut self, gone: &Path) {
        let within = self.known.range(gone.to_owned()..).map(|(path, _)| path);
        for path in within.take_while(|path| path.starts_with(gone)).cloned().collect::<Vec<_>>() {
            self.known.remove(&path);
            self.unconfirmed.push(path);
        }
    }

    pub fn confirm_removals(&mut self) {
        self.changes.extend(self.unconfirmed.drain(..).map(|path| Change { path, content: None }));
    }

    pub fn drop_unconfirmed_removals(&mut self) {
        self.unconfirmed.clear();
    }

    /// Drops all but the last change of each file, if the uploads have fallen too far behind.
    pub fn catch_up(&mut self) {
        let charge = |version: &Version| version.size.max(SMALLEST_CHARGE);
        let versions =
            self.changes.iter().filter_map(|it| Some((&it.path, it.content.as_ref()?.as_ref())));
        let outdated: u64 =
            versions.filter(|(path, it)| !self.has(path, **it)).map(|(_, it)| charge(it)).sum();
        if outdated == 0 || outdated <= MAX_OUTDATED * self.known.values().map(charge).sum::<u64>()
        {
            return;
        }
        let mut seen = HashSet::new();
        self.changes.reverse();
        self.changes.retain(|change| seen.insert(change.path.clone()));
        self.changes.reverse();
    }

    /// Takes every change. Those that are taken are never dropped, so each batch gets to its end.
    /// Removals come last, so that what replaces a file is saved before the file goes.
    pub fn take(&mut self) -> Vec<Change<T>> {
        self.changes.sort_by_key(|change| change.content.is_none());
        std::mem::take(&mut self.changes)
    }

    /// Returns changes that were taken and could not be made.
    pub fn put_back(&mut self, changes: Vec<Change<T>>) {
        self.changes.splice(..0, changes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl AsRef<Self> for Version {
        fn as_ref(&self) -> &Self {
            self
        }
    }

    fn version(step: u64) -> Version {
        Version { inode: step, size: 1, modified: (0, 0) }
    }

    /// A program writes `STEP/data`, names it in `latest`, and removes the step before. The uploads lag.
    #[test]
    fn the_storage_never_names_a_step_that_it_lacks_and_ends_like_the_directory() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut backlog, mut stored) = (Backlog::new(BTreeMap::new()), BTreeMap::new());
            let (data, mut batch) =
                (|step: u64| PathBuf::from(format!("{step}/data")), Vec::new().into_iter());
            let eagerness = random.u32(1..8);
            for turn in 3..400u64 {
                let step = turn / 3;
                match turn % 3 {
                    _ if step > 30 => backlog.confirm_removals(),
                    0 => backlog.place(data(step), version(step)),
                    1 => backlog.place("latest".into(), version(step)),
                    _ => backlog.remove(Path::new(&(step - 1).to_string())),
                }
                backlog.catch_up();
                assert!(
                    backlog.changes.iter().filter(|it| it.content.is_some()).count() <= 9,
                    "seed {seed}"
                );
                if random.u32(..8) >= eagerness && step <= 30 {
                    continue;
                }
                match batch.next() {
                    Some(Change { path, content: Some(content) }) => {
                        _ = stored.insert(path, content)
                    }
                    Some(Change { path, content: None }) => _ = stored.remove(&path),
                    None => batch = backlog.take().into_iter(),
                }
                if let Some(latest) = stored.get(Path::new("latest")) {
                    assert!(stored.contains_key(&data(latest.inode)), "seed {seed}: {stored:?}");
                }
            }
            assert_eq!(stored, backlog.known, "seed {seed}");
        }
    }

    #[test]
    fn content_that_was_seen_too_early_waits_for_its_own_turn() {
        let mut backlog = Backlog::new(BTreeMap::new());
        for (path, step) in [("latest", 2), ("data", 3), ("latest", 2)] {
            backlog.place(path.into(), version(step));
        }
        let paths: Vec<_> = backlog.take().into_iter().map(|change| change.path).collect();
        assert_eq!(paths, ["data", "latest"].map(PathBuf::from));
    }
}
