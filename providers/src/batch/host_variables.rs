//! Picks the variables of an agent that belong to its host, so that its ranks get them too.
//!
//! Under every launcher these are the ones in [`OF_THE_HOST`]. srun also passes on its own
//! environment unchanged, so there the agent can tell what a task prolog or a plug-in did to it. For
//! that, `run` sends digests of its variables along. Other launchers start a shell, whose `PATH` and
//! other settings must not replace the user's.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use mpictl_proto::v1::{Container, Variable};

use crate::matches_any;

/// The variable that carries [`digests`] to the agents.
pub const DIGESTS: &str = "MPICTL_SUBMITTER_DIGESTS";
/// With more bytes of digests, none is sent, and only [`OF_THE_HOST`] reaches the ranks. The kernel
/// allows a variable 128 KiB.
const MAX_DIGESTS_BYTES: usize = 100 << 10;

/// The variables that batch systems set for each host. In these lists, a final `*` matches any ending.
const OF_THE_HOST: &[&str] = &[
    "TMPDIR",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "CUDA_MPS_*",
    "SLINGSHOT_*",
    "SLURMD_NODENAME",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_TMPDIR",
    "SLURM_TOPOLOGY_*",
    "SGE_BINDING",
    "SGE_HGR_*",
];

/// The other variables that describe the agents' own step and process, and would mislead the ranks.
/// mpictl's own may include a token.
const OF_THE_AGENT: &[&str] =
    &["MPICTL_*", "SLURM_*", "SLURMD_*", "SRUN_*", "PMI_*", "PMIX_*", "PWD"];

/// Describes an environment as `NAME=DIGEST,NAME=DIGEST`.
pub fn digests(variables: impl IntoIterator<Item = (OsString, OsString)>) -> String {
    let entries = variables
        .into_iter()
        .filter_map(|(name, value)| Some(format!("{}={}", comparable(&name)?, digest(&value))));
    let all = entries.collect::<Vec<_>>().join(",");
    if all.len() > MAX_DIGESTS_BYTES { String::new() } else { all }
}

/// Takes an agent's environment, and returns what it changes in that of the ranks.
pub fn for_ranks(own: impl IntoIterator<Item = (OsString, OsString)>) -> Container {
    let own: BTreeMap<_, _> = own.into_iter().collect();
    let digests = own.get(OsStr::new(DIGESTS)).and_then(|it| it.to_str()).unwrap_or_default();
    let sent: HashMap<_, _> = digests.split(',').filter_map(|it| it.split_once('=')).collect();
    let was_changed = |name, value| {
        let differs = |name| sent.get(name).is_none_or(|sent| *sent != digest(value));
        !sent.is_empty() && comparable(name).is_some_and(differs)
    };
    let of_host = own.iter().filter(|(name, value)| {
        matches_any(name.as_bytes(), OF_THE_HOST) || was_changed(name, value)
    });
    let variable = |(name, value): (&OsString, &OsString)| Variable {
        name: name.clone().into_vec().into(),
        value: value.clone().into_vec().into(),
    };
    let removed = sent.keys().filter(|name| !own.contains_key(OsStr::new(name)));
    Container {
        host_env: of_host.map(variable).collect(),
        host_unset: removed.map(|name| name.to_string().into()).collect(),
        ..Container::default()
    }
}

/// Returns the name as text, if a change of this variable is to reach the ranks.
fn comparable(name: &OsStr) -> Option<&str> {
    let is_wanted =
        matches_any(name.as_bytes(), OF_THE_HOST) || !matches_any(name.as_bytes(), OF_THE_AGENT);
    name.to_str().filter(|text| is_wanted && !text.contains([',', '=']))
}

/// Hashes a value. The hosts' build of mpictl may be another, so the function must never change.
fn digest(value: &OsStr) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, value.as_bytes());
    hash.as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(text: &str) -> Vec<(OsString, OsString)> {
        let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn changes(own: &str) -> String {
        let Container { host_env, host_unset, .. } = for_ranks(variables(own));
        let set = host_env.iter().map(|it| format!("{} ", it.name.escape_ascii()));
        set.chain(host_unset.iter().map(|name| format!("-{} ", name.escape_ascii()))).collect()
    }

    #[test]
    fn only_what_belongs_to_the_host_is_passed_on() {
        let own = "SAME=1 CHANGED=2 NEW=3 SLINGSHOT_VNIS=4 SLURM_NTASKS=5 MPICTL_TOKEN=6";
        assert_eq!(changes(own), "SLINGSHOT_VNIS ");
        let sent = digests(variables("SAME=1 CHANGED=1 GONE=1 SLINGSHOT_VNIS=4 SLURM_GPUS=8"));
        assert_eq!(
            changes(&format!("{own} {DIGESTS}={sent}")),
            "CHANGED NEW SLINGSHOT_VNIS -GONE "
        );
        assert_eq!(digests((0..9000).map(|it| (it.to_string().into(), "".into()))), "");
    }

    #[test]
    fn the_docs_list_every_pattern() {
        let docs = include_str!("../../../docs/batch.md");
        for pattern in [OF_THE_HOST, OF_THE_AGENT].concat() {
            assert!(docs.contains(&format!("`{pattern}`")), "{pattern}");
        }
    }
}
