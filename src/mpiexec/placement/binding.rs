//! Says which CPUs the ranks get, in the terms that agents act on. It does no I/O.

use mpictl_proto::v1::cpu_map::Rule;
use mpictl_proto::v1::{self as pb, CpuUnit, Overload};

use super::{BindTo, MapBy, Placement, RankBy};

/// By default, Open MPI 4.1 binds a job of up to this many ranks to cores, and others to NUMA nodes.
const MAX_RANKS_ON_CORES: u32 = 2;

/// Returns Hydra's rotation or a CPU map. `default_for` is the job's size, if the job is to get Open MPI's
/// default binding where the line gives none.
pub fn choose(
    mut placement: Placement,
    is_open_mpi: bool,
    default_for: Option<u32>,
) -> (Option<pb::Rotation>, Option<pb::CpuMap>) {
    let element = placement.element();
    let lists = |lists, by_local_rank| Some(Rule::Lists(pb::CpuLists { lists, by_local_rank }));
    let rotation = rotation(&placement, is_open_mpi);
    let rule = match (&placement.bind_to, &placement.cpu_set, placement.rank_file.take()) {
        (Some(BindTo::None), None, _) => None,
        (_, _, Some(file)) => lists(file.into_lists(element), false),
        (Some(BindTo::Lists(each)), ..) => lists(each.clone(), true),
        (_, Some(set), _) if placement.ordered => {
            let each = set.chunks(placement.width.unwrap_or(1) as usize);
            lists(each.map(|own| list_of(own, element)).collect(), true)
        }
        _ if rotation.is_some() => None,
        _ => unit_map(&placement, default_for).map(Rule::Units),
    };
    let Placement { report_bindings, display_map, .. } = placement;
    let is_needed = rule.is_some() || report_bindings || display_map;
    (rotation, is_needed.then_some(pb::CpuMap { rule, report_bindings, display_map }))
}

/// Returns the binding if Hydra's rules make it. They also serve a plain `--bind-to UNIT` of Open MPI.
fn rotation(placement: &Placement, is_open_mpi: bool) -> Option<pb::Rotation> {
    let Some(BindTo::Unit(unit, each)) = placement.bind_to else { return None };
    let is_mapped = is_open_mpi && placement.divides_ranks() && !placement.has_hydra_value();
    if is_mapped || placement.needs_open_mpi_steps() {
        return None;
    }
    let domain = match placement.map_by {
        _ if unit == CpuUnit::Numbered => None,
        Some(MapBy::Unit(unit)) => Some((unit, 1)),
        Some(MapBy::Groups(unit, size)) => Some((unit, size)),
        _ => None,
    };
    Some(pb::Rotation {
        unit: unit.into(),
        each: each.unwrap_or(1),
        domain: domain.map(|(unit, _)| unit.into()),
        domain_size: domain.map_or(0, |(_, size)| size),
    })
}

fn unit_map(placement: &Placement, default_for: Option<u32>) -> Option<pb::UnitMap> {
    let (element, width) = (placement.element(), placement.width.unwrap_or(1));
    // One core cannot hold a rank of several, so such ranks take the node's cores in order.
    let mapped = placement.mapped_unit().filter(|unit| width == 1 || *unit != element);
    let (bind_to, overload) = match (&placement.bind_to, placement.width) {
        (Some(BindTo::None), _) => (CpuUnit::Node, Overload::Share),
        (Some(BindTo::Unit(unit, _)), None) => (*unit, Overload::Share),
        (bind_to, Some(_)) => {
            let unit = if let Some(BindTo::Unit(unit, _)) = bind_to { *unit } else { element };
            let may_share = placement.oversubscribe == Some(true);
            (unit, if may_share { Overload::Share } else { Overload::Refuse })
        }
        _ if placement.cpu_set.is_some() => (mapped.unwrap_or(CpuUnit::Node), Overload::Share),
        _ => {
            let by_size = if default_for? <= MAX_RANKS_ON_CORES { element } else { CpuUnit::Numa };
            (mapped.unwrap_or(by_size), Overload::Unbind)
        }
    };
    let (rank_by, rank_fill) = match placement.rank_by {
        Some(RankBy::Unit { unit, fill, .. }) => (unit.or(mapped), fill),
        _ => (None, false),
    };
    let is_asked_for = placement.bind_to.is_some() || mapped.is_some();
    Some(pb::UnitMap {
        map_by: mapped.unwrap_or(CpuUnit::Node).into(),
        ranks_per_unit: match placement.map_by {
            Some(MapBy::PerUnit(each, _)) if mapped.is_some() => each,
            _ => 0,
        },
        rank_by: rank_by.unwrap_or(CpuUnit::Node).into(),
        rank_fill,
        bind_to: bind_to.into(),
        element: element.into(),
        width,
        overload: placement.overload.unwrap_or(overload).into(),
        within: placement.cpu_set.as_ref().map(|set| list_of(set, element)),
        is_default: !is_asked_for && !placement.needs_open_mpi_steps(),
    })
}

/// Makes a list of the cores or threads that have these numbers.
fn list_of(numbers: &[u32], element: CpuUnit) -> pb::CpuList {
    let step = |&first: &u32| pb::UnitRange { unit: element.into(), first, last: Some(first) };
    pb::CpuList { paths: numbers.iter().map(|it| pb::CpuPath { steps: vec![step(it)] }).collect() }
}
