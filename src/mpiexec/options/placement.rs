//! The options that say where ranks go, and to which CPUs they are bound.

use std::path::Path;

use mpictl_proto::v1::CpuUnit;

use super::Owner::{Both, Hydra, OpenMpi};
use super::{Row, applied, refused};
use crate::mpiexec::parser::Line;
use crate::mpiexec::placement::MapBy;
use crate::mpiexec::placement::rank_file::RankFile;
use crate::mpiexec::values::{Values, choose, set, set_for_all, set_once};

const OTHER_HOSTS: &str = "name only the other hosts, with -host or a host file";
const TOPOLOGY: &str = "hwloc's `lstopo` shows a node's topology";

pub const ROWS: &[Row] = &[
    applied("ppn", 1, Hydra, |line, values| set_once(&mut line.all.ppn, values.count()?)),
    applied("N npernode", 1, OpenMpi, |line, values| {
        set_for_all(&mut line.all.placement.per_node, values.count()?)
    }),
    applied("pernode", 0, OpenMpi, |line, _| set_for_all(&mut line.all.placement.per_node, 1)),
    applied("npersocket", 1, OpenMpi, |line, values| {
        line.all.placement.map(MapBy::PerUnit(values.count()?, CpuUnit::Socket))
    }),
    applied("ppr", 1, OpenMpi, |line, values| {
        line.all.placement.read_map_by(&format!("ppr:{}", values.text()?))
    }),
    applied("oversubscribe", 0, OpenMpi, |line, _| {
        set(&mut line.all.placement.oversubscribe, Some(true))
    }),
    applied("nooversubscribe", 0, OpenMpi, |line, _| {
        set(&mut line.all.placement.oversubscribe, Some(false))
    }),
    applied("map-by mapby", 1, Both, |line, values| {
        line.all.placement.read_map_by(&values.text()?)
    }),
    applied("byslot", 0, OpenMpi, |line, _| line.all.placement.map(MapBy::Slot)),
    applied("bynode", 0, OpenMpi, |line, _| line.all.placement.map(MapBy::Node)),
    applied("bycore", 0, OpenMpi, |line, _| line.all.placement.map(MapBy::Unit(CpuUnit::Core))),
    applied("bysocket", 0, OpenMpi, |line, _| line.all.placement.map(MapBy::Unit(CpuUnit::Socket))),
    applied("rank-by rankby", 1, OpenMpi, |line, values| {
        line.all.placement.read_rank_by(&values.text()?)
    }),
    applied("bind-to bindto binding", 1, Both, |line, values| {
        line.all.placement.read_bind_to(&values.text()?)
    }),
    applied("bind-to-core", 0, OpenMpi, |line, _| line.all.placement.read_bind_to("core")),
    applied("bind-to-socket", 0, OpenMpi, |line, _| line.all.placement.read_bind_to("socket")),
    applied("cpus-per-proc cpus-per-rank", 1, OpenMpi, |line, values| {
        set_for_all(&mut line.all.placement.width, values.count()?)
    }),
    applied("use-hwthread-cpus", 0, OpenMpi, |line, _| {
        set(&mut line.all.placement.threads_are_cpus, true)
    }),
    applied("cpu-set cpu-list", 1, OpenMpi, |line, values| {
        line.all.placement.read_cpu_set(&values.text()?)
    }),
    applied("rf rankfile", 1, OpenMpi, |line, values| {
        set(&mut line.all.placement.rank_file, Some(RankFile::read(Path::new(&values.word()?))?))
    }),
    applied("report-bindings", 0, OpenMpi, |line, _| {
        set(&mut line.all.placement.report_bindings, true)
    }),
    applied("display-map display-devel-map display-diffable-map", 0, OpenMpi, |line, _| {
        set(&mut line.all.placement.display_map, true)
    }),
    applied("display-allocation display-devel-allocation", 0, OpenMpi, |line, _| {
        set(&mut line.all.placement.display_allocation, true)
    }),
    applied("display", 1, OpenMpi, display),
    applied("do-not-launch", 0, OpenMpi, |line, _| {
        set(&mut line.all.placement.do_not_launch, true)
    }),
    applied("membind", 1, Hydra, |_, values| {
        choose(&values.text()?, &[("none", ()), ("firsttouch", ())]).map_err(|_| {
            "memory follows the first touch; for another policy, start the program through `numactl`"
                .into()
        })
    }),
    refused("nolocal", 0, OpenMpi, OTHER_HOSTS),
    refused("skip-launch-node", 0, Hydra, OTHER_HOSTS),
    refused("display-topo", 0, OpenMpi, TOPOLOGY),
    refused("cf cartofile", 1, OpenMpi, "give each rank its host and CPUs with --rankfile FILE"),
];

/// Applies Open MPI 5's `--display`, which lists what to show.
fn display(line: &mut Line, values: &mut Values) -> Result<(), String> {
    let placement = &mut line.all.placement;
    for item in values.text()?.to_ascii_lowercase().split(',') {
        match item {
            "map" | "map-devel" => placement.display_map = true,
            "bind" | "binding" | "bindings" => placement.report_bindings = true,
            "alloc" | "allocation" => placement.display_allocation = true,
            _ => {
                return Err(format!(
                    "{item:?} is not one of map, bindings or allocation; {TOPOLOGY}"
                ));
            }
        }
    }
    Ok(())
}
