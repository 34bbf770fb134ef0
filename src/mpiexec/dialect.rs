//! Decides whose defaults a command line gets, where Hydra's and Open MPI's differ.

/// The launcher whose defaults apply: the number of ranks, their binding, the universe size, and
/// whether a program is looked for in the working directory.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    #[default]
    Hydra,
    /// The line has an option that only Open MPI has, or `MPICTL_DIALECT` says so.
    OpenMpi,
}

impl Dialect {
    /// Returns the text of `--version`. Tools such as Horovod look in it for `Open MPI` or `HYDRA`
    /// to learn which options to pass, so it leaves out a launcher that `chosen` rules out.
    pub fn version(chosen: Option<Self>) -> String {
        let (open_mpi, hydra) = ("Open MPI's mpirun (4.1 and 5)", "MPICH's HYDRA (4 and 5)");
        let whose = match chosen {
            None => format!("{open_mpi} and of {hydra}"),
            Some(Self::OpenMpi) => open_mpi.into(),
            Some(Self::Hydra) => hydra.into(),
        };
        format!("mpiexec (mpictl) {}\nIt takes the options of {whose}.", env!("CARGO_PKG_VERSION"))
    }

    /// Reads `MPICTL_DIALECT`, which overrides what the options suggest.
    pub fn from_environment() -> Result<Option<Self>, String> {
        let text = std::env::var_os("MPICTL_DIALECT").unwrap_or_default();
        match text.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" => Ok(None),
            "hydra" => Ok(Some(Self::Hydra)),
            "openmpi" => Ok(Some(Self::OpenMpi)),
            _ => Err(format!("MPICTL_DIALECT is {text:?}: write hydra or openmpi")),
        }
    }
}
