//! Makes the changes of a checkpoint directory in its storage.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use mpictl_common::units::{count, millis};
use mpictl_proto::v1::{self as pb, stage_news::Kind};
use mpictl_storage::{Entry, Storage, Uri};

use super::Wake;
use super::backlog::Change;
use super::watch::{Pinned, Watch};
use crate::stager::{ProgressReporter, StepError};

/// How long to wait after the storage has given up on a change, before trying it again.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

pub struct Saver<'a> {
    pub storage: &'a dyn Storage,
    pub progress: &'a ProgressReporter<'a>,
    pub root: &'a Uri,
    pub dir: &'a Path,
    pub watch: Watch,
    /// A file could not be saved in its turn, so nothing that it was to replace is removed.
    pub keeps_all: bool,
}

/// Reads a pinned file, and fails at its end if it has been written to since it was pinned.
struct UnchangedReader<'a>(File, &'a Pinned);

impl Read for UnchangedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.1.has_changed() => Err(io::Error::other("it is being written")),
            count => Ok(count),
        }
    }
}

impl Saver<'_> {
    /// Saves changes as they come, until the order for the last save does. A storage that fails is
    /// tried again for as long as the ranks run, since they can go on without it.
    pub fn save_until_last(&mut self, woken: &Receiver<Wake>) -> io::Result<pb::LastSave> {
        let (mut retry_at, mut has_warned) = (None::<Instant>, false);
        loop {
            let pause =
                retry_at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            let woke = woken.recv_timeout(pause);
            let is_due = retry_at.is_none()
                || pause.is_zero()
                || matches!(woke, Err(RecvTimeoutError::Timeout));
            let mut all = woke.into_iter().chain(woken.try_iter());
            if let Some(Wake::Last(last)) = all.find(|it| matches!(it, Wake::Last(_))) {
                return Ok(last);
            }
            if !is_due {
                continue;
            }
            retry_at = None;
            if let Err(cause) = self.save(self.watch.take_changes()?) {
                retry_at = Some(Instant::now() + RETRY_PAUSE);
                if !std::mem::replace(&mut has_warned, true) {
                    self.notice(format!("cannot save the checkpoint {cause}; it keeps trying"));
                }
            }
        }
    }

    /// Saves what is left, once no rank is.
    pub fn save_last(&mut self, last: &pb::LastSave) -> Result<(), StepError> {
        let root = self.root;
        let doubted = self.watch.add_rest(last).map_err(|error| StepError::at(root, error))?;
        let changes = self.watch.take_changes().map_err(|error| StepError::at(root, error))?;
        self.save(changes).map_err(StepError::Failed)?;
        if let Some(first) = doubted.first() {
            self.notice(format!(
                "did not save {} that may be half-written, such as {first:?}; \
                 a checkpoint is safe once it is renamed into place",
                count(doubted.len(), "file")
            ));
        }
        Ok(())
    }

    /// Makes changes in the storage, in order. After a failure, the rest go back to the watch.
    fn save(&mut self, changes: Vec<Change<Pinned>>) -> Result<(), String> {
        let mut changes = changes.into_iter();
        while let Some(change) = changes.next() {
            let made = match &change.content {
                Some(file) => self.upload(&change.path, file),
                None if self.keeps_all || self.watch.is_in_place(&change.path) => Ok(()),
                None => self.remove(&change.path),
            };
            if let Err(cause) = made {
                let cause = format!("{}: {cause}", self.root.join(&change.path));
                self.watch.put_back([change].into_iter().chain(changes).collect());
                return Err(cause);
            }
        }
        Ok(())
    }

    /// Uploads one file. One that has been written to since it was pinned is left for the last save.
    fn upload(&mut self, path: &Path, file: &Pinned) -> Result<(), String> {
        let found = fs::metadata(file.path()).map_err(|error| error.to_string())?;
        let entry = Entry { size: found.len(), mode: found.mode() & 0o777, ..Entry::default() };
        let open =
            || Ok(Box::new(UnchangedReader(File::open(file.path())?, file)) as Box<dyn Read>);
        match self.storage.replace(&self.root.join(path), &entry, &open) {
            Ok(()) => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                self.progress.tell(Kind::SavedAtMs(millis(now)));
            }
            Err(error) if !file.has_changed() => return Err(error.to_string()),
            Err(_) if std::mem::replace(&mut self.keeps_all, true) => {}
            Err(_) => self.notice(format!(
                "did not save the checkpoint {path:?}, which was written to after its rename, and removes no \
                 older one; close a file before you rename it"
            )),
        }
        Ok(())
    }

    /// Removes a file from the storage, and those of its directories that are gone from this node.
    fn remove(&self, path: &Path) -> Result<(), String> {
        self.storage.remove(&self.root.join(path)).map_err(|error| error.to_string())?;
        let is_gone = |parent: &&Path| *parent != Path::new("") && !self.dir.join(parent).exists();
        // A directory that still holds a file refuses, and stays.
        let _ = path
            .ancestors()
            .skip(1)
            .take_while(is_gone)
            .try_for_each(|it| self.storage.remove(&self.root.join(it)));
        Ok(())
    }

    fn notice(&self, text: String) {
        self.progress.tell(Kind::Notice(text));
    }
}
