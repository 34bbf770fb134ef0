//! Finds the cgroups that this process started in, and the memory that they allow.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use mpictl_proto::v1 as pb;
use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroup, ProcessCGroups};

/// A process's group in each cgroup hierarchy, and the places where the hierarchies are mounted.
pub struct Membership {
    groups: Vec<ProcessCGroup>,
    mounts: Vec<MountInfo>,
}

impl Membership {
    /// Returns the membership that this process started with. It is read only once, so it stays the
    /// same after the agent has moved into a leaf group.
    pub fn own() -> &'static Self {
        static OWN: LazyLock<Membership> = LazyLock::new(|| {
            // `procfs` would refuse a whole file for one path in it that is not UTF-8.
            let text =
                |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
            Membership::parse(&text("/proc/self/cgroup"), &text("/proc/self/mountinfo"))
        });
        &OWN
    }

    /// Parses the texts of `/proc/PID/cgroup` and `/proc/PID/mountinfo`.
    fn parse(groups: &str, mounts: &str) -> Self {
        // Every launch runs this, and a host of containers has thousands of mounts. So only the
        // lines of cgroup file systems are parsed.
        let mounts = mounts.lines().filter(|line| line.contains(" - cgroup"));
        Self {
            groups: ProcessCGroups::from_buf_read(groups.as_bytes())
                .map(|it| it.0)
                .unwrap_or_default(),
            mounts: mounts.filter_map(|line| MountInfo::from_line(line).ok()).collect(),
        }
    }

    /// Returns the tightest memory limit of our group and those above it.
    pub fn memory_limit(&self) -> Option<u64> {
        let ((top, group), file) = match self.locate(Some("memory")) {
            Some(found) => (found, "memory.limit_in_bytes"),
            None => (self.locate(None)?, "memory.max"),
        };
        // "max", which means no limit, does not parse.
        group.ancestors().filter_map(|dir| super::files::number(&top.join(dir), file)).min()
    }

    /// Returns the group that counts our memory.
    pub fn memory_group(&self) -> Option<pb::Cgroup> {
        let in_v1 = self.v1("memory");
        let unified = in_v1.is_none();
        let path = in_v1.or_else(|| self.v2())?.to_str()?.to_owned();
        Some(pb::Cgroup { path, unified, ..Default::default() })
    }

    /// Returns our group's directory in a controller's v1 hierarchy.
    pub fn v1(&self, controller: &str) -> Option<PathBuf> {
        self.locate(Some(controller)).map(|(top, group)| top.join(group))
    }

    /// Returns our group's directory in the v2 hierarchy.
    pub fn v2(&self) -> Option<PathBuf> {
        self.locate(None).map(|(top, group)| top.join(group))
    }

    /// Returns where a hierarchy is mounted, and our group's path from there. `controller` names a
    /// v1 hierarchy, and `None` is the v2 one. A container often has only a part of the hierarchy
    /// mounted.
    fn locate(&self, controller: Option<&str>) -> Option<(PathBuf, PathBuf)> {
        let group = self.groups.iter().find(|group| match controller {
            Some(name) => group.controllers.iter().any(|it| it == name),
            None => group.controllers.is_empty(),
        })?;
        let is_the_hierarchy = |mount: &&MountInfo| match controller {
            Some(name) => mount.fs_type == "cgroup" && mount.super_options.contains_key(name),
            None => mount.fs_type == "cgroup2",
        };
        // The kernel writes a space in a mount's path as `\040`, and `procfs` leaves it so.
        let unescape = |path: &str| PathBuf::from(path.replace("\\040", " "));
        self.mounts.iter().filter(is_the_hierarchy).find_map(|mount| {
            let beneath = Path::new(&group.pathname).strip_prefix(unescape(&mount.root)).ok()?;
            Some((unescape(mount.mount_point.to_str()?), beneath.to_owned()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(groups: &str, mounts: &str) -> Option<u64> {
        Membership::parse(groups, mounts).memory_limit()
    }

    fn hierarchy(files: &[(&str, &str)]) -> tempfile::TempDir {
        let top = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = top.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        top
    }

    #[test]
    fn the_tightest_v2_ancestor_decides() {
        let top = hierarchy(&[
            ("a/memory.max", "4096\n"),
            ("a/b/memory.max", "8192\n"),
            ("a/b/c/memory.max", "max\n"),
        ]);
        let mounts = format!("1 0 0:1 / {} rw shared:4 - cgroup2 none rw\n", top.path().display());
        assert_eq!(limit("0::/a/b/c\n", &mounts), Some(4096));
        assert_eq!(limit("0::/\n", &mounts), None);
    }

    #[test]
    fn joined_controllers_and_paths_with_spaces_are_found() {
        let own = Membership::parse(
            "3:cpu,cpuacct:/a b/c\n1:name=systemd:/d\n",
            r"1 0 0:1 /a\040b /my\040cgroups rw - cgroup cgroup rw,cpu,cpuacct",
        );
        assert_eq!(own.v1("cpu"), Some("/my cgroups/c".into()));
        assert_eq!((own.v1("memory"), own.v2()), (None, None));
    }

    #[test]
    fn a_container_sees_its_v1_group_at_the_mount_point() {
        let top = hierarchy(&[("memory.limit_in_bytes", "1024\n")]);
        let mounts = format!(
            "1 0 0:1 /docker/x /cpu rw - cgroup cgroup rw,cpu\n\
             2 0 0:2 /docker/x {} rw - cgroup cgroup rw,memory\n",
            top.path().display()
        );
        assert_eq!(limit("4:memory:/docker/x\n1:cpu:/docker/x\n0::/\n", &mounts), Some(1024));
    }
}
