//! Removes the shared memory that killed ranks had no chance to remove.
//!
//! A file counts as theirs if it appeared after the share began, belongs to the job's user, and was
//! mapped shared or open for both reading and writing in one of the job's processes, as `shm_open`
//! leaves it. It is spared if any other process that we can see still uses it so.
//!
//! A dead process no longer shows what it used. So the shepherd also checks at each heartbeat, and
//! keeps a note in the job directory for whichever agent cleans up if it is killed itself.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use rustix::fs::{Mode, OFlags};

use crate::memory_maps::mapped_files;
use crate::process_tree::{self, Entry};

/// Where Linux keeps POSIX shared memory.
pub const DIRECTORY: &str = "/dev/shm";
/// The file in the job directory that lists the shared memory in use.
const NOTE: &str = ".mpictl-shared-memory";
/// The most that is read of a note, which is room for tens of thousands of files. Files beyond it
/// are not removed.
const MAX_NOTE_BYTES: u64 = 4 << 20;

/// One file of shared memory. The numbers tell it from a later file of the same name, and from one
/// in another container.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SharedFile {
    path: PathBuf,
    device: u64,
    inode: u64,
}

impl SharedFile {
    fn is_at(&self, path: &Path) -> bool {
        fs::symlink_metadata(path).is_ok_and(|it| (it.dev(), it.ino()) == (self.device, self.inode))
    }

    /// Whether its path means this file to that process.
    fn is_seen_by(&self, pid: u32) -> bool {
        let mut path = OsString::from(format!("/proc/{pid}/root"));
        path.push(&self.path);
        self.is_at(path.as_ref())
    }

    /// Returns the bytes that stand for this file in the note.
    fn note_entry(&self) -> Vec<u8> {
        [format!("{} ", self.inode).as_bytes(), self.path.as_os_str().as_bytes(), b"\0"].concat()
    }
}

/// Tracks which files of shared memory a share's processes use.
pub struct SharedMemory {
    dir: PathBuf,
    note: Option<PathBuf>,
    /// The inode numbers of the files that existed before the first rank.
    earlier: HashSet<u64>,
    /// The files that the job used at the last update, each with a pid that used it.
    in_use: BTreeMap<SharedFile, u32>,
    /// The files that an update found the job not to use. No later update searches for these.
    unused: BTreeSet<SharedFile>,
    to_remove: BTreeSet<SharedFile>,
}

impl SharedMemory {
    /// Starts to track `dir`. The note is kept in `job_dir`, if there is one.
    pub fn watch(dir: &Path, job_dir: Option<&Path>) -> Self {
        let earlier = entries(dir).map(|entry| entry.ino()).collect();
        let (in_use, unused, to_remove) = Default::default();
        let note = job_dir.map(|job_dir| job_dir.join(NOTE));
        Self { dir: resolved(dir), note, earlier, in_use, unused, to_remove }
    }

    /// Notes what the job uses now. `job` lists its live processes, and is called only if a file is
    /// new or its known user has let go of it.
    pub fn update_usage(&mut self, job: impl FnOnce() -> Vec<u32>) {
        let (unused, sought) = self.new_files().partition(|it| self.unused.contains(it));
        let users: BTreeSet<_> = self.in_use.values().copied().collect();
        let (in_use, rest) =
            find_users(sought, users.into_iter().chain(std::iter::once_with(job).flatten()));
        self.unused = unused;
        self.unused.extend(rest);
        self.set_in_use(in_use);
    }

    /// Marks for removal what dead processes used at the last update. Call it when a rank has
    /// failed.
    pub fn note_failure(&mut self) {
        let is_dead = |pid| Entry::read(pid).is_none_or(|entry| entry.zombie);
        let orphaned = self.in_use.iter().filter(|(_, user)| is_dead(**user));
        self.to_remove.extend(orphaned.map(|(segment, _)| segment.clone()));
    }

    /// Marks for removal what the job uses now. Call it before the ranks are killed. `job` is as
    /// for `update_usage`.
    pub fn mark_used_for_removal(&mut self, job: impl FnOnce() -> Vec<u32>) {
        let (used, _) = find_users(self.new_files().collect(), std::iter::once_with(job).flatten());
        self.to_remove.extend(used.into_keys());
    }

    /// Removes the marked files that nobody uses. `others` lists the processes that are left, and
    /// is called only if there is a file to remove.
    pub fn remove(&mut self, others: impl FnOnce() -> Vec<u32>) {
        remove_unused(std::mem::take(&mut self.to_remove), others);
        self.set_in_use(BTreeMap::new());
    }

    fn set_in_use(&mut self, in_use: BTreeMap<SharedFile, u32>) {
        if let Some(path) = self.note.as_ref().filter(|_| !in_use.keys().eq(self.in_use.keys())) {
            let note: Vec<_> = in_use.keys().flat_map(SharedFile::note_entry).collect();
            // On a full disk we lose only the help that the note would give after our death.
            let _ = if note.is_empty() { fs::remove_file(path) } else { fs::write(path, note) };
        }
        self.in_use = in_use;
    }

    fn new_files(&self) -> impl Iterator<Item = SharedFile> {
        let new = entries(&self.dir).filter(|entry| !self.earlier.contains(&entry.ino()));
        owned_by(geteuid().as_raw(), new)
    }
}

/// Removes the files that a dead shepherd noted. An agent calls it once the job's processes are
/// dead. The job's user can write anything into the note, so the note only chooses among that
/// user's own files in `dir`.
pub fn remove_noted(dir: &Path, job_dir: &Path, uid: u32) {
    let Some(note) = read_note(job_dir) else { return };
    let noted: HashSet<_> = note.split_inclusive(|byte| *byte == 0).collect();
    let left = owned_by(uid, entries(resolved(dir))).filter(|it| noted.contains(&*it.note_entry()));
    remove_unused(left.collect(), every_process);
}

/// Chooses a path for a directory in `/dev/shm` that goes with a job directory. Other users can see the job
/// directory's name, so a random part keeps them from taking this one first.
pub fn new_directory(job_dir: &Path) -> Option<PathBuf> {
    let mut name = name_start(job_dir)?;
    name.push(format!("{:016x}", getrandom::u64().ok()?));
    Some(Path::new(DIRECTORY).join(name))
}

/// Lists the directories in `/dev/shm` that go with a job directory. Whoever removes that removes them.
pub fn directories_of(job_dir: &Path) -> Vec<PathBuf> {
    let Some(start) = name_start(job_dir) else { return Vec::new() };
    // A shepherd of release 0.1 used the job directory's own name.
    let is_its = |name: &OsStr| {
        name.as_bytes().starts_with(start.as_bytes()) || Some(name) == job_dir.file_name()
    };
    let paths = entries(DIRECTORY).filter(|entry| is_its(&entry.file_name())).map(|it| it.path());
    paths.filter(|path| path != job_dir).collect()
}

fn name_start(job_dir: &Path) -> Option<OsString> {
    let name = job_dir.file_name().filter(|name| name.as_bytes().starts_with(b"mpictl-"))?;
    Some([name, "+".as_ref()].into_iter().collect())
}

/// Lists the pid of every process that we can see.
pub fn every_process() -> Vec<u32> {
    process_tree::table().iter().map(|entry| entry.process.pid).collect()
}

fn read_note(job_dir: &Path) -> Option<Vec<u8>> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let dir = rustix::fs::open(job_dir, flags | OFlags::DIRECTORY, Mode::empty()).ok()?;
    let file = File::from(rustix::fs::openat(dir, NOTE, flags, Mode::empty()).ok()?);
    file.metadata().ok().filter(fs::Metadata::is_file)?;
    let mut note = Vec::new();
    file.take(MAX_NOTE_BYTES).read_to_end(&mut note).ok().map(|_| note)
}

fn remove_unused(mut segments: BTreeSet<SharedFile>, others: impl FnOnce() -> Vec<u32>) {
    segments.retain(|it| it.is_at(&it.path));
    for segment in find_users(segments, std::iter::once_with(others).flatten()).1 {
        // Another share on this host may have got there first.
        let _ = fs::remove_file(segment.path);
    }
}

/// Splits `sought` into the files in use, each with a pid that uses it, and the rest. It takes no
/// more of `pids` than it needs.
fn find_users(
    mut sought: BTreeSet<SharedFile>,
    mut pids: impl Iterator<Item = u32>,
) -> (BTreeMap<SharedFile, u32>, BTreeSet<SharedFile>) {
    let mut found = BTreeMap::new();
    while !sought.is_empty()
        && let Some(pid) = pids.next()
    {
        let used = used_by(pid);
        let is_used = |it: &SharedFile| used.contains(&it.path) && it.is_seen_by(pid);
        found.extend(sought.extract_if(.., is_used).map(|it| (it, pid)));
    }
    (found, sought)
}

/// Resolves symbolic links, because the kernel names files without them.
fn resolved(dir: &Path) -> PathBuf {
    dir.canonicalize().unwrap_or_else(|_| dir.into())
}

fn entries<P: AsRef<Path>>(dir: P) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

fn owned_by(uid: u32, all: impl Iterator<Item = fs::DirEntry>) -> impl Iterator<Item = SharedFile> {
    all.filter_map(move |entry| {
        let file = entry.metadata().ok().filter(|file| file.is_file() && file.uid() == uid)?;
        Some(SharedFile { path: entry.path(), device: file.dev(), inode: file.ino() })
    })
}

/// Lists the files that a process has mapped shared, or has open for both reading and writing.
fn used_by(pid: u32) -> HashSet<PathBuf> {
    const READ_WRITE: u32 = 0o600;
    let mapped = mapped_files(pid).into_iter().filter(|file| file.shared).map(|file| file.path);
    // The mode of such a link shows how the file was opened. `procfs` is not used for the links: it
    // damages names that are not UTF-8, and was measured to take half as long again.
    let open = entries(format!("/proc/{pid}/fd"))
        .filter(|link| link.metadata().is_ok_and(|link| link.mode() & READ_WRITE == READ_WRITE))
        .filter_map(|link| fs::read_link(link.path()).ok());
    mapped.chain(open).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn us() -> Vec<u32> {
        vec![std::process::id()]
    }

    fn names(dir: impl AsRef<Path>) -> Vec<String> {
        let names = entries(dir).map(|entry| entry.file_name().into_string().unwrap());
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    #[test]
    fn only_new_files_that_the_job_alone_shared_are_removed() {
        let dir = tempfile::tempdir().unwrap();
        let share = |name| File::create_new(dir.path().join(name)).unwrap();
        let older = share("older");
        let mut memory = SharedMemory::watch(dir.path(), None);
        drop(share("unrelated"));
        let (segment, _still_used) = (share("segment"), share("still-used"));
        let result = File::create(dir.path().join("result")).unwrap();
        memory.mark_used_for_removal(us);
        drop((older, segment, result));
        memory.remove(us);
        assert_eq!(names(&dir), ["older", "result", "still-used", "unrelated"]);
    }

    #[test]
    fn the_note_names_what_was_in_use_at_the_last_look_and_serves_only_its_owner() {
        let [dir, job_dir] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let mut memory = SharedMemory::watch(dir.path(), Some(job_dir.path()));
        let [finished, segment] =
            ["finished", "segment"].map(|name| File::create_new(dir.path().join(name)).unwrap());
        memory.update_usage(us);
        drop(finished);
        memory.update_usage(us);
        memory.update_usage(|| panic!("nothing has changed, so there is no need for a search"));
        drop(segment);

        let uid = geteuid().as_raw();
        remove_noted(dir.path(), job_dir.path(), uid + 1);
        assert_eq!(names(&dir), ["finished", "segment"]);
        // A child that another test is starting holds our descriptors until its exec.
        for _ in (0..100).take_while(|_| names(&dir).len() == 2) {
            remove_noted(dir.path(), job_dir.path(), uid);
        }
        assert_eq!(names(&dir), ["finished"]);
        memory.remove(us);
        assert!(names(&job_dir).is_empty());
    }
}
