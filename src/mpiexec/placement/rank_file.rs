//! Reads Open MPI's rank files, which give every rank its host and its CPUs:
//!
//! ```text
//! rank 0=a slot=1:0-2     socket 1, cores 0 to 2
//! rank 1=+n1 slot=4,6     the job's second host, cores 4 and 6
//! ```

use std::collections::BTreeMap;
use std::path::Path;

use mpictl_common::ids::NodeName;
use mpictl_common::text_file::{self, FileError};
use mpictl_proto::v1::{self as pb, CpuUnit};

use super::syntax::range;

/// The lines of a rank file, in rank order.
#[derive(Default)]
pub struct RankFile(Vec<(RankHost, pb::CpuList)>);

enum RankHost {
    Named(NodeName),
    /// `+nN`: this one of the job's hosts, counted from 0.
    Numbered(usize),
}

impl RankFile {
    /// Reads a file. Its ranks may come in any order, and none may be missing.
    pub fn read(path: &Path) -> Result<Self, String> {
        let mut ranks = BTreeMap::new();
        let text = text_file::read(path).map_err(|error| error.to_string())?;
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().unwrap_or_default().trim();
            if line.is_empty() {
                continue;
            }
            let at = |cause: String| FileError::at(path, number, cause).to_string();
            let (rank, host, cpus) = parse_line(line).map_err(at)?;
            if ranks.insert(rank, (host, cpus)).is_some() {
                return Err(at(format!("rank {rank} has an earlier line")));
            }
        }
        match (0..ranks.len().max(1)).find(|rank| !ranks.contains_key(rank)) {
            Some(rank) => Err(FileError::new(path, format!("rank {rank} has no line")).to_string()),
            None => Ok(Self(ranks.into_values().collect())),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Lists the hosts that the file gives by name. It is empty if any is given by number, since
    /// the job's hosts then come from elsewhere.
    pub(super) fn named_hosts(&self) -> Vec<NodeName> {
        self.hosts(&[]).unwrap_or_default()
    }

    /// Lists each rank's host. `known` holds the job's hosts, for those that are given by number.
    pub(super) fn hosts(&self, known: &[NodeName]) -> Result<Vec<NodeName>, String> {
        let name = |(host, _): &(RankHost, _)| match host {
            RankHost::Named(name) => Ok(name.clone()),
            RankHost::Numbered(number) => known.get(*number).cloned().ok_or_else(|| {
                format!("the rank file names host +n{number}, and the job has {}", known.len())
            }),
        };
        self.0.iter().map(name).collect()
    }

    /// Returns each rank's CPUs. Where the file counts cores of the whole node, it counts `element`.
    pub(super) fn into_lists(self, element: CpuUnit) -> Vec<pb::CpuList> {
        let mut lists: Vec<_> = self.0.into_iter().map(|(_, list)| list).collect();
        for path in lists.iter_mut().flat_map(|list| &mut list.paths) {
            if let [only] = &mut path.steps[..] {
                only.set_unit(element);
            }
        }
        lists
    }
}

fn parse_line(line: &str) -> Result<(usize, RankHost, pb::CpuList), String> {
    let form = || "write rank N=HOST slot=CORES, or slot=SOCKET:CORES".to_owned();
    let spaced = line.replace('=', " = ");
    let words: Vec<&str> = spaced.split_whitespace().collect();
    let (rank, host, slots) = match words[..] {
        ["rank", rank, "=", host] => (rank, host, None),
        ["rank", rank, "=", host, "slot" | "slots", "=", slots] => (rank, host, Some(slots)),
        _ => return Err(form()),
    };
    let host = match host.strip_prefix("+n") {
        Some(number) => RankHost::Numbered(number.parse().map_err(|_| form())?),
        None => RankHost::Named(host.parse::<NodeName>().map_err(|error| error.to_string())?),
    };
    let paths = slots.map(parse_slots).transpose()?.unwrap_or_default();
    Ok((rank.parse().map_err(|_| form())?, host, pb::CpuList { paths }))
}

/// Parses CPUs such as `0:1,3;1:*`. After a comma, an item lies in the socket of the item before it,
/// unless it names its own.
fn parse_slots(text: &str) -> Result<Vec<pb::CpuPath>, String> {
    let mut paths = Vec::new();
    for group in text.split(';') {
        let mut outer = Vec::new();
        for item in group.split(',') {
            let mut parts: Vec<&str> = item.split(':').collect();
            if parts.len() == 1 {
                parts.splice(..0, outer);
            }
            let units: &[CpuUnit] = match parts.len() {
                1 => &[CpuUnit::Core],
                2 | 3 => &[CpuUnit::Socket, CpuUnit::Core, CpuUnit::Thread],
                _ => return Err(format!("{item:?} has more parts than SOCKET:CORE:THREAD")),
            };
            let steps = parts.iter().zip(units).map(|(part, unit)| range(part, *unit));
            paths.push(pb::CpuPath { steps: steps.collect::<Result<_, _>>()? });
            parts.pop();
            outer = parts;
        }
    }
    Ok(paths)
}
