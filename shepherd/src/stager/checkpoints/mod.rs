//! Keeps a node's checkpoint directory and a directory in a storage alike.
//!
//! It first restores what the storage holds. Then `watch` notes each file that is renamed into place
//! or removed, `backlog` keeps those changes in order, and `saver` makes them in the storage, one at
//! a time. When no rank is left, it also saves the other files that are known to be whole.

mod backlog;
mod saver;
mod watch;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender};

use mpictl_common::files::MAX_ENTRIES;
use mpictl_proto::v1::{self as pb, stage_news::Kind};
use mpictl_storage::tree::{self, Names};
use mpictl_storage::{Draft, ErrorKind, Uri, remove_tree};

use self::saver::Saver;
use self::watch::Watch;
use super::fetch::{make, unwritable};
use super::{StepError, StepRunner, parse_uri};

/// How often a saved file is read before a failure counts.
const MAX_READS: usize = 3;

/// Why the stager stops waiting.
pub enum Wake {
    Changed,
    Last(pb::LastSave),
}

impl StepRunner<'_> {
    /// Restores the checkpoints, and saves new ones until `woken` brings the order for the last save.
    pub(super) fn keep_checkpoints(
        &self,
        wake: Sender<Wake>,
        woken: Receiver<Wake>,
    ) -> Result<(), StepError> {
        let root = parse_uri(&self.files.checkpoints)?;
        let dir = self.layout.checkpoints(self.files).unwrap_or_default();
        let unwatched = |error| StepError::at(&root, error);
        // Ranks of an earlier world may have used these.
        for dir in [&dir, &self.layout.unsaved()] {
            remove_tree(dir)
                .or_else(|error| if dir.exists() { Err(unwatched(error)) } else { Ok(()) })?;
            make(dir, None, root.as_str())?;
        }
        self.restore(&root, &dir)?;
        let watch = Watch::start(&dir, self.layout.unsaved(), wake).map_err(unwatched)?;
        self.progress.tell(Kind::Restored(true));

        let storage = self.storages.of(&root);
        let mut saver = Saver {
            storage,
            progress: &self.progress,
            root: &root,
            dir: &dir,
            watch,
            keeps_all: false,
        };
        let last = saver.save_until_last(&woken).map_err(unwatched)?;
        saver.save_last(&last)
    }

    /// Copies every saved file to `dir`.
    fn restore(&self, root: &Uri, dir: &Path) -> Result<(), StepError> {
        let storage = self.storages.of(root);
        let mut all = match tree::list(storage, root, MAX_ENTRIES, Names::All) {
            Err(error)
                if error.cause.kind() == ErrorKind::NotFound && error.path == Path::new("") =>
            {
                Vec::new()
            }
            listed => listed.map_err(|error| StepError::at(root.join(&error.path), error.cause))?,
        };
        if all.len() > MAX_ENTRIES {
            return Err(StepError::at(root, watch::too_many()));
        }
        all.retain(|entry| !entry.directory);
        for hidden in all.extract_if(.., |it| it.path.iter().any(Draft::is_hidden_name)) {
            // A node died while it saved this. If that was this attempt's, its node saves it again.
            if self.task.share == 0 && Draft::is_left_by_replace(&hidden.path) {
                let _ = storage.remove(&root.join(&hidden.path));
            }
        }
        self.progress.start(all.iter().map(|entry| entry.size).sum());
        all.iter().try_for_each(|it| {
            self.restore_file(&root.join(&it.path), &dir.join(&it.path), it.mode)
        })
    }

    /// Copies one saved file, which the ranks of a node that started sooner may replace or remove.
    fn restore_file(&self, uri: &Uri, path: &Path, mode: u32) -> Result<(), StepError> {
        make(path, Some(mode), uri.as_str())?;
        let mut reads = 0;
        loop {
            let file =
                File::create(path).map_err(|error| StepError::at(uri, unwritable(path, &error)))?;
            let read = self.storages.of(uri).read(uri, 0..u64::MAX, None, &mut |offset, data| {
                self.progress.add(data.len() as u64);
                file.write_all_at(data, offset).map_err(|error| unwritable(path, &error))
            });
            reads += 1;
            match read.as_ref().map_err(|error| error.kind()) {
                Err(ErrorKind::NotFound) => {
                    return fs::remove_file(path).map_err(|error| StepError::at(uri, error));
                }
                Err(ErrorKind::Other) if reads < MAX_READS => {}
                _ => return read.map_err(|error| StepError::at(uri, error)),
            }
        }
    }
}
