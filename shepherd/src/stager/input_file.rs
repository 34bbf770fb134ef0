//! Writes one input's content at its place in the job directory.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;

use mpictl_common::files::{Digest, entry_uri};
use mpictl_proto::v1 as pb;
use mpictl_storage::Uri;

use super::fetch::unwritable;

/// One file of an input that is not empty, and the place in the job directory for its content.
pub struct InputFile<'a> {
    /// The request for the first chunk, if the content comes from the coordinator.
    pub request: pb::ReadChunk,
    /// The URI of the whole input.
    pub source: Rc<Uri>,
    pub entry: &'a pb::FileEntry,
    pub path: PathBuf,
    /// Where the content starts in `path`. It is above zero only if the input is joined.
    pub start: u64,
}

impl InputFile<'_> {
    pub fn uri(&self) -> String {
        entry_uri(self.source.as_str(), &self.entry.path)
    }

    pub fn digest(&self) -> Option<Digest> {
        Digest::from_bytes(&self.entry.sha256)
    }

    pub fn open(&self) -> Result<File, String> {
        let file = OpenOptions::new().write(true).custom_flags(libc::O_NOFOLLOW).open(&self.path);
        file.map_err(|error| unwritable(&self.path, &error))
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> Result<(), String> {
        self.write_to(&self.open()?, offset, data)
    }

    pub fn write_to(&self, file: &File, offset: u64, data: &[u8]) -> Result<(), String> {
        file.write_all_at(data, self.start + offset).map_err(|error| unwritable(&self.path, &error))
    }
}
