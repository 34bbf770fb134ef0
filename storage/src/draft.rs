//! Names a result that is not yet committed.

use mpictl_common::files;
use mpictl_common::ids::AttemptId;

use crate::Uri;

/// One attempt's result for one destination, from its beginning until it is committed or discarded.
///
/// This is only a name, and dropping it changes nothing. Every process that builds it from the same
/// two values works on the same draft, and the drafts of different attempts never mix.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Draft {
    pub destination: Uri,
    pub attempt: AttemptId,
}

impl Draft {
    /// Returns the hidden place beside the destination that belongs to this draft. A storage that
    /// commits by renaming keeps the files there. Another may keep its records of them there.
    pub(crate) fn hidden(&self) -> Uri {
        let name = self.destination.path().file_name().unwrap_or_default().to_string_lossy();
        let hidden = files::unfinished(&format!("/{name}"), self.attempt);
        self.destination
            .with_path(self.destination.path().with_file_name(files::base_name(&hidden)))
    }
}
