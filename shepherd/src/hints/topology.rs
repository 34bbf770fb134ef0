//! Caches a description of the node's hardware as an hwloc file, so that the ranks of MPICH and
//! MVAPICH do not each have to discover it.
//!
//! The first job that finds no sound file runs `lstopo` in the background, and does not wait for it. Later
//! jobs find the file in their user's cache. Every failure here only means that there is no file.

use std::ffi::{CString, NulError};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use mpictl_proto::v1 as pb;
use mpictl_storage::CachedFile;

use crate::environment::{DEFAULT_PATH, path};
use crate::linkage::mpi_library;
use crate::spawn::{Program, output_file, start_unblocked};

/// The longest path of the cache's directory. MPICH 4.0 and its relatives cannot read longer PMI values.
const MAX_PATH_BYTES: usize = 600;
/// Files of other boots and other nodes are removed at this age.
const MAX_FILE_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

/// One job's view of the cache.
#[derive(Default)]
pub struct Topology {
    /// The cache's directory. It is `None` if the job has no cache, or sets an `HWLOC_` variable itself.
    dir: Option<PathBuf>,
    /// The file, once it has been found and checked.
    found: Option<PathBuf>,
    lstopo: Lstopo,
}

/// The state of `lstopo`, which runs at most once for a job.
#[derive(Default)]
enum Lstopo {
    #[default]
    NotTried,
    Running {
        pid: u32,
        output: File,
        file: CachedFile,
    },
    Tried,
}

impl Topology {
    pub fn new(spec: &pb::JobSpec) -> Self {
        let all = || spec.env.iter().chain(spec.apps.iter().flat_map(|app| &app.env));
        let dir = |name: &str| {
            let value = &all().find(|variable| variable.name == name)?.value;
            path(value).filter(|dir| dir.is_absolute())
        };
        let cache = dir("XDG_CACHE_HOME").map(Path::to_owned);
        let cache = cache.or_else(|| Some(dir("HOME")?.join(".cache")));
        let decided = all().any(|variable| variable.name.starts_with(b"HWLOC_"));
        let dir = cache.map(|cache| cache.join("mpictl/topologies"));
        Self { dir: dir.filter(|dir| !decided && survives_pmi(dir)), ..Self::default() }
    }

    /// Returns the cached file. If there is none, it starts `lstopo` to make one for later jobs.
    pub fn find(&mut self) -> Option<PathBuf> {
        if self.found.is_none() {
            let file = CachedFile { dir: self.dir.clone()?, key: key().ok()?, extension: "xml" };
            self.found = file.find();
            if self.found.is_none() && matches!(self.lstopo, Lstopo::NotTried) {
                self.lstopo = start_lstopo(file).unwrap_or(Lstopo::Tried);
            }
        }
        self.found.clone()
    }

    /// Sets hwloc's variables if the program links Debian's MPICH, which never asks for the file over
    /// PMI. Other programs do not get them, because they affect every user of hwloc in a rank.
    pub fn add_to(&mut self, mut program: Program) -> Result<Program, NulError> {
        let library = self.dir.as_ref().and_then(|_| mpi_library(&program.file()?));
        if library.is_some_and(|name| name.starts_with("libmpich"))
            && let Some(file) = self.find()
        {
            program
                .set_env(CString::new([b"HWLOC_XMLFILE=", file.as_os_str().as_bytes()].concat())?);
            program.set_env(c"HWLOC_THISSYSTEM=1".into());
        }
        Ok(program)
    }

    /// Saves the file if `child` was `lstopo`. Call this for every child that ends.
    pub fn reaped(&mut self, child: u32) {
        if let Lstopo::Running { pid, output, file } = &mut self.lstopo
            && *pid == child
        {
            let _ = save(output, file);
            self.lstopo = Lstopo::Tried;
        }
    }
}

/// Tells whether a path can be sent as a PMI value. Clients cut a value at a space or a semicolon,
/// and drop backslashes.
fn survives_pmi(dir: &Path) -> bool {
    let bytes = dir.as_os_str().as_bytes();
    bytes.len() <= MAX_PATH_BYTES && bytes.iter().all(|byte| *byte > b' ' && !b";\\".contains(byte))
}

/// Names the file after this boot and this cpuset, because hwloc shows only what the cpuset allows.
fn key() -> io::Result<String> {
    let mut hasher = DefaultHasher::new();
    fs::read("/proc/sys/kernel/random/boot_id")?.hash(&mut hasher);
    let status = fs::read_to_string("/proc/self/status")?;
    status
        .lines()
        .filter(|line| line.contains("_allowed_list:"))
        .for_each(|it| it.hash(&mut hasher));
    Ok(format!("{:016x}", hasher.finish()))
}

/// Starts `lstopo`. It runs outside the job's limits, so it is not looked up in the job's `PATH`.
fn start_lstopo(file: CachedFile) -> io::Result<Lstopo> {
    let output = output_file("topology")?;
    let mut lstopo = Command::new("lstopo-no-graphics");
    lstopo.args(["--whole-io", "--of", "xml"]).env_clear().env("PATH", DEFAULT_PATH);
    lstopo.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(Stdio::null());
    start_unblocked(&mut lstopo);
    Ok(Lstopo::Running { pid: lstopo.spawn()?.id(), output, file })
}

/// Puts the output of `lstopo` in the cache if it is complete, and removes old files.
fn save(output: &mut File, file: &CachedFile) -> io::Result<()> {
    let mut xml = String::new();
    output.rewind()?;
    output.read_to_string(&mut xml)?;
    // The hwloc in an MPI library may not be the node's, and every 2.x reads this version.
    let usable = xml.contains("<topology version=\"2.0\">") && xml.ends_with("</topology>\n");
    if !usable {
        return Ok(());
    }
    for entry in fs::read_dir(&file.dir).into_iter().flatten().flatten() {
        let age = entry.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
        if age.is_some_and(|age| age > MAX_FILE_AGE) {
            let _ = fs::remove_file(entry.path());
        }
    }
    file.keep(xml.as_bytes()).map(drop)
}
