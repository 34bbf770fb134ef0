//! What an agent must be told about the container that it was started in.

use mpictl_proto::v1::Variable;

/// Facts that hold for every agent in a provider's container, whoever started it. The default
/// describes an ordinary host.
#[derive(Debug, Default, PartialEq)]
pub struct AgentHost {
    /// The home directory is not the user's own, so no cache may be kept there.
    pub home_is_shared: bool,
    /// The container's own storage credentials, which replace the submitter's for staging.
    pub staging_env: Vec<Variable>,
}
