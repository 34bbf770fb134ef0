//! A file system that a test can fill, and that all of its hosts see: a tmpfs in a mount namespace that the test's
//! thread makes for itself. Whatever that thread starts afterwards inherits the mount, and no other thread sees it.

use std::fs;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statvfs::statvfs;

use super::{root, skip, wait_until};

/// The file system. Dropping it unmounts it.
pub struct ThreadDisk {
    pub path: PathBuf,
    size: String,
}

impl ThreadDisk {
    /// Makes the directory, and mounts the file system there. Skips the test and returns `None` where nothing can
    /// be mounted.
    pub fn new(path: &Path, size: &str) -> Option<Self> {
        root()?;
        if let Err(error) = unshare(CloneFlags::CLONE_NEWNS) {
            skip(&format!("it needs mount namespaces: {error}"));
            return None;
        }
        // Without this, the new mount could also appear in the namespace that we have left.
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        fs::create_dir(path).unwrap();
        let options = format!("size={size},mode=700");
        mount(Some("tmpfs"), path, Some("tmpfs"), MsFlags::empty(), Some(&*options)).unwrap();
        Some(Self { path: path.to_owned(), size: size.to_owned() })
    }

    /// Leaves no space free, by shrinking the file system to what it holds. That is much faster than writing a large
    /// file. Calling it again takes what has come free since.
    pub fn fill(&self) {
        wait_until("the disk to shrink", || {
            let space = statvfs(&self.path).unwrap();
            // A size of zero would mean no limit.
            let used = (space.blocks() - space.blocks_free()).max(1) * space.fragment_size();
            match self.resize(&used.to_string()) {
                // More has been written meanwhile.
                Err(Errno::EINVAL) => false,
                resized => resized.map(|()| true).unwrap(),
            }
        });
    }

    /// Undoes [`Self::fill`].
    pub fn free(&self) {
        self.resize(&self.size).unwrap();
    }

    fn resize(&self, size: &str) -> nix::Result<()> {
        let (none, options) = (None::<&str>, format!("size={size}"));
        mount(none, &self.path, none, MsFlags::MS_REMOUNT, Some(&*options))
    }
}

impl Drop for ThreadDisk {
    fn drop(&mut self) {
        let _ = umount2(&self.path, MntFlags::MNT_DETACH);
    }
}
