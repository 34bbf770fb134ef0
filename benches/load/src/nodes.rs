//! Measures the figures that need many nodes, with simulated agents.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use mpictl_common::task;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::recording::{self, RANKS_PER_NODE};
use crate::simulated::{CORES, SimulatedAgents};
use crate::{Result, table};

const IDLE: Duration = Duration::from_secs(12);
const RUNS: usize = 5;
const STATUS_PAUSE: Duration = Duration::from_millis(20);

pub async fn enrolment(mpictl: &Path) -> Result<()> {
    table(
        "Simulated agents, all dialling at once",
        &["Agents", "Enrolled in", "Back after a restart in", "Peak memory", "Idle CPU"],
    );
    for size in [410, 4096, 10_000] {
        let (mut cluster, mut agents) = (Cluster::start(mpictl).await?, SimulatedAgents::default());
        let start = Instant::now();
        agents.grow_to(&cluster, size).await?;
        let (enrolled, peak) = (start.elapsed().as_secs_f64(), cluster.coordinator().peak()?);
        let (start, welcomes) = (Instant::now(), agents.common.welcomes.load(Relaxed));
        cluster.restart().await?;
        agents.welcomed(welcomes + size as u64).await?;
        let (back, usage) = (start.elapsed().as_secs_f64(), cluster.coordinator());
        let before = usage.cpu()?;
        sleep(IDLE).await;
        let idle = 100.0 * usage.cpu()?.saturating_sub(before).div_duration_f64(IDLE);
        println!(
            "| {size} | {enrolled:.1} s | {back:.1} s | {:.0} MB | {idle:.1}% of a core |",
            peak.max(usage.peak()?)
        );
    }
    Ok(())
}

fn job(nodes: usize) -> String {
    format!("run --nodes {nodes} --ppn {CORES} simulated")
}

/// Makes a contribution of random hexadecimal digits for each of many nodes.
fn random_contributions(bytes: usize) -> Vec<Bytes> {
    (0..4096).map(|_| (0..bytes).map(|_| fastrand::digit(16) as u8).collect()).collect()
}

pub async fn launch(mpictl: &Path) -> Result<()> {
    let columns =
        ["Agents", "Ranks", "Submission to exit", "Median `status`", "Slowest", "Peak memory"];
    table("Simulated agents: a job through one barrier of 100 bytes a node", &columns);
    let (cluster, mut agents) = (Cluster::start(mpictl).await?, SimulatedAgents::default());
    agents.contribute(random_contributions(100));
    for size in [16, 102, 256, 1024, 2048, 4096] {
        agents.grow_to(&cluster, size).await?;
        cluster.coordinator().reset_peak()?;
        let (mut times, mut answers, words) = (Vec::new(), Vec::new(), job(size));
        for _ in 0..RUNS {
            let (running, ended) = mpsc::channel::<()>();
            let run = async { (cluster.time(&words).await, drop(running)).0 };
            let mut time_status = cluster.timer("status");
            let watch = task::blocking(move || {
                let mut times = vec![time_status()?];
                while ended.recv_timeout(STATUS_PAUSE) == Err(RecvTimeoutError::Timeout) {
                    times.push(time_status()?);
                }
                Result::Ok(times)
            });
            let (time, answered) = tokio::join!(run, watch);
            times.push(time?);
            answers.extend(answered??);
        }
        answers.sort_by(f64::total_cmp);
        times.sort_by(f64::total_cmp);
        let (ranks, peak) = (size as u32 * CORES, cluster.coordinator().peak()?);
        println!(
            "| {size} | {ranks} | {:.0} ms | {:.0} ms | {:.0} ms | {peak:.0} MB |",
            times[RUNS / 2] * 1e3,
            answers[answers.len() / 2] * 1e3,
            answers[answers.len() - 1] * 1e3
        );
    }
    Ok(())
}

pub async fn barrier(mpictl: &Path) -> Result<()> {
    let installed = PathBuf::from(std::env::var("MPI_PREFIXES")?);
    let mut kinds = vec![("Random hexadecimal", random_contributions(5000))];
    for (title, prefix) in [("MPICH 5", "mpich-5"), ("Open MPI 5", "openmpi-5")] {
        kinds.push((title, recording::contributions(mpictl, &installed.join(prefix)).await?));
    }
    table(
        &format!(
            "Simulated agents: a job through one barrier, with the data of {RANKS_PER_NODE} ranks on each node"
        ),
        &[
            "Data",
            "Bytes of a node",
            "Agents",
            "Submission to exit",
            "Sent",
            "Coordinator's CPU",
            "Peak memory",
        ],
    );
    let (cluster, mut agents) = (Cluster::start(mpictl).await?, SimulatedAgents::default());
    for size in [256, 1024, 4096] {
        agents.grow_to(&cluster, size).await?;
        // Random data for the most nodes would come to 48 GB.
        for (title, contributions) in &kinds[usize::from(size > 1024)..] {
            let usage = cluster.coordinator();
            agents.contribute(contributions.clone());
            usage.reset_peak()?;
            let (before, time) = (usage.cpu()?, cluster.time(&job(size)).await?);
            let sent = agents.common.released_bytes.swap(0, Relaxed) / 1_000_000;
            let (cpu, peak) = (usage.cpu()?.saturating_sub(before).as_secs_f64(), usage.peak()?);
            let bytes = contributions.iter().map(Bytes::len).sum::<usize>() / contributions.len();
            println!(
                "| {title} | {bytes} | {size} | {time:.2} s | {sent} MB | {cpu:.2} s | {peak:.0} MB |"
            );
        }
    }
    Ok(())
}
