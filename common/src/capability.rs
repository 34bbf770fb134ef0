//! Keeps mixed versions safe. A capability is a named feature that a job can need.
//!
//! Protobuf drops fields that a peer does not know, so an older peer would ignore a newer option in
//! silence. To prevent that, a job's specification lists the capabilities that it needs. A
//! coordinator refuses a job that needs one it does not know, and places a job only on agents that
//! stated them all.

use mpictl_proto::v1 as pb;

use crate::files;

/// A feature that a job can need of its coordinator, and most often of its agents too.
#[derive(Debug)]
pub struct Capability {
    /// The name on the wire. It never changes.
    pub name: &'static str,
    /// The protocol version that introduced it.
    pub since: u32,
    is_used_by: fn(&pb::JobSpec) -> bool,
}

/// The agent serves `mpictl exec`. No job needs it.
pub const EXEC: Capability = Capability { name: "exec", since: 2, is_used_by: |_| false };

/// The agent deals GPUs to spawned ranks. No job needs it until it spawns.
pub const SPAWN_GPUS: Capability =
    Capability { name: "spawn-gpus", since: 2, is_used_by: |_| false };

/// The capabilities that only a job's coordinator needs.
pub const OF_COORDINATOR: &[Capability] = &[
    Capability {
        name: "after",
        since: 2,
        is_used_by: |spec| spec.queueing.iter().any(|it| !it.after.is_empty()),
    },
    Capability {
        name: "array",
        since: 2,
        is_used_by: |spec| spec.queueing.iter().any(|it| it.array.is_some()),
    },
    Capability {
        name: "priority",
        since: 2,
        is_used_by: |spec| spec.queueing.iter().any(|it| it.priority != 0),
    },
];

/// The capabilities that all of a job's peers need. Add a row here or above for each new field of
/// `JobSpec` that a peer must not ignore, and name it after its option.
pub const ALL: &[Capability] = &[
    Capability {
        name: "checkpoint-uri",
        since: 2,
        is_used_by: |spec| spec.files.iter().any(|files| !files.checkpoints.is_empty()),
    },
    Capability {
        name: "elastic-nodes",
        since: 2,
        is_used_by: |spec| spec.layout.iter().any(|layout| layout.min_nodes.is_some()),
    },
    EXEC,
    Capability { name: "files", since: 1, is_used_by: |spec| spec.files.is_some() },
    Capability {
        name: "gpus-per-rank",
        since: 1,
        is_used_by: |spec| spec.limits.is_some_and(|limits| limits.gpus > 0),
    },
    Capability { name: "log-dir", since: 1, is_used_by: |spec| !spec.log_dir.is_empty() },
    Capability { name: "map-by", since: 2, is_used_by: crate::cpu_map::is_asked_for },
    Capability { name: "on-disconnect", since: 2, is_used_by: |spec| spec.detach_on_disconnect },
    Capability { name: "on-rank-failure", since: 2, is_used_by: |spec| spec.min_ranks.is_some() },
    Capability { name: "pty", since: 2, is_used_by: |spec| spec.pty.is_some() },
    Capability { name: "s3", since: 2, is_used_by: |spec| files::uris(spec).any(is_s3) },
    SPAWN_GPUS,
    Capability {
        name: "stacks-on-timeout",
        since: 1,
        is_used_by: |spec| spec.timing.is_some_and(|timing| timing.stacks_on_timeout),
    },
    Capability {
        name: "stage-cut",
        since: 2,
        is_used_by: |spec| files::entries(spec).any(|entry| entry.piece.is_some()),
    },
    Capability {
        name: "stage-out-on",
        since: 2,
        is_used_by: |spec| spec.files.iter().any(|files| files.always_stage_out),
    },
    Capability {
        name: "stall-timeout",
        since: 2,
        is_used_by: |spec| spec.timing.is_some_and(|timing| timing.stall_timeout_ms.is_some()),
    },
    Capability {
        name: "stdout-pty",
        since: 2,
        is_used_by: |spec| spec.stdout() == pb::StdoutChoice::Pty,
    },
    Capability { name: "torch", since: 2, is_used_by: |spec| spec.torch },
];

/// The last protocol version whose peers do not state their capabilities.
const LAST_UNSTATED_VERSION: u32 = 1;

/// What this release states to its peers.
pub fn own() -> pb::Capabilities {
    pb::Capabilities { names: known().map(|it| it.name.to_owned()).collect() }
}

/// Finds a capability by its name on the wire.
pub fn named(name: &str) -> Option<&'static Capability> {
    known().find(|it| it.name == name)
}

/// The capabilities that a job's options use.
pub fn used_by(spec: &pb::JobSpec) -> impl Iterator<Item = &'static Capability> {
    known().filter(|it| (it.is_used_by)(spec))
}

/// Those of them that the job's agents must have.
pub fn used_on_nodes_by(spec: &pb::JobSpec) -> impl Iterator<Item = &'static Capability> {
    ALL.iter().filter(|it| (it.is_used_by)(spec))
}

fn known() -> impl Iterator<Item = &'static Capability> {
    ALL.iter().chain(OF_COORDINATOR)
}

fn is_s3(uri: &str) -> bool {
    let scheme = uri.split_once(":/").map_or("", |(scheme, _)| scheme);
    ["s3", "s3a"].iter().any(|known| known.eq_ignore_ascii_case(scheme))
}

impl Capability {
    /// Whether a peer has this capability. A peer that stated nothing has those of protocol 1.
    pub fn is_in(&self, stated: Option<&pb::Capabilities>) -> bool {
        match stated {
            Some(stated) => stated.names.iter().any(|name| name == self.name),
            None => self.since <= LAST_UNSTATED_VERSION,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_states_nothing_has_only_the_first_protocols_capabilities() {
        let newer = Capability { name: "newer", since: 2, is_used_by: |_| true };
        assert!(named("files").unwrap().is_in(None));
        assert!(!newer.is_in(None));
        assert!(newer.is_in(Some(&pb::Capabilities { names: vec!["newer".into()] })));
        assert!(!named("files").unwrap().is_in(Some(&pb::Capabilities::default())));
    }

    #[test]
    fn this_release_has_every_capability_that_it_knows() {
        for capability in known() {
            assert!(capability.is_in(Some(&own())));
            assert!(capability.since <= mpictl_proto::PROTOCOL_VERSION);
        }
    }
}
