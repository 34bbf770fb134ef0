//! Keeps a small file that is slow to make in a cache directory, and notices if it is damaged.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use mpictl_common::files::Digest;

/// How many hexadecimal digits of the content's checksum a name holds.
const CHECKSUM_DIGITS: usize = 16;

/// A file called `KEY-CHECKSUM.EXTENSION` in `dir`. Any number of processes may use it at once.
pub struct CachedFile {
    pub dir: PathBuf,
    pub key: String,
    pub extension: &'static str,
}

impl CachedFile {
    /// Returns a copy whose content has the checksum in its name, and removes any that has not.
    pub fn find(&self) -> Option<PathBuf> {
        let prefix = format!("{}-", self.key);
        let entries = fs::read_dir(&self.dir).ok()?.flatten();
        let copies = entries.filter(|it| it.file_name().to_string_lossy().starts_with(&prefix));
        copies.map(|entry| entry.path()).find(|path| {
            let Ok(expected) = fs::File::open(path).and_then(|file| self.path_for(file)) else {
                return false;
            };
            if expected != *path {
                // If this fails, the copy is still never used.
                let _ = fs::remove_file(path);
            }
            expected == *path
        })
    }

    /// Puts a whole copy in place, and returns its path.
    pub fn keep(&self, content: &[u8]) -> io::Result<PathBuf> {
        fs::create_dir_all(&self.dir)?;
        let (mut draft, path) =
            (tempfile::NamedTempFile::new_in(&self.dir)?, self.path_for(content)?);
        draft.write_all(content)?;
        draft.persist(&path)?;
        Ok(path)
    }

    fn path_for(&self, content: impl io::Read) -> io::Result<PathBuf> {
        let checksum = Digest::of(content, drop)?.to_string();
        let name = format!("{}-{checksum:.CHECKSUM_DIGITS$}.{}", self.key, self.extension);
        Ok(self.dir.join(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_copy_is_dropped_and_no_other() {
        let dir = tempfile::tempdir().unwrap();
        let cached =
            |key: &str| CachedFile { dir: dir.path().into(), key: key.into(), extension: "x" };
        let [first, second] = ["a", "b"].map(|key| cached(key).keep(b"content").unwrap());
        assert_eq!(cached("a").find().as_ref(), Some(&first));
        fs::write(&first, "contend").unwrap();
        assert_eq!((cached("a").find(), first.exists()), (None, false));
        assert_eq!(cached("b").find(), Some(second));
    }
}
