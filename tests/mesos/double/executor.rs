//! What a Mesos agent does with a command task: fetch its URIs, run it, and signal its whole tree.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::rig::Sandbox;
use crate::{list, text};

pub struct Host {
    root: PathBuf,
    /// Makes a process one of the test's.
    wrapper: [String; 2],
    /// What the fetcher finds at each URI.
    pub files: BTreeMap<String, PathBuf>,
}

impl Host {
    pub fn of(sandbox: &Sandbox) -> Self {
        let (root, wrapper) = (sandbox.root().to_owned(), sandbox.mark().wrapper());
        Self { root, wrapper, files: BTreeMap::new() }
    }

    pub fn sandbox(&self, task: &str) -> PathBuf {
        self.root.join("agents").join(task)
    }

    pub fn start(&self, task: &str, command: &Value) -> Result<Child, String> {
        let sandbox = self.sandbox(task);
        fs::create_dir_all(&sandbox).unwrap();
        for uri in list(&command["uris"]) {
            let name = text(&uri["value"]);
            let file = self.files.get(name).ok_or(format!("Failed to fetch '{name}'"))?;
            let target = uri["output_file"].as_str().or(name.rsplit('/').next()).unwrap();
            let mode = if uri["executable"] == true { "-m755" } else { "-m644" };
            let mut copy = Command::new("install");
            assert!(copy.arg(mode).arg(file).arg(sandbox.join(target)).status().unwrap().success());
        }
        let mut process = Command::new(&self.wrapper[0]);
        process.arg(&self.wrapper[1]);
        match command["shell"].as_bool() {
            Some(false) => process
                .arg(text(&command["value"]))
                .args(list(&command["arguments"]).skip(1).map(text)),
            _ => process.args(["/bin/sh", "-c", text(&command["value"])]),
        };
        let stderr = self.root.join(format!("output/task-{task}.stderr"));
        process
            .env_clear()
            .envs(environment(command))
            .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
            .env("MESOS_SANDBOX", &sandbox)
            .env("TMPDIR", self.root.join("tmp"))
            .current_dir(&sandbox)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(stderr).unwrap());
        Ok(process.spawn().unwrap())
    }
}

pub fn environment(command: &Value) -> BTreeMap<&str, String> {
    let value = |variable: &Value| match variable["secret"]["value"]["data"].as_str() {
        Some(data) => String::from_utf8(BASE64_STANDARD.decode(data).unwrap()).unwrap(),
        None => text(&variable["value"]).to_owned(),
    };
    list(&command["environment"]["variables"]).map(|it| (text(&it["name"]), value(it))).collect()
}

/// Signals a task as Mesos does: the whole tree is stopped, signalled, and let go.
pub fn signal_tree(root: &Child, signal: Signal) {
    let (mut tree, mut next) = (vec![Pid::from_raw(root.id() as i32)], 0);
    while let Some(&pid) = tree.get(next) {
        let _ = kill(pid, Signal::SIGSTOP);
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            tree.extend(children.split_whitespace().map(|it| Pid::from_raw(it.parse().unwrap())));
        }
        next += 1;
    }
    for signal in [signal, Signal::SIGCONT] {
        for pid in &tree {
            let _ = kill(*pid, signal);
        }
    }
}
