//! Builds and reads plans, which say what share each rank of a world belongs to. A plan is kept in
//! blocks, so its size depends on how irregular the placement is, and not on how many ranks it has.

use std::collections::HashSet;
use std::ops::Range;

use mpictl_proto::v1 as pb;

/// Folds runs of `(share, ranks)`, given in rank order, into a plan.
pub fn from_runs(world: u32, runs: impl IntoIterator<Item = (u32, u32)>) -> pb::WorldPlan {
    let mut blocks: Vec<pb::Block> = Vec::new();
    for (share, ranks) in runs {
        match blocks.last_mut() {
            Some(last)
                if last.ranks_per_share == ranks && last.first_share + last.shares == share =>
            {
                last.shares += 1;
            }
            _ => blocks.push(pb::Block { first_share: share, shares: 1, ranks_per_share: ranks }),
        }
    }
    pb::WorldPlan { world, blocks }
}

/// Lets the shares take `turn` ranks each, round after round, until each has its count. Returns runs
/// of `(share, ranks)` in rank order.
pub fn in_turns(counts: &[u32], turn: u32) -> Vec<(u32, u32)> {
    let mut left: Vec<(u32, u32)> = (0..).zip(counts.iter().copied()).collect();
    let mut runs = Vec::new();
    loop {
        left.retain(|(_, count)| *count > 0);
        if left.len() < 2 || turn == 0 {
            runs.extend(left);
            return runs;
        }
        for (share, count) in &mut left {
            let taken = turn.min(*count);
            runs.push((*share, taken));
            *count -= taken;
        }
    }
}

/// Lists each run of consecutive ranks with its share, in rank order. A share may have several
/// runs.
pub fn runs(plan: &pb::WorldPlan) -> impl Iterator<Item = (u32, Range<u32>)> {
    let counts = plan.blocks.iter().flat_map(|block| {
        (0..block.shares).map(|step| (block.first_share + step, block.ranks_per_share))
    });
    counts.scan(0, |next, (share, ranks)| {
        let first = *next;
        *next += ranks;
        Some((share, first..*next))
    })
}

/// Lists the ranks of one share, in rising order.
pub fn ranks_of(plan: &pb::WorldPlan, share: u32) -> impl Iterator<Item = u32> {
    runs(plan).filter(move |(owner, _)| *owner == share).flat_map(|(_, ranks)| ranks)
}

/// Lists each of the world's shares once, in order of their lowest rank.
pub fn shares(plan: &pb::WorldPlan) -> Vec<u32> {
    let mut seen = HashSet::new();
    runs(plan).map(|(share, _)| share).filter(|share| seen.insert(*share)).collect()
}

/// Lists the shares that hold any of `ranks`, which must be in rising order. An empty `ranks` means
/// all ranks. A share may be listed more than once.
pub fn shares_of(plan: &pb::WorldPlan, ranks: &[u32]) -> impl Iterator<Item = u32> {
    runs(plan).filter_map(|(share, run)| {
        let first_from_start = ranks.get(ranks.partition_point(|rank| *rank < run.start));
        (ranks.is_empty() || first_from_start.is_some_and(|rank| run.contains(rank)))
            .then_some(share)
    })
}

/// Counts the ranks of the plan's world.
pub fn size(plan: &pb::WorldPlan) -> u32 {
    plan.blocks.iter().map(|block| block.shares * block.ranks_per_share).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_take_turns_until_each_has_its_count() {
        assert_eq!(in_turns(&[1, 0, 4], 1), [(0, 1), (2, 1), (2, 3)]);
        assert_eq!(in_turns(&[3, 4], 2), [(0, 2), (1, 2), (0, 1), (1, 2)]);
        assert_eq!(in_turns(&[3, 4], 0), [(0, 3), (1, 4)]);
    }

    #[test]
    fn equal_neighbours_fold_and_unfold() {
        let plan = from_runs(0, [(0, 2), (1, 2), (2, 1), (0, 1)]);
        assert_eq!(plan.blocks.len(), 3);
        assert_eq!(size(&plan), 6);
        assert_eq!(ranks_of(&plan, 0).collect::<Vec<_>>(), [0, 1, 5]);
        assert_eq!(ranks_of(&plan, 2).collect::<Vec<_>>(), [4]);
    }
}
