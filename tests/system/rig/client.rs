//! Runs mpictl's commands as one user would: on one host, with one profile. It also has the queries
//! that many tests need.

use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use serde_json::Value;

use super::{Invocation, Outcome, Sandbox, wait_for};

/// Builds commands for one user on one host.
#[derive(Clone)]
pub struct Client<'a> {
    pub sandbox: &'a Sandbox,
    binary: PathBuf,
    /// The command that enters its host, if that is not this one.
    entry: Vec<String>,
    profile: Option<PathBuf>,
    run_options: &'static str,
}

impl<'a> Client<'a> {
    pub(super) fn new(sandbox: &'a Sandbox) -> Self {
        let binary = super::binary();
        Self { sandbox, binary, entry: Vec::new(), profile: None, run_options: "" }
    }

    /// Puts these words in front of every command, to enter a namespace or a cgroup.
    pub(super) fn entering(self, entry: Vec<String>) -> Self {
        Self { entry, ..self }
    }

    pub fn with_profile(self, profile: PathBuf) -> Self {
        Self { profile: Some(profile), ..self }
    }

    /// Uses another build of mpictl, such as an earlier release.
    pub fn with_binary(self, binary: &Path) -> Self {
        Self { binary: binary.to_owned(), ..self }
    }

    /// Adds options to every `run`.
    pub fn running_with(self, run_options: &'static str) -> Self {
        Self { run_options, ..self }
    }

    pub fn run_options(&self) -> &str {
        self.run_options
    }

    /// Runs commands as another Unix user. That user gets a copy of the binary, since the checkout may lie in
    /// a private directory.
    pub fn becoming(mut self, name: &str) -> Self {
        let copy = self.sandbox.root().join("mpictl");
        self.sandbox.command("install -m 755").arg(&self.binary).arg(&copy).succeed();
        let user = nix::unistd::User::from_name(name).unwrap().unwrap();
        let become_user =
            format!("setpriv --reuid={} --regid={} --clear-groups", user.uid, user.gid);
        self.entry.extend(become_user.split(' ').map(str::to_owned));
        Self { binary: copy, ..self }
    }

    /// Runs commands with only the system calls of Linux 3.10.
    pub fn on_an_old_kernel(mut self) -> Self {
        self.entry.push(super::programs::old_kernel().to_str().unwrap().to_owned());
        self
    }

    /// Builds a command for any program, on the client's host.
    pub fn command(&self, words: &str) -> Invocation<'a> {
        let command = self.sandbox.command(words).entering(&self.entry);
        self.profile.iter().fold(command, |command, file| command.env("MPICTL_PROFILE", file))
    }

    /// Builds a command for mpictl with these arguments.
    pub fn mpictl(&self, words: &str) -> Invocation<'a> {
        self.command("").arg(&self.binary).words(words)
    }

    /// Builds `mpictl run` with a result file, which [`Outcome::ended`] reads.
    pub fn run(&self, words: &str) -> Invocation<'a> {
        self.mpictl("run").with_result_file().words(self.run_options).words(words)
    }

    /// Starts a shell script with `--detach`, and returns the job's id.
    #[track_caller]
    pub fn detach(&self, options: &str, script: &str) -> String {
        let printed = self.mpictl("run --detach").words(options).sh(script).succeed();
        assert_eq!(printed.split_whitespace().count(), 1, "not only an id: {printed}");
        printed.trim_end().to_owned()
    }

    /// Runs an mpictl command with `--json`, and parses its output.
    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.mpictl(words).arg("--json").succeed()).unwrap()
    }

    #[track_caller]
    pub fn status(&self, job: &str) -> Value {
        self.json(&format!("status {job}"))
    }

    /// Waits until the job is in this state, and returns its status.
    #[track_caller]
    pub fn wait_for_state(&self, job: &str, state: &str) -> Value {
        wait_for(&format!("job {job} to be {state}"), || {
            Some(self.status(job)).filter(|status| status["state"] == state)
        })
    }

    /// Waits until `mpictl status` lists a running job, and returns its id.
    #[track_caller]
    pub fn running_job(&self) -> String {
        wait_for("a running job", || {
            // A run that is starved of CPU is left out of the list, with a warning.
            let listed = self.mpictl("status --json").finish();
            assert_eq!(listed.code, 0, "{}", listed.stderr);
            let jobs: Value = serde_json::from_str(&listed.text()).unwrap();
            let job = jobs.as_array()?.iter().find(|job| job["state"] == "RUNNING")?;
            Some(job["id"].as_str()?.to_owned())
        })
    }

    /// Waits until every rank has started, and returns their pids in rank order.
    #[track_caller]
    pub fn rank_pids(&self, job: &str) -> Vec<Pid> {
        wait_for("every rank's pid", || {
            let status = self.status(job);
            let ranks = status["ranks"].as_array().filter(|ranks| !ranks.is_empty())?;
            ranks.iter().map(|rank| Some(Pid::from_raw(rank["pid"].as_i64()? as i32))).collect()
        })
    }

    /// Checks what every failure promises: the exit code, the same code and the reason in the
    /// result file, the verdict as the last thing on stderr, and nothing left.
    #[track_caller]
    pub fn assert_failed(&self, outcome: &Outcome, code: i32, reason: &str) -> Ended {
        assert_eq!(outcome.code, code, "{}", outcome.stderr);
        let ended = outcome.ended();
        ended.assert_is(code, reason);
        let verdict = format!("\nmpictl: {}\n", ended.message());
        assert!(format!("\n{}", outcome.stderr).ends_with(&verdict), "{}", outcome.stderr);
        self.sandbox.assert_nothing_left();
        ended
    }
}

/// The last status of a job.
pub struct Ended(pub Value);

impl Ended {
    /// Checks the job's exit code and reason, and that its state agrees with them.
    #[track_caller]
    pub fn assert_is(&self, code: i32, reason: &str) {
        let state =
            if ["killed", "dependency"].contains(&reason) { "KILLED" } else { "ERROR_FINISHED" };
        let job = &self.0;
        let agrees = job["state"] == state && job["exit_code"] == code && job["reason"] == reason;
        assert!(agrees, "expected {state}, {code}, {reason}: {job:#}");
    }

    pub fn message(&self) -> &str {
        self.0["message"].as_str().unwrap()
    }

    pub fn rank(&self, rank: usize) -> &Value {
        &self.0["ranks"][rank]
    }

    /// Checks that the verdict names this rank with its node and pid, followed by `cause`.
    #[track_caller]
    pub fn assert_blames(&self, rank: usize, cause: &str) {
        let (node, pid) = (self.rank(rank)["node"].as_str().unwrap(), &self.rank(rank)["pid"]);
        let expected = format!("rank {rank} on node {node} (pid {pid}) {cause}");
        assert!(self.message().starts_with(&expected), "{:?} is not {expected:?}", self.message());
    }
}
