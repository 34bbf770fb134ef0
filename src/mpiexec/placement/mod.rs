//! Turns mpiexec's options for placement and binding into a job's layout and CPU map.
//!
//! `syntax` and `rank_file` read the options' values into a [`Placement`]. [`resolve`] then asks
//! `survey` what the nodes hold, has `counts` divide the ranks among them, and has `binding` say which
//! CPUs the ranks get. The agents choose those CPUs, since only they know what is free.

mod binding;
mod counts;
pub mod rank_file;
mod survey;
mod syntax;

use std::collections::HashSet;
use std::path::PathBuf;

use mpictl_common::hosts::{Host, Hosts};
use mpictl_common::ids::NodeName;
use mpictl_proto::v1::{self as pb, CpuUnit};

use self::rank_file::RankFile;
use self::survey::Survey;
use super::arguments::{Arguments, Universe};
use super::dialect::Dialect;
use crate::console;
use crate::failure::Failure;
use crate::run::place::Place;

/// What the options say about where ranks go, and to which CPUs they are bound.
#[derive(Default)]
pub struct Placement {
    map_by: Option<MapBy>,
    rank_by: Option<RankBy>,
    bind_to: Option<BindTo>,
    overload: Option<pb::Overload>,
    /// The value of `-N`.
    pub per_node: Option<u32>,
    /// The value of `PE=`: the cores or threads that each rank takes.
    pub width: Option<u32>,
    /// Whether the units of all nodes take turns, and not only those within a node.
    span: bool,
    pub threads_are_cpus: bool,
    /// Whether ranks may outnumber the slots, if the line says.
    pub oversubscribe: Option<bool>,
    /// The cores or threads of `--cpu-set`, in the order written.
    cpu_set: Option<Vec<u32>>,
    /// Whether each rank of a node gets the next item of `cpu_set`.
    ordered: bool,
    pub rank_file: Option<RankFile>,
    /// The host of each line of the host files, and whether that line gives its slots.
    pub host_lines: Vec<(NodeName, bool)>,
    /// The files that those lines are from.
    host_files: HashSet<PathBuf>,
    pub report_bindings: bool,
    pub display_map: bool,
    pub display_allocation: bool,
    pub do_not_launch: bool,
    /// Whether a value was given that only Open MPI has.
    has_open_mpi_value: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MapBy {
    /// Each node's slots are filled in turn.
    Slot,
    /// The nodes take one rank each in turn.
    Node,
    /// As `Slot`, and within a node these units take one rank each in turn.
    Unit(CpuUnit),
    /// Hydra's `UNIT:N`, where groups of so many units take turns.
    Groups(CpuUnit, u32),
    /// Open MPI's `ppr:N:UNIT`, where each unit takes so many ranks.
    PerUnit(u32, CpuUnit),
    /// Each line of the host file takes one rank.
    Sequence,
}

#[derive(Clone, Copy)]
enum RankBy {
    Slot,
    Node,
    /// By these units, or else by those that the ranks are mapped to.
    Unit {
        unit: Option<CpuUnit>,
        fill: bool,
        span: bool,
    },
}

enum BindTo {
    None,
    /// So many units for each rank. Only Hydra has a count.
    Unit(CpuUnit, Option<u32>),
    /// Hydra's `user:`, with the CPUs of each rank of a node.
    Lists(Vec<pb::CpuList>),
}

impl Placement {
    /// Whether the values are Open MPI's. In Hydra, `-map-by` does nothing without `-bind-to`.
    pub fn suggests_open_mpi(&self) -> bool {
        let maps_alone = matches!(self.map_by, Some(MapBy::Unit(_))) && self.bind_to.is_none();
        self.has_open_mpi_value || maps_alone
    }

    /// Lists the options whose subject has been decided, under whatever name.
    pub fn decided_options(&self) -> Vec<&'static str> {
        let is_mapped = self.map_by.is_some() || self.rank_file.is_some();
        let options = [
            ("map-by", is_mapped),
            ("rank-by", self.rank_by.is_some()),
            ("bind-to", self.bind_to.is_some()),
            ("cpu-set", self.cpu_set.is_some()),
            ("oversubscribe", self.oversubscribe.is_some()),
            ("nooversubscribe", self.oversubscribe.is_some()),
        ];
        options.into_iter().filter_map(|(name, is_decided)| is_decided.then_some(name)).collect()
    }

    /// Whether only Open MPI's rules can give what the options ask for.
    fn needs_open_mpi_rules(&self) -> bool {
        self.has_open_mpi_value
            || self.needs_open_mpi_steps()
            || self.rank_by.is_some()
            || self.oversubscribe == Some(false)
            || !matches!(self.map_by, None | Some(MapBy::Unit(_) | MapBy::Groups(..)))
    }

    /// Fails if the options contradict each other.
    pub fn check(&self) -> Result<(), String> {
        if self.has_hydra_value() && self.needs_open_mpi_steps() {
            return Err("Hydra's rr, user: and UNIT:N cannot be mixed with Open MPI's mapping: \
                        write --map-by UNIT:PE=N --bind-to core"
                .into());
        }
        if self.ordered && self.cpu_set.is_none() {
            return Err("an ordered binding needs its CPUs: add --cpu-list A,B".into());
        }
        if self.rank_file.as_ref().is_some_and(RankFile::is_empty) {
            return Err("--map-by rankfile needs its file: write --rankfile FILE".into());
        }
        let narrows = self.width.is_some() || self.cpu_set.is_some();
        if self.rank_file.is_some() && (self.divides_ranks() || narrows) {
            return Err("a rank file gives every rank its host and CPUs: leave out the other \
                        options for mapping and ranking"
                .into());
        }
        Ok(())
    }

    fn has_hydra_value(&self) -> bool {
        matches!(self.map_by, Some(MapBy::Groups(..)))
            || matches!(
                self.bind_to,
                Some(
                    BindTo::Lists(_)
                        | BindTo::Unit(_, Some(_))
                        | BindTo::Unit(CpuUnit::Numbered, _)
                )
            )
    }

    /// Whether the choice of CPUs is one that Hydra's rules cannot make.
    fn needs_open_mpi_steps(&self) -> bool {
        matches!(self.map_by, Some(MapBy::PerUnit(_, unit)) if unit != CpuUnit::Node)
            || matches!(self.rank_by, Some(RankBy::Unit { .. }))
            || self.width.is_some()
            || self.cpu_set.is_some()
            || self.overload.is_some()
    }

    /// Whether the options rule out agents that lack the capability `map-by`.
    fn needs_mapping_agents(&self) -> bool {
        self.needs_open_mpi_steps() || self.mapped_unit().is_some() || self.rank_file.is_some()
    }

    /// Whether an option says how the ranks are divided among the nodes or numbered over them.
    fn divides_ranks(&self) -> bool {
        self.map_by.is_some() || self.rank_by.is_some() || self.per_node.is_some()
    }

    /// Returns what counts as one CPU.
    fn element(&self) -> CpuUnit {
        let names_threads = self.mapped_unit() == Some(CpuUnit::Thread)
            || matches!(self.bind_to, Some(BindTo::Unit(CpuUnit::Thread, _)));
        if self.threads_are_cpus || names_threads { CpuUnit::Thread } else { CpuUnit::Core }
    }

    /// Returns the unit within a node that ranks are mapped to, if there is one.
    fn mapped_unit(&self) -> Option<CpuUnit> {
        match self.map_by? {
            MapBy::Unit(unit) | MapBy::PerUnit(_, unit) => (unit != CpuUnit::Node).then_some(unit),
            MapBy::Slot | MapBy::Node | MapBy::Groups(..) | MapBy::Sequence => None,
        }
    }
}

/// What [`resolve`] has decided that [`Arguments`] cannot hold.
#[derive(Default)]
pub struct Resolved {
    rotation: Option<pb::Rotation>,
    cpu_map: Option<pb::CpuMap>,
    /// For a job that names no hosts: the parts of the layout that the mapping fixes.
    layout: pb::Layout,
    /// The CPUs that each rank's container must have.
    container_cpus: Option<u32>,
}

impl Resolved {
    pub fn apply(self, spec: &mut pb::JobSpec) {
        spec.cpu_map = self.cpu_map;
        let limits = spec.limits.get_or_insert_default();
        (limits.rotation, limits.cpus) = (self.rotation, self.container_cpus);
        let layout = spec.layout.get_or_insert_default();
        layout.ranks_per_node = self.layout.ranks_per_node.or(layout.ranks_per_node);
        layout.nodes = self.layout.nodes.filter(|_| layout.ranks_per_node.is_none());
        layout.ranks_per_turn = self.layout.ranks_per_turn;
        layout.reserved_cpus = self.layout.reserved_cpus;
    }
}

/// Gives the job the hosts that its rank file or sequence names, if no option names any. Call this
/// before the place is chosen.
pub fn name_hosts(arguments: &mut Arguments) -> Result<(), Failure> {
    let placement = &arguments.placement;
    let named = match &placement.rank_file {
        Some(file) => file.named_hosts(),
        None => placement.host_lines.iter().map(|(name, _)| name.clone()).collect(),
    };
    if arguments.hosts.is_none() && !named.is_empty() {
        arguments.hosts = Some(one_slot_each(named).map_err(Failure::usage)?);
    }
    Ok(())
}

/// Applies the placement. Where Open MPI's rules hold, it gives each program its number of ranks, and
/// rewrites the hosts so that dealing ranks to them in order follows the mapping.
pub async fn resolve(arguments: &mut Arguments, place: &Place) -> Result<Resolved, Failure> {
    let placement = std::mem::take(&mut arguments.placement);
    arguments.oversubscribe = placement.oversubscribe == Some(true);
    if placement.do_not_launch {
        arguments.programs.iter_mut().for_each(|program| program.command = vec!["true".into()]);
    }
    let is_open_mpi = arguments.dialect == Dialect::OpenMpi || placement.needs_open_mpi_rules();
    let mut resolved = Resolved::default();
    let mut is_crowded = false;
    if is_open_mpi || placement.per_node.is_some() || placement.rank_file.is_some() {
        let survey = Survey::of(place, &placement).await?;
        let division = counts::divide(arguments, &placement, place, &survey);
        let division = division.map_err(Failure::usage)?;
        if placement.ordered && division.is_crowded {
            return Err(Failure::usage("an ordered binding needs CPUs for every rank: list more"));
        }
        if placement.display_allocation {
            let row = |(name, slots): &(String, u32)| format!("\t{name}: slots={slots}\n");
            let rows: String = division.nodes.iter().map(row).collect();
            console::print(format!("ALLOCATED NODES\n{rows}").trim_end())?;
        }
        let slots = division.nodes.iter().fold(0u32, |sum, (_, slots)| sum.saturating_add(*slots));
        if let (None, Dialect::OpenMpi) | (Some(Universe::System), _) =
            (arguments.universe, arguments.dialect)
        {
            arguments.universe =
                Some(Universe::Of(if slots > 0 { slots } else { size(arguments) }));
        }
        (resolved.layout, is_crowded) = (division.layout, division.is_crowded);
        resolved.container_cpus = placement.width.filter(|_| place.has_containers());
    }
    let default_for = (is_open_mpi && !is_crowded).then(|| size(arguments));
    (resolved.rotation, resolved.cpu_map) = binding::choose(placement, is_open_mpi, default_for);
    Ok(resolved)
}

/// Counts the ranks of the programs whose numbers are known.
fn size(arguments: &Arguments) -> u32 {
    arguments.programs.iter().filter_map(|program| program.ranks).fold(0, u32::saturating_add)
}

fn one_slot_each(names: impl IntoIterator<Item = NodeName>) -> Result<Hosts, String> {
    Hosts::new(names.into_iter().map(|name| Host { name, slots: 1 })).map_err(|it| it.to_string())
}
