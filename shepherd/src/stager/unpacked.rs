//! Copies what an archive holds from where it was unpacked once for all jobs on a host.
//!
//! Each job gets a copy, so it may write there. The copy takes no space on a file system that can share
//! blocks between files. A tree is trusted only if nothing in it has changed since the directory around
//! it did. The kernel keeps those times, and no user can set them.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::archive::prepare_path;

/// Who unpacked a tree, which decides what its modes mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// We did, and the modes are the archive's.
    Own,
    /// A provider did, and has made every file read-only.
    Provider,
}

/// Copies `tree` into the directory `into`, in place of files with the same names. It fails if the
/// tree has changed, and may then have copied a part of it that has not. If `into` holds anything, its
/// path must lead through no link.
pub fn copy(tree: &Path, origin: Origin, into: &Path) -> io::Result<()> {
    let changed_at = |it: &Metadata| (it.ctime(), it.ctime_nsec());
    let sealed_at = changed_at(&fs::metadata(tree.join(".."))?);
    let unchanged = |found: Metadata| match changed_at(&found) <= sealed_at {
        true => Ok(found),
        false => Err(io::Error::other("it has changed since it was unpacked")),
    };
    let writable = if origin == Origin::Provider { 0o200 } else { 0 };
    let mode = |it: &Metadata| Permissions::from_mode(it.mode() & 0o777 | writable);
    let (mut left, mut dirs, mut linked) = (vec![PathBuf::new()], Vec::new(), HashMap::new());
    while let Some(dir) = left.pop() {
        // The name only makes this prepare the directory itself.
        let target_dir = prepare_path(into, &dir.join("-"))?.with_file_name("");
        let entries: Vec<_> = fs::read_dir(tree.join(&dir))?.collect::<io::Result<_>>()?;
        let found = unchanged(fs::metadata(tree.join(&dir))?)?;
        for entry in entries {
            let (kind, target) = (entry.file_type()?, target_dir.join(entry.file_name()));
            if kind.is_dir() {
                left.push(dir.join(entry.file_name()));
                continue;
            }
            // Replacing a link must not follow it.
            let _ = fs::remove_file(&target);
            if kind.is_symlink() {
                symlink(fs::read_link(entry.path())?, &target)?;
                continue;
            }
            let mut source = File::open(entry.path())?;
            let before = unchanged(source.metadata()?)?;
            if let Some(first) = linked.get(&before.ino()) {
                fs::hard_link(first, &target)?;
                continue;
            }
            let mut copy = File::create_new(&target)?;
            io::copy(&mut source, &mut copy)?;
            unchanged(source.metadata()?)?;
            // Python compares the times of its sources with those in their compiled files.
            copy.set_modified(before.modified()?)?;
            copy.set_permissions(mode(&before))?;
            if before.nlink() > 1 {
                linked.insert(before.ino(), target);
            }
        }
        if dir != Path::new("") {
            dirs.push((target_dir, mode(&found)));
        }
    }
    // Directories come last, and the deepest first, since a directory's mode may forbid writing to it.
    dirs.into_iter().rev().try_for_each(|(dir, mode)| fs::set_permissions(dir, mode))
}

/// Adds up the room that a tree takes on its disk.
pub fn disk_use(tree: &Path) -> io::Result<u64> {
    let (mut left, mut bytes) = (vec![tree.to_owned()], 0);
    while let Some(dir) = left.pop() {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let found = entry.metadata()?;
            bytes += found.len().max(found.blocks() * 512);
            left.extend(found.is_dir().then(|| entry.path()));
        }
    }
    Ok(bytes)
}
