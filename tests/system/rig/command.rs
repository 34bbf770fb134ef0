//! Builds a command, runs it and checks its outcome. Its output goes to files unless the test asks for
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

/// A command that has not been started yet.
#[must_use]
pub struct Invocation<'a> {
    sandbox: &'a Sandbox,
    /// Carries the environment and the streams. The words are added when it starts.
    command: Command,
    /// The words that enter another host's namespaces, if any.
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
            // Every command gets the usual soft limit, so that raising it is tested on any machine.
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

    /// Adds several arguments, split at white space.
    pub fn words(self, words: &str) -> Self {
        words.split_whitespace().fold(self, Self::arg)
    }

    /// Adds `sh -c SCRIPT`.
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

    /// Gives the command these bytes as its standard input.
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

    /// Starts a process that outlives jobs, such as a daemon. [`Sandbox::assert_nothing_left`] ignores it.
    pub fn start_resident(self) -> Process {
        let sandbox = self.sandbox;
        let process = self.start();
        sandbox.add_resident(process.pid());
        process
    }

    /// Runs the command to its end.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.start().finish()
    }

    /// Runs the command, checks that it exits 0 with nothing on stderr, and returns its stdout.
    #[track_caller]
    pub fn succeed(self) -> String {
        self.finish().success()
    }
}

/// A command that has been started.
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

    /// Returns what it has written to stdout so far.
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

    /// Waits until it exits.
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

    /// Sends SIGTERM, so that a daemon cleans up after itself, and waits until it exits.
    #[track_caller]
    pub fn terminate(self) -> Outcome {
        self.signal(Signal::SIGTERM);
        self.finish()
    }
}

/// The exit code and output of a command that has ended.
pub struct Outcome {
    /// The exit code, or 128 plus the signal that killed it.
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
    result: Option<Value>,
}

impl Outcome {
    /// Returns stdout as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Checks that the command exited 0 with nothing on stderr, and returns its stdout.
    #[track_caller]
    pub fn success(&self) -> String {
        assert_eq!((self.code, self.stderr.as_str()), (0, ""));
        self.text()
    }

    /// Returns the stdout of a command that exited with 0, whatever it said on stderr.
    #[track_caller]
    pub fn finished(&self) -> String {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self.text()
    }

    /// Checks for success and returns the lines of stdout sorted, since ranks print in any order.
    #[track_caller]
    pub fn sorted_lines(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.success().lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }

    /// Checks that the command exited with `code` and printed only an error message. Returns the message.
    #[track_caller]
    pub fn refusal(&self, code: i32) -> &str {
        assert_eq!((self.code, self.text().as_str()), (code, ""), "{}", self.stderr);
        assert!(!self.stderr.is_empty() && !self.stderr.contains("panicked"), "{}", self.stderr);
        &self.stderr
    }

    /// Checks a refusal that is not about a job. Its exit code may be 1, 2 or 125.
    #[track_caller]
    pub fn assert_refused(&self, mentions: &[&str]) {
        assert!(matches!(self.code, 1 | 2 | 125), "exit code {}: {}", self.code, self.stderr);
        assert_mentions(self.refusal(self.code), mentions);
    }

    /// Returns the job's status from its `--result-file`.
    #[track_caller]
    pub fn ended(&self) -> Ended {
        Ended(self.result.clone().unwrap_or_else(|| panic!("no result file: {}", self.stderr)))
    }
}

fn read_lossy(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}
