//! Builds a rank's environment. Nothing in it comes from the shepherd's own.

use std::collections::BTreeMap;
use std::ffi::{CString, NulError, OsStr};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use mpictl_common::ids::{AttemptId, NodeName};
use mpictl_proto::v1 as pb;
use nix::unistd::{User, geteuid};

use crate::spawn::PMI_FD;
use crate::stager::layout::Layout;

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
// Wrapper scripts read these before MPI_Init, by the names that Hydra or Open MPI's launcher gives them.
const RANK: [&str; 4] = ["MPICTL_RANK", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"];
const SIZE: [&str; 3] = ["MPICTL_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"];
const LOCAL_RANK: [&str; 3] =
    ["MPICTL_LOCAL_RANK", "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"];
const LOCAL_SIZE: [&str; 3] =
    ["MPICTL_LOCAL_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"];
/// A rank's place among the node's ranks of all worlds. It is not the node's number.
const SLOT: &str = "OMPI_COMM_WORLD_NODE_RANK";

/// What the ranks of one world on one node have in common.
#[derive(Debug, Clone, Copy)]
pub struct LocalWorld<'a> {
    pub id: AttemptId,
    pub node: &'a NodeName,
    pub world: u32,
    pub size: u32,
    pub local_size: usize,
    /// This node's place among the world's nodes, which are in order of their lowest rank.
    pub node_rank: usize,
    pub nodes: usize,
    /// Where the ranks can meet rank 0. Only world 0 has that.
    pub leader: Option<&'a pb::Leader>,
    pub job_dir: &'a Path,
    /// How many of its restarts the job has spent.
    pub restarts_spent: u32,
}

/// The variables that all ranks of one program share.
pub struct Environment(BTreeMap<Vec<u8>, Vec<u8>>);

impl Environment {
    /// Merges the job's variables, the app's and ours. Later ones in that list win.
    pub fn new(spec: &pb::JobSpec, app: &pb::App, directory: &Path, local: LocalWorld<'_>) -> Self {
        let given = spec.env.iter().chain(&app.env);
        let mut env = Self(given.map(|each| (each.name.to_vec(), each.value.to_vec())).collect());
        // A name that goes through a symbolic link is kept, as the user's shell would keep it.
        if !env.get("PWD").is_some_and(|pwd| names_directory(pwd, directory)) {
            env.set("PWD", directory.as_os_str().as_bytes());
        }
        env.set("MPICTL_JOB", local.id.job.to_string());
        env.set("MPICTL_ATTEMPT", local.id.attempt.to_string());
        env.set("MPICTL_WORLD", local.world.to_string());
        SIZE.iter().for_each(|name| env.set(name, local.size.to_string()));
        LOCAL_SIZE.iter().for_each(|name| env.set(name, local.local_size.to_string()));
        env.set("MPICTL_NODE", local.node.as_str());
        env.set("PMI_FD", PMI_FD.to_string());
        env.set("MPICTL_NODE_RANK", local.node_rank.to_string());
        env.set("MPICTL_NODES", local.nodes.to_string());
        env.set("MPICTL_JOB_DIR", local.job_dir.as_os_str().as_bytes());
        if let Some(leader) = local.leader {
            env.set("MPICTL_LEADER_ADDR", leader.address.as_str());
            if leader.port != 0 {
                env.set("MPICTL_LEADER_PORT", leader.port.to_string());
            }
        }
        // Open MPI 4's own launcher refuses to start where this is set, so no value is made up.
        if let Some(size) = spec.universe_size {
            env.set("OMPI_UNIVERSE_SIZE", size.to_string());
        }
        if local.world > 0 {
            env.set("PMI_SPAWNED", "1");
        }
        let saved = spec.files.as_ref().and_then(|files| Layout(local.job_dir).checkpoints(files));
        if let Some(dir) = saved.as_deref().or(checkpoint_dir(spec)) {
            env.set("MPICTL_CHECKPOINT_DIR", dir.as_os_str().as_bytes());
        }
        // A spawned rank may inherit its parent's paths, which may be those of another node.
        if spec.files.is_some() {
            env.0.retain(|name, _| !name.starts_with(b"MPICTL_PATH_"));
        }
        RANK.iter().chain(&LOCAL_RANK).chain(&[SLOT]).for_each(|name| env.remove(name));
        env
    }

    /// Adds the variables of the provider's container and of its host. The host's give way to those
    /// that the user chose for `app`. Those that every program expects are added last.
    pub fn add_container(&mut self, container: &pb::Container, app: &pb::App) {
        let is_open = |name: &Bytes| !app.chosen_env.contains(name);
        for name in container.host_unset.iter().filter(|name| is_open(name)) {
            self.0.remove(&name[..]);
        }
        let of_host = container.host_env.iter().filter(|each| is_open(&each.name));
        self.0.extend(of_host.map(|each| (each.name.to_vec(), each.value.to_vec())));
        for pb::Variable { name, value } in &container.default_env {
            self.0.entry(name.to_vec()).or_insert_with(|| value.to_vec());
        }
        self.0.extend(container.env.iter().map(|each| (each.name.to_vec(), each.value.to_vec())));
        self.add_defaults();
    }

    pub fn search_path(&self) -> &[u8] {
        self.get("PATH").unwrap_or_default()
    }

    /// Returns the variables as `NAME=value` entries.
    pub fn entries(&self) -> Result<Vec<CString>, NulError> {
        self.0.iter().map(|(name, value)| CString::new([name, &b"="[..], value].concat())).collect()
    }

    fn add_defaults(&mut self) {
        self.set_default("PATH", DEFAULT_PATH);
        // The lookup may go to a directory server, so it is made only when needed.
        if (self.get("HOME").is_none() || self.get("USER").is_none())
            && let Ok(Some(user)) = User::from_uid(geteuid())
        {
            self.set_default("HOME", user.dir.as_os_str().as_bytes());
            self.set_default("USER", user.name);
        }
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name.as_bytes()).map(Vec::as_slice)
    }

    pub fn set(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name.as_bytes());
    }

    pub fn set_default(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        self.0.entry(name.into()).or_insert_with(|| value.into());
    }
}

/// Returns the entries that differ from one rank to the next. `gpus` holds those that name its GPUs.
pub fn of_rank(
    rank: u32,
    local_rank: usize,
    slot: usize,
    gpus: Vec<String>,
) -> Result<Vec<CString>, NulError> {
    let rank = RANK.map(|name| format!("{name}={rank}"));
    let local_rank = LOCAL_RANK.map(|name| format!("{name}={local_rank}"));
    rank.into_iter()
        .chain(local_rank)
        .chain([format!("{SLOT}={slot}")])
        .chain(gpus)
        .map(CString::new)
        .collect()
}

/// Returns the entries that tell a rank where the job's files are.
pub fn of_files(named: &[(Bytes, PathBuf)]) -> Result<Vec<CString>, NulError> {
    let entry = |(name, path): &(Bytes, PathBuf)| {
        CString::new([b"MPICTL_PATH_", &name[..], b"=", path.as_os_str().as_bytes()].concat())
    };
    named.iter().map(entry).collect()
}

/// Returns the name of a world's PMI key-value space. MPICH hashes it into its world id, so no two
/// worlds may share one.
pub fn kvs_name(id: AttemptId, world: u32) -> String {
    format!("mpictl-{}-{}-{world}", id.job, id.attempt)
}

pub fn checkpoint_dir(spec: &pb::JobSpec) -> Option<&Path> {
    path(&spec.restart.as_ref()?.checkpoint_dir)
}

/// Reads a path from a protocol message, where an empty path means none.
pub fn path(bytes: &[u8]) -> Option<&Path> {
    (!bytes.is_empty()).then(|| Path::new(OsStr::from_bytes(bytes)))
}

/// Whether `name` is an absolute path to `directory`.
fn names_directory(name: &[u8], directory: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    path(name).is_some_and(|name| name.is_absolute() && identity(name) == identity(directory))
}

#[cfg(test)]
mod tests {
    use mpictl_common::ids::JobId;

    use super::*;

    #[test]
    fn ours_win_over_the_programs_which_win_over_the_jobs() {
        let variables = |pairs: &[(&'static str, &'static str)]| {
            pairs.iter().map(|&(n, v)| pb::Variable { name: n.into(), value: v.into() }).collect()
        };
        let env = variables(&[("A", "job"), ("PMI_RANK", "9"), ("PMI_SIZE", "9"), ("PWD", "/")]);
        let spec = pb::JobSpec { env, ..Default::default() };
        let env = variables(&[("A", "app"), ("USER", "chosen")]);
        let app = pb::App { env, ..Default::default() };
        let (id, node) =
            (AttemptId { job: JobId::from_bits(1), attempt: 1 }, "n1".parse().unwrap());
        let local = LocalWorld {
            id,
            node: &node,
            world: 0,
            size: 4,
            local_size: 2,
            node_rank: 1,
            nodes: 2,
            leader: None,
            job_dir: Path::new("/job"),
            restarts_spent: 0,
        };
        let mut env = Environment::new(&spec, &app, Path::new("/usr"), local);
        env.add_container(&pb::Container::default(), &pb::App::default());
        let mut entries = env.entries().unwrap();
        entries.extend(of_rank(3, 1, 1, Vec::new()).unwrap());
        for expected in ["A=app", "PMI_RANK=3", "PMI_SIZE=4", "PWD=/usr", "MPI_LOCALRANKID=1"] {
            let name = expected.split_inclusive('=').next().unwrap();
            let found = entries.iter().map(|e| e.to_str().unwrap()).filter(|e| e.starts_with(name));
            assert_eq!(found.collect::<Vec<_>>(), [expected]);
        }
        assert_eq!(env.get("USER"), Some(&b"chosen"[..]));
        assert_eq!(env.search_path(), DEFAULT_PATH.as_bytes());
        assert_eq!(env.get("CARGO"), None);
    }
}
