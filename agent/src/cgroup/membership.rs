//! The cgroups that this process started in, and the memory that they allow.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub struct Membership {
    groups: String,
    mounts: String,
}

impl Membership {
    /// Read once, so that it is the same after the agent has moved into a leaf.
    pub fn own() -> &'static Self {
        static OWN: LazyLock<Membership> = LazyLock::new(|| {
            let text = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into();
            Membership { groups: text("/proc/self/cgroup"), mounts: text("/proc/self/mountinfo") }
        });
        &OWN
    }

    /// The tightest limit of our group and those above it.
    pub fn memory_limit(&self) -> Option<u64> {
        let ((top, group), file) = match self.locate("cgroup", "memory") {
            Some(found) => (found, "memory.limit_in_bytes"),
            None => (self.locate("cgroup2", "")?, "memory.max"),
        };
        // "max", which means no limit, does not parse.
        group.ancestors().filter_map(|dir| super::files::number(&top.join(dir), file)).min()
    }

    pub fn v1(&self, controller: &str) -> Option<PathBuf> {
        self.locate("cgroup", controller).map(|(top, group)| top.join(group))
    }

    pub fn v2(&self) -> Option<PathBuf> {
        self.locate("cgroup2", "").map(|(top, group)| top.join(group))
    }

    /// Where a controller's hierarchy is mounted, and our group's path from there. A container often
    /// has only a part of the hierarchy mounted. Under v2 the list of controllers is empty.
    fn locate(&self, filesystem: &str, controller: &str) -> Option<(PathBuf, PathBuf)> {
        let names_it = |list: &str| list.split(',').any(|name| name == controller);
        let group = self.groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            names_it(controllers).then_some(Path::new(path))
        })?;
        self.mounts.lines().find_map(|line| {
            let (mount, source) = line.split_once(" - ")?;
            let mut source = source.split(' ');
            if source.next()? != filesystem || !(controller.is_empty() || names_it(source.nth(1)?))
            {
                return None;
            }
            let mut paths = mount.split(' ').skip(3).map(|path| path.replace("\\040", " "));
            let (root, top) = (paths.next()?, paths.next()?);
            Some((top.into(), group.strip_prefix(root).ok()?.to_owned()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(groups: &str, mounts: &str) -> Option<u64> {
        Membership { groups: groups.into(), mounts: mounts.into() }.memory_limit()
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
