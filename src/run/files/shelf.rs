//! Writes results on this host: under a temporary name, and then in one step under their own.
//! Whatever a node sends, nothing is written but within the destinations that the user named.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use mpictl_common::files::{self, is_hdfs};
use mpictl_common::ids::{AttemptId, JobId};
use mpictl_proto::v1::{self as pb, ParcelKind};
use mpictl_storage::tree::within;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::destinations::EXISTS;

pub struct Shelf {
    job: JobId,
    ranks: u32,
    outputs: Vec<pb::StagedOutput>,
    /// By temporary name: which node wrote each file. Nothing once it has its own name.
    results: HashMap<PathBuf, Option<HashMap<PathBuf, String>>>,
}

impl Shelf {
    pub fn new(job: JobId, ranks: u32, outputs: Vec<pb::StagedOutput>) -> Self {
        Self { job, ranks, outputs, results: HashMap::new() }
    }

    /// A repeat does no harm.
    pub fn take(&mut self, numbered: pb::NumberedParcel) -> Result<(), String> {
        let pb::NumberedParcel { attempt, node, parcel, .. } = numbered;
        let parcel = parcel.unwrap_or_default();
        let output = self.outputs.get(parcel.output as usize).filter(|output| {
            let per_rank = parcel.rank.is_some() == files::is_per_rank(output);
            per_rank && !is_hdfs(&output.uri) && parcel.rank.is_none_or(|rank| rank < self.ranks)
        });
        let (output, relative) =
            output.zip(files::relative(&parcel.path)).ok_or("the job has no such result")?;
        let destination = files::destination(output, parcel.rank);
        let unfinished =
            PathBuf::from(files::unfinished(&destination, AttemptId { job: self.job, attempt }));
        let result = self.results.entry(unfinished.clone()).or_insert_with(|| Some(HashMap::new()));
        let Some(writers) = result else { return Ok(()) };
        let path = within(&unfinished, relative);
        match parcel.kind() {
            ParcelKind::Directory => fs::create_dir_all(path),
            ParcelKind::Data if *writers.entry(relative.into()).or_insert(node.clone()) != node => {
                return Err(files::COLLISION.to_owned());
            }
            ParcelKind::Data => write(&path, &parcel),
            ParcelKind::Commit => {
                rename(&unfinished, destination.as_ref()).map(|()| *result = None)
            }
        }
        .map_err(|error| error.to_string())
    }

    /// Removes what is unfinished, and takes no more.
    pub fn close(&mut self) {
        self.outputs.clear();
        for (path, _) in self.results.drain().filter(|(_, writers)| writers.is_some()) {
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
    }
}

fn write(path: &Path, parcel: &pb::Parcel) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(false).mode(parcel.mode & 0o777 | 0o600);
    options.open(path)?.write_all_at(&parcel.data, parcel.offset)
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        Ok(()) => Ok(()),
        Err(_) if fs::symlink_metadata(to).is_ok() => Err(io::Error::other(EXISTS)),
        // NFS does not know the flag.
        Err(Errno::INVAL | Errno::NOSYS) => fs::rename(from, to),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parcels_may_repeat_but_not_leave_their_result() {
        let dir = tempfile::tempdir().unwrap();
        let uri = format!("{}/out", dir.path().display());
        let output = pb::StagedOutput { name: "OUT".into(), uri };
        let mut shelf = Shelf::new(JobId::from_bits(1), 1, vec![output]);
        let mut take = |kind: ParcelKind, path: &'static str, offset| {
            let (kind, path, data) = (kind.into(), path.into(), "ab".into());
            let parcel = Some(pb::Parcel { kind, path, offset, data, ..Default::default() });
            shelf.take(pb::NumberedParcel { parcel, ..Default::default() })
        };
        assert!(take(ParcelKind::Data, "../beside", 0).is_err());
        for _ in 0..2 {
            [2, 0, 2].into_iter().for_each(|at| take(ParcelKind::Data, "d/f", at).unwrap());
            take(ParcelKind::Commit, "", 0).unwrap();
        }
        assert_eq!(fs::read(dir.path().join("out/d/f")).unwrap(), b"abab");
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }
}
