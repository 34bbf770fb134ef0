//! Agents that share no file system with the submitter: each has a mount namespace in which an
//! empty tmpfs of 4 MiB covers the working directory.

use super::{Cluster, Invocation, Sandbox, root, skip};

/// Hides the working directory, and then runs the rest of the command line.
const HIDE_WORKING_DIR: &str = r#"mount -t tmpfs -o size=4m tmpfs "$PWD" && cd / && exec "$@""#;

impl<'a> Cluster<'a> {
    /// Starts a cluster of such agents, n1 to n`count`. Skips the test and returns `None` where
    /// nothing can be mounted.
    pub fn with_isolated_agents(sandbox: &'a Sandbox, count: usize) -> Option<Self> {
        let mut cluster = Self::with_agents(sandbox, 0);
        for name in (1..=count).map(|number| format!("n{number}")) {
            let agent = cluster.isolated_agent(sandbox, &name)?.start_resident();
            cluster.adopt(&name, agent);
        }
        Some(cluster)
    }

    /// Builds the command for one such agent, and does not start it.
    pub fn isolated_agent(&self, sandbox: &'a Sandbox, name: &str) -> Option<Invocation<'a>> {
        root()?;
        let trial = sandbox.command("unshare --mount true").finish();
        if trial.code != 0 {
            skip(&format!("it needs mount namespaces: {}", trial.stderr.trim()));
            return None;
        }
        let agent = self.agent(&sandbox.client(), name, &self.token("")).arg("--name").arg(name);
        Some(agent.under(&["unshare", "--mount", "sh", "-c", HIDE_WORKING_DIR, "sh"]))
    }
}
