//! Writes output to files that are named by patterns, for `mpiexec -outfile-pattern` and
//! `--output-filename`.
//!
//! A file is emptied at its first output, and streams that share a file keep their lines whole.
//! Writing may block.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::merge::{Chunk, LineMerger, Source};
use super::pattern::Style;
use crate::console;

/// The most files that stay open. At this limit all are closed, and each is opened again when it
/// has more output.
const MAX_OPEN: usize = 256;

/// All the files that a job's output goes to.
pub struct OutputFiles {
    style: Style,
    mergers: HashMap<PathBuf, LineMerger>,
    /// The files whose merger may have something to write, now or later.
    busy: HashSet<PathBuf>,
    emptied: HashSet<PathBuf>,
    open: HashMap<PathBuf, File>,
}

impl OutputFiles {
    pub fn new(style: Style) -> Self {
        let (mergers, busy, emptied, open) = Default::default();
        Self { style, mergers, busy, emptied, open }
    }

    /// Queues a chunk for its file. A chunk whose stream does not go to a file is ignored.
    pub fn push(&mut self, chunk: Chunk, now: Duration) {
        let Source::Rank(stream) = chunk.source else { return };
        let Some(pattern) = self.style.file(stream.kind) else { return };
        let path = PathBuf::from(OsString::from_vec(pattern.render(stream, &chunk.origin)));
        let merger = self.mergers.entry(path.clone());
        merger.or_insert_with(|| LineMerger::new(self.style.label.clone())).push(chunk, now);
        self.busy.insert(path);
    }

    /// Returns the time at which [`Self::write`] will have more to write.
    pub fn deadline(&self) -> Option<Duration> {
        self.busy.iter().filter_map(|path| self.mergers.get(path)?.deadline()).min()
    }

    /// Releases all held output, so that the next [`Self::write`] writes it.
    pub fn finish(&mut self) {
        self.mergers.values_mut().for_each(|merger| merger.finish(None));
        self.busy.extend(self.mergers.keys().cloned());
    }

    /// Writes what is ready. The error names the first file that failed; the others are still
    /// written.
    pub fn write(&mut self, now: Duration) -> Result<(), (PathBuf, io::Error)> {
        let mut result = Ok(());
        for path in std::mem::take(&mut self.busy) {
            let Some(merger) = self.mergers.get_mut(&path) else { continue };
            merger.release(now);
            let data = merger.take().concat();
            if merger.deadline().is_some() {
                self.busy.insert(path.clone());
            }
            if !data.is_empty() {
                result = result.and(self.append(&path, &data).map_err(|error| (path, error)));
            }
        }
        result
    }

    fn append(&mut self, path: &Path, data: &[u8]) -> io::Result<()> {
        if let Some(file) = self.open.get_mut(path) {
            return file.write_all(data);
        }
        if self.open.len() >= MAX_OPEN {
            self.open.clear();
        }
        let own = console::own_stream(path);
        let is_new = own.is_none() && self.emptied.insert(path.into());
        if let Some(parent) = path.parent().filter(|_| is_new && self.style.make_directories) {
            std::fs::create_dir_all(parent)?;
        }
        let mut file =
            own.map_or_else(|| File::options().create(true).append(true).open(path), Ok)?;
        if is_new && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        file.write_all(data)?;
        self.open.insert(path.into(), file);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::ProcessId;
    use mpictl_proto::v1::StreamKind;

    use super::super::Pattern;
    use super::super::merge::RankStream;
    use super::*;

    #[test]
    fn more_files_than_stay_open_are_each_emptied_once() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("0"), "from an earlier run").unwrap();
        let name = Pattern::parse(format!("{}/%r", dir.path().display()).as_bytes());
        let mut files = OutputFiles::new(Style { stdout_file: name.ok(), ..Style::default() });
        let ranks = 0..MAX_OPEN as u32 + 9;
        for line in ["a\n", "b\n"] {
            for rank in ranks.clone() {
                let process = ProcessId { world: 0, rank };
                let stream =
                    RankStream { member: None, attempt: 1, process, kind: StreamKind::Stdout };
                files.push(Chunk::new(Source::Rank(stream), line.into(), false), Duration::ZERO);
            }
            files.write(Duration::ZERO).unwrap();
            assert!(files.open.len() <= MAX_OPEN);
        }
        for rank in ranks {
            assert_eq!(std::fs::read(dir.path().join(rank.to_string())).unwrap(), b"a\nb\n");
        }
    }
}
