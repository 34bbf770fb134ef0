//! The memory that this process's cgroup and those above it allow, under cgroup v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};

pub fn memory() -> Option<u64> {
    let text = |path| Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned());
    memory_under(&text("/proc/self/cgroup")?, &text("/proc/self/mountinfo")?)
}

fn memory_under(memberships: &str, mounts: &str) -> Option<u64> {
    let (top, group, file) = match locate(memberships, mounts, "cgroup", "memory") {
        Some((top, group)) => (top, group, "memory.limit_in_bytes"),
        None => locate(memberships, mounts, "cgroup2", "")
            .map(|(top, group)| (top, group, "memory.max"))?,
    };
    // "max", which means no limit, does not parse.
    let limit = |dir| fs::read_to_string(top.join(dir).join(file)).ok()?.trim().parse().ok();
    group.ancestors().filter_map(limit).min()
}

/// Where a controller's hierarchy is mounted, and our group's path from there. A container often
/// has only a part of the hierarchy mounted. Under v2 the list of controllers is empty.
fn locate(
    memberships: &str,
    mounts: &str,
    filesystem: &str,
    controller: &str,
) -> Option<(PathBuf, PathBuf)> {
    let names_it = |list: &str| list.split(',').any(|name| name == controller);
    let group = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        names_it(controllers).then_some(Path::new(path))
    })?;
    mounts.lines().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let mut source = source.split(' ');
        if source.next()? != filesystem || !(controller.is_empty() || names_it(source.nth(1)?)) {
            return None;
        }
        let mut paths = mount.split(' ').skip(3).map(|path| path.replace("\\040", " "));
        let (root, top) = (paths.next()?, paths.next()?);
        Some((top.into(), group.strip_prefix(root).ok()?.to_owned()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(memory_under("0::/a/b/c\n", &mounts), Some(4096));
        assert_eq!(memory_under("0::/\n", &mounts), None);
    }

    #[test]
    fn a_container_sees_its_v1_group_at_the_mount_point() {
        let top = hierarchy(&[("memory.limit_in_bytes", "1024\n")]);
        let mounts = format!(
            "1 0 0:1 /docker/x /cpu rw - cgroup cgroup rw,cpu\n\
             2 0 0:2 /docker/x {} rw - cgroup cgroup rw,memory\n",
            top.path().display()
        );
        assert_eq!(
            memory_under("4:memory:/docker/x\n1:cpu:/docker/x\n0::/\n", &mounts),
            Some(1024)
        );
    }
}
