//! Keeps segments as plain files named `DIR/JOB/ATTEMPT/W.R.stdout.OFFSET`. Their names and sizes
//! are the whole index. Beside each, a file with `.times` added says when its bytes arrived.
//!
//! The modification time of an ended job's directory is the time of its end, or the epoch once it
//! holds no data. Files with other names are left alone.

use std::collections::{BinaryHeap, VecDeque};
use std::fs::{self, DirBuilder, DirEntry, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use mpictl_common::ids::{JobId, ProcessId};
use mpictl_common::units::Size;
use mpictl_proto::v1::StreamKind;

use super::backend::SegmentId;
use super::index::StreamKey;

/// Logs leave this many inodes free, so that the database has room.
const RESERVE_INODES: u64 = 1024;

pub struct Disk {
    root: PathBuf,
    reserve: Size,
}

impl Disk {
    pub fn open(root: &Path, reserve: Size) -> io::Result<Self> {
        make_directory(root)?;
        Ok(Self { root: root.into(), reserve })
    }

    /// Adds up the sizes of all segments.
    pub fn measure(&self) -> io::Result<u64> {
        let mut bytes = 0;
        for entry in parsed_entries(&self.root)? {
            let segments = self.list(entry?.0)?;
            bytes += segments.iter().map(|(_, range)| range.end - range.start).sum::<u64>();
        }
        Ok(bytes)
    }

    pub fn jobs(&self) -> io::Result<Vec<JobId>> {
        parsed_entries(&self.root)?.map(|entry| Ok(entry?.0)).collect()
    }

    pub fn check_room(&self) -> io::Result<()> {
        let space = nix::sys::statvfs::statvfs(&self.root)?;
        // Some file systems have no fixed number of inodes, and report zero.
        let lack = if space.blocks_available() * space.fragment_size() < self.reserve.0 {
            format!("less than {} free", self.reserve)
        } else if space.files() > 0 && space.files_available() < RESERVE_INODES {
            "almost no inodes left".into()
        } else {
            return Ok(());
        };
        Err(io::Error::other(format!("the file system of {} has {lack}", self.root.display())))
    }

    pub fn append(&self, id: SegmentId, length: u64, data: &[u8]) -> io::Result<()> {
        let path = self.path(id);
        let open = || File::options().write(true).create(length == 0).mode(0o600).open(&path);
        let file = open().or_else(|error| match path.parent() {
            Some(parent) if error.kind() == io::ErrorKind::NotFound => {
                make_directory(parent).and_then(|()| open())
            }
            _ => Err(error),
        })?;
        file.write_all_at(data, length).inspect_err(|_| {
            let _ = if length == 0 { fs::remove_file(&path) } else { file.set_len(length) };
        })
    }

    pub fn read(&self, id: SegmentId, at: u64, length: usize) -> io::Result<Bytes> {
        default_if_missing(File::open(self.path(id)).and_then(|file| {
            let mut data = vec![0; length];
            let count = file.read_at(&mut data, at)?;
            data.truncate(count);
            Ok(data.into())
        }))
    }

    pub fn remove(&self, id: SegmentId) -> io::Result<()> {
        default_if_missing(fs::remove_file(self.path(id).with_added_extension("times")))?;
        default_if_missing(fs::remove_file(self.path(id)))
    }

    pub fn add_timestamp(&self, id: SegmentId, timestamp: &[u8]) -> io::Result<()> {
        let path = self.path(id).with_added_extension("times");
        File::options().append(true).create(true).mode(0o600).open(path)?.write_all(timestamp)
    }

    pub fn timestamps(&self, id: SegmentId) -> io::Result<Vec<u8>> {
        default_if_missing(fs::read(self.path(id).with_added_extension("times")))
    }

    /// Lists a job's segments, each as its stream and its range of offsets.
    pub fn list(&self, job: JobId) -> io::Result<Vec<(StreamKey, Range<u64>)>> {
        let mut segments = Vec::new();
        for entry in parsed_entries(&self.directory(job))? {
            let (attempt, directory) = entry?;
            for entry in parsed_entries(&directory.path())? {
                let (SegmentName { process, kind, start }, file) = entry?;
                if let Some(metadata) = default_if_missing(file.metadata().map(Some))? {
                    let range = start..start.saturating_add(metadata.len());
                    segments.push((StreamKey { attempt, process, kind }, range));
                }
            }
        }
        Ok(segments)
    }

    pub fn mark_ended(&self, job: JobId, holds_data: bool) -> io::Result<()> {
        let time = if holds_data { SystemTime::now() } else { UNIX_EPOCH };
        default_if_missing(File::open(self.directory(job)).and_then(|file| file.set_modified(time)))
    }

    pub fn oldest_ended(
        &self,
        count: usize,
        is_live: impl Fn(JobId) -> bool,
    ) -> io::Result<VecDeque<JobId>> {
        let mut oldest = BinaryHeap::new();
        for entry in parsed_entries(&self.root)? {
            let (job, directory) = entry?;
            let ended = directory.metadata()?.modified()?;
            if ended != UNIX_EPOCH && !is_live(job) {
                oldest.push((ended, job));
            }
            if oldest.len() > count {
                oldest.pop();
            }
        }
        Ok(oldest.into_sorted_vec().into_iter().map(|(_, job)| job).collect())
    }

    pub fn remove_job(&self, job: JobId) -> io::Result<()> {
        default_if_missing(fs::remove_dir_all(self.directory(job)))
    }

    fn directory(&self, job: JobId) -> PathBuf {
        self.root.join(job.to_string())
    }

    fn path(&self, SegmentId { job, stream, start }: SegmentId) -> PathBuf {
        let StreamKey { attempt, process: ProcessId { world, rank }, kind } = stream;
        let kind = match kind {
            StreamKind::Stdout => "stdout",
            StreamKind::Stderr => "stderr",
        };
        // The offset is padded, so that `cat 0.3.stdout.*[0-9]` gives the stream in order.
        self.root.join(format!("{job}/{attempt}/{world}.{rank}.{kind}.{start:016}"))
    }
}

struct SegmentName {
    process: ProcessId,
    kind: StreamKind,
    start: u64,
}

impl FromStr for SegmentName {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let (stream, start) = name.rsplit_once('.').ok_or(())?;
        let (process, kind) = match stream.rsplit_once('.') {
            Some((process, "stdout")) => (process, StreamKind::Stdout),
            Some((process, "stderr")) => (process, StreamKind::Stderr),
            _ => return Err(()),
        };
        let (process, start) = (process.parse().map_err(drop)?, start.parse().map_err(drop)?);
        Ok(Self { process, kind, start })
    }
}

/// Lists the entries of a directory whose names parse as a `T`. A missing directory has none.
fn parsed_entries<T: FromStr>(
    directory: &Path,
) -> io::Result<impl Iterator<Item = io::Result<(T, DirEntry)>> + use<T>> {
    let parse = |entry: DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry));
    let entries = default_if_missing(fs::read_dir(directory).map(Some))?;
    Ok(entries.into_iter().flatten().filter_map(move |entry| entry.map(parse).transpose()))
}

fn default_if_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Ok(T::default()),
        _ => Err(error),
    })
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
