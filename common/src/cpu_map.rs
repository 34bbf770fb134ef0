//! Checks and classifies what a job says about the order of its ranks and their CPUs.

use mpictl_proto::v1::cpu_map::Rule;
use mpictl_proto::v1::{self as pb, CpuUnit};

use crate::hosts::MAX_RUNS;
use crate::spec::MAX_DEVICES_PER_RANK;

/// The most steps in a path: socket, core and thread.
const MAX_STEPS: usize = 3;

/// Returns the name of a unit, as messages give it.
pub fn unit_name(unit: CpuUnit) -> &'static str {
    match unit {
        CpuUnit::Numbered => "CPU",
        CpuUnit::Thread => "hardware thread",
        CpuUnit::Core => "core",
        CpuUnit::L1 => "L1 cache",
        CpuUnit::L2 => "L2 cache",
        CpuUnit::L3 => "L3 cache",
        CpuUnit::Numa => "NUMA node",
        CpuUnit::Socket => "socket",
        CpuUnit::Node => "node",
    }
}

pub fn is_cache(unit: CpuUnit) -> bool {
    matches!(unit, CpuUnit::L1 | CpuUnit::L2 | CpuUnit::L3)
}

/// Whether the job's ranks are mapped, numbered or bound by a cache.
pub fn names_caches(spec: &pb::JobSpec) -> bool {
    let rotation = spec.limits.and_then(|limits| limits.rotation);
    let mapped =
        unit_map(spec).into_iter().flat_map(|it| [it.map_by(), it.rank_by(), it.bind_to()]);
    rotation.into_iter().flat_map(|it| [it.unit(), it.domain()]).chain(mapped).any(is_cache)
}

/// Whether the job's map holds only a binding that the user did not ask for.
pub fn is_default(spec: &pb::JobSpec) -> bool {
    spec.cpu_map.as_ref().is_some_and(|map| !map.report_bindings && !map.display_map)
        && unit_map(spec).is_some_and(|units| units.is_default)
}

/// Whether the job uses any of this that a peer must not ignore.
pub fn is_asked_for(spec: &pb::JobSpec) -> bool {
    let rotation = spec.limits.and_then(|limits| limits.rotation);
    (spec.cpu_map.is_some() && !is_default(spec))
        || rotation.is_some_and(|it| it.domain.is_some() || is_cache(it.unit()))
        || spec.layout.as_ref().is_some_and(|layout| layout.ranks_per_turn > 0)
}

/// Checks the limits, for a job of `size` ranks. An error is a message for the user.
pub(crate) fn check(spec: &pb::JobSpec, size: u32) -> Result<(), String> {
    let (turn, reserved) =
        spec.layout.as_ref().map_or((0, None), |it| (it.ranks_per_turn, it.reserved_cpus));
    if size.checked_div(turn).is_some_and(|turns| turns as usize > MAX_RUNS) {
        return Err(format!(
            "the ranks would change node more than {MAX_RUNS} times; rank by slot"
        ));
    }
    let mut widths = reserved.into_iter().chain(unit_map(spec).map(|units| units.width));
    if !widths.all(|width| (1..=MAX_DEVICES_PER_RANK).contains(&width)) {
        return Err(format!("a rank takes from 1 to {MAX_DEVICES_PER_RANK} CPUs"));
    }
    let lists = match spec.cpu_map.as_ref().and_then(|map| map.rule.as_ref()) {
        Some(Rule::Units(units)) => units.within.as_slice(),
        Some(Rule::Lists(lists)) => &lists.lists,
        None => &[],
    };
    let is_short = |list: &pb::CpuList| {
        list.paths.len() <= MAX_DEVICES_PER_RANK as usize
            && list.paths.iter().all(|path| path.steps.len() <= MAX_STEPS)
    };
    if !lists.iter().all(is_short) {
        return Err(format!(
            "a list of CPUs has at most {MAX_DEVICES_PER_RANK} items of {MAX_STEPS} parts"
        ));
    }
    Ok(())
}

fn unit_map(spec: &pb::JobSpec) -> Option<&pb::UnitMap> {
    match spec.cpu_map.as_ref()?.rule.as_ref()? {
        Rule::Units(units) => Some(units),
        Rule::Lists(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_default_binding_may_be_ignored() {
        let needs = |is_default, report_bindings| {
            let units = pb::UnitMap { is_default, ..Default::default() };
            let map =
                pb::CpuMap { rule: Some(Rule::Units(units)), report_bindings, display_map: false };
            is_asked_for(&pb::JobSpec { cpu_map: Some(map), ..Default::default() })
        };
        assert!(!needs(true, false));
        assert!(needs(true, true));
        assert!(needs(false, false));
    }
}
