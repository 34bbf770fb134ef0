//! The names that users and scripts see for states and reasons, and which states are final.

use mpictl_proto::v1::{Enforcement, JobState, NodeState, RankState, Reason, ShareState};

/// A state's name in tables and JSON, and whether anything can follow it.
pub trait State: Copy {
    fn name(self) -> &'static str;
    fn is_final(self) -> bool;
}

macro_rules! state {
    ($type:ident, $prefix:literal, $($last:ident)|+) => {
        impl State for $type {
            fn name(self) -> &'static str {
                self.as_str_name().trim_start_matches($prefix)
            }

            fn is_final(self) -> bool {
                matches!(self, $(Self::$last)|+)
            }
        }
    };
}

state!(JobState, "JOB_STATE_", Finished | ErrorFinished | Killed);
state!(ShareState, "SHARE_STATE_", Finished | ErrorFinished);
state!(RankState, "RANK_STATE_", Finished | ErrorFinished | Killed);
state!(NodeState, "NODE_STATE_", Lost);

/// A reason's name, such as `rank_exit`, or `None` for success. For a verdict that came from a peer,
/// use [`crate::verdict::reason_name`], which also handles reasons from later releases.
pub fn reason_name(reason: Reason) -> Option<String> {
    let name = reason.as_str_name().trim_start_matches("REASON_");
    (reason != Reason::None).then(|| name.to_ascii_lowercase())
}

pub fn enforcement_name(enforcement: Enforcement) -> &'static str {
    match enforcement {
        Enforcement::Polling => "polling",
        Enforcement::CgroupV1 => "cgroup-v1",
        Enforcement::CgroupV2 => "cgroup-v2",
    }
}
