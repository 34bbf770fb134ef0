//! Recognises a YARN container from its environment.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use mpictl_proto::v1::Variable;

use crate::AgentHost;

/// A NodeManager sets these for a container, where the submitter's values would be wrong.
const CREDENTIALS: [&str; 3] =
    ["HADOOP_CONF_DIR", "HADOOP_TOKEN_FILE_LOCATION", "HADOOP_USER_NAME"];

/// Describes the container that `variable` shows. Returns `None` outside a YARN container.
pub fn detect(variable: impl Fn(&str) -> Option<OsString>) -> Option<AgentHost> {
    variable("CONTAINER_ID").filter(|id| id.as_bytes().starts_with(b"container_"))?;
    let own = |name: &'static str| {
        Some(Variable { name: name.into(), value: variable(name)?.into_vec().into() })
    };
    let staging_env = CREDENTIALS.into_iter().filter_map(own).collect();
    Some(AgentHost { home_is_shared: true, staging_env })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_yarn_container_gives_its_credentials_and_has_no_home() {
        let within = |id: &'static str| {
            detect(|name| match name {
                "CONTAINER_ID" => Some(id.into()),
                "HADOOP_USER_NAME" | "HADOOP_HOME" => Some("ada".into()),
                _ => None,
            })
        };
        let user = Variable { name: "HADOOP_USER_NAME".into(), value: "ada".into() };
        let expected = AgentHost { home_is_shared: true, staging_env: vec![user] };
        assert_eq!(within("container_1_0001_01_000002"), Some(expected));
        assert_eq!(within("my-toolbox"), None);
    }
}
