//! Getting inside a job: `exec`, `run --pty`, `detach` and `attach`.

mod attach;
mod exec;
mod exec_faults;
mod terminals;

use crate::rig::{Client, Process};

/// Starts a job of two ranks that each print `ready`, and returns its `run` and its id.
fn start_job(client: &Client, options: &str, script: &str) -> (Process, String) {
    let mut run = client.run("-n 2").words(options).sh(script).start();
    run.wait_for_output("ready", 2);
    (run, client.running_job())
}
