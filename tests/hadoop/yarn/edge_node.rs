//! The cluster of scripts/with-hadoop as a user reaches it, and what YARN and HDFS say afterwards.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, RwLock, RwLockReadGuard};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::rig::{Invocation, Outcome, Sandbox, skip, wait_for, wait_until};

const PASSED_ON: [&str; 6] =
    ["JAVA_HOME", "HADOOP_HOME", "HADOOP_CONF_DIR", "HADOOP_OPTS", "KRB5_CONFIG", "KRB5CCNAME"];

/// Held alone by a test that disturbs the whole cluster.
pub static CLUSTER: RwLock<()> = RwLock::new(());

#[derive(Debug)]
pub struct Application {
    pub id: String,
    pub name: String,
    pub kind: String,
    pub final_status: String,
    pub staged: bool,
    pub tracking_url: String,
    pub diagnostics: String,
}

pub struct EdgeNode {
    pub sandbox: Sandbox,
    pub home: PathBuf,
    /// The tag that each application of this test has.
    tag: String,
    _cluster_lock: Option<RwLockReadGuard<'static, ()>>,
}

impl EdgeNode {
    /// Joins the shared cluster. Outside scripts/with-hadoop, it skips the test and returns `None`.
    pub fn new() -> Option<Self> {
        let lock = CLUSTER.read().unwrap_or_else(|poisoned| poisoned.into_inner());
        Some(Self { _cluster_lock: Some(lock), ..Self::unshared()? })
    }

    pub fn unshared() -> Option<Self> {
        let home = std::env::var_os("HADOOP_HOME").map(PathBuf::from);
        let Some(home) = home.filter(|home| home.join("cluster.log").exists()) else {
            skip("it runs under scripts/with-hadoop");
            return None;
        };
        let (sandbox, tag) = (Sandbox::new(), format!("t{}", fastrand::u64(..)));
        let config = sandbox.root().join("home/.config/mpictl");
        fs::create_dir_all(&config).unwrap();
        fs::write(config.join("config.toml"), format!("[yarn]\ntags = ['{tag}']\n")).unwrap();
        Some(Self { sandbox, home, tag, _cluster_lock: None })
    }

    fn equip<'a>(&self, command: Invocation<'a>) -> Invocation<'a> {
        let set = PASSED_ON.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        let command = command.env("XDG_CACHE_HOME", self.home.join("cache"));
        set.fold(command, |command, (name, value)| command.env(name, value))
    }

    pub fn mpictl(&self, words: &str) -> Invocation<'_> {
        self.equip(self.sandbox.client().mpictl(words))
    }

    /// Builds a `run` on YARN with a result file. It ships a stripped binary, since debug
    /// information would more than double what each run copies.
    pub fn run(&self, words: &str) -> Invocation<'_> {
        self.equip(self.sandbox.client().run("--on yarn --set").arg(stripped()).words(words))
    }

    pub fn detach(&self, words: &str, script: &str) -> String {
        let started = self
            .mpictl("run --on yarn --detach --set")
            .arg(stripped())
            .words(words)
            .sh(script)
            .finish();
        assert_eq!(started.code, 0, "{}", started.stderr);
        started.text().trim().to_owned()
    }

    pub fn status(&self, job: &str) -> Value {
        serde_json::from_str(&self.mpictl("status --json").arg(job).succeed()).unwrap()
    }

    /// Builds a command of Hadoop's own `hadoop` or `yarn`.
    pub fn tool(&self, name: &str, words: &str) -> Invocation<'_> {
        self.equip(self.sandbox.command("").arg(self.home.join("bin").join(name)).words(words))
    }

    /// Copies the cluster's settings to a directory of the sandbox, with these added to one file.
    pub fn settings_with(&self, file: &str, added: &str) -> PathBuf {
        let conf = self.sandbox.path("conf");
        self.sandbox.command("cp -rT").arg(self.home.join("etc/hadoop")).arg(&conf).succeed();
        let xml = fs::read_to_string(conf.join(file)).unwrap();
        fs::write(
            conf.join(file),
            xml.replace("</configuration>", &format!("{added}</configuration>")),
        )
        .unwrap();
        conf
    }

    pub fn has_two_resource_managers(&self) -> bool {
        fs::read_to_string(self.home.join("etc/hadoop/yarn-site.xml"))
            .unwrap()
            .contains("ha.rm-ids")
    }

    /// This test's one application, as the ResourceManager reports it.
    pub fn application(&self) -> Option<Application> {
        let port = fs::read_to_string(self.home.join("work/inspector")).unwrap();
        let listed = self.get(&format!("127.0.0.1:{port}/{}", self.tag));
        assert!(listed.lines().count() <= 1, "{listed}");
        let fields: Vec<_> = listed.lines().next()?.split('\t').map(str::to_owned).collect();
        let [id, name, kind, final_status, staged, tracking_url, diagnostics] =
            fields.try_into().unwrap();
        Some(Application {
            id,
            name,
            kind,
            final_status,
            staged: staged == "true",
            tracking_url,
            diagnostics,
        })
    }

    pub fn application_id(&self) -> String {
        wait_for("an application", || self.application()).id
    }

    pub fn get(&self, url: &str) -> String {
        self.sandbox.command("curl --silent --fail").arg(url).succeed()
    }

    /// Checks that the application has this final status, and has left no container, process or
    /// staged file.
    #[track_caller]
    pub fn assert_ended(&self, final_status: &str) -> Application {
        let application = self.application().unwrap();
        assert!(
            application.final_status == final_status && !application.staged,
            "{application:#?}"
        );
        wait_until("every container to be gone", || self.processes("").is_empty());
        self.sandbox.assert_nothing_left();
        application
    }

    /// Waits until YARN shows the application as ended, and its staged files are gone.
    pub fn wait_for_end(&self) {
        wait_until("the application to end", || {
            self.application().is_some_and(|it| it.final_status != "UNDEFINED" && !it.staged)
        });
    }

    /// Checks the exit code and the reason, and that the verdict is the last thing on stderr.
    #[track_caller]
    pub fn assert_failed(&self, outcome: &Outcome, code: i32, reason: &str, mentions: &[&str]) {
        let ended = self.sandbox.client().assert_failed(outcome, code, reason);
        crate::rig::assert_mentions(ended.message(), mentions);
    }

    /// The processes in the application's containers that have this word as an argument.
    pub fn processes(&self, word: &str) -> Vec<Pid> {
        let id = self.application_id();
        let inside = |pid: &i32| {
            let within = fs::read_link(format!("/proc/{pid}/cwd"))
                .is_ok_and(|cwd| cwd.to_string_lossy().contains(&id));
            within
                && fs::read_to_string(format!("/proc/{pid}/cmdline"))
                    .is_ok_and(|line| line.split('\0').any(|it| it == word))
        };
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(inside).map(Pid::from_raw).collect()
    }

    pub fn kill_container(&self, role: &str) {
        kill(self.processes(role)[0], Signal::SIGKILL).unwrap();
    }

    /// The name and the content of each file in the containers' log directories.
    pub fn container_logs(&self) -> Vec<(String, String)> {
        let (id, list) = (self.application_id(), |dir: PathBuf| {
            fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path())
        });
        let files =
            list(self.home.join("work/logs")).flat_map(|host| list(host.join(&id))).flat_map(list);
        files
            .map(|file| {
                (file.file_name().unwrap().display().to_string(), fs::read_to_string(file).unwrap())
            })
            .collect()
    }

    /// Copies a program to the submitter's directory, so that it can be named by a relative path.
    pub fn provide(&self, program: &Path, name: &str) {
        fs::copy(program, self.sandbox.path(name)).unwrap();
    }
}

fn stripped() -> &'static str {
    static SETTING: LazyLock<String> = LazyLock::new(|| {
        let copy = format!("{}/mpictl-stripped", env!("CARGO_TARGET_TMPDIR"));
        assert!(
            Command::new("strip")
                .args(["-o", &copy, env!("CARGO_BIN_EXE_mpictl")])
                .status()
                .unwrap()
                .success()
        );
        format!("yarn.binary={copy}")
    });
    &SETTING
}
