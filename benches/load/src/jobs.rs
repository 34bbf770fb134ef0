//! Measures the rate of jobs and the speed of logs.

use std::ops::Range;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use mpictl_common::transport::Transport;
use mpictl_proto::v1 as pb;
use mpictl_proto::v1::jobs_client::JobsClient;

use crate::cluster::{Cluster, until};
use crate::simulated::SimulatedAgents;
use crate::usage::Usage;
use crate::{Result, table};

pub const AGENTS: usize = 4;
pub const CORES: u32 = 8;
const AT_ONCE: usize = 32;
const MEMBERS: u32 = 4000;
const SIMULATED_JOBS: u32 = 20_000;

pub async fn rate(mpictl: &Path) -> Result<()> {
    let mut cluster = Cluster::start(mpictl).await?;
    cluster.add_agents(AGENTS, CORES).await?;
    let (coordinator, agent) = (cluster.coordinator(), cluster.first_agent());
    let memory = |usage: Usage| {
        Result::Ok(format!(
            "{:.1} MB, of which {:.1} MB is not shared",
            usage.resident()?,
            usage.unshared()?
        ))
    };
    let idle = memory(agent)?;
    let held = cluster.output_of("run --detach sleep 600").await?;
    until("a rank", async || {
        agent.first_child().and_then(|shepherd| shepherd.first_child()).is_some()
    })
    .await?;
    let shepherd = memory(agent.first_child().ok_or("no shepherd")?)?;
    cluster.output_of(&format!("kill {}", held.trim())).await?;
    println!("\nResident memory: an idle agent {idle}; a shepherd {shepherd}");

    table(
        "Four real agents: jobs of one rank of `true`, 32 at a time",
        &["Jobs", "Ended each second", "Coordinator", "Agent"],
    );
    let transport = cluster.connect().await?;
    for (from, to) in [(0, 2000), (2000, 20_000), (20_000, 22_000)] {
        let rate = run_many(&transport, from..to).await?;
        println!(
            "| {} to {to} | {rate:.0} | {:.1} MB | {:.1} MB |",
            from + 1,
            coordinator.resident()?,
            agent.resident()?
        );
    }
    if let Some(rate) = run_array(&cluster, MEMBERS).await? {
        println!("| An array of {MEMBERS} | {rate:.0} | | |");
    }
    Ok(())
}

/// Measures the coordinator alone, since the forks of real agents take most of a small machine.
pub async fn simulated_rate(mpictl: &Path) -> Result<()> {
    let (cluster, mut agents) = (Cluster::start(mpictl).await?, SimulatedAgents::default());
    agents.grow_to(&cluster, AGENTS).await?;
    table("Four simulated agents: jobs of one rank", &["Jobs", "Ended each second"]);
    let rate = run_many(&cluster.connect().await?, 0..SIMULATED_JOBS).await?;
    println!("| {SIMULATED_JOBS}, {AT_ONCE} at a time | {rate:.0} |");
    if let Some(rate) = run_array(&cluster, SIMULATED_JOBS).await? {
        println!("| An array of {SIMULATED_JOBS} | {rate:.0} |");
    }
    Ok(())
}

/// Runs an array, and returns how many members ended each second. Release 0.1.0 has no arrays.
async fn run_array(cluster: &Cluster, members: u32) -> Result<Option<f64>> {
    if cluster.protocol_version().await? == 1 {
        return Ok(None);
    }
    let start = Instant::now();
    let array = cluster.output_of(&format!("run --detach --array 1-{members} true")).await?;
    cluster.output_of(&format!("wait {}", array.trim())).await?;
    Ok(Some(f64::from(members) / start.elapsed().as_secs_f64()))
}

/// Runs a job for each number, several at a time, and returns how many ended each second.
pub async fn run_many(transport: &Transport, numbers: Range<u32>) -> Result<f64> {
    let (start, count) = (Instant::now(), numbers.len());
    let jobs = stream::iter(numbers).map(|number| run(transport.clone(), number));
    jobs.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

/// Times the commands that a long queue could slow down. One job holds every core, so that the others wait.
pub async fn long_queue(mpictl: &Path) -> Result<()> {
    let mut cluster = Cluster::start(mpictl).await?;
    cluster.add_agents(AGENTS, CORES).await?;
    let held = cluster.output_of("run --detach --timeout 1h -n 32 sleep 3600").await?;
    table(
        "Four real agents, all busy: the median of five",
        &["Command", "Jobs in the queue", "Time"],
    );
    let row = async |words: &str, queued: u32| {
        let mut times = Vec::new();
        for _ in 0..5 {
            times.push(cluster.time(words).await? * 1000.0);
        }
        times.sort_by(f64::total_cmp);
        println!("| `{words}` | {queued} | {:.0} ms |", times[2]);
        Result::Ok(())
    };
    row("run --detach --array 1-100000 true", 0).await?;
    cluster.output_of("kill --state pending").await?;
    let transport = cluster.connect().await?;
    let submissions = stream::iter(1..50_000).map(|number| submit(transport.clone(), number));
    let jobs: Vec<_> = submissions.buffered(256).try_collect().await?;
    for words in ["status", &format!("status {}", jobs[jobs.len() - 1]), "status --json"] {
        row(words, jobs.len() as u32).await?;
    }
    for node in 1..=AGENTS {
        cluster.output_of(&format!("node drain n{node}")).await?;
    }
    cluster.output_of(&format!("kill {}", held.trim())).await.map(drop)
}

/// Submits a job with an environment of an ordinary size, as `run --detach` does.
async fn submit(transport: Transport, number: u32) -> Result<String> {
    let variable =
        |index| pb::Variable { name: format!("V{index}").into(), value: vec![b'v'; 60].into() };
    let spec = pb::JobSpec {
        apps: vec![pb::App { argv: vec!["/bin/true".into()], ranks: 1, ..Default::default() }],
        env: (0..50).map(variable).collect(),
        timing: Some(pb::Timing { start_timeout_ms: 300_000, ..Default::default() }),
        detached: true,
        ..Default::default()
    };
    // The job uses nothing newer, and every release takes this version.
    let request =
        pb::SubmitRequest { request_id: number.to_string(), spec: Some(spec), protocol_version: 1 };
    Ok(JobsClient::new(transport).submit(request).await?.into_inner().job)
}

/// Runs one job through the calls that `run --detach` and `wait` make.
async fn run(transport: Transport, number: u32) -> Result<()> {
    let (job, mut jobs) = (submit(transport.clone(), number).await?, JobsClient::new(transport));
    let summaries: Vec<_> =
        jobs.watch(pb::WatchRequest { job }).await?.into_inner().try_collect().await?;
    match summaries.last() {
        Some(last) if last.state() == pb::JobState::Finished => Ok(()),
        last => Err(format!("a job did not finish: {last:?}").into()),
    }
}

pub async fn logs(mpictl: &Path) -> Result<()> {
    table(
        "Two real agents: output of 4 detached ranks",
        &["Stored", "Written in", "Read by `logs` in", "Coordinator's peak memory"],
    );
    for megabytes in [24, 240] {
        let mut cluster = Cluster::start(mpictl).await?;
        cluster.add_agents(2, 2).await?;
        let script = format!("yes {} | head -c {}MB", "x".repeat(79), megabytes / 4);
        let start = Instant::now();
        let job = String::from_utf8(
            cluster.command("run --detach -n 4 sh -c").arg(script).output().await?.stdout,
        )?;
        cluster.output_of(&format!("wait {}", job.trim())).await?;
        let (written, start) = (start.elapsed().as_millis(), Instant::now());
        let mut reader = cluster.command("logs").arg(job.trim()).stdout(Stdio::piped()).spawn()?;
        let bytes =
            tokio::io::copy(reader.stdout.as_mut().ok_or("no pipe")?, &mut tokio::io::sink())
                .await?;
        println!(
            "| {} MB | {written} ms | {} ms | {:.0} MB |",
            bytes / 1_000_000,
            start.elapsed().as_millis(),
            cluster.coordinator().peak()?
        );
    }
    Ok(())
}
