//! A program made ready once and started many times.

use std::ffi::{CStr, CString, NulError, OsStr};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr;

use nix::errno::Errno;
use nix::sched::CpuSet;
use nix::sys::wait::waitpid;
use nix::unistd::getpid;

use super::Inherited;
use super::child::{self, ExecPlan, SHELL};

/// Where a rank finds its PMI socket: a single digit, which any shell can name, and not one of
/// those that wrapper scripts commonly take for themselves.
pub const PMI_FD: RawFd = 7;

/// What differs from one rank to the next. Every descriptor must be above 2.
#[derive(Clone, Copy)]
pub struct RankContext<'a> {
    pub stdin: BorrowedFd<'a>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    /// What is not a rank has none.
    pub pmi: Option<BorrowedFd<'a>>,
    /// The process leads a session of its own, and `stdin` is that session's terminal.
    pub controls_terminal: bool,
    /// `NAME=value` entries, whose names the program's own environment must not hold.
    pub env: &'a [CString],
    pub inherited: &'a Inherited,
    /// Open `cgroup.procs` or `tasks` files, through which the rank joins its cgroups. A process
    /// moves itself far faster than another can move it.
    pub cgroups: &'a [BorrowedFd<'a>],
    pub cpus: Option<&'a CpuSet>,
}

/// The step at which starting a rank failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartStep {
    Process,
    Cgroup,
    Affinity,
    Directory,
    Exec,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StartError {
    pub step: StartStep,
    pub errno: Errno,
}

/// A program with its arguments, environment and directory, as the C strings that `exec` takes.
#[derive(Clone)]
pub struct Program {
    name: CString,
    arguments: Vec<CString>,
    env: Vec<CString>,
    directory: CString,
    candidates: Vec<CString>,
}

impl Program {
    /// Prepares a program. A `name` without a slash is looked for in `search_path`. `env` holds
    /// `NAME=value` entries.
    pub fn new(
        name: &[u8],
        arguments: &[impl AsRef<[u8]>],
        env: Vec<CString>,
        search_path: &[u8],
        directory: &Path,
    ) -> Result<Self, NulError> {
        let within = |dir: &[u8]| {
            let path = Path::new(OsStr::from_bytes(dir)).join(OsStr::from_bytes(name));
            CString::new(path.as_os_str().as_bytes())
        };
        let search_path = if name.contains(&b'/') { b"" } else { search_path };
        let arguments = arguments.iter().map(|word| CString::new(word.as_ref()));
        Ok(Self {
            name: CString::new(name)?,
            arguments: arguments.collect::<Result<_, _>>()?,
            env,
            directory: CString::new(directory.as_os_str().as_bytes())?,
            candidates: search_path.split(|b| *b == b':').map(within).collect::<Result<_, _>>()?,
        })
    }

    /// Prepares this binary in one of its hidden roles, with no environment.
    pub fn own_binary(role: &CStr) -> Self {
        Self {
            name: c"mpictl".into(),
            arguments: vec![role.into()],
            env: Vec::new(),
            directory: c"/".into(),
            candidates: vec![c"/proc/self/exe".into()],
        }
    }

    pub fn set_arguments(&mut self, words: impl Iterator<Item = Vec<u8>>) -> Result<(), NulError> {
        self.arguments = words.map(CString::new).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Adds a `NAME=value` entry, in place of any with that name.
    pub fn set_env(&mut self, entry: CString) {
        self.env.retain(|own| name_of(own) != name_of(&entry));
        self.env.push(entry);
    }

    /// Removes the variable that a `NAME=value` entry names.
    pub fn remove_variable_of(&mut self, entry: &CStr) {
        self.env.retain(|own| name_of(own) != name_of(entry));
    }

    /// Its `NAME=value` entries.
    pub fn env(&self) -> &[CString] {
        &self.env
    }

    /// Whether it has the variable that a `NAME=value` entry names, with whatever value.
    pub fn has_variable_of(&self, entry: &CStr) -> bool {
        self.env.iter().any(|own| name_of(own) == name_of(entry))
    }

    pub fn name(&self) -> &OsStr {
        OsStr::from_bytes(self.name.as_bytes())
    }

    pub fn directory(&self) -> &Path {
        Path::new(OsStr::from_bytes(self.directory.as_bytes()))
    }

    pub fn has_in_env(&self, entry: &[u8]) -> bool {
        self.env.iter().any(|own| own.as_bytes() == entry)
    }

    /// Lists each path at which the program is looked for.
    pub fn candidates(&self) -> impl Iterator<Item = PathBuf> {
        self.candidates.iter().map(|path| self.directory().join(OsStr::from_bytes(path.as_bytes())))
    }

    /// Returns the first of those paths that is a file.
    pub fn file(&self) -> Option<PathBuf> {
        self.candidates().find(|path| path.is_file())
    }

    /// Starts the program as the leader of a new process group, to be killed if this thread dies,
    /// and returns its pid once it has passed `exec`. A failure leaves no child behind.
    pub fn start(&mut self, context: &RankContext<'_>) -> Result<u32, StartError> {
        let arguments = self.arguments.iter().map(|word| word.as_ptr());
        let mut shell_argv = vec![SHELL.as_ptr(), self.name.as_ptr()];
        shell_argv.extend(arguments.chain([ptr::null()]));
        let env = self.env.iter().chain(context.env).map(|entry| entry.as_ptr());
        let envp: Vec<_> = env.chain([ptr::null()]).collect();
        let mut plan = ExecPlan {
            context,
            directory: &self.directory,
            candidates: &self.candidates,
            shell_argv: &mut shell_argv,
            envp: &envp,
            parent: getpid(),
            tried: 0,
            failure: None,
        };
        let pid = child::launch(&mut plan)
            .map_err(|errno| StartError { step: StartStep::Process, errno })?;
        if let Some((step, errno)) = plan.failure {
            // Its status adds nothing to what it wrote in the plan.
            let _ = waitpid(pid, None);
            return Err(StartError { step, errno });
        }
        // The next rank need not search again.
        let misses = plan.tried;
        self.candidates.drain(..misses);
        Ok(pid.as_raw().unsigned_abs())
    }
}

/// Returns the name in a `NAME=value` entry.
fn name_of(entry: &CStr) -> Option<&[u8]> {
    entry.to_bytes().split(|byte| *byte == b'=').next()
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::{self, Read};
    use std::os::fd::AsFd;
    use std::process::Command;

    use nix::unistd::Pid;

    use super::*;
    use crate::spawn::DescriptorLimit;

    fn run(dir: &Path, name: &str, arguments: &[&str]) -> Result<String, StartError> {
        let env = vec![c"SHARED=a b".to_owned()];
        let mut program =
            Program::new(name.as_bytes(), arguments, env, b"/nowhere:/bin:", dir).unwrap();
        let null = File::open("/dev/null").unwrap();
        let (mut reader, writer) = io::pipe().unwrap();
        let pid = program.start(&RankContext {
            stdin: null.as_fd(),
            stdout: writer.as_fd(),
            stderr: writer.as_fd(),
            pmi: Some(writer.as_fd()),
            controls_terminal: false,
            env: &[c"OWN=1".to_owned()],
            inherited: &Inherited::new(DescriptorLimit { soft: 100, hard: 200 }, None),
            cgroups: &[],
            cpus: None,
        })?;
        drop(writer);
        let mut output = String::new();
        reader.read_to_string(&mut output).unwrap();
        waitpid(Pid::from_raw(pid as i32), None).unwrap();
        Ok(output)
    }

    #[test]
    fn a_rank_gets_its_environment_directory_limit_and_socket() {
        let script = format!("echo $SHARED $OWN $(pwd) $(ulimit -n) >&{PMI_FD}");
        assert_eq!(run(Path::new("/usr"), "sh", &["-c", &script]).unwrap(), "a b 1 /usr 100\n");
    }

    #[test]
    fn a_script_without_an_interpreter_line_runs_under_the_shell() {
        let dir = tempfile::tempdir().unwrap();
        // A file that this process wrote could still be open in another test's child: ETXTBSY.
        let make = "echo 'echo $1' >plain && chmod +x plain";
        assert!(
            Command::new("sh").args(["-c", make]).current_dir(&dir).status().unwrap().success()
        );
        assert_eq!(run(dir.path(), "plain", &["word"]).unwrap(), "word\n");
    }

    #[test]
    fn a_failure_names_its_step_and_cause() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("data"), "").unwrap();
        let failure = |step, errno| Err(StartError { step, errno });
        assert_eq!(run(dir.path(), "absent", &[]), failure(StartStep::Exec, Errno::ENOENT));
        assert_eq!(run(dir.path(), "./data", &[]), failure(StartStep::Exec, Errno::EACCES));
        let absent = dir.path().join("absent");
        assert_eq!(run(&absent, "sh", &[]), failure(StartStep::Directory, Errno::ENOENT));
    }
}
