//! Explains why a host could not start the mpictl binary, from what its loader or shell printed.
//!
//! No code of ours runs in such a process, so its stderr is the only evidence. YARN and the batch
//! launchers hand us that text. Mesos gives only an exit code, so its start script matches the same
//! phrases on the host, and exits with the cause's code.

/// Why the binary did not start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartFailure {
    OldGlibc,
    MissingLibrary,
    MissingLoader,
    WrongArchitecture,
    NotExecutable,
}

/// What glibc's loader, the shells and `srun` print for each cause. The first match counts.
pub const PHRASES: [(&str, StartFailure); 9] = [
    ("version `GLIBC_", StartFailure::OldGlibc),
    // The loader says this of a library or a program on a noexec mount.
    ("failed to map segment", StartFailure::NotExecutable),
    ("error while loading shared libraries", StartFailure::MissingLibrary),
    ("version `GCC_", StartFailure::MissingLibrary),
    ("bad ELF interpreter", StartFailure::MissingLoader),
    ("required file not found", StartFailure::MissingLoader),
    ("Exec format error", StartFailure::WrongArchitecture),
    ("cannot execute binary file", StartFailure::WrongArchitecture),
    (": Permission denied", StartFailure::NotExecutable),
];

impl StartFailure {
    /// Looks in `output` for a complaint about the binary, whose path ends with `binary`.
    ///
    /// A line that does not name the binary is ignored, since it may be about a launcher such as
    /// ssh. So is one with Rust's "(os error N)", since that shows that mpictl did start.
    pub fn find(output: &str, binary: &str) -> Option<Self> {
        let names_binary = |line: &&str| {
            let is_whole = |(at, _)| line[at + binary.len()..].starts_with([':', '\'', '’']);
            line.match_indices(binary).any(is_whole) && !line.contains("(os error ")
        };
        output.lines().filter(names_binary).find_map(Self::of_message)
    }

    /// Classifies a message that is known to be about the binary.
    pub fn of_message(message: &str) -> Option<Self> {
        PHRASES.into_iter().find(|(phrase, _)| message.contains(phrase)).map(|(_, cause)| cause)
    }

    /// Returns the exit code by which a start script reports this cause.
    pub fn exit_code(self) -> u8 {
        93 + self as u8
    }

    /// Reverses [`Self::exit_code`].
    pub fn of_exit_code(code: u8) -> Option<Self> {
        PHRASES.into_iter().map(|(_, cause)| cause).find(|cause| cause.exit_code() == code)
    }

    /// Gives the cause and the remedy. `setting` is the provider's key for choosing another binary.
    pub fn explain(self, setting: &str) -> String {
        let portable = format!(
            "use the mpictl from scripts/dist, which needs only glibc 2.17, here or as {setting}"
        );
        let (cause, remedy) = match self {
            Self::OldGlibc => ("the host's glibc is too old for this build", portable),
            Self::MissingLibrary => ("the host lacks a library that this build needs", portable),
            Self::MissingLoader => (
                "the host lacks the loader that this build names",
                format!("on a host with glibc, {portable}"),
            ),
            Self::WrongArchitecture => (
                "it was built for another architecture",
                format!("set {setting} to a build for that host"),
            ),
            Self::NotExecutable => (
                "its file is not executable or is on a noexec mount",
                format!("allow execution in that directory, or check {setting}"),
            ),
        };
        format!("mpictl cannot start there because {cause}: {remedy}")
    }
}

#[cfg(test)]
mod tests {
    use super::StartFailure::{self, *};

    #[test]
    fn each_loader_and_shell_is_understood() {
        for (output, cause) in [
            (
                "/o/mpictl: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by /o/mpictl)",
                OldGlibc,
            ),
            ("/o/mpictl: /lib64/libgcc_s.so.1: version `GCC_4.2.0' not found", MissingLibrary),
            (
                "/o/mpictl: error while loading shared libraries: libgcc_s.so.1: cannot open shared object file",
                MissingLibrary,
            ),
            (
                "/o/mpictl: error while loading shared libraries: libc.so.6: failed to map segment from shared object",
                NotExecutable,
            ),
            (
                "bash: /o/mpictl: /lib/ld-linux-aarch64.so.1: bad ELF interpreter: No such file or directory",
                MissingLoader,
            ),
            ("bash: line 1: /o/mpictl: cannot execute: required file not found", MissingLoader),
            ("Welcome\nbash: /o/mpictl: cannot execute binary file\nbye", WrongArchitecture),
            ("slurmstepd: error: execve(): /o/mpictl: Exec format error", WrongArchitecture),
            ("sh: 1: exec: /o/mpictl: Permission denied", NotExecutable),
            ("env: ‘/o/mpictl’: Permission denied", NotExecutable),
        ] {
            assert_eq!(StartFailure::find(output, "/o/mpictl"), Some(cause), "{output}");
            assert_eq!(StartFailure::of_exit_code(cause.exit_code()), Some(cause));
        }
    }

    #[test]
    fn other_programs_and_a_running_agent_are_not_blamed_on_the_binary() {
        for output in [
            "ada@n1: Permission denied (publickey).",
            "qrsh: error while loading shared libraries: libdb.so: cannot open shared object file",
            "sh: /tmp/mpictl-7/log: Permission denied",
            "mpictl: cannot use /tmp: Permission denied (os error 13)",
        ] {
            assert_eq!(StartFailure::find(output, "mpictl"), None, "{output}");
        }
        assert_eq!(StartFailure::of_exit_code(1), None);
    }
}
