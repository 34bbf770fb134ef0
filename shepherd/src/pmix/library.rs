//! Which libpmix the sidecar loads, and in what environment. A server of another version than its
//! clients fails in odd ways, so both are taken from a process of the job that has the library mapped.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::process_tree;

const CHOICE: &str = "MPICTL_PMIX_LIBRARY";
/// For ranks whose PMIx is linked statically, or lies in a container.
const SYSTEM: &str = "libpmix.so.2";
/// How the names begin of the variables that help to load and set up the library.
const PASSED_ON: [&str; 7] = [
    CHOICE,
    "HOME",
    "LD_LIBRARY_PATH",
    "HWLOC_",
    "PMIX_MCA_",
    "PMIX_INSTALL_PREFIX",
    "PMIX_PREFIX",
];

pub struct Library {
    /// A path, or a name for the dynamic loader.
    pub name: OsString,
    pub env: Vec<(OsString, OsString)>,
}

impl Library {
    pub fn of_job(ranks: &[u32]) -> Self {
        let user = |pid: u32| Some((pid, mapped_in(&fs::read(format!("/proc/{pid}/maps")).ok()?)?));
        let below =
            || process_tree::descendants(std::process::id()).iter().find_map(|it| user(it.pid));
        let (pid, mapped) = ranks.iter().copied().find_map(user).or_else(below).unzip();
        let environ =
            pid.iter().chain(ranks).find_map(|pid| fs::read(format!("/proc/{pid}/environ")).ok());
        let env = passed_on(&environ.unwrap_or_default());
        let chosen = env.iter().find(|(name, value)| name == CHOICE && !value.is_empty());
        let name = chosen
            .map(|(_, value)| value.clone())
            .or(mapped.filter(|path| Path::new(path).exists()));
        Self { name: name.unwrap_or_else(|| SYSTEM.into()), env }
    }
}

/// Python wheels put a hash in the library's name.
fn mapped_in(maps: &[u8]) -> Option<OsString> {
    maps.split(|byte| *byte == b'\n').find_map(|line| {
        let path = Path::new(OsStr::from_bytes(&line[memchr::memchr(b'/', line)?..]));
        let rest = path.file_name()?.as_bytes().strip_prefix(b"libpmix")?;
        (rest.starts_with(b".so") || rest.starts_with(b"-")).then(|| path.into())
    })
}

fn passed_on(environ: &[u8]) -> Vec<(OsString, OsString)> {
    let wanted = |entry: &&[u8]| PASSED_ON.iter().any(|start| entry.starts_with(start.as_bytes()));
    let split = |entry: &[u8]| {
        let (name, value) = entry.split_at(memchr::memchr(b'=', entry)?);
        Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
    };
    environ.split(|byte| *byte == 0).filter(wanted).filter_map(split).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_told_from_its_plugins() {
        let maps = b"1-2 r--p 0 00:00 0 [heap]\n3-4 r--p 0 08:01 7 /lib/libpmix_mca_common.so.1\n\
                     5-6 r--p 0 08:01 8   /my libs/libpmix.so.2.6.2\n";
        assert_eq!(mapped_in(maps).unwrap(), "/my libs/libpmix.so.2.6.2");
        assert_eq!(mapped_in(&maps[..70]), None);
    }

    #[test]
    fn a_ranks_identity_is_not_passed_on() {
        let env = passed_on(b"PMIX_RANK=1\0LD_LIBRARY_PATH=/a=b\0LD_PRELOAD=x\0HOME\0");
        assert_eq!(env, [("LD_LIBRARY_PATH".into(), "/a=b".into())]);
    }
}
