//! The Slurm steps that run the agents. A step has one task on each of its hosts, and that task
//! must get all that the job holds there.

use mpictl_common::ids::NodeName;
use tokio::process::Command;

use super::host_variables;
use super::slurm_job::{SlurmJob, srun_version};

/// These make srun start one agent on each node, beside any other step, with all of the job's CPUs
/// and memory there. The end of one does not end the others, and Slurm's own PMI stays out of the way.
const OPTIONS: [&str; 11] = [
    "--overlap",
    "--whole",
    "--mem=0",
    "--ntasks-per-node=1",
    "--mpi=none",
    "--cpu-bind=none",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--no-kill",
    "--export=ALL",
    "--job-name=mpictl",
];

/// The first version whose srun has `--external-launcher`.
const EXTERNAL_LAUNCHER_SINCE: (u32, u32) = (23, 11);

/// This gives an ordinary step all of the job's GPUs on each host, even if their numbers differ:
/// Slurm does not count a step's GPUs by socket, and takes the request as one for all. A step that asks
/// for none would inherit the job's request, and so get only one task's GPUs.
const ALL_GPUS: &str = "--gpus-per-socket=1";

/// These variables are hidden from srun, which would take them for options. They describe the
/// user's tasks, and not our agents.
const UNWANTED: [&str; 28] = [
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_TRES_PER_TASK",
    "SLURM_TRES_BIND",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_GRES",
    "SLURM_STEP_GRES",
    "SLURM_MEM_BIND",
    "SLURM_MEM_PER_CPU",
    "SLURM_MEM_PER_GPU",
    "SLURM_MEM_PER_NODE",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_LABELIO",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
];

/// One call of srun.
#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    pub hosts: Vec<NodeName>,
    /// The options that get the job's GPUs and other generic resources.
    resources: Vec<String>,
}

impl Step {
    /// Makes a step that leaves the generic resources to Slurm's defaults.
    pub fn plain(hosts: Vec<NodeName>) -> Self {
        Self { hosts, resources: Vec::new() }
    }

    /// Works out the steps that cover `hosts` in the Slurm job `id`. Fails if Slurm does not say what
    /// the job holds.
    ///
    /// The step of `--external-launcher` ignores `--no-kill`, and ends when one of its nodes fails.
    /// So a job that `outlives_nodes` gets ordinary steps.
    pub async fn plan(
        id: &str,
        hosts: &[NodeName],
        outlives_nodes: bool,
    ) -> Result<Vec<Self>, String> {
        if !outlives_nodes && srun_version().await >= Some(EXTERNAL_LAUNCHER_SINCE) {
            let resources = vec!["--external-launcher".into()];
            return Ok(vec![Self { hosts: hosts.into(), resources }]);
        }
        Ok(Self::ordinary(&SlurmJob::ask(id).await?, hosts))
    }

    /// Makes one step for the hosts with GPUs, and one for the others, since Slurm refuses a request
    /// for GPUs that some host cannot meet.
    fn ordinary(job: &SlurmJob, hosts: &[NodeName]) -> Vec<Self> {
        let has_gpus = |host: &NodeName| job.gpu_hosts.contains(host) && !job.shares_gpus();
        let (with, without) = hosts.iter().cloned().partition(has_gpus);
        let mut resources = vec![ALL_GPUS.to_owned()];
        // A step that asks for one generic resource inherits no other.
        if !job.other_resources.is_empty() {
            resources.push(format!("--gres={}", job.other_resources.join(",")));
        }
        let steps = [Self { hosts: with, resources }, Self::plain(without)];
        steps.into_iter().filter(|step| !step.hosts.is_empty()).collect()
    }

    /// Builds the command that runs `agent` on each host. Without `named`, srun takes the whole
    /// allocation, whose list may be too long for an argument.
    pub fn command(&self, named: bool, agent: &[String]) -> Command {
        let mut command = Command::new("srun");
        // Without --ntasks, the job's own count would win over --ntasks-per-node.
        let counts = ["--nodes", "--ntasks"].map(|it| format!("{it}={}", self.hosts.len()));
        command.args(OPTIONS).args(counts).args(&self.resources);
        if named {
            let names: Vec<&str> = self.hosts.iter().map(NodeName::as_str).collect();
            command.arg(format!("--nodelist={}", names.join(",")));
        }
        for name in UNWANTED {
            command.env_remove(name);
        }
        command.env(host_variables::DIGESTS, host_variables::digests(std::env::vars_os()));
        command.args(agent);
        command
    }
}
