//! Asks Slurm's commands what the environment does not say: which GPUs the job holds, whether it is
//! suspended, and which version of `srun` is installed.

use std::collections::HashSet;
use std::process::Stdio;
use std::time::Duration;

use mpictl_common::ids::NodeName;
use mpictl_common::units::show_duration;
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use super::slurm;

/// A command that takes longer is killed, and its question fails.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// A longer answer fails its question.
const MAX_ANSWER_BYTES: u64 = 64 << 20;

/// What `scontrol` shows of one job.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SlurmJob {
    pub is_suspended: bool,
    /// The hosts on which the job holds at least one GPU.
    pub gpu_hosts: HashSet<NodeName>,
    /// The generic resources other than GPUs that the job asked for on each host, such as `nic:1`.
    pub other_resources: Vec<String>,
}

impl SlurmJob {
    /// Asks Slurm's controller about the job with this id.
    pub async fn ask(id: &str) -> Result<Self, String> {
        let text = answer("scontrol", &["--details", "show", "job", id]).await?;
        Self::parse(&text, id).ok_or_else(|| format!("scontrol does not show job {id}"))
    }

    /// Reads the record of the job `id`. The text may also show the other jobs of its array.
    fn parse(text: &str, id: &str) -> Option<Self> {
        let heading = format!("JobId={id}");
        let mut lines = text.lines();
        lines.find(|line| line.split(' ').next() == Some(&heading))?;
        let holds_gpus =
            |(key, held): (&str, &str)| key == "GRES" && held.split(',').any(is_held_gpu);
        let mut job = Self::default();
        for line in lines.take_while(|line| !line.starts_with("JobId=")) {
            let mut fields = line.split_whitespace().filter_map(|field| field.split_once('='));
            match fields.next() {
                Some(("JobState", state)) => job.is_suspended = state == "SUSPENDED",
                Some(("Nodes", hosts)) if fields.any(holds_gpus) => {
                    job.gpu_hosts.extend(slurm::expand(hosts).ok()?);
                }
                Some(("TresPerNode", asked)) => {
                    let others = asked.split(',').map(resource).filter(|it| name(it) != "gpu");
                    job.other_resources = others.collect();
                }
                _ => {}
            }
        }
        Some(job)
    }

    /// Says whether the job asked for a part of a GPU. No step may have that beside whole ones.
    pub fn shares_gpus(&self) -> bool {
        self.other_resources.iter().any(|it| matches!(name(it), "mps" | "shard"))
    }
}

/// Returns the year and month that make up the version of `srun`, or `None` if it does not say them.
pub async fn srun_version() -> Option<(u32, u32)> {
    let text = answer("srun", &["--version"]).await.ok()?;
    let mut numbers = text.split_whitespace().nth(1)?.split('.').map(str::parse);
    numbers.next()?.ok().zip(numbers.next()?.ok())
}

/// Rewrites a request such as `gres:nic:1` or `gres/nic=1` as `--gres` takes it.
fn resource(request: &str) -> String {
    let bare = request.strip_prefix("gres:").or(request.strip_prefix("gres/"));
    bare.unwrap_or(request).replace('=', ":")
}

fn name(resource: &str) -> &str {
    resource.split([':', '(']).next().unwrap_or_default()
}

/// Says whether an entry such as `gpu:a100:2(IDX:0-1)` stands for at least one GPU.
fn is_held_gpu(entry: &str) -> bool {
    let indexes = entry.split_once("(IDX").map(|(_, indexes)| indexes);
    name(entry) == "gpu" && indexes.is_some_and(|it| it.contains(|c: char| c.is_ascii_digit()))
}

/// Runs a command, and returns what it printed.
async fn answer(program: &str, arguments: &[&str]) -> Result<String, String> {
    let run = async {
        let mut command = Command::new(program);
        // A process group of its own keeps the terminal's signals away.
        command.args(arguments).process_group(0).kill_on_drop(true).stdin(Stdio::null());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut bytes = Vec::new();
        if let Some(output) = child.stdout.take() {
            output.take(MAX_ANSWER_BYTES).read_to_end(&mut bytes).await?;
        }
        std::io::Result::Ok((child.wait().await?, bytes))
    };
    match tokio::time::timeout(ANSWER_TIMEOUT, run).await {
        Ok(Ok((status, bytes))) if status.success() => Ok(String::from_utf8_lossy(&bytes).into()),
        Ok(Ok((status, _))) => Err(format!("{program} failed ({status})")),
        Ok(Err(error)) => Err(format!("cannot run {program}: {error}")),
        Err(_) => Err(format!("{program} did not answer in {}", show_duration(ANSWER_TIMEOUT))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_jobs_own_record_is_read() {
        let text = "JobId=71 ArrayJobId=7 JobName=a\n   JobState=RUNNING Reason=None\n\
            \x20    Nodes=n9 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)\n\n\
            JobId=7 ArrayJobId=7 JobName=a\n   JobState=SUSPENDED Reason=None\n\
            \x20    Nodes=n[1-2] CPU_IDs=0-3 Mem=1 GRES=nic:1(IDX:0),gpu:a100:2(IDX:0,2)\n\
            \x20    Nodes=n3 CPU_IDs=0 Mem=1 GRES=gpu:0(IDX:),nic:1(IDX:0)\n\
            \x20    Nodes=n4 CPU_IDs=0 Mem=1 GRES=\n\
            \x20  TresPerNode=gres:gpu:a100:2,gres:nic:1,gres/disk=5\n\n\
            JobId=8 JobName=b\n   JobState=PENDING\n";
        let expected = SlurmJob {
            is_suspended: true,
            gpu_hosts: slurm::expand("n1,n2").unwrap().into_iter().collect(),
            other_resources: vec!["nic:1".into(), "disk:5".into()],
        };
        assert_eq!(SlurmJob::parse(text, "7"), Some(expected));
        assert_eq!(SlurmJob::parse(text, "9"), None);
    }
}
