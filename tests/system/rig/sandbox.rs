//! Isolates one test. A sandbox has its own home, temporary and working directories, and puts
//! a mark on every process. Dropping it ends those processes; after a panic it first prints them,
//! and the end of everything that they wrote.

use std::cell::{Cell, RefCell};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::command::Invocation;
use super::processes::{Mark, command_line};
use super::{Client, wait_until};

/// A failed test prints the last `SHOWN_BYTES` of at most this many output files.
const SHOWN_FILES: usize = 40;
const SHOWN_BYTES: usize = 2000;

/// The directories and processes of one test.
pub struct Sandbox {
    root: TempDir,
    mark: Mark,
    files: Cell<u32>,
    /// Processes that outlive jobs: daemons, and the holders of namespaces.
    residents: RefCell<Vec<Pid>>,
}

impl Sandbox {
    pub fn new() -> Self {
        // This ignores TMPDIR, because other users must get in, and a socket's path holds only 108 bytes.
        let root = tempfile::Builder::new().prefix("rig").tempdir_in("/tmp").unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        let private = ["home", "run", "output"].map(|name| (name, 0o700));
        let shared = ["tmp", "work", "agents"].map(|name| (name, 0o1777));
        for (name, mode) in private.into_iter().chain(shared) {
            let dir = root.path().join(name);
            fs::create_dir(&dir).unwrap();
            fs::set_permissions(&dir, Permissions::from_mode(mode)).unwrap();
        }
        Self { root, mark: Mark::new(), files: Cell::new(0), residents: RefCell::default() }
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// Returns a path in the working directory, where commands and ranks start.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join("work").join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Writes a program. Another process makes the file, since one that this process has written may still be
    /// open in another test's child, and could then not be executed.
    pub fn write_program(&self, name: &str, content: impl AsRef<[u8]>) {
        self.write("draft", content);
        self.command("install -D draft").arg(name).succeed();
        fs::remove_file(self.path("draft")).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Returns a client that has no profile.
    pub fn client(&self) -> Client<'_> {
        Client::new(self)
    }

    /// Builds a command for any program, with the sandbox's environment and no other.
    pub fn command(&self, words: &str) -> Invocation<'_> {
        Invocation::new(self).words(words)
    }

    pub fn mark(&self) -> Mark {
        self.mark
    }

    /// Returns a new path for a command's output. The file is printed if the test fails.
    pub(super) fn output_file(&self, kind: &str) -> PathBuf {
        self.files.set(self.files.get() + 1);
        self.root().join(format!("output/{:05}.{kind}", self.files.get()))
    }

    pub(super) fn add_resident(&self, pid: Pid) {
        self.residents.borrow_mut().push(pid);
    }

    /// Lists the live processes of the mpictl binary, in any role.
    pub fn mpictl_processes(&self) -> Vec<Pid> {
        let is_mpictl = |pid: &Pid| {
            fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|exe| exe.ends_with("mpictl"))
        };
        self.mark.processes().into_iter().filter(is_mpictl).collect()
    }

    /// Waits until only the daemons run.
    #[track_caller]
    pub fn assert_no_process_left(&self) {
        wait_until("every process of the jobs to be gone", || {
            self.mark.processes().iter().all(|pid| self.residents.borrow().contains(pid))
        });
    }

    /// Waits until only the daemons run, and no temporary file, socket or job directory remains.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        self.assert_no_process_left();
        wait_until("every file of the jobs to be gone", || self.leftover_files().is_empty());
    }

    fn leftover_files(&self) -> Vec<PathBuf> {
        let mut left = entries(&self.root().join("tmp"));
        for parent in entries(&self.root().join("run")) {
            left.extend(entries(&parent));
        }
        left
    }

    /// Prints what the test's commands wrote, and what they left behind.
    fn report(&self) {
        // Equal outputs are shown once, so that a command that was polled does not crowd out the rest.
        let mut shown: Vec<Vec<u8>> = Vec::new();
        for file in entries(&self.root().join("output")) {
            let bytes = fs::read(&file).unwrap_or_default();
            let json = serde_json::from_slice::<serde_json::Value>(&bytes);
            let bytes = json.map_or(bytes, |json| json.to_string().into_bytes());
            let end = &bytes[bytes.len().saturating_sub(SHOWN_BYTES)..];
            if !end.is_empty() && shown.len() < SHOWN_FILES && shown.iter().all(|seen| seen != end)
            {
                eprintln!("--- {}\n{}", file.display(), String::from_utf8_lossy(end).trim_end());
                shown.push(end.to_vec());
            }
        }
        for pid in self.mark.processes() {
            eprintln!("--- still running: {pid} {}", command_line(pid));
        }
        eprintln!("--- files of jobs: {:?}", self.leftover_files());
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.report();
        }
        // This takes several passes, since a process may fork while it is being listed.
        for _ in 0..100 {
            let left = self.mark.processes();
            if left.is_empty() {
                break;
            }
            for pid in left {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
    }
}

/// Lists a directory in order of name. A missing directory is empty.
fn entries(dir: &Path) -> Vec<PathBuf> {
    let listing = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = listing.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
