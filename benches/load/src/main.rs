//! Measures one coordinator under load: `mpictl-load MPICTL [PART...]`.
//!
//! Simulated agents speak the real protocol over real mTLS, and start no process. The coordinator
//! and the commands are the real binary, except in `replay.rs`, which links the coordinator's decisions.

mod cluster;
mod jobs;
mod nodes;
mod page;
mod recording;
mod replay;
mod simulated;
mod standbys;
mod usage;

use std::path::PathBuf;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PARTS: [&str; 11] = [
    "nodes", "launch", "barrier", "rate", "jobs", "logs", "replay", "passes", "queue", "page",
    "standbys",
];

#[tokio::main]
async fn main() -> Result<()> {
    mpictl_common::descriptors::raise_limit();
    let mut words = std::env::args().skip(1);
    let mpictl = PathBuf::from(words.next().ok_or("name the mpictl binary")?).canonicalize()?;
    let parts: Vec<String> = words.collect();
    let parts =
        if parts.is_empty() { PARTS.to_vec() } else { parts.iter().map(String::as_str).collect() };
    for part in parts {
        match part {
            "nodes" => nodes::enrolment(&mpictl).await?,
            "launch" => nodes::launch(&mpictl).await?,
            "barrier" => nodes::barrier(&mpictl).await?,
            "rate" => jobs::simulated_rate(&mpictl).await?,
            "jobs" => jobs::rate(&mpictl).await?,
            "logs" => jobs::logs(&mpictl).await?,
            "replay" => replay::waits()?,
            "passes" => replay::passes()?,
            "queue" => jobs::long_queue(&mpictl).await?,
            "page" => page::cost(&mpictl).await?,
            "standbys" => standbys::takeover(&mpictl).await?,
            _ => {
                return Err(
                    format!("no part is named {part}; choose from {}", PARTS.join(", ")).into()
                );
            }
        }
    }
    Ok(())
}

/// Starts a Markdown table.
fn table(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---:|".repeat(columns.len()));
}
