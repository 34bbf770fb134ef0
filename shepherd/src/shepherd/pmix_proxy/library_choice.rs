//! Chooses which libpmix the sidecar loads, and in what environment. A server of another version
//! than its clients fails in odd ways, so both are taken from a process of the job that has the
//! library mapped.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::memory_maps::{MappedFile, mapped_files};
use crate::process_tree::{self, environment_of};

/// The variable with which the user names a library.
const LIBRARY_VARIABLE: &str = "MPICTL_PMIX_LIBRARY";
/// The library that is used when the ranks' own is linked statically, or lies in a container.
const SYSTEM_LIBRARY: &str = "libpmix.so.2";
/// The plugin of Open MPI 4 that holds the whole of PMIx, unless it was built with an external one.
const BUNDLED_LIBRARY: &str = "mca_pmix_pmix3x.so";
/// The library that shows Open MPI to be 4.1. The PMIx in 4.0 is too old to be the server.
const OPEN_MPI_4_1: &str = "libopen-pal.so.40.30.";
/// The prefixes of the variables that help to load and set up the library.
const PASSED_ON: [&str; 7] = [
    LIBRARY_VARIABLE,
    "HOME",
    "LD_LIBRARY_PATH",
    "HWLOC_",
    "PMIX_MCA_",
    "PMIX_INSTALL_PREFIX",
    "PMIX_PREFIX",
];

pub struct LibraryChoice {
    /// A path, or a name for the dynamic loader.
    pub name: OsString,
    pub env: Vec<(OsString, OsString)>,
}

impl LibraryChoice {
    /// Chooses by looking at these pids of ranks, and then at their descendants.
    pub fn of_job(ranks: &[u32]) -> Self {
        let user = |pid: u32| Some((pid, find_libpmix(mapped_files(pid))?));
        let below =
            || process_tree::descendants(std::process::id()).iter().find_map(|it| user(it.pid));
        let (pid, mapped) = ranks.iter().copied().find_map(user).or_else(below).unzip();
        let environment = pid.iter().chain(ranks).find_map(|pid| environment_of(*pid));
        let env = passed_on(environment.unwrap_or_default());
        let chosen = env.iter().find(|(name, value)| name == LIBRARY_VARIABLE && !value.is_empty());
        let name = chosen
            .map(|(_, value)| value.clone())
            .or(mapped.filter(|path| Path::new(path).exists()));
        Self { name: name.unwrap_or_else(|| SYSTEM_LIBRARY.into()), env }
    }
}

/// Returns the path of the PMIx library among these files.
fn find_libpmix(files: Vec<MappedFile>) -> Option<OsString> {
    let named = |start: &str| {
        let has_start = |name: &OsStr| name.as_bytes().starts_with(start.as_bytes());
        files.iter().find(|file| file.path.file_name().is_some_and(has_start))
    };
    let bundled = || named(OPEN_MPI_4_1).and(named(BUNDLED_LIBRARY));
    // Python wheels put a hash in the name.
    let found = named("libpmix.so").or_else(|| named("libpmix-")).or_else(bundled);
    found.map(|file| file.path.clone().into())
}

/// Keeps the variables that the sidecar inherits from a rank.
fn passed_on(environment: HashMap<OsString, OsString>) -> Vec<(OsString, OsString)> {
    let wanted =
        |name: &OsStr| PASSED_ON.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()));
    environment.into_iter().filter(|(name, _)| wanted(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_told_from_its_plugins() {
        let mapped_in = |maps| find_libpmix(crate::memory_maps::parse(maps));
        let maps: &[u8] =
            b"1-2 r--p 0 00:00 0 [heap]\n3-4 r--p 0 08:01 7 /lib/libpmix_mca_common.so.1\n\
                     5-6 r--p 0 08:01 8   /my libs/libpmix.so.2.6.2\n";
        assert_eq!(mapped_in(maps).unwrap(), "/my libs/libpmix.so.2.6.2");
        assert_eq!(mapped_in(&maps[..70]), None);
    }

    #[test]
    fn a_ranks_identity_is_not_passed_on() {
        let all = [("PMIX_RANK", "1"), ("LD_LIBRARY_PATH", "/a=b"), ("LD_PRELOAD", "x")];
        let env = passed_on(all.map(|(name, value)| (name.into(), value.into())).into());
        assert_eq!(env, [("LD_LIBRARY_PATH".into(), "/a=b".into())]);
    }
}
