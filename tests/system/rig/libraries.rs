//! The MPI libraries that scripts/install-mpi installs, and C programs built against each. Only the
//! program knows its library: nothing here tells mpictl which one it is.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use super::programs::build;
use super::skip;

/// A library that test programs can be built against.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Library {
    /// The distribution's MPICH, which is 4.0 in Debian 12.
    SystemMpich,
    /// The distribution's Open MPI, which is 4.1 in Debian 12.
    SystemOpenMpi,
    Mpich5,
    OpenMpi5,
    Mvapich,
    IntelMpi,
    /// Slurm's PMI-2 client, which is not an MPI library.
    SlurmPmi2,
}

impl Library {
    /// Builds tests/programs/`name`.c, once in a run. Skips the test and returns `None` if the library
    /// is missing.
    #[track_caller]
    pub fn program(self, name: &str) -> Option<PathBuf> {
        self.compile(&format!("tests/programs/{name}.c"))
    }

    /// Does what [`Self::program`] does, for any file of the repository.
    #[track_caller]
    pub fn compile(self, source: &str) -> Option<PathBuf> {
        type Built = Arc<OnceLock<Option<PathBuf>>>;
        static BUILT: Mutex<BTreeMap<(Library, String), Built>> = Mutex::new(BTreeMap::new());
        let built = Arc::clone(BUILT.lock().unwrap().entry((self, source.into())).or_default());
        let program = built.get_or_init(|| build(self.compiler()?, &format!("{self:?}"), source));
        if program.is_none() {
            let with = if self.prefix().is_some() { "micromamba" } else { "apt-get" };
            skip(&format!(
                "it needs {self:?}, which scripts/install-mpi installs if {with} is there"
            ));
        }
        program.clone()
    }

    /// Returns where a library from conda-forge is installed, or `None` for one of the distribution's.
    pub fn prefix(self) -> Option<PathBuf> {
        let name = match self {
            Self::Mpich5 => "mpich-5",
            Self::OpenMpi5 => "openmpi-5",
            Self::Mvapich => "mvapich-4",
            Self::IntelMpi => "impi_rt-2021",
            Self::SystemMpich | Self::SystemOpenMpi | Self::SlurmPmi2 => return None,
        };
        let cache = std::env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty());
        let cache = cache.map_or_else(|| std::env::home_dir().unwrap().join(".cache"), Into::into);
        Some(cache.join("mpictl-tests/mpi").join(name))
    }

    fn installed_prefix(self) -> Option<PathBuf> {
        self.prefix().filter(|prefix| prefix.join("installed").exists())
    }

    fn compiler(self) -> Option<Command> {
        let linking = |library: &str| {
            let mut command = Command::new("cc");
            // The source follows the library on the command line.
            command.args(["-Wl,--no-as-needed", library]);
            command
        };
        let mut command = match self {
            Self::SystemMpich => return Some(Command::new("mpicc.mpich")),
            Self::SystemOpenMpi => return Some(Command::new("mpicc.openmpi")),
            Self::SlurmPmi2 => {
                return Path::new("/usr/include/slurm/pmi2.h").exists().then(|| linking("-lpmi2"));
            }
            Self::Mpich5 | Self::OpenMpi5 | Self::Mvapich => {
                Command::new(self.installed_prefix()?.join("bin/mpicc"))
            }
            // Intel's runtime comes without a header, and has MPICH's binary interface.
            Self::IntelMpi => {
                let mut command = linking("-lmpi");
                command.arg("-I").arg(Self::Mpich5.installed_prefix()?.join("include"));
                command
            }
        };
        let lib = self.installed_prefix()?.join("lib");
        command.arg("-L").arg(&lib).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(&lib);
        // The wrappers would otherwise call conda's own compiler.
        command.env("MPICH_CC", "gcc").env("OMPI_CC", "gcc");
        Some(command)
    }
}
