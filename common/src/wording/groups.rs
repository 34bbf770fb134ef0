//! Sorts a job's ranks, and groups its ranks and nodes by state.

use std::collections::BTreeMap;

use mpictl_proto::v1::{JobStatus, NodeState, RankState, RankStatus, ShareState, ShareStatus};

use super::states::state_name;
use crate::fold;
use crate::ids::ProcessId;

/// A rank, with the share that it belongs to.
pub struct PlacedRank<'a> {
    pub process: ProcessId,
    pub status: &'a RankStatus,
    pub share: &'a ShareStatus,
}

/// The ranks or the nodes that are in one state.
pub struct Group {
    pub state: String,
    pub count: usize,
    /// Their names, folded as in `n[1-4]`.
    pub members: String,
}

/// Returns the ranks of a job's latest attempt, by world and then by rank.
pub fn sorted_ranks(job: &JobStatus) -> Vec<PlacedRank<'_>> {
    let mut ranks = Vec::new();
    for share in &job.shares {
        for status in &share.ranks {
            ranks.push(PlacedRank { process: status.process.into(), status, share });
        }
    }
    ranks.sort_unstable_by_key(|rank| rank.process);
    ranks
}

/// Groups nodes by the state of their share and by their own state.
pub fn share_groups(shares: &[ShareStatus]) -> Vec<Group> {
    let in_service = i32::from(NodeState::Initialized);
    let groups = group_by(shares, |share| (share.state, share.node_state.unwrap_or(in_service)));
    let groups = groups.into_iter().map(|((state, node_state), shares)| {
        let mut state = state_name::<ShareState>(state).to_owned();
        if node_state != in_service {
            state += &format!(", node {}", state_name::<NodeState>(node_state));
        }
        Group { state, count: shares.len(), members: nodes(shares) }
    });
    groups.collect()
}

/// Groups ranks by state.
pub fn rank_groups(ranks: &[PlacedRank<'_>]) -> Vec<Group> {
    let groups = group_by(ranks, |rank| rank.status.state).into_iter();
    let groups = groups.map(|(state, ranks)| Group {
        state: state_name::<RankState>(state).to_owned(),
        count: ranks.len(),
        members: fold::ranks(ranks.iter().map(|rank| rank.process)),
    });
    groups.collect()
}

/// Returns the names of these shares' nodes, folded as in `n[1-4]`.
pub(super) fn nodes<'a>(shares: impl IntoIterator<Item = &'a ShareStatus>) -> String {
    let mut names: Vec<_> = shares.into_iter().map(|share| share.node.as_str()).collect();
    names.dedup();
    fold::names(names)
}

pub(super) fn group_by<T, K: Ord>(items: &[T], key: impl Fn(&T) -> K) -> BTreeMap<K, Vec<&T>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for item in items {
        groups.entry(key(item)).or_default().push(item);
    }
    groups
}
