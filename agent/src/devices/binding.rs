//! Chooses the CPUs for a share's ranks under `--bind-to`. It does no I/O.
//!
//! Each rank *claims* as many logical CPUs as it reserved. Bound to cores, those are its mask. Bound
//! to a socket or a NUMA node, its mask is every CPU there that no other job has claimed.

use std::collections::BTreeMap;

use mpictl_proto::v1::Binding;

use mpictl_common::topology::Cpu;

/// How many claims and masks of other jobs include one CPU. The lesser value is the better choice.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuUse {
    pub claims: u32,
    pub masks: u32,
}

/// The CPUs that were chosen for one share.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CpuChoice {
    pub claimed: Vec<u32>,
    /// Each rank's affinity mask, in rising order. Neighbouring ranks get neighbouring CPUs.
    pub masks: Vec<Vec<u32>>,
}

impl CpuChoice {
    /// Makes a choice from the ranks' masks. Each rank claims one CPU, which is what it has booked.
    /// Ranks with the same mask claim different ones.
    pub fn of_masks(masks: Vec<Vec<u32>>) -> Self {
        let mut claims = BTreeMap::<u32, usize>::new();
        let mut claim = |mask: &Vec<u32>| {
            let least_used = *mask.iter().min_by_key(|cpu| claims.get(*cpu).copied())?;
            *claims.entry(least_used).or_default() += 1;
            Some(least_used)
        };
        Self { claimed: masks.iter().filter_map(&mut claim).collect(), masks }
    }
}

/// Chooses `each` CPUs for each rank, and avoids those that `others` use. With more ranks than
/// CPUs, the least used are shared.
pub fn choose(
    cpus: &[Cpu],
    others: &BTreeMap<u32, CpuUse>,
    binding: Binding,
    ranks: usize,
    each: usize,
) -> CpuChoice {
    let domain = |cpu: &Cpu| match binding {
        Binding::Socket => cpu.socket,
        Binding::Numa => cpu.numa,
        Binding::Core | Binding::None => 0,
    };
    let theirs = |cpu: &Cpu| others.get(&cpu.id).copied().unwrap_or_default();
    let mut uses: Vec<CpuUse> = cpus.iter().map(theirs).collect();
    let mut core_claims: Vec<u32> = cpus
        .iter()
        .map(|cpu| {
            cpus.iter()
                .filter(|other| cpu.shares_core_with(**other))
                .map(|other| theirs(other).claims)
                .sum()
        })
        .collect();
    let mut domain_ranks = BTreeMap::<i32, usize>::new();
    let each = each.min(cpus.len()).max(1);
    let mut claimed = Vec::new();
    for _ in 0..ranks {
        let mut first_domain = None;
        for _ in 0..each {
            // An idle core beats the second thread of a busy one. A rank stays in one domain while
            // that has free CPUs, and ranks go evenly to the domains.
            let cost = |&index: &usize| {
                let here = domain(&cpus[index]);
                let away = first_domain.is_some_and(|first_domain| first_domain != here);
                (
                    uses[index].claims,
                    away,
                    uses[index].masks,
                    domain_ranks.get(&here),
                    core_claims[index],
                )
            };
            let Some(best) = (0..cpus.len()).min_by_key(cost) else { return CpuChoice::default() };
            uses[best].claims += 1;
            (0..cpus.len())
                .filter(|other| cpus[best].shares_core_with(cpus[*other]))
                .for_each(|other| core_claims[other] += 1);
            first_domain.get_or_insert(domain(&cpus[best]));
            claimed.push((uses[best].claims - theirs(&cpus[best]).claims, cpus[best]));
        }
        *domain_ranks.entry(first_domain.unwrap_or_default()).or_default() += 1;
    }
    // A CPU that is taken twice goes to ranks far apart, not twice to one.
    claimed.sort_by_key(|(round, cpu)| (*round, domain(cpu), *cpu));
    let mask = |own: &[(u32, Cpu)]| {
        let beside = |cpu: &Cpu| {
            binding != Binding::Core
                && theirs(cpu).claims == 0
                && own.iter().any(|(_, it)| domain(it) == domain(cpu))
        };
        let mut ids: Vec<u32> = cpus
            .iter()
            .filter(|cpu| beside(cpu) || own.iter().any(|(_, it)| it == *cpu))
            .map(|cpu| cpu.id)
            .collect();
        ids.sort_unstable();
        ids
    };
    CpuChoice {
        masks: claimed.chunks(each).map(mask).collect(),
        claimed: claimed.iter().map(|(_, cpu)| cpu.id).collect(),
    }
}
