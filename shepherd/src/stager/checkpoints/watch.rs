//! Watches a checkpoint directory at all depths, on a thread of its own, and fills a [`Backlog`].

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use mpictl_common::files::MAX_ENTRIES;
use mpictl_common::task;
use mpictl_proto::v1 as pb;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{
    AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor,
};

use super::Wake;
use super::backlog::{Backlog, Change, Version};
use crate::open_files;

/// One version of a file. A link keeps its content from being freed until this is dropped.
pub struct Pinned {
    link: PathBuf,
    version: Version,
}

/// A handle on the watching thread.
pub struct Watch(Arc<Mutex<State>>);

struct State {
    root: PathBuf,
    inotify: Arc<Inotify>,
    /// The path of each watched directory, within the root.
    dirs: HashMap<WatchDescriptor, PathBuf>,
    links: PathBuf,
    links_made: u64,
    backlog: Backlog<Pinned>,
    /// Closed files of new directories, which may have been renamed before those were watched.
    unseen: Vec<(PathBuf, Version)>,
    /// Why the thread has stopped.
    failure: Option<io::Error>,
}

pub fn too_many() -> String {
    format!("a checkpoint directory may hold at most {MAX_ENTRIES} files; remove old ones")
}

fn version_of(file: &Metadata) -> Version {
    Version { inode: file.ino(), size: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
}

/// Turns the error for something that ranks have just removed or replaced into `None`.
fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(it) if matches!(it.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Adds the remedy to an error of inotify, whose limits read as a full disk or as too many open files.
fn unwatchable(errno: Errno) -> io::Error {
    let limit = match errno {
        Errno::EMFILE => "max_user_instances",
        Errno::ENOSPC => "max_user_watches",
        _ => return errno.into(),
    };
    io::Error::other(format!(
        "its directory cannot be watched; raise the sysctl fs.inotify.{limit}"
    ))
}

impl Pinned {
    pub fn path(&self) -> &Path {
        &self.link
    }

    /// Tells whether the file has been written to since it was pinned.
    pub fn has_changed(&self) -> bool {
        !fs::metadata(&self.link).is_ok_and(|found| version_of(&found) == self.version)
    }
}

impl AsRef<Version> for Pinned {
    fn as_ref(&self) -> &Version {
        &self.version
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // The job directory's removal takes a link that is left.
        let _ = fs::remove_file(&self.link);
    }
}

impl Watch {
    /// Starts to watch `root`, whose present files count as saved. Files are pinned in `links`.
    pub fn start(root: &Path, links: PathBuf, wake: Sender<Wake>) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let inotify = Arc::new(inotify.map_err(unwatchable)?);
        let mut state = State {
            root: root.canonicalize()?,
            inotify: Arc::clone(&inotify),
            dirs: HashMap::new(),
            links,
            links_made: 0,
            backlog: Backlog::new(Default::default()),
            unseen: Vec::new(),
            failure: None,
        };
        let saved = state.watch_tree(PathBuf::new())?.into_iter();
        state.backlog =
            Backlog::new(saved.map(|(path, found)| (path, version_of(&found))).collect());
        let state = Arc::new(Mutex::new(state));
        let watch = Self(Arc::clone(&state));
        task::thread("watch", move || {
            loop {
                // An interrupted wait only leads to a read that finds nothing.
                let _ =
                    poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                let mut state = watch.lock();
                state.failure = state.read_events().err();
                if wake.send(Wake::Changed).is_err() || state.failure.is_some() {
                    return;
                }
            }
        })?;
        Ok(Self(state))
    }

    /// Takes the changes that have been seen, in order.
    pub fn take_changes(&self) -> io::Result<Vec<Change<Pinned>>> {
        let mut state = self.lock();
        state.failure.take().map_or_else(|| Ok(state.backlog.take()), Err)
    }

    /// Tells whether a file has been put in place, and not removed since.
    pub fn is_in_place(&self, path: &Path) -> bool {
        self.lock().backlog.has_any(path)
    }

    pub fn put_back(&self, changes: Vec<Change<Pinned>>) {
        self.lock().backlog.put_back(changes);
    }

    /// Adds the files that were written in place, once no rank is left. Returns those that it leaves
    /// out because they may be half-written.
    pub fn add_rest(&self, last: &pb::LastSave) -> io::Result<Vec<PathBuf>> {
        let mut state = self.lock();
        state.read_events()?;
        match last.changed_since_ms {
            None => state.backlog.confirm_removals(),
            Some(_) => state.backlog.drop_unconfirmed_removals(),
        }
        let open: HashSet<_> =
            last.open_files.iter().map(|it| Path::new(OsStr::from_bytes(it))).collect();
        let since =
            last.changed_since_ms.map(|ms| SystemTime::UNIX_EPOCH + Duration::from_millis(ms));
        let mut doubted = Vec::new();
        for (path, found) in state.watch_tree(PathBuf::new())? {
            if state.backlog.has(&path, version_of(&found)) {
                continue;
            }
            let modified = found.modified()?;
            if open.contains(&*path) || since.is_some_and(|since| modified >= since) {
                doubted.push(path);
            } else {
                state.place(path)?;
            }
        }
        Ok(doubted)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Takes in events until none is left. So each file that was pinned too late has been pinned again.
    fn read_events(&mut self) -> io::Result<()> {
        loop {
            match self.inotify.read_events() {
                Ok(events) => events.into_iter().try_for_each(|event| self.take_in(event))?,
                Err(Errno::EAGAIN) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        self.backlog.catch_up();
        if self.backlog.files().len() > MAX_ENTRIES {
            Err(io::Error::other(too_many()))
        } else {
            Ok(())
        }
    }

    fn take_in(&mut self, InotifyEvent { wd, mask, name, .. }: InotifyEvent) -> io::Result<()> {
        if mask.contains(Flags::IN_Q_OVERFLOW) {
            return Err(io::Error::other(
                "its files change too fast to follow; raise the sysctl fs.inotify.max_queued_events",
            ));
        }
        if mask.contains(Flags::IN_IGNORED)
            && self.dirs.remove(&wd).is_some_and(|dir| dir == Path::new(""))
        {
            return Err(io::Error::other(
                "a rank has removed MPICTL_CHECKPOINT_DIR itself; remove only what it holds",
            ));
        }
        let Some(path) = self.dirs.get(&wd).zip(name).map(|(dir, name)| dir.join(name)) else {
            return Ok(());
        };
        let (is_renamed, is_dir) =
            (mask.contains(Flags::IN_MOVED_TO), mask.contains(Flags::IN_ISDIR));
        if mask.intersects(Flags::IN_MOVED_FROM | Flags::IN_DELETE) {
            if is_dir && mask.contains(Flags::IN_MOVED_FROM) {
                self.dirs.retain(|_, dir| !dir.starts_with(&path));
            }
            self.backlog.remove(&path);
            return Ok(());
        }
        let mut placed = Vec::new();
        match (is_dir, is_renamed) {
            (false, false) => {}
            (false, true) => placed.push(path),
            (true, true) => placed.extend(self.watch_tree(path)?.into_iter().map(|(path, _)| path)),
            (true, false) => placed = self.watch_new_dir(path)?,
        }
        // A rename says that what came before it is whole.
        for (path, version) in
            if placed.is_empty() { Vec::new() } else { std::mem::take(&mut self.unseen) }
        {
            let is_unchanged = fs::symlink_metadata(self.root.join(&path))
                .is_ok_and(|it| version_of(&it) == version);
            if is_unchanged && !self.backlog.has(&path, version) {
                self.place(path)?;
            }
        }
        placed.into_iter().try_for_each(|path| self.place(path))
    }

    /// Watches a directory that has just been made, and that ranks may have filled already. Returns the
    /// files whose times show a rename. Within one tick of the kernel's clock they cannot.
    fn watch_new_dir(&mut self, dir: PathBuf) -> io::Result<Vec<PathBuf>> {
        let mut files = self.watch_tree(dir)?;
        if !files.is_empty() {
            let open = open_files::being_written(&self.root, std::os::unix::process::parent_id());
            files.retain(|(path, _)| !open.contains(path));
        }
        let is_renamed =
            |(_, it): &(PathBuf, Metadata)| (it.ctime(), it.ctime_nsec()) > version_of(it).modified;
        let (renamed, others): (Vec<_>, Vec<_>) = files.into_iter().partition(is_renamed);
        self.unseen.extend(others.into_iter().map(|(path, found)| (path, version_of(&found))));
        self.unseen.truncate(MAX_ENTRIES);
        Ok(renamed.into_iter().map(|(path, _)| path).collect())
    }

    /// Pins what is at `path` and adds it to the backlog, if it is a regular file.
    fn place(&mut self, path: PathBuf) -> io::Result<()> {
        let source = self.root.join(&path);
        if !unless_gone(fs::symlink_metadata(&source))?.is_some_and(|found| found.is_file()) {
            return Ok(());
        }
        self.links_made += 1;
        let link = self.links.join(self.links_made.to_string());
        if unless_gone(fs::hard_link(source, &link))?.is_some() {
            let version = version_of(&fs::symlink_metadata(&link)?);
            self.backlog.place(path, Pinned { link, version });
        }
        Ok(())
    }

    /// Watches a directory and all beneath it. Returns their regular files, in order of last change.
    fn watch_tree(&mut self, top: PathBuf) -> io::Result<Vec<(PathBuf, Metadata)>> {
        let events = Flags::IN_MOVE
            | Flags::IN_CREATE
            | Flags::IN_DELETE
            | Flags::IN_ONLYDIR
            | Flags::IN_DONT_FOLLOW;
        let (mut files, mut dirs) = (Vec::new(), vec![top]);
        while let Some(dir) = dirs.pop() {
            let whole = self.root.join(&dir);
            let Some(watched) =
                unless_gone(self.inotify.add_watch(&whole, events).map_err(unwatchable))?
            else {
                continue;
            };
            for entry in unless_gone(fs::read_dir(&whole))?.into_iter().flatten() {
                let entry = entry?;
                match (dir.join(entry.file_name()), unless_gone(entry.metadata())?) {
                    (path, Some(found)) if found.is_dir() => dirs.push(path),
                    (path, Some(found)) if found.is_file() => files.push((path, found)),
                    _ => {}
                }
            }
            self.dirs.insert(watched, dir);
            if files.len() > MAX_ENTRIES {
                return Err(io::Error::other(too_many()));
            }
        }
        files.sort_by_key(|(_, found)| (found.ctime(), found.ctime_nsec()));
        Ok(files)
    }
}
