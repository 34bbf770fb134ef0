//! A file system that a test can fill: a tmpfs at `disk` in the working directory, in a mount
//! namespace that only its own client enters.

use super::{Client, Sandbox, root, skip};

/// The file system, with the client that can see it.
pub struct SmallDisk<'a> {
    pub client: Client<'a>,
}

impl<'a> SmallDisk<'a> {
    /// Mounts the file system. Skips the test and returns `None` where nothing can be mounted.
    pub fn new(sandbox: &'a Sandbox, size: &str) -> Option<Self> {
        root()?;
        let trial = sandbox.command("unshare --mount true").finish();
        if trial.code != 0 {
            skip(&format!("it needs mount namespaces: {}", trial.stderr.trim()));
            return None;
        }
        let mount = format!(
            "mkdir disk && mount -t tmpfs -o size={size} tmpfs disk && echo ready && exec sleep infinity"
        );
        let mut holder = sandbox.command("unshare --mount").sh(&mount).start_resident();
        holder.wait_for_output("ready", 1);
        let entry =
            ["nsenter", "--mount", "--target", &holder.pid().to_string()].map(str::to_owned);
        Some(Self { client: sandbox.client().entering(entry.into()) })
    }

    /// Writes a file that takes all the free space.
    pub fn fill(&self) {
        let outcome = self.client.command("").sh("cat /dev/zero >>disk/filler").finish();
        assert!(outcome.stderr.contains("No space left"), "{}", outcome.stderr);
    }

    /// Undoes [`Self::fill`].
    pub fn free(&self) {
        self.client.command("rm disk/filler").succeed();
    }
}
