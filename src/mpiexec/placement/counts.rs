//! Decides how many ranks a job has under Open MPI's rules, and how many each node takes.

use std::collections::{HashMap, HashSet};

use mpictl_common::host_names::is_this_machine;
use mpictl_common::hosts::{Host, Hosts};
use mpictl_common::ids::NodeName;
use mpictl_common::plan;
use mpictl_common::spec::MAX_RANKS;
use mpictl_common::units::count;
use mpictl_proto::v1::{self as pb, CpuUnit};
use mpictl_providers::NodeKind;

use super::survey::{Shape, Survey};
use super::{MapBy, Placement, RankBy, one_slot_each};
use crate::mpiexec::arguments::{Arguments, Program};
use crate::run::place::Place;

#[derive(Default)]
pub struct Division {
    /// Each node that the job may use, with its slots.
    pub nodes: Vec<(String, u32)>,
    /// The parts of the layout that the mapping fixes, if the scheduler is to choose the nodes.
    pub layout: pb::Layout,
    /// Whether the ranks outnumber the slots.
    pub is_crowded: bool,
}

/// Gives each program its number of ranks. If the job has hosts, this also puts them in the order in
/// which the ranks land on them.
pub fn divide(
    arguments: &mut Arguments,
    placement: &Placement,
    place: &Place,
    survey: &Survey,
) -> Result<Division, String> {
    let rules = Rules { placement, survey, place, ppn: arguments.ppn };
    let mut division = Division::default();
    let hosts = arguments.hosts.clone().or_else(|| place.allocated_hosts().cloned());
    let (hosts, are_counted) = match (hosts, survey) {
        (Some(hosts), _) => (hosts, true),
        (None, Survey::Alike(_)) => {
            let this_machine =
                "localhost".parse::<NodeName>().map_err(|error| error.to_string())?;
            (one_slot_each([this_machine])?, false)
        }
        (None, _) if placement.rank_file.is_some() => {
            return Err("the rank file numbers its hosts: name them with --host".into());
        }
        (None, _) => return rules.leave_to_scheduler(&mut arguments.programs),
    };
    let named = |(name, slots): &(NodeName, u32)| (name.to_string(), *slots);
    let nodes = rules.slots(&hosts, are_counted);
    division.nodes = nodes.iter().map(named).collect();
    let mut deal = |hosts: &Hosts, nodes: &[(NodeName, u32)], programs: &mut [&mut Program]| {
        let (dealt, is_crowded) = rules.deal(hosts, nodes, programs)?;
        division.is_crowded |= is_crowded;
        Ok::<_, String>(dealt)
    };
    // A count for each node or unit holds for each program.
    let is_fixed =
        placement.per_node.is_some() || matches!(placement.map_by, Some(MapBy::PerUnit(..)));
    if is_fixed && arguments.programs.len() > 1 {
        arguments
            .programs
            .iter_mut()
            .for_each(|it| _ = it.hosts.get_or_insert_with(|| hosts.clone()));
        arguments.hosts = Some(hosts.clone());
    }
    let programs = arguments.programs.iter_mut();
    let (own, mut rest): (Vec<_>, Vec<_>) =
        programs.partition(|program| program.hosts.is_some() && placement.rank_file.is_none());
    for program in own {
        if let Some(hosts) = program.hosts.take() {
            program.hosts =
                Some(deal(&hosts, &rules.slots(&hosts, are_counted), &mut [&mut *program])?);
        }
    }
    if !rest.is_empty() {
        rest.iter_mut().for_each(|program| program.hosts = None);
        arguments.hosts = Some(deal(&hosts, &nodes, &mut rest)?);
    }
    arguments.ppn = None;
    Ok(division)
}

struct Rules<'a> {
    placement: &'a Placement,
    survey: &'a Survey,
    place: &'a Place,
    /// Hydra's `-ppn`, which replaces every host's slots.
    ppn: Option<u32>,
}

impl Rules<'_> {
    /// Lists each host once, with all its slots. A host has a slot for each core if the list has no
    /// counts, or if a host file names it on one line that gives none.
    fn slots(&self, hosts: &Hosts, are_counted: bool) -> Vec<(NodeName, u32)> {
        let allocated = self.place.allocated_hosts().map_or(&[][..], Hosts::as_slice);
        let allocated: HashSet<_> = allocated.iter().map(|host| host.name.as_str()).collect();
        // Several names may mean one node. Under `-launcher fork`, each is an agent of its own.
        let key = |name: &NodeName| match self.survey.node_named(name) {
            Some(node) => node.name.clone(),
            None if self.place.node_kind() != NodeKind::ThisMachine
                && !allocated.contains(name.as_str())
                && is_this_machine(name.as_str()) =>
            {
                let here = allocated.iter().filter(|name| is_this_machine(name)).min();
                here.unwrap_or(&"localhost").to_ascii_lowercase()
            }
            None => name.as_str().to_ascii_lowercase(),
        };
        let mut is_bare = HashMap::new();
        for (name, has_slots) in &self.placement.host_lines {
            is_bare.entry(key(name)).and_modify(|it| *it = false).or_insert(!has_slots);
        }
        let (mut nodes, mut places) = (Vec::<(NodeName, u32)>::new(), HashMap::new());
        for Host { name, slots } in hosts.as_slice() {
            let place = *places.entry(key(name)).or_insert(nodes.len());
            if place == nodes.len() {
                nodes.push((name.clone(), 0));
            }
            let has_cores = !are_counted || (*slots == 1 && is_bare.get(&key(name)) == Some(&true));
            let cores = || self.survey.shape_of(name).elements(self.placement.element());
            let slots = self.ppn.unwrap_or_else(|| if has_cores { cores() } else { *slots });
            nodes[place].1 = nodes[place].1.saturating_add(slots);
        }
        nodes
    }

    /// Returns how many ranks a node takes if the line fixes that, as `-N` and `ppr` do.
    fn fixed_count(&self, shape: &Shape) -> Result<Option<u32>, String> {
        match (self.placement.per_node, self.placement.map_by) {
            (None, Some(MapBy::PerUnit(each, unit))) => {
                Ok(Some(each.saturating_mul(shape.count(unit)?)))
            }
            (per_node, _) => Ok(per_node),
        }
    }

    /// Returns how many ranks a node with these slots takes before the next node takes any.
    fn room(&self, shape: &Shape, slots: u32) -> Result<u32, String> {
        let Placement { width, cpu_set, .. } = self.placement;
        let elements = match cpu_set {
            Some(set) => set.len() as u32,
            None if width.is_some() => shape.elements(self.placement.element()),
            None => u32::MAX,
        };
        Ok(self.fixed_count(shape)?.unwrap_or(slots.min(elements / width.unwrap_or(1)).max(1)))
    }

    /// Returns how many ranks a node takes in its turn when they are mapped. With 0 it is filled.
    fn mapping_turn(&self, shape: &Shape) -> Result<u32, String> {
        match self.placement.map_by {
            Some(MapBy::Node) => Ok(1),
            Some(MapBy::Unit(unit)) if self.placement.span => shape.count(unit),
            _ => Ok(0),
        }
    }

    /// Returns how many consecutive ranks a node gets when they are numbered. With 0 it gets all.
    fn ranking_turn(&self, shape: &Shape) -> Result<u32, String> {
        match (self.placement.rank_by, self.placement.map_by) {
            (Some(RankBy::Node), _) | (None, Some(MapBy::Node)) => Ok(1),
            (Some(RankBy::Unit { unit, span: true, .. }), _) => {
                shape.count(unit.or(self.placement.mapped_unit()).unwrap_or(CpuUnit::Node))
            }
            _ => Ok(0),
        }
    }

    /// Fails if `ranks` may not exceed `room`, and do.
    fn require_room(&self, ranks: u32, room: u32, is_fixed: bool) -> Result<(), String> {
        let ranks_text = count(ranks, "rank");
        match self.placement.oversubscribe {
            _ if ranks <= room => Ok(()),
            _ if is_fixed => Err(format!(
                "{ranks_text} do not fit: the count for each node or unit allows {room}; raise it, \
                 or leave out -n"
            )),
            Some(false) => Err(format!(
                "{ranks_text} do not fit {}, and the line forbids oversubscribing",
                count(room, "slot")
            )),
            _ => Ok(()),
        }
    }

    /// Deals the programs' ranks to `nodes`, which are the `hosts` with their slots. Returns the hosts
    /// in rank order, and whether the ranks outnumber the slots.
    fn deal(
        &self,
        hosts: &Hosts,
        nodes: &[(NodeName, u32)],
        programs: &mut [&mut Program],
    ) -> Result<(Hosts, bool), String> {
        let placement = self.placement;
        if let Some(listed) = self.listed_hosts(hosts, nodes)? {
            let (lines, ranks) =
                (listed.len() as u32, fill_in_counts(programs, listed.len() as u32)?);
            if ranks > lines {
                let (ranks, lines) = (count(ranks, "rank"), count(lines, "line"));
                return Err(format!("{ranks} need a line each, and the file has {lines}"));
            }
            return Ok((one_slot_each(listed)?, placement.rank_file.is_none()));
        }
        let shapes: Vec<_> = nodes.iter().map(|(name, _)| self.survey.shape_of(name)).collect();
        let room = nodes.iter().zip(&shapes).map(|((_, slots), shape)| self.room(shape, *slots));
        let room: Vec<u32> = room.collect::<Result<_, _>>()?;
        let has_counts = programs.iter().all(|program| program.ranks.is_some());
        let (total, ranks) = (sum(&room), fill_in_counts(programs, sum(&room))?);
        self.require_room(ranks, total, self.fixed_count(shapes[0])?.is_some())?;
        let is_crowded = ranks > total;
        // Without an option for it, ranks take the slots as they do under Hydra.
        let is_narrowed = placement.width.is_some() || placement.cpu_set.is_some();
        let has_same_slots = hosts.slots() == u64::from(total) || self.ppn.is_some();
        if !placement.divides_ranks() && !is_narrowed && (has_counts || has_same_slots) {
            let as_written = self.ppn.map_or(Ok(hosts.clone()), |it| hosts.clone().with_slots(it));
            return Ok((as_written.map_err(|error| error.to_string())?, is_crowded));
        }
        let counts = share_out(&room, ranks, self.mapping_turn(shapes[0])?);
        let runs = plan::in_turns(&counts, self.ranking_turn(shapes[0])?).into_iter();
        // The hosts that get no rank come last, where only spawned ranks reach them.
        let unused =
            (0..).zip(&counts).filter(|(_, ranks)| **ranks == 0).map(|(node, _)| (node, 1));
        let host = |(node, slots): (u32, u32)| Host { name: nodes[node as usize].0.clone(), slots };
        let dealt = Hosts::new(runs.chain(unused).map(host)).map_err(|error| error.to_string())?;
        Ok((dealt, is_crowded))
    }

    /// Returns each rank's host, if a rank file or a sequence lists them.
    fn listed_hosts(
        &self,
        hosts: &Hosts,
        nodes: &[(NodeName, u32)],
    ) -> Result<Option<Vec<NodeName>>, String> {
        let Placement { rank_file, host_lines, map_by, .. } = self.placement;
        if let Some(file) = rank_file {
            let known: Vec<_> = nodes.iter().map(|(name, _)| name.clone()).collect();
            return file.hosts(&known).map(Some);
        }
        let each_slot = |host: &Host| std::iter::repeat_n(host.name.clone(), host.slots as usize);
        Ok((*map_by == Some(MapBy::Sequence)).then(|| match &host_lines[..] {
            [] => hosts.as_slice().iter().flat_map(each_slot).take(MAX_RANKS as usize).collect(),
            lines => lines.iter().map(|(name, _)| name.clone()).collect(),
        }))
    }

    /// Describes the mapping as a layout, for a job that names no hosts. A count that differs between
    /// nodes is taken from the smallest.
    fn leave_to_scheduler(&self, programs: &mut [Program]) -> Result<Division, String> {
        let (placement, shapes) = (self.placement, self.survey.shapes());
        let element = placement.element();
        let fixed = shapes.iter().map(|shape| self.fixed_count(shape));
        let fixed = fixed.collect::<Result<Vec<_>, _>>()?.into_iter().min().flatten();
        let room = |shape: &&Shape| fixed.map_or(self.room(shape, shape.elements(element)), Ok);
        let room: Vec<u32> = shapes.iter().map(room).collect::<Result<_, _>>()?;
        let default = self.ppn.filter(|_| fixed.is_none()).unwrap_or(sum(&room));
        let ranks = fill_in_counts(&mut programs.iter_mut().collect::<Vec<_>>(), default)?;
        let mut division = Division::default();
        let turn = self.mapping_turn(shapes[0])?;
        division.layout.ranks_per_node = fixed;
        division.layout.ranks_per_turn = self.ranking_turn(shapes[0])?;
        match self.survey {
            Survey::Cluster(nodes) if !nodes.is_empty() => {
                self.require_room(ranks, sum(&room), fixed.is_some())?;
                let slots = |shape: &Shape| shape.elements(element);
                division.nodes =
                    nodes.iter().map(|it| (it.name.clone(), slots(&it.shape))).collect();
                division.layout.nodes =
                    (turn > 0).then(|| ranks.div_ceil(turn).min(nodes.len() as u32));
                // A rank that is mapped to cores books all their threads.
                let threads = shapes.iter().map(|shape| shape.threads_in(element)).max();
                let reserved = placement.width.unwrap_or(1).saturating_mul(threads.unwrap_or(1));
                let is_mapped =
                    placement.width.is_some() || (placement.divides_ranks() && fixed.is_none());
                division.layout.reserved_cpus = is_mapped.then_some(reserved);
            }
            _ if turn > 0 => division.layout.ranks_per_node = fixed.or(self.ppn).or(Some(turn)),
            _ => {}
        }
        Ok(division)
    }
}

/// Gives `default` ranks to each program that has no number, and returns the total.
fn fill_in_counts(programs: &mut [&mut Program], default: u32) -> Result<u32, String> {
    let ranks: Vec<u32> = programs.iter_mut().map(|it| *it.ranks.get_or_insert(default)).collect();
    match sum(&ranks) {
        total if total > MAX_RANKS => Err(format!("a job has at most {MAX_RANKS} ranks")),
        total => Ok(total),
    }
}

fn sum(counts: &[u32]) -> u32 {
    counts.iter().fold(0, |sum, count| sum.saturating_add(*count))
}

/// Divides ranks among nodes that each have so much `room`. They take `turn` ranks each in turn, or with
/// 0 are filled in order. Ranks beyond the room go evenly to all.
fn share_out(room: &[u32], ranks: u32, turn: u32) -> Vec<u32> {
    let (mut counts, mut left) = (vec![0; room.len()], ranks);
    let mut take_turns = |turn: u32, room: &dyn Fn(usize) -> u32| {
        let mut open: Vec<usize> = (0..counts.len()).collect();
        while left > 0 && !open.is_empty() {
            open.retain(|&node| {
                let taken = turn.min(left).min(room(node) - counts[node]);
                counts[node] += taken;
                left -= taken;
                taken > 0
            });
        }
    };
    if turn == 0 || ranks <= sum(room) {
        take_turns(if turn == 0 { u32::MAX } else { turn }, &|node| room[node]);
    }
    take_turns(turn.max(1), &|_| u32::MAX);
    counts
}
