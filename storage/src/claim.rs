//! Shows whether the process that writes an attempt's results on this host is alive.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use crate::Draft;
use crate::draft::Hidden;

/// How often a lock file is made again, if another run takes it for abandoned before it is locked.
const MAX_TRIES: usize = 3;

/// A locked file beside a draft. The kernel unlocks it when its holder dies, which tells a later run
/// that nobody will finish the attempt. Dropping it does the same, and leaves the file.
pub struct Claim {
    path: PathBuf,
    _file: File,
}

/// What a lock file says of the process that made it.
pub(crate) enum Holder {
    Alive,
    /// It has died, and the caller has taken its claim over.
    Dead(Claim),
    Unknown,
}

impl Claim {
    /// Claims a local draft that has been begun. Returns `None` if the file system has no locks or no
    /// room. A later run then cannot tell that the attempt is dead, and leaves more behind.
    pub fn take(draft: &Draft) -> Option<Self> {
        let path = draft.beside(Hidden::Lock).local_path()?.to_owned();
        for _ in 0..MAX_TRIES {
            let claim = Self { _file: File::create_new(&path).ok()?, path: path.clone() };
            if claim._file.lock().is_err() {
                claim.release();
                return None;
            }
            if claim.is_held() {
                return Some(claim);
            }
        }
        None
    }

    /// Tells whether the file is still there. If not, someone has cleared the attempt's drafts away,
    /// and what was written since is not whole.
    pub fn is_held(&self) -> bool {
        self.path.exists()
    }

    /// Removes the file. If that fails, the next run to this place removes it.
    pub fn release(self) {
        let _ = fs::remove_file(&self.path);
    }

    pub(crate) fn holder(path: &Path) -> Holder {
        // Opening a FIFO of this name would block.
        let file = path.is_file().then(|| File::open(path).ok()).flatten();
        match file.map(|file| (file.try_lock_shared(), file)) {
            Some((Ok(()), _file)) => Holder::Dead(Self { path: path.to_owned(), _file }),
            Some((Err(TryLockError::WouldBlock), _)) => Holder::Alive,
            Some((Err(TryLockError::Error(_)), _)) | None => Holder::Unknown,
        }
    }
}
