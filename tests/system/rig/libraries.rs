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
    /// It has PMIx 3.2 built in, as Open MPI 4.1 has by default.
    OpenMpi4,
    OpenMpi5,
    /// Open MPI 5, made to load libpmix 6 in place of 5.
    OpenMpi5WithPmix6,
    Mvapich,
    IntelMpi,
    /// Slurm's PMI-2 client, which is not an MPI library.
    SlurmPmi2,
    /// The distribution's PMIx client, which is not one either.
    SystemPmix,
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
            Self::OpenMpi4 => "openmpi-4.1.6",
            Self::OpenMpi5 | Self::OpenMpi5WithPmix6 => "openmpi-5",
            Self::Mvapich => "mvapich-4",
            Self::IntelMpi => "impi_rt-2021",
            Self::SystemMpich | Self::SystemOpenMpi | Self::SlurmPmi2 | Self::SystemPmix => {
                return None;
            }
        };
        Some(package_prefix(name))
    }

    fn installed_prefix(self) -> Option<PathBuf> {
        self.prefix().filter(|prefix| is_installed(prefix))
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
            Self::SystemPmix => {
                let headers =
                    format!("/usr/lib/{}-linux-gnu/pmix2/include", std::env::consts::ARCH);
                let mut command = linking("-lpmix");
                command.arg("-I").arg(&headers);
                return Path::new(&headers).exists().then_some(command);
            }
            Self::Mpich5 | Self::OpenMpi4 | Self::OpenMpi5 | Self::Mvapich => {
                Command::new(self.installed_prefix()?.join("bin/mpicc"))
            }
            // Both versions have one name, so the program's own choice is the one that Open MPI gets.
            Self::OpenMpi5WithPmix6 => {
                let lib =
                    Some(package_prefix("libpmix-6")).filter(|it| is_installed(it))?.join("lib");
                let mut command = Command::new(self.installed_prefix()?.join("bin/mpicc"));
                command.arg("-Wl,--no-as-needed").arg(lib.join("libpmix.so.2"));
                command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(lib);
                command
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

/// Returns where scripts/install-mpi puts a package of conda-forge.
fn package_prefix(name: &str) -> PathBuf {
    super::installed("mpi").join(name)
}

fn is_installed(prefix: &Path) -> bool {
    prefix.join("installed").exists()
}
