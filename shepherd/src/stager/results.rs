//! Takes a share's outputs to their destinations: uploads them under temporary names, and then
//! either commits or discards those. What goes to the submitting host goes first, since only that
//! can be cut off and have to start over.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytes::Bytes;
use mpictl_common::files::{self, CHUNK_BYTES, entry_uri, is_hdfs};
use mpictl_proto::v1::{self as pb, ParcelKind, file_request};

use super::{Meter, Stopped, Work};
use mpictl_storage::tree::{Found, Root, within};

/// Files and directories of one result on one node.
const MAX_RESULT_ENTRIES: usize = 200_000;

/// This share's part of one result.
struct Part {
    output: u32,
    rank: Option<u32>,
    dir: PathBuf,
    destination: String,
}

impl Part {
    fn uri(&self, found: &Found) -> String {
        entry_uri(&self.destination, found.path.as_os_str().as_bytes())
    }

    fn parcel(&self, kind: ParcelKind) -> pb::Parcel {
        pb::Parcel { output: self.output, rank: self.rank, kind: kind.into(), ..Default::default() }
    }

    fn piece(&self, found: &Found, offset: u64) -> Result<pb::Parcel, Stopped> {
        let mut data = vec![0; (found.size - offset).min(CHUNK_BYTES as u64) as usize];
        if !found.directory {
            let file = File::open(within(&self.dir, &found.path));
            let read = file.and_then(|file| file.read_exact_at(&mut data, offset));
            read.map_err(|error| Stopped::at(&self.uri(found), error))?;
        }
        let kind = if found.directory { ParcelKind::Directory } else { ParcelKind::Data };
        let path = Bytes::copy_from_slice(found.path.as_os_str().as_bytes());
        Ok(pb::Parcel { path, mode: found.mode, offset, data: data.into(), ..self.parcel(kind) })
    }
}

struct Metered<'a>(File, &'a Meter<'a>);

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.add(*count as u64))
    }
}

impl Work<'_> {
    pub(super) fn upload(&self) -> Result<(), Stopped> {
        let list = |part: Part| {
            let found = Root::Local(&part.dir).list(MAX_RESULT_ENTRIES, false);
            let found = found.map_err(|(path, error)| {
                let cause = format!("cannot read {:?}: {error}", within(&part.dir, &path));
                Stopped::at(&part.destination, cause)
            })?;
            if found.len() > MAX_RESULT_ENTRIES {
                let cause = format!("a node may write at most {MAX_RESULT_ENTRIES} files to it");
                return Err(Stopped::at(&part.destination, cause));
            }
            Ok((part, found))
        };
        let parts: Vec<_> = self.parts().into_iter().map(list).collect::<Result<_, _>>()?;
        self.meter.start(parts.iter().flat_map(|(_, all)| all).map(|found| found.size).sum());
        for (part, all) in &parts {
            if is_hdfs(&part.destination) {
                all.iter().try_for_each(|found| self.write_to_hdfs(part, found))?;
                continue;
            }
            self.send(all.iter().flat_map(|found| {
                let offsets = (0..found.size.max(1)).step_by(CHUNK_BYTES);
                offsets.map(|offset| Ok((part.uri(found), part.piece(found, offset)?)))
            }))?;
        }
        Ok(())
    }

    /// The first share names the results that all have written to.
    pub(super) fn commit(&self) -> Result<(), Stopped> {
        for part in self.parts().iter().filter(|part| part.rank.is_some() || self.task.share == 0) {
            let to = &part.destination;
            if is_hdfs(to) {
                let renamed = self.hdfs.rename(&files::unfinished(to, self.id), to);
                renamed.map_err(|trouble| Stopped::at(to, trouble))?;
            } else {
                self.send([Ok((to.clone(), part.parcel(ParcelKind::Commit)))].into_iter())?;
            }
        }
        Ok(())
    }

    /// Every share does this once it has stopped writing, so the last leaves nothing. The client
    /// clears up on the submitting host.
    pub(super) fn discard(&self) -> Result<(), Stopped> {
        for part in self.parts().iter().filter(|part| is_hdfs(&part.destination)) {
            let _ = self.hdfs.delete(&files::unfinished(&part.destination, self.id));
        }
        Ok(())
    }

    fn parts(&self) -> Vec<Part> {
        let mut parts = Vec::new();
        for (index, output) in (0..).zip(&self.files.outputs) {
            for rank in files::results(output, self.task.ranks.iter().copied()) {
                let (dir, destination) =
                    (self.layout.output(output, rank), files::destination(output, rank));
                parts.push(Part { output: index, rank, dir, destination });
            }
        }
        parts.sort_by_key(|part| is_hdfs(&part.destination));
        parts
    }

    fn send(
        &self,
        parcels: impl Iterator<Item = Result<(String, pb::Parcel), Stopped>>,
    ) -> Result<(), Stopped> {
        let request = |(uri, parcel): (String, pb::Parcel)| {
            ((uri, parcel.data.len() as u64), file_request::Kind::Parcel(parcel))
        };
        self.exchange.run(parcels.map(|parcel| parcel.map(request)), |(uri, size), receipt| {
            self.meter.add(size);
            receipt.map(drop).map_err(|cause| Stopped::at(&uri, cause))
        })
    }

    fn write_to_hdfs(&self, part: &Part, found: &Found) -> Result<(), Stopped> {
        let failed = |cause: &dyn std::fmt::Display| Stopped::at(&part.uri(found), cause);
        let name = found.path.to_str().ok_or_else(|| failed(&"names in HDFS must be UTF-8"))?;
        let uri = entry_uri(&files::unfinished(&part.destination, self.id), name.as_bytes());
        let open = || Ok(Metered(File::open(within(&part.dir, &found.path))?, &self.meter));
        let written = match found.directory {
            true => self.hdfs.mkdirs(&uri),
            false => self.hdfs.write(&uri, found.mode, open),
        };
        written.map_err(|trouble| match trouble.is_collision() {
            true => failed(&files::COLLISION),
            false => failed(&trouble),
        })
    }
}
