//! Records what a real MPI library brings to its first barrier, by tracing what shepherds send to their agents.

use std::collections::HashMap;
use std::path::Path;
use std::process::Stdio;

use bytes::{Buf, Bytes};
use mpictl_proto::v1::{self as pb, news};
use prost::Message;
use tokio::process::Command;

use crate::Result;

const NODES: usize = 4;
pub const RANKS_PER_NODE: usize = 4;
/// Twice DEFLATE's window. A contribution that is used again is then too far from its last use to compress better.
const ENOUGH_BYTES: usize = 64 << 10;

/// Runs hello world until it has enough contributions, each of one node. `library` is a prefix of scripts/install-mpi.
pub async fn contributions(mpictl: &Path, library: &Path) -> Result<Vec<Bytes>> {
    let dir = tempfile::tempdir()?;
    let run = async |command: &mut Command| -> Result<()> {
        command.current_dir(&dir).envs([("MPICH_CC", "gcc"), ("OMPI_CC", "gcc")]);
        let status = command.stdin(Stdio::null()).stdout(Stdio::null()).status().await?;
        Ok(status.success().then_some(()).ok_or(format!("{command:?} ended with {status}"))?)
    };
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/programs/mpi.c");
    let rpath = format!("-Wl,-rpath,{}/lib", library.display());
    run(Command::new(library.join("bin/mpicc")).args([source, &rpath])).await?;

    let mut all = Vec::new();
    while all.iter().map(Bytes::len).sum::<usize>() < ENOUGH_BYTES {
        let tracing = "-f --seccomp-bpf -e trace=sendto -xx -s 65536 -o trace".split(' ');
        let job = format!("run --local-agents {NODES} --ppn {RANKS_PER_NODE} ./a.out hello");
        run(Command::new("strace").args(tracing).arg(mpictl).args(job.split(' '))).await?;
        let found = largest_of_each_process(&std::fs::read_to_string(dir.path().join("trace"))?);
        if found.len() != NODES {
            return Err(format!("found {} contributions of {NODES} in a trace", found.len()).into());
        }
        all.extend(found);
    }
    Ok(all)
}

fn largest_of_each_process(trace: &str) -> Vec<Bytes> {
    let mut largest = HashMap::<&str, Bytes>::new();
    for (pid, call) in trace.lines().filter_map(|line| line.split_once(' ')) {
        let digits = call.split('"').nth(1).unwrap_or_default().split("\\x");
        let mut sent: Bytes = digits.filter_map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
        while let Some(length) = sent.try_get_u32().ok().filter(|it| *it as usize <= sent.len()) {
            if let Ok(pb::News { kind: Some(news::Kind::Contribution(chunk)) }) =
                pb::News::decode(sent.split_to(length as usize))
                && chunk.last
                && chunk.data.len() > largest.get(pid).map_or(0, Bytes::len)
            {
                largest.insert(pid, chunk.data);
            }
        }
    }
    largest.into_values().collect()
}
