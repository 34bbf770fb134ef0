//! The plain files on the node that hold a copy of each stream: `DIR/JOB/ATTEMPT/W.R.STREAM`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_proto::v1::StreamKind;

#[derive(Debug, thiserror::Error)]
#[error("cannot write logs in {dir:?}: {cause}; check --log-dir")]
pub struct LogError {
    dir: PathBuf,
    cause: io::Error,
}

/// The attempt's log directories, each with the prefix of its files' names.
#[derive(Debug, Default)]
pub struct LogDirs(Vec<(PathBuf, String)>);

/// One stream's files, each with the index of its directory.
#[derive(Debug)]
pub struct LogFiles(Vec<(usize, File)>);

impl LogDirs {
    /// Makes the attempt's directory beneath `root`, with `mode`, and logs into it.
    pub fn add(&mut self, root: &Path, id: AttemptId, mode: u32) -> Result<(), LogError> {
        let dir = root.join(id.job.to_string()).join(id.attempt.to_string());
        let dir = fs::create_dir_all(root)
            .and_then(|()| DirBuilder::new().recursive(true).mode(mode).create(&dir))
            .and_then(|()| dir.canonicalize())
            .map_err(|cause| LogError { dir, cause })?;
        if self.0.iter().all(|(known, _)| *known != dir) {
            self.0.push((dir, String::new()));
        }
        Ok(())
    }

    /// Logs straight into `dir`, which must exist and serve this job alone.
    pub fn add_flat(&mut self, dir: &Path, id: AttemptId) {
        self.0.push((dir.to_owned(), format!("{}-", id.attempt)));
    }

    /// Returns how many files each stream is written to.
    pub fn copies(&self) -> usize {
        self.0.len()
    }

    pub fn open(&self, process: ProcessId, stream: StreamKind) -> Result<LogFiles, LogError> {
        let suffix = if stream == StreamKind::Stdout { "stdout" } else { "stderr" };
        let create = |(index, (dir, prefix)): (usize, &(PathBuf, String))| {
            let file = File::create(
                dir.join(format!("{prefix}{}.{}.{suffix}", process.world, process.rank)),
            );
            Ok((index, file.map_err(|cause| LogError { dir: dir.clone(), cause })?))
        };
        self.0.iter().enumerate().map(create).collect::<Result<_, _>>().map(LogFiles)
    }

    /// Appends to each of a stream's files. A file that fails is given up, so that it has no hole
    /// in the middle.
    pub fn write(&self, files: &mut LogFiles, data: &[u8], errors: &mut Vec<LogError>) {
        files.0.retain_mut(|(index, file)| {
            let Err(cause) = file.write_all(data) else { return true };
            errors.push(LogError { dir: self.0[*index].0.clone(), cause });
            false
        });
    }
}
