//! A cgroup of a test's own, beneath the test's, in which mpictl is started as a service manager
//! would start it. Whatever mpictl makes is then found beneath that cgroup.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Client, Sandbox, root, skip, wait_until};

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// Under v2, scripts/test-cgroup2 runs the tests in this leaf of a group that is theirs.
const TESTS_LEAF: &str = "mpictl-tests";
/// Joins the groups that `$0` lists, or an earlier agent's leaf there, and runs the rest.
const ENTER: &str = r#"for group in $0; do
    [ ! -d "$group/mpictl-agent" ] || group=$group/mpictl-agent
    echo 0 > "$group/cgroup.procs" || exit
done
exec "$@""#;

/// The cgroup. Dropping it kills what is inside and removes it.
pub struct TestCgroup<'a> {
    sandbox: &'a Sandbox,
    /// The cgroup's directories. Under v1 there is one each for memory, cpu and pids.
    pub groups: Vec<PathBuf>,
    /// Whether this is cgroup v2.
    pub unified: bool,
}

impl<'a> TestCgroup<'a> {
    /// Makes the cgroup. Skips the test and returns `None` where that is not possible.
    pub fn new(sandbox: &'a Sandbox) -> Option<Self> {
        root()?;
        let unified = Path::new(MOUNT).join("cgroup.controllers").exists();
        let mut cgroup = Self { sandbox, groups: Vec::new(), unified };
        if let Err(error) = cgroup.make() {
            skip(&format!("it needs cgroups of its own, as scripts/test-cgroup2 gives: {error}"));
            return None;
        }
        Some(cgroup)
    }

    fn make(&mut self) -> std::io::Result<()> {
        let name = format!("rig-{:016x}", fastrand::u64(..));
        for controller in CONTROLLERS {
            let mut own = self.group_of("self", controller);
            if self.unified {
                if own.ends_with(TESTS_LEAF) {
                    own.pop();
                }
                fs::write(own.join("cgroup.subtree_control"), format!("+{controller}"))?;
            }
            let group = own.join(&name);
            if !self.groups.contains(&group) {
                fs::create_dir(&group)?;
                self.groups.push(group.clone());
            }
        }
        Ok(())
    }

    /// Returns the words to put in front of a command so that it runs in the cgroup.
    pub fn wrapper(&self) -> Vec<String> {
        let groups: Vec<_> = self.groups.iter().map(|group| group.to_str().unwrap()).collect();
        ["sh", "-c", ENTER, &groups.join(" ")].map(Into::into).into()
    }

    /// Returns a client whose commands run in the cgroup.
    pub fn client(&self) -> Client<'a> {
        self.sandbox.client().entering(self.wrapper())
    }

    /// Lists the processes in the cgroup and beneath it, in order of pid.
    pub fn processes(&self) -> Vec<Pid> {
        let groups = self.contents().into_iter().chain(self.groups.clone());
        let pids: BTreeSet<Pid> = groups.flat_map(|group| members(&group)).collect();
        pids.into_iter().collect()
    }

    /// Gives the cgroup CPU time ahead of everything else, the test included.
    pub fn raise_cpu_weight(&self) {
        let (file, most) =
            if self.unified { ("cpu.weight", "10000") } else { ("cpu.shares", "102400") };
        let mut files = self.groups.iter().map(|group| group.join(file));
        fs::write(files.find(|file| file.exists()).unwrap(), most).unwrap();
    }

    /// Limits the cgroup's processes and threads together, or lifts the limit.
    pub fn limit_pids(&self, most: Option<usize>) {
        let mut files = self.groups.iter().map(|group| group.join("pids.max"));
        let most = most.map_or("max".into(), |most| most.to_string());
        fs::write(files.find(|file| file.exists()).unwrap(), most).unwrap();
    }

    /// Allows no new thread, and waits until those that were kept for more work have ended.
    pub fn deny_threads(&self) {
        self.limit_pids(Some(1));
        let tasks = |pid| fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let is_kept = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name == "blocking\n")
        };
        wait_until("idle threads to end", || {
            !self.processes().into_iter().flat_map(tasks).any(is_kept)
        });
    }

    /// Lets a user make groups beneath the cgroup.
    pub fn delegate(&self, user: &str) {
        for group in &self.groups {
            self.sandbox.command("chown -R").arg(user).arg(group).succeed();
        }
    }

    pub fn enforcement(&self) -> &'static str {
        if self.unified { "cgroup-v2" } else { "cgroup-v1" }
    }

    /// Returns the directory of a process's group for one controller.
    pub fn group_of(&self, pid: impl std::fmt::Display, controller: &str) -> PathBuf {
        let controller = if self.unified { "" } else { controller };
        let lines = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        let path = lines.lines().find_map(|line| {
            let (names, path) = line.split_once(':')?.1.split_once(":/")?;
            names.split(',').any(|name| name == controller).then_some(path)
        });
        Path::new(MOUNT).join(controller).join(path.unwrap_or(""))
    }

    /// Lists every group beneath the cgroup, children first.
    pub fn contents(&self) -> Vec<PathBuf> {
        self.groups.iter().flat_map(|group| groups_beneath(group)).collect()
    }

    /// Waits until no group is left but the leaf of an agent.
    #[track_caller]
    pub fn assert_no_job_left(&self) {
        wait_until("the cgroups of the jobs to be gone", || {
            self.contents().iter().all(|group| group.ends_with("mpictl-agent"))
        });
    }
}

impl Drop for TestCgroup<'_> {
    fn drop(&mut self) {
        // After a failure there are processes to kill first, and they take a moment to go.
        for _ in 0..500 {
            let groups = self.contents().into_iter().chain(self.groups.clone());
            let busy: Vec<_> =
                groups.filter(|it| fs::remove_dir(it).is_err() && it.exists()).collect();
            if busy.is_empty() {
                return;
            }
            for pid in busy.iter().flat_map(|group| members(group)) {
                let _ = kill(pid, Signal::SIGKILL);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Lists the processes that are in this very group.
fn members(group: &Path) -> Vec<Pid> {
    let pids = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    pids.lines()
        .filter_map(|pid| pid.parse().ok())
        .filter(|pid| *pid > 0)
        .map(Pid::from_raw)
        .collect()
}

fn groups_beneath(group: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(group).into_iter().flatten().flatten().map(|entry| entry.path());
    let with_own = |child: PathBuf| groups_beneath(&child).into_iter().chain([child]);
    children.filter(|child| child.is_dir()).flat_map(with_own).collect()
}
