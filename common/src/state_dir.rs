//! The private directory where a coordinator or an agent keeps what must outlive its process.
//!
//! One process holds it at a time, and `layout.toml` says which role and version wrote it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const LAYOUT_FILE: &str = "layout.toml";
const STICKY: u32 = 0o1000;

/// An open state directory. It holds the directory's lock until it is dropped or the process dies.
#[derive(Debug)]
pub struct StateDir {
    path: PathBuf,
    lock: File,
    ours: Layout,
    has_older_layout: bool,
}

impl Drop for StateDir {
    /// Unlocks the directory. Closing the file would not, while a child that is being started shares it.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

/// A state directory that cannot be used, with the reason.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the state directory {path:?}: {problem}")]
pub struct StateDirError {
    pub path: PathBuf,
    pub problem: Problem,
}

/// Why a state directory cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("another process is using it; stop that one, or choose another directory")]
    InUse,
    #[error("it holds the state of an mpictl {0}; give each role a directory of its own")]
    OtherRole(String),
    #[error("a newer mpictl wrote it (layout {found}, and this one knows {known}); upgrade mpictl")]
    Newer { found: u32, known: u32 },
    #[error("it belongs to uid {0}; run as that user, or choose another directory")]
    OtherOwner(u32),
    #[error("it is shared with other things; name a new directory in it")]
    Shared,
    #[error("its {LAYOUT_FILE} is damaged; restore it from a backup, or choose another directory")]
    Damaged,
    #[error("{0}")]
    Io(#[from] io::Error),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Layout {
    role: String,
    version: u32,
}

impl StateDir {
    /// Locks the directory for `role`, and first makes it if it is missing. A directory of an older
    /// layout is marked with `version`, and one of a newer layout is refused.
    pub fn open(path: &Path, role: &'static str, version: u32) -> Result<Self, StateDirError> {
        let mut dir = Self::open_to_convert(path, role, version)?;
        dir.mark_converted().map(|()| dir)
    }

    /// Does the same, but leaves an older layout as it is marked until [`Self::mark_converted`]. So the older
    /// mpictl can still use a directory that could not be converted.
    pub fn open_to_convert(
        path: &Path,
        role: &'static str,
        version: u32,
    ) -> Result<Self, StateDirError> {
        Self::claim(path, Layout { role: role.to_owned(), version })
            .map_err(|problem| StateDirError { path: path.to_owned(), problem })
    }

    pub fn has_older_layout(&self) -> bool {
        self.has_older_layout
    }

    /// Marks the directory with this mpictl's layout, after which an older one refuses it.
    pub fn mark_converted(&mut self) -> Result<(), StateDirError> {
        if std::mem::take(&mut self.has_older_layout) {
            write_layout(&self.path.join(LAYOUT_FILE), &self.ours).map_err(|error| {
                StateDirError { path: self.path.clone(), problem: error.into() }
            })?;
        }
        Ok(())
    }

    /// Returns the directory's absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn claim(path: &Path, ours: Layout) -> Result<Self, Problem> {
        let path = std::path::absolute(path)?;
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        make_private(&path)?;
        let lock = File::options().create(true).append(true).open(path.join("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Problem::InUse,
            TryLockError::Error(error) => error.into(),
        })?;
        let file = path.join(LAYOUT_FILE);
        let found = read_layout(&file)?;
        match &found {
            Some(found) if found.role != ours.role => {
                return Err(Problem::OtherRole(found.role.escape_debug().to_string()));
            }
            Some(found) if found.version > ours.version => {
                return Err(Problem::Newer { found: found.version, known: ours.version });
            }
            Some(_) => {}
            None => write_layout(&file, &ours)?,
        }
        Ok(Self { has_older_layout: found.is_some_and(|found| found != ours), path, lock, ours })
    }
}

fn write_layout(file: &Path, layout: &Layout) -> io::Result<()> {
    write_private(file, toml::to_string(layout).map_err(io::Error::other)?.as_bytes())
}

fn read_layout(file: &Path) -> Result<Option<Layout>, Problem> {
    match fs::read(file) {
        Ok(bytes) => toml::from_slice(&bytes).map(Some).map_err(|_| Problem::Damaged),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Sets the directory's mode to 0700, after checking that it is ours and holds nobody else's files.
fn make_private(path: &Path) -> Result<(), Problem> {
    let metadata = fs::metadata(path)?;
    if metadata.uid() != nix::unistd::geteuid().as_raw() {
        return Err(Problem::OtherOwner(metadata.uid()));
    }
    // A slip such as `--state-dir ~` must not lock others out of it, or mix its files with ours.
    let foreign = |entry: fs::DirEntry| entry.path().is_dir() && entry.file_name() != "lost+found";
    if !path.join(LAYOUT_FILE).exists() {
        let mut entries = fs::read_dir(path)?.flatten().peekable();
        let public = metadata.mode() & STICKY != 0 && entries.peek().is_some();
        if public || entries.any(foreign) {
            return Err(Problem::Shared);
        }
    }
    if metadata.mode() & 0o777 != 0o700 {
        fs::set_permissions(path, Permissions::from_mode(0o700))?;
    }
    Ok(())
}

/// Replaces a file with one of mode 0600. After a crash it holds either the old or the new bytes.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().unwrap_or(&path);
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(directory)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_directory_opens_again_while_a_child_still_has_its_descriptor() {
        let temp = tempfile::tempdir().unwrap();
        let open = || StateDir::open(&temp.path().join("state"), "agent", 1);
        let first = open().unwrap();
        let _inherited = first.lock.try_clone().unwrap();
        assert!(open().is_err());
        drop(first);
        open().unwrap();
    }

    #[test]
    fn a_directory_has_one_holder_one_role_and_no_way_back() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("a/b");
        let problem = |role, version| StateDir::open(&path, role, version).unwrap_err().problem;
        let held = StateDir::open(&path, "agent", 1).unwrap();
        assert_eq!(held.path().metadata().unwrap().mode() & 0o777, 0o700);
        assert!(matches!(problem("agent", 1), Problem::InUse));
        drop(held);
        assert!(matches!(problem("coordinator", 1), Problem::OtherRole(role) if role == "agent"));
        StateDir::open(&path, "agent", 2).unwrap();
        assert!(matches!(problem("agent", 1), Problem::Newer { found: 2, known: 1 }));
    }

    #[test]
    fn a_directory_that_holds_other_things_keeps_its_mode() {
        let parent = tempfile::tempdir().unwrap();
        fs::set_permissions(&parent, Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(parent.path().join("other")).unwrap();
        let error = StateDir::open(parent.path(), "agent", 1).unwrap_err();
        assert!(matches!(error.problem, Problem::Shared));
        assert_eq!(parent.path().metadata().unwrap().mode() & 0o777, 0o755);
        fs::set_permissions(&parent, Permissions::from_mode(0o700)).unwrap();
        assert!(StateDir::open(parent.path(), "agent", 1).is_err());
    }
}
