//! Programs, inputs and results on their way between the submitter and the nodes.

mod archives;
mod caches;
mod inputs;
mod results;
mod transfers;

use crate::rig::Sandbox;

/// Runs a shell script in the submitter's directory.
#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) -> String {
    sandbox.command("").sh(&format!("set -e; {script}")).succeed()
}

/// The files beneath a directory of the sandbox's root, hidden ones too, in order.
fn files_in(sandbox: &Sandbox, dir: &str) -> Vec<String> {
    let script =
        format!("cd ..; [ -d {dir} ] || exit 0; find {dir} -type f -printf '%P\\n' | sort");
    shell(sandbox, &script).lines().map(str::to_owned).collect()
}
