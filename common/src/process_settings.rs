//! Carries the submitter's umask and soft limits to the ranks, as a shell would hand them to a child.

use mpictl_proto::v1 as pb;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};

/// The limits that Linux enforces, with their names on the wire.
const RESOURCES: [(&str, Resource); 14] = [
    ("as", Resource::RLIMIT_AS),
    ("core", Resource::RLIMIT_CORE),
    ("cpu", Resource::RLIMIT_CPU),
    ("data", Resource::RLIMIT_DATA),
    ("fsize", Resource::RLIMIT_FSIZE),
    ("memlock", Resource::RLIMIT_MEMLOCK),
    ("msgqueue", Resource::RLIMIT_MSGQUEUE),
    ("nice", Resource::RLIMIT_NICE),
    ("nofile", Resource::RLIMIT_NOFILE),
    ("nproc", Resource::RLIMIT_NPROC),
    ("rtprio", Resource::RLIMIT_RTPRIO),
    ("rttime", Resource::RLIMIT_RTTIME),
    ("sigpending", Resource::RLIMIT_SIGPENDING),
    ("stack", Resource::RLIMIT_STACK),
];

/// One limit of a process, in the form that `setrlimit` takes.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub resource: Resource,
    pub soft: u64,
    pub hard: u64,
}

/// Reads this process's settings. Call it before any limit is raised, and while no other thread makes
/// files, since the umask can be read only by changing it.
pub fn own() -> pb::ProcessSettings {
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    let soft_limit = |(name, resource): (&str, Resource)| {
        let (soft, hard) = getrlimit(resource).ok()?;
        // RDMA needs much locked memory, and login hosts allow little. So a user who has all that
        // this host allows gets all that the node allows.
        let has_most = resource == Resource::RLIMIT_MEMLOCK && soft == hard;
        Some(pb::SoftLimit { name: name.into(), value: if has_most { u64::MAX } else { soft } })
    };
    let soft_limits = RESOURCES.into_iter().filter_map(soft_limit).collect();
    pb::ProcessSettings { umask: mask.bits(), soft_limits }
}

/// Returns the submitter's soft limits, each cut to this process's hard limit.
pub fn limits_here(submitter: &pb::ProcessSettings) -> impl Iterator<Item = Limit> {
    RESOURCES.into_iter().filter_map(|(name, resource)| {
        let wanted = submitter.soft_limits.iter().find(|limit| limit.name == name)?;
        let (_, hard) = getrlimit(resource).ok()?;
        Some(Limit { resource, soft: wanted.value.min(hard), hard })
    })
}
