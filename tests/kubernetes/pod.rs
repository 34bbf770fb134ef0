//! Stands in for a kubelet: runs a Job's pod from the API server's own record of it. The container
//! is process 1 of its namespaces, on a host of its own, with the Job's user, volumes and limits.

use std::fs;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use crate::rig::{Invocation, Network, Sandbox, TestCgroup};

const RUNTIME: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kubernetes/container");

pub struct Pod<'a> {
    name: String,
    spec: &'a Value,
    dir: PathBuf,
    /// The command that enters the pod's host.
    entry: String,
    cgroup: TestCgroup<'a>,
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

impl<'a> Pod<'a> {
    /// Makes the volumes and runs the init containers. `service` is a line for /etc/hosts.
    pub fn new(
        (sandbox, network, host): (&'a Sandbox, &Network<'_>, usize),
        name: String,
        job: &'a Value,
        (secret, service): (&Value, &str),
    ) -> Option<Self> {
        let (spec, dir) = (&job["spec"]["template"]["spec"], sandbox.root().join(&name));
        fs::create_dir_all(dir.join("root")).unwrap();
        let hosts = format!("127.0.0.1 localhost\n{} {name}\n{service}\n", network.address(host));
        fs::write(dir.join("hosts"), hosts).unwrap();
        for volume in items(&spec["volumes"]) {
            let path = dir.join("volumes").join(text(&volume["name"]));
            fs::create_dir_all(&path).unwrap();
            if volume["secret"].is_object() {
                project(secret, &volume["secret"], &path);
                let mode = volume["secret"]["defaultMode"].as_u64().unwrap();
                let group = &spec["securityContext"]["fsGroup"];
                let own = format!("chmod {mode:o} $0/* && chgrp {group} $0/*");
                sandbox.command("").sh(&own).arg(&path).succeed();
            } else {
                assert!(volume["emptyDir"].is_object(), "{volume}");
                sandbox.command("chmod 777").arg(&path).succeed();
            }
        }
        let pod =
            Self { name, spec, dir, entry: network.entry(host), cgroup: TestCgroup::new(sandbox)? };
        for init in items(&spec["initContainers"]) {
            let image = format!("{}:/mpictl:ro", env!("CARGO_BIN_EXE_mpictl"));
            pod.enter(init, &image).succeed();
        }
        let limits = &spec["containers"][0]["resources"]["limits"];
        if let Some((cpus, memory)) = limits["cpu"].as_str().zip(limits["memory"].as_str()) {
            let gibibytes: u64 = memory.strip_suffix("Gi").unwrap().parse().unwrap();
            pod.limit(cpus.parse().unwrap(), gibibytes << 30);
        }
        Some(pod)
    }

    /// The container with its `command`, in an image that has `program` as /app/pi.
    pub fn command(&self, program: &Path) -> Invocation<'a> {
        self.enter(&self.spec["containers"][0], &format!("{}:/app/pi:ro", program.display()))
    }

    pub fn args(&self) -> impl Iterator<Item = &'a str> {
        items(&self.spec["containers"][0]["args"]).map(text)
    }

    pub fn volume(&self, name: &str) -> PathBuf {
        self.dir.join("volumes").join(name)
    }

    fn limit(&self, cpus: u32, memory_bytes: u64) {
        let groups = &self.cgroup.groups;
        let (cpu, memory) = match self.cgroup.unified {
            true => (groups[0].join("cpu.max"), "memory.max"),
            false => (groups[1].join("cpu.cfs_quota_us"), "memory.limit_in_bytes"),
        };
        fs::write(cpu, (cpus * 100_000).to_string()).unwrap();
        fs::write(groups[0].join(memory), memory_bytes.to_string()).unwrap();
    }

    fn enter(&self, container: &Value, image: &str) -> Invocation<'a> {
        let user = &self.spec["securityContext"];
        let mut command = self.cgroup.client().command(&self.entry);
        // Runtimes give a cgroup namespace only under v2.
        command = command.words("unshare --mount --uts --pid --fork --kill-child");
        command = command.words(if self.cgroup.unified { "--cgroup" } else { "" });
        command = command.arg(RUNTIME).arg(self.dir.join("root")).arg(&self.name);
        command = command.arg(format!("{}:{}", user["runAsUser"], user["runAsGroup"])).arg(image);
        command = command.arg(format!("{}/hosts:/etc/hosts:ro", self.dir.display()));
        let mounts: &[_] = if self.cgroup.unified { &[""] } else { &["memory", "cpu", "pids"] };
        for (group, mount) in self.cgroup.groups.iter().zip(mounts) {
            command = command.arg(format!("{}:/sys/fs/cgroup/{mount}:ro", group.display()));
        }
        for mount in items(&container["volumeMounts"]) {
            let (source, target) = (self.volume(text(&mount["name"])), text(&mount["mountPath"]));
            let access = if mount["readOnly"] == true { "ro" } else { "rw" };
            command = command.arg(format!("{}:{target}:{access}", source.display()));
        }
        items(&container["command"]).map(text).fold(command.arg("--"), Invocation::arg)
    }
}

fn project(secret: &Value, volume: &Value, dir: &Path) {
    assert_eq!(volume["secretName"], secret["metadata"]["name"]);
    for (key, value) in secret["data"].as_object().unwrap() {
        let chosen = items(&volume["items"]).find(|item| item["key"] == **key);
        let name = match chosen {
            Some(item) => text(&item["path"]),
            None if volume["items"].is_null() => key,
            None => continue,
        };
        fs::write(dir.join(name), BASE64_STANDARD.decode(text(value)).unwrap()).unwrap();
    }
}
