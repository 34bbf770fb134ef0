//! Measures two coordinators on three real members of etcd: their rate of jobs, and how long a takeover lasts.

use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use tokio::process::{Child, Command};

use crate::cluster::{Cluster, until};
use crate::jobs::{self, AGENTS, CORES};
use crate::{Result, table};

const MEMBERS: usize = 3;
const JOBS: u32 = 5000;

pub async fn takeover(mpictl: &Path) -> Result<()> {
    table(
        &format!(
            "Two coordinators on etcd: {JOBS} jobs of one rank of `true`, and then the leader is lost"
        ),
        &["Ended each second", "The leader's signal", "Until a new job has run on every node"],
    );
    for signal in ["KILL", "STOP"] {
        let data = tempfile::tempdir()?;
        let (urls, _members) = start_etcd(data.path())?;
        let mut cluster = Cluster::with_options(mpictl, &format!("--etcd {urls}")).await?;
        cluster.add_standby().await?;
        cluster.add_agents(AGENTS, CORES).await?;
        let rate = jobs::run_many(&cluster.connect().await?, 0..JOBS).await?;

        let (start, leader) = (Instant::now(), cluster.coordinator().0.to_string());
        Command::new("kill").args(["-s", signal, &leader]).status().await?;
        let job = format!("run --nodes {AGENTS} true");
        until("the standby", async || cluster.output_of(&job).await.is_ok()).await?;
        println!("| {rate:.0} | {signal} | {:.1} s |", start.elapsed().as_secs_f64());
    }
    Ok(())
}

/// Starts the members on loopback, and returns their URLs with commas between.
fn start_etcd(data: &Path) -> Result<(String, Vec<Child>)> {
    let listeners = (0..2 * MEMBERS).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Vec<_>>();
    let urls =
        listeners.into_iter().map(|listener| Ok(format!("http://{}", listener?.local_addr()?)));
    let urls = urls.collect::<Result<Vec<_>>>()?;
    let (clients, peers) = urls.split_at(MEMBERS);
    let all =
        Vec::from_iter(peers.iter().enumerate().map(|(number, peer)| format!("m{number}={peer}")))
            .join(",");
    let start = |(number, (client, peer))| {
        let options = format!(
            "--name m{number} --initial-cluster {all} --listen-client-urls {client} --advertise-client-urls {client}
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer}"
        );
        let mut etcd = Command::new("etcd");
        etcd.args(options.split_whitespace()).current_dir(data).stderr(Stdio::null());
        Ok(etcd.kill_on_drop(true).spawn()?)
    };
    Ok((
        clients.join(","),
        clients.iter().zip(peers).enumerate().map(start).collect::<Result<_>>()?,
    ))
}
