//! Implements `mpictl logs`.

use clap::Args;
use mpictl_common::ids::ProcessId;
use mpictl_proto::v1::{LogsRequest, StreamKind};

use super::control::await_verdict;
use crate::client::Client;
use crate::console;
use crate::failure::Failure;
use crate::profile::Profiles;
use crate::streams::print_logs;

#[derive(Args)]
pub struct Logs {
    /// The job's id
    job: String,
    /// Only these ranks, as in 3, 0-7,12 or 1.0-3 for a spawned world; may be repeated
    #[arg(long, value_name = "R", value_delimiter = ',', value_parser = parse_rank_range)]
    rank: Vec<RankRange>,
    /// Go on until the job has ended
    #[arg(short, long)]
    follow: bool,
    /// Start this many lines before the end of each stream
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// Only the ranks' standard output
    #[arg(long, conflicts_with = "stderr")]
    stdout: bool,
    /// Only the ranks' standard error
    #[arg(long)]
    stderr: bool,
    /// Start each line with its rank
    #[arg(long)]
    label: bool,
    /// Start each line with the time, in UTC, at which the coordinator received it
    #[arg(short, long)]
    timestamps: bool,
}

/// The most ranks that `--rank` may name. More would not fit in a request.
const MAX_CHOSEN_RANKS: usize = 200_000;

/// Consecutive ranks of one world: the first process, and the last rank.
#[derive(Clone)]
struct RankRange(ProcessId, u32);

/// Parses `3`, `0-7` or `1.0-3`.
fn parse_rank_range(text: &str) -> Result<RankRange, &'static str> {
    let (first, last) = text
        .trim()
        .split_once('-')
        .map_or((text.trim(), None), |(first, last)| (first, Some(last)));
    let range = first.parse::<ProcessId>().ok().and_then(|first| {
        Some(RankRange(first, last.map_or(Some(first.rank), |last| last.parse().ok())?))
    });
    range
        .filter(|RankRange(first, last)| first.rank <= *last)
        .ok_or("write RANK or FIRST-LAST, after WORLD. for a spawned world")
}

impl Logs {
    pub async fn execute(self, profiles: &Profiles) -> Result<(), Failure> {
        let chosen = self.rank.into_iter().flat_map(|RankRange(first, last)| {
            (first.rank..=last).map(move |rank| ProcessId { rank, ..first })
        });
        let processes: Vec<_> = chosen.take(MAX_CHOSEN_RANKS + 1).map(Into::into).collect();
        if processes.len() > MAX_CHOSEN_RANKS {
            return Err(Failure::usage(format!(
                "--rank names at most {MAX_CHOSEN_RANKS} ranks; leave it out to get all"
            )));
        }
        let (client, job) = Client::of_job(&self.job, profiles).await?;
        let stream =
            self.stdout.then_some(StreamKind::Stdout).or(self.stderr.then_some(StreamKind::Stderr));
        let request = LogsRequest {
            job: job.to_string(),
            processes,
            timestamps: self.timestamps,
            stream: stream.map(Into::into),
            follow: self.follow,
            tail_lines: self.tail,
            resume: Vec::new(),
        };
        let Some(found) = client.remote.clone() else {
            return print_logs(client.route, client.transport, request, self.label).await;
        };
        let elsewhere = found.log_hint();
        if found.lacks_logs() {
            console::say(&format!("no output of job {job} is stored; {elsewhere}"));
        }
        let printed =
            print_logs(client.route.clone(), client.transport.clone(), request, self.label);
        let master_lost = async {
            let _ = await_verdict(client, job).await;
            if !found.lacks_logs() {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            printed = printed => printed,
            () = master_lost, if self.follow && found.live_route().is_ok() => Err(Failure::launcher(format!("job {job} has lost its {}; {elsewhere}", found.coordinator_title()))),
        }
    }
}
