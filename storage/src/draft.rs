//! Names a result that is not yet final, and what lies beside its destination until then.

use std::ffi::OsStr;
use std::path::Path;

use mpictl_common::files;
use mpictl_common::ids::{AttemptId, JobId};

use crate::{Error, Uri};

/// One attempt's result for one destination, from its beginning until it is discarded.
///
/// This is only a name, and dropping it changes nothing. Every process that builds it from the same
/// two values works on the same draft, and the drafts of different attempts never mix.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Draft {
    pub destination: Uri,
    pub attempt: AttemptId,
}

/// One of the hidden names of a draft. Each is `.NAME.mpictl-JOB.ATTEMPT` with a suffix. A storage
/// that commits by renaming keeps the files under them, and another keeps its records there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Hidden {
    /// The result, until it is committed.
    Content,
    /// The proof that a commit has begun, and of what it put at the destination.
    Commit,
    /// The result, after it was cancelled or withdrawn.
    Undone,
    /// See [`crate::Claim`].
    Lock,
}

impl Hidden {
    const ALL: [Self; 4] = [Self::Content, Self::Commit, Self::Undone, Self::Lock];

    fn suffix(self) -> &'static str {
        match self {
            Self::Content => "",
            Self::Commit => ".commit",
            Self::Undone => ".undone",
            Self::Lock => ".lock",
        }
    }

    /// Reads a hidden name. Returns the destination's name, which is cut if it was very long.
    pub(crate) fn parse(name: &str) -> Option<(&str, AttemptId, Self)> {
        let (destination, rest) = name.strip_prefix('.')?.rsplit_once(".mpictl-")?;
        let read =
            |kind: Self| Some((destination, rest.strip_suffix(kind.suffix())?.parse().ok()?, kind));
        Self::ALL.into_iter().find_map(read).filter(|_| !matches!(destination, "" | "." | ".."))
    }
}

impl Draft {
    /// Tells whether a name is one that some draft has beside its destination.
    pub fn is_hidden_name(name: &OsStr) -> bool {
        name.to_str().and_then(Hidden::parse).is_some()
    }

    /// Tells whether a file's path is one that an interrupted [`crate::Storage::replace`] can leave.
    pub fn is_left_by_replace(path: &Path) -> bool {
        let mut hidden = path.iter().map(|name| name.to_str().and_then(Hidden::parse));
        matches!(hidden.next_back(), Some(Some((.., Hidden::Content))))
            && hidden.all(|it| it.is_none())
    }

    /// Makes a draft that no other process works on.
    pub(crate) fn of_no_job(destination: &Uri) -> Result<Self, Error> {
        let attempt = AttemptId { job: JobId::random().map_err(Error::other)?, attempt: 1 };
        Ok(Self { destination: destination.clone(), attempt })
    }

    /// Returns where the result lies after it was withdrawn, until it is discarded.
    pub fn withdrawn_to(&self) -> Uri {
        self.beside(Hidden::Undone)
    }

    /// Returns where the result lies until it is committed.
    pub(crate) fn hidden(&self) -> Uri {
        self.beside(Hidden::Content)
    }

    pub(crate) fn beside(&self, kind: Hidden) -> Uri {
        let name = self.destination.path().file_name().unwrap_or_default().to_string_lossy();
        let hidden = files::unfinished(&format!("/{name}"), self.attempt) + kind.suffix();
        self.destination
            .with_path(self.destination.path().with_file_name(files::base_name(&hidden)))
    }
}
