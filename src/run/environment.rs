//! Builds the environment that ranks are given. It is the submitter's, without the variables that
//! would mislead the ranks, and with the user's `--env` assignments on top.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use bytes::Bytes;
use mpictl_proto::v1::Variable;
use mpictl_providers::matches_any;

/// The variables that are never forwarded: an outer launcher's, and mpictl's own, which may include
/// a token. In these lists, a final `*` matches any ending.
const LAUNCHER_VARIABLES: &[&str] = &[
    "MPICTL_*",
    "PMI_*",
    "PMIX_*",
    "HYDRA_*",
    "HYDI_*",
    "MPI_LOCAL*",
    "OMPI_COMM_WORLD_*",
    "OMPI_UNIVERSE_SIZE",
    "OMPI_MCA_orte_hnp_uri",
    "MPIR_CVAR_CH3_INTERFACE_HOSTNAME",
];

/// The exceptions to [`LAUNCHER_VARIABLES`]: settings of the PMIx library, which a user chooses and
/// no launcher sets.
const LIBRARY_SETTINGS: &[&str] = &["PMIX_MCA_*", "MPICTL_PMIX_LIBRARY"];

/// The variables that are true only on the submitting host, and so are not forwarded to others.
const HOST_BOUND_VARIABLES: &[&str] = &[
    "HOSTNAME",
    "HOST",
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "DBUS_SESSION_BUS_ADDRESS",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_*",
    "SSH_AUTH_SOCK",
    "SSH_AGENT_PID",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
    "TMUX",
    "TMUX_PANE",
    "STY",
    "NOTIFY_SOCKET",
    "SLURMD_NODENAME",
    "SLURM_NODEID",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_GTIDS",
    "SLURM_TASK_PID",
    "SLURM_CPUS_ON_NODE",
];

/// The variables that describe the submitter's files, account and devices, and so are not forwarded to
/// ranks that run in an image of their own.
const IMAGE_BOUND_VARIABLES: &[&str] = &[
    "PATH",
    "LD_*",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TMPDIR",
    "XDG_*",
    "LANG",
    "LC_*",
    "PYTHONPATH",
    "PYTHONHOME",
    "VIRTUAL_ENV",
    "CONDA_*",
    "JAVA_HOME",
    "OPAL_PREFIX",
    "I_MPI_ROOT",
    "FI_PROVIDER_PATH",
    "MPICTL_PMIX_LIBRARY",
    "KUBECONFIG",
    "KUBERNETES_*",
    "NVIDIA_*",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
];

/// Where ranks run, as seen from their submitter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    ThisHost,
    OtherHosts,
    /// In containers that have the files of an image, and none of the submitter's.
    Image,
}

impl Destination {
    /// Returns whether the submitter's value of a variable is true there too.
    pub fn shares(self, name: &[u8]) -> bool {
        let bound: &[_] = match self {
            Self::ThisHost => &[],
            Self::OtherHosts => &[HOST_BOUND_VARIABLES],
            Self::Image => &[HOST_BOUND_VARIABLES, IMAGE_BOUND_VARIABLES],
        };
        !bound.iter().any(|patterns| matches_any(name, patterns))
    }
}

/// A variable that the user sets for the ranks, as with `--env NAME=VALUE`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Assignment {
    name: Vec<u8>,
    value: Vec<u8>,
}

impl Assignment {
    pub fn new(name: OsString, value: OsString) -> Self {
        Self { name: name.into_vec(), value: value.into_vec() }
    }

    pub fn to_pair(&self) -> (OsString, OsString) {
        (OsString::from_vec(self.name.clone()), OsString::from_vec(self.value.clone()))
    }

    pub fn name(&self) -> Bytes {
        self.name.clone().into()
    }

    /// Parses `NAME=VALUE`. The value may hold any bytes, including `=`.
    pub fn parse(text: OsString) -> Result<Self, &'static str> {
        let text = text.into_vec();
        match text.iter().position(|byte| *byte == b'=') {
            Some(at @ 1..) => Ok(Self { name: text[..at].into(), value: text[at + 1..].into() }),
            _ => Err("write NAME=VALUE"),
        }
    }
}

/// Returns the ranks' environment, sorted by name. An assignment overrides an inherited variable and
/// any earlier assignment.
pub fn for_ranks(
    inherited: impl IntoIterator<Item = (OsString, OsString)>,
    destination: Destination,
    assignments: &[Assignment],
) -> Vec<Variable> {
    let forwarded = |name: &[u8]| {
        let launcher =
            matches_any(name, LAUNCHER_VARIABLES) && !matches_any(name, LIBRARY_SETTINGS);
        !launcher && !name.contains(&b'=') && destination.shares(name)
    };
    let variables: BTreeMap<_, _> = inherited
        .into_iter()
        .map(|(name, value)| (name.into_vec(), value.into_vec()))
        .filter(|(name, value)| forwarded(name) && !leads_to_outer_job(name, value))
        .chain(
            assignments
                .iter()
                .map(|assignment| (assignment.name.clone(), assignment.value.clone())),
        )
        .collect();
    let variable =
        |(name, value): (Vec<u8>, Vec<u8>)| Variable { name: name.into(), value: value.into() };
    variables.into_iter().map(variable).collect()
}

/// Sets a variable in what [`for_ranks`] returned, unless the user has set it.
pub fn set_default(variables: &mut Vec<Variable>, name: &'static str, value: String) {
    if let Err(at) = variables.binary_search_by_key(&name.as_bytes(), |it| &it.name[..]) {
        variables.insert(at, Variable { name: name.into(), value: value.into() });
    }
}

/// Returns whether this is the address that JAX was given for the job of which we are a rank.
fn leads_to_outer_job(name: &[u8], value: &[u8]) -> bool {
    let is_its_port = |port: String| value.ends_with(format!(":{port}").as_bytes());
    name == b"JAX_COORDINATOR_ADDRESS" && std::env::var("MPICTL_LEADER_PORT").is_ok_and(is_its_port)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(destination: Destination) -> Vec<String> {
        let all =
            ["DISPLAY", "HOSTS", "MPICTL_TOKEN", "PATH", "PMIX_MCA_gds", "PMIX_RANK", "PMI_FD"];
        let variables = for_ranks(all.map(|name| (name.into(), "x".into())), destination, &[]);
        variables.iter().map(|variable| variable.name.escape_ascii().to_string()).collect()
    }

    #[test]
    fn launcher_variables_never_travel_and_host_ones_stay_on_the_host() {
        assert_eq!(names(Destination::ThisHost), ["DISPLAY", "HOSTS", "PATH", "PMIX_MCA_gds"]);
        assert_eq!(names(Destination::OtherHosts), ["HOSTS", "PATH", "PMIX_MCA_gds"]);
        assert_eq!(names(Destination::Image), ["HOSTS", "PMIX_MCA_gds"]);
    }

    #[test]
    fn an_assignment_wins_and_keeps_its_bytes() {
        let assignment = Assignment::parse(OsString::from_vec(b"A=b=\xff\n".into())).unwrap();
        let variables =
            for_ranks([("A".into(), "old".into())], Destination::ThisHost, &[assignment]);
        assert_eq!(variables, [Variable { name: "A".into(), value: b"b=\xff\n"[..].into() }]);
        assert!(Assignment::parse("A".into()).is_err() && Assignment::parse("=b".into()).is_err());
    }

    #[test]
    fn the_docs_list_every_pattern() {
        let docs = include_str!("../../docs/commands.md");
        for pattern in
            [LAUNCHER_VARIABLES, LIBRARY_SETTINGS, HOST_BOUND_VARIABLES, IMAGE_BOUND_VARIABLES]
                .concat()
        {
            assert!(docs.contains(&format!("`{pattern}`")), "{pattern}");
        }
    }
}
