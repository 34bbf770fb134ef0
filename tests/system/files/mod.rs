//! Tests how programs, inputs and results travel between the submitter and the nodes.

mod archives;
mod caches;
mod commits;
mod discarded;
mod inputs;
mod partial;
mod patterns;
mod results;
mod transfers;
mod unpacked;

use crate::rig::Sandbox;

/// Runs a shell script in the submitter's directory.
#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) -> String {
    sandbox.command("").sh(&format!("set -e; {script}")).succeed()
}

/// Lists the files beneath a directory of the sandbox's root in order, with hidden ones.
fn files_in(sandbox: &Sandbox, dir: &str) -> Vec<String> {
    let script =
        format!("cd ..; [ -d {dir} ] || exit 0; find {dir} -type f -printf '%P\\n' | sort");
    shell(sandbox, &script).lines().map(str::to_owned).collect()
}
