//! One command, from building it to its outcome. Its output goes to files unless the test asks for
//! a pipe, so it can be read at any time and never blocks the command.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::{Ended, Sandbox, assert_mentions, wait_for, wait_until};

#[must_use]
pub struct Invocation<'a> {
    sandbox: &'a Sandbox,
    /// Carries the environment and the streams. The words are added when it starts.
    command: Command,
    /// Enters another host's namespaces.
    entry: Vec<String>,
    words: Vec<OsString>,
    stdout: PathBuf,
    stderr: PathBuf,
    result_file: Option<PathBuf>,
}

impl<'a> Invocation<'a> {
    pub(super) fn new(sandbox: &'a Sandbox) -> Self {
        let [wrapper, mark] = sandbox.mark().wrapper();
        let (stdout, stderr) = (sandbox.output_file("stdout"), sandbox.output_file("stderr"));
        let mut command = Command::new(wrapper);
        command
            .arg(mark)
            // The usual soft limit, whatever this machine has, so that raising it is always tested.
            .arg("--nofile=1024:")
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin")
            .env("HOME", sandbox.root().join("home"))
            .env("TMPDIR", sandbox.root().join("tmp"))
            .env("XDG_RUNTIME_DIR", sandbox.root().join("run"))
            .stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        let (entry, words) = Default::default();
        Self { sandbox, command, entry, words, stdout, stderr, result_file: None }
    }

    pub(super) fn entering(mut self, entry: &[String]) -> Self {
        self.entry = entry.to_vec();
        self
    }

    pub(super) fn with_result_file(mut self) -> Self {
        let file = self.sandbox.output_file("json");
        self.result_file = Some(file.clone());
        self.arg("--result-file").arg(file)
    }

    pub fn arg(mut self, word: impl AsRef<OsStr>) -> Self {
        self.words.push(word.as_ref().into());
        self
    }

    /// Several arguments, split at white space.
    pub fn words(self, words: &str) -> Self {
        words.split_whitespace().fold(self, Self::arg)
    }

    pub fn sh(self, script: &str) -> Self {
        self.words("sh -c").arg(script)
    }

    /// Puts a command that executes the rest, such as `env` or `prlimit`, in front.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.words.splice(..0, wrapper.iter().map(OsString::from));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn stdin(mut self, source: impl Into<Stdio>) -> Self {
        self.command.stdin(source);
        self
    }

    /// Gives it these bytes, and then the end of the file.
    pub fn input(self, bytes: impl AsRef<[u8]>) -> Self {
        let file = tempfile::NamedTempFile::new_in(self.sandbox.root()).unwrap();
        fs::write(&file, bytes).unwrap();
        self.stdin(File::open(&file).unwrap())
    }

    pub fn stdout(mut self, sink: impl Into<Stdio>) -> Self {
        self.command.stdout(sink);
        self
    }

    pub fn start(mut self) -> Process {
        let shown = self.words.join(OsStr::new(" ")).to_string_lossy().into_owned();
        // Whatever started the tests may have left signals ignored, as nohup does.
        self.command.args(self.entry).args(["env", "--default-signal", "--chdir"]);
        let child = self.command.arg(self.sandbox.path("")).args(self.words).spawn().unwrap();
        let Self { stdout, stderr, result_file, .. } = self;
        Process { child, shown, stdout, stderr, result_file }
    }

    /// Starts a process that [`Sandbox::assert_nothing_left`] expects to find.
    pub fn start_resident(self) -> Process {
        let sandbox = self.sandbox;
        let process = self.start();
        sandbox.add_resident(process.pid());
        process
    }

    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.start().finish()
    }

    /// Its stdout, once it has exited 0 with nothing on stderr.
    #[track_caller]
    pub fn succeed(self) -> String {
        self.finish().success()
    }
}

pub struct Process {
    child: Child,
    shown: String,
    stdout: PathBuf,
    stderr: PathBuf,
    result_file: Option<PathBuf>,
}

impl Process {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().unwrap()
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        read_lossy(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read_lossy(&self.stderr)
    }

    /// Waits until `text` has appeared on its stdout `times` times.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str, times: usize) {
        wait_until(&format!("{times} of {text:?} from `{}`", self.shown), || {
            let was_running = self.is_running();
            let seen = self.stdout().matches(text).count() >= times;
            assert!(seen || was_running, "`{}` ended without {times} of {text:?}", self.shown);
            seen
        });
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let what = format!("`{}` to end", self.shown);
        let status = wait_for(&what, || self.child.try_wait().unwrap());
        let result = self.result_file.as_ref().and_then(|file| fs::read(file).ok());
        Outcome {
            code: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: fs::read(&self.stdout).unwrap(),
            stderr: self.stderr(),
            result: result.and_then(|json| serde_json::from_slice(&json).ok()),
        }
    }

    /// Asks it to stop, so that a daemon clears up after itself, and waits.
    #[track_caller]
    pub fn terminate(self) -> Outcome {
        self.signal(Signal::SIGTERM);
        self.finish()
    }
}

pub struct Outcome {
    /// As a shell reports it.
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
    result: Option<Value>,
}

impl Outcome {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    #[track_caller]
    pub fn success(&self) -> String {
        assert_eq!((self.code, self.stderr.as_str()), (0, ""));
        self.text()
    }

    /// For output whose order between ranks is not promised.
    #[track_caller]
    pub fn sorted_lines(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.success().lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }

    /// The message, once it is known to be mpictl's own and the only output.
    #[track_caller]
    pub fn refusal(&self, code: i32) -> &str {
        assert_eq!((self.code, self.text().as_str()), (code, ""), "{}", self.stderr);
        assert!(!self.stderr.is_empty() && !self.stderr.contains("panicked"), "{}", self.stderr);
        &self.stderr
    }

    /// The same for a refusal that is not about a job, for which 1, 2 and 125 are all allowed.
    #[track_caller]
    pub fn assert_refused(&self, mentions: &[&str]) {
        assert!(matches!(self.code, 1 | 2 | 125), "exit code {}: {}", self.code, self.stderr);
        assert_mentions(self.refusal(self.code), mentions);
    }

    /// The job's `--result-file`.
    #[track_caller]
    pub fn ended(&self) -> Ended {
        Ended(self.result.clone().unwrap_or_else(|| panic!("no result file: {}", self.stderr)))
    }
}

fn read_lossy(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}
