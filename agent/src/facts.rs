//! What a node tells the coordinator about itself. Gathering it reads a few small files and asks no
//! name server, since `mpictl run` pays for it on every launch.

use std::fs::File;
use std::io::{BufRead, BufReader};

use mpictl_common::ids::NodeName;
use mpictl_proto::v1::NodeFacts;
use nix::unistd::{Uid, User};

use crate::cgroup::Membership;
use crate::{AgentError, Config};

/// All but the address, which each link fills in, `enforcement` and `only_user`.
pub fn gather(config: &Config) -> NodeFacts {
    NodeFacts {
        host: config.host.clone().unwrap_or_else(host),
        arch: std::env::consts::ARCH.to_owned(),
        cpu_model: cpu_model().unwrap_or_default(),
        cores: config.cores.unwrap_or_else(cores),
        memory_bytes: config.memory.map_or_else(memory_bytes, |size| size.0),
        gpus: config.gpus,
        attributes: config.attributes.clone().into_iter().collect(),
        allow_root: config.allow_root,
        capabilities: Some(mpictl_common::capability::own()),
        ..NodeFacts::default()
    }
}

/// The name of an agent that was given none.
pub fn default_name() -> Result<NodeName, AgentError> {
    host().parse().map_err(AgentError::HostName)
}

/// The one user whose jobs an unprivileged agent can run. This may wait on a directory service.
pub fn only_user() -> Option<String> {
    let uid = Uid::effective();
    let name = || User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
    (!uid.is_root()).then(name)
}

fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The standard library takes the lesser of the affinity mask and the cgroup's quota, v1 or v2.
fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

/// The kernel writes the file as it is read, so stopping at the first CPU keeps this cheap.
fn cpu_model() -> Option<String> {
    let lines = BufReader::with_capacity(512, File::open("/proc/cpuinfo").ok()?).lines();
    let model =
        |line: String| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim().to_owned());
    lines.map_while(Result::ok).take_while(|line| !line.is_empty()).find_map(model)
}

fn memory_bytes() -> u64 {
    let installed = nix::sys::sysinfo::sysinfo().map_or(0, |system| system.ram_total());
    Membership::own().memory_limit().map_or(installed, |limit| limit.min(installed))
}

#[cfg(test)]
mod tests {
    use mpictl_common::units::Size;

    use super::*;

    #[test]
    fn what_is_configured_replaces_what_is_found() {
        let found = gather(&Config::default());
        assert!(found.cores >= 1 && found.memory_bytes >= 1 << 20, "{found:?}");
        let config = Config { cores: Some(999), memory: Some(Size(5)), ..Config::default() };
        assert_eq!(gather(&config), NodeFacts { cores: 999, memory_bytes: 5, ..found });
    }
}
