//! A file with no name, which takes what a child prints.

use std::fs::File;
use std::io;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;

/// Makes the file in memory. `label` shows only in `/proc`.
pub fn output_file(label: &str) -> io::Result<File> {
    match memfd_create(label, MemfdFlags::CLOEXEC) {
        // Linux has this call from 3.17, and a container may forbid it.
        Err(Errno::NOSYS | Errno::PERM) => {
            tempfile::tempfile_in(crate::shared_memory::DIRECTORY).or_else(|_| tempfile::tempfile())
        }
        made => Ok(made?.into()),
    }
}
